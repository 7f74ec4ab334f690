"""The rival: the planner on history in Numba and NumPy, a lane to a thread, for identical hosts and one seed.

Lanes share each hour's scenarios and their attempts at a first placement. A search scores only the VMs of the
hosts in question, and its products go to BLAS. Every VM must fit an empty host.
"""

# Numba has its own types for NumPy's numbers.
# mypy: disable-error-code="arg-type, assignment, return-value"

import concurrent.futures
import dataclasses
import os
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numpy import float32 as f32
from threadpoolctl import threadpool_limits

from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.planner.cost import LEAVERS
from protorail_jax.planner.moves import _MOST_LOG, FAILURES, NO_HOST, PARTNERS
from protorail_jax.planner.replaying import REVIEW_HOURS, coarser, past_of
from protorail_jax.planner.scenarios import PRIOR_HOURS, Scenarios
from protorail_jax.planner.sizing import POLISH_MOVES, SURGE
from protorail_jax.planner.tuning import Tuning
from protorail_jax.simulator.environment import MOVE_UNITS
from protorail_jax.simulator.sweep import ClusterHours
from protorail_jax.simulator.workload import in_integers, site_of, workload_of

TUNING, THREADS = Tuning(), os.cpu_count() or 1
kernel = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})
reduction = numba.njit(nogil=True, fastmath=True)  # sums may be reordered, and so vectorised


class Problem(NamedTuple):
    pressure: np.ndarray  # [V, K]
    growth: np.ndarray  # [V, K] its exponential
    empty: np.ndarray  # [K] the log cost of an empty host
    memory: np.ndarray  # [V]
    memory_limit: int


class Packed(NamedTuple):
    host: np.ndarray  # [V]
    open: np.ndarray  # [H]
    log_cost: np.ndarray  # [H, K]
    cost: np.ndarray  # [H, K]
    total: np.ndarray  # [H] of the cost
    free: np.ndarray  # [H] memory


@kernel
def _exp(x: float) -> float:
    """Numba calls libm for each number. Polynomials vectorise; this one is from Cephes."""
    x = min(max(x, f32(-87)), f32(_MOST_LOG))
    n = np.floor(x * f32(1.44269504) + f32(0.5))
    x, y = x - n * f32(0.693359375) + n * f32(2.12194440e-4), f32(0)
    for c in (1.98756915e-4, 1.39819995e-3, 8.33345191e-3, 4.16657959e-2, 0.166666655, 0.5, 1.0, 1.0):
        y = y * x + f32(c)
    return y * np.int32(np.int32(n) + 127 << 23).view(f32)


@kernel
def _log(x: float) -> float:
    """By the series of 2 artanh((x − 1) / (x + 1))."""
    n = np.int32(np.int32(f32(x).view(np.int32) - 0x3F3504F3) >> 23)  # which leaves √½ to √2
    x = np.int32(f32(x).view(np.int32) - (n << 23)).view(f32)
    s, y = (x - f32(1)) / (x + f32(1)), f32(0)
    for c in (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0):
        y = y * (s * s) + f32(c)
    return y * s + f32(n) * f32(0.69314718)


@reduction
def _dot(one: np.ndarray, other: np.ndarray) -> float:
    total = f32(0)
    for k in range(len(one)):
        total += one[k] * other[k]
    return total


@reduction
def _sum(values: np.ndarray) -> float:
    total = f32(0)
    for k in range(len(values)):
        total += values[k]
    return total


@kernel
def _shares(cpu: np.ndarray, live: np.ndarray, shares: np.ndarray) -> None:
    """One VM's [W × N] scenarios, with stand-ins for the hours that it missed."""
    always, slots = np.uint8(1), len(cpu) // len(live)
    for k in range(len(cpu)):
        shares[k] = min(cpu[k], f32(1))
    for hour in range(len(live)):
        always &= live[hour]
    if not always:
        hours, same_time = np.flatnonzero(live), np.full(HOURS_PER_DAY, -1)
        for hour in hours:
            same_time[hour % HOURS_PER_DAY] = hour
        latest, unseen = hours[-1] if len(hours) else 0, f32(PRIOR_HOURS / (PRIOR_HOURS + len(hours)))
        for hour in np.flatnonzero(~live):
            source = same_time[hour % HOURS_PER_DAY]
            source, unknown = (source, f32(0)) if source >= 0 else (latest, unseen)
            for slot in range(slots):
                blend = (f32(1) - unknown) * cpu[source * slots + slot] + unknown * f32(TUNING.new_share)
                shares[hour * slots + slot] = min(blend, f32(1))


@kernel
def _scenarios(cpu: np.ndarray, live: np.ndarray, first: int, vcpus: np.ndarray, cores: np.ndarray) -> None:
    """Fills [V, W, N] `cores` from the hours that begin at `first`."""
    for vm in range(len(vcpus)):
        row, end = cores[vm].ravel(), first + cores.shape[1]
        if vcpus[vm]:
            _shares(cpu[vm, first:end].ravel(), live[vm, first:end], row)
        for k in range(len(row)):
            row[k] *= vcpus[vm]


@kernel
def _pressures(
    cores: np.ndarray, vcpus: np.ndarray, theta: float, weights: np.ndarray, out: tuple[np.ndarray, ...]
) -> None:
    """Fills the live VMs' pressure and growth."""
    for vm in np.flatnonzero(vcpus):
        row, pressure, growth, peak = cores[vm].ravel(), out[0][vm], out[1][vm], np.int32(0)
        bits = row.view(np.int32)  # they order as the numbers do, and their maximum vectorises
        for k in range(len(row)):
            peak = max(peak, bits[k])
        top = theta * min(f32(1.5) * np.int32(peak).view(f32) + f32(0.15) * vcpus[vm], vcpus[vm])
        for k in range(len(row)):
            growth[k] = _exp(theta * row[k] - top)
        otherwise = f32(TUNING.shuffled) * _dot(growth, weights) + f32(TUNING.surprise)
        at_top = _exp(top)
        for k in range(len(row)):
            mixed = f32(1 - TUNING.shuffled - TUNING.surprise) * growth[k] + otherwise
            pressure[k], growth[k] = top + _log(mixed), at_top * mixed


@kernel
def _totals(values: np.ndarray, host: np.ndarray, slots: int) -> np.ndarray:
    totals = np.zeros((slots, values.shape[1]), values.dtype)
    for vm in range(len(host)):
        if host[vm] >= 0:
            total, own = totals[host[vm]], values[vm]
            for k in range(len(own)):
                total[k] += own[k]
    return totals


@kernel
def _add(packed: Packed, host: int, logs: np.ndarray, sign: int) -> None:
    log_cost, cost = packed.log_cost[host], packed.cost[host]
    for k in range(len(logs)):
        log_cost[k] += f32(sign) * logs[k]
        cost[k] = _exp(log_cost[k])
    packed.total[host] = _sum(cost)


@kernel
def _move(packed: Packed, problem: Problem, vm: int, target: int) -> None:
    for host, sign in ((np.int64(packed.host[vm]), -1), (target, 1)):
        if host >= 0:
            _add(packed, host, problem.pressure[vm], sign)
            packed.free[host] -= sign * problem.memory[vm]
    packed.host[vm] = target


@kernel
def _to_cheapest(packed: Packed, problem: Problem, vm: int) -> None:
    """To the open host whose cost it raises least, else to the first that it fits."""
    extra, least, target = problem.growth[vm] - f32(1), np.inf, -1
    for host in range(len(packed.open)):
        if host != packed.host[vm] and problem.memory[vm] <= packed.free[host]:
            rise = _dot(packed.cost[host], extra) if packed.open[host] else np.inf
            if rise < least or target < 0:
                least, target = rise, host
    assert target >= 0, "too few slots"
    packed.open[target] = True
    _move(packed, problem, vm, target)


@kernel
def _clear(packed: Packed, problem: Problem, for_memory: bool, most: int) -> int:
    """Moves VMs, the largest first, off hosts whose memory is outgrown, or else off closed ones."""
    for done in range(most):
        wrong, chosen = packed.free < 0 if for_memory else ~packed.open, -1
        for vm, host in enumerate(packed.host):
            if host >= 0 and wrong[host] and (chosen < 0 or problem.memory[vm] > problem.memory[chosen]):
                chosen = vm
        if chosen < 0:
            return done
        _to_cheapest(packed, problem, chosen)
    return max(most, 0)


@kernel
def _heaviest(packed: Packed, problem: Problem, host: int, source: int, count: int) -> tuple[np.ndarray, ...]:
    """The VMs of `host` that weigh most where `source` is at risk; their growth; the host without each."""
    vms, cost = np.flatnonzero(packed.host == host), packed.cost[host]
    score = np.array([-_dot(problem.pressure[vm], packed.cost[source]) for vm in vms])
    vms = vms[np.argsort(score, kind="mergesort")[:count]]
    growth, without = np.empty((len(vms), len(cost)), f32), np.empty((len(vms), len(cost)), f32)
    for index, vm in enumerate(vms):
        own, copy, rest = problem.growth[vm], growth[index], without[index]
        for k in range(len(cost)):
            copy[k], rest[k] = own[k], cost[k] / own[k]
    return vms, growth, without


@kernel
def _best_change(
    packed: Packed, problem: Problem, source: int, may_swap: bool
) -> tuple[float, int, int, int]:
    """The gain for each VM moved, the VM, its target, and the VM that comes back or -1."""
    best, others = (f32(-np.inf), -1, -1, -1), np.flatnonzero(packed.open)
    others, memory, total, free = others[others != source], problem.memory, packed.total, packed.free
    leavers, with_it, without = _heaviest(packed, problem, source, source, LEAVERS)
    if not len(leavers) or not len(others):
        return best
    rise = (with_it - f32(1)) @ packed.cost[: others[-1] + 1].T
    for index, vm in enumerate(leavers):
        relief = total[source] - _sum(without[index])
        for host in others:
            if relief - rise[index, host] > best[0] and memory[vm] <= free[host]:
                best = relief - rise[index, host], vm, host, -1
    if may_swap:
        other = others[np.argmin(rise[0][others])]
        partners, coming, left = _heaviest(packed, problem, other, source, PARTNERS)
        here, there = without @ coming.T, with_it @ left.T
        for index, vm in enumerate(leavers):
            for place, partner in enumerate(partners):
                gain = (total[source] + total[other] - (here[index, place] + there[index, place])) / f32(2)
                fits = memory[vm] <= free[other] and memory[partner] <= free[source] + memory[vm]
                if fits and gain > best[0]:
                    best = gain, vm, other, partner
    return best


@kernel
def _act(problem: Problem, host: np.ndarray, open: np.ndarray, queue: np.ndarray, allowed: int | None) -> int:
    """One hour's work, in place. Returns the moves, of which a first plan (None) may make some per host."""
    log_cost = _totals(problem.pressure, host, len(open))
    free = problem.memory_limit - _totals(problem.memory.reshape(-1, 1), host, len(open)).ravel()
    packed = Packed(host, open, log_cost, np.empty_like(log_cost), np.empty(len(open), f32), free)
    for each in range(len(open)):
        _add(packed, each, problem.empty, 1)
    moves, stuck, failures = _clear(packed, problem, True, len(host)), np.zeros_like(open), 0
    for vm in queue:
        _to_cheapest(packed, problem, vm)
    most = POLISH_MOVES * open.sum() if allowed is None else allowed
    least_gain = TUNING.least_gain if open[host[host >= 0]].all() else 1.0
    while moves < most and failures < FAILURES:
        source = np.argmax(np.where(open & ~stuck, packed.total, -1))
        gain, vm, target, partner = _best_change(packed, problem, source, moves + 2 <= most)
        typical = min(np.exp(np.log(packed.total[open]).mean()), packed.total[source])
        if gain > least_gain * max(typical, packed.total[source] / 10):
            _move(packed, problem, vm, target)
            if partner >= 0:
                _move(packed, problem, partner, source)
            moves, failures = moves + 1 + (partner >= 0), 0
        else:
            stuck[source], failures = True, failures + 1
    return moves + _clear(packed, problem, False, most - moves)


class Estimate(NamedTuple):
    """Of the hot rate, from one hour's scenarios in full."""

    cores: np.ndarray  # [V, W, N]
    weights: np.ndarray  # [W]
    line: float
    risk: float

    def odds(self, peaks: np.ndarray, scale: float | np.ndarray) -> np.ndarray:
        share = peaks * f32(TUNING.load_factor * scale / self.line)
        return 1 / (1 + np.exp((1 - share) / TUNING.softness)) @ self.weights

    def peaks(self, host: np.ndarray, vms: np.ndarray) -> np.ndarray:
        """Of the hosts that have two VMs or more."""
        totals = _totals(self.cores.reshape(len(host), -1), host, len(vms))[vms > 1]
        return totals.reshape(-1, *self.cores.shape[1:]).max(axis=2)

    def too_hot_pooled(self, hosts: np.ndarray, caution: float) -> np.ndarray:
        pooled = np.minimum(self.cores, self.line / caution).sum(axis=0).max(axis=1)
        return self.odds(pooled, caution / hosts.clip(1e-6)[:, None]) > self.risk


@dataclasses.dataclass
class Lane:
    caution: float
    host: np.ndarray
    open: np.ndarray
    budget: int = 0
    strained_hours: float = 0
    calm_hours: float = 0


def _review(lane: Lane, estimate: Estimate, problem: Problem, mean: np.ndarray, hours: int) -> None:
    """Opens hosts, or picks one to drain. Capacity is counted in hosts."""
    vms, risk = np.bincount(lane.host + 1, minlength=len(lane.open) + 1)[1:], estimate.risk
    peaks, in_use = estimate.peaks(lane.host, vms), np.count_nonzero(vms)
    growth = mean.sum() / max((mean * (lane.host >= 0)).sum(), 1e-6)
    closed, draining = np.flatnonzero(~lane.open & (vms == 0)), ~lane.open & (vms > 0)
    capacity, spare = len(vms) - len(closed), np.arange(len(closed))

    def rate(change: int) -> float:
        scale = lane.caution * growth * in_use / max(capacity + change, 1e-6)
        return estimate.odds(peaks, scale).sum() / max(in_use, 1)

    strained = rate(0) > TUNING.open_above * risk
    strained_hours = (lane.strained_hours + hours) * strained
    opened = (spare == 0) & (strained_hours >= TUNING.patience_hours and not draining.any())
    if growth > SURGE and strained:
        opened |= [more < (growth - 1) * capacity and rate(more) > risk for more in spare]
    if growth > SURGE and not len(peaks):
        opened |= estimate.too_hot_pooled(capacity + spare, lane.caution)

    leaving = max(draining.sum(), min(capacity, 1))
    without = rate(-leaving)
    memory_fits = problem.memory.sum() <= 0.95 * problem.memory_limit * (capacity - leaving)
    calm = without <= TUNING.free_below * risk and memory_fits and not draining.any() and lane.open.sum() > 1
    lane.calm_hours = (lane.calm_hours + hours) * calm
    lane.strained_hours = lane.strained_hours + hours if lane.strained_hours < 0 else strained_hours
    before = lane.open.copy()
    if lane.calm_hours >= 2 * TUNING.patience_hours:
        lane.open[np.argmin(np.where(lane.open, vms, len(lane.host) + 1))] = False
    lane.open[closed[opened]] = True
    lane.open |= draining & (without > TUNING.open_above * risk or not memory_fits)
    if (lane.open != before).any():
        lane.strained_hours, lane.calm_hours = -TUNING.patience_hours, 0


def _first_plans(
    problem: Problem, estimate: Estimate, queue: np.ndarray, cautions: list[float], slots: int, each: Callable
) -> list[Lane]:
    """On the fewest hosts. An attempt depends on their number alone, so it is made once for all lanes."""

    def attempt(hosts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        host, open = np.full(len(problem.memory), NO_HOST, np.int32), np.arange(slots) < hosts
        _act(problem, host, open, queue, None)
        vms = np.bincount(host + 1, minlength=slots + 1)[1:]
        return host, open, estimate.peaks(host, vms), max(np.count_nonzero(vms), 1)

    def lower_bound(caution: float) -> int:
        hosts = np.arange(1, slots + 1)
        too_small = hosts * problem.memory_limit < problem.memory.sum()
        return 1 + (estimate.too_hot_pooled(hosts, caution) | too_small).sum()

    attempts: dict[int, tuple] = {}
    wanted, lanes = dict(enumerate(each(lower_bound, cautions))), {}
    while wanted:
        new = list(set(wanted.values()) - set(attempts))
        attempts |= dict(zip(new, each(attempt, new), strict=True))
        for index in list(wanted):
            host, open, peaks, in_use = attempts[wanted.pop(index)]
            rate = estimate.odds(peaks, cautions[index]).sum() / in_use
            lanes[index] = Lane(cautions[index], host.copy(), open.copy())
            if rate > estimate.risk:
                assert not open.all(), "too few slots"
                wanted[index] = open.sum() + 1 + (rate > 10 * estimate.risk) * (open.sum() // 40)
    return list(lanes.values())


def replay(
    cluster: ClusterHours, cautions: np.ndarray, noise: np.ndarray, slots: int
) -> tuple[np.ndarray, np.ndarray]:
    """[L, 3, T] hosts, hot hosts and moves, and the [L, T, V] placements."""
    site, past = site_of(cluster.task.site), past_of(cluster.fleet, cluster.hours)
    hours = in_integers(workload_of(cluster.fleet, cluster.hours), np.zeros(len(cluster.hours), bool))
    (steps, vms), width, line = hours.requested.shape, len(past.window), float(site.hot) / 1000
    fine, was_live = np.ascontiguousarray(past.cpu, f32), np.ascontiguousarray(past.live)
    coarse, theta = coarser(fine, width), f32(TUNING.sharpness / line)
    cores, in_full = (np.zeros((vms, width, cpu.shape[2]), f32) for cpu in (coarse, fine))
    in_full = cores if cores.shape == in_full.shape else in_full
    pressure, growth = np.zeros((2, vms, cores[0].size), f32)
    parts = [slice(vms * part // THREADS, vms * (part + 1) // THREADS) for part in range(THREADS)]
    counts = np.zeros((len(cautions), 3, steps), np.int32)
    placements = np.zeros((len(cautions), steps, vms), np.int32)

    def prepare(part: slice) -> None:
        _scenarios(coarse[part], was_live[part], first, vcpus[part], cores[part])
        _pressures(cores[part], vcpus[part], theta, weights, (pressure[part], growth[part]))
        if due and in_full is not cores:
            _scenarios(fine[part], was_live[part], first, vcpus[part], in_full[part])

    def advance(index: int) -> None:
        lane = lanes[index]
        lane.host[~live] = NO_HOST
        if due and t:
            _review(lane, estimate, problem, mean, t - reviewed)
        budget, waiting = lane.budget + accrued, queue[lane.host[queue] == NO_HOST]
        before = lane.host.copy()
        moves = _act(problem, lane.host, lane.open, waiting, budget // MOVE_UNITS)
        lane.budget = min(budget - moves * MOVE_UNITS, max(accrued * HOURS_PER_DAY, 2 * MOVE_UNITS))
        hot = _totals(used, lane.host, slots).max(axis=1) > site.hot
        moved = np.count_nonzero((before != lane.host) & (before >= 0))
        counts[index, :, t] = np.count_nonzero(np.bincount(lane.host + 1)[1:]), hot.sum(), moved
        placements[index, t] = lane.host

    live, any_live, reviewed = np.zeros(vms, bool), np.asarray(was_live.any(axis=0)), 0
    # The lanes fill the cores, so BLAS's own threads would only wait for them.
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool, threadpool_limits(1):
        for t, (first, requested) in enumerate(zip(past.start, hours.requested, strict=True)):
            arrivals, live = np.flatnonzero((requested > 0) & ~live), requested > 0
            vcpus, used = requested.astype(f32) / 1000, np.ascontiguousarray(hours.used[t].T)
            due = t % REVIEW_HOURS == 0 or requested[arrivals].sum() > (SURGE - 1) * requested.sum()
            accrued, seen = round(site.moves_per_mille * live.sum()), any_live[first : first + width]
            age = np.where(seen | ~seen.any(), np.arange(width, 0, -1), np.inf).astype(f32)
            by_age = Scenarios(cores, age).weights
            hourly, recent = by_age(TUNING.half_life_hours), TUNING.recent_weight
            weights = (1 - recent) * hourly + recent * by_age(1)
            weights = np.repeat(weights / cores.shape[2], cores.shape[2])
            list(pool.map(prepare, parts))

            empty = np.log(weights.clip(1e-20)) - theta * line
            problem = Problem(pressure, growth, empty, hours.memory[t].copy(), int(site.limits.memory))
            weight = (pressure[arrivals].mean(axis=1) + pressure[arrivals].max(axis=1)) / 28
            size = np.maximum(weight, problem.memory[arrivals].astype(f32) / problem.memory_limit)
            queue = arrivals[np.argsort(-noise[arrivals] * size, kind="stable")]
            if due:
                estimate = Estimate(in_full, by_age(TUNING.estimate_half_life_hours), line, cluster.task.risk)
                mean = in_full.reshape(vms, -1) @ np.repeat(hourly / fine.shape[2], fine.shape[2])
            if not t:
                lanes = _first_plans(problem, estimate, queue, cautions.tolist(), slots, pool.map)
            list(pool.map(advance, range(len(lanes))))
            reviewed = t if due else reviewed
    return counts, placements
