"""Training with a knowledge source in the loop. It knows entities and actions, and no domain."""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.core.progress import Progress, Recorder, silent
from protorail_jax.kitl.dialogue import Exchange, Source
from protorail_jax.kitl.dialogue_state import DialogueState, UndoPoint
from protorail_jax.kitl.gates import Answered, Votes, gates_of, no_votes
from protorail_jax.kitl.query_building import Context, HeldOutTrial, Subject
from protorail_jax.kitl.scripted import scripted
from protorail_jax.kitl.survey import sample_of
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.inference import of_seed
from protorail_jax.learning.losses import Gates
from protorail_jax.learning.trainer import Trainer, TrainState, train_until
from protorail_jax.model.heads import AdditiveHead
from protorail_jax.settings import QueryOptions

TreeT = TypeVar("TreeT")


class Coached(NamedTuple):
    """The result of a training with feedback."""

    states: TrainState  # leading axis S
    gates: Gates  # leading axis S
    names: tuple[Mapping[int, str], ...]  # for each seed, by slot
    exchanges: tuple[Exchange, ...]  # without those that were undone
    votes: tuple[Votes, ...] = ()  # for each seed


def _with_seed(tree: TreeT, index: int, own: TreeT) -> TreeT:
    """Shapes, types and devices stay as they are, so the compiled train step still fits."""

    def put(stacked: jax.Array, leaf: np.ndarray) -> jax.Array:
        changed = np.array(stacked)
        changed[index] = leaf
        return jax.device_put(changed, stacked.sharding if stacked.committed else None)

    return jax.tree.map(put, tree, own)


@dataclasses.dataclass
class _Training:
    subject: Subject
    source: Source
    options: QueryOptions
    progress: Progress
    record: Recorder | None
    dialogues: list[DialogueState]
    states: TrainState
    gates: Gates

    def __post_init__(self) -> None:
        self.first_gates, self.context = self.gates, self.subject.context
        self.unanswered: dict[int, TrainState] = {}  # by step, of a training that gets no answers

    def train(self, until: list[int]) -> None:
        done, total = int(np.sum(np.asarray(self.states.step))), sum(c.last_step for c in self.dialogues)

        def progress(share: float) -> None:
            self.progress((done + share * (sum(until) - done)) / total)

        trainer, examples = self.subject.trainer, self.subject.examples
        self.states = train_until(trainer, self.states, self.gates, until, examples, progress, self.record)

    def advance(self) -> None:
        """Trains all seeds together up to the next query that is due, and asks it."""
        steps = np.asarray(self.states.step).tolist()
        own = list(zip(self.dialogues, steps, strict=True))
        stride = min(dialogue.next_query - step for dialogue, step in own if dialogue.is_open(self.options))
        self.train([min(step + stride, dialogue.last_step) for dialogue, step in own])
        if not self.unanswered:
            self.unanswered[steps[0] + stride] = self.states
        for index, (dialogue, step) in enumerate(own):
            if dialogue.is_open(self.options) and step + stride >= dialogue.next_query:
                self.ask(index)

    def plain(self, index: int, step: int) -> Answered:
        """The model that this seed would have at `step` without any answers."""
        trainer, start = self.subject.trainer, self.unanswered[max(filter(step.__ge__, self.unanswered))]
        self.unanswered[step] = train_until(trainer, start, self.first_gates, step, self.subject.examples)
        votes = no_votes(trainer.slots, len(self.subject.sample.profiles))
        return Answered(of_seed(self.unanswered[step], index), votes, {})

    def put(self, index: int, dialogue: DialogueState, state: TrainState) -> None:
        """Sets one seed's dialogue and state, and its gates from the dialogue's votes."""
        votes = dialogue.votes
        if self.context.kinds and self.subject.gates_move_rates:
            votes = votes._replace(action=0 * votes.action)  # they act after the model, and must count once
        gates = jax.tree.map(np.multiply, of_seed(self.first_gates, index), gates_of(votes))
        self.dialogues[index] = dialogue
        self.states, self.gates = _with_seed(self.states, index, state), _with_seed(self.gates, index, gates)

    def ask(self, index: int) -> None:
        subject, before = self.subject, UndoPoint(self.dialogues[index], of_seed(self.states, index))
        dialogue, state = before
        answered, step = Answered(state, dialogue.votes, dialogue.names, dialogue.typed), int(state.step)
        dialogue = dataclasses.replace(dialogue, next_query=step + self.options.query_every)
        self.dialogues[index] = dialogue
        if (logged := self.context.logged(dialogue.seed)) and logged.step > step:
            return
        survey = subject.survey(answered, subject.examples, subject.sample)
        if not np.isfinite(survey.action).all():  # diverged, which the caller reports
            self.dialogues[index] = dataclasses.replace(dialogue, closed=True)
            return
        items = logged or dialogue.items(subject, state, survey, self.options)
        is_opening = self.context.undoes_last is not None and not dialogue.exchanges
        if not (logged or is_opening or items.prototypes or items.pairs or items.entities):
            return
        query = subject.query(dialogue.seed, len(dialogue.exchanges) + 1, items, answered, survey)
        trial = HeldOutTrial(subject, query, answered, survey, functools.partial(self.plain, index, step))
        if self.context.held_out:
            query = query._replace(trial=trial)
        started, reply = time.perf_counter(), self.source(query)
        if reply is None:
            self.dialogues[index] = dataclasses.replace(dialogue, closed=True)
        elif reply.undoes:
            self.put(index, *(dialogue.before or before))
        else:
            # A trial holds a whole survey, so only a person's is kept.
            kept = query if self.context.undoes_last else trial.asked
            exchange = Exchange(kept, reply, time.perf_counter() - started)
            answered = trial.after(reply.commands)
            self.put(index, dialogue.after(exchange, answered, before), answered.state)

    def reopened(self) -> bool:
        """Whether a person takes back the very last answer about a seed."""
        undoes = self.context.undoes_last
        for index, dialogue in enumerate(self.dialogues):
            if undoes and dialogue.before and not dialogue.closed:
                if undoes(dialogue.exchanges[-1]):
                    self.put(index, *dialogue.before)
                    return True
                self.dialogues[index] = dataclasses.replace(dialogue, closed=True)
        return False


def train_with_feedback(
    trainer: Trainer,
    states: TrainState,
    gates: Gates,
    examples: Examples,
    source: Source = scripted,
    options: QueryOptions = QueryOptions(),
    *,
    seeds: Sequence[int] | None = None,
    phase: np.ndarray | None = None,
    progress: Progress = silent,
    record: Recorder | None = None,
    context: Context = Context(),
) -> Coached:
    """Trains every seed, and on the way asks `source` for feedback and applies it. Call it outside `jit`.

    Args:
        trainer: The one that made the states.
        states: Fresh states from `init_seeds`, with a leading seed axis.
        gates: Their gates, from `init_seeds` too.
        examples: What to train on, as from `examples_of`.
        source: Maps a Query to a Reply, or to None to end that seed's questions.
        options: When to ask, how often, and about what.
        seeds: [S] the numbers that label each seed's queries; by default 0 to S - 1.
        phase: [T] each step's place in a cycle, such as the hour of the day. Prototypes are compared by their
            profile over it, or else over all of time.
        progress: Called with the share of training that is done.
        record: Records training curves.
        context: Held-out data and standing advice, which the commands supply.

    Returns:
        The trained `states` and `gates`, each seed's `votes` and prototype `names`, and the `exchanges`.
    """
    if not isinstance(trainer.head, AdditiveHead):
        raise InputError("Feedback merges and splits the quadratic or the mixture head; leave out --head.")
    subject = Subject(trainer, examples, sample_of(examples, phase), context)
    votes = no_votes(trainer.slots, examples.size.shape[1])
    first_query = max(round(options.query_after * trainer.steps), 1)
    dialogues = [
        DialogueState(seed, votes, context.names[index] if context.names else {}, first_query, trainer.steps)
        for index, seed in enumerate(seeds or range(len(states.step)))
    ]
    training = _Training(subject, source, options, progress, record, dialogues, states, gates)
    while any(dialogue.is_open(options) for dialogue in dialogues) or training.reopened():
        training.advance()
    training.train([dialogue.last_step for dialogue in dialogues])
    exchanges = tuple(exchange for dialogue in dialogues for exchange in dialogue.exchanges)
    names, tallies = zip(*((dialogue.names, dialogue.votes) for dialogue in dialogues), strict=True)
    return Coached(training.states, training.gates, names, exchanges, tallies)
