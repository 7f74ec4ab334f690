"""Do a new VM's service and likely kind place it better than a fixed figure, or than its service's mean?

    protorail experiment --config=experiments/new_vms.py --data=planetlab.parquet --default_vcpus=4 \\
        --host_cores=16 --out=runs/new_vms

`protorail` trains on the first half of the data. Each seed then places the fleet afresh early on some later
days, at several cautions, and each placement stands for a day. The setting `cut` leaves 30% of the VMs only
their last 0 to 6 hours. Cost: 2 CPU-minutes on that trace.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from protorail_jax import planner
from protorail_jax.core.arrays import Array, Tree
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.evaluation import frontier
from protorail_jax.evaluation.calibration import task_of
from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.learning import OURS, PrototypePolicy
from protorail_jax.learning.inference import of_seed
from protorail_jax.planner.scenarios import scenarios_from
from protorail_jax.planning.demand import LEAST_UNKNOWN_SHARE
from protorail_jax.policy import WARM_HOURS, Beliefs, Recent, Scenarios
from protorail_jax.settings import RiskOptions, SiteOptions
from protorail_jax.telemetry.trace import Trace

SOURCES = ("kinds", "service mean", "fixed figure", "whole history")
CAUTIONS = (0.8, 1.0, 1.2, 1.5, 1.9)
CUT_SHARE, MOST_KEPT_HOURS, DAYS_A_SEED = 0.3, 6, 2


@functools.partial(jax.jit, static_argnums=(0, 1))
def scenarios_by(source: str, policy: PrototypePolicy, parameters: Tree, recent: Recent) -> Scenarios:
    """VMs without a service share one label, so their mean is the fleet's."""
    recent = recent._replace(beliefs=Beliefs(peers=recent.service + 1))

    def fixed_figure(history: Scenarios, recent: Recent) -> Scenarios:
        share = jnp.maximum(recent.cpu.max(axis=(1, 2)), LEAST_UNKNOWN_SHARE)
        is_new = (recent.live.sum(axis=1) < WARM_HOURS)[:, None, None]
        cores = jnp.where(is_new, (share * recent.vcpus)[:, None, None], history.cores)
        return history._replace(cores=cores, top=None)

    if source == "kinds":
        return scenarios_from(recent, functools.partial(policy.scenarios, parameters))
    return scenarios_from(recent, fixed_figure if source == "fixed figure" else None)


@jax.jit
def placed(scenarios: Scenarios, line: Array, live: Array, risk: float, key: Array, caution: float) -> Array:
    """[V] each VM's host. Memory is left out, so that CPU alone decides."""
    problem = planner.problem_of(scenarios, line, jnp.zeros(len(live), int), jnp.ones(len(line), int), live)
    return planner.fewest_hosts(problem, scenarios, line, risk, key, caution)[0].host


def outcome(fleet: Fleet, day: np.ndarray, host: np.ndarray, line: float) -> dict[str, int]:
    used = pd.DataFrame((fleet.cpu * fleet.vcpus)[host >= 0][:, day]).groupby(host[host >= 0]).sum()
    return {"hosts": len(used), "hot": int((used > line).sum(axis=None)), "host_hours": used.size}


@dataclasses.dataclass(frozen=True)
class NewVmsJob:
    """Gives a row for each seed, day, source of scenarios and caution."""

    policy: PrototypePolicy
    site: SiteOptions
    risk: RiskOptions
    cut_share: float

    def __call__(self, trace: Trace) -> Tables:
        fleet, task, rows = trace.fleet, task_of(self.site, self.risk), []
        observed = fleet.observed_hours()
        days = observed[: len(observed) // HOURS_PER_DAY * HOURS_PER_DAY].reshape(-1, HOURS_PER_DAY)
        days = days[len(days) // 2 :]
        parameters = self.policy.parameters(self.policy.fit(fleet.before(days[0, 0]), task))
        line, size = self.site.hot_threshold * self.site.host_cores, fleet.live.sum(axis=0).max()
        lines = jnp.full(int(2.5 * (fleet.cpu * fleet.vcpus).sum(axis=0).max() / line) + 8, line)
        past = planner.past_of(fleet, np.arange(days[0, 0], days[-1, -1]))
        for index, seed in enumerate(task.seeds):
            rng = np.random.default_rng(seed)
            for day in days[(DAYS_A_SEED * index + np.arange(DAYS_A_SEED)) % len(days), seed % 4 :]:
                vms = np.argsort(~fleet.live[:, day[0]], kind="stable")[:size]  # one shape for all days
                whole = past.recent(day[0] - days[0, 0], fleet.vcpus[:, day[0]], Beliefs())
                whole = Recent._make([*(np.asarray(field)[vms] for field in whole[:4]), *whole[4:]])
                kept = np.where(
                    rng.random(size) < self.cut_share, rng.integers(0, MOST_KEPT_HOURS + 1, size), np.inf
                )
                live = whole.live & (np.arange(whole.live.shape[1], 0, -1) <= kept[:, None])
                cut = whole._replace(cpu=whole.cpu * live[..., None], live=live)
                for source in SOURCES[: 3 + bool(self.cut_share)]:
                    recent = whole if source == "whole history" else cut
                    scenarios = scenarios_by(source, self.policy, of_seed(parameters, index), recent)
                    for caution in CAUTIONS:
                        host = placed(
                            scenarios, lines, cut.vcpus > 0, task.risk, jax.random.key(seed), caution
                        )
                        row = {"seed": seed, "hour": day[0], "source": source, "caution": caution}
                        rows.append(row | outcome(fleet.select(vms), day, np.asarray(host), line))
        return {"results": pd.DataFrame(rows)}


def cells(run: Run, trace: Trace) -> list[Cell]:
    """A fleet with few new VMs of its own is cut."""
    fleet, policy = trace.fleet, PrototypePolicy(OURS, vm.model_options(run))
    has_turnover = fleet.live.any(axis=1).sum() > 2 * fleet.live.sum(axis=0).max()
    job = NewVmsJob(
        policy, run.options(SiteOptions), run.options(RiskOptions, risk=0.01), CUT_SHARE * (not has_turnover)
    )
    return [Cell("protorail", job, "as it is" if has_turnover else "cut")]


def report(found: Findings) -> None:
    risk = found.run.options(RiskOptions, risk=0.01).risk

    def summary(rows: pd.DataFrame) -> pd.Series:
        curve = rows.groupby("caution")[["hosts", "hot", "host_hours"]].mean()
        hot_rate = curve["hot"] / curve["host_hours"]
        at_risk = frontier.hosts_at(curve["hosts"].to_numpy(), hot_rate.to_numpy(), risk)
        return pd.Series(
            {"hosts_mean": curve["hosts"][1.0], "hot_rate": hot_rate[1.0], "hosts_at_risk": at_risk}
        )

    table = found.results.groupby("source", sort=False).apply(summary).reset_index()
    caption = f"At caution 1, and in hindsight for a hot rate of {risk:.1%} over all seeds and days."
    found.table("new_vms", table, caption, vm.FORMATS)


EXPERIMENT = Experiment(load=vm.load_trace, cells=cells, metrics=(), report=report)
