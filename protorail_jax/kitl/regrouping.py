"""Merges and splits of one seed's prototypes (§3.5.2), under any prototype rule."""

from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np
import scipy.spatial.distance

from protorail_jax.kitl.dialogue import Merge, Split
from protorail_jax.kitl.gates import Answered
from protorail_jax.learning import kinds
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.trainer import Trainer, TrainState
from protorail_jax.model.heads import AdditiveHead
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


def _inheriting(answered: Answered, slot: int, parents: list[int], head: AdditiveHead) -> Answered:
    """`slot` becomes live, with the mean place of its `parents`, the sum of their votes, and their weights.

    It gets the mean of their Adam moments too, so that its first steps have a sane size.
    """
    state, votes = answered.state, answered.votes
    weights = head.inherited(state.params.weights[parents])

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


def _merged(answered: Answered, kept: int, gone: int, head: AdditiveHead) -> Answered:
    """The lower slot takes both, and the other is emptied."""
    state, votes, names, *_ = _inheriting(answered, kept, [kept, gone], head)
    alive = _with(state.alive, gone, False)
    votes = votes._replace(prototype=votes.prototype * alive, pair=votes.pair * np.outer(alive, alive))
    names = {kept if slot == gone else slot: names[slot] for slot in sorted(names, reverse=True)}
    return answered._replace(
        state=state._replace(alive=alive), votes=votes, names=dict(sorted(names.items()))
    )


def _keeping_rates(
    state: TrainState, before: TrainState, head: AdditiveHead, points: np.ndarray
) -> TrainState:
    """Corrects the head by least squares, so that its logits on [N, M] `points` stay near those `before`."""
    weights, distances = state.params.weights, _distances(points, state)
    then = head.logits(before.params.weights, points, _distances(points, before), before.alive)
    lost = then - head.logits(weights, points, distances, state.alive)
    # The terms are linear in the weights, so unit weights give the inputs of the regression.
    units = np.eye(weights[0].size).reshape(-1, 1, *weights.shape[1:]).repeat(len(weights), axis=1)
    inputs = np.stack([head.contributions(unit, points, distances, state.alive) for unit in units], axis=-1)
    from sklearn.linear_model import Ridge  # slow to import, and few commands need it

    fit = Ridge(_RIDGE * len(lost), solver="cholesky").fit(inputs.reshape(len(lost), -1), lost)
    weights, bias = weights + fit.coef_.reshape(weights.shape), state.params.bias + fit.intercept_
    params = state.params._replace(weights=weights.astype(np.float32), bias=np.asarray(bias, np.float32))
    return state._replace(params=params)


def _lasting_names(before: Answered, command: Merge | Split, changed: list[int]) -> Mapping[int, str]:
    """A person's names all last, and a merge joins two. An automatic name lasts while its kind does."""
    chosen = {
        s: name for s, name in before.names.items() if name in before.typed or not kinds.is_automatic(name)
    }
    joined = " + ".join(chosen.pop(slot) for slot in sorted(command) if slot in chosen)
    untouched = {slot: name for slot, name in before.names.items() if slot not in (*command, *changed)}
    return untouched | chosen | ({min(command): joined} if joined else {})


def regroup(
    answered: Answered, command: Merge | Split, trainer: Trainer, embeddings: np.ndarray, examples: Examples
) -> Answered:
    """Merges or splits, and keeps the actions on the [N, M] `embeddings` as far as the head can.

    A kind is the VMs nearest to a centre, so a change to one can move VMs of others. One that is then
    mostly of other VMs loses its votes.
    """
    given, before, was = answered, answered.state, _nearest(embeddings, answered.state)
    head = cast(AdditiveHead, trainer.head)
    origin = np.arange(len(before.alive))  # of each slot's members, as the command means it
    if isinstance(command, Merge):
        pair = sorted(command)
        origin[pair] = pair[0]
        answered = _merged(answered, min(command), max(command), head)
        point = trainer.rule.merged(before.params.prototypes[pair], (was[:, None] == pair).sum(axis=0))
        points = _with(before.params.prototypes, pair[0], point)
        if trainer.rule.tells_kinds and not trainer.rule.learns_votes:  # logs of format 2 corrected twice
            corrected = _keeping_rates(answered.state.with_prototypes(points), before, head, embeddings)
            answered = answered._replace(state=corrected)
    else:
        new, members = int(np.argmin(before.alive)), embeddings[was == command.slot]
        origin[new] = command.slot
        if not len(members):  # the nearest example stands in
            members = embeddings[[_distances(embeddings, before)[:, command.slot].argmin()]]
        halves = trainer.rule.halves(before.params.prototypes[command.slot], members)
        answered = _inheriting(answered, new, [command.slot], head)
        points = _with(before.params.prototypes, [command.slot, new], halves)
    state, votes, names, typed, regrouped = answered
    state = state.with_prototypes(trainer.rule.settled(points, state.alive, examples))
    state = _keeping_rates(state, before, head, embeddings)
    if trainer.rule.tells_kinds:
        now = _nearest(embeddings, state)
        moved = origin[now] != origin[was]
        changed = [slot for slot in np.unique(now).tolist() if moved[now == slot].mean() > 0.5]
        if trainer.rule.learns_votes:
            names = _lasting_names(given, command, changed)
        else:  # as in a log of format 2
            names = {slot: name for slot, name in names.items() if slot not in changed}
        names = kinds.named(examples, state.params.prototypes, state.alive, names)
        votes = votes._replace(prototype=_with(votes.prototype, changed, 0))
        regrouped += moved.mean()
    return Answered(state, votes, names, typed, float(regrouped))
