"""Notices on a plan's inputs: what is not known, and what does not agree."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK
from protorail_jax.core.notices import Cause, Notice
from protorail_jax.core.text import counted, listed, percent
from protorail_jax.planner.consolidation.usage import window
from protorail_jax.planning import demand
from protorail_jax.planning.borrowing import BORROWERS
from protorail_jax.planning.estate import Estate, Needs, disputed, doubtful, undercounted
from protorail_jax.planning.vms import GROUPS
from protorail_jax.telemetry.tidy import UNNAMED_CLUSTER

MOST_GUESSED = 0.1  # of the running VMs; a few come and go every day
LEAST_WEEK_SHARE = 0.9  # of the hours of a week, that most VMs must have been seen in
_MEMORY_TOLERANCE = 0.1  # sources round memory differently, and some count in GB for GiB
_LOAD_FACTOR, _LOAD_POINTS = 1.25, 0.1  # by which a host's own figure, a momentary one, may pass ours


def _of_guesses(estate: Estate, needs: Needs) -> Iterator[Notice]:
    basis = needs.basis[estate.vms["role"] != "agent"]
    running, figure = (
        (~basis.isin(demand.NO_ROOM)).sum(),
        f"at least {percent(needs.unknown_share)} of its vCPUs",
    )
    kinds: list[tuple[str, str, Cause | None]] = [
        ("silent", "Not known to be off, but without telemetry in the last day", "missing_vms"),
        ("short_history", "With under a day of history", "short_history"),
        ("new", "Yet to start", None),
    ]
    for kind, words, cause in kinds:
        if len(names := basis.index[basis == kind]):
            borrows = estate.kinds is not None and kind in BORROWERS
            use = (
                f"what VMs of its service and likely kind did, or failing that {figure}"
                if borrows
                else figure
            )
            text = f"{words}: {listed(names, 8)}. Each counts as using {use}."
            yield Notice(text, cause if len(names) > MOST_GUESSED * running else None)


def _of_coverage(estate: Estate, needs: Needs) -> Iterator[Notice]:
    """A long file may still hold only a few days of most VMs, in the weeks that the plan reads."""
    live = window(estate.trace.fleet.live, estate.vms["row"][needs.basis == "history"].to_numpy(), needs.end)
    hours = (
        live.reshape(len(live), -1, HOURS_PER_WEEK).any(axis=1).sum(axis=1) if len(live) else [HOURS_PER_WEEK]
    )
    if needs.end >= HOURS_PER_WEEK and (usual := np.median(hours)) < LEAST_WEEK_SHARE * HOURS_PER_WEEK:
        yield Notice(
            f"In the last three weeks, most VMs were seen in only {usual:.0f} of a week's {HOURS_PER_WEEK} "
            "hours, so weekly peaks may be missing.",
            "short_history",
        )


def _of_doubts(estate: Estate, needs: Needs) -> Iterator[Notice]:
    vms, doubts = estate.vms, doubtful(estate.vms, needs.basis)
    none_freed = "" if estate.is_new else " No host of that cluster is freed."
    if names := listed(vms.index[doubts["memory"]]):
        yield Notice(
            f"Memory is unknown for {names}; give memory_gb in --inventory.{none_freed}", "unknown_size"
        )
    if estate.is_new:
        return
    if names := listed(vms.index[doubts["host"]]):
        text = f"No host is known for {names}. The plan gives each one, but no script moves it."
        yield Notice(text + none_freed * bool(vms["host"].any()), "missing_vms")
    if names := listed(vms.index[vms["just_deleted"]]):
        yield Notice(f"Seen in the last day, but not since, and not listed: {names}. Room is kept for a day.")
    if names := listed(vms.index[doubts["half"]]):
        yield Notice(
            f"The inventory lacks the other Fault Tolerance half of {names}.{none_freed}", "missing_vms"
        )


def _conflict(vms: pd.DataFrame, what: str, other: str, values: tuple[str, str]) -> Iterator[Notice]:
    for vm_id, (ours, theirs) in vms[list(values)][:1].iterrows():
        shown = [f"{value:.4g}" if isinstance(value, float) else repr(value) for value in (ours, theirs)]
        more = f" They disagree on {listed(vms.index[1:])} too." * (len(vms) > 1)
        text = f"The inventory gives {vm_id!r} the {what} {shown[0]}, and {other} {shown[1]}.{more}"
        yield Notice(f"{text} Export both again.", "conflicting_inputs")


def _of_borders(estate: Estate) -> Iterator[Notice]:
    vms = estate.vms
    for what, column in (("cluster", "listed_cluster"), ("datacenter", "datacenter")):
        placed = vms.assign(of_host=vms["host"].map(estate.hosts[column]).astype(object).fillna(""))
        differ = [  # a plan's own hosts.csv has names such as lon/Prod
            bool(ours and theirs)
            and ours != planned
            and f"/{ours}/".casefold() not in f"/{theirs}/".casefold()
            for ours, theirs, planned in placed[[column, "of_host", "cluster"]].to_numpy()
        ]
        yield from _conflict(placed[np.array(differ, bool)], what, "its host has", (column, "of_host"))
    seen = vms[(vms["silent_hours"] < HOURS_PER_DAY) & (vms["listed_cluster"] == "")]
    labels = (
        seen[~seen["seen_cluster"].isin(["", UNNAMED_CLUSTER])].groupby("cluster")["seen_cluster"].unique()
    )
    for name, own in labels[labels.map(len) > 1][:1].items():
        yield Notice(
            f"The hosts of {name!r} are one cluster, but the telemetry has their VMs in {listed(own)}. "
            "Correct the column cluster of --hosts.",
            "conflicting_inputs",
        )


def _of_conflicts(estate: Estate) -> Iterator[Notice]:
    vms = estate.vms
    recent = vms[vms["silent_hours"] < HOURS_PER_DAY]
    for size, tolerance in (("vcpus", 0.01), ("memory_gb", _MEMORY_TOLERANCE)):
        ours, theirs = recent[f"listed_{size}"], recent[f"seen_{size}"].astype(float)
        differ = (np.fmin(ours, theirs) > 0) & ((ours - theirs).abs() > tolerance * np.fmax(ours, theirs))
        yield from _conflict(recent[differ], size, "the telemetry", (f"listed_{size}", f"seen_{size}"))
    if estate.is_new:
        return
    yield from _conflict(disputed(vms), "host", "the telemetry", ("listed_host", "seen_host"))
    yield from _of_borders(estate)
    for host, known in (short := undercounted(estate))[:1].items():
        yield Notice(
            f"By its own count {host!r} has {estate.hosts.at[host, 'own_vm_count']:.0f} VMs, and {known} are "
            f"known. That holds for {counted(len(short), 'host')}, of which none is freed. List all VMs.",
            "conflicting_inputs",
        )
    on_down = (vms["host"].map(estate.hosts["state"]) == "down") & (vms["role"] != "agent")
    if on_down.any():
        yield Notice(
            f"{listed(vms['host'][on_down].unique())} is down, but holds {listed(vms.index[on_down])}. "
            "No script can migrate them; restart them on other hosts.",
            "conflicting_inputs",
        )


def _of_words(estate: Estate) -> Iterator[Notice]:
    vms, hosts = estate.vms, estate.hosts
    if words := sorted(set(vms["unread_state"]) - {""}):
        yield Notice(f"A VM in the state {listed(words)} is taken to run; write stopped for one that is off.")
    for column in GROUPS:
        members = Counter(name for groups in vms[column] for name in groups)
        if lone := sorted(name for name, count in members.items() if count == 1):
            yield Notice(f"A group of one VM has no effect; check the {column} {listed(lone)}.")
    if estate.is_new:
        if vms["host"].any():
            yield Notice("Without --hosts, today's placement is not used; a new cluster is sized.")
        return
    if hosts["alone"].any():
        names = listed(hosts.index[hosts["alone"]])
        yield Notice(f"In no cluster, so no VM moves to or from it, or restarts if it fails: {names}.")
    unplanned = ~hosts["cluster"].isin(vms["cluster"][vms["role"] != "agent"]) & (hosts["state"] == "up")
    if names := listed(hosts.index[unplanned]):
        yield Notice(f"No VM is known in the cluster of {names}, so none of those hosts is freed.")
    unclocked = hosts.index[hosts["core_mhz"].isna() & (hosts["state"] == "up")]
    if len(unclocked) and hosts["core_mhz"].notna().any() and hosts["speed"].isna().all():
        yield Notice(
            f"No core_mhz is given for {listed(unclocked)}, so each counts as the slowest.", "unknown_size"
        )
    if (hosts["fixed_cost"] + hosts["idle_cost"])[hosts["state"] == "up"].gt(0).nunique() > 1:
        yield Notice("Some hosts have no cost_per_year or watts, so their clusters are not planned by cost.")


def of_inventory(estate: Estate, needs: Needs) -> list[Notice]:
    return [*_of_doubts(estate, needs), *_of_conflicts(estate), *_of_words(estate)]


def of_estate(estate: Estate, needs: Needs) -> list[Notice]:
    return [*_of_guesses(estate, needs), *_of_coverage(estate, needs), *of_inventory(estate, needs)]


def of_own_figures(hosts: pd.DataFrame) -> Iterator[Notice]:
    """Compares the CPU use that an export states for a host with ours. From the rows of hosts.csv.

    Platforms count that share of a host's cores, or of its threads, so each check takes the kinder one.
    """
    hosts = hosts.set_index("host")
    stated, of_cores = (
        hosts["cpu_usage_percent"] / 100,
        hosts["capacity"] / hosts["cores"] / hosts["relative_speed"],
    )
    highest, usual = (
        hosts["peak_before"] * of_cores,
        hosts["mean_before"] * of_cores / hosts["threads_per_core"],
    )
    if len(names := hosts.index[stated > _LOAD_FACTOR * highest + _LOAD_POINTS]):
        yield Notice(
            f"By its own figure {names[0]!r} is {stated[names[0]]:.0%} busy, but the VMs known on it "
            f"never passed {highest[names[0]]:.0%} of its cores. That holds for "
            f"{counted(len(names), 'host')}. Check that no VM is missing, and the unit of the usage.",
            "conflicting_inputs",
        )
    if len(names := hosts.index[stated < usual / 4 - _LOAD_POINTS / 2]):
        yield Notice(
            f"By its own figure {names[0]!r} is {stated[names[0]]:.0%} busy, where its VMs use "
            f"{usual[names[0]]:.0%} on average. That holds for {counted(len(names), 'host')}; check sizes."
        )
