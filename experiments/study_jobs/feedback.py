"""Parts for studies of feedback: bad labels, a random control, and a back-test at equal training steps."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from protorail_jax.core.fleet import Fleet
from protorail_jax.evaluation.backtest import Backtest
from protorail_jax.experiment.config import Tables
from protorail_jax.experiment.vm import BacktestJob
from protorail_jax.kitl import answers
from protorail_jax.kitl.dialogue import (
    ActionVote,
    Command,
    Exchange,
    Merge,
    PrototypeVote,
    Query,
    Reply,
    Source,
    Split,
)
from protorail_jax.kitl.dialogue_state import EXTRA_STEPS
from protorail_jax.kitl.vm_coach import VmCoach
from protorail_jax.learning.examples import Examples, make_examples
from protorail_jax.learning.inference import explain
from protorail_jax.learning.prototype_policy import PrototypePolicy, Trained
from protorail_jax.learning.trainer import train_until
from protorail_jax.model.features import WINDOW_HOURS
from protorail_jax.policy import Task, is_warm
from protorail_jax.settings import QueryOptions
from protorail_jax.telemetry.synthetic import planted_kinds
from protorail_jax.telemetry.trace import Trace


@dataclasses.dataclass(frozen=True)
class WithBadLabels(PrototypePolicy):
    """Learns from bad labels. Its inputs, its calibration and the test stay as they are."""

    noise: float = 0.0  # standard deviation of the logarithm of a factor on each label, of mean 1
    vm_share: float = 1.0  # that have labels
    hour_share: float = 1.0  # of their hours

    def examples(self, past: Fleet, task: Task) -> Examples:
        clean, rng = super().examples(past, task), np.random.default_rng(0)
        if (self.noise, self.vm_share, self.hour_share) == (0, 1, 1):
            return clean
        shape = clean.size.shape
        kept = (rng.random(shape[1]) < self.vm_share) & (rng.random(shape) < self.hour_share)
        target = np.asarray(clean.target) * rng.lognormal(-(self.noise**2) / 2, self.noise, shape)
        return make_examples(
            clean.summary, np.minimum(target, 1), np.asarray(clean.size) * kept, clean.sequences
        )._replace(signature=clean.signature)


def random_answers(query: Query) -> Reply:
    """The control: a random vote on each item, and in half the queries a random merge or split."""
    rng = np.random.default_rng([query.seed, query.number])
    commands: list[Command] = [PrototypeVote(slot, int(rng.integers(-1, 2))) for slot in query.prototypes]
    commands += [ActionVote(position, int(rng.integers(-1, 2))) for position in range(len(query.actions))]
    live, luck = rng.permutation(list(query.cards)).tolist(), rng.random()
    if luck < 0.4 and len(live) > 1:
        commands.append(Merge(*live[:2]))
    elif luck > 0.9 and len(live) < query.slots:
        commands.append(Split(live[0]))
    return Reply(tuple(commands), "random")


class _Training(NamedTuple):
    steps: np.ndarray  # [S]
    exchanges: tuple[Exchange, ...]


def _dialogue_row(exchanges: list[Exchange]) -> dict[str, float]:
    kinds = [[type(command) for command in exchange.reply.commands] for exchange in exchanges]
    return {
        "queries": len(exchanges),
        "unusable": sum(bool(exchange.reply.problem) for exchange in exchanges),
        "restructuring": sum(Merge in own or Split in own for own in kinds),
        "merges": sum(own.count(Merge) for own in kinds),
        "splits": sum(own.count(Split) for own in kinds),
        "answer_seconds": sum(exchange.seconds for exchange in exchanges),
    }


@dataclasses.dataclass(frozen=True)
class FeedbackJob(BacktestJob):
    """Adds the tables "models", "answers" and "series" (one VM's test, first seed), all of the last fold."""

    policy: PrototypePolicy
    source: Source | None = None
    queries: QueryOptions = dataclasses.field(default_factory=QueryOptions)

    def __call__(self, trace: Trace) -> Tables:
        trainings = []

        def coach(trained: Trained, examples: Examples, past: Fleet, task: Task) -> Trained:
            exchanges: tuple[Exchange, ...] = ()
            if self.source:
                trained, exchanges = VmCoach(self.source, self.queries).run(trained, examples, past, task)
            # Merges and splits bring steps of their own, which must not pass for a gain from knowledge.
            trainer = trained.trainer
            equal = trainer.steps + EXTRA_STEPS * max(self.queries.query_budget, trainer.prototypes)
            states = train_until(trainer, trained.states, trained.gates, equal, examples, record=task.record)
            trainings.append(_Training(np.asarray(states.step), exchanges))
            return trained._replace(states=states)

        done = dataclasses.replace(self, policy=dataclasses.replace(self.policy, coach=coach)).backtest(trace)
        return {**self.tables(done), **self._model_tables(trace, done, trainings[-1])}

    def _model_tables(self, trace: Trace, done: Backtest, training: _Training) -> dict[str, pd.DataFrame]:
        (calibrated,), fleet, hours = done.calibrated.values(), trace.fleet, done.folds[-1].test
        explained = explain(
            self.policy.encoder, self.policy.head, self.policy.parameters(calibrated.state), fleet, hours
        )
        rate, nearest = explained.rate, explained.prototype
        rated, used = is_warm(fleet, hours, WINDOW_HOURS) & fleet.live[:, hours].T, fleet.cpu[:, hours].T

        def agreement(seed: int) -> float:
            kinds = np.broadcast_to(planted_kinds(trace), rated.shape)
            return adjusted_rand_score(nearest[seed][rated], kinds[rated])

        models = [
            {
                "seed": self.risk.seed + seed,
                "steps": training.steps[seed],
                "prototypes": int(calibrated.state.states.alive[seed].sum()),
                "agreement": agreement(seed) if trace.synthetic else np.nan,
                "under_reserved": np.mean(rate[seed][rated] < used[rated]),
                **_dialogue_row(
                    [
                        exchange
                        for exchange in training.exchanges
                        if exchange.query.seed == self.risk.seed + seed
                    ]
                ),
            }
            for seed in range(self.risk.seeds)
        ]
        # Chosen before any result is known: the VM whose load varied most in the past.
        swing = (fleet.cpu * fleet.vcpus)[:, : hours[0]].std(axis=1)
        vm = np.lexsort((swing, rated.sum(axis=0)))[-1]
        series = {
            "vm_id": trace.vm_ids[vm],
            "hour": hours - hours[0],
            "used": used[:, vm],
            "rate": rate[0, :, vm],
        }
        tables = {"models": pd.DataFrame(models), "series": pd.DataFrame(series)}
        said = [
            (query.seed, query.step, answers.text_of(reply.commands), reply.problem)
            for query, reply, _ in training.exchanges
        ]
        columns = ["seed", "step", "answer", "problem"]
        return tables | ({"answers": pd.DataFrame(said, columns=columns)} if said else {})
