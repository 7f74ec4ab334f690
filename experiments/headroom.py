"""Which site is like the paper's? Its simulator is not public, so the moving average serves as a gauge.

    protorail experiment --config=experiments/headroom.py --data=bitbrains_faststorage.parquet \\
        --out=runs/headroom

For each placement, this finds the --admit_share at which the moving average is as hot as in the paper's
Table 1, and compares the policies there, as published: no calibration and no controller. `table1.py` with
that --placement and --admit_share judges the whole table there.

Cost: under 1 CPU-minute for 2 seeds on that trace.
"""

import bisect
import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from protorail_jax.baselines.simple_rules import MovingAverage
from protorail_jax.evaluation import equal_risk, look_ahead, metrics, playback, protocol
from protorail_jax.evaluation.calibration import grid_lanes, task_of
from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.policy import Policy, Task
from protorail_jax.report.figures import MUTED, new_figure, style
from protorail_jax.settings import SiteOptions
from protorail_jax.telemetry.trace import Trace

POLICIES = ("protorail_paper", "moving_average")
PAPERS_HOT_RATE = 0.0139  # of the moving average
SWEPT = (0.85, 0.75, 0.65, 0.55, 0.45, 0.35)
SEARCHED = tuple(percent / 100 for percent in range(10, 101))


class Headroom(vm.BacktestJob):
    """Trains for the matching share, and gives the results there; the sweep replays that model at others."""

    def task(self, share: float) -> Task:
        return task_of(dataclasses.replace(self.site, admit_share=share), self.risk)

    def replay(self, trace: Trace, policy: Policy, states: list[Any], share: float) -> pd.DataFrame:
        task, tables = self.task(share), []
        lanes = grid_lanes(np.ones(1), len(task.seeds))
        for number, fold in enumerate(protocol.folds_of(trace, self.options.folds)):
            entries = {"of this cell": playback.Entry(policy, states[number], lanes, (1.0, 1.0))}
            (played,) = playback.play(entries, trace.fleet, fold.test, task, self.risk.level).values()
            figures = metrics.summarise(played.outcome, int(trace.fleet.live[:, fold.test].sum()))
            tables.append(pd.DataFrame({"admit_share": share, "seed": task.seeds, "fold": number, **figures}))
        return pd.concat(tables, ignore_index=True)

    def matching_share(self, trace: Trace) -> float:
        @functools.cache
        def excess(share: float) -> float:
            replayed = self.replay(trace, MovingAverage(), [None] * self.options.folds, share)
            return equal_risk.hot_rate(replayed) - PAPERS_HOT_RATE

        above = bisect.bisect_left(SEARCHED, True, lo=1, key=lambda share: excess(share) >= 0)
        return min(SEARCHED[above - 1 : above + 1], key=lambda share: abs(excess(share)))

    def __call__(self, trace: Trace) -> Tables:
        matching = self.matching_share(trace)
        task, states = self.task(matching), []
        for fold in protocol.folds_of(trace, self.options.folds):
            fitted = self.policy.fit(trace.fleet.before(fold.calibration[0]), task)
            look_ahead.check("of this cell", self.policy, fitted, trace.fleet, fold.calibration, task)
            states.append(self.policy.refit(fitted, trace.fleet.before(fold.test[0]), task))
        runs = {share: self.replay(trace, self.policy, states, share) for share in sorted({*SWEPT, matching})}
        return {"results": runs[matching], "sweep": pd.concat(runs.values(), ignore_index=True)}


def cells(run: Run, trace: Trace) -> list[Cell]:
    sites = {
        each: dataclasses.replace(run.options(SiteOptions), placement=each) for each in ("repack", "sticky")
    }
    return [
        vm.backtest_cell(run, name, setting=placement, site=site, job=Headroom)
        for placement, site in sites.items()
        for name in run.policies(POLICIES)
    ]


def figure_of(swept: pd.DataFrame) -> Figure:
    figure = new_figure(9, 3.6, "Hot host-hours as published, by headroom", synthetic=False)
    placements = swept.groupby("setting", sort=False)
    panels = figure.subplots(1, len(placements), sharey=True, squeeze=False)[0]
    for axes, (placement, rows) in zip(panels, placements, strict=True):
        for name, own in rows.groupby("policy", sort=False):
            axes.plot(own["admit_share"], own["hot_rate"], marker="o", markersize=3, label=name)
        axes.axhline(PAPERS_HOT_RATE, color=MUTED, linestyle="--", label="the paper's moving average")
        axes.set_yscale("symlog", linthresh=0.001)
        axes.set(xlabel="--admit_share", ylim=(0, 1))
        axes.set_title(placement, loc="left", size=9)
        style(axes)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    panels[0].legend(frameon=False, fontsize=8.5)
    return figure


def report(findings: Findings) -> None:
    labels, formats = ["setting", "policy", "admit_share"], vm.FORMATS | {"admit_share": ".2f"}
    swept = vm.pooled(findings.tables["sweep"], labels)
    findings.table("headroom", swept, "As published, at each share of a host that may be reserved.", formats)
    findings.figure("headroom", figure_of(swept))
    caption = f"As published, where the moving average comes nearest to the paper's {PAPERS_HOT_RATE:.2%}."
    findings.table("matched", vm.pooled(findings.results, labels), caption, formats)
    for placement, share in findings.results.groupby("setting", sort=False)["admit_share"].first().items():
        findings.say(
            f"To judge Table 1 there, give table1.py --placement={placement} --admit_share={share:g}"
        )


EXPERIMENT = Experiment(
    load=vm.load_trace, cells=cells, metrics=vm.METRICS, report=report, varies=("placement", "admit_share")
)
