"""Kinds of workload: k-means over the VMs' signatures, which minimises Eq. 2 there. On the host."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.cluster.vq

from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.trainer import TrainState
from protorail_jax.model import signature

_POINTS, _STARTS, _ROUNDS = 4000, 12, 30


class Kinds(NamedTuple):
    """An earlier model's kinds of workload, which a later model keeps."""

    centres: Mapping[int, tuple[float, ...]]  # by slot
    names: Mapping[int, str]


def nearest_centre(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """[N] from [N, 5] signatures and [K, 5] centres."""
    return scipy.cluster.vq.vq(points, centres.astype(points.dtype), check_finite=False)[0]


def _sample(examples: Examples) -> np.ndarray:
    """[N, 5] signatures sampled from all the weeks, so that a day more or less changes little."""
    drawn = np.random.default_rng(0).choice(np.asarray(examples.pool), _POINTS)
    return np.asarray(examples.signature).reshape(-1, signature.SIZE)[drawn]


def _latest(examples: Examples) -> tuple[int, np.ndarray]:
    """The last step that has examples, and its entities."""
    step = int(np.flatnonzero(examples.ranked_count)[-1])
    return step, np.flatnonzero(np.asarray(examples.size)[step])


def _lloyd(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    for _ in range(_ROUNDS):
        member = np.eye(len(centres), dtype=np.float32)[nearest_centre(points, centres)]
        count = member.sum(axis=0)[:, None]
        centres = np.where(count > 0, member.T @ points / count.clip(1), centres)
    return centres


def _gaps(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.square(points - centres[nearest_centre(points, centres)]).sum(axis=1, dtype=float)


def _seeded(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """k-means++"""
    centres = points[rng.integers(len(points), size=1)]
    while len(centres) < count:
        odds = _gaps(points, centres) + 1e-12
        centres = np.vstack([centres, points[rng.choice(len(points), p=odds / odds.sum())]])
    return centres


def _with_members(centres: np.ndarray, examples: Examples) -> np.ndarray:
    """A kind that no VM has any more moves to the VM that is served worst."""
    step, entities = _latest(examples)
    points, centres = np.asarray(examples.signature)[step, entities], centres.copy()
    for _ in centres:
        empty = np.setdiff1d(np.arange(len(centres)), nearest_centre(points, centres))
        if len(empty):
            centres[empty[0]] = points[_gaps(points, centres).argmax()]
    return centres


def k_means(points: np.ndarray, count: int) -> np.ndarray:
    """The best of several starts. SciPy's fails on a fleet with fewer distinct VMs than `count`."""
    rng = np.random.default_rng(0)
    tries = [_lloyd(points, _seeded(points, count, rng)) for _ in range(_STARTS)]
    return min(tries, key=lambda centres: _gaps(points, centres).sum())


def find(examples: Examples, count: int) -> dict[int, tuple[float, ...]]:
    """Centres by slot, the idlest first. A fleet with few distinct VMs gets fewer than `count`."""
    centres = _with_members(k_means(_sample(examples), count), examples)
    step, entities = _latest(examples)
    centres = centres[np.unique(nearest_centre(np.asarray(examples.signature)[step, entities], centres))]
    return dict(enumerate(map(tuple, centres[np.argsort(centres[:, 0])].tolist())))


def placed(state: TrainState, centres: Mapping[int, tuple[float, ...]]) -> TrainState:
    """With these kinds as its live prototypes. The state may have a leading seed axis."""
    points, alive = np.array(state.params.prototypes), np.zeros(state.alive.shape, bool)
    points[..., signature.SIZE :] = points[..., :1, signature.SIZE :]
    for slot, centre in centres.items():
        points[..., slot, : signature.SIZE], alive[..., slot] = centre, True
    return state._replace(params=state.params._replace(prototypes=points), alive=alive)


def centres_of(prototypes: Array, alive: Array) -> dict[int, tuple[float, ...]]:
    """Of one seed's [K, M] prototypes, by slot."""
    points = np.asarray(prototypes)[:, : signature.SIZE]
    return {slot: tuple(points[slot].tolist()) for slot in np.flatnonzero(alive).tolist()}


def settle(state: TrainState, examples: Examples) -> TrainState:
    """One seed's kinds, each moved to the centre of its members, as after a merge or split."""
    before = centres_of(state.params.prototypes, state.alive)
    after = _with_members(_lloyd(_sample(examples), np.array([*before.values()], np.float32)), examples)
    return placed(state, dict(zip(before, map(tuple, after.tolist()), strict=True)))


def members_of(examples: Examples, centres: Mapping[int, tuple[float, ...]]) -> dict[int, np.ndarray]:
    """By slot, the entities of each kind when the examples end."""
    step, entities = _latest(examples)
    nearest = nearest_centre(np.asarray(examples.signature)[step, entities], np.array([*centres.values()]))
    return {slot: entities[nearest == index] for index, slot in enumerate(centres)}


def name_of(seen: signature.Behaviour, in_step: float) -> str:
    """A name for a kind that behaves so. `in_step` is the correlation between its members' use."""
    if seen.p95 < 0.05:
        return "idle"
    if seen.median > 0.7:
        return "saturated"
    if seen.rhythm > 0.3:
        return (
            "office hours" if 8 <= seen.peak_hour < 17 else "evenings" if seen.peak_hour >= 17 else "nights"
        )
    if seen.p95 > max(3 * seen.median, 0.2):
        return "bursts together" if in_step > 0.2 else "bursts alone"
    return "light" if seen.mean < 0.12 else "steady" if seen.mean < 0.35 else "busy"


def _in_step(examples: Examples, members: np.ndarray) -> float:
    """The mean correlation between two members' use in the last week, weighted by their variance."""
    use = np.asarray(examples.target)[-HOURS_PER_WEEK:, members]
    spread = use.std(axis=0)
    own = np.square(spread).sum()
    return float((use.sum(axis=1).var() - own) / max(spread.sum() ** 2 - own, 1e-3))


def default_names(examples: Examples, centres: Mapping[int, tuple[float, ...]]) -> dict[int, str]:
    """Names for the kinds, from their behaviour. If two get the same name, the busier gets a number too."""
    names, taken, members = {}, collections.Counter[str](), members_of(examples, centres)
    for slot in sorted(centres, key=centres.__getitem__):
        name = name_of(signature.behaviour_of(np.array(centres[slot])), _in_step(examples, members[slot]))
        taken[name] += 1
        names[slot] = name + f" {taken[name]}" * (taken[name] > 1)
    return names
