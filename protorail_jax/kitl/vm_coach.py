"""The loop on a fleet, as the `coach` of a PrototypePolicy."""

import dataclasses

import numpy as np

from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.core.votes import MOST_VOTE, Vote, tally
from protorail_jax.kitl.dialogue import ActionVote, Exchange, Source, VmVote
from protorail_jax.kitl.loop import Coached, train_with_feedback
from protorail_jax.kitl.query_building import Context, HeldOut
from protorail_jax.kitl.scripted import scripted
from protorail_jax.learning import kinds, vm_examples
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.prototype_policy import Trained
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
    hours = np.setdiff1d(task.held_out.observed_hours(), np.arange(past.live.shape[1]))
    if not (task.held_out.live[:, hours].T & is_warm(task.held_out, hours, WINDOW_HOURS))[:, fresh.vms].any():
        return None
    sequences = fresh.trainer.encoder.reads_sequence
    examples = vm_examples.examples_of(
        task.held_out, sequences=sequences, hours=hours, vms=fresh.vms, memo=task.memo
    )
    vcpus = task.held_out.vcpus[:, hours].sum(axis=0).mean()
    return HeldOut(examples, float(vcpus / (task.site.admit_share * task.site.host_cores)))


def _standing(fresh: Trained, examples: Examples, past: Fleet, task: Task) -> np.ndarray:
    """[E] each VM's votes in the task's advice that are not learned, averaged over the training hours."""
    masks = {}
    if names := fresh.names[0]:  # all seeds start with the same kinds
        entities, points = kinds.latest(examples)
        centres = fresh.trainer.rule.place(np.asarray(fresh.states.params.prototypes)[0, [*names]])
        kind = np.full(len(fresh.vms), -1)
        kind[entities] = kinds.nearest_centre(points, np.asarray(centres))
        masks = {name: kind == index for index, name in enumerate(names.values())}
    outside = [vote for vote in task.advice if not (vote.is_learnable and fresh.trainer.rule.learns_votes)]
    return tally(outside, fresh.vms, vm_examples.training_hours(past), kinds=masks).mean(axis=0)


def _votes_of(coached: Coached, index: int, seed: int, vms: np.ndarray, on_kinds: bool) -> tuple[Vote, ...]:
    """The summed votes about the `seed` at `index`. `vms` [E] is each entity's index in the fleet."""
    names = coached.names[index] if on_kinds else {}
    total = {Vote(0, kind=name): coached.votes[index].prototype[slot] for slot, name in names.items()}
    for query, reply, _ in coached.exchanges:
        for command in reply.commands if query.seed == seed else ():
            if isinstance(command, ActionVote):
                target = Vote(0, (int(vms[query.actions[command.position].entity]),))
            elif isinstance(command, VmVote):
                target = Vote(0, (list(query.entities).index(command.vm),))
            else:
                continue
            total[target] = total.get(target, 0) + command.value
    bounded = {target: float(np.clip(vote, -MOST_VOTE, MOST_VOTE)) for target, vote in total.items() if vote}
    return tuple(target._replace(vote=vote) for target, vote in bounded.items())


@dataclasses.dataclass(frozen=True)
class VmCoach:
    """Trains a PrototypePolicy with feedback from `source`, which is asked as the `options` say."""

    source: Source = scripted
    options: QueryOptions = dataclasses.field(default_factory=QueryOptions)

    def run(
        self, fresh: Trained, examples: Examples, past: Fleet, task: Task, context: Context = Context()
    ) -> tuple[Trained, tuple[Exchange, ...]]:
        context = context._replace(
            held_out=held_out_of(fresh, past, task),
            names=fresh.names,
            kinds=fresh.trainer.rule.tells_kinds,
            standing=_standing(fresh, examples, past, task),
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
        votes = tuple(_votes_of(coached, *own, fresh.vms, context.kinds) for own in enumerate(task.seeds))
        trained = fresh._replace(states=coached.states, gates=coached.gates, names=coached.names, votes=votes)
        return trained, coached.exchanges

    def __call__(self, fresh: Trained, examples: Examples, past: Fleet, task: Task) -> Trained:
        return self.run(fresh, examples, past, task)[0]
