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
from protorail_jax.simulator.hosts import NO_HOST, first_least, load_of, row_of, with_one, with_row

PARTNERS = 32  # VMs of another host that are tried for a swap
FAILURES = 3  # hosts in a row that no change helps, after which the search ends
_FEW_CELLS = 2**17  # of the VMs' pressures, which then stay in a CPU's cache
_LAST_RESORT = 3e38  # a cost above all others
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
        scenarios: What the V VMs may use.
        line: [H] the use in cores above which each host is hot.
        memory: [V] each VM's memory, as whole numbers such as MiB.
        memory_limit: [H] each host's memory, in the same unit.
        live: [V] bool, which VMs need a host.
        tuning: The planner's constants.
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


def _reassigned(packed: Packed, problem: Problem, vm: Array, signs: list[tuple[Array, Numeric]]) -> Packed:
    """Adds a VM's load to hosts' totals, each with a sign of 1, -1 or 0."""
    log_cost, cost, memory, groups = packed[1:]
    for host, sign in signs:
        log_cost = with_row(log_cost, host, row_of(log_cost, host) + sign * row_of(problem.pressure, vm))
        here = sign * (jnp.arange(len(memory)) == host)
        memory -= here * load_of(problem.memory, vm)
        if problem.apart is not None and groups is not None:
            groups += here[:, None] * row_of(problem.apart, vm)
    for host, _ in signs:  # reading `log_cost` between its updates would make XLA copy it
        cost = with_row(cost, host, _exp(row_of(log_cost, host)))
    return Packed(packed.host, log_cost, cost, memory, groups)


def moved(packed: Packed, problem: Problem, vm: Array, target: Array, wanted: Numeric = True) -> Packed:
    """With a placed VM on `target`, if that is `wanted`."""
    source = load_of(packed.host, vm)
    packed = _reassigned(packed, problem, vm, [(source, -1 * wanted), (target, 1 * wanted)])
    return packed._replace(host=with_one(packed.host, vm, jnp.where(wanted, target, source)))


def _admits(packed: Packed, problem: Problem, vms: Array, hosts: Array | slice = slice(None)) -> Array:
    """[C, H] whether the rules let each of [C] VMs join each host now; [C] for one host. Memory aside."""
    admits = jnp.bool_(True) if problem.allowed is None else problem.allowed[vms, hosts]
    if problem.apart is not None and packed.groups is not None:
        admits &= ~(problem.apart[vms] @ (packed.groups[hosts] > 0).T)
    return admits


def _fits(packed: Packed, problem: Problem, vms: Array) -> Array:
    """[C, H] whether each of [C] VMs could join each host now."""
    return (problem.memory[vms, None] <= packed.memory) & _admits(packed, problem, vms)


def cheapest_host(packed: Packed, problem: Problem, vm: Array, open: Array) -> tuple[Array, Array]:
    """The open host whose cost the VM raises least, else the first that it fits; and whether any does."""
    index = jnp.arange(len(open))
    fits = _fits(packed, problem, vm[None])[0] & (index != load_of(packed.host, vm))
    rise = packed.cost @ (_exp(row_of(problem.pressure, vm)) - 1)
    return jnp.argmin(jnp.where(fits, jnp.where(open, rise, _LAST_RESORT), jnp.inf)), fits.any()


def _as_arrays(problem: Problem) -> Problem:
    return jax.tree.map(jnp.asarray, problem)


def place_waiting(packed: Packed, problem: Problem, open: Array, noise: Array) -> tuple[Packed, Array]:
    """`place` on running totals, with the [V] `order_noise`. Returns the open hosts too."""
    waiting = problem.live & (packed.host == NO_HOST)
    # Heavy VMs first, by CPU or by memory, while there is still a choice.
    cpu_share = (problem.pressure.mean(axis=1) + problem.pressure.max(axis=1)) / 2 / Tuning().sharpness
    size = noise * jnp.maximum(cpu_share, problem.memory / problem.memory_limit.max())

    def place_one(_: Array, carry: tuple[Packed, Array, Array]) -> tuple[Packed, Array, Array]:
        packed, open, order = carry
        vm = first_least(order)
        target, fits = cheapest_host(packed, problem, vm, open)
        open |= fits & (jnp.arange(len(open)) == target)
        packed = _reassigned(packed, problem, vm, [(target, 1 * fits)])
        host = with_one(packed.host, vm, jnp.where(fits, target, NO_HOST))
        return packed._replace(host=host), open, with_one(order, vm, jnp.float32(1))

    return lax.fori_loop(0, waiting.sum(), place_one, (packed, open, jnp.where(waiting, -size, 1)))[:2]


def order_noise(key: Array, vms: int) -> Array:
    """[V] random factors near 1 on the VMs' sizes, so that each seed places them in another order."""
    return jnp.exp(0.2 * jax.random.normal(key, (vms,)))


def place(problem: Problem, plan: Plan, key: Array) -> Plan:
    """Gives a host to each live VM of `problem` with none in `plan`, largest first; `key` varies the order.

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


def _scores(pressure: Array, weights: Array, chosen: Array) -> Array:
    """[V] `pressure @ weights` for the `chosen` VMs, and -1 for the others."""
    if jax.default_backend() != "cpu" or pressure.size < _FEW_CELLS or pressure.shape[1] == 1:
        return jnp.where(chosen, pressure @ weights, -1)
    # On a CPU, reading every VM's row takes longer than a loop over the few that are wanted.
    end = len(chosen)
    index = jnp.where(chosen, jnp.arange(end), end)

    def score_one(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        vm, scores = carry
        return jnp.where(index > vm, index, end).min(), with_one(scores, vm, row_of(pressure, vm) @ weights)

    return lax.while_loop(lambda carry: carry[0] < end, score_one, (index.min(), jnp.full(end, -1.0)))[1]


def _best_change(packed: Packed, problem: Problem, open: Array, source: Array, may_swap: Array) -> _Change:
    """The move off `source`, or the swap with one other host, that gains most for each VM moved."""
    movable = problem.live & (True if problem.movable is None else problem.movable)
    at_risk = row_of(packed.cost, source) / row_of(packed.cost, source).sum()

    def among(host: Array, count: int) -> tuple[Array, Array, Leaving]:
        """The VMs of a host that weigh most where the source is at risk, and which of those rows are VMs."""
        score = _scores(problem.pressure, at_risk, movable & (packed.host == host))
        best, vms = lax.top_k(score, min(count, len(score)))
        lift = _exp(jnp.take(problem.pressure, vms, axis=0, mode="clip"))
        lift = lax.optimization_barrier(lift)  # or XLA turns the division into a second exponential
        return vms, best >= 0, Leaving(host, lift, row_of(packed.cost, host) / lift)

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
    fits_back = (problem.memory[partners] <= room_then) & _admits(packed, problem, partners, source)
    valid = may_swap & valid[:, other, None] & is_partner & fits_back
    swap_gain = jnp.where(valid, swap_gains(packed.cost, leaving, coming) / 2, -jnp.inf)
    swapper, partner = jnp.divmod(jnp.argmax(swap_gain), len(partners))
    move = _Change(move_gain.max(), leavers[leaver], target, jnp.int32(-1))
    swap = _Change(swap_gain.max(), leavers[swapper], other, partners[partner])
    return jax.tree.map(lambda one, two: jnp.where(swap.gain > move.gain, two, one), move, swap)


def descend(
    packed: Packed, problem: Problem, open: Array, most_moves: Numeric, least_gain: Numeric
) -> tuple[Packed, Array]:
    """`improve` on running totals."""
    Carry = tuple[Packed, Array, Array, Array]

    def change_one(carry: Carry) -> Carry:
        packed, moves, stuck, failures = carry
        cost = packed.cost.sum(axis=1)
        source = jnp.argmax(jnp.where(open & ~stuck, cost, -1))
        change = _best_change(packed, problem, open, source, moves + 2 <= most_moves)
        made = pays(change.gain, cost, open, source, least_gain)
        swaps = made & (change.partner >= 0)
        vms, targets = jnp.stack([change.vm, change.partner]), jnp.stack([change.target, source])
        packed = lax.fori_loop(
            0, 1 * made + swaps, lambda i, packed: moved(packed, problem, vms[i], targets[i]), packed
        )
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
        problem: From `problem_of`.
        plan: Has a host for every live VM.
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
