"""Whether a cluster's plan meets the goal: what a failure does, where it falls short, and the remedy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from protorail_jax.core.notices import Notice
from protorail_jax.core.text import counted, listed, percent
from protorail_jax.planner.consolidation import failover, rules, what_if
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.search import Outcome
from protorail_jax.planning import findings

Facts = dict[str, Any]  # as in plan.json
FAR_OVER = 5  # times the budget


def _after_losses(now: failover.Occupancy, after: failover.Restarts) -> Facts:
    """The worst loss: the first that strands a VM, or else the one that overloads the survivors most."""
    cluster, seen, loads = now.cluster, np.isfinite(now.cluster.usage.age), []
    fits = not after.stranded.any()
    for loss in range(min(len(after.lost), max(failover.FEW_LOSSES, len(cluster.line))) if fits else 0):
        running, peaks = failover.peaks_after(now, after, loss)
        hot = cluster.usage.odds(peaks[running], cluster.line[running]).mean()
        peak = (peaks[running][:, seen] / cluster.full[running, None]).max()
        loads.append((failover.overload(cluster, running, peaks), float(hot), float(peak)))
    worst = loads.index(max(loads)) if fits else int(after.stranded.any(axis=1).argmax())
    stranded = np.isin(cluster.unit_of, after.unit[worst, after.stranded[worst]]) & cluster.vms.runs
    return {
        "fits": fits,
        "lost": list(cluster.hosts.name[after.lost[worst]]),
        "stranded": list(cluster.vms.name[stranded]),
        **dict(zip(("overload", "risk", "peak"), loads[worst] if fits else (None,) * 3, strict=True)),
    }


def failover_facts(layout: Layout, keep: np.ndarray) -> Facts | None:
    """With each VM restarted where it adds least risk, and under `by_free_memory` as HA does it."""
    cluster = layout.cluster
    keep = keep & (cluster.hosts.usable | layout.used)
    if not cluster.goal.spare_hosts or (layout.where < 0).any() or not layout.running.any():
        return None
    now = failover.Occupancy.of(layout)
    lost = failover.losses(now, keep, failover.MOST_LOSSES)
    after, proved = failover.restarts(now, keep, lost)
    by_memory = failover.greedy_restarts(
        now, keep, lost[: max(failover.FEW_LOSSES, keep.sum())], "most_memory"
    )
    return _after_losses(now, after) | {
        "proved": proved,
        "losses_tried": len(lost),
        "losses": math.comb(int(keep.sum()), cluster.goal.spare_hosts),
        "by_free_memory": _after_losses(now, by_memory),
    }


def _failover_shortfalls(layout: Layout, keep: np.ndarray, facts: Facts | None, grown: str) -> Iterator[str]:
    cluster, goal = layout.cluster, layout.cluster.goal
    spare = counted(goal.spare_hosts, "spare host")
    if facts and not facts["fits"]:
        outcome = "memory, size or a rule leaves" if facts["proved"] else "the search found"
        yield (
            f"After the loss of {listed(facts['lost'])}, {outcome} no host for {listed(facts['stranded'])} "
            f"(--spare_hosts={goal.spare_hosts})."
        )
    elif facts and facts["overload"] > goal.failover_risk:
        yield (
            f"After the loss of {listed(facts['lost'])}{grown}, the others would pass their full capacity in "
            f"{percent(facts['overload'], 2)} of their hours, over --failover_risk={goal.failover_risk:g}."
        )
    elif (short := failover.short_in_all(cluster, keep)).max() > 0 and not layout.overfull.any():
        limit = cluster.limits.names[short.argmax()]
        yield f"With {spare}, there is too little room for {limit}{grown}."
    elif goal.spare_hosts and failover.pooled_overload(cluster, keep) > goal.failover_risk:
        yield f"With {spare}, the load{grown} would pass all the capacity that is left."


def _shortfalls(outcome: Outcome, keep: np.ndarray, after_loss: Facts | None) -> Iterator[str]:
    layout, cluster, goal = outcome.layout, outcome.layout.cluster, outcome.layout.cluster.goal
    grown = f" after {percent(goal.growth)} growth" * (goal.growth > 0)
    if units := list(rules.misplaced(layout)):
        yield f"Still against a rule: {listed(cluster.vms.name[np.isin(cluster.unit_of, units)])}."
    for limit in dict.fromkeys(cluster.limits.names):
        if (over := layout.past_limits[:, np.array(cluster.limits.names) == limit].any(axis=1)).any():
            yield f"Still over the limit of {limit}: {listed(cluster.hosts.name[over])}."
    if outcome.obstacle:
        yield outcome.obstacle
    if layout.risk() > goal.risk:
        host = int(layout.avoidable().argmax())
        yield (
            f"The risk{grown} stays at {percent(layout.risk(), 2)}, over the budget of "
            f"{percent(goal.risk)}. It is highest on {cluster.hosts.name[host]!r}, from "
            f"{findings.behind_peaks(layout, host)}."
        )
    yield from _failover_shortfalls(layout, keep, after_loss, grown)


def _remedy(layout: Layout, limited: bool) -> str:
    cluster = layout.cluster
    if (needed := what_if.with_growth(cluster, cluster.goal.growth)) is None:
        return "More hosts like the largest gave no plan either; loosen the rules, or use larger hosts."
    if not needed[1]:
        return "Raise --max_moves." if limited else "One more host would give the moves room to mend that."
    like = what_if.largest_host(cluster)
    size = f"{like.cpus[0]:g} threads and {like.memory_gb[0]:,.0f} GiB"
    return f"Adding {counted(needed[1], 'host')} like {like.name[0]!r}, of {size}, would mend that."


def verdict(outcome: Outcome, keep: np.ndarray, limited: bool, unresized: Cluster | None = None) -> Facts:
    """Of one cluster.

    Args:
        keep: [H] the hosts that are not freed.
        limited: whether --max_moves bounded the plan.
        unresized: the cluster at today's sizes, if the plan is for others.
    """
    layout, cluster = outcome.layout, outcome.layout.cluster
    after_loss = failover_facts(layout, keep)
    if (shortfalls := list(_shortfalls(outcome, keep, after_loss))) and not rules.fault(cluster):
        shortfalls.append(_remedy(layout, limited))
    return {
        "name": cluster.name,
        "vms": len(layout.host),
        "hosts_kept": int(keep.sum()),
        "shortfall": " ".join(shortfalls) or None,
        "hot_alone": list(cluster.vms.name[cluster.hot_alone[cluster.unit_of] > 0]),
        "failover_before": failover_facts(Layout(unresized or cluster, cluster.vms.host), np.ones_like(keep)),
        "failover": after_loss,
    }


def notices_of(layout: Layout, facts: Facts) -> Iterator[Notice]:
    cluster, odds = layout.cluster, layout.avoidable()
    where = f"Cluster {cluster.name!r}: " * bool(cluster.name)
    if facts["shortfall"]:
        yield Notice(where + facts["shortfall"], "blown_budget")
    if facts["hot_alone"]:
        yield Notice(
            f"{where}Over the budget even alone on a host, which more hosts cannot help: "
            f"{listed(facts['hot_alone'])}. Use a larger host, or split the work."
        )
    # A mean over many hosts can be within the budget while one of them is hot every day.
    hosts = np.argsort(-odds, kind="stable")[: (odds > FAR_OVER * cluster.goal.risk).sum()]
    if len(hosts) and layout.risk() <= cluster.goal.risk:
        yield Notice(
            f"The budget holds on average, but {listed(cluster.hosts.name[hosts])} will be hot in up to "
            f"{percent(layout.odds()[hosts].max(), 2)} of hours, from "
            f"{findings.behind_peaks(layout, hosts[0])}. A lower --risk spreads the load."
        )
