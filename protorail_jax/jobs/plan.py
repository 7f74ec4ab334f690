"""`plan`: from hosts and today's placement to the moves to make."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path

import pandas as pd

from protorail_jax.advice.table import read_rows
from protorail_jax.advice.targets import votes_of
from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.notices import Notice, causes_of, withheld_text
from protorail_jax.core.spreading import Spread, spread_over
from protorail_jax.jobs import plan_files
from protorail_jax.jobs.plan_files import Planned
from protorail_jax.jobs.settings import Listener, PlanSettings
from protorail_jax.planner.consolidation import search
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS, shares_of
from protorail_jax.planning import (
    advice,
    allocation,
    checks,
    coarse,
    collected,
    demand,
    evidence,
    findings,
    scripts,
    steps,
    verdict,
    what_ifs,
)
from protorail_jax.planning.capacity import with_capacity
from protorail_jax.planning.estate import Estate, Needs, clusters_of, estate_of, needs_of, synthetic_estate
from protorail_jax.planning.hosts import hosts_of
from protorail_jax.planning.options import PlanOptions
from protorail_jax.planning.verdict import Facts
from protorail_jax.planning.vms import vms_of
from protorail_jax.report import plan_wording
from protorail_jax.telemetry import freshness, tidy
from protorail_jax.telemetry.collect.folder import Manifest
from protorail_jax.telemetry.load import load_hourly
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.trace import Trace

FORMAT_VERSION = 2  # of the plan's folder


def _trace(data: DataOptions, table: pd.DataFrame | None) -> tuple[Trace, list[Notice]]:
    if table is None and not data.data:
        if data.inventory:
            return allocation.no_usage(Path(data.inventory).name), []
        data = dataclasses.replace(data, step_minutes=data.step_minutes or 5)
    hourly, audit = load_hourly(data, table)
    notices = coarse.allow_for_means(hourly, [*audit.notices, *freshness.drop_stray_rows(hourly)])
    trace = tidy.to_trace(hourly, audit.source, audit.synthetic).by_replica()
    return trace, notices + freshness.staleness(trace)


def _estate(
    settings: PlanSettings, table: pd.DataFrame | None, manifest: Manifest | None
) -> tuple[Estate, list[Notice]]:
    data, options = settings.data, settings.plan
    no_data = table is None and not data.data
    if data.vm_share < 1:
        raise InputError("--vm_share would leave out load that the hosts carry; plan with all VMs.")
    if no_data and data.inventory and not options.hosts:  # a workbook or a listing has the hosts too
        if Path(data.inventory).suffix.lower() == ".csv":
            raise InputError("--inventory lists your VMs, but there is no --data or --hosts; add them.")
        options = dataclasses.replace(options, hosts=data.inventory)
    rows = read_rows(settings.advice.advice, data)
    hosts = hosts_of(options.hosts, "hosts", data.decimal) if options.hosts else None
    trace, notices = _trace(data, table)
    trace = dataclasses.replace(trace, source=manifest.source) if manifest else trace
    vms = vms_of(trace, data, is_current=manifest is not None and collected.is_current(manifest, trace))
    if no_data and hosts is None and not options.sizes_a_host:
        estate = synthetic_estate(trace, vms, options)
    else:
        estate = estate_of(trace, vms, hosts, options)
    if manifest:
        estate, bound = collected.with_bound_vms_noted(estate)
        notices += [*manifest.notices, *collected.staleness(manifest), *bound]
    votes, unmatched = advice.on_vms(votes_of(rows, trace) if trace.vm_ids else (), trace)
    return dataclasses.replace(estate, advice=votes), notices + unmatched


def _safety_facts(settings: PlanSettings, notices: list[Notice]) -> Facts:
    return {
        "unsafe": causes_of(notices),
        "withheld": causes_of(settings.safety.blocking(notices)),
        "warnings": [notice.text for notice in notices],
        "notices": [notice._asdict() for notice in notices],
        "settings": settings.plan.as_flags() | settings.safety.as_flags() | settings.what_if.as_flags(),
    }


def _allocated(settings: PlanSettings, estate: Estate, notices: list[Notice]) -> tuple[Planned, list[Notice]]:
    """In place of a plan, where there is no usage: today's placement, with what can be said of it."""
    needs = needs_of(estate, settings.plan, estate.hours)
    notices = [allocation.WHAT_TO_COLLECT, *notices, *checks.of_inventory(estate, needs)]
    settings.safety.check_strict(notices, "the report")
    hosts = allocation.hosts_table(estate, needs)
    summary = {
        "format_version": FORMAT_VERSION,
        "goal_met": False,
        "data": {"source": estate.trace.label, "synthetic": False, "days": 0},
        "vms": len(estate.vms),
        **dict.fromkeys(("hosts", "hosts_kept"), len(hosts)),
        **dict.fromkeys(("hosts_freed", "moves"), 0),
        **allocation.totals(hosts),
        "clusters": list(map(allocation.facts_of, clusters_of(estate, needs, settings.plan))),
        **_safety_facts(settings, notices),
    }
    summary["headline"] = plan_wording.allocation_headline(summary)
    tables = estate.vms["host"].reset_index(), steps.no_moves(), findings.oversized_table(estate, needs)
    return Planned(hosts, *tables, json.loads(json.dumps(summary))), notices


def _totals(
    estate: Estate, needs: Needs, hosts: pd.DataFrame, moves: pd.DataFrame, options: PlanOptions
) -> Facts:
    trace, seen = estate.trace, int(hosts["hours_seen"].sum())
    basis = needs.basis.mask(estate.vms["role"] == "agent", "agent")
    return {
        "data": {
            "source": trace.label,
            "synthetic": trace.synthetic,
            "until": f"{trace.timestamps(estate.hours)}Z",
            "days": round(min(estate.hours, WINDOW_HOURS) / HOURS_PER_DAY, 1),
            "step_minutes": 60 // shares_of(trace.fleet).shape[2],
        },
        "new_cluster": estate.is_new,
        "vms": len(estate.vms),
        "hosts": len(hosts),
        "hosts_kept": int((hosts["keep"] == "yes").sum()),
        "hosts_freed": int((hosts["role"] == "freed").sum()),
        "moves": int((moves["from_host"] != "").sum()),
        "risk_before": findings.mean_risk(hosts, "before"),
        "risk_after": findings.mean_risk(hosts, "after") or 0.0,
        "risk_grown": findings.mean_risk(hosts, "grown") or 0.0 if options.growth else None,
        "hot_rate_seen": float(hosts["hot_hours_seen"].sum() / seen) if seen else None,
        "savings": what_ifs.savings(hosts),
        "unknown_share": needs.unknown_share,
        "vms_without_history": {
            kind: list(basis.index[basis == kind]) for kind in (*demand.CAUTIOUS, *demand.NO_ROOM, "agent")
        },
    }


def _planned(
    settings: PlanSettings, estate: Estate, notices: list[Notice], listener: Listener, spread: Spread
) -> tuple[Planned, list[Notice]]:
    options, asked, progress = settings.plan, settings.what_if, listener.track("Planning")
    kinds = None
    if asked.host_types:
        kinds = hosts_of(asked.host_types, "host_types", settings.data.decimal)
        kinds = with_capacity(kinds, options.thread_gain, estate.hosts)
    needs = needs_of(estate, options, estate.hours)
    notices = notices + checks.of_estate(estate, needs)
    outcomes = search.plans(clusters_of(estate, needs, options), options.max_moves, spread)
    layouts = [outcome.layout for outcome in outcomes]
    keeps, next_hour = (
        list(map(findings.keep_of, layouts)),
        int(estate.trace.fleet.first_hour_of_week + estate.hours),
    )
    clusters = [
        verdict.verdict(*each, options.max_moves is not None) for each in zip(outcomes, keeps, strict=True)
    ]
    hosts = findings.hosts_table(estate, layouts, keeps)
    notices += checks.of_own_figures(hosts)
    notices += [
        notice for each in zip(layouts, clusters, strict=True) for notice in verdict.notices_of(*each)
    ]
    settings.safety.check_strict(notices, "the plan")
    progress(0.3)

    answer = functools.partial(
        what_ifs.what_ifs, kinds=kinds, new_vm=asked.new_vm_size(), own=not estate.is_new
    )
    plans = list(zip(layouts, keeps, strict=True))
    ordered = [steps.steps_of(*each, next_hour) for each in plans]
    for index, facts in enumerate(spread(answer, plans)):
        progress(0.3 + 0.4 * (index + 1) / len(plans))
        clusters[index] |= facts | {
            "safe_hours": ordered[index].safe_hours if len(ordered[index].table) else None
        }
    moves, placement = steps.moves_table(ordered), findings.placement_table(estate, layouts, hosts)
    del outcomes, layouts, plans  # their scenarios are large

    tried = evidence.of_past_weeks(estate, options, spread)
    notices += evidence.notices_of(tried, options.risk)
    settings.safety.check_strict(notices, "the plan")
    summary = {
        "goal_met": not any(cluster["shortfall"] for cluster in clusters),
        **_totals(estate, needs, hosts, moves, options),
        "evidence": tried,
        "clusters": clusters,
        **_safety_facts(settings, notices),
    }
    progress(1)
    summary = {"format_version": FORMAT_VERSION, "headline": plan_wording.headline(summary), **summary}
    oversized = findings.oversized_table(estate, needs)
    return Planned(hosts, placement, moves, oversized, json.loads(json.dumps(summary))), notices


def _check_outputs(settings: PlanSettings, out: Path) -> None:
    inputs = (*settings.data.paths, settings.plan.hosts, settings.what_if.host_types, settings.advice.advice)
    files.check_outputs([out / name for name in plan_files.FOR_READING], inputs)


def run(
    settings: PlanSettings, out: Path | None, listener: Listener, table: pd.DataFrame | None = None
) -> tuple[Planned, list[str], str | None]:
    """The result, what to tell the user, and why the scripts are withheld, if they are.

    A `table` stands in for `--data`.
    """
    manifest = None
    if settings.plan.estate:
        data, options, manifest = collected.as_inputs(settings.data, settings.plan)
        settings = dataclasses.replace(settings, data=data, plan=options)
    if out:
        _check_outputs(settings, out)
    with (
        files.claimed(out) if out else contextlib.nullcontext(),
        spread_over(settings.spread.ray_address) as spread,
    ):
        root = Path(settings.plan.estate or "").expanduser()
        with files.locked(root) if manifest else contextlib.nullcontext():
            estate, notices = _estate(settings, table, manifest)
        if estate.trace.vm_ids:
            planned, notices = _planned(settings, estate, notices, listener, spread)
        else:
            planned, notices = _allocated(settings, estate, notices)
        lines, blocking = plan_wording.lines(planned.summary), settings.safety.blocking(notices)
        if out:
            vms = estate.vms.assign(planned_host=planned.placement.set_index("vm_id")["host"])
            texts = (
                {}
                if blocking or estate.is_new
                else scripts.scripts(planned.moves, vms, planned.hosts, settings.plan.format)
            )
            if earlier := plan_files.write(planned, texts, out):
                lines.append(f"The last plan's rollback is kept in {earlier}.")
            lines.append(f"Wrote the plan to {out}; open {out / 'report.html'}. No cluster was changed.")
    for notice in notices:
        listener.warn(notice.with_cause())
    if blocking and not estate.trace.vm_ids:
        return planned, lines, "No plan can be made without CPU history; the report says what to collect."
    return planned, lines, withheld_text(blocking, "the scripts") if blocking else None
