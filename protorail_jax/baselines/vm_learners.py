"""The paper's learners as policies for VMs. All read the features that `protorail_paper` reads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.baselines.dagger import Dagger
from protorail_jax.baselines.ddpg import Ddpg
from protorail_jax.baselines.grid_search import GridSearch
from protorail_jax.baselines.learner import NO_ACTION, Learner, Problem
from protorail_jax.baselines.marl import Marl
from protorail_jax.baselines.vm_environment import vm_environment
from protorail_jax.core.arrays import Array, Tree
from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.core.history import History, Present
from protorail_jax.learning import vm_examples
from protorail_jax.learning.adversarial import Adversarial
from protorail_jax.learning.objectives import Expectile
from protorail_jax.learning.prototype_policy import OURS, PAPER, PrototypePolicy
from protorail_jax.model import features
from protorail_jax.model.features import WINDOW_HOURS
from protorail_jax.policy import MIN_RATE, Forecast, Policy, Task, has_history, scaled
from protorail_jax.settings import ModelOptions

# experiments/tuning.py compares each learner's values with their neighbours, on validation time.
SUPERVISED = dataclasses.replace(PAPER, learning_rate=0.01)
AIL = dataclasses.replace(PAPER, steps=1500, learning_rate=0.001)
GAIL = dataclasses.replace(AIL, learning_rate=0.003)
SQUARED_ERROR = Expectile(level=0.5)

# A learner reads its own previous rate. The rate function finds that by acting on so many hours before.
OWN_HOURS = 3


def without_prototypes(twin: PrototypePolicy) -> PrototypePolicy:
    """`twin` with a linear head, and the same examples, encoder, loss, batches and refit."""
    return dataclasses.replace(twin, options=dataclasses.replace(twin.options, head="linear"))


@dataclasses.dataclass(frozen=True)
class Interactive(Policy):
    """A learner that trains in the simulator."""

    learner: Learner
    new_vm_priors: bool = False

    kind = "learner"

    @property
    def caution_range(self) -> tuple[float, float]:
        return 0.5, 32.0

    @property
    def history_hours(self) -> int:
        return WINDOW_HOURS + OWN_HOURS

    def fit(self, past: Fleet, task: Task) -> Any:
        examples = vm_examples.examples_of(
            past, horizon=task.site.period_hours, new_vms=self.new_vm_priors, memo=task.memo
        )
        problem = Problem(examples, vm_environment(past, examples, task.site), np.float32(task.risk))
        return self.learner.fit(problem, task.seeds)

    def parameters(self, state: Any) -> Tree:
        return {"learner": state}

    def rates(self, parameters: Tree, history: History, present: Present) -> Forecast:
        def act(previous: jax.Array, back: Array) -> tuple[jax.Array, Array]:
            week = jax.tree.map(
                lambda rows: lax.dynamic_slice_in_dim(rows, OWN_HOURS - back, WINDOW_HOURS), history
            )
            then = present._replace(hour_of_week=(present.hour_of_week - back) % HOURS_PER_WEEK)
            action = self.learner.act(parameters["learner"], features.observe(week, then), previous)
            return jnp.where(jnp.asarray(history.live)[-back], action, NO_ACTION), action

        actions = lax.scan(act, jnp.full(present.vcpus.shape, NO_ACTION), jnp.arange(OWN_HOURS, -1, -1))[1]
        known = self.new_vm_priors | has_history(history.last(WINDOW_HOURS), present)
        # The environment raised such rates to the floor, so caution must start from there too.
        return scaled(jnp.maximum(actions[-1], MIN_RATE), known)


@dataclasses.dataclass(frozen=True)
class OneRate(Interactive):
    """It reads no history, so like `static` it rates new VMs too."""

    @property
    def caution_range(self) -> tuple[float, float]:
        return 0.3, 4.0

    def rates(self, parameters: Tree, history: History, present: Present) -> Forecast:
        return Forecast(base=0.0, margin=parameters["learner"])


def _interactive(learner: Dagger | Ddpg | Marl, model: ModelOptions) -> Policy:
    chosen = {name: getattr(model, name) for name in ("steps", "batch_size", "learning_rate")}
    given = {name: value for name, value in chosen.items() if value is not None}
    return Interactive(dataclasses.replace(learner, **given), model.new_vm_priors)


LEARNERS: dict[str, Callable[[ModelOptions], Policy]] = {
    "protorail_ail": lambda model: PrototypePolicy(AIL, model, Adversarial()),
    "grid_search": lambda _: OneRate(GridSearch(), new_vm_priors=True),
    "bc": lambda model: without_prototypes(
        PrototypePolicy(OURS if model.loss == OURS.loss else SUPERVISED, model)
    ),
    "gail": lambda model: without_prototypes(PrototypePolicy(GAIL, model, Adversarial())),
    "dagger": lambda model: _interactive(Dagger(learning_rate=0.03), model),
    "ddpg": lambda model: _interactive(Ddpg(price=30.0), model),
    "lstm": lambda model: without_prototypes(
        PrototypePolicy(SUPERVISED, dataclasses.replace(model, encoder="lstm"), SQUARED_ERROR)
    ),
    "marl": lambda model: _interactive(Marl(), model),
}
