"""A learned joint forecaster: it shifts each VM's past days toward today's level, and weighs the past hours.

All VMs still take the same past slot in a scenario, so bursts that coincided still do. Untrained, it gives
history's scenarios. It is trained on the planner's own question: will a group of VMs pass a line?
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from protorail_jax import planner
from protorail_jax.baselines.oracle import Oracle
from protorail_jax.core.arrays import Array, Tree
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK, Fleet
from protorail_jax.policy import Beliefs, Policy, Recent, Scenarios, Task

GROUPS = 4  # of VMs, in a training step
LINES = np.array([0.9, 1.0, 1.1, 1.25])  # times the peak that a group kept under in 90% of its history
_FEATURES = {"to_today": 8, "to_now": 8, "weight": 4}
_WIDTH = 16
_TUNING = planner.Tuning()


def _network(layers: Tree, features: Sequence[Array]) -> Array:
    inputs = jnp.stack(jnp.broadcast_arrays(*features), axis=-1)
    return jnp.tanh(inputs @ layers["hidden"] + layers["bias"]) @ layers["out"]


def _untrained(key: Array) -> Tree:
    return {
        name: {
            "hidden": jax.random.normal(own_key, (features, _WIDTH)) / features**0.5,
            "bias": jnp.zeros(_WIDTH),
            "out": jnp.zeros(_WIDTH),
        }
        for (name, features), own_key in zip(
            _FEATURES.items(), jax.random.split(key, len(_FEATURES)), strict=True
        )
    }


@dataclasses.dataclass(frozen=True)
class Shifted(Policy):
    steps: int = 300
    learning_rate: float = 0.01

    kind = "learner"

    def scenarios(self, parameters: Tree, history: Scenarios, recent: Recent) -> Scenarios:
        size = recent.vcpus.clip(1e-6)[:, None]
        # Hourly peaks, since those are the same however finely the planner asks.
        by_day = (history.cores.max(axis=2) / size).reshape(len(size), -1, HOURS_PER_DAY)
        then, today = by_day.mean(axis=2), by_day[:, -1:].mean(axis=2)
        usual = (by_day.reshape(len(size), -1) @ history.weights(HOURS_PER_WEEK))[:, None]
        levels = [then, by_day.max(axis=2), today, by_day[:, -1:].max(axis=2), by_day[:, -1:, -1], usual]
        days_ago, is_new = jnp.arange(then.shape[1], 0, -1), recent.live.sum(axis=1) < HOURS_PER_DAY
        features = [*(2 * jnp.sqrt(level) for level in levels), jnp.log(days_ago), 1.0 * is_new[:, None]]
        gaps = {"to_today": today - then, "to_now": by_day[:, -1:, -1] - today}
        shift = size * sum(jnp.tanh(_network(parameters[name], features)) * gaps[name] for name in gaps)

        age = jnp.arange(len(history.age), 0, -1)
        week = 2 * jnp.pi * age / HOURS_PER_WEEK
        calendar = [jnp.log(age / HOURS_PER_DAY), jnp.cos(week), jnp.sin(week), jnp.cos(7 * week)]
        return history._replace(
            cores=history.cores + jnp.repeat(shift, HOURS_PER_DAY, axis=1)[..., None],
            weight=jnp.exp(_network(parameters["weight"], calendar)),
        )

    def _loss(self, parameters: Tree, recent: Recent, coming: Recent) -> Array:
        """The log loss of the odds that a group passes each line, in the hours to come."""

        def peaks(cores: Array) -> Array:
            return cores.reshape(GROUPS, -1, *cores.shape[1:]).sum(axis=1).max(axis=2)

        history = planner.scenarios_of(recent.cpu, recent.live, recent.vcpus)
        own, vcpus = self.scenarios(parameters, history, recent), recent.vcpus[:, None, None]
        lines = (jnp.quantile(peaks(history.cores), 0.9, axis=1)[:, None] * LINES + 1e-3)[..., None]
        over = (peaks(jnp.clip(own.cores, 0, vcpus))[:, None] / lines - 1) / _TUNING.softness
        odds = (jax.nn.sigmoid(over) @ own.weights(_TUNING.estimate_half_life_hours)).clip(1e-4, 1 - 1e-4)
        known = coming.live.any(axis=0)
        seen = ((peaks(coming.cpu * vcpus)[:, None] > lines) * known).sum(axis=2) / known.sum().clip(1)
        return -(seen * jnp.log(odds) + (1 - seen) * jnp.log1p(-odds)).mean()

    @functools.partial(jax.jit, static_argnames=("self", "group_size"))
    def _train(
        self, seed: Array, before: planner.Past, after: planner.Past, vcpus: Array, group_size: int
    ) -> Tree:
        optimiser = optax.adamw(optax.cosine_decay_schedule(self.learning_rate, self.steps))

        def step(carry: tuple[Tree, Tree], key: Array) -> tuple[tuple[Tree, Tree], None]:
            hour_key, vm_key = jax.random.split(key)
            t = jax.random.randint(hour_key, (), 0, len(vcpus))
            vms = jax.random.choice(vm_key, vcpus.shape[1], (GROUPS * group_size,), p=1.0 * (vcpus[t] > 0))
            recent, coming = (
                each._replace(cpu=each.cpu[vms], live=each.live[vms]).recent(t, vcpus[t, vms], Beliefs())
                for each in (before, after)
            )
            updates, moments = optimiser.update(
                jax.grad(self._loss)(carry[0], recent, coming), carry[1], carry[0]
            )
            return (optax.apply_updates(carry[0], updates), moments), None

        first_key, key = jax.random.split(jax.random.key(seed))
        start = _untrained(first_key)
        return jax.lax.scan(step, (start, optimiser.init(start)), jax.random.split(key, self.steps))[0][0]

    def fit(self, past: Fleet, task: Task) -> Tree:
        """Learns to forecast as far ahead as the oracle sees, from hours with a day of history."""
        hours, site = past.observed_hours()[HOURS_PER_DAY:], task.site
        hosts = (past.cpu * past.vcpus).sum(axis=0).max() / (site.hot_threshold * site.host_cores)
        group_size = int(np.ceil(past.live.sum(axis=0).max() / max(hosts, 1)))
        before, after = (planner.past_of(past, hours, ahead) for ahead in (0, Oracle().hours_ahead(site)))
        given = *jax.device_put((before, after, past.vcpus[:, hours].T)), group_size
        return jax.tree.map(lambda *each: np.stack(each), *(self._train(seed, *given) for seed in task.seeds))

    def refit(self, state: Tree, past: Fleet, task: Task) -> Tree:
        return self.fit(past, task)
