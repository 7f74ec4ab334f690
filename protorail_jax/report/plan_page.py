"""A plan's report.html: one page, which needs no network and no other file."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from protorail_jax.core.text import counted, hours_of_week, percent
from protorail_jax.report import decision_wording, plan_charts, plan_wording
from protorail_jax.report.decision_wording import Facts
from protorail_jax.report.templating import environment, template_text


def _vms(tables: Mapping[str, pd.DataFrame]) -> list[dict[str, Any]]:
    """Each placed VM with its host of today, its steps, and the advice on its size."""
    moves = tables["moves"].astype({"step": str}).groupby("vm_id")
    vms = tables["placement"].join(
        moves.agg(today=("from_host", "first"), steps=("step", ", ".join)), on="vm_id"
    )
    vms = vms.merge(tables["sizes"], "left", "vm_id").astype(object)
    return vms.where(vms.notna(), None).to_dict("records")


def _progress(plan: Facts, hosts: pd.DataFrame, moves: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """By cluster. A round of maintenance has none, since it ends where it began."""
    running, charts = hosts[hosts["running_before"] > 0], {}
    for name, own in moves.groupby("cluster", sort=False) if plan["moves"] and "wave" not in moves else ():
        today = running["risk_before"][running["cluster"] == name]
        freed_before = moves["hosts_freed"].shift(fill_value=0)[own.index[0]]
        chart = plan_charts.progress(
            own, today.sum() / max(len(today), 1), freed_before, plan["settings"]["risk"]
        )
        stops = own[own["good_stop"] == "yes"].to_dict("records")
        charts[str(name)] = chart | {
            "first": own["step"].iloc[0],
            "last": own["step"].iloc[-1],
            "good": stops,
            "freed_before": freed_before,
        }
    return charts


def _waves(cluster: Facts, moves: pd.DataFrame) -> list[Facts]:
    """With those that empty no host: the first, which mends, and the last, which evens the load out."""
    own = moves[(moves["cluster"] == cluster["name"]) & (moves["from_host"] != "")]
    waves = {
        number: {"wave": number, "moves": len(steps), "risk": steps["risk_after"].iloc[-1], "hosts": []}
        for number, steps in own.groupby("wave")
    } | {wave["wave"]: wave for wave in cluster["waves"]}
    return [waves[number] for number in sorted(waves)]


def render(plan: Facts, tables: Mapping[str, pd.DataFrame], scripts: Sequence[str]) -> str:
    """From the content of plan.json, the tables by the names of their files, and the names of the scripts."""
    pages = environment()
    pages.filters.update(
        percent=percent,
        counted=counted,
        risk=decision_wording.risk,
        whole="{:,.0f}".format,
        plain="{:,.6g}".format,
        hours_of_week=hours_of_week,
        labels=plan_charts.labels,
    )
    shared = {
        "plan": plan,
        "settings": plan["settings"],
        "hosts": tables["hosts"].to_dict("records"),
        "wording": plan_wording,
        "style": template_text("report.css") + template_text("plan.css"),
    }
    if not plan["data"]["days"]:
        return pages.get_template("allocation.html.j2").render(shared)
    return pages.get_template("plan.html.j2").render(
        shared,
        moves=tables["moves"].to_dict("records"),
        vms=_vms(tables),
        loads=plan_charts.loads(tables["load"], plan["settings"]["hot_threshold"]),
        progress=_progress(plan, tables["hosts"], tables["moves"]),
        waves={
            each["name"]: _waves(each, tables["moves"])
            for each in plan["clusters"]
            if "wave" in tables["moves"]
        },
        scripts=[name for name in scripts if name.split(".")[-2] == "apply"],
        decisions=decision_wording,
        charts=plan_charts,
        script=template_text("plan.js"),
    )
