"""One seed's model, measured on a fixed sample of the training data."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from protorail_jax.core.arrays import Array
from protorail_jax.kitl.dialogue import ActionCard, PrototypeCard, shape_gap
from protorail_jax.learning.examples import Examples, take
from protorail_jax.learning.inference import assess
from protorail_jax.learning.trainer import Trainer
from protorail_jax.model.prototypes import Params

SURVEY_STEPS = 48  # of time, each with all of its entities
DISTANCE_BINS = 10
DEFAULT_PHASES = 24


class Sample(NamedTuple):
    """What every survey of one training shares."""

    times: np.ndarray  # [SURVEY_STEPS] or fewer
    profiles: np.ndarray  # [E, P] mean expert action at each phase, over all the training data
    quantiles: np.ndarray  # [E, 2] its median and P95


class Survey(NamedTuple):
    """[N] each: the sample's examples."""

    entity: Array
    embedding: Array  # [N, M]
    prototype: Array  # the nearest
    distance: Array  # squared, to it
    action: Array
    expert: Array
    shortfall: Array  # positive on the risky side
    size: Array


def _mean_by(group: Array, values: Array, groups: int) -> np.ndarray:
    return np.bincount(group, values, groups) / np.maximum(np.bincount(group, minlength=groups), 1)


def sample_of(examples: Examples, phase: np.ndarray | None) -> Sample:
    """`phase` [T] is each step's place in the domain's cycle. Without one, profiles run through time."""
    present, target = np.asarray(examples.size) > 0, np.asarray(examples.target)
    if phase is None:
        phase = np.arange(len(target)) * min(DEFAULT_PHASES, len(target)) // len(target)
    in_phase = (np.arange(phase.max() + 1)[:, None] == phase).astype(np.float32)
    sums, counts = in_phase @ (target * present), in_phase @ present
    overall = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    profiles = np.where(counts > 0, sums / np.maximum(counts, 1), overall).T
    times = np.random.default_rng(0).permutation(np.flatnonzero(present.any(axis=1)))[:SURVEY_STEPS]
    ranks = (np.array([[0.5], [0.95]]) * (present.sum(axis=0) - 1).clip(0)).astype(int)
    quantiles = np.take_along_axis(np.sort(np.where(present, target, 1), axis=0), ranks, axis=0).T
    return Sample(np.sort(times).astype(np.int32), profiles, quantiles)


@functools.partial(jax.jit, static_argnums=0)
def _measure(trainer: Trainer, params: Params, alive: Array, examples: Examples, times: Array) -> Survey:
    tables = examples.summary, examples.sequences, examples.signature
    outputs = assess(trainer.encoder, trainer.head, params, alive, *tables, times)
    grid = jnp.meshgrid(times, jnp.arange(examples.size.shape[1]), indexing="ij")
    batch = take(examples._replace(sequences=None), *grid)
    offset = trainer.rule.place(outputs.embedding - params.prototypes[outputs.prototype])
    placed = outputs.embedding, outputs.prototype, jnp.square(offset).sum(axis=-1)
    shortfall = trainer.objective.shortfall(outputs.logit, batch)
    return Survey(batch.entity, *placed, outputs.rate, batch.target, shortfall, batch.size)


def survey_of(trainer: Trainer, params: Params, alive: Array, examples: Examples, sample: Sample) -> Survey:
    """Runs one seed's model on the `examples` at the sample's steps of time."""
    table = jax.device_get(_measure(trainer, params, alive, examples, sample.times))
    return Survey(*(field[table.size > 0] for field in table))


def distance_entropy(distances: Array) -> float:
    """μ(p) in [0, 1]: 0 when members lie at one distance, 1 when they spread evenly to the farthest."""
    if not distances.any():
        return 0.0
    counts, _ = np.histogram(distances, DISTANCE_BINS, (0, float(distances.max())))
    return float(scipy.special.entr(counts / counts.sum()).sum() / np.log(DISTANCE_BINS))


def action_entropy(action: Array) -> np.ndarray:
    """μ(a) in [0, 1]: the Bernoulli entropy in bits."""
    return (scipy.special.entr(action) + scipy.special.entr(1 - action)) / np.log(2)


def _is_wasteful(survey: Survey) -> Array:
    """On the safe side by more than a factor of two."""
    return -survey.shortfall > np.minimum(survey.action, survey.expert)


def prototype_cards(survey: Survey, sample: Sample, alive: Array) -> dict[int, PrototypeCard]:
    """A card for each slot that is `alive` [K]."""
    entities, slots = len(sample.profiles), len(alive)
    counts = np.histogram2d(survey.entity, survey.prototype, (range(entities + 1), range(slots + 1)))[0]
    home = np.where(counts.any(axis=1), counts.argmax(axis=1), -1)
    closest_first = np.argsort(_mean_by(survey.entity, survey.distance, entities), kind="stable")
    distance, short, wasteful = (
        _mean_by(survey.prototype, values, slots)
        for values in (survey.distance, survey.shortfall > 0, _is_wasteful(survey))
    )
    size, load = (np.bincount(survey.prototype, own * survey.size, slots) for own in (1, survey.action))
    cards = {}
    for slot in np.flatnonzero(alive).tolist():
        profile = counts[:, slot] @ sample.profiles / max(counts[:, slot].sum(), 1)
        # By level, since the shape of an entity that does next to nothing is noise.
        weight = counts[:, slot] * sample.profiles.mean(axis=1)
        cards[slot] = PrototypeCard(
            share=float(counts[:, slot].sum() / counts.sum()),
            members=tuple(closest_first[home[closest_first] == slot].tolist()),
            entropy=distance_entropy(survey.distance[survey.prototype == slot]),
            distance=float(distance[slot]),
            short=float(short[slot]),
            wasteful=float(wasteful[slot]),
            profile=profile,
            mix=float(weight @ shape_gap(sample.profiles, profile) / max(weight.sum(), 1e-9)),
            quantiles=tuple((counts[:, slot] @ sample.quantiles / max(counts[:, slot].sum(), 1)).tolist()),
            action=float(load[slot] / max(size[slot], 1e-9)),
            load=float(load[slot] / max(load.sum(), 1e-9)),
        )
    return cards


def doubtful_entities(survey: Survey, entities: int, threshold: float) -> list[int]:
    """Uncertain, and on the risky side both more often and by more than all are. The most at stake first."""

    def mean(values: Array) -> np.ndarray:
        return _mean_by(survey.entity, values, entities)

    short, lack = survey.shortfall > 0, np.maximum(survey.shortfall, 0)
    doubtful = (mean(action_entropy(survey.action)) >= threshold) & (mean(short) > short.mean())
    doubtful &= mean(lack) > lack.mean()
    order = np.argsort(-mean(lack * survey.size), kind="stable")
    return order[doubtful[order]].tolist()


def action_card(survey: Survey, sample: Sample, entity: int) -> ActionCard:
    """What a query shows of one `entity`, from its examples in the `survey`."""
    own = Survey(*(field[survey.entity == entity] for field in survey))
    fields = own.action, own.expert, action_entropy(own.action), own.shortfall > 0, _is_wasteful(own)
    action, expert, entropy, short, wasteful = (float(each.sum() / max(len(each), 1)) for each in fields)
    prototype, profile = int(np.bincount(own.prototype, minlength=1).argmax()), sample.profiles[entity]
    by_time = np.stack(fields[:2])
    return ActionCard(entity, prototype, action, expert, entropy, short, wasteful, profile, by_time)


def explained(survey: Survey) -> float:
    """How much the nearest prototype tells of an entity's mean and peak, on a scale of square roots."""
    entities = int(survey.entity.max()) + 1
    peak = np.zeros(entities)
    np.maximum.at(peak, survey.entity, survey.expert)
    figures = np.sqrt([_mean_by(survey.entity, survey.expert, entities), peak])[:, survey.entity]
    slots = int(survey.prototype.max()) + 1
    left = [own - _mean_by(survey.prototype, own, slots)[survey.prototype] for own in figures]
    return 1 - float(np.var(left, axis=1).sum() / max(figures.var(axis=1).sum(), 1e-9))
