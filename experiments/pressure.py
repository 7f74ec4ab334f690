"""Figure 6 of the paper, in simulation: one placement, scored at hot thresholds from 45% to 85%.

    protorail experiment --config=experiments/pressure.py --data=bitbrains_faststorage.parquet \\
        --out=runs/pressure

Cost: 1 CPU-minute and 1.3 GB on that trace, once compiled.
"""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from study_jobs.placed import Placement, PlacementJob

from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.report.figures import new_figure, style
from protorail_jax.simulator.workload import millicores
from protorail_jax.telemetry.trace import Trace

POLICIES = ("protorail", "protorail_paper", "bc", "vpa")
PAIRS = (("protorail_paper", "bc"), ("protorail", "bc"), ("protorail", "vpa"))
THRESHOLDS = {f"hot_at_{percent}": percent for percent in (45, 55, 65, 75, 85)}
METRICS = (*THRESHOLDS, "density", "hosts_mean")


class Pressure(PlacementJob):
    def score(self, placement: Placement) -> Tables:
        use, cores = placement.host_use(), self.site.host_cores
        hot = pd.DataFrame(
            {
                name: (use > millicores(percent / 100 * cores)).sum(axis=1)
                for name, percent in THRESHOLDS.items()
            }
        )
        totals = {
            "density": np.nanmean(use) / millicores(cores),
            "hosts_mean": np.isfinite(use).sum(axis=1).mean(),
        }
        return {
            "results": hot.sum().to_frame().T.assign(**totals),
            "cumulative": hot.cumsum().reset_index(names="hour"),
        }


def cells(run: Run, trace: Trace) -> list[Cell]:
    return [vm.backtest_cell(run, name, job=Pressure) for name in run.policies(POLICIES)]


def figure_6(cumulative: pd.DataFrame, density: pd.Series) -> Figure:
    figure = new_figure(13, 5.6, "Hot host-hours so far, in simulation", synthetic=False)
    grid = figure.subplots(2, len(THRESHOLDS), sharex=True)
    for row, (setting, rows) in zip(grid, cumulative.groupby("setting"), strict=True):
        for axes, (column, percent) in zip(row, THRESHOLDS.items(), strict=True):
            for name, own in rows.groupby("policy", sort=False):
                axes.plot(own.groupby("hour")[column].mean(), label=f"{name}, {density[setting, name]:.0%}")
            axes.set_title(f"Above {percent}%, {setting}", loc="left", size=9)
            axes.set(
                xlabel="hour of the test" if axes in grid[-1] else "", ylim=(0, max(axes.get_ylim()[1], 1))
            )
            style(axes)
        row[-1].legend(title="density", loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8.5)
    return figure


def report(findings: Findings) -> None:
    means = findings.results.groupby(["setting", "policy"])[list(METRICS)].mean()
    caption = (
        "Simulated. Hot host-hours at each threshold, and density: used cores over the cores of hosts in use."
    )
    formats = dict.fromkeys(METRICS, ".1f") | {"density": ".1%"}
    findings.table("pressure", means.reset_index(), f"{caption} {vm.conditions(findings.run)}", formats)
    findings.figure("pressure", figure_6(findings.tables["cumulative"], means["density"]))


EXPERIMENT = Experiment(load=vm.load_trace, cells=cells, metrics=METRICS, pairs=PAIRS, report=report)
