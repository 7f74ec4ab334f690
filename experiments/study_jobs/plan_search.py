"""The search of `protorail plan` as a cell of a study, scored as the back-test scores a replay."""

import dataclasses

import numpy as np
import pandas as pd

from protorail_jax.evaluation import metrics, protocol
from protorail_jax.experiment import Tables
from protorail_jax.planner.consolidation import search
from protorail_jax.planning.estate import clusters_of, estate_of, needs_of
from protorail_jax.planning.options import PlanOptions
from protorail_jax.planning.vms import vms_of
from protorail_jax.settings import RiskOptions, SiteOptions
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.trace import Trace


@dataclasses.dataclass(frozen=True)
class PlanSearch:
    """Sizes a new cluster before each test, with no spare host or memory. Nothing moves during the test."""

    site: SiteOptions
    risk: RiskOptions
    folds: int

    def placement(self, trace: Trace, hour: int) -> np.ndarray:
        """[V] each VM's host, from 0. Those that the plan lacks are dealt to its hosts in turn."""
        known = np.flatnonzero(trace.fleet.live[:, :hour].any(axis=1))
        fleet, names = trace.fleet.before(hour).select(known), tuple(trace.vm_ids[vm] for vm in known)
        past = dataclasses.replace(trace, fleet=fleet, vm_ids=names, hosts=(), measured_on=None)
        options = PlanOptions(
            risk=self.risk.risk,
            spare_hosts=0,
            memory_headroom=0,
            hot_threshold=self.site.hot_threshold,
            host_cores=self.site.host_cores,
            host_memory_gb=self.site.host_memory_gb,
        )
        estate = estate_of(past, vms_of(past, DataOptions()), None, options)
        outcomes = search.plans(clusters_of(estate, needs_of(estate, options, hour), options), None, map)
        planned = {
            vm: f"{index} {host}"
            for index, outcome in enumerate(outcomes)
            for vm, host in zip(outcome.layout.cluster.vms.name, outcome.layout.host, strict=True)
            if host >= 0
        }
        host, used = pd.factorize(pd.Series(planned).reindex(trace.vm_ids))
        return np.where(host >= 0, host, np.cumsum(host < 0) % len(used))

    def score(self, trace: Trace, hours: np.ndarray) -> dict[str, float]:
        fleet, host = trace.fleet, self.placement(trace, hours[0])
        on = np.eye(host.max() + 1, dtype=np.float32)[:, host]
        peaks = np.tensordot(on, fleet.samples[:, hours] * fleet.vcpus[:, hours, None], 1).max(axis=2)
        over = peaks - self.site.hot_threshold * self.site.host_cores
        hot = int((over > 0).sum())
        return {
            **dict.fromkeys(("hosts_mean", "hosts_peak"), len(on)),
            **dict.fromkeys(("saved_cores", "moved_per_day"), 0.0),  # it reserves nothing, and moves nothing
            "hot_rate": hot / over.size,
            "host_hours": over.size,
            "hot_host_hours": hot,
            "severity_cores": float(over.clip(0).sum()) / max(hot, 1),
            "pooled_floor": metrics.pooled_floor(fleet, hours, self.site, self.risk.risk),
        }

    def __call__(self, trace: Trace) -> Tables:
        """The search has no seed and no caution, so each seed gets the same row, which is its frontier."""
        scores = [self.score(trace, fold.test) for fold in protocol.folds_of(trace, self.folds)]
        results = pd.DataFrame(
            {"seed": seed, "fold": fold, "caution": 1.0, "risk": self.risk.risk, **own}
            for fold, own in enumerate(scores)
            for seed in self.risk.seed_numbers
        )
        return {"results": results, "frontier": results.drop(columns="risk")}
