"""The weekly routine: how the last plan has held, and leeway for the hosts that it freed."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.notices import Notice
from protorail_jax.core.text import listed, percent
from protorail_jax.planner.consolidation import what_if
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.usage import window
from protorail_jax.planning import evidence, findings
from protorail_jax.planning.estate import Estate
from protorail_jax.planning.verdict import Facts
from protorail_jax.telemetry.inventory import read_hosts, read_vm_rows

FORMAT_VERSION = 3  # of a plan's folder
REPLACED = "previous"  # in it, the plan that it was compared with and replaced
SURPRISE_FACTOR, SURPRISE_CORES = 1.25, 0.25  # by which a VM's use must pass what it was, to be named
CALM_HOURS = 6 * HOURS_PER_DAY  # a week, give or take the hour at which a plan is made
LEEWAY = 2.0  # times each budget of CPU, that a calm cluster may reach before it gets a freed host back


class Previous(NamedTuple):
    """An earlier plan, from its folder."""

    until: np.datetime64  # the end of its data
    expected: float
    placement: pd.Series  # by VM
    origins: pd.Series  # by VM that it migrated: its host before
    freed: dict[str, str]  # by it or the plans before it: each host's cluster
    folder: Path


def read(folder: Path, estate: Estate) -> Previous:
    """Where that plan was made from today's data, as on a second run, the one that it replaced."""
    try:
        plan = json.loads(files.read_text(folder / "plan.json", "previous"))
        if plan["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a later release; upgrade ProtoRAIL.")
        if not plan["data"]["days"]:
            raise InputError(f"{folder} is a report of allocation, and no plan; leave out --previous.")
        until, older = np.datetime64(plan["data"]["until"].removesuffix("Z"), "h"), plan.get("previous") or {}
        if until == estate.trace.start + estate.hours and older and (folder / REPLACED).is_dir():
            replaced = read(folder / REPLACED, estate)
            if older["until"] == f"{replaced.until.astype('datetime64[s]')}Z":
                return replaced
        placement, hosts = (
            read_vm_rows(folder / "placement.csv", "previous"),
            read_hosts(folder / "hosts.csv", "previous"),
        )
        moves = (
            read_vm_rows(folder / "moves.csv", "previous")
            if plan["moves"]
            else placement[:0].assign(from_host="")
        )
        origins = moves.groupby("vm_id")["from_host"].first()
        return Previous(
            until,
            float(plan["risk_after"]),
            placement.set_index("vm_id")["host"],
            origins[origins != ""],
            older.get("freed", {}) | dict(hosts[hosts["role"] == "freed"][["host", "cluster"]].to_numpy()),
            folder,
        )
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{folder} is not as `protorail plan` wrote it; check --previous.") from None


def keep_before_replacing(previous: Previous, out: Path) -> None:
    if previous.folder.resolve() == out.resolve():
        with files.replacing_folder(out / REPLACED) as draft:
            for name in ("plan.json", "placement.csv", "hosts.csv", "moves.csv"):
                shutil.copy2(out / name, draft)


def hours_since(previous: Previous, estate: Estate) -> int:
    """Of the data, after the earlier plan's."""
    hours = int((estate.trace.start + estate.hours - previous.until) / np.timedelta64(1, "h"))
    if hours < 0:
        raise InputError(f"--previous was made from data up to {previous.until}, later than this; check it.")
    return min(hours, estate.hours)


def _moves_made(previous: Previous, estate: Estate) -> Facts:
    now, planned = (each.reindex(previous.origins.index) for each in (estate.vms["host"], previous.placement))
    cases = {"gone": now.isna(), "made": now == planned, "not_made": now == previous.origins}
    outcome = np.select(list(cases.values()), list(cases), "elsewhere")
    return {name: list(now.index[outcome == name]) for name in ("made", "not_made", "elsewhere", "gone")}


def _hot_hours(estate: Estate, clusters: list[Cluster], hours: int) -> Facts:
    return findings.hot_totals(estate, ((each, each.vms.host) for each in clusters), estate.hours, hours)


def _surprises(estate: Estate, hours: int) -> list[Facts]:
    """The VMs whose peak or mean has passed that of the weeks before, the largest rise first."""
    fleet, rows, figures = estate.trace.fleet, estate.vms["row"].to_numpy(), {}
    spans = {"before": (estate.hours - hours,), "since": (estate.hours, hours)}
    for when, span in spans.items():
        cores = window(fleet.cpu, rows, *span) * window(fleet.vcpus, rows, *span)
        live = window(fleet.live, rows, *span).sum(axis=1)
        figures[f"peak_{when}"] = np.where(live > 0, cores.max(axis=1), np.nan)
        figures[f"mean_{when}"] = cores.sum(axis=1) / np.where(live > 0, live, np.nan)
    table = pd.DataFrame(figures, estate.vms.index, dtype=float).assign(host=estate.vms["host"])
    rise = np.maximum(
        *(table[f"{name}_since"] - SURPRISE_FACTOR * table[f"{name}_before"] for name in ("peak", "mean"))
    )
    names = rise[rise > SURPRISE_CORES].sort_values(ascending=False, kind="stable").index
    return table.loc[names].round(2).reset_index().to_dict("records")


def facts_of(previous: Previous, estate: Estate, clusters: list[Cluster]) -> Facts:
    """The hours since are replayed on its placement, which its estimate was for, and on today's."""
    hours = hours_since(previous, estate)
    planned = [evidence.starting_from(cluster, previous.placement) for cluster in clusters]
    return {
        "until": f"{previous.until.astype('datetime64[s]')}Z",
        "hours": hours,
        "moves": _moves_made(previous, estate),
        "freed": {
            host: previous.freed[host] for host in sorted(set(previous.freed) - set(estate.vms["host"]))
        },
        "expected": previous.expected,
        "as_planned": _hot_hours(estate, planned, hours) if hours else None,
        "as_today": _hot_hours(estate, clusters, hours) if hours else None,
        "surprises": _surprises(estate, hours) if hours else [],
        "new_vms": list(
            estate.vms.index[(estate.vms["row"] >= 0) & (estate.vms["role"] == "")].difference(
                previous.placement.index
            )
        ),
    }


def with_leeway(previous: Previous, estate: Estate, cluster: Cluster) -> tuple[Cluster, list[Notice]]:
    """Without its freed hosts and with looser budgets, if it was calm and would else need one of them."""
    hours, today, goal = hours_since(previous, estate), Layout(cluster, cluster.vms.host), cluster.goal
    names = [
        host
        for host, name in previous.freed.items()
        if name == cluster.name and host not in cluster.hosts.name[today.used]
    ]
    freed = np.isin(cluster.hosts.name, names) & goal.frees  # other goals keep every host in service
    if not names or hours < CALM_HOURS or _hot_hours(estate, [cluster], hours)["hot_host_hours"]:
        return cluster, []
    without = cluster.with_hosts(usable=cluster.hosts.usable & ~freed)
    if what_if.needed(without) is not None:  # it needs none back, but might take one that is idle
        needs_one = (keep := what_if.needed(cluster)) is not None and (keep & freed).any()
        return without if needs_one else cluster, []
    looser = without.with_goal(
        risk=LEEWAY * goal.risk, failover_risk=min(LEEWAY * goal.failover_risk, 1), frees=False
    )
    if what_if.needed(looser) is None:
        return cluster, []
    text = (
        f"Without the freed {listed(names)}, the estimate is a little over a budget. No hour was hot since "
        f"the last plan, so none is asked back while the risk stays under {percent(looser.goal.risk)}, "
        f"and the overload after a failure under {percent(looser.goal.failover_risk)}."
    )
    return looser, [Notice(text)]
