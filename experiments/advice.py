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
from protorail_jax.evaluation.significance import significance
from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.learning import OURS, PrototypePolicy, examples_of, kinds
from protorail_jax.learning.prototype_rules import FreePrototypes
from protorail_jax.learning.vm_examples import training_vms
from protorail_jax.telemetry.trace import Trace

APART_HOURS, RETRAININGS = 30, 6


def _week(fleet: Fleet, start: int) -> np.ndarray:
    """[V, 3] mean, median and P95 of the hourly peaks; NaN for a VM that did not run."""
    hours = slice(max(start, 0), start + HOURS_PER_WEEK)
    use = pd.DataFrame(np.where(fleet.live[:, hours], fleet.cpu[:, hours], np.nan).T)
    return np.stack([use.mean(), use.median(), use.quantile(0.95)], axis=1)


def _explained(figures: np.ndarray, labels: np.ndarray) -> float:
    table = pd.DataFrame(figures)
    return float(table.groupby(labels).transform("mean").var().sum() / table.var().sum())


def _kinds_at(fleet: Fleet, end: int) -> np.ndarray:
    """[V] as a training from scratch on the hours before `end` finds them; -1 for a VM that is not rated."""
    past, labels = fleet.before(end), np.full(len(fleet.live), -1)
    examples = examples_of(past)
    (entities, points), centres = kinds.latest(examples), kinds.find(examples, 6).centres
    labels[training_vms(past)[entities]] = kinds.nearest_centre(points, np.array([*centres.values()]))
    return labels


def _lasting(trace: Trace) -> pd.DataFrame:
    """Trainings 30 hours apart, the last of them a test period before the data ends."""
    fleet, hours = trace.fleet, trace.fleet.live.shape[1]
    last = hours - min(HOURS_PER_WEEK, hours // 4)
    ends = [end for end in last - APART_HOURS * np.arange(RETRAININGS, -1, -1) if end > hours // 3]
    labels, rows = [_kinds_at(fleet, end) for end in ends], []
    for end, before, now in zip(ends[1:], labels, labels[1:], strict=False):
        both, past, coming = (before >= 0) & (now >= 0), _week(fleet, end - HOURS_PER_WEEK), _week(fleet, end)
        scored = (now >= 0) & np.isfinite(coming[:, 0])
        roots = np.sqrt(past[scored])
        six_means = kinds.nearest_centre(roots, kinds.k_means(roots, 6))
        ours, theirs = (_explained(coming[scored], each) for each in (now[scored], six_means))
        rows.append((end, adjusted_rand_score(before[both], now[both]), ours, theirs, ours / theirs))
    columns = ["hour", "agreement", "explained", "by_six_means", "ratio"]
    return pd.DataFrame(rows, columns=columns)


class KindsJob(SurgeJob):
    def __call__(self, trace: Trace) -> Tables:
        return {**super().__call__(trace), "lasting": _lasting(trace)}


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
        formats = dict.fromkeys(tables["lasting"].columns[2:], ".2f")
        found.table("kinds", tables["lasting"].drop(columns="policy"), caption, formats)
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
