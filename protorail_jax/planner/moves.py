"""Placing and moving VMs in JAX, so that the hosts' summed cost falls."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.planner.cost import (
    LEAVERS,
    Leaving,
    empty_log_cost,
    move_gains,
    pays,
    swap_gains,
    theta_of,
)
from protorail_jax.planner.risk import pressure, slot_weights
from protorail_jax.planner.scenarios import Scenarios
from protorail_jax.planner.tuning import Tuning

NO_HOST = -1
PARTNERS = 32  # VMs of another host that are tried for a swap
FAILURES = 3  # hosts in a row that no change helps, after which the search ends
_MOST_LOG = 40.0  # products of two such exponentials stay within float32


class Problem(NamedTuple):
    """The cost and the hard limits of placing V VMs on H hosts, over K scenarios. See `problem_of`."""

    pressure: Array  # [V, K] what a VM adds to the log of its host's cost
    empty_log_cost: Array  # [H, K] that log for an empty host: log wₖ − θ × line
    memory: Array  # [V] whole numbers
    memory_limit: Array  # [H] in the same unit
    live: Array  # [V] bool
    allowed: Array | None = None  # [V, H] bool: the VM may run on the host
    movable: Array | None = None  # [V] bool: `improve` may move the VM
    apart: Array | None = None  # [V, G] bool: two VMs of a group never share a host


class Plan(NamedTuple):
    """Where the VMs are, and which hosts may take more."""

    host: Array  # [V] each VM's host, -1 for none
    open: Array  # [H] bool


def problem_of(
    scenarios: Scenarios,
    line: Array,
    memory: Array,
    memory_limit: Array,
    live: Array,
    tuning: Tuning = Tuning(),
) -> Problem:
    """Builds the placement problem for these scenarios. Add further limits with `_replace`.

    Args:
        line: [H] the use in cores above which each host is hot.
        memory: [V] each VM's memory, as whole numbers such as MiB.
        memory_limit: [H] each host's memory, in the same unit.
        live: [V] bool, which VMs need a host.
    """
    chex.assert_equal_shape([line, memory_limit])
    chex.assert_shape([memory, live], scenarios.cores.shape[:1])
    theta = theta_of(jnp.asarray(line), tuning)
    empty = empty_log_cost(slot_weights(scenarios, tuning), theta, line[:, None])
    return Problem(pressure(scenarios, theta, tuning), empty, jnp.asarray(memory), memory_limit, live)


class Packed(NamedTuple):
    """A plan with its hosts' running totals."""

    host: jax.Array  # [V]
    log_cost: jax.Array  # [H, K]
    cost: jax.Array  # [H, K] its exponential
    memory: jax.Array  # [H] free
    groups: jax.Array | None  # [H, G] members


def _exp(logs: Array) -> jax.Array:
    return jnp.exp(jnp.minimum(logs, _MOST_LOG))


def packed_of(problem: Problem, host: Array) -> Packed:
    def total(values: Array) -> jax.Array:
        return jax.ops.segment_sum(values, host, len(problem.memory_limit))

    log_cost = total(problem.pressure) + problem.empty_log_cost
    groups = None if problem.apart is None else total(problem.apart.astype(jnp.int32))
    return Packed(
        jnp.asarray(host), log_cost, _exp(log_cost), -total(problem.memory) + problem.memory_limit, groups
    )


def _added(packed: Packed, problem: Problem, vm: Array, host: Array, sign: Numeric) -> Packed:
    """Puts a VM's load on a host's totals, takes it off (-1), or does nothing (0)."""
    log_cost = packed.log_cost.at[host].set(packed.log_cost[host] + sign * problem.pressure[vm])
    here = sign * (jnp.arange(len(packed.memory)) == host)
    return packed._replace(
        log_cost=log_cost,
        cost=packed.cost.at[host].set(_exp(log_cost[host])),  # reading the old table would make XLA copy it
        memory=packed.memory - here * problem.memory[vm],
        groups=None
        if problem.apart is None or packed.groups is None
        else packed.groups + here[:, None] * problem.apart[vm],
    )


def _put(packed: Packed, problem: Problem, vm: Array, target: Array, wanted: Array) -> Packed:
    host = jnp.where(wanted & (jnp.arange(len(packed.host)) == vm), target, packed.host)
    return _added(packed, problem, vm, target, 1 * wanted)._replace(host=host)


def moved(packed: Packed, problem: Problem, vm: Array, target: Array, wanted: Array) -> Packed:
    return _put(_added(packed, problem, vm, packed.host[vm], -1 * wanted), problem, vm, target, wanted)


def _fits(packed: Packed, problem: Problem, vms: Array) -> Array:
    """[C, H] whether each of [C] VMs could join each host now."""
    fits = problem.memory[vms, None] <= packed.memory
    if problem.allowed is not None:
        fits &= problem.allowed[vms]
    if problem.apart is not None and packed.groups is not None:
        fits &= ~(problem.apart[vms, None] & (packed.groups > 0)).any(axis=2)
    return fits


def cheapest_host(packed: Packed, problem: Problem, vm: Array, open: Array) -> tuple[Array, Array]:
    """The open host whose cost the VM raises least, else the first that it fits; and whether any does."""
    fits = _fits(packed, problem, vm[None])[0] & (jnp.arange(len(open)) != packed.host[vm])
    rise = (packed.cost * (_exp(problem.pressure[vm]) - 1)).sum(axis=1)
    best = jnp.argmin(jnp.where(fits & open, rise, jnp.inf))
    return jnp.where((fits & open).any(), best, jnp.argmax(fits)), fits.any()


def _as_arrays(problem: Problem) -> Problem:
    return jax.tree.map(jnp.asarray, problem)


def place_waiting(packed: Packed, problem: Problem, open: Array, noise: Array) -> tuple[Packed, Array]:
    waiting = problem.live & (packed.host == NO_HOST)
    # Heavy VMs first, by CPU or by memory, while there is still a choice.
    weight = (problem.pressure.mean(axis=1) + problem.pressure.max(axis=1)) / 28
    size = noise * jnp.maximum(weight, problem.memory / problem.memory_limit.max())

    def place_one(carry: tuple[Packed, Array, Array]) -> tuple[Packed, Array, Array]:
        packed, open, waiting = carry
        vm = jnp.argmax(jnp.where(waiting, size, -1))
        target, fits = cheapest_host(packed, problem, vm, open)
        open |= fits & (jnp.arange(len(open)) == target)
        return _put(packed, problem, vm, target, fits), open, waiting & (jnp.arange(len(waiting)) != vm)

    return lax.while_loop(lambda carry: carry[2].any(), place_one, (packed, open, waiting))[:2]


def order_noise(key: Array, vms: int) -> Array:
    """[V] random factors near 1 on the VMs' sizes, so that each seed places them in another order."""
    return jnp.exp(0.2 * jax.random.normal(key, (vms,)))


def place(problem: Problem, plan: Plan, key: Array) -> Plan:
    """Gives a host to each live VM that has none in `plan`, largest first; `key` varies that order.

    A VM goes to the open host whose cost it raises least. A closed host opens only if no open one fits, and a
    VM that fits nowhere stays at -1.
    """
    problem = _as_arrays(problem)
    packed, open = place_waiting(
        packed_of(problem, plan.host), problem, jnp.asarray(plan.open), order_noise(key, len(plan.host))
    )
    return Plan(packed.host, open)


class _Change(NamedTuple):
    gain: Array
    vm: Array
    target: Array
    partner: Array  # which goes the other way, or -1


def _best_change(packed: Packed, problem: Problem, open: Array, source: Array, may_swap: Array) -> _Change:
    """The move off `source`, or the swap with one other host, that gains most for each VM moved."""
    movable = problem.live & (True if problem.movable is None else problem.movable)

    def among(host: Array, count: int) -> tuple[Array, Array, Leaving]:
        """The VMs of a host that weigh most where the source is at risk, and which of those rows are VMs."""
        score = problem.pressure @ (packed.cost[source] / packed.cost[source].sum())
        best, vms = lax.top_k(jnp.where(movable & (packed.host == host), score, -1), min(count, len(score)))
        logs = jnp.minimum(problem.pressure[vms], _MOST_LOG)
        return vms, best >= 0, Leaving(host, jnp.exp(logs), packed.cost[host] * jnp.exp(-logs))

    leavers, is_leaver, leaving = among(source, LEAVERS)
    gain = move_gains(packed.cost, leaving)
    others = open & (jnp.arange(len(open)) != source)
    valid = is_leaver[:, None] & others & _fits(packed, problem, leavers)
    move_gain = jnp.where(valid, gain, -jnp.inf)
    leaver, target = jnp.divmod(jnp.argmax(move_gain), len(open))

    other = jnp.argmax(jnp.where(others, gain[0], -jnp.inf))
    partners, is_partner, coming = among(other, PARTNERS)
    # One goes first, so that no step needs room that only the other's leaving would free.
    room_then = packed.memory[source] + problem.memory[leavers, None]
    fits_back = problem.memory[partners] <= room_then
    fits_back &= _fits(packed._replace(memory=jnp.asarray(problem.memory_limit)), problem, partners)[
        :, source
    ]
    valid = may_swap & valid[:, other, None] & is_partner & fits_back
    swap_gain = jnp.where(valid, swap_gains(packed.cost, leaving, coming) / 2, -jnp.inf)
    swapper, partner = jnp.divmod(jnp.argmax(swap_gain), len(partners))
    move = _Change(move_gain.max(), leavers[leaver], target, jnp.int32(-1))
    swap = _Change(swap_gain.max(), leavers[swapper], other, partners[partner])
    return jax.tree.map(lambda one, two: jnp.where(swap.gain > move.gain, two, one), move, swap)


def descend(
    packed: Packed, problem: Problem, open: Array, most_moves: Numeric, least_gain: Numeric
) -> tuple[Packed, Array]:
    Carry = tuple[Packed, Array, Array, Array]

    def change_one(carry: Carry) -> Carry:
        packed, moves, stuck, failures = carry
        cost = packed.cost.sum(axis=1)
        source = jnp.argmax(jnp.where(open & ~stuck, cost, -1))
        change = _best_change(packed, problem, open, source, moves + 2 <= most_moves)
        made = pays(change.gain, cost, open, source, least_gain)
        swaps = made & (change.partner >= 0)
        packed = moved(packed, problem, change.vm, change.target, made)
        packed = moved(packed, problem, change.partner, source, swaps)
        stuck |= ~made & (jnp.arange(len(open)) == source)
        return packed, moves + made + swaps, stuck, jnp.where(made, 0, failures + 1)

    def goes_on(carry: Carry) -> Array:
        return (carry[1] < most_moves) & (carry[3] < FAILURES)

    start: Carry = (packed, jnp.int32(0), jnp.zeros(len(open), bool), jnp.int32(0))
    return lax.while_loop(goes_on, change_one, start)[:2]


def improve(
    problem: Problem, plan: Plan, most_moves: Numeric, least_gain: Numeric = Tuning().least_gain
) -> tuple[Plan, Array]:
    """Lowers a plan's cost by moving or swapping VMs off the costliest open hosts.

    Args:
        most_moves: The most VMs to move. A swap counts as two.
        least_gain: The least fall in cost that is worth a move, as a share of a typical host's cost.

    Returns:
        The new plan, and the number of moves made.
    """
    problem = _as_arrays(problem)
    packed, moves = descend(
        packed_of(problem, plan.host), problem, jnp.asarray(plan.open), most_moves, least_gain
    )
    return plan._replace(host=packed.host), moves
