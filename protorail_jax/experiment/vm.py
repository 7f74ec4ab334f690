"""Ready-made parts for experiments on VM telemetry."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from protorail_jax.core.progress import Tracker, untracked
from protorail_jax.evaluation import equal_risk, protocol
from protorail_jax.evaluation.backtest import (
    Backtest,
    backtest_task,
    check_inputs,
    run_backtest,
    unused_scenarios,
)
from protorail_jax.evaluation.calibration import task_of
from protorail_jax.evaluation.curves import Curves
from protorail_jax.evaluation.equal_risk import pooled
from protorail_jax.evaluation.policies import policy_of
from protorail_jax.evaluation.runner_options import ModelKeeping
from protorail_jax.evaluation.scores import SCORES
from protorail_jax.experiment import training
from protorail_jax.experiment.config import Cell, Run, Tables
from protorail_jax.policy import Policy
from protorail_jax.settings import BacktestOptions, ModelOptions, RiskOptions, SiteOptions
from protorail_jax.telemetry.load import load
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained.model import model_of

METRICS = ("hosts_mean", "hosts_peak", "hot_rate", "saved_cores")
FORMATS = {
    "hosts_mean": ".2f",
    "hosts_sd": ".2f",
    "hosts_peak": ".1f",
    "hot_rate": ".3%",
    "saved_cores": ".0f",
    "moved_per_day": ".1%",
    "hosts_at_risk": ".2f",
    "hosts_at_10x_risk": ".2f",
    "pinball_cores": ".3f",
    "coverage": ".1%",
}
QUICK_VMS, QUICK_DAYS, QUICK_STEPS = 120, 12, 40


def load_trace(run: Run) -> Trace:
    """Loads --data or the synthetic fleet, as hourly peaks by default. A quick run keeps only a few VMs."""
    small = {"synthetic_vms": QUICK_VMS, "synthetic_days": QUICK_DAYS} if run.quick else {}
    trace = load(run.options(DataOptions, step_minutes=60, **small))[0].by_replica()
    if not run.quick or trace.synthetic or len(trace.vm_ids) <= QUICK_VMS:
        return trace
    kept = np.sort(np.random.default_rng(0).permutation(len(trace.vm_ids))[:QUICK_VMS])
    return dataclasses.replace(
        trace,
        hosts=(),
        fleet=trace.fleet.select(kept),
        vm_ids=tuple(trace.vm_ids[vm] for vm in kept),
        source=f"{QUICK_VMS} VMs of {trace.source}",
    )


def model_options(run: Run, **own: Any) -> ModelOptions:
    """Builds ModelOptions from the flags and the config's `own` defaults. A quick run trains few steps."""
    return run.options(ModelOptions, **own | ({"steps": QUICK_STEPS} if run.quick else {}))


def named_policy(run: Run, name: str, **model: Any) -> Policy:
    """A registered policy, with the config's defaults for ModelOptions."""
    return policy_of(name, model_options(run, **model))


@dataclasses.dataclass(frozen=True)
class BacktestJob:
    """The back-test of one policy, with the tables "results", "frontier" and, if it has any, "curves"."""

    policy: Policy
    site: SiteOptions
    risk: RiskOptions
    options: BacktestOptions
    checkpoint_name: str | None = dataclasses.field(default=None, kw_only=True)  # None keeps no checkpoint

    def check(self, trace: Trace) -> None:
        check_inputs(trace, self.site, self.risk)
        backtest_task(self.site, self.risk, self.options)
        protocol.folds_of(trace, self.options.folds)

    def backtest(self, trace: Trace, track: Tracker = untracked) -> Backtest:
        policies, site, risk, by_fold = {"of this cell": self.policy}, self.site, self.risk, list[Curves]()

        def recorder_of(fold: protocol.Fold) -> Curves:
            by_fold.append(Curves(self.policy, trace.fleet, fold.calibration, task_of(site, risk)))
            return by_fold[-1]

        done = run_backtest(
            trace,
            policies,
            site,
            risk,
            self.options,
            track=track,
            recorder_of=recorder_of,
            to_deploy=bool(self.checkpoint_name),
        )
        tables = dict(training.curves_table(by_fold))
        if name := self.checkpoint_name:
            (calibrated,), until = done.calibrated.values(), done.folds[-1].test[0]
            models = [
                model_of(name, self.policy, calibrated, trace, site, risk, until, index=index)
                for index in range(risk.seeds)
            ]
            tables |= training.checkpoints_table(models)
        return dataclasses.replace(done, more={**done.more, **tables})

    def __call__(self, trace: Trace) -> Tables:
        return self.tables(self.backtest(trace))

    def tables(self, done: Backtest) -> Tables:
        return {"results": done.results.assign(risk=self.risk.risk), "frontier": done.frontier, **done.more}


def backtest_cell(
    run: Run,
    name: str,
    policy: Policy | None = None,
    *,
    setting: str | None = None,
    site: SiteOptions | None = None,
    risk: RiskOptions | None = None,
    options: BacktestOptions | None = None,
    job: type[BacktestJob] = BacktestJob,
) -> Cell:
    """Builds a cell that back-tests one policy. Options that are left out come from the flags.

    Args:
        name: The policy's name in the tables.
        policy: By default the registered policy of that name.
        setting: A label that tells apart the cells of one policy.
        job: A subclass of BacktestJob, to measure more.
    """
    policy = policy or named_policy(run, name)
    kept = run.options(ModelKeeping).keep_checkpoints and not policy.why_not_deployable
    return Cell(
        name,
        job(
            policy,
            site or run.options(SiteOptions),
            risk or run.options(RiskOptions),
            options or run.options(BacktestOptions),
            **({"checkpoint_name": name} if kept else {}),
        ),
        setting,
    )


def as_trained(swept: pd.DataFrame) -> pd.DataFrame:
    """The frontier's rows at caution 1: each policy as shipped or as trained, with no calibration."""
    return swept[swept["caution"] == 1]


def summary(tables: Tables) -> pd.DataFrame:
    """A row for each setting and policy: as calibrated on the past, and at equal risk in hindsight."""
    results, swept = tables["results"], tables["frontier"]
    labels = [column for column in ("trace", "setting", "policy") if column in results]
    results = results.assign(
        hosts_at_risk=equal_risk.by_seed(results, swept, "hosts_mean"),
        hosts_at_10x_risk=equal_risk.by_seed(results, swept, "hosts_mean", times=10),
    )
    table = pooled(results, labels)
    by_seed = results.groupby([*labels, "seed"], sort=False)["hosts_mean"].mean()
    table.insert(len(labels) + 1, "hosts_sd", by_seed.groupby(labels, sort=False).std().to_numpy())
    by_label, scores = results.groupby(labels, sort=False), [name for name in SCORES if name in results]
    if "scenarios" in results:
        table = table.join(by_label["scenarios"].first(), on=labels)
    more = by_label[[*scores, "hosts_at_risk", "hosts_at_10x_risk"]]
    return table.join(more.agg(lambda values: values.mean(skipna=False)), on=labels)


def conditions(run: Run) -> str:
    """The site and the budget, for captions."""
    site, risk = run.options(SiteOptions), run.options(RiskOptions)
    hosts = f"Hosts of {site.host_cores:g} cores, hot above {site.hot_threshold:.0%}"
    return f"{hosts}; {site.placement}, {site.as_flags()['packer']}; risk budget {100 * risk.risk:g}%."


def warnings_of(cells: list[Cell]) -> list[str]:
    """What a back-test of each cell's policy would warn of, with no repeats."""
    jobs = [(cell.policy, cell.job) for cell in cells if isinstance(cell.job, BacktestJob)]
    return sorted({each for name, job in jobs for each in unused_scenarios(name, job.policy, job.site)})
