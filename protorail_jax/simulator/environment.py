"""The simulator as an environment: an action places the VMs for an hour, and a step scores it."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.devices import lane_by_lane
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.hosts import Hosts
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.hosts import NO_HOST, Limits, row_of, totals
from protorail_jax.simulator.hour import Hour, Outcome, Site, reserve
from protorail_jax.simulator.workload import Workload, in_integers, new_periods, site_of

MOVE_UNITS = HOURS_PER_DAY * 1000  # the budget counts in these parts of a move, so that it accrues exactly
# A day's budget and the next hour's must fit int32, so at most about 3,500 moves accrue in an hour.
_MOST_ACCRUED = 2**31 // (HOURS_PER_DAY + 1)


class Budget(NamedTuple):
    """In MOVE_UNITS. Unspent moves keep for a day: a platform cannot make a week's moves in one hour."""

    accrued: Array
    most_kept: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Environment:
    """All that no action changes. It holds the future, so an agent reads only its Observation."""

    hours: Hour  # stacked over T
    site: Site
    budget: Budget  # [T] each
    amounts: Array  # [T, V, 3 + N] to sum by host: 1, memory now and next hour, and use in each slot
    slots: int = dataclasses.field(metadata={"static": True})  # H


class State(NamedTuple):
    """A cluster at the start of an hour, when the VMs that depart have gone."""

    hour: Array  # [] counts from 0
    host: Array  # [V], -1 for a VM that waits or is not live
    memory: Array  # [H] MiB that each host's VMs need now
    move_budget: Array  # [] in MOVE_UNITS; negative after moves that memory forced
    void: Array  # [] bool, an action or the start was invalid

    @property
    def moves_left(self) -> Array:
        return self.move_budget // MOVE_UNITS


class Observation(NamedTuple):
    """What an agent may know when it acts. CPU is in millicores and memory in MiB."""

    host: Array  # [V], -1 for a VM that waits or is not live
    requested: Array  # [V] CPU; 0 where the VM is not live
    memory: Array  # [V]
    used: Array  # [V] CPU at the VM's peak of the hour before; 0 where that was not seen
    free_memory: Array  # [H]; negative where VMs have outgrown a host, and some must leave
    moves_left: Array  # [] how many VMs may change host, besides those that leave an outgrown one
    action_mask: Array  # [V, H] bool: this VM may take this host, if no other VM comes or goes
    done: Array  # [] bool, the hours are over or the episode is void


class Action(NamedTuple):
    """A placement, with what it reserves. That sets only `saved_cores` and `memory_bound`."""

    host: Array  # [V] each VM's host for this hour; not read where the VM is not live
    rate: Numeric = 1.0  # [V] the share of its vCPUs that each VM reserves
    reserved: Array | None = None  # [H] millicores, in place of the sums that follow from `rate`
    tried: Numeric = 0  # [] moves to charge at least, for a search that pays for each of its steps


class Tally(NamedTuple):
    """What each of H hosts holds under an action."""

    vms: Array  # [H]
    memory: Array  # [H] MiB
    next_memory: Array  # [H] MiB that those VMs need an hour later
    used: Array  # [N, H] millicores in each slot


def environment_over(hours: Hour, site: Site, slots: int) -> Environment:
    """`environment_of` for [T] `hours` that are already in integers."""
    live = hours.requested > 0
    accrued = jnp.round(site.moves_per_mille * live.sum(axis=1)).astype(jnp.int32).clip(max=_MOST_ACCRUED)
    budget = Budget(accrued, jnp.maximum(accrued * HOURS_PER_DAY, site.moves_kept * MOVE_UNITS))
    sizes = jnp.stack([live, hours.memory, jnp.roll(hours.memory, -1, axis=0)], axis=2)
    amounts = jnp.concatenate([sizes, hours.used.swapaxes(1, 2)], axis=2)
    return Environment(hours, site, budget, amounts, slots)


def environment_of(workload: Workload, hosts: Hosts, options: SiteOptions = SiteOptions()) -> Environment:
    """Builds the environment that `reset` and `step` take.

    Args:
        workload: T hours of V VMs, from `workload_of`.
        hosts: The H hosts that an action may use.
        options: The hot line and the move budget. Under `repack`, the first hour of a period has free moves.
    """
    chex.assert_rank([workload.vcpus, hosts.cores], [2, 1])
    chex.assert_equal_shape([hosts.cores, hosts.memory_gb])
    chex.assert_equal_shape_prefix([workload.vcpus, workload.memory_gb], 2)
    steps, vms = workload.vcpus.shape
    chex.assert_shape(workload.cpu, (steps, ..., vms))
    clear = new_periods(np.arange(steps), options.period_hours) & (options.placement == "repack")
    return environment_over(in_integers(workload, clear), site_of(options, hosts), len(hosts.cores))


def _moves(state: State, host: Array) -> Array:
    return jnp.sum((state.host != NO_HOST) & (host != state.host))


def _on_outgrown_host(state: State, limits: Limits) -> Array:
    """[V] bool. These VMs may leave whatever the budget, since memory is never oversubscribed."""
    return (state.host >= 0) & (state.memory > limits.memory)[state.host]


def _overspends(state: State, host: Array, limits: Limits, moves: Array) -> Array:
    """Whether the `moves` to these hosts pass the budget, apart from those that memory forces."""

    def unforced() -> Array:  # slow, since it looks up each VM's host
        return jnp.sum((state.host != NO_HOST) & (host != state.host) & ~_on_outgrown_host(state, limits))

    allowed = state.moves_left.clip(0)
    return lax.cond(moves > allowed, unforced, lambda: moves) > allowed


def _observe(environment: Environment, state: State) -> Observation:
    hour, before = (row_of(environment.hours, t) for t in (state.hour, jnp.maximum(state.hour - 1, 0)))
    live, free = hour.requested > 0, environment.site.limits.memory - state.memory
    moves_left = jnp.where(hour.clear, live.sum(), state.moves_left.clip(0))
    may_move = (moves_left > 0) | (state.host == NO_HOST) | _on_outgrown_host(state, environment.site.limits)
    stays = state.host[:, None] == jnp.arange(environment.slots)
    mask = jnp.where(stays, free >= 0, may_move[:, None] & (hour.memory[:, None] <= free)) | ~live[:, None]
    used = (state.hour > 0) * before.used.max(axis=0)
    done = state.void | (state.hour >= len(environment.amounts))
    return Observation(state.host, hour.requested, hour.memory, used, free, moves_left, mask, done)


def reset(environment: Environment, start: Array | None = None) -> tuple[State, Observation]:
    """The state before the first hour, and what an agent sees of it.

    Args:
        environment: From `environment_of`.
        start: [V] each VM's host, or -1. A host that does not exist is an error, or under `jit` a void start.
    """
    hour, slots, zero = row_of(environment.hours, 0), environment.slots, jnp.int32(0)
    host, memory, void = jnp.full(len(hour.memory), NO_HOST), jnp.zeros(slots, jnp.int32), jnp.bool_(False)
    if start is not None:
        chex.assert_equal_shape([start, host])
        chex.assert_type(start, int, custom_message="`start` holds the hosts' indices.")
        unknown = (start < NO_HOST) | (start >= slots)
        if not isinstance(unknown, jax.core.Tracer) and np.any(np.asarray(unknown)):
            raise ValueError(f"`start` must hold -1 or one of the hosts 0 to {slots - 1}.")
        host = jnp.where((hour.requested > 0) & ~unknown, jnp.asarray(start, jnp.int32), NO_HOST)
        memory, void = totals(hour.memory, host, slots), jnp.any(unknown)
    state = State(zero, host, memory, environment.budget.accrued[0], void)
    return state, _observe(environment, state)


@jax.jit
def step(
    environment: Environment, state: State, action: Array | Action
) -> tuple[State, Observation, Outcome]:
    """Places the VMs as the action says, and then sees what they used in the hour.

    An action is invalid if a live VM has no host, a host has too little memory, more VMs move than the budget
    allows, a rate is not a share, or a reservation is negative. That hour and all later ones are void: every
    host counts as hot.

    Args:
        environment: From `environment_of`.
        state: From `reset`, or from the step before.
        action: [V] each VM's host, or an Action.

    Returns:
        The next hour's state and observation, and this hour's outcome.
    """
    action = action if isinstance(action, Action) else Action(action)
    chex.assert_equal_shape([action.host, state.host])
    chex.assert_type(action.host, int)
    slots, (hour, amounts) = environment.slots, row_of((environment.hours, environment.amounts), state.hour)
    live = hour.requested > 0
    host = jnp.where(
        live & (action.host >= 0) & (action.host < slots), action.host.astype(jnp.int32), NO_HOST
    )
    # On a CPU, vmap would copy the amounts for each lane, and take both sides of a `cond`.
    by_host = lane_by_lane(lambda rows, host: totals(rows.T, host, slots))
    held, moves = by_host(amounts, host), _moves(state, host)
    invalid = lane_by_lane(_overspends)(state, host, environment.site.limits, ~hour.clear * moves)
    reserved = action.reserved
    if reserved is None:
        reserved = by_host(reserve(hour, action.rate).cpu, host)
        invalid |= jnp.any(live & (jnp.clip(action.rate, 0, 1) != action.rate))
    else:
        invalid |= ~jnp.all(reserved >= 0)
    action, tally = action._replace(host=host, reserved=reserved), Tally(held[0], held[1], held[2], held[3:])
    state, outcome = score(environment, state._replace(void=state.void | invalid), action, tally)
    return state, _observe(environment, state), outcome


def score(environment: Environment, state: State, action: Action, tally: Tally) -> tuple[State, Outcome]:
    """The rest of `step`, for an action that has `reserved`, is within the budget, and is summed by host."""
    site, slots, reserved = environment.site, environment.slots, action.reserved
    assert reserved is not None
    hour, budget = row_of((environment.hours, environment.budget), state.hour)
    live, moves, over = hour.requested > 0, _moves(state, action.host), tally.used.max(axis=0) - site.hot
    invalid = (tally.vms.sum() < live.sum()) | jnp.any(tally.memory > site.limits.memory)
    void = state.void | invalid | (state.hour >= len(environment.amounts))

    outcome = Outcome(
        hosts=jnp.where(void, slots, jnp.sum(tally.vms > 0)),
        hot=jnp.where(void, slots, jnp.sum(over > 0)),
        over_cores=jnp.where(void, hour.used.max(axis=0).sum(), jnp.maximum(over, 0).sum()) / 1000,
        saved_cores=jnp.where(void, 0, hour.requested.sum() - reserved.sum()) / 1000,
        moves=jnp.where(void, live.sum(), moves),
        memory_bound=jnp.sum(tally.memory / site.limits.memory > reserved / site.limits.cpu),
        out_of_slots=void,
    )

    next_hour, next_budget = row_of((environment.hours, environment.budget), state.hour + 1)
    charged = jnp.maximum(~hour.clear * moves, action.tried)
    kept = jnp.minimum(state.move_budget - charged * MOVE_UNITS, budget.most_kept)
    host = action.host | (next_hour.requested - 1) >> 31  # NO_HOST where it departs; bools are slower
    return State(state.hour + 1, host, tally.next_memory, kept + next_budget.accrued, void), outcome
