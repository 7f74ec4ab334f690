"""Tells formats apart by their content, and reads the tidy table."""

import json
from collections.abc import Iterator, Sequence

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import tables, tidy
from protorail_jax.telemetry.formats import (
    aria,
    azure_monitor,
    azure_public,
    bitbrains,
    cloudwatch,
    documents,
    panels,
    proxmox,
    query_range,
    vsphere,
)
from protorail_jax.telemetry.guests import Guest
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.rows import Rows
from protorail_jax.telemetry.samples import LABELS, MEASURES, Reading, Samples
from protorail_jax.telemetry.sheets import NotTelemetry, Sheet, key
from protorail_jax.telemetry.sources import File

REQUIRED = ("vm_id", "timestamp", "cpu_peak")
_COLUMNS = ("vm_id", "timestamp", *MEASURES, *LABELS)
_TIME_NAMES = ("timestamp", "time", "datetime", "date")
_SERIES_NAMES = ("series", "metric")  # Grafana's long layout


def read_file(file: File, reading: Reading) -> Iterator[Samples]:
    """The samples of a file in any known format. What is learned on the way goes into `reading`."""
    if file.is_json:
        yield from _json(file, reading)
    elif azure_public.is_readings(file):
        yield from azure_public.read(file, reading)
    elif azure_public.is_vm_table(file) and not file.alone:
        reading.inventories.append(azure_public.vm_table(file))
    else:
        mapping = _mapping(reading.options)
        sheets = tables.sheets_of(file, lambda row: _header_score(row, mapping))
        for sheet in sheets:
            reading.file = sheet.name if len(sheets) > 1 else reading.file
            yield from read_sheet(sheet, reading, file)


def _json(file: File, reading: Reading) -> Iterator[Samples]:
    found, product, place = False, azure_monitor.NAME, reading.file or file.name
    try:
        answers = list(documents.objects(file))
        if answers and proxmox.is_point(answers[0]):
            product = proxmox.NAME
            yield from proxmox.read(answers, file, reading)
            return
        for number, answer in enumerate(answers):
            reader = next(
                (each for each in (cloudwatch, query_range) if each.is_answer(answer)), azure_monitor
            )
            product, reading.file = reader.NAME, f"{place}, answer {number + 1}" if number else place
            for samples in reader.read(answer, file, reading):
                found = True
                yield samples
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{file.name} is not laid out as {product} answers; save the answer unchanged."
        ) from None
    if not found:
        raise NotTelemetry(
            f"{file.name} is JSON, but not Azure Monitor's answer for 'Percentage CPU', nor CloudWatch's for "
            "CPUUtilization, nor one of query_range with data, nor Proxmox's rrddata; save it as CSV."
        )


def read_sheet(sheet: Sheet, reading: Reading, file: File | None = None) -> Iterator[Samples]:
    """As `read_file`, for one table. Some layouts take a VM's name from its `file`."""
    mapping = _mapping(reading.options)
    found = _positions(sheet, mapping)
    if set(REQUIRED) <= set(found):
        return _long(sheet, found, "cpu_peak" in mapping, reading)
    if file and bitbrains.is_header(sheet.header):
        return bitbrains.read(sheet, file, reading)
    if vsphere.is_header(sheet.header):
        return vsphere.read(sheet, reading)
    if aria.is_header(sheet.header):
        return aria.read(sheet, reading)
    series, value = sheet.find(*_SERIES_NAMES), sheet.find("value")
    only_three = sum(map(bool, sheet.header)) == 3  # a fourth column may be what names the VM
    if only_three and "timestamp" in found and series is not None and value is not None:
        return panels.read_series(sheet, found | {"vm_id": series, "cpu_peak": value}, reading)
    others = [at for at, name in enumerate(sheet.header) if name and at != found.get("timestamp")]
    if file and "timestamp" in found and "vm_id" not in found:
        if "cpu_peak" in found and (len(others) == 1 or not file.alone):
            return panels.read_one_vm(sheet, found, None if "cpu_peak" in mapping else "tidy", file, reading)
        if len(others) == 1 and (
            value is not None or (not file.alone and panels.is_quantity(sheet.header[others[0]]))
        ):
            return panels.read_one_vm(sheet, found | {"cpu_peak": others[0]}, None, file, reading)
    if (
        set(found) - {"host", "replicas", "mean_minutes"} == {"timestamp"}
        and len(sheet.header) > 1
        and value is None
    ):
        return panels.read_wide(sheet, found["timestamp"], reading)
    missing = [name for name in REQUIRED if name not in found]
    raise NotTelemetry(
        f"{sheet.name}: no column is named {' or '.join(missing)}; it has {sheet.shown_header()}. "
        f"Rename yours, or pass --columns={','.join(f'{name}=NAME' for name in missing)}."
    )


def _mapping(options: DataOptions) -> dict[str, str]:
    mapping = {}
    for entry in options.columns:
        ours, _, theirs = (part.strip() for part in entry.partition("="))
        if ours not in _COLUMNS or not theirs:
            raise InputError(
                f"--columns: {entry!r} must be OURS=YOURS, with OURS among {', '.join(_COLUMNS)}."
            )
        mapping[ours] = theirs
    return mapping


def _names(column: str, mapping: dict[str, str]) -> tuple[str, ...]:
    if column in mapping:
        return (mapping[column],)
    return _TIME_NAMES if column == "timestamp" else (column, f"{column}%")


def _header_score(row: Sequence[str], mapping: dict[str, str]) -> int:
    keys = set(map(key, row))
    known = [*(_names(column, mapping) for column in _COLUMNS), _SERIES_NAMES, ("value",), ("entity",)]
    return sum(not keys.isdisjoint(map(key, names)) for names in known) + 3 * (
        bitbrains.is_header(row) or aria.is_header(row)
    )


def _positions(sheet: Sheet, mapping: dict[str, str]) -> dict[str, int]:
    found = sheet.positions({name: _names(name, mapping) for name in _COLUMNS})
    if absent := [theirs for ours, theirs in mapping.items() if ours not in found]:
        raise NotTelemetry(f"{sheet.name}: --columns names {absent[0]!r}, but it has {sheet.shown_header()}.")
    if "host" not in mapping and found.get("host") == found.get("vm_id"):
        found.pop("host", None)
    split = None not in (sheet.find("date"), sheet.find("time"))
    if split and "timestamp" not in mapping and sheet.find("timestamp") is None:
        raise InputError(f"{sheet.name}: date and time are in two columns; join them as timestamp.")
    return found


def _long(sheet: Sheet, found: dict[str, int], mapped_usage: bool, reading: Reading) -> Iterator[Samples]:
    reading.layouts.add("table with --columns" if reading.options.columns else "tidy table")
    origin = sheet.metadata.get(tidy.ORIGIN_KEY)
    reading.any_peak_is_plausible |= origin is not None
    reading.synthetic |= origin == tidy.SYNTHETIC
    for text, cause in json.loads(sheet.metadata.get(tidy.NOTICES_KEY, b"[]")):
        reading.warn(text, cause)
    reading.guests += map(Guest._make, json.loads(sheet.metadata.get(tidy.GUESTS_KEY, b"[]")))
    reading.core_mhz = json.loads(sheet.metadata.get(tidy.CORE_MHZ_KEY, b"null")) or reading.core_mhz
    rows = Rows(reading, "share" if origin else None if mapped_usage else "tidy")
    return map(rows.samples, sheet.named_blocks(found))
