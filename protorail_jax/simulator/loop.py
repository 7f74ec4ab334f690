"""The hourly loop of every replay: a placer acts, the environment scores, and the controller follows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.simulator.control import Controller, next_caution
from protorail_jax.simulator.environment import (
    Action,
    Environment,
    State,
    Tally,
    score,
    step,
)
from protorail_jax.simulator.hosts import NO_HOST, row_of, with_row
from protorail_jax.simulator.hour import Hour, Outcome

# From what it remembers, the state, the hour and the caution in force: what it remembers next, the hour's
# action, and its tally if the placer kept one.
Placer = Callable[[Any, State, Hour, Array], tuple[Any, Action, Tally | None]]


class Replayed(NamedTuple):
    """The result of a replay: what happened in each of T hours."""

    outcome: Outcome  # [T] each
    caution: Array  # [T] in force
    host: Any  # [T, V] each VM's host, -1 where it is not live; None if placements were not kept
    rate: Any  # [T, V] the share of its vCPUs that each VM reserved; None if `host` is

    def moves(self, start: Array | None = None) -> np.ndarray:
        """Lists one replay's moves as rows of (hour, VM, from host, to host). Call it outside `jit`.

        Give the replay's [V] `start` to include the moves of the first hour.
        """
        after = np.asarray(self.host)
        before = np.vstack([after[0] if start is None else start, after[:-1]])
        hour, vm = np.nonzero((before != after) & (before != NO_HOST) & (after != NO_HOST))
        return np.column_stack([hour, vm, before[hour, vm], after[hour, vm]])


class _Carried(NamedTuple):
    state: State
    memory: Any  # the placer's
    caution: Array  # in force
    wanted_caution: Array  # the controller's, which comes into force when a period begins
    gain: Numeric


def run(
    environment: Environment,
    state: State,
    placer: Placer,
    memory: Any,
    controller: Controller,
    lanes: Array | None = None,
) -> Replayed:
    """Steps the environment from `state` to its end, with the actions of a placer that starts on `memory`.

    If `memory` and the controller have a leading axis, `lanes` says how many of them to replay. They take
    each hour in turn, so that its data stays in a CPU's cache, and only the last one's placements are kept.
    """

    def one_hour(lane: _Carried, now: tuple[Array, Hour]) -> tuple[_Carried, Replayed]:
        caution = jnp.where(row_of(controller.applies, now[0]), lane.wanted_caution, lane.caution)
        state = lane.state._replace(hour=now[0])  # the same, but known to be so in every lane
        memory, action, tally = placer(lane.memory, state, now[1], caution)
        if tally is None:
            state, _, outcome = step(environment, state, action)
        else:
            state, outcome = score(environment, state, action, tally)
        wanted = next_caution(lane.wanted_caution, outcome.hot, outcome.hosts, lane.gain, controller.control)
        replayed = Replayed(outcome, caution, action.host, action.rate)
        return _Carried(state, memory, caution, wanted, lane.gain), replayed

    caution = jnp.asarray(controller.caution, jnp.float32)
    hours = jnp.arange(len(controller.applies)), environment.hours
    first = _Carried(state, memory, caution, caution, controller.gain)
    if lanes is None:
        return lax.scan(one_hour, first, hours)[1]
    first = first._replace(state=jax.tree.map(lambda field: lax.broadcast(field, caution.shape), state))
    by_hour = lax.scan(functools.partial(_in_turn, jax.jit(one_hour), lanes), first, hours)[1]
    return jax.tree.map(lambda field: field.swapaxes(0, 1), by_hour)


def _in_turn(advance: Callable, count: Array, lanes: _Carried, hour: Any) -> tuple[_Carried, Replayed]:
    """`lax.map` over the first `count` lanes only."""

    def take_turn(index: Array, results: Any) -> Any:
        own = advance(row_of(results[0], index), hour)
        return jax.tree.map(lambda table, row: with_row(table, index, row), results, own)

    shapes = jax.eval_shape(advance, row_of(lanes, 0), hour)[1]
    nothing = jax.tree.map(lambda field: jnp.zeros(lanes.caution.shape + field.shape, field.dtype), shapes)
    nothing = nothing._replace(host=nothing.host[:1], rate=nothing.rate[:1])  # each lane overwrites these
    return lax.fori_loop(0, count, take_turn, (lanes, nothing))
