"""Merges and splits of one seed's prototypes (§3.5.2), under any prototype rule."""

from typing import Any

import jax
import numpy as np
import scipy.spatial.distance

from protorail_jax.kitl.dialogue import Merge, Split
from protorail_jax.kitl.gates import Answered
from protorail_jax.learning import kinds
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.trainer import Trainer, TrainState
from protorail_jax.model.heads import WEIGHT_SCALE
from protorail_jax.model.prototypes import Params

_RIDGE = 1e-2  # keeps the head's correction small where prototypes nearly coincide


def _with(array: Any, index: Any, value: Any) -> np.ndarray:
    changed = np.array(array)
    changed[index] = value
    return changed


def _distances(embeddings: np.ndarray, state: TrainState) -> np.ndarray:
    return scipy.spatial.distance.cdist(embeddings, state.params.prototypes, "sqeuclidean")


def _nearest(embeddings: np.ndarray, state: TrainState) -> np.ndarray:
    return np.where(state.alive, _distances(embeddings, state), np.inf).argmin(axis=1)


def _inheriting(answered: Answered, slot: int, parents: list[int], weights: np.ndarray) -> Answered:
    """`slot` becomes live, with the mean place of its `parents`, the sum of their votes, and head `weights`.

    It gets the mean of their Adam moments too, so that its first steps have a sane size.
    """
    state, votes = answered.state, answered.votes

    def inherit(own: Any) -> Any:
        if not isinstance(own, Params):
            return own
        by_slot = {"prototypes": own.prototypes, "weights": own.weights}
        return own._replace(**{name: _with(x, slot, x[parents].mean(axis=0)) for name, x in by_slot.items()})

    state = jax.tree.map(inherit, state, is_leaf=lambda node: isinstance(node, Params))
    params = state.params._replace(weights=_with(state.params.weights, slot, weights))
    pair = np.array(votes.pair)
    pair[slot] = pair[:, slot] = _with(pair[parents].sum(axis=0), slot, 0)
    votes = votes._replace(prototype=_with(votes.prototype, slot, votes.prototype[parents].sum()), pair=pair)
    state = state._replace(params=params, alive=_with(state.alive, slot, True))
    return answered._replace(state=state, votes=votes)


def _merged(answered: Answered, kept: int, gone: int) -> Answered:
    """The lower slot takes both, and the other is emptied."""
    weights = answered.state.params.weights[[kept, gone]].sum(axis=0)
    state, votes, names, regrouped = _inheriting(answered, kept, [kept, gone], weights)
    alive = _with(state.alive, gone, False)
    votes = votes._replace(prototype=votes.prototype * alive, pair=votes.pair * np.outer(alive, alive))
    names = {kept if slot == gone else slot: names[slot] for slot in sorted(names, reverse=True)}
    return Answered(state._replace(alive=alive), votes, dict(sorted(names.items())), regrouped)


def _split(answered: Answered, slot: int, new: int, trainer: Trainer, members: np.ndarray) -> Answered:
    """The `new` prototype has its parent's votes. It weighs 0, so no action changes."""
    answered = _inheriting(answered, new, [slot], np.zeros(()))
    points = answered.state.params.prototypes
    halves = trainer.rule.halves(points[slot], members)
    return answered._replace(state=answered.state.with_prototypes(_with(points, [slot, new], halves)))


def _keeping_the_policy(state: TrainState, before: TrainState, embeddings: np.ndarray) -> TrainState:
    """Corrects the head by least squares, so that its logits stay as near as they can to those `before`."""

    def similarities(of: TrainState) -> np.ndarray:
        return -WEIGHT_SCALE * _distances(embeddings, of) * of.alive

    inputs = similarities(state)
    lost = similarities(before) @ before.params.weights - inputs @ state.params.weights
    centred = inputs - inputs.mean(axis=0)
    covariance = centred.T @ centred / len(lost) + _RIDGE * np.eye(inputs.shape[1])
    correction = np.linalg.solve(covariance, centred.T @ lost / len(lost))
    params = state.params._replace(
        weights=(state.params.weights + correction).astype(np.float32),
        bias=np.asarray(state.params.bias + (lost - inputs @ correction).mean(), np.float32),
    )
    return state._replace(params=params)


def regroup(
    answered: Answered, command: Merge | Split, trainer: Trainer, embeddings: np.ndarray, examples: Examples
) -> Answered:
    """Merges or splits, and keeps the actions on the [N, M] `embeddings` as far as the head can.

    A kind is the VMs nearest to a centre, so a change to one can move them all. One that is then mostly of
    other VMs loses its name and its votes.
    """
    before, was = answered.state, _nearest(embeddings, answered.state)
    origin = np.arange(len(before.alive))  # of each slot's members, as the command means it
    if isinstance(command, Merge):
        origin[max(command)] = min(command)
        answered = _merged(answered, *sorted(command))
    else:
        new, members = int(np.argmin(before.alive)), embeddings[was == command.slot]
        origin[new] = command.slot
        if not len(members):  # the nearest example stands in
            members = embeddings[[_distances(embeddings, before)[:, command.slot].argmin()]]
        answered = _split(answered, command.slot, new, trainer, members)
    state, votes, names, regrouped = answered
    state = state.with_prototypes(trainer.rule.settled(state.params.prototypes, state.alive, examples))
    state = _keeping_the_policy(state, before, embeddings)
    if trainer.rule.tells_kinds:
        now = _nearest(embeddings, state)
        moved = origin[now] != origin[was]
        changed = [slot for slot in np.unique(now).tolist() if moved[now == slot].mean() > 0.5]
        kept = {slot: name for slot, name in names.items() if slot not in changed}
        names = kinds.named(examples, state.params.prototypes, state.alive, kept)
        votes = votes._replace(prototype=_with(votes.prototype, changed, 0))
        regrouped += moved.mean()
    return Answered(state, votes, names, float(regrouped))
