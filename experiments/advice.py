"""Do kinds last, what do they and scripted feedback cost, and does advice that knows something pay?

    protorail experiment --config=experiments/advice.py --data=bitbrains_faststorage.parquet --out=runs/advice

The informed source is a script that knows of a surge planted in the test week, and nothing else.
Cost: 5 CPU-minutes and 1.7 GB on that trace.
"""

import dataclasses

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score
from study_jobs.surge import SurgeJob

from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.core.memo import Memo
from protorail_jax.evaluation import protocol
from protorail_jax.evaluation.calibration import task_of
from protorail_jax.evaluation.significance import significance
from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.learning import OURS, PrototypePolicy
from protorail_jax.learning.inference import explain
from protorail_jax.learning.prototype_rules import FreePrototypes
from protorail_jax.policy import Task, is_warm
from protorail_jax.telemetry.trace import Trace

APART_HOURS, RETRAININGS = 30, 3


def _week(fleet: Fleet, start: int) -> np.ndarray:
    """[V, 3] mean, median and P95 of the hourly peaks; NaN for a VM that did not run."""
    hours = slice(max(start, 0), start + HOURS_PER_WEEK)
    use = pd.DataFrame(np.where(fleet.live[:, hours], fleet.cpu[:, hours], np.nan).T)
    return np.stack([use.mean(), use.median(), use.quantile(0.95)], axis=1)


def _explained(figures: np.ndarray, labels: np.ndarray) -> float:
    table = pd.DataFrame(figures)
    return float(table.groupby(labels).transform("mean").var().sum() / table.var().sum())


def _kinds_at(policy: PrototypePolicy, trace: Trace, task: Task, end: int) -> np.ndarray:
    """[S, V] as `train` finds them from scratch on the hours before `end`; -1 for a VM that is not rated."""
    past = trace.fleet.before(end)
    calibration = protocol.final_calibration(dataclasses.replace(trace, fleet=past))
    state = policy.refit(policy.fit(past.before(calibration[0]), task), past, task)
    hour = np.array([end - 1])
    nearest = explain(policy.encoder, policy.head, policy.parameters(state), past, hour).prototype[:, 0]
    return np.where(is_warm(past, hour, HOURS_PER_WEEK) & past.live[:, end - 1], nearest, -1)


def _lasting(policy: PrototypePolicy, trace: Trace, task: Task) -> pd.DataFrame:
    """Trainings 30 hours apart and of other seeds. The last is a test period before the data ends."""
    fleet, hours = trace.fleet, trace.fleet.live.shape[1]
    last = hours - min(HOURS_PER_WEEK, hours // 4)
    ends = [end for end in last - APART_HOURS * np.arange(RETRAININGS, -1, -1) if end > hours // 2]
    labels, rows = [_kinds_at(policy, trace, task, end) for end in ends], []
    for end, earlier, later in zip(ends[1:], labels, labels[1:], strict=False):
        coming = _week(fleet, end)
        for seed, before, now in zip(task.seeds, np.roll(earlier, 1, axis=0), later, strict=True):
            both, scored = (before >= 0) & (now >= 0), (now >= 0) & np.isfinite(coming[:, 0])
            agreement = adjusted_rand_score(before[both], now[both])
            rows.append((end, seed, agreement, _explained(coming[scored], now[scored])))
    return pd.DataFrame(rows, columns=["hour", "seed", "agreement", "explained"])


class KindsJob(SurgeJob):
    def __call__(self, trace: Trace) -> Tables:
        assert isinstance(self.policy, PrototypePolicy)
        task = dataclasses.replace(task_of(self.site, self.risk), memo=Memo())
        return {**super().__call__(trace), "lasting": _lasting(self.policy, trace, task)}


def cells(run: Run, trace: Trace) -> list[Cell]:
    free = PrototypePolicy(dataclasses.replace(OURS, rule=FreePrototypes()), vm.model_options(run))
    return [
        vm.backtest_cell(run, "protorail", job=KindsJob),
        vm.backtest_cell(run, "free prototypes", free),
        vm.backtest_cell(run, "protorail_kitl"),
    ]


def _surge(table: pd.DataFrame) -> pd.DataFrame:
    means = table.groupby("advice", sort=False)[["hot_in_surge", "hosts_mean", "hosts_peak"]].mean()
    hot = means["hot_in_surge"]
    means.insert(1, "removed", ((hot["none"] - hot) / (hot["none"] - hot["no surge"])).drop("no surge"))
    pairs = [("informed", other) for other in means.index.drop(["informed", "no surge"])]
    tested = significance(table.assign(policy=table["advice"]), ["hot_in_surge", "hosts_mean"], pairs)
    return means.join(
        tested.pivot(index="versus", columns="metric", values="p_holm").add_prefix("p_")
    ).reset_index()


def report(found: Findings) -> None:
    tables = found.tables
    found.table("hosts", vm.summary(tables), "Calibrated, and at equal risk in hindsight.", vm.FORMATS)
    if "lasting" in tables:
        caption = "Kinds against those of 30 hours before, and next week's variance that they explain."
        lasting = tables["lasting"].groupby("hour")[["agreement", "explained"]].agg(["mean", "min"])
        lasting.columns = pd.Index(map("_".join, lasting.columns))
        found.table("kinds", lasting.reset_index(), caption, dict.fromkeys(lasting.columns, ".2f"))
        caption = "A planted surge; p is against the informed script (Wilcoxon, Holm). No person gave advice."
        formats = vm.FORMATS | {"hot_in_surge": ".1f", "removed": ".0%"}
        found.table("advice", _surge(tables["surge"]), caption, formats)


EXPERIMENT = Experiment(
    load=vm.load_trace,
    cells=cells,
    metrics=("hosts_mean", "hot_rate"),
    report=report,
    pairs=(("protorail", "free prototypes"), ("protorail_kitl", "protorail")),
)
