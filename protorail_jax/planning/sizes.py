"""Right-sizing: the size that each VM's use asks for, and an estate with other sizes."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd

from protorail_jax.core import names as spelling
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.core.notices import Notice
from protorail_jax.core.text import listed
from protorail_jax.planner.consolidation.usage import shares_of
from protorail_jax.planning import memory
from protorail_jax.planning.estate import Estate, needs_of
from protorail_jax.planning.hosts import MOST_MEMORY_GB
from protorail_jax.planning.options import PlanOptions
from protorail_jax.planning.text_table import GIB, TextTable
from protorail_jax.telemetry.inventory import read_inventory
from protorail_jax.telemetry.options import MAX_VCPUS
from protorail_jax.telemetry.trace import Trace

ADVISED = "advised"  # as --resize
SIZES = ["vcpus", "memory_gb"]
MARGIN = 1.25  # on a VM's highest use
FULL, STARVED_SHARE = 0.9, 0.05  # a VM may be starved if it uses so much of its size, in so much of its time


def _short_of_cpu(fleet: Fleet, vms: pd.DataFrame, hours: np.ndarray, end: int) -> np.ndarray:
    """[V] for VMs that ran for [V] `hours` before `end`, by the cores that they used against today's."""
    full = [
        (shares_of(fleet)[row, :end] * fleet.vcpus[row, :end, None] >= FULL * vcpus).mean(axis=1).sum()
        for row, vcpus in zip(vms["row"], vms["vcpus"], strict=True)
    ]
    return np.array(full) > STARVED_SHARE * hours


def _short_of_memory(trace: Trace, vms: pd.DataFrame, hours: np.ndarray, end: int) -> np.ndarray:
    """[V] likewise. Where most VMs hold all that they have, as caches do, only active memory tells."""
    shares = trace.fleet.mem if trace.mem_active is None else trace.mem_active
    used = memory.measured_gb(trace, shares, vms, end, end)
    full = ((used > 0) & (used >= FULL * vms["memory_gb"].to_numpy()[:, None])).sum(
        axis=1
    ) > STARVED_SHARE * hours
    return full & (trace.mem_active is not None or 2 * full.sum() <= len(full))


def _advised(now: pd.Series, peak: np.ndarray, starved: np.ndarray, most: pd.Series) -> pd.Series:
    """A starved VM's real need is hidden, so it gets the margin on its size, up to what a host takes."""
    larger = np.maximum(now, np.minimum(np.ceil(MARGIN * now), np.floor(most)))
    return larger.where(starved, np.minimum(now, np.ceil(MARGIN * peak - 1e-4).clip(1)))


def sizes_table(estate: Estate, options: PlanOptions, end: int) -> pd.DataFrame:
    """The rows of sizes.csv: the running VMs that have a week of data before the hour `end`."""
    fleet, vms, hosts = estate.trace.fleet, estate.vms, estate.hosts[estate.hosts["state"] == "up"]
    vms = vms[(needs_of(estate, options, end).basis == "history") & ~vms["stopped"] & (vms["role"] == "")]
    vms = vms[fleet.live[vms["row"], :end].sum(axis=1) >= HOURS_PER_WEEK]
    rows, hours = vms["row"].to_numpy(), fleet.live[vms["row"], :end].sum(axis=1)
    cores = (fleet.cpu[rows, :end] * fleet.vcpus[rows, :end]).max(axis=1).astype(float)
    held = memory.measured_gb(estate.trace, fleet.mem, vms, end, end)
    measured, peak_gb = 2 * (held > 0).sum(axis=1) > hours, held.max(axis=1)
    no_cpu, no_memory = _short_of_cpu(fleet, vms, hours, end), _short_of_memory(estate.trace, vms, hours, end)
    usable_gb = hosts["memory_gb"] * (1 - max(options.memory_headroom, 0)) - hosts["reserved_memory_gb"]
    most_vcpus, most_gb = (
        vms["cluster"].map(each.groupby(hosts["cluster"]).max()).fillna(each.max())
        for each in (hosts["cpus"], usable_gb)
    )
    memory_gb = _advised(vms["memory_gb"], np.where(measured, peak_gb, np.inf), no_memory, most_gb)
    guaranteed = memory.guaranteed_gb(
        estate.trace, vms, vms["cluster"].isin(hosts["cluster"][hosts["memory_tier_gb"] > 0]).to_numpy(), end
    )
    table = pd.DataFrame(
        {
            "vcpus": _advised(
                vms["vcpus"], np.maximum(cores, vms["reserved_cores"] / MARGIN), no_cpu, most_vcpus
            ),
            "memory_gb": np.maximum(memory_gb, vms["reserved_memory_gb"]),
            **{f"{name}_now": vms[name] for name in SIZES},
            "peak_cores": cores.round(2),
            "peak_memory_gb": np.where(measured, peak_gb.round(2), np.nan),
            "guaranteed_gb": guaranteed.round(2),
            "starved": np.select(
                [no_cpu & no_memory, no_cpu, no_memory], ["cpu;memory", "cpu", "memory"], ""
            ),
        }
    )
    return table.reset_index()


def oversized_table(sizes: pd.DataFrame) -> pd.DataFrame:
    """The rows of oversized.csv, from those of sizes.csv."""
    table = sizes[["vm_id", "vcpus_now", "peak_cores", "vcpus"]][sizes["vcpus"] < sizes["vcpus_now"]]
    table = table.set_axis(["vm_id", "vcpus", "peak_cores", "enough_vcpus"], axis=1).astype(
        {"enough_vcpus": int}
    )
    order = np.argsort((table["enough_vcpus"] - table["vcpus"]).to_numpy(), kind="stable")
    return table.iloc[order].reset_index(drop=True)


def read(path: str, estate: Estate, decimal: str | None) -> pd.DataFrame:
    """The sizes of --resize, by VM; NaN for one that stays."""
    texts = read_inventory(path, "resize", estate.trace, decimal).set_index("vm_id")
    table = TextTable(texts, path, "VM", decimal)
    if not table.headers(*SIZES):
        raise InputError(f"{path} has no column vcpus or memory_gb; add the new sizes.")
    sizes = pd.DataFrame(
        {
            "vcpus": table.number("vcpus", units={"vcpus": 1, "vcpu": 1, "cores": 1}, most=MAX_VCPUS),
            "memory_gb": table.number("memory_gb", units=GIB, most=MOST_MEMORY_GB),
        }
    )
    for name in SIZES:
        table.refuse(name, sizes[name] <= 0, "must be above 0, or empty for a size that stays.")
    table.refuse_unread({})
    known = spelling.matched(sizes.index, estate.vms.index)
    if unknown := listed(sizes.index[~sizes.index.isin(known)]):
        raise InputError(f"{path} resizes {unknown}, which the inventory and the telemetry lack; correct it.")
    if twice := listed(sizes.index[sizes.index.map(known).duplicated()]):
        raise InputError(f"{path} lists {twice} twice; keep one.")
    return sizes.rename(index=known)


def resized(estate: Estate, options: PlanOptions, end: int) -> Estate:
    """As --resize asks, before the hour `end`. A reservation shrinks with its VM."""
    if not options.resize:
        return estate
    sizes = (
        sizes_table(estate, options, end).set_index("vm_id") if estate.new_sizes is None else estate.new_sizes
    )
    vms = estate.vms.assign(**sizes[SIZES].astype(float).reindex(estate.vms.index).fillna(estate.vms[SIZES]))
    vms["reserved_memory_gb"] = np.minimum(vms["reserved_memory_gb"], vms["memory_gb"])
    vms["reserved_cores"] = np.minimum(vms["reserved_cores"], vms["vcpus"])
    return dataclasses.replace(estate, vms=vms)


def changes(before: Estate, after: Estate) -> dict[str, float]:
    """What a resize changes, for plan.json."""
    sums = {
        f"{name}_{when}": float(estate.vms[name].sum())
        for name in SIZES
        for when, estate in (("before", before), ("after", after))
    }
    return {"vms": int((before.vms[SIZES] != after.vms[SIZES]).any(axis=1).sum()), **sums}


def notices_of(sizes: pd.DataFrame, after: Estate, options: PlanOptions) -> Iterator[Notice]:
    """On a resize, from the rows of sizes.csv."""
    if options.resize == ADVISED and sizes.empty:
        yield Notice("No VM has a week of data, so no size is advised.")
    sizes = sizes.set_index("vm_id")
    for name, peak, noun in (("vcpus", "peak_cores", "CPU"), ("memory_gb", "peak_memory_gb", "memory")):
        new = after.vms[name][sizes.index]
        if names := listed(sizes.index[(new < sizes[f"{name}_now"]) & (new < sizes[peak])]):
            yield Notice(f"--resize gives {names} less {noun} than they used, and so may starve them.")
