"""`recommend`: from settings to a recommendation, and from that to files."""

import contextlib
import dataclasses
import os
from pathlib import Path

import numpy as np
import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice, causes_of, unsafe_to_apply, withheld_text
from protorail_jax.core.progress import Tracker
from protorail_jax.core.text import counted
from protorail_jax.jobs import recommend_files
from protorail_jax.jobs.inputs import model_files, read_model
from protorail_jax.jobs.settings import Listener, RecommendSettings, TrainSettings
from protorail_jax.model.encoders import ENCODERS
from protorail_jax.platforms.rendered import Rendered, against
from protorail_jax.rates import caution, inputs, metrics, safety
from protorail_jax.rates.recommendation import Recommendation, recommend
from protorail_jax.settings import PLATFORM_TERMS, CurrentOptions, ModelOptions
from protorail_jax.telemetry import freshness, prometheus, tidy
from protorail_jax.telemetry.load import load_hourly
from protorail_jax.trained.advice import advised_on
from protorail_jax.trained.model import Model, end_of


def _train_command(model: Model, settings: RecommendSettings, source: str) -> str:
    """For this model's policy, hosts and budget, under the terms of the platform that is written for."""
    form, data = settings.output.format, settings.data.data
    terms = PLATFORM_TERMS[form]
    site = model.site.as_flags() | terms | {"placement": "sticky"}
    site["period_hours"] = max(model.site.period_hours, terms["period_hours"])
    site["restart_days"] = model.site.restart_days or terms.get("restart_days", 0.0)
    flags = settings.data.as_flags() | {"platform": form} | site | model.risk.as_flags()
    if isinstance(options := getattr(model.policy, "options", None), ModelOptions):
        flags |= options.as_flags()
        # A checkpoint of format 1 or 2 holds the encoder itself, and not its name.
        names = {kind: name for name, kind in ENCODERS.items()}
        flags["encoder"] = names.get(type(options.encoder), flags["encoder"])
    if data and prometheus.is_url(data):
        flags["data"] = source  # without a password
    return TrainSettings.command(model.name, flags | ({"advice": "FILE"} if model.advice else {}))


def _recommendation(
    model: Model,
    settings: RecommendSettings,
    table: pd.DataFrame | None,
    previous_table: pd.DataFrame | None,
    track: Tracker,
) -> Recommendation:
    changes = {name: value for name, value in vars(settings.site).items() if value is not None}
    if (platform := settings.platform.platform) and platform != model.platform:
        changes = PLATFORM_TERMS[platform] | changes
    site = dataclasses.replace(model.site, **changes)
    settings.current.rate(site)  # refuses a ratio that is out of range
    given = settings.output.previous if previous_table is None else previous_table
    previous = None if given is None else inputs.previous_of(given)
    if settings.data.step_minutes not in (None, step := model.origin.step_minutes):
        raise InputError(
            f"The model was trained with --step_minutes={step}; leave the flag out, or train again."
        )
    hourly, audit = load_hourly(dataclasses.replace(settings.data, step_minutes=step), table)
    warnings = [*audit.notices, *freshness.drop_stray_rows(hourly)]
    sizes = pd.DataFrame({"seen": inputs.last_sizes(hourly), "previous": np.nan})
    if previous and settings.output.format == "kubernetes":
        sizes["previous"] = inputs.restore_sizes(hourly, previous)
    trace = tidy.to_trace(hourly, audit.source, audit.synthetic)
    inventory, start = inputs.inventory_of(settings.data.inventory, trace), end_of(trace)

    if model.advice:
        model, gone = advised_on(model, trace.by_replica())
        warnings += [Notice(text, "unmatched_pin") for text in gone]
    stored, model = model, caution.recalibrated(model, trace.by_replica(), site, settings.caution, track)
    if model is not stored and start - model.origin.end < np.timedelta64(7, "D"):
        warnings.append(
            Notice("The model was trained on hours that recalibrated it, which flatters it; prefer `train`.")
        )
    model = dataclasses.replace(model, platform=platform or model.platform)
    seen = caution.seen_since(previous, start, model, settings.caution, settings.data)
    warnings += caution.warnings_of(seen, model, previous)
    in_force = caution.in_force(model, previous, start, seen)
    result = recommend(model, trace, in_force, settings.guards, inventory, previous)
    warnings += [*result.warnings, *safety.of_age(trace, site.period_hours, settings.safety.strict)]
    if (form := settings.output.format) in PLATFORM_TERMS:
        warnings += safety.of_platform(model, form, _train_command(model, settings, trace.source))
    rates = result.table.copy()
    # Not last, since a file that was cut short is known by the end of its last row.
    for column, notices in ("unsafe", warnings), ("unaccepted", settings.safety.blocking(warnings)):
        rates.insert(list(rates).index("row_count"), column, " ".join(causes_of(notices)))
    return dataclasses.replace(result, table=rates, warnings=warnings, seen=seen, sizes=sizes)


def unsafe_text(blocking: list[Notice], form: str) -> str:
    """Why the command exits 3."""
    if form in PLATFORM_TERMS:
        return withheld_text(blocking, f"the files for {form}")
    return f"The rates are written, but {unsafe_to_apply(blocking)}"


def _summary(recommendation: Recommendation, current: CurrentOptions) -> list[str]:
    table, totals = recommendation.table, recommendation.totals
    ratio = f"{totals['ratio']:.2f}:1{against(totals['ratio'], current.current_ratio)}"
    lines = [
        recommendation.heading,
        f"For {counted(len(table), 'VM')} with {round(totals['vcpus'], 1):,.10g} vCPUs, reserve "
        f"{totals['reserved_cores']:,.1f} cores, at caution {table['caution'][0]:.3f}.",
        f"Placed by these rates, they run at {ratio}.",
    ]
    if recommendation.seen:
        lines.append(recommendation.seen.against(recommendation.model.risk.risk))
    if recommendation.is_retry:
        lines.append("--previous is for this same period, so no rate falls.")
    if (rate := current.rate(recommendation.model.site)) is not None:
        lines.append(f"Your ratio reserves too little for {counted((table['rate'] > rate).sum(), 'VM')}.")
    if counts := [f"{name} {count:,}" for name, count in table["guardrail"].value_counts().items() if name]:
        lines.append(f"Guardrails: {', '.join(counts)}.")
    if gone := len(recommendation.trace.vm_ids) - len(table):
        lines.append(f"No rate for {counted(gone, 'VM')} with no row in the last day.")
    return lines


def run(
    settings: RecommendSettings,
    model: Model | str | os.PathLike[str],
    out: Path | None,
    listener: Listener,
    table: pd.DataFrame | None = None,
    previous_table: pd.DataFrame | None = None,
) -> tuple[Recommendation, list[str]]:
    """Rates the VMs with `model`, or the checkpoint at that path. Also returns the lines to print.

    `out` is the file to write, if any. The two tables stand in for `--data` and `--previous`.
    """
    recommend_files.check(out, settings, model_files(model, settings.parts))
    model, output, rendered = read_model(model, settings.parts), settings.output, Rendered()
    with recommend_files.claimed(out, output.format) if out else contextlib.nullcontext():
        recommendation = _recommendation(model, settings, table, previous_table, listener.track)
        if out:
            for warning in recommend_files.misnamed(out, output.format):
                listener.warn(warning)
            recommendation, rendered = recommend_files.render(recommendation, settings, listener.track)
        blocking = settings.safety.blocking(recommendation.warnings)
        withheld = bool(blocking) and output.format in PLATFORM_TERMS
        lines = _summary(recommendation, settings.current)
        if out and not (blocking and settings.safety.strict):
            written = recommend_files.write(recommendation, rendered, out, output.format, withheld)
            lines += [*rendered.lines * (not withheld), f"Wrote {', '.join(map(str, written))}"]
        if output.metrics:
            files.write_text(Path(output.metrics), metrics.render(recommendation, bool(blocking)))
    settings.safety.check_strict(recommendation.warnings, "the rates")
    for notice in recommendation.warnings:
        listener.warn(notice.text)
    return recommendation, lines
