"""Table 3 of the paper, in simulation: nothing was deployed. `static` stands for its manual rates, and
`moving_average` and `vpa` for its heuristics.

    protorail experiment --config=experiments/deployment.py --data=bitbrains_faststorage.parquet \\
        --out=runs/deployment

Cost: 1 CPU-minute and 1.3 GB on that trace, once compiled.
"""

import numpy as np
import pandas as pd
from study_jobs import plots
from study_jobs.placed import Placement, PlacementJob

from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.simulator.workload import site_of
from protorail_jax.telemetry.trace import Trace

LEAST_SAVING = 1000  # vCPU-hours over the test, above which a VM has a benefit
RIVALS = ("static", "moving_average", "vpa")
OURS = ("protorail_paper", "protorail")
METRICS = ("mse", "vms_with_benefit", "vms_at_risk")
PANELS = {
    "mse": "MSE",
    "vms_with_benefit": "VMs with benefit",
    "vms_at_risk": "VMs at risk",
    "ratio": "Their ratio",
}
FORMATS = {"mse": ".4f", "vms_with_benefit": ".1f", "vms_at_risk": ".1f", "ratio": ".2f"}


class Deployment(PlacementJob):
    def score(self, placement: Placement) -> Tables:
        live, hot = placement.host >= 0, placement.host_use() > site_of(self.site).hot
        saved = ((1 - placement.rate) * placement.vcpus * live).sum(axis=0)
        row = {
            "mse": np.square(placement.rate - placement.cpu)[live].mean(dtype=float),
            "vms_with_benefit": (saved > LEAST_SAVING).sum(),
            "vms_at_risk": (np.take_along_axis(hot, placement.host, axis=1) & live).any(axis=0).sum(),
        }
        return {"results": pd.DataFrame([row])}


def cells(run: Run, trace: Trace) -> list[Cell]:
    return [vm.backtest_cell(run, name, job=Deployment) for name in run.policies((*RIVALS, *OURS))]


def report(findings: Findings) -> None:
    table = findings.results.groupby(["setting", "policy"], sort=False)[list(METRICS)].mean().reset_index()
    table = table.sort_values("setting", kind="stable")
    table["ratio"] = table["vms_with_benefit"] / table["vms_at_risk"].replace(0, np.nan)
    caption = (
        f"Simulated, not deployed. MSE is between rate and use. A VM has a benefit if it saves over "
        f"{LEAST_SAVING:,} vCPU-hours, and is at risk if it is ever on a hot host. "
        f"{vm.conditions(findings.run)}"
    )
    findings.table("deployment", table, caption, FORMATS)
    rows = table.assign(policy=table["policy"] + ", " + table["setting"])
    findings.figure("deployment", plots.bars(rows, PANELS, FORMATS, "Table 3, in simulation"))


EXPERIMENT = Experiment(
    load=vm.load_trace,
    cells=cells,
    metrics=METRICS,
    pairs=tuple((ours, rival) for ours in OURS for rival in RIVALS),
    report=report,
)
