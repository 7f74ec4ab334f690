"""Warnings about a plan's input, and about hosts that its mean risk hides."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from protorail_jax.core.notices import Notice
from protorail_jax.core.text import percent
from protorail_jax.deploy.plan import findings
from protorail_jax.deploy.plan.estate import Estate
from protorail_jax.planner.consolidation.cluster import listed
from protorail_jax.planner.consolidation.layout import Layout

FAR_OVER = 5  # times the budget


def _of_hosts(estate: Estate, hosts: pd.DataFrame) -> Iterator[Notice]:
    trace, vms = estate.trace, estate.vms
    last_host = pd.Series(trace.hosts or "", trace.vm_ids).drop(vms.index, errors="ignore")
    if len(silent := last_host[last_host.isin(hosts.index.difference(vms["host"]))]):
        yield Notice(
            f"Taken for empty, since all their VMs have been silent for a day: {listed(silent.unique())}. "
            f"If only the monitoring is down, list {listed(silent.index.values)} in --inventory.",
            "missing_vms",
        )
    if 1 < len(names := hosts.index[hosts["cluster"] == ""]) < len(hosts) and (vms["cluster"] == "").any():
        yield Notice(
            f"No cluster is given for {listed(names.values)}, so VMs may move among them; fill it in.",
            "missing_vms",
        )
    if hosts["cost_per_year"].gt(0).nunique() > 1:
        yield Notice("Some hosts have no cost_per_year, so their clusters are planned for the fewest hosts.")


def of_estate(estate: Estate) -> list[Notice]:
    vms, doubts = estate.vms, list[Notice]()
    if len(names := vms.index[vms["memory_gb"] == 0]):
        text = (
            f"Memory is unknown for {listed(names.values)}, and takes no room; give memory_gb in --inventory."
        )
        doubts.append(Notice(text, "missing_vms"))
    if estate.hosts is not None and len(names := vms.index[vms["host"] == ""]):
        text = (
            f"No host is known for {listed(names.values)}. The plan gives each one, but no script moves them"
        )
        doubts.append(Notice(f"{text}; see that none runs on a host that you switch off.", "missing_vms"))
    if len(names := vms.index[~vms["measured"]]):
        doubts.append(
            Notice(f"Stopped, or silent for a day, so counted at full size: {listed(names.values)}.")
        )
    for column in ("anti_affinity", "affinity"):
        members = Counter(name for groups in vms[column] for name in groups)
        if lone := sorted(name for name, count in members.items() if count == 1):
            doubts.append(Notice(f"A group of one VM has no effect; check the {column} {listed(lone)}."))
    return doubts if estate.hosts is None else [*doubts, *_of_hosts(estate, estate.hosts)]


def of_layout(layout: Layout) -> list[str]:
    """A mean over many hosts can be within the budget while one of them is hot every day."""
    cluster, odds = layout.cluster, layout.avoidable()
    hosts = np.argsort(-odds, kind="stable")[: (odds > FAR_OVER * cluster.goal.risk).sum()]
    if not len(hosts) or layout.risk() > cluster.goal.risk:
        return []
    return [
        f"The budget holds on average, but {listed(cluster.hosts.name[hosts])} will be hot in up to "
        f"{percent(layout.odds()[hosts].max(), 2)} of hours, from {findings.behind_peaks(layout, hosts[0])}. "
        "A lower --risk spreads the load."
    ]
