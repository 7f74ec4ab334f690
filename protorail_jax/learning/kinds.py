"""Kinds of workload: k-means over the VMs' signatures, and a name for each. On the host."""

import itertools
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.cluster.vq

from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.learning.examples import Examples
from protorail_jax.model import signature

_POINTS, _STARTS, _ROUNDS = 4000, 12, 30
# `with_members` gives an empty kind members again.
warnings.filterwarnings("ignore", "One of the clusters is empty", module=__name__)


class Kinds(NamedTuple):
    """An earlier model's kinds of workload, which a later model starts from."""

    centres: Mapping[int, tuple[float, ...]]  # by slot
    names: Mapping[int, str]


def kinds_of(prototypes: Array, names: Mapping[int, str]) -> Kinds:
    """From one seed's [K, M] prototypes, and the name of each live slot."""
    return Kinds({slot: tuple(prototypes[slot, : signature.SIZE].tolist()) for slot in names}, names)


def nearest_centre(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """[N] from [N, 5] signatures and [K, 5] centres."""
    return scipy.cluster.vq.vq(points, centres.astype(points.dtype), check_finite=False)[0]


def k_means(points: np.ndarray, count: int) -> np.ndarray:
    """The best of several starts by k-means++. Fewer distinct points than `count` give fewer centres."""
    rng, count = np.random.default_rng(0), min(count, len(np.unique(points, axis=0)))
    tries = [scipy.cluster.vq.kmeans2(points, count, _ROUNDS, minit="++", rng=rng)[0] for _ in range(_STARTS)]
    centres = [each.astype(points.dtype) for each in tries]
    return min(centres, key=lambda own: np.square(scipy.cluster.vq.vq(points, own)[1], dtype=float).sum())


def _sample(examples: Examples) -> np.ndarray:
    """[N, 5] signatures sampled from all the weeks, so that a day more or less changes little."""
    drawn = np.random.default_rng(0).choice(np.asarray(examples.pool), _POINTS)
    return np.asarray(examples.signature).reshape(-1, signature.SIZE)[drawn]


def latest(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The [N] entities of the last step that has examples, and their [N, 5] signatures."""
    step = int(np.flatnonzero(examples.ranked_count)[-1])
    entities = np.flatnonzero(np.asarray(examples.size)[step])
    return entities, np.asarray(examples.signature)[step, entities]


def with_members(centres: np.ndarray, examples: Examples) -> np.ndarray:
    """A kind that no VM has any more moves to the VM that is served worst."""
    points = latest(examples)[1]
    for _ in centres:
        nearest, gaps = scipy.cluster.vq.vq(points, centres)
        if len(empty := np.setdiff1d(np.arange(len(centres)), nearest)):
            centres[empty[0]] = points[gaps.argmax()]
    return centres


def find(examples: Examples, count: int) -> Kinds:
    """The idlest first. A fleet with few distinct VMs gets fewer than `count`."""
    centres = with_members(k_means(_sample(examples), count), examples)
    centres = centres[np.unique(nearest_centre(latest(examples)[1], centres))]
    centres = centres[np.argsort(centres[:, 0])]
    return kinds_of(centres, named(examples, centres, np.ones(len(centres), bool), {}))


def settled(centres: np.ndarray, examples: Examples) -> np.ndarray:
    """Moves each of the [K, 5] `centres` to the middle of its members, by k-means."""
    return scipy.cluster.vq.kmeans2(_sample(examples), centres, _ROUNDS, minit="matrix")[0]


def name_of(seen: signature.Behaviour, in_step: float) -> str:
    """A name for a kind that behaves so. `in_step` is the correlation between its members' use."""
    if seen.p95 < 0.05:
        return "idle"
    if seen.median > 0.7:
        return "saturated"
    if seen.rhythm > 0.3:
        return "nights" if seen.peak_hour < 8 else "office hours" if seen.peak_hour < 17 else "evenings"
    if seen.p95 > max(3 * seen.median, 0.2):
        return "bursts together" if in_step > 0.2 else "bursts alone"
    return "light" if seen.mean < 0.12 else "steady" if seen.mean < 0.35 else "busy"


def is_automatic(name: str) -> bool:
    """Whether `named` could have given it."""
    stems = "idle|saturated|nights|office hours|evenings|bursts together|bursts alone|light|steady|busy"
    return bool(re.fullmatch(rf"({stems})( \d+)?", name))


def _in_step(examples: Examples, members: np.ndarray) -> float:
    """The mean correlation between two members' use in the last week, weighted by their variance."""
    use = np.asarray(examples.target)[-HOURS_PER_WEEK:, members]
    spread = use.std(axis=0)
    own = np.square(spread).sum()
    return float((use.sum(axis=1).var() - own) / max(spread.sum() ** 2 - own, 1e-3))


def named(examples: Examples, prototypes: Array, alive: Array, given: Mapping[int, str]) -> dict[int, str]:
    """A name for each live slot: the `given` one, or else one for its behaviour.

    A name that is taken gets a number, so of two kinds that behave alike the busier has it.
    """
    slots, (entities, points), names = np.flatnonzero(alive), latest(examples), dict(given)
    centres = np.asarray(prototypes)[slots, : signature.SIZE]
    nearest = nearest_centre(points, centres)
    for index in np.argsort(centres[:, 0]):
        plain = name_of(
            signature.behaviour_of(centres[index]), _in_step(examples, entities[nearest == index])
        )
        choices = itertools.chain([plain], (f"{plain} {number}" for number in itertools.count(2)))
        names.setdefault(int(slots[index]), next(name for name in choices if name not in names.values()))
    return names
