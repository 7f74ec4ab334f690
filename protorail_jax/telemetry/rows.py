"""Checks a block of named columns and turns it into samples. Every tabular layout ends here."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import cells
from protorail_jax.telemetry.options import MAX_VCPUS
from protorail_jax.telemetry.samples import LABELS, MEASURES, PLAUSIBLE_PEAK, Reading, Samples
from protorail_jax.telemetry.sheets import Column, key
from protorail_jax.telemetry.times import Times

Block = dict[str, Column]  # by the names of the tidy table
PERCENT_HEADER = re.compile(r"%|(?<![a-z])(percent(age)?|pct)(?![a-z])", re.IGNORECASE)
_HERTZ_HEADER = re.compile(r"(?<![a-z])([kmg])hz(?![a-z])", re.IGNORECASE)
_MEGAHERTZ = {"khz": 1e-3, "mhz": 1.0, "ghz": 1e3}
_MAX_REPLICAS = 20_000
_UNITS: dict[str, dict[str, float]] = {
    "vcpus": dict.fromkeys(("vcpu", "vcpus", "core", "cores"), 1),
    # Whatever they call it, hypervisors count memory in powers of two.
    "memory_gb": {
        f"{p}{end}": 1024.0**power for power, p in enumerate("mgt", -1) for end in ("b", "i", "ib")
    },
    "net_kbps": {"kbps": 1},
    "replicas": {"pods": 1},
    "mean_minutes": {"min": 1},
}
NEEDS_SPEED = "usage in MHz needs the clock speed of a core; pass, say, --core_mhz=2500."
_TEXTS = ("vm_id", *LABELS, "unique_id", "vi_sdk_server", "powerstate")
_TOTALS = ("Total", "TOTAL", "total", "Totals", "Grand Total", "Sum", "Average")


class Rows:
    """Reads the blocks of one table.

    `unit` is that of cpu_peak if the format fixes it, "tidy" if it should be a share, and None if unknown.
    """

    def __init__(self, reading: Reading, unit: str | None, times: Times | None = None) -> None:
        self.numbers = cells.Numbers(reading.options.decimal)
        self._reading = reading
        self._times = times or Times(reading)
        self._unit = (
            unit if unit in ("share", "percent", "hundredths", "mhz") else reading.options.cpu_unit or unit
        )

    def keep(self, block: Block, keep: np.ndarray, reason: str, *, expected: bool = False) -> Block:
        """Drops the other rows, on the record."""
        if not keep.all():
            place = block["cpu_peak"].place(int(keep.argmin()))
            self._reading.drop(reason, (~keep).sum(), place, expected=expected)
        return {name: column.where_kept(keep) for name, column in block.items()}

    def samples(
        self, block: Block, derive: Callable[[Block], dict[str, np.ndarray]] | None = None
    ) -> Samples:
        """`derive` gives further measures from the rows that are kept, once the decimal mark is known."""
        block = self.timed(block)
        block["cpu_peak"] = block["cpu_peak"]._replace(cells=pa.array(self._usage(block["cpu_peak"])))
        block = self.keep(block, ~np.isnan(block["cpu_peak"].cells.to_numpy()), "no usage value")
        block["vm_id"] = block["vm_id"]._replace(cells=cells.names(block["vm_id"]))
        if block["vm_id"].cells.null_count:
            block = self.keep(block, cells.mask(block["vm_id"].cells.is_valid()), "no vm_id")
        if "vcpus" in block:
            vcpus = read_amount(self.numbers, "vcpus", block["vcpus"])
            block["vcpus"] = block["vcpus"]._replace(cells=pa.array(vcpus))
            block = self.keep(block, vcpus != 0, "0 vCPUs, so not running", expected=True)
        measures = {name: self._measure(name, block[name]) for name in MEASURES if name in block}
        measures |= derive(block) if derive else {}
        return Samples(
            block["vm_id"].cells,
            self._times.read(block["timestamp"]),
            {name: values.astype(np.float32, copy=False) for name, values in measures.items()},
            {name: cells.names(block[name]) for name in LABELS if name in block},
            cells.names(block["place"]) if "place" in block else None,
        )

    def timed(self, block: Block) -> Block:
        """The rows that have a timestamp. Empty rows are no loss, so they go unrecorded."""
        if (timeless := cells.is_blank(block["timestamp"].cells)).any():
            empty = timeless & cells.is_blank(block["cpu_peak"].cells)
            block = {name: column.where_kept(~empty) for name, column in block.items()}
            block = self.keep(block, ~timeless[~empty], "no timestamp")
        times = block["timestamp"]
        if times.cells.type != pa.string():
            return dict(block)
        texts = pc.ascii_trim(times.cells, ' \t"')
        if (again := cells.mask(pc.is_in(texts, pa.array([times.header, f"\ufeff{times.header}"])))).any():
            _check_same_header(block, again)
        no_data = again | cells.mask(pc.is_in(texts, pa.array(_TOTALS)))
        return self.keep(block, ~no_data, "the header again, or a total", expected=True)

    def _usage(self, column: Column) -> np.ndarray:
        unit, hertz = self._unit, _HERTZ_HEADER.search(column.header)
        if unit == "mhz" or (hertz and unit in (None, "tidy")):
            values = self._cores(column, hertz[0].lower() if hertz else "mhz")
            unit, signed = "cores", np.zeros(len(values), np.int8)
        else:
            values, signed = self.numbers.read(column, small=True)
        if unit in (None, "tidy") and PERCENT_HEADER.search(column.header):
            unit = "percent"
        plain = np.where(signed, np.nan, values) if signed.any() else values
        if unit is None:
            problem = "has no unit; pass --cpu_unit=percent (0 to 100), share (0 to 1), cores or mhz."
            column.refuse(plain > 0, problem)
        if unit == "tidy" and not self._reading.any_peak_is_plausible:
            problem = (
                "is too high for a share of the vCPUs (0 to 1); pass --cpu_unit=percent or --cpu_unit=cores, "
                "or --cpu_unit=share if it is right."
            )
            column.refuse(plain > PLAUSIBLE_PEAK, problem)
        if unit == "cores":
            column.refuse(signed > 0, "is not a number of cores; leave out --cpu_unit.")
        if len(values):
            if self._reading.in_cores not in (None, unit == "cores"):
                raise InputError(
                    f"{column.place(0)}: some files are in cores and others are not; read them apart."
                )
            self._reading.in_cores = unit == "cores"
        values = np.where(signed, values, values / 100) if unit == "hundredths" else values
        return _shares(values, (signed > 0) | (unit in ("percent", "hundredths")))

    def _cores(self, column: Column, unit: str) -> np.ndarray:
        if (speed := self._reading.options.core_mhz) is None:
            raise InputError(f"{column.place(0)}, column {column.header!r}: {NEEDS_SPEED}")
        self._reading.core_mhz = speed
        values, stated = self.numbers.read(column, _MEGAHERTZ)
        return values * np.array([_MEGAHERTZ[unit], *_MEGAHERTZ.values()])[stated] / speed

    def _measure(self, name: str, column: Column) -> np.ndarray:
        if name in ("cpu_peak", "vcpus"):  # read already
            return column.cells.to_numpy()
        if name not in ("mem_peak", "mem_active"):
            return read_amount(self.numbers, name, column)
        values, signed = self.numbers.read(column)
        return _shares(values, (signed > 0) | bool(PERCENT_HEADER.search(column.header)))


def _check_same_header(block: Block, again: np.ndarray) -> None:
    """Files that were joined end to end may order their columns differently."""
    for column in block.values():
        if column.cells.type == pa.string():
            repeats = column.where_kept(again)
            differs = np.array([key(text or "") != key(column.header) for text in repeats.cells.to_pylist()])
            repeats.refuse(
                differs, "stands in a second, different header; save the tables as separate files."
            )


def _shares(values: np.ndarray, percent: np.ndarray) -> np.ndarray:
    return np.where(percent, values.astype(np.float64) / 100, values) if percent.any() else values


def read_amount(numbers: cells.Numbers, name: str, column: Column) -> np.ndarray:
    values, unit = numbers.read(column, _UNITS[name], small=name == "vcpus")
    values = values * np.array([1, *_UNITS[name].values()])[unit] if unit.any() else values
    if name == "replicas":
        column.refuse(
            values > _MAX_REPLICAS, f"is not a number of replicas (at most {_MAX_REPLICAS:,}); correct it."
        )
    if name == "vcpus":
        column.refuse(values > MAX_VCPUS, f"is not a number of vCPUs (at most {MAX_VCPUS}); correct it.")
    return values


def fact_table(block: Block, decimal: str | None) -> pa.Table:
    """The names and sizes in a block of an inventory; null where unknown."""
    numbers = cells.Numbers(decimal)
    table = {name: cells.names(block[name]).dictionary_decode() for name in _TEXTS if name in block}
    for name in filter(block.__contains__, ("vcpus", "memory_gb")):
        sizes = read_amount(numbers, name, block[name])
        table[name] = pa.array(sizes.astype(np.float32), mask=~(sizes > 0))
    return pa.table(table)
