"""Between hourly peaks, the Trace and the tidy table."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from protorail_jax.core.files import replacing
from protorail_jax.core.fleet import Fleet, hour_of_week, last_live
from protorail_jax.core.notices import Notice
from protorail_jax.telemetry import slots
from protorail_jax.telemetry.hourly import HOST_CODE, Hourly
from protorail_jax.telemetry.samples import LABELS, MEASURES, SECONDS_PER_HOUR, UNKNOWN
from protorail_jax.telemetry.trace import Trace

# In the metadata of a Parquet file that `ingest` wrote, whose units need no second check.
ORIGIN_KEY, MEASURED, SYNTHETIC = b"protorail.origin", b"measured", b"synthetic"
# There too, as JSON: what was wrong with the source, where the table itself no longer shows it.
NOTICES_KEY, _LASTING_CAUSES = b"protorail.notices", ("missing_vms", "unknown_size", "conflicting_inputs")
GUESTS_KEY = b"protorail.guests"  # and what the exporter said of its guests
CORE_MHZ_KEY = b"protorail.core_mhz"  # and the speed by which MHz became shares
UNNAMED_CLUSTER = "(none)"
_FLEET_FIELDS = dict(zip(MEASURES, ("cpu", "vcpus", "memory_gb", "mem", "net_kbps"), strict=False))


def to_trace(hourly: Hourly, source: str, synthetic: bool) -> Trace:
    """Clips the arrays of `hourly` in place and hands them over."""
    live = hourly.live
    arrays = {}
    if hourly.fine is not None:
        for part in slots.parts(hourly.fine.shape):
            hourly.fine[part] = hourly.usage_by_slot(part).clip(0, 1)
    for name, field in _FLEET_FIELDS.items():
        if (values := hourly.measures.get(name)) is None:
            arrays[field] = np.broadcast_to(np.float32(0), live.shape)
        else:
            arrays[field] = np.clip(values, 0, 1 if name.endswith("_peak") else None, out=values)
            values *= live
    unlabelled = np.full(len(live), "", object)
    service, cluster, host = (hourly.labels.get(name, unlabelled) for name in LABELS)
    services, service = _coded(service, none=-1)
    clusters, cluster = _coded(
        np.where(cluster == "", UNNAMED_CLUSTER, cluster) if any(cluster) else cluster, none=0
    )
    start = np.datetime64(hourly.first_hour, "h")
    fleet = Fleet(
        live=live,
        service=service,
        cluster=cluster,
        first_hour_of_week=hour_of_week(start),
        fine_cpu=hourly.fine,
        **arrays,
    )
    if (replicas := hourly.measures.get("replicas")) is not None:
        replicas = (replicas.clip(1).round() * live).astype(np.int32) if replicas.max() > 1 else None
    hosts = tuple(host) if any(host) else ()
    return Trace(
        fleet,
        tuple(hourly.vm_ids),
        start,
        source,
        services,
        clusters,
        synthetic,
        hosts,
        replicas,
        hourly.listed_as,
        measured_on=hourly.measures[HOST_CODE].astype(np.int32) if HOST_CODE in hourly.measures else None,
        host_names=hourly.host_names,
        guests=hourly.guests,
        core_mhz=hourly.core_mhz,
        mem_active=hourly.measures["mem_active"].clip(0, 1) if "mem_active" in hourly.measures else None,
    )


def _coded(labels: np.ndarray, none: int) -> tuple[tuple[str, ...], np.ndarray]:
    codes = {name: code for code, name in enumerate(sorted(set(labels) - {""}))}
    return tuple(codes), np.array([codes.get(label, none) for label in labels], np.int32)


def from_trace(trace: Trace) -> Hourly:
    fleet, measures = trace.fleet, {}
    for name, field in _FLEET_FIELDS.items():
        values = np.asarray(getattr(fleet, field), np.float32)
        if name == "cpu_peak" or values.any():
            known = values > 0 if name == "memory_gb" else fleet.live
            measures[name] = np.where(known, values, UNKNOWN)
    labels = {
        name: np.array([*names, ""], object)[np.asarray(codes)]
        for name, names, codes in zip(
            LABELS[:2], (trace.services, trace.clusters), (fleet.service, fleet.cluster), strict=True
        )
        if names
    }
    if trace.hosts:
        labels["host"] = np.array(trace.hosts, object)
    if trace.replicas is not None:
        measures["replicas"] = np.where(fleet.live, trace.replicas.astype(np.float32), UNKNOWN)
    first_hour = int(trace.start.astype("datetime64[h]").astype(np.int64))
    return Hourly(list(trace.vm_ids), first_hour, measures, labels, fleet.fine_cpu)


def tidy_batches(hourly: Hourly) -> Iterator[pa.RecordBatch]:
    """A row for each live VM-hour, or each of its slots, sorted by VM and time."""
    usage = hourly.measures["cpu_peak"]
    per_hour = 1 if hourly.fine is None else hourly.fine.shape[-1]
    for part in slots.parts((*usage.shape, per_hour)):
        live = usage[part] >= 0
        vms, steps = np.nonzero(live.repeat(per_hour, axis=1))
        seconds = hourly.first_hour * SECONDS_PER_HOUR + steps * (SECONDS_PER_HOUR // per_hour)
        columns = {
            "vm_id": pa.array(hourly.vm_ids[part], pa.string()).take(vms),
            "timestamp": pa.array(seconds * 1000, pa.timestamp("ms", "UTC")),
            "cpu_peak": pa.array(hourly.usage_by_slot(part)[live].ravel()),
        }
        for name in filter(hourly.measures.__contains__, MEASURES[1:]):
            values = hourly.measures[name][part][live].repeat(per_hour)
            columns[name] = pa.array(values, mask=values < 0)
        for name in filter(hourly.labels.__contains__, LABELS):
            labels = hourly.labels[name][part]
            columns[name] = pa.array(labels, pa.string(), mask=labels == "").take(vms)
        if HOST_CODE in hourly.measures:  # the last hour keeps the label, which an inventory may have set
            codes = hourly.measures[HOST_CODE][part].astype(np.int32)
            codes[np.arange(len(live)), last_live(live)] = -1
            codes = codes[live].repeat(per_hour)
            measured_on = pa.array(hourly.host_names, pa.string()).take(pa.array(codes, mask=codes < 0))
            columns["host"] = pc.coalesce(measured_on, columns["host"])
        yield pa.record_batch(columns)


def to_frame(hourly: Hourly) -> pd.DataFrame:
    return pa.Table.from_batches(tidy_batches(hourly)).to_pandas()


def write_tidy_parquet(path: Path, hourly: Hourly, synthetic: bool, notices: Iterable[Notice] = ()) -> None:
    batches = tidy_batches(hourly)
    first = next(batches)
    lasting = json.dumps([notice for notice in notices if notice.cause in _LASTING_CAUSES])
    clusters = dict(zip(hourly.vm_ids, hourly.labels.get("cluster", ()), strict=False))
    guests = [
        guest._replace(cluster=clusters.get(guest.name, guest.cluster), place="")
        for guest in hourly.guests.values()
    ]
    metadata = {
        ORIGIN_KEY: SYNTHETIC if synthetic else MEASURED,
        NOTICES_KEY: lasting,
        GUESTS_KEY: json.dumps(guests),
        CORE_MHZ_KEY: json.dumps(hourly.core_mhz),
    }
    schema = first.schema.with_metadata(metadata)
    with replacing(path) as partial, pq.ParquetWriter(partial, schema, compression="zstd") as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


def write_tidy_csv(path: Path, hourly: Hourly) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        for index, batch in enumerate(tidy_batches(hourly)):
            columns = {name: _as_written(batch[name]) for name in batch.schema.names}
            pyarrow.csv.write_csv(pa.table(columns), file, pyarrow.csv.WriteOptions(include_header=not index))


def _as_written(column: pa.Array) -> pa.Array:
    if column.type == pa.string():  # a spreadsheet must not run a name as a formula
        return pc.replace_substring_regex(column, r"^([=+\-@])", r"'\1")
    return column.cast(pa.timestamp("s", "UTC")) if pa.types.is_timestamp(column.type) else column
