"""Imitation objectives: the last term of Eq. 8, and how its batches are drawn."""

import dataclasses
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import optax

from protorail_jax.core.arrays import Array
from protorail_jax.learning.examples import Batch, Examples, draw, take


@dataclasses.dataclass(frozen=True)
class Objective:
    """The base of all imitation losses: the mean of `per_example` over a batch.

    A subclass may also draw its own batches, or carry a state from step to step.
    """

    # True where the action is a reservation; False where more is riskier, as in overbooking.
    higher_is_safer: bool = dataclasses.field(default=True, kw_only=True)
    by_size: bool = dataclasses.field(default=False, kw_only=True)  # weigh each example by its size

    caution_range: ClassVar[tuple[float, float]] = (0.8, 12.0)  # a loss with no margin needs much caution
    by_the_hour: ClassVar[bool] = False  # its targets are single hours, not a period's peak

    def init(self, key: Array, batch: Batch) -> Any:
        """Returns the objective's first state, such as a discriminator."""
        return ()

    def update(self, state: Any, logits: Array, batch: Batch, key: Array) -> Any:
        """Returns its state after a training step of the policy."""
        return state

    def batch(self, examples: Examples, key: Array, count: int) -> Batch:
        return take(examples, *draw(examples, key, count))

    def per_example(self, state: Any, logits: Array, batch: Batch) -> Array:
        """Returns [B] losses from the policy's [B] logits. A subclass defines it."""
        raise NotImplementedError

    def loss(self, state: Any, logits: Array, batch: Batch, gate: Array) -> Array:
        """Returns the scalar loss from [B] logits. `gate` [B] scales each example, as Φ(a) in Eq. 11."""
        chex.assert_equal_shape([logits, batch.target, gate])
        weight = batch.size / batch.size.mean() if self.by_size else 1
        return jnp.mean(gate * weight * self.per_example(state, logits, batch))

    def shortfall(self, logits: Array, batch: Batch) -> Array:
        """[B] how far the action lies on the risky side of the expert's."""
        gap = batch.target - jax.nn.sigmoid(logits)
        return gap if self.higher_is_safer else -gap


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Objective):
    """Eq. 6: behaviour cloning. Its optimum is the mean of the expert's action, with no margin."""

    def per_example(self, state: Any, logits: Array, batch: Batch) -> Array:
        return optax.sigmoid_binary_cross_entropy(logits, batch.target)


@dataclasses.dataclass(frozen=True)
class Expectile(Objective):
    """Squared error that gives a margin: the risky side weighs `level` / (1 - `level`) times as much."""

    level: float = 0.88

    def per_example(self, state: Any, logits: Array, batch: Batch) -> Array:
        shortfall = self.shortfall(logits, batch)
        return jnp.where(shortfall > 0, self.level / (1 - self.level), 1) * jnp.square(shortfall)


@dataclasses.dataclass(frozen=True)
class Quantile(Objective):
    """Pinball loss: the action is on the safe side in `level` of the examples."""

    level: float = 0.98

    caution_range = (0.6, 4.0)

    def per_example(self, state: Any, logits: Array, batch: Batch) -> Array:
        shortfall = self.shortfall(logits, batch)
        return jnp.maximum(self.level / (1 - self.level) * shortfall, -shortfall)
