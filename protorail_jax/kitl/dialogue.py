"""What is asked and what is answered, as plain records. A knowledge source maps one to the other."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

NEAR_EMPTY = 0.02  # of the examples
NEGLIGIBLE_LEVEL = 0.02  # two idle prototypes are alike, though one may use three times what the other does
# A merge or split does harm from this rise in the loss, as a share of it, or this fall in what is explained.
HARMFUL_LOSS, HARMFUL_EXPLAINED = 0.02, 0.05
HARMFUL_REGROUPED = 0.1


class PrototypeCard(NamedTuple):
    """A live prototype, as measured on training data."""

    share: float  # of the examples that are nearest to it
    members: tuple[int, ...]  # the entities that are mostly nearest to it, the closest first
    entropy: float  # of its examples' distances, in [0, 1]
    distance: float  # their mean squared distance
    short: float  # share of its examples whose action lies on the risky side of the expert's
    wasteful: float  # share that lies far on the safe side
    profile: np.ndarray  # [P] its members' mean expert action at each phase
    mix: float  # how far its members' shapes lie from its own
    name: str = ""
    quantiles: tuple[float, ...] = ()  # its members' median and P95 of the expert's action, on average
    action: float = 0.0  # its examples' mean, by size
    load: float = 0.0  # its share of all actions, by size

    @property
    def deserted(self) -> bool:
        return self.share < NEAR_EMPTY or not self.members


class ActionCard(NamedTuple):
    """An entity whose actions are in question."""

    entity: int
    prototype: int
    action: float  # mean
    expert: float  # mean
    entropy: float  # mean, in [0, 1]
    short: float
    wasteful: float
    profile: np.ndarray  # [P]
    by_time: np.ndarray = np.zeros((2, 0))  # its action and the expert's, at each surveyed step of time


class Estimate(NamedTuple):
    """A model on held-out data, before any calibration."""

    loss: float  # of imitation
    explained: float  # share of the variance in the entities' mean and peak that their prototypes explain
    uncovered: float  # share of the expert's action, by size, that the model's falls short of
    hosts: float  # that the actions fill
    regrouped: float = 0.0  # share of the examples that merges and splits move to a kind that was not meant

    def harms(self, before: "Estimate") -> bool:
        return (
            self.loss - before.loss > HARMFUL_LOSS * abs(before.loss)
            or before.explained - self.explained > HARMFUL_EXPLAINED
            or self.regrouped > HARMFUL_REGROUPED
        )


class Trial(Protocol):
    """Tries commands on a copy of the model that a query is about."""

    def estimate(self, commands: "tuple[Command, ...]") -> Estimate: ...

    def query(self, commands: "tuple[Command, ...]") -> "Query":
        """The same items and the VMs that `commands` name, measured after them."""

    def unanswered(self) -> Estimate:
        """Of the model that no answers at all would have given by this step."""


class Query(NamedTuple):
    """What a knowledge source is asked about one seed's model: doubtful prototypes, pairs and actions."""

    seed: int
    number: int  # from 1, for each seed
    step: int  # of training
    prototypes: tuple[int, ...]  # the slots of unstable ones
    pairs: tuple[tuple[int, int], ...]  # redundant ones, the lower slot first
    actions: tuple[ActionCard, ...]
    cards: Mapping[int, PrototypeCard]  # of every live slot
    slots: int  # K, live or not
    short: float  # share of all examples whose action lies on the risky side of the expert's
    kinds: bool = False  # prototypes are named kinds, and a vote on a VM changes its rate after the model
    advised: frozenset[str] = frozenset()  # names of kinds that standing advice needs, so they must stay
    gates_move_rates: bool = False  # training learns a higher rate from a bad vote, and not just a closer fit
    entities: Mapping[str, int] = {}  # by id, in the fleet's order; -1 for a VM that is not trained on
    profiles: np.ndarray = np.zeros((0, 0))  # [E, P] of every entity
    trial: Trial | None = None  # None without held-out data
    slot_votes: Mapping[tuple[int, ...], float] = {}  # the sums so far, on prototypes and on pairs
    entity_votes: Mapping[int, float] = {}


class PrototypeVote(NamedTuple):
    """A vote on a prototype. It scales its part of Eq. 2 and 4, and a kind learns it as a rate."""

    slot: int
    value: int  # +1 good, 0 no opinion, -1 bad


class PairVote(NamedTuple):
    """A vote on two prototypes, by slot. It scales how hard Eq. 3 pushes them apart."""

    first: int
    second: int
    value: int  # as in PrototypeVote


class ActionVote(NamedTuple):
    """A vote on an entity that the query shows. It gates its imitation, or with kinds changes its rate."""

    position: int  # in the query's actions
    value: int  # as in PrototypeVote


class VmVote(NamedTuple):
    """An ActionVote on any VM, whether or not the query shows it."""

    vm: str  # its id
    value: int  # as in PrototypeVote


class Merge(NamedTuple):
    """Joins the prototypes in two slots into one, which keeps the lower slot."""

    first: int
    second: int


class Split(NamedTuple):
    """Splits a prototype in two. The new one takes the lowest free slot."""

    slot: int


class Name(NamedTuple):
    slot: int
    text: str


class Undo(NamedTuple):
    """Takes back the seed's last answer: training rewinds and asks again. It stands for a whole reply."""


Command = PrototypeVote | PairVote | ActionVote | VmVote | Merge | Split | Name | Undo


class Reply(NamedTuple):
    """The answer to a Query."""

    commands: tuple[Command, ...]  # carried out in order
    by: str  # who gave it
    problem: str = ""  # why the source's answer could not be used, if so

    @property
    def undoes(self) -> bool:
        return any(isinstance(command, Undo) for command in self.commands)


# None means that this source has no more to say about the query's seed.
Source = Callable[[Query], Reply | None]


class Exchange(NamedTuple):
    query: Query
    reply: Reply
    seconds: float  # that the source took


class Labels(NamedTuple):
    """[E] each."""

    vms: Sequence[str]
    services: Sequence[str]  # "" for none


class Person(Protocol):
    """A source that is told what it is asked about, and may take answers back."""

    labels: Labels | None
    subject: str
    is_last_model: bool

    def __call__(self, query: Query) -> Reply | None: ...

    def undoes_last(self, last: Exchange) -> bool:
        """Asked when no query is left about a model."""

    def close(self) -> None: ...


def shape_of(profile: np.ndarray) -> np.ndarray:
    """[..., P] a profile over its own mean, so that level does not count."""
    return profile / np.maximum(profile.mean(axis=-1, keepdims=True), 1e-6)


def level_gap(first: PrototypeCard, second: PrototypeCard) -> float:
    """The widest in mean, median and P95, as the difference over the sum: 1/3 if one is twice the other."""
    one, other = (np.array([card.profile.mean(), *card.quantiles]) for card in (first, second))
    return float(np.max(np.abs(one - other) / (one + other + NEGLIGIBLE_LEVEL)))


def pattern_gap(first: PrototypeCard, second: PrototypeCard) -> float:
    """Two prototypes are alike only if both their shapes and their levels are."""
    return max(float(shape_gap(first.profile, second.profile)), level_gap(first, second))


def shape_gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[...] the root mean square difference between two shapes, which may be an hour in a day apart."""
    first, second, slack = shape_of(first), shape_of(second), second.shape[-1] // 24
    gaps = [np.square(first - np.roll(second, shift, -1)).mean(axis=-1) for shift in range(-slack, slack + 1)]
    return np.sqrt(np.min(gaps, axis=0))
