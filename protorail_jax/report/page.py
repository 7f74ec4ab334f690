"""report.html: one page that needs no network and no other file."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from protorail_jax.evaluation.verdict import Standing
from protorail_jax.report import summary, templating, wording
from protorail_jax.report.backtested import Backtested
from protorail_jax.report.fleet_views import Group, vm_columns


def compared(run: Backtested) -> list[tuple[str, Standing]]:
    """The featured policy, then what it is measured against."""
    own = wording.featured(run.verdict)
    return [(own.policy, own), *wording.yardsticks(run.verdict, run.settings)]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _trajectory_path(usage: np.ndarray, ceiling: float) -> str:
    """An SVG path, a unit an hour across and 100 units up to `ceiling`, that lifts the pen at gaps."""
    known = ~np.isnan(usage)
    starts = known & ~np.append(False, known[:-1])
    return "".join(
        f"{'M' if starts[hour] else 'L'}{hour} {100 * (1 - usage[hour] / ceiling):.0f}"
        for hour in np.flatnonzero(known)
    )


def _band_path(low: np.ndarray, high: np.ndarray, ceiling: float) -> str:
    """The area between two trajectories, on the same scale."""
    hours = np.flatnonzero(~np.isnan(low))
    edge = zip([*hours, *hours[::-1]], [*high[hours], *low[hours[::-1]]], strict=True)
    return "".join(f"{'L' if at else 'M'}{x} {100 * (1 - y / ceiling):.0f}" for at, (x, y) in enumerate(edge))


def render(
    run: Backtested, groups: list[Group], pictures: Mapping[str, bytes], config: Mapping[str, Any]
) -> str:
    """`pictures` holds the PNGs `frontier` and `timeline`, and perhaps each with `narrow_` for phones."""
    environment = templating.environment()
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(base64=_base64, trajectory_path=_trajectory_path)
    style, script = map(templating.template_text, ("report.css", "report.js"))
    own, results = wording.featured(run.verdict), run.backtest.results
    return environment.get_template("report.html.j2").render(
        run=run,
        verdict=run.verdict,
        own=own,
        peaks=results[results["policy"] == own.policy].groupby("seed")["hosts_peak"].max().tolist(),
        compared=compared(run),
        groups=groups,
        band_path=_band_path,
        vms=vm_columns(run, groups),
        pictures=pictures,
        config=config,
        wording=wording,
        summary=summary,
        style=style,
        script=script,
        script_sha256=hashlib.sha256(script.encode()).digest(),
    )
