"""How plans like this one would have fared, had one been made at the start of each past week."""

import dataclasses

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK
from protorail_jax.core.notices import Notice
from protorail_jax.core.spreading import Spread
from protorail_jax.core.text import counted
from protorail_jax.evaluation.frontier import LEAST_EXPECTED
from protorail_jax.planner.consolidation import ordering, search
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planning import findings, sizes
from protorail_jax.planning.estate import Estate, clusters_of, needs_of, undercounted
from protorail_jax.planning.options import PlanOptions
from protorail_jax.planning.verdict import Facts
from protorail_jax.planning.vms import latest

_MOST_OVER = 2  # times the budget, and times its own estimate, that a plan may have been


def _as_it_was(estate: Estate, end: int) -> Estate:
    """Before the hour `end`: with the sizes of then, and without the VMs that came later."""
    fleet, rows = estate.trace.fleet, estate.vms["row"].to_numpy()
    ran = (rows >= 0) & fleet.live[rows, :end].any(axis=1)
    if not ran.any():
        raise InputError("None of today's VMs ran yet.")
    vcpus = np.where(ran, latest(fleet.vcpus[:, :end], fleet.live[:, :end])[rows], estate.vms["vcpus"])
    # A host's own count is of today's VMs, so only what it shows today carries over.
    counts = np.where(estate.hosts.index.isin(undercounted(estate).index), np.inf, np.nan)
    vms, hosts = estate.vms.assign(vcpus=vcpus)[ran | (rows < 0)], estate.hosts.assign(own_vm_count=counts)
    return dataclasses.replace(estate, vms=vms, hosts=hosts, advice=())


def starting_from(cluster: Cluster, placement: pd.Series) -> Cluster:
    """A VM that `placement` lacks starts on today's host."""
    host = pd.Index(cluster.hosts.name).get_indexer(placement.reindex(cluster.vms.name))
    return cluster.starting_at(np.where(host < 0, cluster.vms.host, host))


def _week(
    estate: Estate, options: PlanOptions, start: int, placement: pd.Series, spread: Spread
) -> tuple[Facts, pd.Series]:
    """Plans from `placement` before the hour `start`, and replays the next week on the new one."""
    then, stop = sizes.resized(_as_it_was(estate, start), options, start), start + HOURS_PER_WEEK
    clusters = clusters_of(then, needs_of(then, options, start), options)
    begun = [cluster if estate.is_new else starting_from(cluster, placement) for cluster in clusters]
    layouts = [outcome.layout for outcome in search.plans(begun, options.max_moves, spread)]
    hosts = findings.hosts_table(then, layouts, list(map(findings.keep_of, layouts)))
    moved = findings.hot_totals(then, ((each.cluster, each.host) for each in layouts), stop, HOURS_PER_WEEK)
    unmoved = findings.hot_totals(then, ((each, each.vms.host) for each in clusters), stop, HOURS_PER_WEEK)
    facts = {
        "planned_at": f"{estate.trace.timestamps(start)}Z",
        "hosts_kept": int((hosts["keep"] == "yes").sum()),
        "hosts_freed": int((hosts["role"] == "freed").sum()),
        "moves": int(sum(map(ordering.migrations, layouts))),
        "expected": findings.mean_risk(hosts, "after") or 0.0,
        **moved,
        "hot_rate_unmoved": unmoved["hot_rate"] if unmoved["host_hours"] else None,
        "vms_left_out": len(estate.vms) - len(then.vms),
    }
    if any(layout.cluster.limits.by_use for layout in layouts):
        each = (findings.hours_out_of_memory(then, layout, stop, HOURS_PER_WEEK) for layout in layouts)
        facts["hours_out_of_memory"] = sum(each)
    return facts, findings.placement_table(then, layouts, hosts).set_index("vm_id")["host"]


def of_past_weeks(estate: Estate, options: PlanOptions, spread: Spread = map) -> Facts:
    """The last week's figures, with those of all `weeks` and their `total`.

    The first plan starts from today's placement, and each later one from the plan before.
    """
    weeks, placement, missing = [], pd.Series(dtype=str), "It takes 14 days of data."
    for start in range(HOURS_PER_WEEK + estate.hours % HOURS_PER_WEEK, estate.hours, HOURS_PER_WEEK):
        try:
            facts, placement = _week(estate, options, start, placement, spread)
            weeks.append(facts)
        except InputError as error:
            weeks, missing = [], f"No plan was possible then. {error}"
    if not weeks:
        return {"missing": missing}
    hot, hours = (sum(week[name] for week in weeks) for name in ("hot_host_hours", "host_hours"))
    total = {"hot_host_hours": hot, "host_hours": hours, "hot_rate": hot / max(hours, 1)}
    return weeks[-1] | {
        "weeks": weeks,
        "total": total,
        "least_risk": LEAST_EXPECTED / max(hours, LEAST_EXPECTED),
    }


def notices_of(tried: Facts, budget: float) -> list[Notice]:
    if "missing" in tried:
        return []
    if hours := sum(week.get("hours_out_of_memory", 0) for week in tried["weeks"]):
        text = f"Tried on past weeks, hosts ran out of memory in {counted(hours, 'host-hour')}"
        notice = Notice(f"{text}; raise --memory_headroom, or plan by size.", "blown_budget")
        return [notice, *_of_hot_hours(tried, budget)]
    return _of_hot_hours(tried, budget)


def _of_hot_hours(tried: Facts, budget: float) -> list[Notice]:
    """Only the last week can be a cause, since the plans before it had less history than today's."""
    most, text = (
        _MOST_OVER * max(budget, tried["expected"]),
        "over twice as hot as it should be; allow for --growth.",
    )
    if tried["hot_rate"] > most:
        # One burst makes a few hosts hot for a few hours, and says little about the next week.
        is_burst = tried["hot_host_hours"] <= HOURS_PER_DAY
        return [Notice(f"Tried on last week, the plan was {text}", None if is_burst else "blown_budget")]
    return [Notice(f"Tried on all past weeks, the plan was {text}")] * (tried["total"]["hot_rate"] > most)
