"""`train`: a checkpoint from all the data."""

import contextlib
import dataclasses
from pathlib import Path

import pandas as pd

from protorail_jax.advice.table import read_rows
from protorail_jax.advice.targets import check_targets, votes_of
from protorail_jax.core import files, interrupts, own_files
from protorail_jax.core.memo import Memo
from protorail_jax.core.text import counted, percent
from protorail_jax.evaluation import protocol
from protorail_jax.evaluation.backtest import check_inputs
from protorail_jax.evaluation.calibration import fit_and_calibrate, task_of
from protorail_jax.evaluation.curves import Curves
from protorail_jax.evaluation.policies import policy_of
from protorail_jax.jobs import resuming
from protorail_jax.jobs.settings import Listener, TrainSettings
from protorail_jax.kitl.replay import Misfit
from protorail_jax.kitl.session import Session
from protorail_jax.learning.prototype_policy import tells_kinds
from protorail_jax.learning.trainer import Stretch
from protorail_jax.report import figures
from protorail_jax.report.config import write_config
from protorail_jax.report.curves import check_tensorboard, curves_figure, write_events
from protorail_jax.report.fleet_views import Group, groups_of
from protorail_jax.report.prototype_plot import prototype_figure
from protorail_jax.telemetry import freshness, tidy
from protorail_jax.telemetry.load import load_hourly
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained import checkpoint
from protorail_jax.trained.advice import advice_left_out, keeping_kinds
from protorail_jax.trained.model import Model, check_deployable, model_of


def _write(
    model: Model,
    trace: Trace,
    groups: list[Group],
    curves: pd.DataFrame | None,
    settings: TrainSettings,
    out: Path,
) -> None:
    title = "Prototypes and their members"
    figure = groups and prototype_figure([each.panel for each in groups], title, synthetic=trace.synthetic)
    with (
        interrupts.held(),
        files.together(out, ["prototypes.png", "curves.csv", "curves.png", "config.json"]) as draft,
    ):
        if figure:
            figures.save(figure, draft / "prototypes.png")
        if curves is not None:
            files.write_csv(draft / "curves.csv", curves)
            figures.save(curves_figure(curves, trace.synthetic), draft / "curves.png")
        write_config(draft, trace, {"command": "train", "settings": settings.as_flags()})
        checkpoint.save(model, out / "checkpoint")
    resuming.clear(out)
    if settings.own.tensorboard and curves is not None:
        write_events(curves, out / "tensorboard")


def run(
    settings: TrainSettings, out: Path | None, listener: Listener, table: pd.DataFrame | None = None
) -> tuple[Model, list[str]]:
    """Returns the first seed's model, calibrated on the data's last hours, and the lines to print.

    `out` is the folder to write, if any. A `table` stands in for `--data`.
    """
    if out:
        files.check_output_folder(out / "checkpoint")
    if settings.own.tensorboard:
        check_tensorboard()
    with files.claimed(out) if out else contextlib.nullcontext():
        try:
            return _train(settings, out, listener, table)
        except Misfit:
            if out:  # a training whose log is refused has nothing to resume
                resuming.clear(out)
            raise


def _train(
    settings: TrainSettings, out: Path | None, listener: Listener, table: pd.DataFrame | None
) -> tuple[Model, list[str]]:
    chosen, site = settings.own.policy, settings.site
    name = chosen if isinstance(chosen, str) else own_files.name_of(chosen)
    policy = policy_of(chosen, settings.model, "policy")
    check_deployable(name, policy)
    if settings.own.checkpoint:
        given = (settings.model.encoder, settings.model.head, settings.model.loss, site.packer)
        parts = [part for part in given if own_files.names_a_part(part) or not isinstance(part, str | None)]
        earlier = checkpoint.load(settings.own.checkpoint, parts)
        if tells_kinds(policy) and tells_kinds(earlier.policy):
            policy = keeping_kinds(policy, earlier)
        else:
            without = "it has none" if tells_kinds(policy) else f"{name} has none"
            listener.warn(f"--checkpoint hands on no kinds, since {without}.")
        if earlier.advice and not settings.advice.advice:
            listener.warn(advice_left_out(earlier))
    rows = read_rows(settings.advice.advice, settings.data)
    feedback = Session(settings.expert, settings.queries, {name: policy}, out)
    risk = feedback.seeded(settings.own.risk_options)
    hourly, audit = load_hourly(settings.data, table)
    stray = freshness.drop_stray_rows(hourly)  # they would make the model seem newer than it is
    trace = tidy.to_trace(hourly, audit.source, audit.synthetic).by_replica()
    check_inputs(trace, site, risk)
    hours = protocol.final_calibration(trace)
    rows += feedback.carried_over(trace, site, [hours[0]])
    policy = feedback.attach(name, policy, trace)
    votes = votes_of(rows, trace)
    if not tells_kinds(policy):  # else the names are known only after training
        check_targets(votes, ())
    if audit.overstated:
        listener.note(audit.overstated)
    for notice in (*audit.notices, *stray):
        listener.warn(notice.text)

    stretches = resuming.Resuming(out, trace.digest(), listener.note) if out else Stretch.run
    curves = Curves(policy, trace.fleet, hours, task_of(site, risk), stretches)
    task = dataclasses.replace(task_of(site, risk), advice=votes, record=curves, memo=Memo())
    calibrated = fit_and_calibrate({name: policy}, trace.fleet, hours, task, risk.level, listener.track)[name]
    lines, model = feedback.finish(rows), model_of(name, policy, calibrated, trace, site, risk, advice=rows)
    model = dataclasses.replace(model, platform=settings.platform.platform)
    check_targets(votes, [prototype.name for prototype in model.prototypes])
    cautions, days = calibrated.caution, len(trace.fleet.observed_hours()) / 24
    spread = f" ({cautions.min():.2f} to {cautions.max():.2f} over {len(cautions)} seeds)" * (risk.seeds > 1)
    lines += [
        f"Trained {name} on {trace.label}: {counted(audit.vms, 'VM')}, {days:.1f} days.",
        f"Caution is {model.caution.value:.2f}{spread}, for {percent(risk.risk)} hot host-hours.",
    ]
    if cost := model.caution.margin_cost:
        more = ", and three weeks of data would lower it" if days < 21 else ""
        lines.append(f"Its margin for doubt costs {cost:.0%} more hosts than just keeping the budget{more}.")
    if tells_kinds(policy):
        lines.append(f"Kinds: {', '.join(prototype.name for prototype in model.prototypes)}.")
    if out:
        last_hour = trace.fleet.live.shape[1] - 1
        groups = groups_of(policy, model.parameters, model.prototypes, trace, last_hour, site.max_cluster_vms)
        _write(model, trace, groups, curves.table(), settings, out)
        for group in groups:
            if getattr(policy, "kept_kinds", None) and not group.panel.member_count:
                listener.warn(
                    f"No VM is of the kind {group.prototype.name!r} now; without --checkpoint, `train` finds "
                    "kinds afresh."
                )
        lines.append(f"Wrote {out / 'checkpoint'}")
    for caveat in model.caveats():
        listener.warn(caveat)
    if out and (out / "results.csv").exists():
        listener.warn("The tables and report in --out are of an earlier back-test's model.")
    return model, lines
