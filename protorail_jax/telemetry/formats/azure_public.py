"""The Azure Public Dataset, V1 and V2: CSV files without headers."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.telemetry.delimited import csv_sheet, first_row
from protorail_jax.telemetry.rows import Rows, fact_table
from protorail_jax.telemetry.samples import Reading, Samples
from protorail_jax.telemetry.sheets import Column
from protorail_jax.telemetry.sources import File
from protorail_jax.telemetry.times import Times

_READINGS = ("timestamp", "vm_id", "min", "cpu_peak", "avg")
_VM_TABLE = (
    *("vm_id", "service", "deployment", "created", "deleted"),
    *("max", "avg", "p95", "category", "vcpus", "memory_gb"),
)
_CATEGORY = re.compile(r"Delay-insensitive|Interactive|Unk\w+")
_HASH_LENGTH = 40  # ids are longer
# V2 withholds the largest sizes. These are the values that the publisher's notebook uses.
_TOP_BUCKETS = {">24": "30", ">64": "70"}


def _cells(file: File) -> list[str]:
    cells = first_row(file)[0]
    return cells if any(cells[-1:]) else cells[:-1]


def is_readings(file: File) -> bool:
    """Other tables without a header may look alike, so the name or the long hashed id must fit too."""
    cells = _cells(file)
    if len(cells) != len(_READINGS) or not re.fullmatch(r"\d+(\.0)?", cells[0]):
        return False
    return "vm_cpu_readings" in file.stem or len(cells[1]) >= _HASH_LENGTH


def is_vm_table(file: File) -> bool:
    cells = _cells(file)
    return len(cells) == len(_VM_TABLE) and bool(_CATEGORY.fullmatch(cells[_VM_TABLE.index("category")]))


def read(file: File, reading: Reading) -> Iterator[Samples]:
    reading.layouts.add("Azure Public Dataset")
    reading.note("The trace counts seconds from its start, so its dates and weekdays are placeholders.")
    sheet = csv_sheet(file, _READINGS)
    found = {name: _READINGS.index(name) for name in ("vm_id", "timestamp", "cpu_peak")}
    return map(Rows(reading, "percent", Times(reading, epoch=True)).samples, sheet.named_blocks(found))


def _without_buckets(column: Column) -> Column:
    for bucket, size in _TOP_BUCKETS.items():
        column = column._replace(cells=pc.replace_substring(column.cells, bucket, size))
    return column


def vm_table(file: File) -> pa.Table:
    """Sizes, with the subscription as the service."""
    found = {name: _VM_TABLE.index(name) for name in ("vm_id", "service", "vcpus", "memory_gb")}
    return pa.concat_tables(
        fact_table(block | {name: _without_buckets(block[name]) for name in ("vcpus", "memory_gb")}, None)
        for block in csv_sheet(file, _VM_TABLE).named_blocks(found)
    )
