"""Prototype rules: where prototypes lie, how training may move them, and what a gate does to imitation."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array
from protorail_jax.learning import kinds
from protorail_jax.learning.examples import Batch, Examples
from protorail_jax.learning.losses import Gates
from protorail_jax.model import features, signature
from protorail_jax.model.prototypes import Outputs

_MOST_POINTS = 2000  # for the 2-means of a split


@dataclasses.dataclass(frozen=True)
class FreePrototypes:
    """The paper's rule, and the base of the others: a prototype may lie anywhere in the embedding.

    Prototypes are [K, M] arrays. `halves` and `settled` serve merges and splits, and run on the host.
    """

    tells_kinds: ClassVar[bool] = False  # whether a VM stays with its prototype, so that advice can name it
    encoder_fields: ClassVar[Mapping[str, Any]] = {"anchors": features.ANCHORS}

    def place(self, points: Array) -> Array:
        """The coordinates of [..., M] embeddings or prototypes that decide which prototype is nearest."""
        return points

    def at_start(self, embeddings: Array) -> Array:
        """The first prototypes, from the embeddings of K examples."""
        return embeddings

    def gradient(self, gradient: Array, live: int) -> Array:
        """What the optimiser gets of the prototypes' gradient, when `live` slots were in use at the start."""
        return gradient

    def constrained(self, prototypes: Array) -> Array:
        """The prototypes after an update. The bound keeps Eq. 3 finite."""
        return jnp.clip(prototypes, -1, 1)

    def gated(self, outputs: Outputs, batch: Batch, gates: Gates) -> tuple[Array, Batch, Array]:
        """The [B] logits, the batch and the [B] gate that the objective scores. `gates.action` is [B]."""
        return outputs.logit, batch, gates.action

    def halves(self, prototype: Array, members: np.ndarray) -> np.ndarray:
        """[2, M] where a split leaves a prototype and puts the new one, given its [N, M] members."""
        return np.stack([prototype, members[np.square(members - prototype).sum(axis=1).argmax()]])

    def settled(self, prototypes: Array, alive: Array, examples: Examples) -> Array:
        """The prototypes, fitted to the examples again after a merge or split."""
        return prototypes


@dataclasses.dataclass(frozen=True)
class FixedKinds(FreePrototypes):
    """Prototypes are kinds of workload, and stay where they start. A gate only weighs its VM.

    They differ in their signature alone, so the current load cannot change which is nearest. In the learned
    dimensions they share one point.
    """

    tells_kinds = True
    encoder_fields: ClassVar[Mapping[str, Any]] = {"kind_size": signature.SIZE}

    def place(self, points: Array) -> Array:
        return points[..., : signature.SIZE]

    def _joined(self, own: Array, shared: Array) -> Array:
        """`own` in the signature's dimensions, and `shared` in the rest."""
        return jnp.where(jnp.arange(own.shape[-1]) < signature.SIZE, own, shared)

    def at_start(self, embeddings: Array) -> Array:
        return self._joined(embeddings, jnp.zeros_like(embeddings))

    def gradient(self, gradient: Array, live: int) -> Array:
        return self._joined(0 * gradient, gradient.sum(axis=0) / live)

    def constrained(self, prototypes: Array) -> Array:
        return super().constrained(self._joined(prototypes, prototypes[:1]))

    def gated(self, outputs: Outputs, batch: Batch, gates: Gates) -> tuple[Array, Batch, Array]:
        return outputs.logit, batch._replace(size=gates.action * batch.size), jnp.ones_like(gates.action)

    def halves(self, prototype: Array, members: np.ndarray) -> np.ndarray:
        """The centres of a 2-means. The old prototype takes the larger half."""
        points, both = self.place(members[:: len(members) // _MOST_POINTS + 1]), np.stack([prototype] * 2)
        points = np.asarray(points)
        centres = kinds.k_means(points, 2)
        both[:, : signature.SIZE] = centres[np.argsort(-np.bincount(kinds.nearest_centre(points, centres)))]
        return both

    def settled(self, prototypes: Array, alive: Array, examples: Examples) -> Array:
        moved = np.array(prototypes)
        moved[alive, : signature.SIZE] = kinds.settled(moved[alive, : signature.SIZE], examples)
        return moved
