"""Lists of VMs and hosts as PowerCLI, Live Optics, Proxmox and OpenStack's client write them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from protorail_jax.telemetry import cells
from protorail_jax.telemetry.formats import rvtools, vsphere
from protorail_jax.telemetry.inventory_columns import Names, holding
from protorail_jax.telemetry.rows import Block
from protorail_jax.telemetry.sheets import Sheet, key

TITLES = {"vInfo": "VMs", "vHost": "ESX Hosts"}  # Live Optics' sheet for each of RVTools' tabs
_UNITS_A_MIB = {"memory_bytes": 2**20, "memory_kib": 2**10}


class Listing(NamedTuple):
    marks: tuple[str, ...]  # headers that only this listing has together
    names: Names  # its headers. Names that are not ours are taken up by `converted`.


VMS = (
    Listing(
        ("NumCpu", "VMHost"),
        {"uid": ("Uid",), "drs_level": ("DrsAutomationLevel",), "unused": ("MigrationEncryption",)},
    ),
    Listing(
        ("VM Name", "Virtual CPU"),
        {
            "unique_id": ("MOB ID",),
            "vcpus": ("Virtual CPU",),
            "memory_mb": ("Provisioned Memory (MiB)", "Provisioned Memory (MB)"),
            "is_template": ("Template",),
        },
    ),
    Listing(
        ("vmid", "name", "node", "maxcpu", "maxmem"),
        {"vm_id": ("name",), "vcpus": ("maxcpu",), "memory_bytes": ("maxmem",), "resource": ("vmid",)},
    ),
)
HOSTS = (
    Listing(
        ("NumCpu",),
        {
            "cores": ("NumCpu",),
            "total_mhz": ("CpuTotalMhz",),
            "used_mhz": ("CpuUsageMhz",),
            "parent": ("Parent",),
            "parent_id": ("ParentId",),
            "is_standalone": ("IsStandalone",),
            "uid": ("Uid",),
        },
    ),
    Listing(
        ("CPU Cores", "CPU Threads"),
        {
            "all_threads": ("CPU Threads",),
            "core_ghz": ("CPU Clock Speed (GHz)",),
            "memory_kib": ("Memory (KiB)",),
        },
    ),
    Listing(
        ("node", "maxcpu"),
        {"host": ("node",), "all_threads": ("maxcpu",), "memory_bytes": ("maxmem",), "resource": ("type",)},
    ),
    Listing(("Hypervisor Hostname", "vCPUs"), {"all_threads": ("vCPUs",)}),
)


def names_in(sheet: Sheet, listings: tuple[Listing, ...]) -> Names:
    """Nothing for a table with a column `cores`, which is the user's own, or says more than the listing."""
    keys = set() if sheet.find("cores") is not None else set(map(key, sheet.header))
    return next((each.names for each in listings if keys.issuperset(map(key, each.marks))), {})


def _text(block: Block, name: str) -> pd.Series:
    """Takes the column out of the block. All cells are empty if there is none."""
    rows = len(next(iter(block.values())).cells)
    texts = cells.names(block.pop(name)).to_pylist() if name in block else [""] * rows
    return pd.Series([text or "" for text in texts], dtype=str)


def _whole(block: Block, name: str) -> np.ndarray:
    return cells.Numbers(None).read(cells.ungrouped(block[name]))[0]


def _clusters(block: Block) -> np.ndarray:
    """A host's Parent is its cluster or its folder. Clusters of one name get their ids too."""
    names, ids = _text(block, "parent"), _text(block, "parent_id")
    alone = _text(block, "is_standalone").str.lower().isin(rvtools.TRUE)
    alone |= ids.str.startswith("Folder") | (names == "host")
    shared = ids.groupby(names).transform("nunique") > 1
    return names.mask(shared, names + " (" + ids + ")").mask(alone, "").to_numpy(object)


def converted(block: Block) -> Block:
    """With the columns that `names_in` found in our names and units."""
    block.pop("unused", None)
    if "resource" in block:  # Proxmox lists guests, nodes and storage together
        resource = _text(block, "resource").str.lower()
        wanted = (resource != "" if "vm_id" in block else resource == "node").to_numpy()
        block = {name: column.where_kept(wanted) for name, column in block.items()}
    for name in filter(block.__contains__, _UNITS_A_MIB):
        mib = _whole(block, name) // _UNITS_A_MIB[name]
        block["memory_mb"] = holding(block.pop(name), mib)
    if "uid" in block:
        column, servers = block["uid"], _text(block, "uid").str.extract(vsphere.SERVER)["server"].str.lower()
        block.setdefault("vi_sdk_server", holding(column, servers.to_numpy(object)))
    if "drs_level" in block:
        column, is_off = block["drs_level"], _text(block, "drs_level").str.lower() == "disabled"
        block.setdefault("pinned", holding(column, np.where(is_off, "yes", "no")))
    if "parent" in block:
        block.setdefault("cluster", holding(block["parent"], _clusters(block)))
    if "total_mhz" in block:
        total = _whole(block, "total_mhz")
        block["core_mhz"] = holding(block.pop("total_mhz"), total // _whole(block, "cores").clip(1))
        if "used_mhz" in block:
            used = 100 * _whole(block, "used_mhz") // total.clip(1)
            block["cpu_usage_percent"] = holding(block.pop("used_mhz"), used)
    if "all_threads" in block:
        threads, column = _whole(block, "all_threads"), block.pop("all_threads")
        if "cores" in block:
            per_core = threads / _whole(block, "cores").clip(1)
        elif "threads_per_core" in block:
            per_core = _whole(block, "threads_per_core")
        else:  # the cautious reading, and true of most servers
            per_core = np.where(threads % 2, 1, 2)
        block.setdefault("cores", holding(column, threads / per_core))
        block.setdefault("threads_per_core", holding(column, per_core))
    return block
