"""Where one seed's dialogue stands, and what is worth asking next."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from protorail_jax.kitl import queries
from protorail_jax.kitl.dialogue import Exchange, Merge, Split
from protorail_jax.kitl.gates import Answered, Votes
from protorail_jax.kitl.query_building import Items, Subject
from protorail_jax.kitl.survey import Survey, doubtful_entities, prototype_cards
from protorail_jax.learning.trainer import TrainState
from protorail_jax.settings import QueryOptions

EXTRA_STEPS = 30  # for each merge or split
REST_STEPS = 100  # before the same thing is asked again, unless it has been merged or split

ItemT = TypeVar("ItemT", bound=Hashable)


class UndoPoint(NamedTuple):
    """What `undo` goes back to."""

    dialogue: "DialogueState"
    state: TrainState


@dataclasses.dataclass(frozen=True)
class DialogueState:
    seed: int
    votes: Votes
    names: Mapping[int, str]
    next_query: int  # the training step at which it is due
    last_step: int
    typed: frozenset[str] = frozenset()  # as in Answered
    closed: bool = False
    slots_asked: Mapping[tuple[int, ...], int] = dataclasses.field(default_factory=dict)  # at which step
    entities_asked: Mapping[int, int] = dataclasses.field(default_factory=dict)
    exchanges: tuple[Exchange, ...] = ()
    before: UndoPoint | None = None

    def is_open(self, options: QueryOptions) -> bool:
        within_budget = len(self.exchanges) < options.query_budget
        return not self.closed and within_budget and self.next_query < self.last_step

    def items(self, subject: Subject, state: TrainState, survey: Survey, options: QueryOptions) -> Items:
        step, top = int(state.step), options.query_top

        def is_due(asked: Mapping[ItemT, int], item: ItemT) -> bool:
            return item not in asked or step - asked[item] >= REST_STEPS

        cards = prototype_cards(survey, subject.sample, state.alive)
        unstable = queries.unstable_prototypes(cards, options)
        points, kinds = state.params.prototypes, subject.trainer.rule.tells_kinds
        pairs = queries.redundant_pairs(cards, points, options, kinds)
        pairs = [pair for pair in pairs if subject.context.advised.isdisjoint(map(self.names.get, pair))]
        entities = doubtful_entities(survey, len(subject.sample.profiles), options.action_threshold)
        return Items(
            step,
            tuple(slot for slot in unstable if is_due(self.slots_asked, (slot,))),
            tuple(pair for pair in pairs if is_due(self.slots_asked, pair))[:top],
            tuple(entity for entity in entities if is_due(self.entities_asked, entity))[:top],
        )

    def after(self, exchange: Exchange, answered: Answered, before: UndoPoint) -> "DialogueState":
        """The dialogue after one more exchange, whose reply gave the model `answered`."""
        query = exchange.query
        changes = [command for command in exchange.reply.commands if isinstance(command, Merge | Split)]
        changed = {slot for command in changes for slot in command}
        asked = {**self.slots_asked, **dict.fromkeys([*zip(query.prototypes), *query.pairs], query.step)}
        return dataclasses.replace(
            self,
            votes=answered.votes,
            names=answered.names,
            typed=answered.typed,
            next_query=max(self.next_query, query.step + EXTRA_STEPS * bool(changes)),
            last_step=self.last_step + EXTRA_STEPS * len(changes),
            slots_asked={slots: step for slots, step in asked.items() if changed.isdisjoint(slots)},
            entities_asked={**self.entities_asked, **{card.entity: query.step for card in query.actions}},
            exchanges=(*self.exchanges, exchange),
            before=before,
        )
