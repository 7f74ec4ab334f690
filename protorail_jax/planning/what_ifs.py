"""What a plan saves, what limits it, and what growth or other hosts would need."""

import numpy as np
import pandas as pd

from protorail_jax.planner.consolidation import rules, what_if
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planning.estate import host_table
from protorail_jax.planning.hosts import PRICES
from protorail_jax.planning.verdict import Facts

GROWTHS = (0.1, 0.25, 0.5)
HOURS_PER_YEAR = 8760


def kilowatt_hours(hosts: pd.DataFrame, load: pd.Series | float) -> float | None:
    """In a year, on a straight line from idle to full; None unless every host has both figures."""
    watts = hosts["watts_idle"] + (hosts["watts_full"] - hosts["watts_idle"]) * np.minimum(load, 1)
    return None if watts.isna().any() else float(watts.sum() * HOURS_PER_YEAR / 1000)


def savings(hosts: pd.DataFrame) -> Facts:
    """If the freed hosts are switched off. From the rows of hosts.csv."""
    on = hosts[(hosts["state"] == "up") | (hosts["vms_before"] > 0)]
    kept, cost = on[on["role"] != "freed"], on["cost_per_year"][on["role"] == "freed"]
    before, after = kilowatt_hours(on, on["mean_before"]), kilowatt_hours(kept, kept["mean_after"])
    return {
        "cost_per_year": float(cost.sum()) if len(cost) and cost.notna().all() else None,
        "kwh_per_year": before - after if len(cost) and before is not None and after is not None else None,
    }


def _host_type(layout: Layout, one: pd.DataFrame) -> Facts:
    cluster, kind = layout.cluster, one.iloc[0]
    count = what_if.hosts_of_a_kind(cluster, host_table(one, layout.load.shape[1]))
    cores = cluster.usage.cores[..., np.isfinite(cluster.usage.age)].mean(axis=(1, 2)).sum()
    kwh = kilowatt_hours(one[list(PRICES)], float(cores) / count / kind["capacity"]) if count else None
    return {
        "name": kind.name,
        **{name: float(kind[name]) for name in ("cpus", "capacity", "memory_gb")},
        "hosts": count,
        "cost_per_year": count * kind["cost_per_year"] if count and pd.notna(kind["cost_per_year"]) else None,
        "kwh_per_year": count * kwh if count and kwh is not None else None,
    }


def what_ifs(
    plan: tuple[Layout, np.ndarray], kinds: pd.DataFrame | None, new_vm: tuple[float, float] | None, own: bool
) -> Facts:
    """For a cluster's layout and its [H] hosts to keep.

    Args:
        plan: those two.
        kinds: the hosts of --host_types.
        new_vm: the vCPUs and GiB of --new_vm.
        own: false for a new cluster, whose further hosts do not exist.
    """
    (layout, keep), cluster = plan, plan[0].cluster
    vms, goal, sound = cluster.vms, cluster.goal, not rules.broken(layout)
    limit, by_cpu = ("rules", 0) if rules.fault(cluster) else what_if.limit(layout, keep)
    # With a spare, the headroom may be used once it is lost.
    shares = (
        max(by_cpu - goal.spare_hosts, 1) * max(1, 1 - goal.memory_headroom),
        by_cpu * (1 - goal.memory_headroom),
    )
    memory = (
        vms.memory_gb.sum() * (1 + goal.growth) / max(min(shares), 1e-9) + cluster.hosts.own_memory_gb.max()
    )
    usual = vms.runs if vms.runs.any() else ~vms.runs
    size = new_vm or tuple(
        float(np.quantile(each[usual], 0.5, method="higher")) for each in (vms.vcpus, vms.memory_gb)
    )
    needs = {share: what_if.with_growth(layout, share) for share in GROWTHS if share > goal.growth}
    return {
        "limit": limit,
        "with_more_memory": {"hosts": by_cpu, "memory_gb": float(np.ceil(memory))}
        if limit == "memory"
        else None,
        "growth": [
            {"growth": share, "hosts": need and need[0], "to_buy": need and need[1] if own else None}
            for share, need in needs.items()
        ],
        "new_vms": {
            "vcpus": size[0],
            "memory_gb": size[1],
            "on_kept_hosts": sound * what_if.room_for(layout, keep, *size),
            "on_all_hosts": sound * what_if.room_for(layout, cluster.hosts.usable, *size) if own else None,
        },
        "host_types": []
        if kinds is None
        else [_host_type(layout, kinds.loc[[name]]) for name in kinds.index],
    }
