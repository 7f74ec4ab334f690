"""The objective of `protorail`: reserve little, but enough for VMs that share a host, together."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array
from protorail_jax.learning.examples import Batch, Examples, draw, take
from protorail_jax.learning.objectives import Objective
from protorail_jax.policy import Task

PRICE_AT_ONE_PERCENT = 12.0
# A VM that stays on one host should reserve enough for about four of every five hours, whichever they are.
STICKY_COVER = 5.0
PRICE_RANGE = (STICKY_COVER, 200.0)  # at a lower price, STICKY_COVER would need a `surprise` above 1


@dataclasses.dataclass(frozen=True)
class HostLoss(Objective):
    """Penalises what is reserved, and any use beyond it, on random groups of VMs that stand in for hosts.

    A group's loss is Σ reserved + price × softplus(Σ used − Σ reserved). At the optimum about one group in
    `price` overflows. Calibration then adjusts the rates to the risk budget.
    """

    price: float = PRICE_AT_ONE_PERCENT
    # Fewer VMs than a host holds: hosts of a few large VMs are the ones that overflow.
    group_size: int = 16
    softness: float = 0.04  # width of the softplus, in mean VM sizes
    # A few weeks hold few bursts, which a network would learn by heart. The noise is the same
    # for a whole group, since independent noise would cancel in its sum.
    feature_noise: float = 0.15
    stay_steps: int = 1  # steps for which a rate holds; a group's usage is drawn from one of them
    # This share of the groups get their usage from any hour at all. Without it the model is too sure that
    # an idle VM stays idle, and no multiple of a rate near 0 covers the burst.
    surprise: float = 0.05

    caution_range = (0.6, 4.0)
    by_the_hour = True  # summed peaks of a whole period would never coincide

    @classmethod
    def for_task(cls, task: Task) -> "HostLoss":
        """The loss for a task: a smaller risk raises `price`, and VMs that stay put raise `surprise`."""
        price = float(np.clip(PRICE_AT_ONE_PERCENT * (0.01 / task.risk) ** 0.5, *PRICE_RANGE))
        least_surprise = STICKY_COVER / price if task.site.placement != "repack" else 0.0
        return cls(price, stay_steps=task.site.period_hours, surprise=max(cls.surprise, least_surprise))

    def batch(self, examples: Examples, key: Array, count: int) -> Batch:
        time_key, member_key, noise_key, usage_key = jax.random.split(key, 4)
        groups = max(count // self.group_size, 1)

        def for_members(values: Array) -> Array:
            return jnp.repeat(values, self.group_size, axis=0)

        now, any_time = draw(examples, time_key, 2 * groups)[0].reshape(2, groups)
        time = for_members(now)
        rank = (jax.random.uniform(member_key, time.shape) * examples.ranked_count[time]).astype(jnp.int32)
        batch = take(examples, time, examples.ranked[time, rank])

        noise = jax.random.uniform(noise_key, (groups, examples.summary.shape[-1]), minval=-1, maxval=1)
        summary = batch.observation.summary + 3**0.5 * self.feature_noise * for_members(noise)
        into_stay, surprise_draw = jax.random.uniform(usage_key, (2, groups))
        soon = jnp.minimum(now + (into_stay * self.stay_steps).astype(jnp.int32), len(examples.target) - 1)
        met = for_members(jnp.where(surprise_draw < self.surprise, any_time, soon)), batch.entity
        target = jnp.where(examples.size[met] > 0, examples.target[met], batch.target)
        if examples.slots is not None:
            time = jnp.where(examples.size[met] > 0, met[0], time)
            batch = batch._replace(slots=examples.slots[time, batch.entity])
        return batch._replace(observation=batch.observation._replace(summary=summary), target=target)

    def loss(self, state: Any, logits: Array, batch: Batch, gate: Array) -> Array:
        """A VM's logit is scored less the log of its gate, so the model learns that many times the odds.

        A gate on the usage would raise the whole group's overflow, and with it every other VM's rate.
        """
        chex.assert_equal_shape([logits, batch.target, gate])
        size = (batch.size / batch.size.mean()).reshape(-1, self.group_size)
        reserved = (jax.nn.sigmoid(logits - jnp.log(gate)).reshape(size.shape) * size).sum(axis=1)
        used = (batch.target.reshape(size.shape) * size).sum(axis=1)
        if batch.slots is not None:  # peaks within an hour need not coincide
            used = (batch.slots.reshape(*size.shape, -1) * size[..., None]).sum(axis=1).max(axis=1)
        overflow = self.softness * jax.nn.softplus((used - reserved) / self.softness)
        return (reserved + self.price * overflow).sum() / size.size
