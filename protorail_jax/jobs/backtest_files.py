"""The files of a back-test. All are drafted first, so a failure leaves an earlier run's as they were."""

import dataclasses
import itertools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from protorail_jax.core import files
from protorail_jax.core.devices import in_threads
from protorail_jax.jobs.settings import BacktestSettings
from protorail_jax.kitl import log
from protorail_jax.policy import Policy
from protorail_jax.report import figures, fleet_views, page, risk_plots
from protorail_jax.report.backtested import Backtested
from protorail_jax.report.config import write_config
from protorail_jax.report.prototype_plot import prototype_figure
from protorail_jax.trained import checkpoint
from protorail_jax.trained.model import Model

# config.json comes last: a folder that has it holds one whole run.
FILES = (
    "results.csv",
    "frontier.csv",
    "hourly.csv",
    "placements.parquet",
    "frontier.png",
    "prototypes.png",
    "report.html",
    "config.json",
)
CHECKPOINT = "checkpoint"


def check(out: Path, settings: BacktestSettings) -> None:
    """Fails if `write` would, or would overwrite an input. Creates nothing."""
    files.check_output_folder(out / CHECKPOINT)
    files.check_outputs((out / name for name in FILES), settings.data.paths)


def _parameters(policy: Policy) -> dict[str, Any]:
    """A learner's resolved recipe, or a rule's constants. JSON has no infinity, so that is left out."""
    source = getattr(policy, "resolved", policy)
    names = [field.name for field in dataclasses.fields(source)] if dataclasses.is_dataclass(source) else []
    values = {name: getattr(source, name) for name in names}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, str | int | float) and value != float("inf")
    }


def _config(run: Backtested, settings: BacktestSettings) -> dict[str, Any]:
    trace = run.trace
    return {
        "command": "backtest",
        "settings": settings.as_flags(),
        "policies": {
            name: {"kind": policy.kind, **_parameters(policy)} for name, policy in run.policies.items()
        },
        "placements_of": run.placed,
        "folds": [
            {
                part: [f"{moment}Z" for moment in trace.timestamps(hours[[0, -1]])]
                for part, hours in fold._asdict().items()
            }
            for fold in run.backtest.folds
        ],
    }


def _groups(run: Backtested, shown: Model | None, kept: Model | None) -> list[fleet_views.Group]:
    if kept:
        checkpoint.probe_rates(kept)  # compiles what saving it needs, while the plots are drawn
    if not shown:
        return []
    last_hour, most = run.backtest.folds[-1].test[-1], run.settings.site.max_cluster_vms
    return fleet_views.groups_of(shown.policy, shown.parameters, shown.prototypes, run.trace, last_hour, most)


def _pictures(run: Backtested) -> dict[str, bytes]:
    verdict, hourly, label, synthetic = run.verdict, run.backtest.hourly, run.trace.label, run.trace.synthetic
    names, pictures = [standing.policy for _, standing in page.compared(run)], dict[str, bytes]()
    for prefix, narrow in (("", False), ("narrow_", True)):
        frontier = risk_plots.frontier_figure(verdict, label, synthetic, narrow=narrow)
        timeline = risk_plots.timeline_figure(verdict, hourly, names, label, synthetic, narrow=narrow)
        pictures |= {f"{prefix}frontier": figures.png(frontier), f"{prefix}timeline": figures.png(timeline)}
    return pictures


def _draw(
    run: Backtested, shown: Model | None, kept: Model | None, config: dict[str, Any], draft: Path
) -> None:
    work: list[Callable[[], Any]] = [lambda: _groups(run, shown, kept), lambda: _pictures(run)]
    groups, pictures = in_threads(operator.call, work)
    (draft / "frontier.png").write_bytes(pictures["frontier"])
    if shown:
        title = f"Prototypes and their members: {figures.shortened(run.trace.label, 48)}"
        figure = prototype_figure([group.panel for group in groups], title, synthetic=run.trace.synthetic)
        figures.save(figure, draft / "prototypes.png")
    files.write_text(draft / "report.html", page.render(run, groups, pictures, config))


def _set_aside(path: Path) -> str:
    """An earlier model or dialogue must not pass for this run's, but it may have taken hours to make."""
    numbered = (path.with_stem(f"{path.stem}.earlier{number or ''}") for number in itertools.count())
    moved = path.rename(next(other for other in numbered if not other.exists()))
    return f"This run has no {path.name}; the earlier one is now {moved}."


def write(
    run: Backtested, settings: BacktestSettings, shown: Model | None, kept: Model | None, out: Path
) -> list[str]:
    """Replaces every output of an earlier run in `out`, and no other file. Returns what to tell the user.

    The page has the prototypes of `shown`, and the checkpoint is of `kept`.
    """
    notes = [f"Wrote {out}; open {out / 'report.html'} in a browser."]
    with files.together(out, FILES) as draft:
        for table in ("results", "frontier", "hourly"):
            files.write_csv(draft / f"{table}.csv", getattr(run.backtest, table))
        assert run.backtest.placements is not None
        files.write_parquet(draft / "placements.parquet", run.backtest.placements)
        _draw(run, shown, kept, write_config(draft, run.trace, _config(run, settings)), draft)

        if kept:
            checkpoint.save(kept, out / CHECKPOINT)
            notes.append(f"{out / CHECKPOINT} holds {kept.name}, as the last test began.")
        elif (out / CHECKPOINT / checkpoint.MANIFEST).exists():
            notes.append(_set_aside(out / CHECKPOINT))
        coached = any(getattr(policy, "coach", None) for policy in run.policies.values())
        if not coached and (out / log.FILE_NAME).exists():
            notes.append(_set_aside(out / log.FILE_NAME))
    return notes
