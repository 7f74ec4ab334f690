"""Any supported source to a Trace, with an audit. Every source streams through one path."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.telemetry import (
    inventory,
    joining,
    layouts,
    prometheus,
    sizes,
    slots,
    sources,
    tidy,
    times,
)
from protorail_jax.telemetry.audit import Audit, audit
from protorail_jax.telemetry.grid import MAX_VM_HOURS, Grid
from protorail_jax.telemetry.hourly import Hourly
from protorail_jax.telemetry.options import STEPS, DataOptions
from protorail_jax.telemetry.samples import FINE_MINUTES, SECONDS_PER_HOUR, UNKNOWN, Reading, Samples
from protorail_jax.telemetry.sheets import NotTelemetry, frame_sheet
from protorail_jax.telemetry.trace import Trace

_BEFORE, _AFTER, _NOT_DRAWN = "before --since", "after --until", "outside --vm_share"
_NEED_DATA = ("preset", "cpu_query", "columns")


def load(options: DataOptions, table: pd.DataFrame | None = None) -> tuple[Trace, Audit]:
    """Reads the `table`, in any layout that a file may have; else `options.data`, or the synthetic fleet."""
    hourly, found = load_hourly(options, table)
    return tidy.to_trace(hourly, found.source, found.synthetic), found


def to_table(trace: Trace) -> pd.DataFrame:
    """The tidy table: a row for each live VM-hour, or for each of its slots."""
    return tidy.to_frame(tidy.from_trace(trace))


def load_hourly(options: DataOptions, table: pd.DataFrame | None = None) -> tuple[Hourly, Audit]:
    """As `load`, with nothing clipped."""
    reading = Reading(options)
    if table is not None:
        with sources.guarded(name := "the table"):
            return _fold(functools.partial(layouts.read_sheet, frame_sheet(name, table)), reading, name)
    if options.data is None:
        if stray := next((flag for flag in _NEED_DATA if getattr(options, flag)), None):
            raise InputError(f"--{stray} describes your telemetry, but there is no --data; add it.")
        return _synthetic(reading)
    path = str(options.data)
    if prometheus.is_url(path):
        server = prometheus.connect(options)
        return _fold(functools.partial(prometheus.read, server), reading, server.url)
    if options.preset or options.cpu_query:
        raise InputError("--preset and --cpu_query are for Prometheus; give --data=http://HOST:9090.")
    return _fold(functools.partial(_file_samples, path), reading, Path(path).name or path)


def _file_samples(path: str, reading: Reading) -> Iterator[Samples]:
    passed_over: dict[str, NotTelemetry] = {}  # by file

    def samples_of(files: Iterable[sources.File]) -> Iterator[Samples]:
        for file in files:
            reading.file = "" if file.alone else file.name
            passed_over.pop(file.name, None)
            try:
                with sources.guarded(file.name):
                    yield from layouts.read_file(file, reading)
            except NotTelemetry as error:
                if file.alone:
                    raise
                passed_over[file.name] = error.with_traceback(None)

    listing = reading.options.inventory and Path(reading.options.inventory).resolve()
    yield from samples_of(
        file
        for file in sources.files(path, "data")
        if file.alone or not listing or Path(file.name).resolve() != listing
    )
    # Beside tables that name their VMs, one that names none is more likely a total than a VM.
    if passed_over and (reading.one_vm_a_file or not reading.layouts):
        reading.files_name_vms = True
        yield from samples_of(file for file in sources.files(path, "data") if file.name in passed_over)
    if first := next(iter(passed_over.values()), None):
        if not reading.layouts:
            raise first
        reading.warn(f"Files that hold no telemetry were passed over: {len(passed_over):,}. {first}")


def _gridded(stream: Iterable[Samples], reading: Reading, source: str) -> Grid:
    options = reading.options
    since, until = times.window(options)
    reading.any_peak_is_plausible = options.cpu_unit == "share"
    grid = Grid(source, reading)
    for samples in stream:
        if since is not None:
            samples = _kept(samples, samples.seconds >= since, _BEFORE, reading)
        if until is not None:
            samples = _kept(samples, samples.seconds <= until, _AFTER, reading)
        if options.vm_share < 1:
            names = samples.vm_id.dictionary.to_pylist()
            if options.preset:  # by the id that the VM ends up with, without the platform's
                names = [reading.short_names.get(name, (name,))[0] for name in names]
            drawn = _drawn(names, options.vm_share)
            samples = _kept(samples, drawn[samples.vm_id.indices.to_numpy()], _NOT_DRAWN, reading)
        grid.add(samples)
        reading.rows += len(samples.seconds) if "cpu_peak" in samples.measures else 0
    if not reading.rows:
        raise _nothing_left(reading, source)
    return grid


def _fold(
    read: Callable[[Reading], Iterable[Samples]], reading: Reading, source: str
) -> tuple[Hourly, Audit]:
    options = reading.options
    listed = None if options.inventory is None else inventory.facts(options.inventory, options)
    grid = _gridded(read(reading), reading, source)
    if shared := grid.shared_names():
        if options.data and Path(options.data).is_fifo():
            raise InputError(
                f"{source}: several VMs are named {min(shared)!r}; save the data as a file first."
            )
        del grid
        reading = Reading(options, shared=shared)
        grid = _gridded(read(reading), reading, source)
    hourly, conflicts = grid.finish()
    if listed is not None:
        reading.inventories.insert(0, joining.joined(listed, hourly, grid.vms, reading))
    sizes.complete(hourly, reading, source)
    hourly.core_mhz = reading.core_mhz
    step_seconds = grid.step_seconds()
    minutes = round((step_seconds or SECONDS_PER_HOUR) / 60)
    # Platforms keep their newest samples finer than the rest.
    finest = min(minutes, round((grid.step_seconds(HOURS_PER_DAY) or SECONDS_PER_HOUR) / 60))
    own_step = max(step for step in STEPS if step <= max(finest, STEPS[0]))
    step = options.step_minutes or own_step
    if step < own_step:
        reading.warn(f"The samples are coarser than --step_minutes={step}, so each fills several slots.")
    mean_minutes = max(minutes * reading.means, reading.rate_minutes)
    if mean_minutes > FINE_MINUTES:
        hourly.measures["mean_minutes"] = np.where(hourly.live, np.float32(mean_minutes), UNKNOWN)
    found = audit(hourly, reading, source, step_seconds, conflicts)
    if step < 60:
        hourly.fine = grid.by_slot(hourly, step, sample=False)[1]
    if own_step < step:
        found = dataclasses.replace(found, overstated=_overstated(grid, hourly, step, own_step))
    return hourly, found


def _overstated(grid: Grid, hourly: Hourly, step: int, own_step: int) -> str | None:
    vms, fine = grid.by_slot(hourly, own_step, sample=True)
    if len(vms) < 2:
        return None
    share = slots.overstatement(fine, hourly.measures["cpu_peak"][vms], hourly.measures["vcpus"][vms], step)
    peaks = "hourly" if step == 60 else f"{step}-minute"
    return (
        f"Summed {peaks} peaks overstate the load at {own_step} minutes by {abs(share):.0%}, measured on "
        f"{len(vms):,} VMs; --step_minutes={own_step} keeps the finer samples."
    )


def _kept(samples: Samples, keep: np.ndarray, reason: str, reading: Reading) -> Samples:
    if "cpu_peak" in samples.measures:
        reading.drop(reason, (~keep).sum(), expected=True)
    return samples.where(keep)


def _drawn(vm_ids: list[str], share: float) -> np.ndarray:
    """By the id alone, so that every file and every run draws the same VMs."""
    return np.array([zlib.crc32(vm.encode()) < share * 2**32 for vm in vm_ids], bool)


def _nothing_left(reading: Reading, source: str) -> InputError:
    if not reading.dropped:
        return InputError(f"{source} holds no rows of telemetry; check --data.")
    reasons = "; ".join(f"{rows:,}: {reason}" for reason, rows in reading.dropped.items())
    return InputError(f"{source}: every row was dropped ({reasons}). Check the data and these flags.")


def _synthetic(reading: Reading) -> tuple[Hourly, Audit]:
    from protorail_jax.telemetry.synthetic import synthetic_trace

    options = reading.options
    if options.synthetic_vms * options.synthetic_days * HOURS_PER_DAY > MAX_VM_HOURS:
        raise InputError(
            f"The limit is {MAX_VM_HOURS:,} VM-hours; lower --synthetic_vms or --synthetic_days."
        )
    since, until = times.window(options)
    step = options.step_minutes or 60  # it is made by the hour, and has finer samples only on request
    trace = synthetic_trace(options.synthetic_vms, options.synthetic_days, step_minutes=step)
    hourly, source = tidy.from_trace(trace), trace.source
    del trace
    usage, per_hour = hourly.measures["cpu_peak"], 60 // step
    seconds = (hourly.first_hour + np.arange(usage.shape[1])) * SECONDS_PER_HOUR
    cuts = {
        _BEFORE: seconds < (seconds[0] if since is None else since),
        _AFTER: seconds > (seconds[-1] if until is None else until),
        _NOT_DRAWN: ~_drawn(hourly.vm_ids, options.vm_share)[:, None],
    }
    for reason, cut in cuts.items():
        reading.drop(reason, (cut & hourly.live).sum() * per_hour, expected=True)
        np.copyto(usage, -1, where=cut)
    reading.rows = int(hourly.live.sum()) * per_hour
    if not reading.rows:
        raise _nothing_left(reading, source)
    hourly.trim()
    reading.synthetic = True
    reading.layouts.add("synthetic")
    return hourly, audit(hourly, reading, source, step * 60, {})
