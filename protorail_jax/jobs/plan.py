"""`plan`: from hosts and today's placement to the moves to make, and from those to files."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.notices import Notice
from protorail_jax.core.spreading import Spread, spread_over
from protorail_jax.deploy.plan import doubts, findings, outlook, scripts, tables
from protorail_jax.deploy.plan.estate import Estate, clusters_of, synthetic_estate
from protorail_jax.deploy.plan.options import PlanOptions
from protorail_jax.jobs.settings import Listener, PlanSettings
from protorail_jax.kitl import standing
from protorail_jax.planner.consolidation import search
from protorail_jax.planner.consolidation.cluster import listed
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS, shares_of
from protorail_jax.report import plan_page, plan_wording
from protorail_jax.telemetry import freshness, load, tidy

FORMAT_VERSION = 1  # of plan.json
_TABLES = ("hosts", "placement", "moves", "oversized")
_FILES = (*(f"{name}.csv" for name in _TABLES), *scripts.FILES, "report.html", "plan.json")


class Planned(NamedTuple):
    """The tables of the CSV files of these names, and the content of plan.json."""

    hosts: pd.DataFrame
    placement: pd.DataFrame
    moves: pd.DataFrame
    oversized: pd.DataFrame
    summary: dict[str, Any]


def _estate(settings: PlanSettings, table: pd.DataFrame | None, warnings: list[Notice]) -> Estate:
    data, path = settings.data, settings.plan.hosts
    if table is None and not data.data and data.inventory:
        raise InputError("--inventory lists your VMs, but there is no --data with their usage; add it.")
    if data.vm_share < 1:
        raise InputError("--vm_share would leave out load that the hosts carry; plan with all VMs.")
    hosts = tables.hosts_of(path, "hosts", data.decimal) if path else None
    if table is None and not data.data:
        data = dataclasses.replace(data, step_minutes=data.step_minutes or 5)
    hourly, audit = load.load_hourly(data) if table is None else load.table_hourly(table, data)
    warnings += audit.notices
    warnings += freshness.drop_stray_rows(hourly)
    trace = tidy.to_trace(hourly, audit.source, audit.synthetic).by_replica()
    vms = tables.vms_of(trace, data)
    if hosts is not None:
        vms, hosts = tables.joined(vms, hosts, str(path))
    elif table is None and not data.data and not settings.plan.sizes_a_host:
        return synthetic_estate(trace, vms)
    elif (vms["host"] != "").any():
        warnings.append(Notice("Without --hosts, today's placement is not used; a new cluster is sized."))
    tables.check_borders(vms)
    return Estate(trace, vms, hosts)


def _totals(estate: Estate, hosts: pd.DataFrame, moves: pd.DataFrame, options: PlanOptions) -> dict[str, Any]:
    trace, seen = estate.trace, int(hosts["hours_seen"].sum())
    return {
        "data": {
            "source": trace.label,
            "synthetic": trace.synthetic,
            "until": f"{trace.timestamps(estate.hours)}Z",
            "days": round(min(estate.hours, WINDOW_HOURS) / HOURS_PER_DAY, 1),
            "step_minutes": 60 // shares_of(trace.fleet).shape[2],
        },
        "new_cluster": estate.hosts is None,
        "vms": len(estate.vms),
        "hosts": len(hosts),
        "hosts_kept": int((hosts["keep"] == "yes").sum()),
        "hosts_freed": int((hosts["role"] == "freed").sum()),
        "moves": int((moves["from_host"] != "").sum()),
        "risk_before": findings.mean_risk(hosts, "before"),
        "risk_after": findings.mean_risk(hosts, "after"),
        "risk_grown": findings.mean_risk(hosts, "grown") if options.growth else None,
        "hot_rate_seen": float(hosts["hot_hours_seen"].sum() / seen) if seen else None,
        "savings": outlook.savings(hosts),
    }


def _planned(
    settings: PlanSettings, estate: Estate, warnings: list[Notice], listener: Listener, spread: Spread
) -> Planned:
    options, asked, progress = settings.plan, settings.what_if, listener.track("Planning")
    kinds = (
        tables.hosts_of(asked.host_types, "host_types", settings.data.decimal) if asked.host_types else None
    )
    layouts = search.plans(clusters_of(estate, options, estate.hours), options.max_moves, spread)
    clusters = [outlook.verdict(layout, options) for layout in layouts]
    for cluster in clusters:
        where = f"Cluster {cluster['name']!r}: " if cluster["name"] else ""
        if cluster["shortfall"]:
            warnings.append(Notice(where + cluster["shortfall"], "blown_budget"))
        if cluster["hot_alone"]:
            warnings.append(
                Notice(
                    f"{where}Over the budget even alone on a host, which more hosts cannot help: "
                    f"{listed(cluster['hot_alone'])}. Use a larger host, or split the work."
                )
            )
    warnings += [Notice(text) for layout in layouts for text in doubts.of_layout(layout)]
    settings.safety.check_strict(warnings, "the plan")
    what_ifs = functools.partial(
        outlook.what_ifs, kinds=kinds, new_vm=asked.new_vm_size(), own=estate.hosts is not None
    )
    progress(0.3)
    for done, (cluster, facts) in enumerate(zip(clusters, spread(what_ifs, layouts), strict=True), start=1):
        progress(0.3 + 0.4 * done / len(layouts))
        cluster |= facts
    hosts, moves = findings.hosts_table(estate, layouts), findings.moves_table(layouts)
    placement = findings.placement_table(layouts)
    del layouts  # their scenarios are large
    evidence = outlook.evidence(estate, options, spread)
    if evidence.get("hot_rate", 0) > 2 * max(options.risk, evidence.get("expected", 0)):
        warnings.append(
            Notice("Tried on last week, the plan was over twice as hot as it should be; allow for --growth.")
        )
    summary = {
        "goal_met": not any(cluster["shortfall"] for cluster in clusters),
        **_totals(estate, hosts, moves, options),
        "evidence": evidence,
        "clusters": clusters,
        "warnings": [notice.text for notice in warnings],
        "settings": options.as_flags() | asked.as_flags(),
    }
    progress(1)
    summary = {"format_version": FORMAT_VERSION, "headline": plan_wording.headline(summary), **summary}
    return Planned(hosts, placement, moves, findings.oversized_table(estate), json.loads(json.dumps(summary)))


def _write(planned: Planned, texts: dict[str, str], out: Path) -> None:
    with files.together(out, _FILES) as draft:
        for name in _TABLES:
            files.write_csv(draft / f"{name}.csv", getattr(planned, name))
        for name, text in texts.items():
            files.write_text(draft / name, text)
        page = plan_page.render(planned.summary, planned.hosts, planned.moves, planned.oversized, list(texts))
        files.write_text(draft / "report.html", page)
        files.write_json(draft / "plan.json", planned.summary)


def run(
    settings: PlanSettings, out: Path | None, listener: Listener, table: pd.DataFrame | None = None
) -> tuple[Planned, list[str]]:
    """The result, and what to tell the user. A `table` stands in for `--data`."""
    data, warnings = settings.data, list[Notice]()
    if out:
        given = (
            data.data,
            data.inventory,
            data.headers_file,
            settings.plan.hosts,
            settings.what_if.host_types,
            settings.advice.advice,
        )
        inputs = [path for path in given if path and not Path(path).is_dir()]
        files.check_outputs([out / name for name in _FILES], inputs)
    rows, estate = standing.read(settings.advice.advice, data), _estate(settings, table, warnings)
    estate = estate._replace(advice=standing.votes_of(rows, estate.trace))
    standing.check(estate.advice, ())
    with spread_over(settings.spread.ray_address) as spread:
        planned = _planned(settings, estate, warnings + doubts.of_estate(estate), listener, spread)
    lines = plan_wording.lines(planned.summary)
    if out:
        _write(planned, scripts.scripts(planned.moves, estate.vms["unique_id"], settings.plan.format), out)
        lines.append(f"Wrote the plan to {out}; open {out / 'report.html'}. No cluster was changed.")
    for warning in planned.summary["warnings"]:
        listener.warn(warning)
    return planned, lines
