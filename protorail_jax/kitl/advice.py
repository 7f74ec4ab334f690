"""What an answer does to one seed: votes become gates (Def. 2), and prototypes merge or split (§3.5.2)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from protorail_jax.core.arrays import Array, namespace
from protorail_jax.kitl import regrouping
from protorail_jax.kitl.dialogue import (
    ActionVote,
    Command,
    Merge,
    Name,
    PairVote,
    PrototypeVote,
    Query,
    Split,
    Undo,
    VmVote,
)
from protorail_jax.kitl.survey import Survey
from protorail_jax.learning import kinds
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.losses import Gates
from protorail_jax.learning.trainer import TrainState
from protorail_jax.model.heads import WEIGHT_SCALE
from protorail_jax.model.prototypes import Params

_RIDGE = 1e-2  # keeps the head's correction small where prototypes nearly coincide


class Votes(NamedTuple):
    """The summed votes F of Def. 2. A negative vote means bad."""

    prototype: Array  # [K]
    pair: Array  # [K, K] symmetric
    action: Array  # [E]


class Advised(NamedTuple):
    """One seed's model with the answers so far applied, as NumPy arrays."""

    state: TrainState
    votes: Votes
    names: Mapping[int, str]
    regrouped: float = 0.0  # as in Estimate


def no_votes(slots: int, entities: int) -> Votes:
    """Returns votes of all zeros, for K prototype `slots` and E `entities`."""
    return Votes(np.zeros(slots), np.zeros((slots, slots)), np.zeros(entities))


def gates_of(votes: Votes) -> Gates:
    """Turns votes into gates, Φ = exp(−tanh F): 1 without votes, up to e if bad, down to 1/e if good."""
    chex.assert_rank(list(votes), [1, 2, 1])
    chex.assert_shape(votes.pair, 2 * votes.prototype.shape)
    xp = namespace(*votes)
    return Gates(*(xp.exp(-xp.tanh(field)).astype(np.float32) for field in votes))


def _with(array: Array, index: Any, value: Any) -> np.ndarray:
    changed = np.array(array)
    changed[index] = value
    return changed


def _with_pairs(pair: Array, slot: int, row: Array | float) -> np.ndarray:
    return _with(_with(_with(pair, slot, row), (slice(None), slot), row), (slot, slot), 0)


def _inherit_moments(optimiser: Any, slot: int, parents: list[int]) -> Any:
    """Adam's moments at `slot` become the mean of the parents', so that its first steps have a sane size."""

    def inherit(moments: Any) -> Any:
        if not isinstance(moments, Params):
            return moments
        return moments._replace(
            prototypes=_with(moments.prototypes, slot, moments.prototypes[parents].mean(axis=0)),
            weights=_with(moments.weights, slot, moments.weights[parents].mean()),
        )

    return jax.tree.map(inherit, optimiser, is_leaf=lambda node: isinstance(node, Params))


def _distances(embeddings: Array, params: Params) -> np.ndarray:
    return np.stack(
        [np.square(embeddings - point).sum(axis=1) for point in params.prototypes], 1, dtype=float
    )


def _keeping_the_policy(state: TrainState, before: TrainState, embeddings: Array) -> TrainState:
    """Corrects the head by least squares, so that its logits stay as near as they can to those `before`."""

    def similarities(of: TrainState) -> np.ndarray:
        return -WEIGHT_SCALE * _distances(embeddings, of.params) * of.alive

    inputs = similarities(state)
    lost = similarities(before) @ before.params.weights - inputs @ state.params.weights
    centred = inputs - inputs.mean(axis=0)
    covariance = centred.T @ centred / len(lost) + _RIDGE * np.eye(len(state.alive))
    correction = np.linalg.solve(covariance, centred.T @ lost / len(lost))
    params = state.params._replace(
        weights=(state.params.weights + correction).astype(np.float32),
        bias=np.asarray(state.params.bias + (lost - inputs @ correction).mean(), np.float32),
    )
    return state._replace(params=params)


def merge(advised: Advised, first: int, second: int, embeddings: Array) -> Advised:
    """The lower slot moves to the mean of the two, with the sum of their head weights and of their votes."""
    (state, votes, names, _), (kept, gone) = advised, sorted((first, second))
    both = [kept, gone]

    def summed(array: Array) -> np.ndarray:
        return _with(array, both, [array[both].sum(), 0])

    points = state.params.prototypes
    merged = state._replace(
        params=state.params._replace(
            prototypes=_with(points, kept, points[both].mean(axis=0)), weights=summed(state.params.weights)
        ),
        alive=_with(state.alive, gone, False),
        optimiser=_inherit_moments(state.optimiser, kept, both),
    )
    pair = _with_pairs(_with_pairs(votes.pair, kept, votes.pair[both].sum(axis=0)), gone, 0)
    inherited = {kept: names[gone]} if gone in names else {}
    return Advised(
        _keeping_the_policy(merged, state, embeddings),
        votes._replace(prototype=summed(votes.prototype), pair=pair),
        inherited | {slot: name for slot, name in names.items() if slot != gone},
    )


def split(advised: Advised, slot: int, embeddings: Array) -> Advised:
    """A new prototype on the farthest member, with its parent's votes. It weighs 0, so no action changes."""
    state, votes, names, _ = advised
    new = int(np.argmin(state.alive))
    distances = np.where(state.alive, _distances(embeddings, state.params), np.inf)
    farthest = np.where(
        distances.argmin(axis=1) == slot, distances[:, slot], -1 - distances[:, slot]
    ).argmax()
    state = state._replace(
        params=state.params._replace(
            prototypes=_with(state.params.prototypes, new, embeddings[farthest]),
            weights=_with(state.params.weights, new, 0),
        ),
        alive=_with(state.alive, new, True),
        optimiser=_inherit_moments(state.optimiser, new, [slot]),
    )
    votes = votes._replace(
        prototype=_with(votes.prototype, new, votes.prototype[slot]),
        pair=_with_pairs(votes.pair, new, votes.pair[slot]),
    )
    return Advised(state, votes, names)


def _change_kinds(advised: Advised, command: Merge | Split, embeddings: Array, examples: Examples) -> Advised:
    """The kinds settle afterwards. One that is then mostly of other VMs loses its name and its votes."""
    before, origin = advised.state, np.arange(len(advised.state.alive))
    was, unnamed = regrouping.kind_of(embeddings, before), set()
    if isinstance(command, Merge):
        state, votes, names, _ = merge(advised, command.first, command.second, embeddings)
        origin[max(command)] = min(command)
    else:
        (state, votes, names, _), new = split(advised, command.slot, embeddings), int(np.argmin(before.alive))
        state = regrouping.halved(state, command.slot, new, embeddings[was == command.slot])
        origin[new], unnamed = command.slot, {new}
    state = _keeping_the_policy(kinds.settle(state, examples), before, embeddings)
    now = regrouping.kind_of(embeddings, state)
    moved = origin[now] != origin[was]
    changed = [slot for slot in np.unique(now).tolist() if moved[now == slot].mean() > 0.5]
    return Advised(
        state,
        votes._replace(prototype=_with(votes.prototype, changed, 0)),
        regrouping.renamed(names, unnamed.union(changed), state, examples),
        advised.regrouped + float(moved.mean()),
    )


def carry_out(
    advised: Advised, command: Command, query: Query, survey: Survey, examples: Examples | None = None
) -> Advised:
    """Applies one command. After a merge or split, kinds are re-centred on the training `examples`."""

    def voted(field: str, index: Any, value: int) -> Advised:
        tally = getattr(advised.votes, field)
        return advised._replace(
            votes=advised.votes._replace(**{field: _with(tally, index, tally[index] + value)})
        )

    match command:
        case PrototypeVote(slot, value):
            return voted("prototype", slot, value)
        case PairVote(first, second, value):
            return voted("pair", ([first, second], [second, first]), value)
        case ActionVote(position, value):
            return voted("action", query.actions[position].entity, value)
        case VmVote(vm, value):
            return advised if query.entities[vm] < 0 else voted("action", query.entities[vm], value)
        case Undo():
            raise ValueError("The loop takes an answer back; it is not carried out.")
        case Merge() | Split() if query.kinds and examples:
            return _change_kinds(advised, command, survey.embedding, examples)
        case Merge(first, second):
            return merge(advised, first, second, survey.embedding)
        case Split(slot):
            return split(advised, slot, survey.embedding)
        case Name(slot, text):
            return advised._replace(names={**advised.names, slot: text})
