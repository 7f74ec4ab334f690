"""Puts a query about one seed's model together, and tries answers to it on held-out data."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

from protorail_jax.core.arrays import Numeric
from protorail_jax.core.votes import extra_share, gate
from protorail_jax.kitl import advice, survey
from protorail_jax.kitl.advice import Advised
from protorail_jax.kitl.dialogue import Command, Estimate, Query, VmVote
from protorail_jax.kitl.survey import Sample, Survey
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.host_loss import HostLoss
from protorail_jax.learning.trainer import Trainer, TrainState, full_loss

VALIDATION_EXAMPLES = 8192

MethodT = TypeVar("MethodT", bound=Callable[..., Any])


class HeldOut(NamedTuple):
    """Examples of the same entities, at steps of time that training does not see."""

    examples: Examples
    hosts: float  # that are filled when every action is 1


class Items(NamedTuple):
    """What a query is about."""

    step: int
    prototypes: tuple[int, ...]
    pairs: tuple[tuple[int, int], ...]
    entities: tuple[int, ...]


@functools.partial(jax.jit, static_argnums=0)
def _imitation_loss(trainer: Trainer, state: TrainState, examples: Examples) -> Numeric:
    """On the same batch for every model, so that a small difference is no noise."""
    batch = trainer.objective.batch(examples, jax.random.key(0), VALIDATION_EXAMPLES)
    return full_loss(state.params, trainer, state, batch)[1][0].imitation


@dataclasses.dataclass(frozen=True)
class Subject:
    """The training that is being asked about: it builds the queries, and scores models on held-out data."""

    trainer: Trainer
    examples: Examples
    sample: Sample
    held_out: HeldOut | None
    entities: Mapping[str, int]
    standing: np.ndarray  # [E] the votes of standing advice
    advised: frozenset[str]

    @property
    def kinds(self) -> bool:
        return self.trainer.encoder.kind_size > 0

    def survey(self, advised: Advised, examples: Examples, sample: Sample) -> Survey:
        """Measures the model on `sample`, with the votes that change actions directly applied."""
        state, votes = advised.state, advised.votes
        measured = survey.survey_of(self.trainer, state.params, state.alive, examples, sample)
        tally = self.standing[measured.entity]
        if self.kinds:
            tally = tally + votes.action[measured.entity] + votes.prototype[measured.prototype]
        action = np.minimum(measured.action * gate(tally.clip(0)) + extra_share(tally), 1)
        return measured._replace(action=action, shortfall=measured.shortfall + measured.action - action)

    def estimate(self, advised: Advised) -> Estimate:
        assert self.held_out
        examples = self.held_out.examples
        measured = self.survey(advised, examples, survey.sample_of(examples, None))
        lacking, needed = np.maximum(measured.shortfall, 0) @ measured.size, measured.expert @ measured.size
        return Estimate(
            loss=float(_imitation_loss(self.trainer, advised.state, examples)),
            explained=survey.explained(measured),
            uncovered=float(lacking / max(needed, 1e-9)),
            hosts=float(np.average(measured.action, weights=measured.size) * self.held_out.hosts),
            regrouped=advised.regrouped,
        )

    def query(self, seed: int, number: int, items: Items, advised: Advised, measured: Survey) -> Query:
        cards = survey.prototype_cards(measured, self.sample, advised.state.alive)
        return Query(
            seed=seed,
            number=number,
            step=int(advised.state.step),
            prototypes=tuple(slot for slot in items.prototypes if slot in cards),
            pairs=tuple(pair for pair in items.pairs if cards.keys() >= set(pair)),
            actions=tuple(survey.action_card(measured, self.sample, entity) for entity in items.entities),
            cards={slot: card._replace(name=advised.names.get(slot, "")) for slot, card in cards.items()},
            slots=len(advised.state.alive),
            short=float(np.mean(measured.shortfall > 0)),
            kinds=self.kinds,
            advised=self.advised,
            votes_scale_use=isinstance(self.trainer.objective, HostLoss),
            entities=self.entities,
            profiles=self.sample.profiles,
        )


def _remembered(method: MethodT) -> MethodT:
    """Caches a method by its arguments' repr, since commands of two types are equal if their fields are."""

    @functools.wraps(method)
    def remembering(self: "HeldOutTrial", *arguments: Any) -> Any:
        if (key := f"{method.__name__}{arguments}") not in self._results:
            self._results[key] = method(self, *arguments)
        return self._results[key]

    return cast(MethodT, remembering)


@dataclasses.dataclass
class HeldOutTrial:
    """Tries answers to one query on copies of the model. Training goes on from the chosen answer's copy."""

    subject: Subject
    asked: Query
    advised: Advised
    measured: Survey
    plain: Callable[[], Advised]  # the model without any answers, at this step
    # A page shows the same results after every click.
    _results: dict[str, Any] = dataclasses.field(default_factory=dict)

    @_remembered
    def after(self, commands: tuple[Command, ...]) -> Advised:
        if not commands:
            return self.advised
        earlier = self.after(commands[:-1])
        return advice.carry_out(earlier, commands[-1], self.asked, self.measured, self.subject.examples)

    @_remembered
    def estimate(self, commands: tuple[Command, ...]) -> Estimate:
        return self.subject.estimate(self.after(commands))

    @_remembered
    def unanswered(self) -> Estimate:
        return self.subject.estimate(self.plain())

    @_remembered
    def query(self, commands: tuple[Command, ...]) -> Query:
        subject, asked, advised = self.subject, self.asked, self.after(commands)
        entities = [card.entity for card in asked.actions]
        entities += [asked.entities[command.vm] for command in commands if isinstance(command, VmVote)]
        known = tuple(entity for entity in dict.fromkeys(entities) if entity >= 0)
        measured = subject.survey(advised, subject.examples, subject.sample)
        items = Items(asked.step, asked.prototypes, asked.pairs, known)
        return subject.query(asked.seed, asked.number, items, advised, measured)
