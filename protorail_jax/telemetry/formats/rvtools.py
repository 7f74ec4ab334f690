"""RVTools' workbook or its CSV files: the tab vInfo lists the VMs, and vHost the hosts."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.telemetry import cells
from protorail_jax.telemetry.rows import Block
from protorail_jax.telemetry.sheets import Column, Sheet, key

# Its `VM ID` is vCenter's number for the VM, and no name.
VM_NAMES = {
    "vm_id": ("VM",),
    "unique_id": ("VM ID",),
    "memory_mb": ("Memory", "Memory MiB", "Memory MB"),
    "is_template": ("Template",),
}
TAB_NAMES = {
    "vm_id": ("VM",),
    "unique_id": ("VM ID",),
    "vi_sdk_server": ("VI SDK Server",),
}  # in every tab of VMs
RESERVATIONS = {"vCPU": "reserved_mhz", "vMemory": "reserved_memory_mb"}  # each tab's column Reservation
HOST_NAMES = {
    "cores": ("# Cores",),
    "memory_mb": ("# Memory",),
    "in_maintenance_mode": ("in Maintenance Mode",),
    "ht_active": ("HT Active",),
    "sockets": ("# CPU",),
    "core_mhz": ("Speed",),
}
TRUE = ("true", "wahr", "vrai", "verdadero", "vero", "waar", "yes", "1")  # a spreadsheet translates the word


def lists_vms(sheet: Sheet) -> bool:
    keys = set(map(key, sheet.header))
    return {"vm", "cpus"} <= keys and "vm_id" not in sheet.header and bool(keys & {"powerstate", "vmid"})


def lists_hosts(sheet: Sheet) -> bool:
    return "# Cores" in sheet.header


def is_other_tab(file_name: str, tab: str) -> bool:
    named = re.search(r"RVTools_tab(\w+)", file_name.rpartition("/")[2], re.IGNORECASE)
    return bool(named and named[1].lower() != tab.lower())


def _is_true(column: Column) -> pa.Array:
    return pc.is_in(pc.utf8_lower(cells.names(column).dictionary_decode()), pa.array(TRUE))


def is_template(block: Block) -> np.ndarray:
    column = block.get("is_template")
    return cells.mask(_is_true(column)) if column else np.zeros(len(block["vm_id"].cells), bool)


def converted(block: Block) -> Block:
    """With its true and false in our columns and words."""
    for theirs, ours, words in (
        ("ht_active", "threads_per_core", "21"),
        ("in_maintenance_mode", "maintenance", ("yes", "no")),
        ("is_template", "template", ("yes", "no")),
    ):
        if column := block.pop(theirs, None):
            block[ours] = column._replace(cells=pc.if_else(_is_true(column), *words))
    return block
