"""A plan's report.html: one page with no script, which needs no network and no other file."""

from collections.abc import Sequence

import pandas as pd

from protorail_jax.core.text import counted, percent
from protorail_jax.report import plan_wording
from protorail_jax.report.templating import environment, template_text


def render(
    plan: plan_wording.Facts,
    hosts: pd.DataFrame,
    moves: pd.DataFrame,
    oversized: pd.DataFrame,
    scripts: Sequence[str],
) -> str:
    """From the content of plan.json, the tables, and the names of the scripts."""
    pages = environment()
    pages.filters.update(percent=percent, counted=counted, risk=plan_wording.risk, whole="{:,.0f}".format)
    return pages.get_template("plan.html.j2" if plan["data"]["days"] else "allocation.html.j2").render(
        plan=plan,
        hosts=hosts.to_dict("records"),
        moves=moves.to_dict("records"),
        oversized=oversized.to_dict("records"),
        scripts=scripts,
        wording=plan_wording,
        style=template_text("report.css") + template_text("plan.css"),
    )
