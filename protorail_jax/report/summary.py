"""What a run was, and its table of policies, as text for the terminal and the page."""

from typing import NamedTuple

import numpy as np

from protorail_jax.core.text import counted
from protorail_jax.evaluation import protocol
from protorail_jax.evaluation.verdict import Standing, Verdict
from protorail_jax.report import wording
from protorail_jax.report.backtested import Backtested
from protorail_jax.report.wording import Finding


class TableColumn(NamedTuple):
    heading: str
    meaning: str


_COLUMNS = (
    TableColumn("to power", "hosts in use, on average"),
    TableColumn("to buy", "in the fullest hour of any seed"),
    TableColumn("hot rate", "share of host-hours over the hot line"),
    TableColumn("95% interval", "of the hot rate"),
    TableColumn("cores over", "how far a hot host was over the line"),
    TableColumn("budget mean", "hosts at the budget, in hindsight"),
    TableColumn("budget peak", "the same for the seeds' mean peak"),
)


def columns(verdict: Verdict) -> tuple[TableColumn, ...]:
    equal_risk = TableColumn("equal risk", f"{wording.measure(verdict)} at {verdict.subject}'s hot rate")
    return (*_COLUMNS, equal_risk) if verdict.subject else _COLUMNS


def cells(verdict: Verdict, standing: Standing) -> list[str]:
    """One for each of the `columns`."""
    return [
        wording.hosts(standing.hosts_mean),
        f"{standing.to_buy:,}",
        wording.percent(standing.hot_rate),
        wording.interval(standing),
        f"{standing.severity_cores:.1f}" if standing.hot_rate else "-",
        wording.hosts(standing.hosts_at_budget),
        wording.hosts(standing.peak_at_budget),
        wording.hosts(standing.hosts_at_equal_risk),
    ][: len(columns(verdict))]


def floor_cells(verdict: Verdict) -> list[str]:
    return [wording.hosts(verdict.floor) * (column.heading == "budget peak") for column in columns(verdict)]


def ranked(verdict: Verdict) -> list[Standing]:
    """By hosts; those that broke the budget come after the others, and bounds last."""
    return sorted(
        verdict.standings.values(),
        key=lambda standing: (standing.kind == "bound", standing.budget == "broken", standing.hosts),
    )


def tested_hours(run: Backtested) -> np.ndarray:
    return np.concatenate([fold.test for fold in run.backtest.folds])


def setup(run: Backtested) -> list[str]:
    """Short phrases that say what was replayed."""
    site, risk, hours = run.settings.site, run.settings.risk, tested_hours(run)
    first, last = run.trace.timestamps(hours[[0, -1]]).astype("datetime64[D]")
    moves = f", {wording.percent(site.moves_per_day)} moved a day" if site.placement != "repack" else ""
    slots = run.trace.fleet.slots_an_hour
    packer = "" if site.placement == "planned" else f" {site.as_flags()['packer']}"
    return [
        f"{len(run.trace.vm_ids):,} VMs",
        f"{len(hours):,} test hours, {first} to {last}",
        f"hosts of {site.host_cores:g} cores and {site.host_memory_gb:,g} GB",
        f"{site.placement}{packer}{moves}",
        *[f"load in {60 // slots}-minute slots"] * (slots > 1),
        f"risk budget {wording.percent(risk.risk)}",
        counted(risk.seeds, "seed") + f" from {risk.seed}" * bool(risk.seed),
    ]


def memory_known(run: Backtested) -> bool:
    return run.audit.vms_without_memory < run.audit.vms


def findings(run: Backtested) -> list[Finding]:
    """The verdict's findings, then what the data's own nature adds."""
    found = wording.findings(run.verdict, run.settings, memory_known(run))
    if memory_known(run) and run.audit.vms_without_memory:
        text = f"It is unknown for {run.audit.vms_without_memory:,} of the VMs, where it took no room."
        found.append(Finding("Memory", text, warns=True))
    most = run.settings.site.max_cluster_vms
    parts = len(protocol.split_clusters(run.trace.fleet, most))
    if parts > len(np.unique(run.trace.fleet.cluster)):
        text = (
            f"Those with over {most:,} live VMs were split (--max_cluster_vms), giving {parts:,} in all. "
            "Each was packed alone, and their hosts were added up."
        )
        found.append(Finding("Clusters", text))
    if coached := [name for name, policy in run.policies.items() if getattr(policy, "coach", None)]:
        text = f"{', '.join(coached)} learned with answers from {run.settings.expert.who}."
        found.append(Finding("Feedback", text))
    if run.audit.overstated:
        found.append(Finding("Data", run.audit.overstated))
    if run.trace.synthetic:
        text = "The data is synthetic, and says nothing about a real fleet. Give yours with --data."
        found.append(Finding("Data", text, warns=True))
    topics = list(dict.fromkeys(finding.topic for finding in found))
    return sorted(found, key=lambda finding: topics.index(finding.topic))
