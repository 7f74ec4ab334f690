"""Puts a query about one seed's model together, and tries answers to it on held-out data."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from protorail_jax.core import votes
from protorail_jax.kitl import survey
from protorail_jax.kitl.advice import Advised
from protorail_jax.kitl.dialogue import (
    ActionVote,
    Command,
    Estimate,
    Merge,
    Name,
    PairVote,
    PrototypeVote,
    Query,
    Split,
    VmVote,
)
from protorail_jax.kitl.regrouping import regroup
from protorail_jax.kitl.survey import Sample, Survey
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.host_loss import HostLoss
from protorail_jax.learning.trainer import Trainer, held_out_batch, held_out_loss

VALIDATION_EXAMPLES = 8192

ResultT = TypeVar("ResultT")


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

    def survey(self, advised: Advised, examples: Examples, sample: Sample) -> Survey:
        """Measures the model on `sample`, with the votes that change actions directly applied."""
        measured = survey.survey_of(self.trainer, advised.state.params, advised.state.alive, examples, sample)
        tally = self.standing[measured.entity]
        if self.trainer.rule.tells_kinds:
            tally = (
                tally + advised.votes.action[measured.entity] + advised.votes.prototype[measured.prototype]
            )
        action = np.minimum(sum(votes.applied(0.0, measured.action, tally)), 1)
        return measured._replace(action=action, shortfall=measured.shortfall + measured.action - action)

    def carry_out(self, advised: Advised, command: Command, query: Query, measured: Survey) -> Advised:
        """Applies one command of the answer to `query`."""
        match command:
            case PrototypeVote(slot, value):
                return advised.voted("prototype", slot, value)
            case PairVote(first, second, value):
                return advised.voted("pair", ([first, second], [second, first]), value)
            case ActionVote(position, value):
                return advised.voted("action", query.actions[position].entity, value)
            case VmVote(vm, value) if query.entities[vm] >= 0:
                return advised.voted("action", query.entities[vm], value)
            case Merge() | Split():
                return regroup(advised, command, self.trainer, np.asarray(measured.embedding), self.examples)
            case Name(slot, text):
                return advised._replace(names={**advised.names, slot: text})
        return advised

    def estimate(self, advised: Advised) -> Estimate:
        assert self.held_out
        examples = self.held_out.examples
        measured = self.survey(advised, examples, survey.sample_of(examples, None))
        lacking, needed = np.maximum(measured.shortfall, 0) @ measured.size, measured.expert @ measured.size
        batch = held_out_batch(self.trainer, examples, VALIDATION_EXAMPLES)
        as_only_seed = jax.tree.map(lambda leaf: leaf[None], advised.state)
        return Estimate(
            loss=float(held_out_loss(self.trainer, as_only_seed, batch)[0]),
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
            kinds=self.trainer.rule.tells_kinds,
            advised=self.advised,
            votes_scale_use=isinstance(self.trainer.objective, HostLoss),
            entities=self.entities,
            profiles=self.sample.profiles,
        )


def _remembered(method: Callable[[tuple[Command, ...]], ResultT]) -> Callable[[tuple[Command, ...]], ResultT]:
    """Typed, since commands of two types are equal if their fields are."""
    cached = functools.lru_cache(typed=True)(lambda *commands: method(commands))
    return lambda commands: cached(*commands)


@dataclasses.dataclass
class HeldOutTrial:
    """Tries answers to one query on copies of the model. Training goes on from the chosen answer's copy."""

    subject: Subject
    asked: Query
    advised: Advised
    measured: Survey
    plain: Callable[[], Advised]  # the model without any answers, at this step

    def __post_init__(self) -> None:
        """A page shows the same results after every click."""
        vars(self).update({name: _remembered(getattr(self, name)) for name in ("after", "estimate", "query")})
        self.plain = functools.cache(self.plain)

    def after(self, commands: tuple[Command, ...]) -> Advised:
        if not commands:
            return self.advised
        earlier = self.after(commands[:-1])
        return self.subject.carry_out(earlier, commands[-1], self.asked, self.measured)

    def estimate(self, commands: tuple[Command, ...]) -> Estimate:
        return self.subject.estimate(self.after(commands))

    def unanswered(self) -> Estimate:
        return self.subject.estimate(self.plain())

    def query(self, commands: tuple[Command, ...]) -> Query:
        subject, asked, advised = self.subject, self.asked, self.after(commands)
        entities = [card.entity for card in asked.actions]
        entities += [asked.entities[command.vm] for command in commands if isinstance(command, VmVote)]
        known = tuple(entity for entity in dict.fromkeys(entities) if entity >= 0)
        measured = subject.survey(advised, subject.examples, subject.sample)
        items = Items(asked.step, asked.prototypes, asked.pairs, known)
        return subject.query(asked.seed, asked.number, items, advised, measured)
