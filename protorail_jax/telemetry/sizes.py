"""Completes the VMs' sizes: from their other hours, then the inventory, then `--default_vcpus`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import slots
from protorail_jax.telemetry.hourly import Hourly
from protorail_jax.telemetry.samples import LABELS, UNKNOWN, Reading


def complete(hourly: Hourly, reading: Reading, source: str) -> None:
    """Also takes labels from the inventory, and turns cores into shares."""
    live, vm_ids = hourly.live, pa.array(hourly.vm_ids, pa.string())
    listed = [
        table.take(pc.index_in(vm_ids, table["vm_id"].combine_chunks())) for table in reading.inventories
    ]
    if reading.options.inventory and (absent := listed[0]["vm_id"].is_null().to_numpy()).any():
        reading.warn(f"The inventory does not list {_which(absent, hourly)}.")
    for name in LABELS:
        own = pa.array(hourly.labels.get(name, [""] * len(vm_ids)), pa.string())
        hourly.labels[name] = pc.coalesce(*_columns(listed, name), own).to_numpy(zero_copy_only=False)
        if not any(hourly.labels[name]):
            del hourly.labels[name]
    for name in ("memory_gb", "vcpus"):
        nothing = pa.array(np.full(len(vm_ids), UNKNOWN))
        fallback = np.array(pc.coalesce(*_columns(listed, name), nothing), np.float32)
        if name not in hourly.measures:
            if name != "vcpus" and (fallback < 0).all():
                continue
            hourly.measures[name] = np.full(live.shape, UNKNOWN)
        sizes = hourly.measures[name]
        sizes[sizes == 0] = UNKNOWN
        unsized = sizes.max(axis=1) < 0
        if name == "vcpus":
            _use_default(fallback, unsized & (fallback < 0), hourly, reading, source)
        sizes[unsized] = fallback[unsized, None]
        with_gaps = np.flatnonzero((live & (sizes < 0)).any(axis=1) & ~unsized)
        for part in slots.parts((len(with_gaps), sizes.shape[1])):
            sizes[with_gaps[part]] = slots.carried_forward(sizes[with_gaps[part]])
    usage, vcpus = hourly.measures["cpu_peak"], hourly.measures["vcpus"]
    if reading.in_cores:
        np.divide(usage, vcpus, out=usage, where=live)
    if (left_out := vcpus.max(axis=1) < 0).any():
        reading.drop("no size", live[left_out].sum())
        reading.rows -= int(live[left_out].sum())
        usage[left_out] = UNKNOWN
        hourly.trim()


def _columns(tables: list[pa.Table], name: str) -> list[pa.Array]:
    return [table[name].combine_chunks() for table in tables if name in table.column_names]


def _which(vms: np.ndarray, hourly: Hourly) -> str:
    return f"{vms.sum():,} of {len(vms):,} VMs, such as {hourly.vm_ids[vms.argmax()]!r}"


def _use_default(
    vcpus: np.ndarray, unsized: np.ndarray, hourly: Hourly, reading: Reading, source: str
) -> None:
    if not unsized.any():
        return
    which, default = _which(unsized, hourly), reading.options.default_vcpus
    if default is None and reading.leaves_out_unsized and not unsized.all():
        reading.warn(
            f"The size is unknown for {which}. They are left out; see --inventory and --default_vcpus.",
            None if reading.containers else "unknown_size",
        )
        return
    if default is None:
        raise InputError(
            f"{source}: vcpus is unknown for {which}. Add a vcpus column, list the sizes in --inventory, "
            "or pass --default_vcpus."
        )
    vcpus[unsized] = default
    reading.warn(f"The size is assumed to be {default:g} vCPUs for {which}.", "unknown_size")
