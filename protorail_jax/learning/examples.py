"""Training data in a form that is not tied to VMs: E entities over T steps of time."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array
from protorail_jax.model.encoders import Observation
from protorail_jax.model.features import WINDOW_HOURS, as_sequence


class UsageSequences(NamedTuple):
    """Raw usage, from which a batch's windows are gathered on the device."""

    cpu: Array  # [E, W + hours] padded on the left
    live: Array  # [E, W + hours]
    hours: Array  # [T] the hour that each step of time decides

    def gather(self, time: Array, entity: Array) -> Array:
        def window(series: Array) -> Array:
            def one(row: Array, start: Array) -> Array:
                return jax.lax.dynamic_slice(series, (row, start), (1, WINDOW_HOURS))[0]

            return jax.vmap(one)(entity, self.hours[time])

        return as_sequence(window(self.cpu), window(self.live))


class Examples(NamedTuple):
    """Training data for E entities over T steps of time. `make_examples` or `examples_of` builds it."""

    summary: Array  # [T, E, F] features
    target: Array  # [T, E] the expert's action, in [0, 1]
    size: Array  # [T, E] how much the action weighs (vCPUs); 0 where there is no example
    ranked: Array  # [T, E] each step's entities, those with an example first
    ranked_count: Array  # [T] how many have one
    pool: Array  # [N] flat indices, time × E + entity, of all examples
    sequences: UsageSequences | None = None  # or any pytree with such a `gather`
    slots: Array | None = None  # [T, E, N] the use in each slot of the hour whose peak is the target
    signature: Array | None = None  # [T, E, 5] as in an Observation


class Batch(NamedTuple):
    """B examples drawn for one training step."""

    observation: Observation
    target: Array  # [B] as in Examples
    size: Array  # [B] as in Examples
    time: Array  # [B] indices into the Examples' T
    entity: Array  # [B] indices into their E
    slots: Array | None = None  # [B, N], for an objective that asks for them


def make_examples(
    summary: Array, target: Array, size: Array, sequences: UsageSequences | None = None
) -> Examples:
    """Builds training examples for any domain. Call it outside `jit`.

    Args:
        summary: [T, E, F] features of each entity at each step of time.
        target: [T, E] the expert's action, in [0, 1].
        size: [T, E] each example's weight; 0 where there is no example.
        sequences: Raw usage, for an encoder that reads a sequence.
    """
    chex.assert_shape([target, size], summary.shape[:2])
    present = np.asarray(size) > 0
    ranked = np.argsort(~present, axis=1, kind="stable").astype(np.int32)
    pool = np.flatnonzero(present).astype(np.int32)
    target, size = np.asarray(target, np.float32), np.asarray(size, np.float32)
    return jax.device_put(
        Examples(summary, target, size, ranked, present.sum(axis=1, dtype=np.int32), pool, sequences)
    )


def take(examples: Examples, time: Array, entity: Array) -> Batch:
    """The batch of the examples at these [B] steps of `time` and [B] entities."""
    sequence = None if examples.sequences is None else examples.sequences.gather(time, entity)
    signature = None if examples.signature is None else examples.signature[time, entity]
    observation = Observation(examples.summary[time, entity], sequence, signature)
    return Batch(observation, examples.target[time, entity], examples.size[time, entity], time, entity)


def draw(examples: Examples, key: Array, count: int) -> tuple[Array, Array]:
    """The time and entity of `count` examples, drawn uniformly."""
    return jnp.divmod(
        examples.pool[jax.random.randint(key, (count,), 0, len(examples.pool))], examples.size.shape[1]
    )
