"""The placed policy's VMs: by prototype, and one by one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from protorail_jax.core.arrays import Tree
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet, last_live
from protorail_jax.core.padding import padded_fleet, round_size, staggered
from protorail_jax.evaluation.protocol import split_clusters
from protorail_jax.learning.exemplars import Prototype
from protorail_jax.learning.inference import explain
from protorail_jax.learning.prototype_policy import PrototypePolicy, has_prototypes
from protorail_jax.model.features import WINDOW_HOURS
from protorail_jax.policy import Policy, is_warm
from protorail_jax.report import summary
from protorail_jax.report.backtested import Backtested
from protorail_jax.report.prototype_plot import Panel, sample
from protorail_jax.telemetry.trace import Trace


class Group(NamedTuple):
    """A prototype, and the VMs that are nearest to it in the last hour of the test."""

    prototype: Prototype
    panel: Panel
    rate: float  # of those VMs, weighted by vCPUs, before caution; NaN without any
    vms: np.ndarray  # their indices


def _week_before(fleet: Fleet, vms: np.ndarray, hour: int) -> np.ndarray:
    """[N, W], NaN where a VM had no row."""
    hours = np.arange(hour - WINDOW_HOURS, hour)
    cells = np.ix_(vms, np.maximum(hours, 0))
    return np.where(fleet.live[cells] & (hours >= 0), fleet.cpu[cells], np.nan)


def _assessed(
    policy: PrototypePolicy, parameters: Tree, fleet: Fleet, hours: np.ndarray, max_cluster_vms: int
) -> tuple[np.ndarray, np.ndarray]:
    """A large fleet goes cluster by cluster: that bounds memory, and gives VMs the replay's neighbours."""
    vms, one_seed = len(fleet.live), jax.tree.map(lambda leaf: leaf[None], parameters)
    rate, prototype = np.zeros((len(hours), vms), np.float32), np.zeros((len(hours), vms), int)
    for members in split_clusters(fleet, max_cluster_vms) if vms > max_cluster_vms else [np.arange(vms)]:
        count = len(members)
        # Staggered, unlike `cluster_fleet`: an unplanned replay has mostly compiled that size already.
        cluster = fleet if count == vms else padded_fleet(fleet, members, staggered(round_size(count)))
        own = explain(policy.encoder, policy.head, one_seed, cluster, hours)
        rate[:, members], prototype[:, members] = own.rate[0, :, :count], own.prototype[0, :, :count]
    return rate, prototype


def groups_of(
    policy: Policy,
    parameters: Tree,
    prototypes: Sequence[Prototype],
    trace: Trace,
    last_hour: int,
    max_cluster_vms: int,
) -> list[Group]:
    """The largest first. A VM that is too new to be rated belongs to none. `parameters` are one seed's."""
    if not has_prototypes(policy):
        return []
    fleet, day = trace.fleet, np.arange(last_hour + 1 - HOURS_PER_DAY, last_hour + 1)
    rated = fleet.live[:, day].T & (policy.options.new_vm_priors | is_warm(fleet, day, WINDOW_HOURS))
    rates, nearest = _assessed(policy, parameters, fleet, day, max_cluster_vms)
    nearest = np.where(rated, nearest, -1)
    groups = []
    for prototype in prototypes:
        # VMs pass from one prototype to another in a day, so the band is taken at the exemplar's time of day.
        exemplar_hour = (np.datetime64(prototype.until.removesuffix("Z"), "h") - trace.start).astype(int)
        step = (exemplar_hour - day[0]) % HOURS_PER_DAY
        alike, vms = (np.flatnonzero(nearest[at] == prototype.slot) for at in (step, -1))
        rate = np.average(rates[-1, vms], weights=fleet.vcpus[vms, last_hour]) if len(vms) else np.nan
        exemplar, weeks = np.array(prototype.trajectory, float), _week_before(fleet, sample(alike), day[step])
        panel = Panel(prototype.name, exemplar, f"VM {prototype.vm_id}", weeks, len(vms))
        groups.append(Group(prototype, panel, float(rate), vms))
    return sorted(groups, key=lambda group: -group.panel.member_count)


def vm_columns(run: Backtested, groups: list[Group]) -> dict[str, Any]:
    """Each VM that ran in the test, by column: that keeps the JSON of a large fleet small."""
    trace, hours, placements = run.trace, summary.tested_hours(run), run.backtest.placements
    assert placements is not None
    vms = np.flatnonzero(trace.fleet.live[:, hours].any(axis=1))
    live, cpu, vcpus = (
        series[np.ix_(vms, hours)] for series in (trace.fleet.live, trace.fleet.cpu, trace.fleet.vcpus)
    )
    ids = [trace.vm_ids[vm] for vm in vms]
    rate = placements.groupby("vm_id", sort=False)["rate"].mean()[ids].to_numpy()
    last_vcpus = vcpus[np.arange(len(vms)), last_live(live)]
    prototype = np.full(len(trace.vm_ids), -1)
    for index, group in enumerate(groups):
        prototype[group.vms] = index

    def rounded(values: np.ndarray, decimals: int) -> list[float]:
        return np.round(values.astype(float), decimals).tolist()

    return {
        "id": ids,
        "service": {"names": trace.services, "index": trace.fleet.service[vms].tolist()},
        "prototype": {"names": [group.prototype.name for group in groups], "index": prototype[vms].tolist()},
        "vcpus": rounded(last_vcpus, 2),
        "mean": rounded(100 * cpu.sum(axis=1) / live.sum(axis=1), 1),
        "highest": rounded(100 * cpu.max(axis=1), 1),
        "rate": rounded(100 * rate, 1),
        "saved": rounded((1 - rate) * last_vcpus, 2),
    }
