"""Table 1's policies on carriers. Each is the one that runs on VMs, given this domain's inputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from protorail_jax.baselines.ddpg import Ddpg
from protorail_jax.baselines.grid_search import GridSearch
from protorail_jax.baselines.learner import Learner
from protorail_jax.baselines.marl import Marl
from protorail_jax.baselines.vm_learners import LEARNERS, Interactive
from protorail_jax.core.errors import InputError
from protorail_jax.kitl import scripted
from protorail_jax.kitl.dialogue import shape_gap
from protorail_jax.kitl.loop import Coached, train_with_feedback
from protorail_jax.kitl.survey import sample_of
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.inference import assess, exemplars, of_seed
from protorail_jax.learning.prototype_policy import PAPER, PrototypePolicy
from protorail_jax.learning.trainer import Trainer, init_seeds, train_until
from protorail_jax.policy import Task
from protorail_jax.settings import ModelOptions, QueryOptions

from . import features
from .domain import Domain
from .learners import Imitator, actions

AVERAGED_QUARTERS = 4
# Stated here, so that tuning on VMs does not move them. The rest learn at 0.01.
_LEARNING_RATES = {"gail": 0.001, "ddpg": 0.003, "marl": 0.003}
# What depends on the scale of actions or rewards. VMs' rates crowd near 0, and these near the middle.
_SCALED: dict[type, dict] = {
    GridSearch: {"grid": tuple(step / 100 for step in range(101))},
    Ddpg: {"price": 1.0, "highest": 1.0},
    Marl: {"price": 1.0, "levels": tuple(step / 20 for step in range(2, 17))},
}


class Prototypes(NamedTuple):
    """What a prototype model learned."""

    alive: np.ndarray  # [S] how many, at the end
    queries: np.ndarray  # [S]
    nearest: np.ndarray  # [T, E] each report's prototype, for the first seed
    exemplars: dict[int, tuple[int, int]]  # by prototype: time and carrier of its nearest training report


class Decisions(NamedTuple):
    action: np.ndarray  # broadcasts to [S, T, E]
    prototypes: Prototypes | None = None


AirlinePolicy = Callable[[Domain], Decisions]


def no_overbooking(domain: Domain) -> Decisions:
    return Decisions(np.zeros(()))


def moving_average(domain: Domain) -> Decisions:
    """The mean of the expert's last four actions, or after a gap that of all in the window."""

    def mean_before(quarters: int) -> np.ndarray:
        spans = [slice(max(step - quarters, 0), step) for step in range(len(domain.expert))]
        return np.stack(
            [domain.expert[s].sum(0) / np.maximum(domain.panel.reported[s].sum(0), 1) for s in spans]
        )

    recent, whole = mean_before(AVERAGED_QUARTERS), mean_before(features.WINDOW_QUARTERS)
    return Decisions(np.where(recent > 0, recent, whole))


def hindsight(domain: Domain, *, kind: str) -> Decisions:
    """Not a policy but a reference: it knows the quarter's outcome. See `Domain.action`."""
    action = np.tile(domain.action(domain.panel.denial_rate, kind), (len(domain.seeds), 1, 1))
    action[:, domain.split.test] = domain.action(domain.world.denial_rate, kind)
    return Decisions(action)


def learned(domain: Domain, *, learner: Learner) -> Decisions:
    params = learner.fit(domain.problem, domain.seeds)
    return Decisions(actions(learner, params, domain.summary, domain.active, domain.sequences))


def _usual_gap(examples: Examples) -> float:
    """Between the shape of a carrier's rates through time and that of the mean carrier's."""
    profiles = sample_of(examples, None).profiles[np.asarray(examples.size).sum(axis=0) > 0]
    return float(np.median(shape_gap(profiles, profiles.mean(axis=0))))


def _train(domain: Domain, trainer: Trainer, queries: QueryOptions | None) -> Coached:
    examples = domain.problem.examples
    states, gates = init_seeds(trainer, domain.seeds, examples)
    if queries is None:
        return Coached(train_until(trainer, states, gates, trainer.steps, examples), gates, (), ())
    # Overbooking rates differ by hundredths where VMs' differ by halves, so "alike" is measured on the data.
    alike = _usual_gap(examples)
    queries = dataclasses.replace(queries, shape_threshold=queries.shape_threshold * alike / scripted.ALIKE)
    source = functools.partial(scripted.scripted, alike=alike)
    return train_with_feedback(trainer, states, gates, examples, source, queries, seeds=domain.seeds)


def protorail(domain: Domain, *, trainer: Trainer, queries: QueryOptions | None = None) -> Decisions:
    """With `queries`, the scripted source answers them during training."""
    trained = _train(domain, trainer, queries)
    models = [of_seed((trained.states.params, trained.states.alive), s) for s in range(len(domain.seeds))]
    assessed = [
        assess(trainer.encoder, trainer.head, *model, domain.summary, domain.sequences) for model in models
    ]
    params, alive = models[0]
    time, entity = exemplars(trainer.encoder, trainer.head, params, alive, domain.problem.examples)
    steps = np.flatnonzero(domain.split.training.any(axis=1))
    asked = [exchange.query.seed for exchange in trained.exchanges]
    prototypes = Prototypes(
        alive=np.asarray(trained.states.alive).sum(axis=1),
        queries=np.array([asked.count(seed) for seed in domain.seeds]),
        nearest=np.asarray(assessed[0].prototype),
        exemplars={k: (steps[time[k]], int(entity[k])) for k in np.flatnonzero(alive).tolist()},
    )
    return Decisions(np.stack([own.rate for own in assessed]), prototypes)


def _trainer(policy: PrototypePolicy) -> Trainer:
    if policy.objective is None and policy.resolved.loss == "host":
        raise InputError("--loss=host is for VMs that share hosts; choose another for airlines.")
    trainer = policy.trainer(Task())
    return dataclasses.replace(
        trainer,
        encoder=type(trainer.encoder)(anchors=features.ANCHORS, context=features.CONTEXT_FEATURES),
        objective=dataclasses.replace(trainer.objective, higher_is_safer=False),
    )


def _with_rate(name: str, model: ModelOptions) -> ModelOptions:
    return dataclasses.replace(model, learning_rate=model.learning_rate or _LEARNING_RATES.get(name, 0.01))


def _learner(name: str, model: ModelOptions) -> Learner:
    policy = LEARNERS[name](_with_rate(name, model))
    if isinstance(policy, PrototypePolicy):
        return Imitator(_trainer(policy))
    assert isinstance(policy, Interactive)
    return dataclasses.replace(policy.learner, **_SCALED.get(type(policy.learner), {}))


def airline_policies(model: ModelOptions, queries: QueryOptions) -> dict[str, AirlinePolicy]:
    """Table 1's ten rows in its order, then two with the expectile loss, then three references."""

    def baseline(name: str, model: ModelOptions = model) -> AirlinePolicy:
        return functools.partial(learned, learner=_learner(name, model))

    def ours(model: ModelOptions, queries: QueryOptions | None = None) -> AirlinePolicy:
        trainer = _trainer(PrototypePolicy(PAPER, _with_rate("protorail_paper", model)))
        return functools.partial(protorail, trainer=trainer, queries=queries)

    with_margin = dataclasses.replace(model, loss="expectile")
    return {
        "grid_search": baseline("grid_search"),
        "moving_average": moving_average,
        **{name: baseline(name) for name in ("ddpg", "bc", "gail", "dagger", "lstm", "marl")},
        "protorail_paper": ours(model),
        "protorail_paper_kitl": ours(model, queries),
        "bc_expectile": baseline("bc", with_margin),
        "protorail_paper_expectile": ours(with_margin),
        "none": no_overbooking,
        "carriers": functools.partial(hindsight, kind="carrier"),
        "oracle": functools.partial(hindsight, kind="budget"),
    }
