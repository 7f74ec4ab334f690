"""The rival: a whole best-fit replay in Numba, a lane to a thread, with rates that are set every hour.

It makes one pass over the VMs an hour, keeps its totals through every move, and searches open hosts only.
"""

# Numba has its own types for NumPy's integers.
# mypy: disable-error-code="arg-type, assignment"

import numba
import numpy as np

from protorail_jax.simulator.environment import MOVE_UNITS
from protorail_jax.simulator.mover import DRAIN_SLACK, RELIEF_RESERVE_HOURS, RELIEF_TOLERANCE

CPU, MEMORY, COUNT, USED, LARGEST = range(5)  # the rows of `held`, which has a column for each host
BITS = 10  # of a host's index in a key
HUGE = 2**30
inline = numba.njit(inline="always")


@inline
def _choose(held: np.ndarray, top: int, cpu: int, memory: int, limits: tuple[int, ...], barred: int) -> int:
    """The fullest host in use that fits, else the first empty one. Hosts from `top` on are empty."""
    best, most_cpu, most_memory = np.int32(2**31 - 1), np.int32(limits[0] - cpu), np.int32(limits[1] - memory)
    for host in range(min((top + 17) & -16, held.shape[1])):
        left = np.int32(most_cpu - held[CPU, host]) if held[CPU, host] else np.int32(HUGE >> BITS)
        misfit = (left < 0) | (held[MEMORY, host] > most_memory) | (host == barred)
        best = min(best, np.int32((left << BITS | host) & 2**31 - 1 | -np.int32(misfit) & 2**31 - 2**BITS))
    return best & 2**BITS - 1


@inline
def _shift(held: np.ndarray, host: int, cpu: int, memory: int, used: int, sign: int) -> None:
    held[CPU, host] += sign * cpu
    held[MEMORY, host] += sign * memory
    held[COUNT, host] += sign
    held[USED, host] += sign * used


@numba.njit
def _smallest_that_covers(size: np.ndarray, where: np.ndarray, source: int, excess: int) -> int:
    best, chosen = HUGE + 1, 0
    for vm in range(len(size)):
        if where[vm] == source:
            key = size[vm] if size[vm] >= excess else HUGE - size[vm]
            if key < best:
                best, chosen = key, vm
    return chosen


@numba.njit
def _source(held: np.ndarray, top: int, limits: tuple[int, ...], may_drain: bool) -> tuple[int, int]:
    """The host to relieve and its excess, or the host to drain and 0, or -1."""
    source, excess, room, memory, in_use, roomiest, second = -1, 0, 0, 0, 0, 0, 0
    for host in range(top):
        if held[COUNT, host]:
            own = limits[0] - held[CPU, host]
            if held[COUNT, host] > 1 and -own > max(excess, int(RELIEF_TOLERANCE * limits[0])):
                source, excess = host, -own
            room, memory, in_use = room + own, memory + held[MEMORY, host], in_use + 1
            roomiest, second = max(roomiest, own), max(second, min(roomiest, own))
    if excess or not may_drain or room < limits[0] + int(DRAIN_SLACK * limits[0]):
        return source, excess
    if memory <= (in_use - 1) * limits[1]:
        for host in range(top):
            elsewhere = second if limits[0] - held[CPU, host] == roomiest else roomiest
            fewest = source < 0 or held[COUNT, host] < held[COUNT, source]
            if held[COUNT, host] and held[LARGEST, host] <= elsewhere and fewest:
                source = host
    return source, 0


@numba.njit
def _lane(
    hours: tuple[np.ndarray, ...], caution: float, site: tuple[int, ...], sticky: bool, counts: np.ndarray
) -> None:
    requested, memory, used, margin, queue, lengths = hours
    vms, limits, (line, slots, per_mille) = requested.shape[1], site[:2], site[2:]
    where, before, cpu = np.full(vms, -1, np.int32), np.empty(vms, np.int32), np.empty(vms, np.int32)
    held, budget = np.zeros((5, slots), np.int32), 0
    for t in range(len(requested)):
        live, top, moves = 0, 0, 0
        for vm in range(vms):
            rate = min(max(caution * margin[t, vm], np.float32(0.01)), np.float32(1))
            cpu[vm] = np.int32(np.ceil(rate * np.float32(requested[t, vm])))
            before[vm] = where[vm] if requested[t, vm] > 0 else -1
            where[vm] = before[vm] if sticky else -1
            live, top = live + (requested[t, vm] > 0), max(top, where[vm] + 1)
        held[:] = 0
        for vm in range(vms * sticky):
            if where[vm] >= 0:
                host = np.uint32(where[vm])
                _shift(held, host, cpu[vm], memory[t, vm], used[t, vm], 1)
                held[LARGEST, host] = max(held[LARGEST, host], cpu[vm])

        while top and held[MEMORY, :top].max() > limits[1]:
            source = np.argmax(held[MEMORY] > limits[1])
            vm = _smallest_that_covers(memory[t], where, source, held[MEMORY, source] - limits[1])
            where[vm] = target = _choose(held, top, cpu[vm], memory[t, vm], limits, source)
            _shift(held, source, cpu[vm], memory[t, vm], used[t, vm], -1)
            _shift(held, target, cpu[vm], memory[t, vm], used[t, vm], 1)
            held[LARGEST, source] = (cpu * (where == source)).max()
            held[LARGEST, target] = max(held[LARGEST, target], cpu[vm])
            top, moves = max(top, target + 1), moves + 1

        for vm in queue[t, : lengths[t]]:
            where[vm] = target = _choose(held, top, cpu[vm], memory[t, vm], limits, -1)
            _shift(held, target, cpu[vm], memory[t, vm], used[t, vm], 1)
            held[LARGEST, target], top = max(held[LARGEST, target], cpu[vm]), max(top, target + 1)

        if sticky:
            accrued = per_mille * live
            most_kept, budget = max(24 * accrued, MOVE_UNITS), budget + accrued
            in_hand = min(accrued * RELIEF_RESERVE_HOURS, most_kept - MOVE_UNITS) // MOVE_UNITS
            while moves < budget // MOVE_UNITS:
                source, excess = _source(held, top, limits, moves < budget // MOVE_UNITS - in_hand)
                if source < 0:
                    break
                vm = _smallest_that_covers(cpu, where, source, excess)
                target = _choose(held, top, cpu[vm], memory[t, vm], limits, source)
                if not excess and not held[COUNT, target]:
                    break
                _shift(held, source, cpu[vm], memory[t, vm], used[t, vm], -1)
                _shift(held, target, cpu[vm], memory[t, vm], used[t, vm], 1)
                where[vm], top, moves = target, max(top, target + 1), moves + 1
            budget = min(budget - moves * MOVE_UNITS, most_kept)
        moves = 0
        for vm in range(vms):
            moves += (before[vm] >= 0) & (before[vm] != where[vm])
        for host in range(top):
            counts[0, t] += held[COUNT, host] > 0
            counts[1, t] += held[USED, host] > line
        counts[2, t] = moves


@numba.njit(parallel=True)
def replay(
    hours: tuple[np.ndarray, ...],
    seeds: np.ndarray,
    cautions: np.ndarray,
    site: tuple[int, ...],
    sticky: bool,
) -> np.ndarray:
    """[L, 3, T] hosts, hot hosts and moves.

    `hours` has [T, V] requests, memory, use and margins, the [S, T, V] queues and their [T] lengths. `site`
    has the limits of CPU and memory, the hot line, the host slots, and moves a day for each 1,000 VMs.
    """
    requested, memory, used, margin, queues, lengths = hours
    counts = np.zeros((len(seeds), 3, len(requested)), np.int32)
    for lane in numba.prange(len(seeds)):
        own = requested, memory, used, margin, queues[seeds[lane]], lengths
        _lane(own, cautions[lane], site, sticky, counts[lane])
    return counts
