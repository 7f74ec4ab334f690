"""A list view of VMware Aria Operations with an interval breakdown, exported as CSV."""

import re
from collections.abc import Iterator, Sequence

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.rows import NEEDS_SPEED, Rows
from protorail_jax.telemetry.samples import Reading, Samples
from protorail_jax.telemetry.sheets import Sheet, key
from protorail_jax.telemetry.times import Times

_USAGE = re.compile(r"CPU\s*\|\s*(Demand|Usage)\s*\((%|[KMG]Hz)\)", re.IGNORECASE)
_FACTS = {
    "vcpus": ("Configuration|Hardware|Number of virtual CPUs (vCPUs)", "Number of virtual CPUs", "vCPUs"),
    "cluster": ("Summary|Parent Cluster", "Parent Cluster", "Cluster"),
    "host": ("Summary|Parent Host", "Parent Host", "Host"),
    "place": ("Summary|Parent vCenter", "Parent vCenter", "vCenter"),
}


def is_header(row: Sequence[str]) -> bool:
    return {"name", "intervalbreakdown"} <= set(map(key, row)) and any(map(_USAGE.search, row))


def _merit(header: str) -> tuple[bool, ...]:
    """A maximum keeps the peaks, a percentage needs no clock speed, and demand goes on under contention."""
    return "max" in header.lower(), "%" in header, "demand" in header.lower()


def read(sheet: Sheet, reading: Reading) -> Iterator[Samples]:
    usage = max(filter(_USAGE.search, sheet.header), key=_merit)
    if "%" not in usage and reading.options.core_mhz is None:
        raise InputError(f"{sheet.name} has the columns {sheet.shown_header()}, and {NEEDS_SPEED}")
    reading.layouts.add("Aria Operations")
    reading.means |= not _merit(usage)[0]
    names = {"vm_id": ("Name",), "timestamp": ("Interval Breakdown",), "cpu_peak": (usage,), **_FACTS}
    rows = Rows(reading, "percent" if "%" in usage else "mhz", Times(reading, local=True))
    return map(rows.samples, sheet.named_blocks(sheet.positions(names)))
