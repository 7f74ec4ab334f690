"""`plan`: from hosts and today's placement to the moves to make."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from protorail_jax.advice.table import read_rows
from protorail_jax.advice.targets import votes_of
from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice, withheld_text
from protorail_jax.core.spreading import spread_over
from protorail_jax.jobs import plan_answer, plan_files
from protorail_jax.jobs.plan_files import Planned
from protorail_jax.jobs.settings import Listener, PlanSettings
from protorail_jax.learning.prototype_policy import tells_kinds
from protorail_jax.planning import (
    advice,
    allocation,
    coarse,
    collected,
    previous,
    scripts,
    sizes,
)
from protorail_jax.planning.estate import Estate, estate_of, synthetic_estate
from protorail_jax.planning.hosts import hosts_of
from protorail_jax.planning.options import PlanOptions
from protorail_jax.planning.vms import vms_of
from protorail_jax.report import plan_wording
from protorail_jax.telemetry import freshness, tidy
from protorail_jax.telemetry.collect.folder import Manifest
from protorail_jax.telemetry.load import load_hourly
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.trace import Trace


def _trace(data: DataOptions, table: pd.DataFrame | None) -> tuple[Trace, list[Notice]]:
    if table is None and not data.data:
        if data.inventory:
            return allocation.no_usage(Path(data.inventory).name), []
        data = dataclasses.replace(data, step_minutes=data.step_minutes or 5)
    hourly, audit = load_hourly(data, table)
    notices = coarse.allow_for_means(hourly, [*audit.notices, *freshness.drop_stray_rows(hourly)])
    trace = tidy.to_trace(hourly, audit.source, audit.synthetic).by_replica()
    return trace, notices + freshness.staleness(trace)


def _kinds(settings: PlanSettings) -> tuple[np.ndarray, list[Notice]]:
    from protorail_jax.jobs.inputs import read_model  # Orbax is slow to import, and most plans need no model
    from protorail_jax.trained.advice import advice_left_out

    model = read_model(str(settings.plan.checkpoint), settings.parts)
    if not tells_kinds(model.policy):
        raise InputError(
            f"--checkpoint holds {model.name}, which has no kinds; train with --policy=protorail."
        )
    notices = []
    if model.advice and not settings.advice.advice:
        notices.append(Notice(advice_left_out(model)))
    return np.asarray(model.parameters["prototypes"][model.parameters["alive"]]), notices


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
    if options.resize not in (None, sizes.ADVISED):
        estate = dataclasses.replace(estate, new_sizes=sizes.read(str(options.resize), estate, data.decimal))
    if options.previous and estate.is_new:
        raise InputError("--previous compares with today's placement; give --hosts and each VM's host.")
    if options.checkpoint:
        kinds, left_out = _kinds(settings)
        estate, notices = dataclasses.replace(estate, kinds=kinds), notices + left_out
    votes, unmatched = advice.on_vms(votes_of(rows, trace) if trace.vm_ids else (), trace)
    return dataclasses.replace(estate, advice=votes), notices + unmatched


def _scripts(planned: Planned, estate: Estate, options: PlanOptions) -> dict[str, str]:
    shrunk = sizes.resized(estate, options, estate.hours).vms[sizes.SIZES] < estate.vms[sizes.SIZES]
    placement = planned.placement.set_index("vm_id")["host"]
    vms = estate.vms.assign(planned_host=placement, shrunk=shrunk.any(axis=1))
    if options.goal == "patch":
        return scripts.of_waves(planned.moves, vms, planned.hosts, planned.waves, options.format)
    return scripts.scripts(planned.moves, vms, planned.hosts, options.format)


def _check_outputs(settings: PlanSettings, out: Path) -> None:
    inputs = (*settings.data.paths, settings.plan.hosts, settings.what_if.host_types, settings.advice.advice)
    files.check_outputs([out / name for name in plan_files.FOR_READING], (*inputs, settings.plan.resize))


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
        # On a busy machine, threads make the search's small products far slower.
        threadpool_limits(1, "blas"),
    ):
        root = Path(settings.plan.estate or "").expanduser()
        with files.locked(root) if manifest else contextlib.nullcontext():
            estate, notices = _estate(settings, table, manifest)
        earlier = None
        if settings.plan.previous and estate.trace.vm_ids:
            earlier = previous.read(Path(settings.plan.previous).expanduser(), estate)
        if estate.trace.vm_ids:
            planned, notices = plan_answer.planned(settings, estate, earlier, notices, listener, spread)
        else:
            planned, notices = plan_answer.allocated(settings, estate, notices)
        lines, blocking = plan_wording.lines(planned.summary), settings.safety.blocking(notices)
        if out:
            texts = (
                {}
                if blocking or estate.is_new or planned.moves.empty
                else _scripts(planned, estate, settings.plan)
            )
            if earlier:
                previous.keep_before_replacing(earlier, out)
            if kept_in := plan_files.write(planned, texts, out):
                lines.append(f"The last plan's rollback is kept in {kept_in}.")
            lines.append(f"Wrote the plan to {out}; open {out / 'report.html'}. No cluster was changed.")
    for notice in notices:
        listener.warn(notice.with_cause())
    if blocking and not estate.trace.vm_ids:
        return planned, lines, "No plan can be made without CPU history; the report says what to collect."
    return planned, lines, withheld_text(blocking, "the scripts") if blocking else None
