"""The Bitbrains (GWA-T-12) and Materna (GWA-T-13) traces: one CSV file for each VM."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np

from protorail_jax.telemetry.rows import Block, Rows
from protorail_jax.telemetry.samples import Reading, Samples, repeated
from protorail_jax.telemetry.sheets import Sheet, key
from protorail_jax.telemetry.sources import File

_HEADERS = {
    "timestamp": ("Timestamp [ms]", "Timestamp"),  # Bitbrains gives seconds, despite the name
    "cpu_peak": ("CPU usage [%]",),
    "vcpus": ("CPU cores",),
    "provisioned": ("Memory capacity provisioned [KB]",),
    "used": ("Memory usage [KB]",),
    "received": ("Network received throughput [KB/s]",),
    "sent": ("Network transmitted throughput [KB/s]",),
}
_KIB_PER_GIB = 2**20
_MONTH_FOLDER = re.compile(r"\d{4}-\d\d?")  # a VM of the rnd trace has a file in each


def is_header(row: Sequence[str]) -> bool:
    keys = set(map(key, row))
    required = ("timestamp", "cpu_peak", "vcpus")
    return "vmid" not in keys and all(keys & set(map(key, _HEADERS[name])) for name in required)


def read(sheet: Sheet, file: File, reading: Reading) -> Iterator[Samples]:
    reading.layouts.add("Bitbrains or Materna")
    folders = [part for part in PurePosixPath(file.name).parent.parts if not _MONTH_FOLDER.fullmatch(part)]
    vm_id = "/".join([*folders[-1:], file.stem])
    reading.short_names[vm_id] = (file.stem,)
    reading.one_vm_a_file = True
    rows = Rows(reading, "percent")

    def memory_and_network(block: Block) -> dict[str, np.ndarray]:
        provisioned, used, received, sent = (
            rows.numbers.read(block[name])[0] if name in block else np.full(len(block["vcpus"].rows), np.nan)
            for name in ("provisioned", "used", "received", "sent")
        )
        provisioned = np.where(provisioned > 0, provisioned, np.nan)
        return {
            "memory_gb": provisioned / _KIB_PER_GIB,
            "mem_peak": used / provisioned,
            "net_kbps": received + sent,
        }

    for block in sheet.named_blocks(sheet.positions(_HEADERS)):
        block["vm_id"] = block["vcpus"]._replace(cells=repeated(vm_id, len(block["vcpus"].rows)))
        yield rows.samples(block, memory_and_network)
