"""How the same plan would have fared, had it been made a week earlier."""

import dataclasses

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.core.spreading import Spread
from protorail_jax.planner.consolidation import search
from protorail_jax.planning import findings
from protorail_jax.planning.estate import Estate, clusters_of, needs_of
from protorail_jax.planning.options import PlanOptions
from protorail_jax.planning.verdict import Facts
from protorail_jax.planning.vms import latest


def evidence(estate: Estate, options: PlanOptions, spread: Spread = map) -> Facts:
    """Plans from today's placement with the usage up to a week ago, and replays that week on the result."""
    fleet, end = estate.trace.fleet, estate.hours - HOURS_PER_WEEK
    if end < HOURS_PER_WEEK:
        return {"missing": "It takes 14 days of data."}
    rows, live = estate.vms["row"].to_numpy(), fleet.live[:, :end]
    ran = (rows >= 0) & live[rows].any(axis=1)
    if not ran.any():
        return {"missing": "None of today's VMs ran a week ago."}
    later = (rows >= 0) & ~ran
    vcpus = np.where(ran, latest(fleet.vcpus[:, :end], live)[rows], estate.vms["vcpus"])
    then = dataclasses.replace(estate, vms=estate.vms.assign(vcpus=vcpus)[~later], advice=())
    try:
        clusters = clusters_of(then, needs_of(then, options, end), options)
        layouts = [outcome.layout for outcome in search.plans(clusters, options.max_moves, spread)]
    except InputError as error:
        return {"missing": f"No plan was possible then. {error}"}
    hosts = findings.hosts_table(then, layouts, list(map(findings.keep_of, layouts)))
    moved = (findings.hot_hours(then, each.cluster, each.host, HOURS_PER_WEEK) for each in layouts)
    unmoved = (findings.hot_hours(then, each, each.vms.host, HOURS_PER_WEEK) for each in clusters)
    (hot, hours), (hot_unmoved, hours_unmoved) = (
        np.hstack(list(each)).sum(axis=1) for each in (moved, unmoved)
    )
    return {
        "planned_at": f"{estate.trace.timestamps(end)}Z",
        "hosts_kept": int((hosts["keep"] == "yes").sum()),
        "hosts_freed": int((hosts["role"] == "freed").sum()),
        "expected": findings.mean_risk(hosts, "after") or 0.0,
        "hot_host_hours": int(hot),
        "host_hours": int(hours),
        "hot_rate": float(hot / max(hours, 1)),
        "hot_rate_unmoved": float(hot_unmoved / hours_unmoved) if hours_unmoved else None,
        "vms_left_out": int(later.sum()),
    }
