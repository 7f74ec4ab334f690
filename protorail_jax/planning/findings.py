"""A plan as tables: each host before and after, and the placement."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from protorail_jax.planner.consolidation import failover, keeping, rules
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS, shares_of, totals, window
from protorail_jax.planning import demand, memory
from protorail_jax.planning.estate import Estate
from protorail_jax.planning.hosts import PRICES

PEAK_HOURS, PEAK_VMS = 5, 3  # a host's busiest hours, and the VMs named for them
NEARLY, MOST_PEAK_VMS = 0.9, 8  # a VM that adds nearly as much as the last of those is named too
_GIVEN = ("cluster", "cpus", "memory_gb", "cores", "threads_per_core", "capacity", "relative_speed", "state")
_IF_GIVEN = (
    "sockets",
    "core_mhz",
    "speed",
    "reserved_cores",
    "reserved_memory_gb",
    "memory_tier_gb",
    "groups",
)


def keep_of(layout: Layout) -> np.ndarray:
    """[H] A cluster that falls short of the goal keeps every host in service."""
    cluster = layout.cluster
    short = rules.broken(layout) or (layout.risk() > cluster.goal.risk and (cluster.vms.host >= 0).any())
    keep = None if short else keeping.kept(layout, failover.MOST_LOSSES)
    return layout.used | cluster.hosts.usable if keep is None else keep


def hot_hours(
    estate: Estate, cluster: Cluster, host: np.ndarray, end: int, hours: int
) -> tuple[np.ndarray, np.ndarray]:
    """[H] the hot hours among the `hours` before `end` with VMs at [V] `host`, and the hours that count."""
    fleet, names = estate.trace.fleet, pd.Index(cluster.hosts.name)
    agents = estate.vms[(estate.vms["role"] == "agent") & estate.vms["host"].isin(names)]
    vms, everyone = (
        pd.concat([estate.vms.loc[cluster.vms.name], agents]),
        np.append(host, names.get_indexer(agents["host"])),
    )
    cpu, vcpus, live = (
        window(each, vms["row"].to_numpy(), end, hours)
        for each in (shares_of(fleet), fleet.vcpus, fleet.live)
    )
    cpu *= (vcpus * demand.measured_speeds(estate.trace, vms, estate.hosts, end, hours))[..., None]
    hot = (
        totals(cpu, everyone, len(names)).max(axis=2)
        > (cluster.goal.hot_threshold * cluster.hosts.capacity)[:, None]
    )
    counts = totals(live[: len(host)], host, len(names)) > 0
    return (hot & counts).sum(axis=1), counts.sum(axis=1)


def hot_totals(
    estate: Estate, placed: Iterable[tuple[Cluster, np.ndarray]], end: int, hours: int
) -> dict[str, float]:
    """`hot_hours` over all hosts of the clusters, each with its [V] hosts, as plan.json has them."""
    hot, counted = np.hstack([hot_hours(estate, *each, end, hours) for each in placed]).sum(axis=1)
    return {"hot_host_hours": int(hot), "host_hours": int(counted), "hot_rate": float(hot / max(counted, 1))}


def hours_out_of_memory(estate: Estate, layout: Layout, end: int, hours: int) -> int:
    """The host-hours before `end` in which the VMs, each holding for a day what it touched, would not fit."""
    hosts, vms = layout.cluster.hosts, estate.vms.loc[layout.cluster.vms.name]
    held = totals(memory.held_for_a_day(estate.trace, vms, end, hours), layout.host, len(hosts.name))
    return int((held > (hosts.memory_gb + hosts.tier_gb - hosts.own_memory_gb)[:, None] + 1e-3).sum())


def behind_peaks(layout: Layout, host: int) -> str:
    cluster, vms = layout.cluster, np.flatnonzero(layout.host == host)
    load = np.where(np.isfinite(cluster.usage.age), layout.load[host], 0)
    hours = np.argsort(-load.max(axis=0), kind="stable")[:PEAK_HOURS]
    use = cluster.usage.cores[vms][:, load.argmax(axis=0)[hours], hours].sum(axis=1)
    order = np.argsort(-use, kind="stable")[: np.count_nonzero(use > 0)]
    shares = use[order] / use.sum()
    named = min(int((shares >= NEARLY * shares[:PEAK_VMS].min(initial=1)).sum()), MOST_PEAK_VMS)
    parts = [
        f"{cluster.vms.name[vms[vm]]} ({share:.0%})" for vm, share in zip(order[:named], shares, strict=False)
    ]
    return "; ".join(
        parts + [f"{len(order) - named:,} more ({shares[named:].sum():.0%})"] * (len(order) > named)
    )


def _state(layout: Layout, on: np.ndarray, when: str) -> dict[str, np.ndarray]:
    """At today's load, without the growth. The hosts that are [H] `on` carry their agents."""
    cluster, seen = layout.cluster, np.isfinite(layout.cluster.usage.age)
    hosts, peaks = cluster.hosts, layout.load.max(axis=1)
    memory_gb = totals(cluster.vms.memory_gb, layout.host, len(on)) + hosts.own_memory_gb
    odds = cluster.usage.odds(peaks, cluster.goal.hot_threshold * hosts.capacity)
    return {
        f"risk_{when}": (layout.running > 0) * odds,
        f"vms_{when}": layout.vms,
        f"running_{when}": layout.running,
        f"memory_{when}": on * memory_gb / hosts.memory_gb,
        f"peak_{when}": on * peaks[:, seen].max(axis=1).clip(0) / hosts.capacity,
        f"mean_{when}": on * layout.load[..., seen].mean(axis=(1, 2)).clip(0) / hosts.capacity,
    }


def _cluster_hosts(
    estate: Estate, after: Layout, keep: np.ndarray, unresized: Cluster | None
) -> pd.DataFrame:
    cluster = after.cluster
    before = Layout(unresized or cluster, cluster.vms.host)
    hot, hours = hot_hours(estate, cluster, before.host, estate.hours, WINDOW_HOURS)
    columns = {
        "keep": keep,
        **_state(before, before.used | cluster.hosts.usable, "before"),
        **_state(after, keep, "after"),
    }
    table = pd.DataFrame(columns, pd.Index(cluster.hosts.name, dtype=str, name="host"))
    table = table.assign(risk_grown=after.odds(), hot_hours_seen=hot, hours_seen=hours)
    if estate.trace.fleet.mem.any():
        held = memory.measured_gb(
            estate.trace, estate.trace.fleet.mem, estate.vms.loc[cluster.vms.name], estate.hours
        )
        for when, layout in (("before", before), ("after", after)):
            table[f"memory_used_{when}"] = (
                totals(held, layout.host, len(keep)).max(axis=1) / cluster.hosts.memory_gb
            )
    table["peak_vms"] = [behind_peaks(before, host) for host in range(len(table))]
    table["peak_vms_after"] = [behind_peaks(after, host) for host in range(len(table))]
    if not estate.is_new:
        return table
    return table.join(estate.hosts.iloc[[0] * len(table)].set_axis(table.index).assign(cluster=cluster.name))[
        keep
    ]


def hosts_table(
    estate: Estate,
    layouts: Sequence[Layout],
    keeps: Sequence[np.ndarray],
    unresized: Sequence[Cluster | None] = (),
) -> pd.DataFrame:
    """The rows of hosts.csv. With new sizes, today's figures are of the `unresized` clusters."""
    table = pd.concat(
        _cluster_hosts(estate, *each) for each in itertools.zip_longest(layouts, keeps, unresized)
    )
    found = [name for name in table if name not in estate.hosts]
    if not estate.is_new:  # a cluster with no known VM may only be missing from the inputs, so it stays
        empty = dict.fromkeys(table, 0) | {
            "keep": estate.hosts["state"] == "up",
            "peak_vms": "",
            "peak_vms_after": "",
        }
        table = table.reindex(estate.hosts.index).fillna(empty).astype(table.dtypes).join(estate.hosts)
        left = estate.vms["host"][estate.vms["left_behind"]].value_counts().reindex(table.index, fill_value=0)
        table[["vms_before", "vms_after"]] += left.to_numpy()[:, None]
        table["keep"] |= left > 0
    cases = [table["state"] != "up", ~table["keep"], table["running_after"] == 0]
    table = table.assign(
        role=np.select(cases, [table["state"], "freed", "spare"], "in use"),
        keep=np.where(table["keep"], "yes", "no"),
        maintenance=np.where(table["state"] == "maintenance", "yes", "no"),
        groups=table["groups"].map(";".join),
    )
    given = [name for name in _IF_GIVEN if table[name].dropna().astype(bool).any()]
    order = ["keep", "risk_before", "risk_after", "role", *_GIVEN[:3], *found, *_GIVEN[3:], "maintenance"]
    order += ["licensed_cores"]
    return table[[*dict.fromkeys(order), *PRICES, *given, "cpu_usage_percent"]].round(6).reset_index()


def load_table(
    estate: Estate, layouts: Sequence[Layout], unresized: Sequence[Cluster | None]
) -> pd.DataFrame:
    """The rows of load.csv: the hourly peaks of each host that has VMs, as shares of its capacity."""
    parts = []
    for after, today in zip(layouts, unresized, strict=True):
        cluster, before = after.cluster, Layout(today or after.cluster, after.cluster.vms.host)
        seen, shown = np.isfinite(cluster.usage.age), before.used | after.used
        hours = pd.to_datetime(
            estate.trace.timestamps(estate.hours - WINDOW_HOURS + np.flatnonzero(seen)), utc=True
        )
        shares = {
            when: (each.used[:, None] * each.load.max(axis=1).clip(0) / cluster.hosts.capacity[:, None])[
                shown
            ][:, seen].ravel()
            for when, each in (("before", before), ("after", after))
        }
        rows = pd.MultiIndex.from_product([cluster.hosts.name[shown], hours], names=["host", "timestamp"])
        parts.append(pd.DataFrame(shares, rows))
    return pd.concat(parts).round(4).reset_index()


def placement_table(estate: Estate, layouts: Sequence[Layout], hosts: pd.DataFrame) -> pd.DataFrame:
    """With the agents of the hosts that stay on. A VM that got no host has an empty one."""
    parts = [
        pd.DataFrame(
            {"vm_id": each.cluster.vms.name, "host": np.append(each.cluster.hosts.name, "")[each.host]}
        )
        for each in layouts
    ]
    unplanned = (estate.vms["role"] == "agent") | estate.vms["left_behind"]
    staying = estate.vms[unplanned & estate.vms["host"].isin(hosts["host"][hosts["keep"] == "yes"])]
    return (
        pd.concat([*parts, staying["host"].reset_index()]).astype(str).sort_values("vm_id", ignore_index=True)
    )


def mean_risk(hosts: pd.DataFrame, when: str) -> float | None:
    """Over the hosts that run VMs, from the rows of hosts.csv."""
    used = hosts["running_before" if when == "before" else "running_after"] > 0
    return float(hosts[f"risk_{when}"][used].mean()) if used.any() else None
