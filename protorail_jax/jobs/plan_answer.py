"""From an estate to a plan's tables and plan.json."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.notices import Notice, causes_of
from protorail_jax.core.spreading import Spread
from protorail_jax.jobs.plan_files import Planned
from protorail_jax.jobs.settings import Listener, PlanSettings
from protorail_jax.planner.consolidation import keeping, rules, search
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS, shares_of
from protorail_jax.planning import (
    allocation,
    checks,
    costs,
    demand,
    evidence,
    findings,
    maintenance,
    memory,
    previous,
    refresh,
    sizes,
    steps,
    verdict,
    what_ifs,
)
from protorail_jax.planning.capacity import with_capacity
from protorail_jax.planning.estate import Estate, Needs, clusters_of, needs_of
from protorail_jax.planning.hosts import hosts_of
from protorail_jax.planning.options import PlanOptions
from protorail_jax.planning.previous import FORMAT_VERSION, Previous
from protorail_jax.planning.verdict import Facts
from protorail_jax.report import plan_wording


def _result(summary: Facts, **tables: pd.DataFrame) -> Planned:
    summary = json.loads(json.dumps({"format_version": FORMAT_VERSION, **summary}))
    waves, oversized = maintenance.waves_table(summary["clusters"]), sizes.oversized_table(tables["sizes"])
    return Planned(summary=summary, waves=waves, oversized=oversized, **tables)


def _safety_facts(settings: PlanSettings, notices: list[Notice]) -> Facts:
    return {
        "unsafe": causes_of(notices),
        "withheld": causes_of(settings.safety.blocking(notices)),
        "warnings": [notice.text for notice in notices],
        "notices": [notice._asdict() for notice in notices],
        "settings": settings.plan.as_flags() | settings.safety.as_flags() | settings.what_if.as_flags(),
    }


def allocated(settings: PlanSettings, estate: Estate, notices: list[Notice]) -> tuple[Planned, list[Notice]]:
    """In place of a plan, where there is no usage: today's placement, with what can be said of it."""
    needs = needs_of(estate, settings.plan, estate.hours)
    notices = [allocation.WHAT_TO_COLLECT, *notices, *checks.of_inventory(estate, needs)]
    settings.safety.check_strict(notices, "the report")
    hosts = allocation.hosts_table(estate, needs)
    summary = {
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
    tables = {
        "placement": estate.vms["host"].reset_index(),
        "moves": steps.no_moves(),
        "sizes": sizes.sizes_table(estate, settings.plan, estate.hours),
        "load": pd.DataFrame(columns=["host", "timestamp", "before", "after"]),
    }
    return _result(summary, hosts=hosts, **tables), notices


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
        "freed": list(hosts["host"][hosts["role"] == "freed"]),
        "out_of_service": hosts["state"][(hosts["state"] != "up") & (hosts["keep"] == "no")]
        .value_counts()
        .to_dict(),
        "cores_kept": float(hosts["licensed_cores"][hosts["keep"] == "yes"].sum()),
        "cores_freed": float(hosts["licensed_cores"][hosts["role"] == "freed"].sum()),
        "moves": int((moves["from_host"] != "").sum()),
        "risk_before": findings.mean_risk(hosts, "before"),
        "risk_after": findings.mean_risk(hosts, "after") or 0.0,
        "risk_grown": findings.mean_risk(hosts, "grown") or 0.0 if options.growth else None,
        "hot_rate_seen": float(hosts["hot_hours_seen"].sum() / seen) if seen else None,
        "savings": costs.savings(hosts, options),
        "growth_seen": refresh.growth_seen(trace.fleet),
        "unknown_share": needs.unknown_share,
        "new_vms_borrow": estate.kinds is not None,
        "vms_without_history": {
            kind: list(basis.index[basis == kind]) for kind in (*demand.CAUTIOUS, *demand.NO_ROOM, "agent")
        },
    }


def _in_order(
    estate: Estate, options: PlanOptions, outcome: search.Outcome, unresized: Cluster | None
) -> tuple[Layout, np.ndarray, list[steps.Steps], Facts]:
    """A cluster's last layout, its [H] hosts to keep, its steps wave by wave, and its verdict."""
    layout, keep = outcome.layout, findings.keep_of(outcome.layout)
    next_hour = int(estate.trace.fleet.first_hour_of_week + estate.hours)
    steps_of = functools.partial(steps.steps_of, keep=keep, next_hour_of_week=next_hour, unresized=unresized)
    if options.goal == "patch":
        layout, ordered, waves = maintenance.round_of(layout, steps_of)
    else:
        ordered, waves = [steps_of(layout)], []
    facts = verdict.verdict(outcome._replace(layout=layout), keep, options.max_moves is not None, unresized)
    facts["shortfall"] = maintenance.shortfall(waves, layout.cluster.goal.risk) or facts["shortfall"]
    hours = [set(each.safe_hours) for each in ordered if len(each.table)]
    facts |= {"safe_hours": sorted(set.intersection(*hours)) if hours else None, "waves": waves}
    return layout, keep, ordered, facts


def _without_resize(
    today: Estate, clusters: Sequence[Cluster], options: PlanOptions, spread: Spread
) -> Facts:
    """What the same plan keeps at today's sizes."""
    if all(map(rules.fault, clusters)):
        return {"goal_met": False, "hosts_kept": None, "cores_kept": None}
    layouts = [outcome.layout for outcome in search.plans(clusters, options.max_moves, spread)]
    kept = findings.hosts_table(today, layouts, list(map(findings.keep_of, layouts))).query("keep == 'yes'")
    return {
        "goal_met": all(keeping.kept_within_goal(layout) is not None for layout in layouts),
        "hosts_kept": len(kept),
        "cores_kept": float(kept["licensed_cores"].sum()),
    }


def _answers(
    settings: PlanSettings,
    estate: Estate,
    kinds: pd.DataFrame | None,
    plans: Iterable[tuple[Cluster, Layout, np.ndarray]],
    spread: Spread,
) -> Iterator[Facts]:
    """The what-ifs of each cluster, from it as it was asked for, its layout and its hosts to keep."""
    questions = []
    for cluster, layout, keep in plans:
        measure = (
            "hosts"
            if estate.is_new
            else costs.objective(estate.hosts.loc[cluster.hosts.name], settings.plan.goal)[0]
        )
        questions.append(what_ifs.Question(cluster, layout, keep, measure))
    answer = functools.partial(
        what_ifs.what_ifs,
        options=settings.plan,
        asked=settings.what_if,
        kinds=kinds,
        own_hosts=not estate.is_new,
    )
    for question, facts in zip(questions, spread(answer, questions), strict=True):
        vms = estate.vms.loc[question.asked.vms.name]
        yield facts | {"memory": memory.facts_of(estate.trace, vms, question.asked, estate.hours)}


def _kinds(settings: PlanSettings, estate: Estate) -> pd.DataFrame | None:
    if not settings.what_if.host_types:
        return None
    kinds = hosts_of(settings.what_if.host_types, "host_types", settings.data.decimal)
    return costs.with_costs(with_capacity(kinds, settings.plan.thread_gain, estate.hosts), settings.plan)


def planned(
    settings: PlanSettings,
    today: Estate,
    earlier: Previous | None,
    notices: list[Notice],
    listener: Listener,
    spread: Spread,
) -> tuple[Planned, list[Notice]]:
    """The plan for the estate as it is `today`, with the `notices` on its inputs and those that it adds."""
    options, progress, kinds = settings.plan, listener.track("Planning"), _kinds(settings, today)
    advised, estate = (
        sizes.sizes_table(today, options, today.hours),
        sizes.resized(today, options, today.hours),
    )
    needs = needs_of(estate, options, estate.hours)
    asked = clusters = clusters_of(estate, needs, options)
    notices = [*notices, *checks.of_estate(estate, needs), *sizes.notices_of(advised, estate, options)]
    notices += refresh.notices_of(kinds)
    notices += memory.notices_of(estate.trace, asked) if options.memory == "used" else ()
    extras: Facts = {"previous": earlier and previous.facts_of(earlier, estate, asked), "resize": None}
    if earlier:
        eased = [previous.with_leeway(earlier, estate, cluster) for cluster in asked]
        clusters, notices = (
            [each[0] for each in eased],
            notices + [told for each in eased for told in each[1]],
        )
    outcomes = search.plans(clusters, options.max_moves, spread)
    unresized = clusters_of(today, needs, options) if options.resize else []
    before = unresized if unresized and not estate.is_new else [None] * len(outcomes)
    layouts, keeps, ordered, facts = zip(
        *(_in_order(estate, options, *each) for each in zip(outcomes, before, strict=True)), strict=True
    )
    hosts = findings.hosts_table(today, layouts, keeps, before)
    notices += checks.of_own_figures(hosts)
    notices += [notice for each in zip(layouts, facts, strict=True) for notice in verdict.notices_of(*each)]
    notices += maintenance.notices_of(facts, hosts, options.spare_hosts) if options.goal == "patch" else ()
    settings.safety.check_strict(notices, "the plan")
    progress(0.3)

    plans = zip(asked, layouts, keeps, strict=True)
    for index, answers in enumerate(_answers(settings, estate, kinds, plans, spread)):
        facts[index].update(answers)
        progress(0.3 + 0.4 * (index + 1) / len(facts))
    if options.resize:
        extras["resize"] = sizes.changes(today, estate) | {
            "without": _without_resize(today, unresized, options, spread)
        }
    by_wave = [each for wave in itertools.zip_longest(*ordered) for each in wave if each]
    moves, placement = steps.moves_table(by_wave), findings.placement_table(estate, layouts, hosts)
    load = findings.load_table(estate, layouts, before)
    del asked, clusters, unresized, before, outcomes, layouts, plans  # their scenarios are large

    tried = evidence.of_past_weeks(today, options, spread)
    notices += evidence.notices_of(tried, options.risk)
    settings.safety.check_strict(notices, "the plan")
    summary = {
        "goal_met": not any(cluster["shortfall"] for cluster in facts),
        **_totals(estate, needs, hosts, moves, options),
        "started": dict(
            placement[placement["vm_id"].isin(moves["vm_id"][moves["from_host"] == ""])].to_numpy()
        )
        if not estate.is_new
        else {},
        "starved": list(advised["vm_id"][advised["starved"] != ""]),
        **extras,
        "currency": estate.hosts["currency"].iloc[0] or ("" if kinds is None else kinds["currency"].iloc[0]),
        "evidence": tried,
        "clusters": facts,
        **_safety_facts(settings, notices),
    }
    progress(1)
    summary = {"headline": plan_wording.headline(summary), **summary}
    return _result(summary, hosts=hosts, placement=placement, moves=moves, sizes=advised, load=load), notices
