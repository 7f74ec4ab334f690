"""vSphere statistics, as PowerCLI's `Get-Stat | Export-Csv` writes them."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.telemetry import cells
from protorail_jax.telemetry.rows import Block, Rows
from protorail_jax.telemetry.samples import FINE_MINUTES, Reading, Samples
from protorail_jax.telemetry.sheets import Column, Sheet, key
from protorail_jax.telemetry.times import Times

_HEADERS = {
    "vm_id": "Entity",
    "timestamp": "Timestamp",
    "cpu_peak": "Value",
    "vcpus": "NumCpu",
    "memory_gb": "MemoryGB",
    "metric": "MetricId",
    "instance": "Instance",
    "entity_id": "EntityId",
    "place": "Uid",
    "interval": "IntervalSecs",
}
# column -> what its rows must match, and the reason if they do not
_WANTED = {
    "metric": (r"^cpu\.usage\.(average|maximum|none)$", "a metric other than cpu.usage"),
    "instance": (r"^$", "one core, not the whole VM"),
    "entity_id": (r"^$|VirtualMachine|^vm-", "not a VM"),
}
SERVER = r"(?i)^/VIServer=(?:[^/]*@)?(?P<server>[^/:@]+)"


def is_header(row: Sequence[str]) -> bool:
    return {"entity", "timestamp", "value"} <= set(map(key, row))


def _text(column: Column) -> pa.Array:
    return cells.names(column).dictionary_decode().fill_null("")


def read(sheet: Sheet, reading: Reading) -> Iterator[Samples]:
    reading.layouts.add("vSphere")
    found = {name: at for name, header in _HEADERS.items() if (at := sheet.find(header)) is not None}
    rows = Rows(reading, "percent" if "metric" in found else None, Times(reading, local=True))
    for block in map(rows.timed, sheet.named_blocks(found)):
        for name, (pattern, reason) in _WANTED.items():
            if name in block:
                wanted = cells.mask(pc.match_substring_regex(_text(block[name]), pattern, ignore_case=True))
                block = rows.keep(block, wanted, reason, expected=True)
        if "place" in block:
            servers = pc.extract_regex(_text(block["place"]), SERVER).flatten()[0]
            block["place"] = block["place"]._replace(cells=pc.utf8_lower(servers))
        if "entity_id" in block:
            block["vm_id"] = block["vm_id"]._replace(cells=_full_names(block, reading))
        yield rows.samples(block, lambda kept: _mean_minutes(kept, rows, reading))


def _mean_minutes(block: Block, rows: Rows, reading: Reading) -> dict[str, np.ndarray]:
    """vCenter rolls older samples up into ever longer averages, so one export may have several lengths."""
    is_mean = np.ones(len(block["cpu_peak"].cells), bool)
    if "metric" in block:
        is_mean = ~cells.mask(pc.ends_with(_text(block["metric"]), "maximum", ignore_case=True))
    if "interval" not in block:
        reading.means |= bool(is_mean.any())
        return {}
    minutes = np.where(is_mean, rows.numbers.read(block["interval"])[0] / 60, np.nan)
    return {"mean_minutes": minutes} if (minutes > FINE_MINUTES).any() else {}


def _full_names(block: Block, reading: Reading) -> pa.Array:
    """vCenter lets VMs in different folders share a name."""
    names = _text(block["vm_id"])
    ids = _text(block["entity_id"])
    full = pc.binary_join_element_wise(names, " (", ids, ")", "")
    for row in np.unique(full.dictionary_encode().indices.to_numpy(), return_index=True)[1].tolist():
        full_name = full[row].as_py()
        reading.short_names[full_name] = (names[row].as_py(),)
        reading.unique_ids[full_name] = ids[row].as_py()
        if "place" in block and block["place"].cells[row].is_valid:
            reading.certain.add(full_name)
    return pc.if_else(pc.equal(names, ""), names, full)
