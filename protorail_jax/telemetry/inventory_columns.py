"""The headers and words that tables of VMs and hosts use, and their sizes in our units."""

import itertools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import cells
from protorail_jax.telemetry.rows import Block
from protorail_jax.telemetry.sheets import Column

Names = Mapping[str, tuple[str, ...]]  # our name for a column -> its headers, in any case and spacing

YES, NO = ("true", "yes", "y", "x", "1"), ("false", "no", "n", "", "0")
STOPPED = r"shut|stop|off$|suspend|pause|shelved|deallocated"  # in the words of Nova, libvirt and vSphere

_MEMORY_WORDS = ("memory", "ram", "mem", "memory_size", "memory_total", "total_memory", "total_ram")
_GIB_IN = {"memory_mb": 1 / 1024, "memory_tb": 1024.0}
_MEMORY_NAMES: Names = {
    **{
        f"memory_{prefix}b": tuple(
            map("_".join, itertools.product(_MEMORY_WORDS, (f"{prefix}b", f"{prefix}ib")))
        )
        for prefix in "gmt"
    },
    "memory_with_unit": _MEMORY_WORDS,
}
_SOCKET_NAMES: Names = {
    "sockets": ("sockets", "cpu_sockets", "num_sockets"),
    "cores_per_socket": ("cores_per_socket", "cores_per_cpu"),
}
# With the names that PowerCLI's Get-VM and `openstack server list` use.
VM_NAMES: Names = {
    "vm_id": ("vm_id", "vm", "vm_name", "name"),
    "vcpus": ("vcpus", "vcpu", "num_cpu", "num_cpus", "cpus", "cpu_count", "vcpu_count", "num_vcpus"),
    "cores": ("cores",),
    "threads": ("threads", "threads_per_core"),
    **_SOCKET_NAMES,
    **_MEMORY_NAMES,
    "service": ("service",),
    "cluster": ("cluster",),
    "host": ("host", "vm_host", "node", "hypervisor", "hypervisor_hostname", "esx_host", "esxi_host"),
    "unique_id": ("unique_id", "id", "uuid"),
    "vi_sdk_server": ("vi_sdk_server",),
    "powerstate": ("powerstate",),
}
HOST_NAMES: Names = {
    "host": ("host", "hostname", "name", "node", "vm_host", "hypervisor_hostname"),
    "cores": ("cores", "cpu_cores", "physical_cores", "total_cores"),
    **_SOCKET_NAMES,
    **_MEMORY_NAMES,
}


def holding(column: Column, values: np.ndarray) -> Column:
    """The column with these `values` as its cells. Errors still name its header and rows."""
    return column._replace(cells=pa.array(values, from_pandas=True))


def _memory_gb(block: Block, decimal: str | None) -> Column | None:
    for name, gib in _GIB_IN.items():
        if column := block.get(name):
            units, is_whole = (f"{name[-2]}b", f"{name[-2]}ib"), name == "memory_mb"
            numbers = cells.Numbers(None if is_whole else decimal)
            return holding(
                column, gib * numbers.read(cells.ungrouped(column) if is_whole else column, units)[0]
            )
    if column := block.get("memory_with_unit"):
        has_unit = pc.match_substring_regex(cells.decoded(column.cells).cast(pa.string()), r"(?i)[bi]\s*$")
        bare = ~cells.mask(has_unit) & ~cells.is_blank(column.cells)
        column.refuse(bare, "has no unit; rename the column to memory_gb or memory_mb.")
    return column


def _product(*columns: Column | None) -> Column:
    """An empty cell counts as 1, but for the first column."""
    first, *others = filter(None, columns)
    counts = [cells.Numbers(None).read(column, ("cores",), small=True)[0] for column in (first, *others)]
    return holding(first, counts[0] * np.nan_to_num(counts[1:], nan=1).prod(axis=0))


def in_our_units(block: Block, decimal: str | None) -> Block:
    """With `memory_gb`, and with a VM's `vcpus` or a host's `cores`, where other columns give them."""
    if "memory_gb" not in block and (memory := _memory_gb(block, decimal)):
        block["memory_gb"] = memory
    for name in (*_GIB_IN, "memory_with_unit"):
        block.pop(name, None)
    count, per_socket = "vcpus" if "vm_id" in block else "cores", block.get("cores_per_socket")
    if count not in block and per_socket and "sockets" not in block:
        raise InputError(f"{per_socket.where} 1 has {per_socket.header!r}, but no sockets; add that column.")
    # A VM's `cores` are those of one socket, as in Proxmox and libvirt. A host's are all that it has.
    if count not in block and (cores := per_socket or block.get("cores")):
        factors = block.get("sockets"), block.get("threads") if count == "vcpus" else None
        block[count] = _product(cores, *factors) if any(factors) else cores
    return block
