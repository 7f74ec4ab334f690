"""Puts a query about one seed's model together, and tries answers to it on held-out data."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from protorail_jax.core import votes
from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.kitl import survey
from protorail_jax.kitl.dialogue import (
    ActionVote,
    Command,
    Estimate,
    Exchange,
    Merge,
    Name,
    PairVote,
    PrototypeVote,
    Query,
    Split,
    VmVote,
)
from protorail_jax.kitl.gates import Answered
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


class Context(NamedTuple):
    """What a command adds to the dialogue."""

    held_out: HeldOut | None = None
    entities: Mapping[str, int] = {}  # as in Query
    standing: Numeric = 0.0  # [E] the votes of standing advice, which act on the actions
    advised: frozenset[str] = frozenset()  # as in Query
    kinds: bool = False  # as in Query
    names: Sequence[Mapping[int, str]] = ()  # that each seed's prototypes start with
    # Gives a seed's next query from a log that is being replayed, in place of a newly chosen one.
    logged: Callable[[int], Items | None] = lambda seed: None
    # Set for a person, who always gets a first query. Called at the end; True takes the last answer back.
    undoes_last: Callable[[Exchange], bool] | None = None


@dataclasses.dataclass(frozen=True)
class Subject:
    """The training that is being asked about: it builds the queries, and scores models on held-out data."""

    trainer: Trainer
    examples: Examples
    sample: Sample
    context: Context

    @property
    def gates_move_rates(self) -> bool:
        """As in Query."""
        rule = self.trainer.rule
        return rule.learns_votes if rule.tells_kinds else isinstance(self.trainer.objective, HostLoss)

    def survey(self, answered: Answered, examples: Examples, sample: Sample) -> Survey:
        """Measures the model on `sample`, with the votes that change actions directly applied."""
        state, given = answered.state, answered.votes
        measured = survey.survey_of(self.trainer, state.params, state.alive, examples, sample)
        tally = np.broadcast_to(self.context.standing, given.action.shape)[measured.entity]
        if self.context.kinds:
            on_kinds = 0 if self.gates_move_rates else given.prototype[measured.prototype]
            tally = tally + given.action[measured.entity] + on_kinds
        action = np.minimum(sum(votes.applied(0.0, measured.action, tally)), 1)
        return measured._replace(action=action, shortfall=measured.shortfall + measured.action - action)

    def carry_out(self, answered: Answered, command: Command, query: Query, measured: Survey) -> Answered:
        """Applies one command of the answer to `query`."""
        match command:
            case PrototypeVote(slot, value):
                return answered.voted("prototype", slot, value)
            case PairVote(first, second, value):
                return answered.voted("pair", ([first, second], [second, first]), value)
            case ActionVote(position, value):
                return answered.voted("action", query.actions[position].entity, value)
            case VmVote(vm, value) if query.entities[vm] >= 0:
                return answered.voted("action", query.entities[vm], value)
            case Merge() | Split():
                return regroup(answered, command, self.trainer, np.asarray(measured.embedding), self.examples)
            case Name(slot, text):
                return answered._replace(names={**answered.names, slot: text}, typed=answered.typed | {text})
        return answered

    def estimate(self, answered: Answered) -> Estimate:
        """Scores a model on the held-out examples."""
        assert self.context.held_out
        examples, hosts = self.context.held_out
        measured = self.survey(answered, examples, survey.sample_of(examples, None))
        lacking, needed = np.maximum(measured.shortfall, 0) @ measured.size, measured.expert @ measured.size
        batch = held_out_batch(self.trainer, examples, VALIDATION_EXAMPLES)
        as_only_seed = jax.tree.map(lambda leaf: leaf[None], answered.state)
        return Estimate(
            loss=float(held_out_loss(self.trainer, as_only_seed, batch)[0]),
            explained=survey.explained(measured),
            uncovered=float(lacking / max(needed, 1e-9)),
            hosts=float(np.average(measured.action, weights=measured.size) * hosts),
            regrouped=answered.regrouped,
        )

    def query(self, seed: int, number: int, items: Items, answered: Answered, measured: Survey) -> Query:
        """The seed's query of this `number`, about those `items` that the model still has."""
        cards = survey.prototype_cards(measured, self.sample, answered.state.alive)
        given = answered.votes
        tallies: dict[tuple[int, ...], Array] = {(slot,): given.prototype[slot] for slot in cards}
        tallies |= {pair: given.pair[pair] for pair in itertools.combinations(cards, 2)}
        return Query(
            seed=seed,
            number=number,
            step=int(answered.state.step),
            prototypes=tuple(slot for slot in items.prototypes if slot in cards),
            pairs=tuple(pair for pair in items.pairs if cards.keys() >= set(pair)),
            actions=tuple(survey.action_card(measured, self.sample, entity) for entity in items.entities),
            cards={slot: card._replace(name=answered.names.get(slot, "")) for slot, card in cards.items()},
            slots=len(answered.state.alive),
            short=float(np.mean(measured.shortfall > 0)),
            kinds=self.context.kinds,
            advised=self.context.advised,
            gates_move_rates=self.gates_move_rates,
            entities=self.context.entities,
            profiles=self.sample.profiles,
            slot_votes={slots: float(vote) for slots, vote in tallies.items() if vote},
            entity_votes={entity: vote for entity, vote in enumerate(given.action.tolist()) if vote},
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
    answered: Answered
    measured: Survey
    plain: Callable[[], Answered]  # the model without any answers, at this step

    def __post_init__(self) -> None:
        """A page shows the same results after every click."""
        vars(self).update({name: _remembered(getattr(self, name)) for name in ("after", "estimate", "query")})
        self.plain = functools.cache(self.plain)

    def after(self, commands: tuple[Command, ...]) -> Answered:
        if not commands:
            return self.answered
        earlier = self.after(commands[:-1])
        return self.subject.carry_out(earlier, commands[-1], self.asked, self.measured)

    def estimate(self, commands: tuple[Command, ...]) -> Estimate:
        return self.subject.estimate(self.after(commands))

    def unanswered(self) -> Estimate:
        return self.subject.estimate(self.plain())

    def query(self, commands: tuple[Command, ...]) -> Query:
        subject, asked, answered = self.subject, self.asked, self.after(commands)
        entities = [card.entity for card in asked.actions]
        entities += [asked.entities[command.vm] for command in commands if isinstance(command, VmVote)]
        known = tuple(entity for entity in dict.fromkeys(entities) if entity >= 0)
        measured = subject.survey(answered, subject.examples, subject.sample)
        items = Items(asked.step, asked.prototypes, asked.pairs, known)
        return subject.query(asked.seed, asked.number, items, answered, measured)
