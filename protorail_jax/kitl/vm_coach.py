"""The loop on a fleet, as the `coach` of a PrototypePolicy."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from protorail_jax.core.arrays import Numeric
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.core.votes import Vote
from protorail_jax.kitl.advice import Votes
from protorail_jax.kitl.dialogue import ActionVote, Exchange, Source, VmVote
from protorail_jax.kitl.loop import ALONE, Coached, Context, train_with_feedback
from protorail_jax.kitl.query_building import HeldOut
from protorail_jax.kitl.scripted import scripted
from protorail_jax.kitl.standing import MOST_VOTE
from protorail_jax.learning import vm_examples
from protorail_jax.learning.examples import Examples, make_examples
from protorail_jax.learning.prototype_policy import Trained, standing_votes
from protorail_jax.model.features import WINDOW_HOURS
from protorail_jax.policy import Task, is_warm
from protorail_jax.settings import QueryOptions


def hour_of_day(past: Fleet) -> np.ndarray:
    """[T] of each step of the training examples, in UTC."""
    return (past.first_hour_of_week + vm_examples.training_hours(past)) % HOURS_PER_DAY


def held_out_of(fresh: Trained, past: Fleet, task: Task) -> HeldOut | None:
    """The training VMs in the calibration hours, which follow `past` and come before any test."""
    if task.held_out is None:
        return None
    fleet, hours = task.held_out.select(fresh.vms), task.held_out.observed_hours()
    hours = hours[hours >= past.live.shape[1]]
    size = fleet.vcpus[:, hours].T * is_warm(fleet, hours, WINDOW_HOURS)
    if not size.any():
        return None
    sequences = vm_examples.sequences_of(fleet, hours) if fresh.trainer.encoder.reads_sequence else None
    summary, signature = vm_examples.summaries(fleet, hours, task.memo)
    examples = make_examples(summary, fleet.cpu[:, hours].T, size, sequences)
    examples = examples._replace(signature=jax.device_put(signature))
    vcpus = task.held_out.vcpus[:, hours].sum(axis=0).mean()
    return HeldOut(examples, float(vcpus / (task.site.admit_share * task.site.host_cores)))


def votes_on_vms(exchanges: Iterable[Exchange], vms: np.ndarray) -> tuple[Vote, ...]:
    """Of one seed. `vms` [E] is each entity's index in the fleet."""
    tally = collections.Counter[int]()
    for query, reply, _ in exchanges:
        for command in reply.commands:
            if isinstance(command, ActionVote):
                tally[int(vms[query.actions[command.position].entity])] += command.value
            elif isinstance(command, VmVote):
                tally[list(query.entities).index(command.vm)] += command.value
    return tuple(Vote(_within_bounds(vote), (vm,)) for vm, vote in tally.items() if vote)


def _within_bounds(vote: Numeric) -> float:
    return float(np.clip(vote, -MOST_VOTE, MOST_VOTE))


def _advice(coached: Coached, vms: np.ndarray, task: Task) -> tuple[tuple[Vote, ...], ...]:
    def of_one(seed: int, votes: Votes, names: Mapping[int, str]) -> tuple[Vote, ...]:
        on_kinds = [Vote(_within_bounds(votes.prototype[slot]), kind=name) for slot, name in names.items()]
        own = [exchange for exchange in coached.exchanges if exchange.query.seed == seed]
        return *(vote for vote in on_kinds if vote.vote), *votes_on_vms(own, vms)

    return tuple(map(of_one, task.seeds, coached.votes, coached.names))


@dataclasses.dataclass(frozen=True)
class VmCoach:
    source: Source = scripted
    options: QueryOptions = dataclasses.field(default_factory=QueryOptions)

    def run(
        self, fresh: Trained, examples: Examples, past: Fleet, task: Task, context: Context = ALONE
    ) -> tuple[Trained, tuple[Exchange, ...]]:
        context = context._replace(
            held_out=held_out_of(fresh, past, task),
            names=fresh.names,
            standing=standing_votes(fresh, examples, past, task)[0],  # all seeds start with the same kinds
            advised=frozenset(vote.kind for vote in task.advice if vote.kind),
        )
        coached = train_with_feedback(
            fresh.trainer,
            fresh.states,
            fresh.gates,
            examples,
            self.source,
            self.options,
            seeds=task.seeds,
            phase=hour_of_day(past),
            progress=task.progress,
            record=task.record,
            context=context,
        )
        trained = fresh._replace(states=coached.states, gates=coached.gates, names=coached.names)
        if fresh.trainer.encoder.kind_size:
            trained = trained._replace(advice=_advice(coached, fresh.vms, task))
        return trained, coached.exchanges

    def __call__(self, fresh: Trained, examples: Examples, past: Fleet, task: Task) -> Trained:
        return self.run(fresh, examples, past, task)[0]
