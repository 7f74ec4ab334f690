"""Prototype rules: where prototypes lie, how training may move them, and what a gate does to imitation."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array
from protorail_jax.learning import kinds, losses
from protorail_jax.learning.examples import Batch, Examples
from protorail_jax.learning.host_loss import HostLoss
from protorail_jax.learning.losses import Gates
from protorail_jax.learning.objectives import Objective
from protorail_jax.model import features, signature
from protorail_jax.model.prototypes import Outputs, squared_distances

_MOST_POINTS = 2000  # for the 2-means of a split
# Of Eq. 3's weight, for two kinds with no bad vote. More pushes the outer kinds off their members.
UNVOTED_DIVERSITY = 0.01


@dataclasses.dataclass(frozen=True)
class FreePrototypes:
    """The paper's rule, and the base of the others: a prototype may lie anywhere in the embedding.

    Prototypes are [K, M] arrays. `merged`, `halves` and `settled` serve merges and splits, on the host.
    """

    tells_kinds: ClassVar[bool] = False  # whether a VM stays with its prototype, so that advice can name it
    learns_votes: ClassVar[bool] = False  # whether training turns a vote on a kind into its rates
    encoder_fields: ClassVar[Mapping[str, Any]] = {"anchors": features.ANCHORS}

    def place(self, points: Array) -> Array:
        """The coordinates of [..., M] embeddings or prototypes that decide which prototype is nearest."""
        return points

    def at_start(self, embeddings: Array) -> Array:
        """The first prototypes, from the embeddings of K examples."""
        return embeddings

    def for_imitation(self, prototypes: Array) -> Array:
        """The prototypes as the head gets them, with no gradient where imitation must not move them."""
        return prototypes

    def terms(self, prototypes: Array, alive: Array, outputs: Outputs, gates: Gates) -> tuple[Array, ...]:
        """Eq. 2 to 4 on the batch that gave `outputs`, each under its `gates`."""
        return (
            losses.representative(outputs.distances, alive, gates.prototype),
            losses.diversity(prototypes, alive, gates.pair),
            losses.interpretable(outputs.distances, alive, gates.prototype),
        )

    def gradient(self, gradient: Array, live: int) -> Array:
        """What the optimiser gets of the prototypes' gradient, when `live` slots were in use at the start."""
        return gradient

    def constrained(self, prototypes: Array) -> Array:
        """The prototypes after an update. The bound keeps Eq. 3 finite."""
        return jnp.clip(prototypes, -1, 1)

    def gated(self, outputs: Outputs, batch: Batch, gates: Gates) -> tuple[Array, Batch, Array]:
        """The [B] logits, the batch and the [B] gate that the objective scores. `gates.action` is [B]."""
        return outputs.logit, batch, gates.action

    def imitation(
        self, objective: Objective, state: Any, outputs: Outputs, batch: Batch, gates: Gates
    ) -> Array:
        """The `objective`'s loss under the gates, given its own `state`."""
        return objective.loss(state, *self.gated(outputs, batch, gates))

    def merged(self, pair: Array, members: np.ndarray) -> Array:
        """[M] where a merge puts the [2, M] `pair`, which have [2] `members`."""
        return pair.mean(axis=0)

    def halves(self, prototype: Array, members: np.ndarray) -> np.ndarray:
        """[2, M] where a split leaves a prototype and puts the new one, given its [N, M] members."""
        return np.stack([prototype, members[np.square(members - prototype).sum(axis=1).argmax()]])

    def settled(self, prototypes: Array, alive: Array, examples: Examples) -> Array:
        """The prototypes, fitted to the examples again after a merge or split."""
        return prototypes


@dataclasses.dataclass(frozen=True)
class LearnedKinds(FreePrototypes):
    """Prototypes are kinds of workload, which Eq. 2 to 4 train. A gate on a kind or a VM moves its rates.

    They differ in their signature alone, so the current load cannot change which is nearest. In the learned
    dimensions they share one point.
    """

    tells_kinds = learns_votes = True
    encoder_fields: ClassVar[Mapping[str, Any]] = {"kind_size": signature.SIZE}

    def place(self, points: Array) -> Array:
        return points[..., : signature.SIZE]

    def _joined(self, own: Array, shared: Array) -> Array:
        """`own` in the signature's dimensions, and `shared` in the rest."""
        return jnp.where(jnp.arange(own.shape[-1]) < signature.SIZE, own, shared)

    def at_start(self, embeddings: Array) -> Array:
        return self._joined(embeddings, jnp.zeros_like(embeddings))

    def for_imitation(self, prototypes: Array) -> Array:
        """Imitation would drag a kind to wherever it helps the rates, and elsewhere for each seed."""
        return self._joined(jax.lax.stop_gradient(prototypes), prototypes)

    def terms(self, prototypes: Array, alive: Array, outputs: Outputs, gates: Gates) -> tuple[Array, ...]:
        """On signatures alone. A kind with no member in the batch rests, or Eq. 4 would take it to others."""
        has_members = (outputs.prototype == jnp.arange(len(alive))[:, None]).any(axis=1, keepdims=True)
        centres = self.place(jnp.where(has_members, prototypes, jax.lax.stop_gradient(prototypes)))
        outputs = outputs._replace(distances=squared_distances(self.place(outputs.embedding), centres))
        gates = gates._replace(pair=UNVOTED_DIVERSITY * gates.pair + jax.nn.relu(gates.pair - 1))
        return super().terms(centres, alive, outputs, gates)

    def gradient(self, gradient: Array, live: int) -> Array:
        return self._joined(gradient, gradient.sum(axis=0) / live)

    def constrained(self, prototypes: Array) -> Array:
        return super().constrained(self._joined(prototypes, prototypes[:1]))

    def gated(self, outputs: Outputs, batch: Batch, gates: Gates) -> tuple[Array, Batch, Array]:
        """The objective scores the logit less log Φ, so under any loss the model learns Φ times the odds."""
        gate = gates.action * jnp.asarray(gates.prototype)[outputs.prototype]
        return outputs.logit - jnp.log(gate), batch, jnp.ones_like(gate)

    def merged(self, pair: Array, members: np.ndarray) -> Array:
        return pair[0] + (pair[1] - pair[0]) * members[1] / max(members.sum(), 1)

    def halves(self, prototype: Array, members: np.ndarray) -> np.ndarray:
        """The centres of a 2-means. The old prototype takes the larger half."""
        points, both = self.place(members[:: len(members) // _MOST_POINTS + 1]), np.stack([prototype] * 2)
        points = np.asarray(points)
        centres = kinds.k_means(points, 2)
        both[:, : signature.SIZE] = centres[np.argsort(-np.bincount(kinds.nearest_centre(points, centres)))]
        return both

    def settled(self, prototypes: Array, alive: Array, examples: Examples) -> Array:
        """The other kinds stay where they are, and so keep their members, unless one has none left."""
        moved = np.array(prototypes)
        moved[alive, : signature.SIZE] = kinds.with_members(moved[alive, : signature.SIZE], examples)
        return moved


@dataclasses.dataclass(frozen=True)
class FixedKinds(LearnedKinds):
    """Kinds that stay where they start, as in checkpoints of format 4 and logs of format 2.

    A gate only weighs its VM, so votes on kinds are applied after the model.
    """

    learns_votes = False
    gated, merged = FreePrototypes.gated, FreePrototypes.merged

    def settled(self, prototypes: Array, alive: Array, examples: Examples) -> Array:
        moved = np.array(prototypes)
        moved[alive, : signature.SIZE] = kinds.settled(moved[alive, : signature.SIZE], examples)
        return super().settled(moved, alive, examples)

    def terms(self, prototypes: Array, alive: Array, outputs: Outputs, gates: Gates) -> tuple[Array, ...]:
        return FreePrototypes.terms(self, self.for_imitation(prototypes), alive, outputs, gates)

    def imitation(
        self, objective: Objective, state: Any, outputs: Outputs, batch: Batch, gates: Gates
    ) -> Array:
        """HostLoss counts in mean sizes. Logs of format 2 took that mean before the gates weighed the VMs."""
        if not isinstance(objective, HostLoss):
            return super().imitation(objective, state, outputs, batch, gates)
        weighed = batch._replace(size=gates.action * batch.size)
        growth: Any = weighed.size.mean() / batch.size.mean()
        objective = dataclasses.replace(objective, softness=objective.softness / growth)
        return growth * objective.loss(state, outputs.logit, weighed, jnp.ones_like(gates.action))


@dataclasses.dataclass(frozen=True)
class UsageGates(FreePrototypes):
    """A gate multiplies its VM's usage. It replays logs of formats 1 and 2 that used the host-level loss."""

    def gated(self, outputs: Outputs, batch: Batch, gates: Gates) -> tuple[Array, Batch, Array]:
        slots = None if batch.slots is None else gates.action[:, None] * batch.slots
        scaled = batch._replace(target=gates.action * batch.target, slots=slots)
        return outputs.logit, scaled, jnp.ones_like(gates.action)
