"""ProtoRAIL as a Policy: `protorail_paper` as published, and `protorail` with the host-level loss."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np

from protorail_jax.core import own_files
from protorail_jax.core.arrays import Tree
from protorail_jax.core.devices import Effort
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import Fleet
from protorail_jax.core.history import History, Present
from protorail_jax.core.memo import Memo
from protorail_jax.core.votes import Vote, gate
from protorail_jax.learning import kinds, objectives, vm_examples
from protorail_jax.learning.beliefs import beliefs_of
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.host_loss import HostLoss
from protorail_jax.learning.inference import explained_hours
from protorail_jax.learning.losses import Gates, Terms
from protorail_jax.learning.new_vms import with_borrowed_hours
from protorail_jax.learning.prototype_rules import FreePrototypes, LearnedKinds
from protorail_jax.learning.trainer import Trainer, TrainState, init_seeds, train_until
from protorail_jax.model import features
from protorail_jax.model.encoders import ENCODERS, Encoder
from protorail_jax.model.heads import HEADS, Head
from protorail_jax.model.prototypes import forward, params_of
from protorail_jax.policy import (
    Beliefs,
    Forecast,
    Policy,
    Recent,
    Scenarios,
    ScenarioSource,
    Task,
    has_history,
    is_warm,
    scaled,
)
from protorail_jax.settings import ModelOptions

TRANSFORMER_LEARNING_RATE = 0.002  # at 0.01 it learns little more than a static rate


class Trained(NamedTuple):
    """The model of every seed."""

    trainer: Trainer
    states: TrainState  # leading axis S
    gates: Gates  # leading axis S; actions are by entity
    vms: np.ndarray  # [E] the index in the fleet of each entity
    names: tuple[Mapping[int, str], ...]  # for each seed, what its prototype slots were named
    votes: tuple[tuple[Vote, ...], ...] = ()  # for each seed, those of its dialogue

    @property
    def advice(self) -> tuple[tuple[Vote, ...], ...]:
        """For each seed, the votes that stand as advice. With free prototypes, they act only as gates."""
        return self.votes if self.trainer.rule.tells_kinds else ()


# Runs training in place of the plain loop, from fresh states: how knowledge enters the loop.
Coach = Callable[[Trained, Examples, Fleet, Task], Trained]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A policy's own values for the ModelOptions that are left unset."""

    loss: Any  # a name, or an Objective
    steps: int
    batch_size: int
    learning_rate: float
    w1: float
    w2: float
    w3: float
    w4: float = 1.0
    weight_decay: float = 0.0
    refit_share: float = 0.0  # of the steps, repeated after calibration with its hours included
    reads_hour_marks: bool = True  # whether the encoder sees `features.HOUR_MARKS`
    rule: FreePrototypes = FreePrototypes()  # noqa: RUF009 (it is frozen)
    head: Any = "quadratic"  # a name, or a Head


PAPER = Recipe("cross_entropy", steps=300, batch_size=128, learning_rate=0.01, w1=0.1, w2=0.01, w3=0.1)
# Heavier prototype terms squeeze the embedding, and with it the range of rates that the head can give.
OURS = Recipe(
    "host",
    steps=1500,
    batch_size=768,
    learning_rate=0.007,
    w1=0.003,
    w2=0.0003,
    w3=0.003,
    weight_decay=0.1,
    refit_share=0.5,
    reads_hour_marks=False,
    rule=LearnedKinds(),
    head="mixture",
)


@dataclasses.dataclass(frozen=True)
class PrototypePolicy(Policy):
    """ProtoRAIL as a Policy: `fit` trains the prototype model on a fleet, and `rates` runs it."""

    recipe: Recipe = OURS  # or PAPER
    options: ModelOptions = dataclasses.field(default_factory=ModelOptions)  # those set override the recipe
    objective: objectives.Objective | None = None  # in place of the named loss
    coach: Coach | None = None  # trains with feedback, in place of the plain loop
    kept_kinds: kinds.Kinds | None = dataclasses.field(default=None, hash=False)  # of an earlier model

    kind = "learner"

    @property
    def resolved(self) -> Recipe:
        """The recipe, with the options that were set."""
        chosen = {field.name: getattr(self.options, field.name, None) for field in dataclasses.fields(Recipe)}
        if self.options.encoder == "transformer" and self.options.learning_rate is None:
            chosen["learning_rate"] = min(self.recipe.learning_rate, TRANSFORMER_LEARNING_RATE)
        return dataclasses.replace(
            self.recipe, **{name: value for name, value in chosen.items() if value is not None}
        )

    @property
    def encoder(self) -> Encoder:
        marks = features.HOUR_MARKS + (() if self.options.new_vm_priors else features.SERVICE_MARKS)
        ignored = features.indices_of(() if self.recipe.reads_hour_marks else marks)
        fields = {"context": features.CONTEXT_FEATURES, "ignored": ignored, **self.recipe.rule.encoder_fields}
        return own_files.chosen(self.options.encoder, ENCODERS, Encoder, "encoder", **fields)

    @property
    def head(self) -> Head:
        return own_files.chosen(self.resolved.head, HEADS, Head, "head")

    @property
    def rule(self) -> FreePrototypes:
        """The recipe's, unless the user's own encoder or head leaves no room for kinds."""
        has_room = self.encoder.kind_size and self.head.has_prototypes
        return self.recipe.rule if has_room or not self.recipe.rule.tells_kinds else FreePrototypes()

    def objective_for(self, task: Task) -> objectives.Objective:
        by_name = {
            "host": HostLoss.for_task(task),
            "cross_entropy": objectives.CrossEntropy(),
            "expectile": objectives.Expectile(),
            "quantile": objectives.Quantile(by_size=True),
        }
        return own_files.chosen(self.objective or self.resolved.loss, by_name, objectives.Objective, "loss")

    def __post_init__(self) -> None:
        parts = self.options.encoder, self.options.head, self.options.loss
        if not all(isinstance(part, str | None) for part in parts):
            self.trainer(Task())  # refuses a user's part of the wrong kind before any work is done

    @property
    def as_stored(self) -> "PrototypePolicy":
        """The policy as a checkpoint holds it: defaults filled in, since a later release may change them."""
        options = dataclasses.replace(self.options, encoder=self.encoder, head=self.head)
        return dataclasses.replace(self, recipe=self.resolved, options=options, coach=None, kept_kinds=None)

    @property
    def caution_range(self) -> tuple[float, float]:
        return self.objective_for(Task()).caution_range

    @property
    def interactive(self) -> bool:
        return self.coach is not None

    @property
    def plans_on_history(self) -> bool:
        """With our recipe, whatever its encoder, head and loss. The paper's gives the planner only rates."""
        return self.recipe.rule.tells_kinds

    @property
    def scenario_source(self) -> ScenarioSource:
        """Its own `scenarios` are only for --scenarios=own. A subclass that defines others gets those."""
        if type(self).scenarios is not PrototypePolicy.scenarios:
            return "own"
        return "history" if self.plans_on_history else "rates"

    @property
    def _effort(self) -> Effort:
        return "full" if self.encoder.reads_sequence else "moderate"

    def trainer(self, task: Task) -> Trainer:
        recipe = self.resolved
        return Trainer(
            encoder=self.encoder,
            head=self.head,
            rule=self.rule,
            objective=self.objective_for(task),
            weights=Terms(recipe.w1, recipe.w2, recipe.w3, recipe.w4),
            prototypes=max(self.kept_kinds.centres) + 1 if self.kept_kinds else self.options.prototypes,
            steps=recipe.steps,
            batch_size=recipe.batch_size,
            learning_rate=recipe.learning_rate,
            weight_decay=recipe.weight_decay,
        )

    def examples(self, past: Fleet, task: Task) -> Examples:
        return self.examples_at(past, task, vm_examples.training_hours(past))

    def examples_at(self, past: Fleet, task: Task, hours: np.ndarray) -> Examples:
        return vm_examples.examples_of(
            past,
            horizon=1 if self.objective_for(task).by_the_hour else task.site.period_hours,
            sequences=self.encoder.reads_sequence,
            new_vms=self.options.new_vm_priors,
            hours=hours,
            memo=task.memo,
        )

    def _with_kinds(self, trained: Trained, examples: Examples) -> Trained:
        """Starts every seed's prototypes on the kept kinds of workload, or on those that k-means finds."""
        if not self.rule.tells_kinds:
            return trained
        centres, names = self.kept_kinds or kinds.find(examples, self.options.prototypes)
        points, alive = np.array(trained.states.params.prototypes), np.zeros(trained.states.alive.shape, bool)
        for slot, centre in centres.items():
            points[:, slot, : len(centre)], alive[:, slot] = centre, True
        states = trained.states.with_prototypes(points)._replace(alive=alive)
        return trained._replace(states=states, names=(names,) * len(trained.names))

    def fit(self, past: Fleet, task: Task) -> Trained:
        trainer, examples = self.trainer(task), self.examples(past, task)
        states, gates = init_seeds(trainer, task.seeds, examples)
        fresh = Trained(trainer, states, gates, vm_examples.training_vms(past), tuple({} for _ in task.seeds))
        fresh = self._with_kinds(fresh, examples)
        # Down-votes wait for the refit. Calibration would make up for them by lowering every other rate.
        waits = self._refit_steps > 0
        if not self.coach:
            return _trained(_with_votes(fresh, task, down_too=not waits), examples, task)
        coached = _converged(self.coach(_with_votes(fresh, task), examples, past, task))
        if waits and trainer.rule.learns_votes and (np.asarray(coached.gates.prototype) > 1).any():
            return _trained(self._rewound(_with_votes(coached, task, down_too=False)), examples, task)
        return coached

    @property
    def _refit_steps(self) -> int:
        return round(self.resolved.refit_share * self.resolved.steps)

    def _rewound(self, trained: Trained) -> Trained:
        """Set back, so that training goes through the end of its schedule again."""
        step = np.full(len(trained.names), trained.trainer.steps - self._refit_steps, np.int32)
        return trained._replace(states=trained.states._replace(step=step))

    def refit(self, state: Trained, past: Fleet, task: Task) -> Trained:
        """Goes on training on the longer past, now with all the votes."""
        if not self._refit_steps:
            return state
        vms, examples, rule = vm_examples.training_vms(past), self.examples(past, task), state.trainer.rule
        action = np.ones((len(state.names), len(past.live)), np.float32)
        action[:, state.vms] = state.gates.action
        state = self._rewound(state)._replace(gates=state.gates._replace(action=action[:, vms]), vms=vms)
        if not (rule.learns_votes or self.kept_kinds):  # training does not move fixed kinds to the new data
            points, alive = jax.device_get((state.states.params.prototypes, state.states.alive))
            settled = np.stack([rule.settled(*own, examples) for own in zip(points, alive, strict=True)])
            state = state._replace(states=state.states.with_prototypes(settled))
        return _trained(_with_votes(state, task), examples, task)

    def parameters(self, state: Trained) -> dict[str, Tree]:
        return {**state.states.params._asdict(), "alive": state.states.alive}

    def rates(self, parameters: dict[str, Tree], history: History, present: Present) -> Forecast:
        observation = features.observe(history, present)
        outputs = forward(self.encoder, self.head, params_of(parameters), parameters["alive"], observation)
        return scaled(outputs.rate, self.options.new_vm_priors | has_history(history, present))

    def _rates_over(self, parameters: Tree, fleet: Fleet, hours: np.ndarray, memo: Memo | None) -> Forecast:
        """As `rates`, on features that all learners share. A subclass takes the general way."""
        if type(self) is not PrototypePolicy:
            return super()._rates_over(parameters, fleet, hours, memo)
        by_hour = explained_hours(self.encoder, self.head, parameters, fleet, hours, memo)
        rate = np.stack([each.rate for each in by_hour], axis=1)
        known = self.options.new_vm_priors | is_warm(fleet, hours, self.history_hours)
        forecast = scaled(rate, np.broadcast_to(known, rate.shape))
        return forecast._replace(floor=np.full(known.shape, forecast.floor, np.float32))

    def scenarios(self, parameters: dict[str, Tree], history: Scenarios, recent: Recent) -> Scenarios:
        """New VMs borrow the hours of their service and likely kind. Without kinds, nothing changes."""
        if not self.rule.tells_kinds:
            return history
        return with_borrowed_hours(parameters["prototypes"], parameters["alive"], history, recent)

    def beliefs(self, state: Trained, fleet: Fleet, hours: np.ndarray, task: Task) -> Beliefs:
        if not self.head.has_prototypes:
            return Beliefs()
        return beliefs_of(self.encoder, self.head, self.parameters(state), fleet, hours, task.memo)


def has_prototypes(policy: Policy) -> TypeGuard[PrototypePolicy]:
    """Whether it is the prototype model, with a head that uses them."""
    return isinstance(policy, PrototypePolicy) and policy.head.has_prototypes


def tells_kinds(policy: Policy) -> TypeGuard[PrototypePolicy]:
    """Whether its prototypes are kinds of workload, which advice can name and a later training can keep."""
    return isinstance(policy, PrototypePolicy) and policy.rule.tells_kinds


def learns(policy: Policy, vote: Vote) -> bool:
    """Whether the policy's network holds this vote, which must then not be applied to its rates again."""
    return tells_kinds(policy) and policy.rule.learns_votes and vote.is_learnable


def _with_votes(trained: Trained, task: Task, down_too: bool = True) -> Trained:
    """With a gate on each kind, from the task's advice and the seed's dialogue; `down_too` or only up."""
    if not trained.trainer.rule.learns_votes:
        return trained
    tally = np.zeros(trained.gates.prototype.shape)
    for seed, names in enumerate(trained.names):
        given = task.advice + (trained.votes[seed] if trained.votes else ())
        for slot, name in names.items():
            tally[seed, slot] = sum(vote.vote for vote in given if vote.is_learnable and vote.kind == name)
    gates = trained.gates._replace(prototype=jax.device_put(gate(tally if down_too else tally.clip(0))))
    return trained._replace(gates=gates)


def _trained(start: Trained, examples: Examples, task: Task) -> Trained:
    trainer, states, gates = start[:3]
    states = train_until(trainer, states, gates, trainer.steps, examples, task.progress, task.record)
    return _converged(start._replace(states=states))


def _converged(trained: Trained) -> Trained:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trained.states.params)):
        raise InputError("Training diverged; lower --learning_rate.")
    return trained
