"""The planner as the placer of a replay."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.devices import lane_by_lane
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK, Fleet
from protorail_jax.core.hosts import Hosts
from protorail_jax.planner import moves, sizing
from protorail_jax.planner.moves import NO_HOST, Packed, Problem
from protorail_jax.planner.scenarios import Forecaster, Scenarios, scenarios_from, single_scenario
from protorail_jax.planner.tuning import Tuning
from protorail_jax.policy import Beliefs, Forecast, Recent
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.control import GAIN, Control, Controller
from protorail_jax.simulator.environment import Action, State, environment_of, environment_over, reset
from protorail_jax.simulator.hosts import row_of
from protorail_jax.simulator.hour import Hour
from protorail_jax.simulator.loop import Replayed, run
from protorail_jax.simulator.workload import Workload, new_periods

WINDOW_HOURS = 3 * HOURS_PER_WEEK
REVIEW_HOURS = 4  # between two estimates of the risk, which read every sample
# Moves are guided by longer slots where the finest would pass these limits.
MOST_SCENARIOS, MOST_CELLS = 1024, 2**20  # K, and V × K


class Past(NamedTuple):
    """The usage history that a planned replay reads. Step t sees only a window of W hours before it."""

    cpu: Array  # [V, hours, N]
    live: Array  # [V, hours]
    window: Array  # [W] 0 to W - 1; its length is the window's
    start: Array  # [T] where each step's window begins
    service: Array  # [V]
    hour_of_week: Array  # [T]

    def recent(self, t: Array, vcpus: Array, beliefs: Beliefs) -> Recent:
        """What is known at step `t`, when the VMs have these [V] sizes and beliefs."""
        cpu, live = (
            lax.dynamic_slice_in_dim(each, row_of(self.start, t), len(self.window), axis=1)
            for each in (self.cpu, self.live)
        )
        return Recent(cpu, live, vcpus, self.service, row_of(self.hour_of_week, t), beliefs)


def past_of(fleet: Fleet, hours: np.ndarray, ahead: int = 0) -> Past:
    """Cuts out up to three weeks of the `fleet` before each of the [T] `hours`. Call it outside `jit`.

    For an oracle, each window holds so many hours `ahead` instead, from the hour itself.
    """
    width = ahead or min(WINDOW_HOURS, max(hours[-1] + -hours[-1] % HOURS_PER_DAY, HOURS_PER_DAY))
    first, end = hours[0] + ahead - width, hours[-1] + ahead
    beyond = (max(-first, 0), max(end - fleet.live.shape[1], 0))
    cpu, live = (
        np.pad(series[:, max(first, 0) : end], [(0, 0), beyond, (0, 0)][: series.ndim])
        for series in (fleet.samples, fleet.live)
    )
    start, hour_of_week = hours - hours[0], (fleet.first_hour_of_week + hours) % HOURS_PER_WEEK
    return Past(cpu, live, np.arange(width), start.astype(np.int32), fleet.service, hour_of_week)


def coarser(cpu: Array, hours: int) -> Array:
    """[V, ..., fewer slots] the peaks of longer slots, within the limits for a window of `hours`."""
    most, slots = min(MOST_SCENARIOS, MOST_CELLS // len(cpu)), cpu.shape[-1]
    kept = max(n for n in range(1, slots + 1) if slots % n == 0 and (n == 1 or hours * n <= most))
    return cpu.reshape(*cpu.shape[:-1], kept, -1).max(axis=-1)


def _move_off(
    packed: Packed, problem: Problem, open: Array, choose: Callable[[Packed, Array], Array], most: Numeric
) -> tuple[Packed, Array, Array]:
    """Moves the VM with the highest positive `choose` score while there is one and it fits somewhere."""
    Carry = tuple[Packed, Array, Array, Array]

    def move_one(carry: Carry) -> Carry:
        packed, open, done, _ = carry
        vm = jnp.argmax(choose(packed, open))
        target, fits = moves.cheapest_host(packed, problem, vm, open)
        open |= fits & (jnp.arange(len(open)) == target)
        return moves.moved(packed, problem, vm, target, fits), open, done + fits, fits

    def goes_on(carry: Carry) -> Array:
        return carry[3] & (carry[2] < most) & (choose(carry[0], carry[1]).max() > 0)

    return lax.while_loop(goes_on, move_one, (packed, open, jnp.int32(0), jnp.bool_(True)))[:3]


def _make_moves(
    problem: Problem, host: Array, open: Array, allowed: Array, least_gain: Numeric, noise: Array
) -> tuple[Packed, Array, Array]:
    """One hour's work: memory that has outgrown a host, then arrivals, then moves that pay, then a drain."""

    def overflowing(packed: Packed, _: Array) -> Array:
        return (packed.host >= 0) * (packed.memory[packed.host] < 0) * problem.memory

    packed, open, forced = _move_off(moves.packed_of(problem, host), problem, open, overflowing, len(host))
    packed, open = moves.place_waiting(packed, problem, open, noise)

    def on_a_closed_host(packed: Packed, open: Array) -> Array:
        return (packed.host >= 0) * ~open[packed.host] * (1.0 + problem.memory)

    # While a host drains, only a move that pays well comes before it.
    least_gain = jnp.where(on_a_closed_host(packed, open).any(), 1.0, least_gain)
    packed, paid = moves.descend(packed, problem, open, allowed - forced, least_gain)
    packed, open, drained = _move_off(packed, problem, open, on_a_closed_host, allowed - forced - paid)
    return packed, open, forced + paid + drained


def replay(
    workload: Workload,
    knowledge: Past | Forecast,
    hosts: Hosts,
    key: Array,
    options: SiteOptions = SiteOptions(),
    *,
    risk: Numeric = 0.01,
    caution: Numeric = 1.0,
    control: Numeric = False,
    caution_range: tuple[Numeric, ...] = (0.5, 4.0),
    beliefs: Beliefs = Beliefs(),
    start: Array | None = None,
    tuning: Tuning = Tuning(),
    forecaster: Forecaster | None = None,
    moves_per_day: Numeric | None = None,
) -> Replayed:
    """Simulates T hours of one cluster, in which the planner places and moves VMs and opens and drains hosts.

    Args:
        workload: T hours of V VMs, from `simulator.workload_of`.
        knowledge: What the planner goes by: a Past from `past_of`, or a Forecast that broadcasts to [T, V].
        hosts: The H hosts that the planner may open, in this order.
        key: Varies the order in which VMs are placed.
        options: The limits and the move budget. Their host size, packer and placement are not read.
        risk: The share of host-hours that may be hot.
        caution: Multiplies the load in the estimate of risk, or a Forecast's margin.
        control: Whether a controller adjusts the caution to meet `risk`.
        caution_range: The least and the most caution that the controller may set.
        beliefs: Broadcast to [T, V]. Read only with a Past.
        start: [V] each VM's host before the first hour, or -1. By default the plan of `fewest_hosts`.
        tuning: The planner's constants.
        forecaster: Gives its own scenarios from history's and a `Recent`. Read only with a Past.
        moves_per_day: In place of the options'. It may be traced, so that a sweep compiles once.
    """
    environment = environment_of(workload, hosts, dataclasses.replace(options, placement="planned"))
    if moves_per_day is not None:
        budgeted = environment.site._replace(moves_per_mille=1000 * moves_per_day)
        environment = environment_over(environment.hours, budgeted, environment.slots)
    (steps, vms), site, slots = workload.vcpus.shape, environment.site, environment.slots
    noise, review_gaps = moves.order_noise(key, vms), _review_gaps(environment.hours.requested)
    by_history = isinstance(knowledge, Past)
    each_lane: Callable[[Callable], Callable] = lane_by_lane if by_history else lambda function: function
    line = jnp.asarray(site.hot if by_history else site.limits.cpu) / 1000
    if isinstance(knowledge, Past):
        chex.assert_shape(knowledge.start, (steps,))
        past, coarse = knowledge, coarser(knowledge.cpu, len(knowledge.window))
    known = jax.tree.map(
        lambda field: jnp.broadcast_to(field, (steps, vms)), beliefs if by_history else knowledge[:3]
    )
    new_period = jnp.asarray(new_periods(np.arange(steps), options.period_hours))

    def scenarios_at(t: Array, rate: Array, in_full: bool) -> Scenarios:
        requested = row_of(environment.hours.requested, t)
        if not by_history:
            return single_scenario(rate * requested / 1000)
        seen = past if in_full else past._replace(cpu=coarse)
        return scenarios_from(seen.recent(t, requested / 1000, row_of(known, t)), forecaster, tuning)

    def situation(rate: Array, state: State, caution: Numeric) -> tuple[Array, Problem, sizing.Target]:
        hour = row_of(environment.hours, state.hour)
        if not by_history:
            advised = Forecast(*row_of(known, state.hour)).rate(caution)
            rate = jnp.where(new_period[state.hour] | (state.host == NO_HOST), advised, rate)
        scenarios = scenarios_at(state.hour, rate, in_full=False)
        if by_history:  # what it expects each VM to use
            rate = scenarios.cores.mean(axis=2) @ scenarios.weights(tuning.half_life_hours)
            rate = jnp.clip(1000 * rate / hour.requested.clip(1), 0.001, 1)
        problem = moves.problem_of(
            scenarios, line, hour.memory, jnp.asarray(site.limits.memory), hour.requested > 0, tuning
        )
        problem = problem._replace(
            allowed=hour.requested[:, None] <= jnp.rint(1000 * jnp.asarray(hosts.cores))
        )
        return rate, problem, sizing.Target(line, risk, caution if by_history else 1.0)

    Memory = tuple[Array, sizing.Review]  # the rates in force, and the last review

    def place(memory: Memory, state: State, _: Hour, caution: Array) -> tuple[Memory, Action, None]:
        (rate, problem, target), gap = situation(memory[0], state, caution), review_gaps[state.hour]

        def reviewed() -> sizing.Review:
            scenarios = scenarios_at(state.hour, rate, in_full=True)
            return each_lane(sizing.review)(memory[1], state.host, problem, scenarios, target, gap, tuning)

        review = lax.cond(gap > 0, reviewed, lambda: memory[1])
        packed, open, tried = each_lane(_make_moves)(
            problem, state.host, review.open, state.moves_left, tuning.least_gain, noise
        )
        return (rate, review._replace(open=open)), Action(packed.host, rate, tried=tried), None

    state, rate = reset(environment, start)[0], jnp.ones(vms)
    open = sizing.vms_on(state.host if start is None else start, slots) > 0
    if start is None:
        first_rate, problem, target = situation(rate, state, jnp.asarray(caution, jnp.float32))
        scenarios = scenarios_at(state.hour, first_rate, in_full=True)
        plan = each_lane(sizing.fewest_hosts)(problem, scenarios, line, risk, key, target.caution, tuning)[0]
        state, open = reset(environment, plan.host)[0], plan.open
    controller = Controller(caution, GAIN * control, Control(risk, *caution_range), np.ones(steps, bool))
    return run(environment, state, place, (rate, sizing.Review(open, *jnp.zeros(2))), controller)


def _review_gaps(requested: Array) -> Array:
    """[T] the hours since the last review, else 0. One is due at intervals, and when many VMs arrive."""
    step, live = jnp.arange(len(requested)), requested > 0
    arrived = (requested * ~jnp.roll(live, 1, axis=0)).sum(axis=1, dtype=jnp.float32)
    due = (step > 0) & (
        (step % REVIEW_HOURS == 0) | (arrived > (sizing.SURGE - 1) * requested.sum(axis=1, dtype=jnp.float32))
    )
    return due * (step - jnp.roll(lax.cummax(due * step), 1))
