"""A trained model over whole tables of examples."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array, Tree
from protorail_jax.core.devices import EFFORTS, jit_small_steps
from protorail_jax.core.fleet import Fleet
from protorail_jax.core.history import History, Present, map_history
from protorail_jax.core.memo import Memo
from protorail_jax.learning.examples import Examples, UsageSequences
from protorail_jax.learning.vm_examples import summaries
from protorail_jax.model import features, prototypes
from protorail_jax.model.encoders import Encoder, Observation
from protorail_jax.model.heads import Head
from protorail_jax.model.prototypes import Params, params_of

TreeT = TypeVar("TreeT")


class Assessment(NamedTuple):
    """[T, E] each, and a leading seed axis where the model has one."""

    rate: Array
    prototype: Array  # the nearest


class Exemplars(NamedTuple):
    """[K] each: the real example that lies nearest to each prototype."""

    time: Array
    entity: Array
    distance: Array  # squared


def _embed_step(
    encoder: Encoder,
    params: Params,
    summary: Array,
    sequences: UsageSequences | None,
    signature: Array | None,
    time: Array,
) -> Array:
    entities = jnp.arange(summary.shape[1])
    sequence = None if sequences is None else sequences.gather(jnp.full_like(entities, time), entities)
    return prototypes.embed(
        encoder, params, Observation(summary[time], sequence, None if signature is None else signature[time])
    )


@jit_small_steps(static=("encoder", "head"))
def assess(
    encoder: Encoder,
    head: Head,
    params: Params,
    alive: Array,
    summary: Array,
    sequences: UsageSequences | None,
    signature: Array | None = None,
) -> Assessment:
    """One seed's model on a [T, E, F] table, a step of time at a time."""

    def at(time: Array) -> Assessment:
        embeddings = _embed_step(encoder, params, summary, sequences, signature, time)
        distances = prototypes.squared_distances(embeddings, params.prototypes)
        return Assessment(
            prototypes.rates(params, alive, embeddings, head), prototypes.nearest(distances, alive)
        )

    return jax.lax.map(at, jnp.arange(len(summary)))


def of_seed(tree: TreeT, index: int) -> TreeT:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


@jit_small_steps(static="encoder")
def exemplars(encoder: Encoder, params: Params, examples: Examples) -> Exemplars:
    """Eq. 4's argmin over all the data, for one seed."""

    def at(time: Array) -> tuple[Array, Array]:
        embeddings = _embed_step(
            encoder, params, examples.summary, examples.sequences, examples.signature, time
        )
        distances = prototypes.squared_distances(embeddings, params.prototypes)
        distances = jnp.where(examples.size[time, :, None] > 0, distances, jnp.inf)
        return distances.min(axis=0), distances.argmin(axis=0)

    distance, entity = jax.lax.map(at, jnp.arange(len(examples.summary)))
    time = distance.argmin(axis=0)
    return Exemplars(time, entity[time, jnp.arange(len(time))], distance.min(axis=0))


class Explained(NamedTuple):
    """[S, T, V] each."""

    rate: Array  # the model's own, before caution
    logit: Array
    prototype: Array  # the nearest
    distances: Array  # [S, T, V, K] squared


def explain_observed(encoder: Encoder, head: Head, parameters: Tree, observation: Observation) -> Explained:
    """[S, V] for one hour's features, and `parameters` with a leading seed axis."""

    def one_seed(own: Tree) -> Explained:
        params, alive = params_of(own), own["alive"]
        embeddings = prototypes.embed(encoder, params, observation)
        distances = prototypes.squared_distances(embeddings, params.prototypes)
        logit = prototypes.logits(params, alive, embeddings, distances, head)
        return Explained(jax.nn.sigmoid(logit), logit, prototypes.nearest(distances, alive), distances)

    return jax.vmap(one_seed)(parameters)


@dataclasses.dataclass(frozen=True)
class _Explain:
    encoder: Encoder
    head: Head

    def __call__(self, parameters: Tree, history: History, present: Present) -> Explained:
        return explain_observed(self.encoder, self.head, parameters, features.observe(history, present))


_explain_hour = jit_small_steps(static=("encoder", "head"), effort=lambda *_: EFFORTS["moderate"])(
    explain_observed
)


def explained_hours(
    encoder: Encoder, head: Head, parameters: Tree, fleet: Fleet, hours: np.ndarray, memo: Memo | None
) -> Iterator[Explained]:
    """[S, V] for each hour, with an encoder that reads no sequence. All such share the features' program."""
    parameters = jax.device_put(parameters)
    for summary, signature in zip(*summaries(fleet, hours, memo), strict=True):
        yield _explain_hour(encoder, head, parameters, Observation(summary, None, signature))


def explain(
    encoder: Encoder, head: Head, parameters: Tree, fleet: Fleet, hours: np.ndarray, memo: Memo | None = None
) -> Explained:
    """Why a fleet's VMs get their rates. `parameters` have a leading seed axis."""
    if encoder.reads_sequence:
        by_hour = map_history(_Explain(encoder, head), parameters, fleet, hours, features.WINDOW_HOURS)
        return Explained(*(field.swapaxes(0, 1) for field in by_hour))
    fields = zip(*explained_hours(encoder, head, parameters, fleet, hours, memo), strict=True)
    return Explained(*(np.stack(field, axis=1) for field in fields))
