"""What an inventory tells without any usage: each host's allocation, the rules, and failover by memory."""

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import Fleet
from protorail_jax.core.notices import Notice
from protorail_jax.core.text import listed
from protorail_jax.planner.consolidation import rules
from protorail_jax.planner.consolidation.cluster import Cluster, groups_of
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planning import demand, verdict
from protorail_jax.planning.estate import Estate, Needs
from protorail_jax.planning.verdict import Facts
from protorail_jax.telemetry.trace import Trace

WHAT_TO_COLLECT = Notice(
    "There is no CPU history, so no VM is moved and no host is freed. A plan needs a week of each VM's CPU "
    "use, in samples of 15 minutes or less. Run `protorail collect` daily and plan with --estate, or give an "
    "export as --data.",
    "short_history",
)


def no_usage(source: str) -> Trace:
    """A trace of no VM, so that each is known from the inventory alone."""
    none, codes = np.zeros((0, 1), np.float32), np.zeros(0, np.int32)
    series = dict.fromkeys(("cpu", "vcpus", "memory_gb", "mem", "net_kbps"), none)
    fleet = Fleet(live=none > 0, service=codes, cluster=codes, first_hour_of_week=np.int32(0), **series)
    return Trace(fleet, (), np.datetime64("now", "h"), source)


def hosts_table(estate: Estate, needs: Needs) -> pd.DataFrame:
    """The rows of hosts.csv."""
    hosts, running = estate.hosts, estate.vms[~needs.basis.isin(demand.NO_ROOM)].groupby("host")
    sums = running[["vcpus", "memory_gb"]].sum().assign(vms=running.size()).reindex(hosts.index, fill_value=0)
    table = hosts[["cluster", "state", "cores", "threads_per_core", "memory_gb"]].assign(
        keep="yes",
        running_before=sums["vms"],
        vcpus=sums["vcpus"],
        vcpus_per_core=sums["vcpus"] / hosts["cores"],
        memory_before=(sums["memory_gb"] + hosts["reserved_memory_gb"]) / hosts["memory_gb"],
    )
    return table.round(6).reset_index()


def totals(hosts: pd.DataFrame) -> Facts:
    """From the rows of hosts.csv: what all VMs have, over what the hosts in service have."""
    size = hosts[hosts["state"] == "up"][["cores", "memory_gb"]].sum().clip(lower=1)
    return {
        "vcpus_per_core": float(hosts["vcpus"].sum() / size["cores"]),
        "memory": float((hosts["memory_before"] * hosts["memory_gb"]).sum() / size["memory_gb"]),
    }


def _broken_rules(layout: Layout) -> list[str]:
    cluster, vms, host = layout.cluster, layout.cluster.vms, layout.host
    found = list(filter(None, [rules.fault(cluster)]))
    for name, members in cluster.apart_groups.items():
        shares_a_host = pd.Index(host[members]).duplicated(keep=False) & (host[members] >= 0)
        if sharing := listed(vms.name[members][shares_a_host]):
            found.append(f"Anti-affinity {name!r} keeps {sharing} apart, but they share a host.")
    for name, members in groups_of(vms.affinity).items():
        if len(set(host[members])) > 1:
            found.append(f"Affinity {name!r} ties {listed(vms.name[members])} together, but they are apart.")
    if barred := listed(vms.name[(host >= 0) & vms.runs & ~cluster.can_run[cluster.unit_of, host]]):
        found.append(f"On a host that is out of service, too small or not allowed: {barred}.")
    if overfull := listed(cluster.hosts.name[layout.overfull]):
        found.append(f"Over the limit of memory or reservations: {overfull}.")
    return found


def facts_of(cluster: Cluster) -> Facts:
    """Of today's placement. A restart is held to memory, sizes and rules, since the CPU use is not known."""
    layout = Layout(cluster, cluster.vms.host)
    loss = verdict.failover_facts(layout, np.ones(len(cluster.line), bool))
    return {
        "name": cluster.name,
        "vms": len(layout.host),
        "broken_rules": _broken_rules(layout),
        "failover_before": loss and {name: loss[name] for name in ("fits", "lost", "stranded", "proved")},
    }
