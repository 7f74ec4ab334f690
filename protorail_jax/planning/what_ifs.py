"""What limits a cluster's plan, and what growth, more VMs or memory by use would need."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from protorail_jax.planner.consolidation import bounds, keeping, newcomers, rules, what_if
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planning import refresh
from protorail_jax.planning.options import PlanOptions, WhatIfOptions
from protorail_jax.planning.verdict import Facts

GROWTHS = (0.1, 0.25, 0.5)


class Question(NamedTuple):
    """One cluster with its plan."""

    asked: Cluster  # under the user's own goal, which the plan's may be looser than
    layout: Layout
    keep: np.ndarray  # [H]
    measure: str  # of its hosts' `cost`: hosts, cores or cost


def _objective(question: Question) -> Facts | None:
    cluster = question.asked
    if not cluster.goal.frees or rules.fault(cluster):
        return None
    kept, least = keeping.price_of(cluster, question.keep), bounds.least_cost(cluster)
    if least is not None:
        least = min(kept, least if question.measure == "cost" else math.ceil(least - 1e-6))
    return {"measure": question.measure, "kept": kept, "lower_bound": least}


def _new_vms(question: Question, size: tuple[float, float] | None, own_hosts: bool) -> Facts:
    cluster, vms = question.asked, question.asked.vms
    usual = vms.runs if vms.runs.any() else ~vms.runs
    vcpus, memory_gb = size or (
        float(np.quantile(each[usual], 0.5, method="higher")) for each in (vms.vcpus, vms.memory_gb)
    )
    layout = Layout(cluster, question.layout.host)

    def hosts_for(keep: np.ndarray) -> np.ndarray:
        return (
            np.zeros(0, int) if rules.broken(layout) else newcomers.hosts_for(layout, keep, vcpus, memory_gb)
        )

    on_all = on_kept = hosts_for(question.keep)
    if own_hosts and (cluster.hosts.usable & ~question.keep).any():
        on_all = max(on_kept, hosts_for(cluster.hosts.usable), key=len)
    return {
        "vcpus": vcpus,
        "memory_gb": memory_gb,
        "on_kept_hosts": len(on_kept),
        "on_all_hosts": len(on_all) if own_hosts else None,
        "hosts": list(cluster.hosts.name[on_kept]),
    }


def _hosts_by_use(cluster: Cluster, options: PlanOptions, limit: str) -> int | None:
    """What a plan by size does not show. None where that would be no different."""
    by_use = cluster.with_goal(memory_risk=options.memory_risk, frees=True)
    if options.memory == "used" or options.memory_headroom < 0 or limit == "cpu" or not by_use.limits.by_use:
        return None
    keep = what_if.needed(by_use)
    return None if keep is None else int(keep.sum())


def what_ifs(
    question: Question,
    options: PlanOptions,
    asked: WhatIfOptions,
    kinds: pd.DataFrame | None,
    own_hosts: bool,
) -> Facts:
    """The answers for one cluster.

    Args:
        kinds: the hosts of --host_types.
        own_hosts: false for a new cluster, whose further hosts do not exist.
    """
    cluster = question.asked
    limit, more = ("rules", None) if rules.fault(cluster) else what_if.limit(question.layout, question.keep)
    freeing, grown = cluster.with_goal(frees=True), cluster.goal.growth
    shares = sorted({share for share in (*GROWTHS, grown) if share and share >= grown})
    needs = {share: what_if.with_growth(freeing, share) for share in shares}
    return {
        "objective": _objective(question),
        "limit": limit,
        "with_more_memory": more and {"hosts": more[0], "memory_gb": more[1]},
        "hosts_by_use": _hosts_by_use(cluster, options, limit),
        "growth": [
            {"growth": share, "hosts": need and need[0], "to_buy": need and need[1] if own_hosts else None}
            for share, need in needs.items()
        ],
        "new_vms": _new_vms(question, asked.new_vm_size(), own_hosts),
        **refresh.host_types(cluster, kinds, asked, options.kwh_price),
    }
