"""A trained model over whole tables of examples, and over the hours of a fleet."""

from collections.abc import Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array, Tree
from protorail_jax.core.devices import EFFORTS, SHORT_SUMS, jit_small_steps
from protorail_jax.core.fleet import Fleet
from protorail_jax.core.memo import Memo
from protorail_jax.learning.examples import Examples, UsageSequences
from protorail_jax.learning.vm_examples import sequences_of, summaries_by_hour
from protorail_jax.model.encoders import Encoder, Observation
from protorail_jax.model.heads import Head
from protorail_jax.model.prototypes import Outputs, Params, forward, params_of

TreeT = TypeVar("TreeT")


def of_seed(tree: TreeT, index: int) -> TreeT:
    """One seed's part of a `tree` whose arrays have a leading seed axis, on the host."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


@jit_small_steps(static=("encoder", "head"))
def assess(
    encoder: Encoder,
    head: Head,
    params: Params,
    alive: Array,
    summary: Array,
    sequences: UsageSequences | None,
    signature: Array | None = None,
    times: Array | None = None,
) -> Outputs:
    """[T, E] one seed's model on tables as in `Examples`, at the steps `times` or else at all."""
    entities = jnp.arange(summary.shape[1])

    def at(time: Array) -> Outputs:
        sequence = None if sequences is None else sequences.gather(jnp.full_like(entities, time), entities)
        observation = Observation(summary[time], sequence, None if signature is None else signature[time])
        return forward(encoder, head, params, alive, observation)

    return jax.lax.map(at, jnp.arange(len(summary)) if times is None else times)


@jit_small_steps(static=("encoder", "head"))
def exemplars(encoder: Encoder, head: Head, params: Params, alive: Array, examples: Examples) -> Tree:
    """Eq. 4's argmin for one seed: the [K] time and [K] entity of the example nearest to each prototype."""
    tables = examples.summary, examples.sequences, examples.signature
    distances = assess(encoder, head, params, alive, *tables).distances
    distances = jnp.where(examples.size[..., None] > 0, distances, jnp.inf)
    return jnp.divmod(distances.reshape(-1, len(alive)).argmin(axis=0), examples.size.shape[1])


@jit_small_steps(static=("encoder", "head"), effort=lambda *_: EFFORTS["moderate"] | SHORT_SUMS)
def explain_observed(encoder: Encoder, head: Head, parameters: Tree, observation: Observation) -> Outputs:
    """[S, V] for one hour's features, and `parameters` with a leading seed axis."""
    return jax.vmap(lambda own: forward(encoder, head, params_of(own), own["alive"], observation))(parameters)


def explained_hours(
    encoder: Encoder, head: Head, parameters: Tree, fleet: Fleet, hours: np.ndarray, memo: Memo | None
) -> Iterator[Outputs]:
    """[S, V] for each of the `hours`. With a `memo`, all models share the work on the features."""
    parameters, vms = jax.device_put(parameters), np.arange(len(fleet.live))
    sequences = jax.device_put(sequences_of(fleet, hours)) if encoder.reads_sequence else None
    for time, (summary, signature) in enumerate(summaries_by_hour(fleet, hours, memo)):
        sequence = sequences and jax.jit(UsageSequences.gather)(sequences, np.full_like(vms, time), vms)
        yield explain_observed(encoder, head, parameters, Observation(summary, sequence, signature))


def explain(
    encoder: Encoder, head: Head, parameters: Tree, fleet: Fleet, hours: np.ndarray, memo: Memo | None = None
) -> Outputs:
    """[S, T, V] why a fleet's VMs get their rates. `parameters` have a leading seed axis."""
    fields = zip(*explained_hours(encoder, head, parameters, fleet, hours, memo), strict=True)
    return Outputs(*(np.stack(field, axis=1) for field in fields))
