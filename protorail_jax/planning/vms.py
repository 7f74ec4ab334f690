"""The VMs to plan for, as one checked table, from the inventory, the telemetry and the exporter."""

import numpy as np
import pandas as pd

from protorail_jax.core import names as spelling
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY, last_live
from protorail_jax.core.text import listed
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS
from protorail_jax.planning import vsphere_rules
from protorail_jax.planning.hosts import BORDERS, MOST_MEMORY_GB
from protorail_jax.planning.text_table import GIB, TextTable, parts
from protorail_jax.telemetry.formats.rvtools import TRUE
from protorail_jax.telemetry.guests import Guest
from protorail_jax.telemetry.inventory import read_estate
from protorail_jax.telemetry.inventory_columns import STOPPED, YES
from protorail_jax.telemetry.joining import NAME
from protorail_jax.telemetry.options import MAX_VCPUS, DataOptions
from protorail_jax.telemetry.sheets import key
from protorail_jax.telemetry.trace import Trace

GROUPS = ("anti_affinity", "affinity")
ROLES = ("agent", "template", "placeholder")
_STATE_HEADERS = ("state", "status", "power_state", "power", "vm_state", "vm_status", "running")
# Nova's power states are numbers.
_OFF = rf"(?!pause|running).*({STOPPED}).*|halted|notrunning|saved|down|inactive|false|no|4"
_ON = r"|(powered)?on|running|active|up|started|online|true|yes|[013]|paused?|error|unknown|migrating"
_ON += "|(verify|revert)?resize|(hard)?reboot|(re)?build|rescued?"
_SURELY_ON = r"(powered)?on|running|up|started|online|true|yes|1"  # "active" may be said of a record
_UNREACHABLE = ("orphaned", "inaccessible", "disconnected", "invalid")
_LOOKS = {  # of a column that is refused, unless it is read
    "anti_affinity": r"anti_?aff|apart|separat|spread|(server|placement)_?group"
    r"|(^|_)(drs|rules?|constraints?)($|_)",
    "affinity": "affin|together|colocat",
    "allowed_hosts": r"allowed|(host|node|ha)_?(group|selector)|must_?run|pinned_to"
    r"|(preferred|required|pinned)_?(to_)?(host|node)",
    "movable, with no for a VM that must stay": r"migrat(?!ion_?(wave|date))|(?<!re)move?able|evict|passthr"
    r"|vmotion|hostpci|^(locked|fixed)$|(^|_)(move|pin(ned)?|v?gpus?)($|_)",
    "reserved_cores, reserved_mhz or reserved_memory_gb": "reserv",
    "ft_state": r"fault_?tol|^ft$",
}
_NO_SIZE = r"(?!.*(us(ed|age)|peak|util|free|min_|pct|percent|model|type|ready|hz))"
_LOOKS_IF_ABSENT = {
    "memory_gb": rf"^{_NO_SIZE}(.*_|max)?(v?ram|mem(?!ber|o$))",
    "vcpus": rf"^{_NO_SIZE}.*(cpu|(?<!s)cores?($|_)|socket)",
    "state": "(?<!e)stat(e|us)|power",
}


def latest(series: np.ndarray, live: np.ndarray) -> np.ndarray:
    """[V] each VM's value in its last live hour."""
    return series[np.arange(len(live)), last_live(live)]


def _seen(trace: Trace) -> pd.DataFrame:
    """By id: what the telemetry says of each VM, and the exporter of those that never ran."""
    fleet, guests = trace.fleet, pd.DataFrame(trace.guests.values(), columns=Guest._fields).set_index("name")
    hosts = np.array([*trace.host_names, ""], object)
    measured = pd.DataFrame(
        {
            "row": np.arange(len(trace.vm_ids)),
            "vcpus": latest(fleet.vcpus, fleet.live).astype(float),
            "memory_gb": latest(fleet.memory_gb, fleet.live).astype(float),
            "host": "" if trace.measured_on is None else hosts[latest(trace.measured_on, fleet.live)],
            "cluster": np.array(trace.clusters or [""], object)[fleet.cluster],
            "service": np.array([*trace.services, ""], object)[fleet.service],
            "silent_hours": fleet.live.shape[1] - 1 - last_live(fleet.live),
        },
        pd.Index(trace.vm_ids, dtype=str),
    )
    seen = measured.combine_first(guests[["vcpus", "memory_gb", "host", "cluster"]])
    now_on = guests["host"][guests["state"] == "stopped"]  # it may have been moved since it last ran
    seen.loc[now_on.index, "host"] = now_on
    return seen.join(guests[["state", "movable", "unique_id"]])


def _ids_to_plan(seen: pd.DataFrame, inventory: pd.DataFrame) -> tuple[pd.Index, bool]:
    """A silent VM stays, unless the exporter or a full listing of its host shows that it is gone.

    Also gives whether the inventory is full: it has hosts, and every VM that ran in the last hour.
    """
    recent = seen["silent_hours"] < HOURS_PER_DAY
    has_hosts = "host" in inventory and inventory["host"].any()
    lists_all = bool(has_hosts and seen.index[seen["silent_hours"] == 0].isin(inventory.index).all())
    covered = spelling.matched(seen["host"].dropna(), inventory["host"] if lists_all else ())
    left_out = has_hosts & ((seen["host"] == "") | seen["host"].isin(covered))
    may_be_there = (seen["silent_hours"] < WINDOW_HOURS) & ~left_out
    stays = (recent | may_be_there | seen["state"].notna()) & (seen["state"] != "gone")
    return pd.Index(sorted({*inventory.index, *seen.index[stays]}), dtype=str, name="vm_id"), lists_all


def _states(table: TextTable) -> dict[str, pd.Series]:
    """Whether a VM is `stopped`, and any word for its state that is not understood."""
    words = pd.DataFrame({header: table.text(header).map(key) for header in table.headers(*_STATE_HEADERS)})
    words = words.assign(none=table.text("")).astype(str)
    off, on, surely_on = (
        words.apply(lambda each, pattern=pattern: each.str.fullmatch(pattern))
        for pattern in (_OFF, _ON, _SURELY_ON)
    )
    return {
        "stopped": off.any(axis=1) & ~surely_on.any(axis=1),
        "said_running": (on & (words != "")).any(axis=1),
        "unread_state": words.mask(off | on, "").max(axis=1),
    }


def _roles(table: TextTable, names: pd.Series, seen: pd.DataFrame) -> np.ndarray:
    said = table.text("role").str.lower()
    if not said.isin([*ROLES, ""]).all():  # the column is the user's own, with words such as web or db
        said = table.text("")
    # A column `template` may name the image that each VM was made from.
    is_template = table.text("template").str.lower().isin([*YES, *TRUE]) | table.flag("is_template")
    cases = [
        (said == "agent") | names.str.fullmatch(vsphere_rules.AGENT_NAMES),
        (said == "template") | is_template | (seen["state"] == "template"),
        (said == "placeholder") | table.flag("placeholder", "srm_placeholder"),
    ]
    return np.select(cases, ROLES, "")


def _in_one_spelling(groups: pd.Series) -> pd.Series:
    """Names that differ only in letter case are one group."""
    spelt = {name.casefold(): name for names in groups[::-1] for name in names}
    return groups.map(lambda names: tuple(sorted({spelt[name.casefold()] for name in names})))


def _ties(
    table: TextTable, names: pd.Series, borders: pd.DataFrame, seen: pd.DataFrame
) -> dict[str, pd.Series]:
    distinct = [name for name in ("server", "datacenter") if borders[name].nunique() > 1]
    scopes = pd.Series(map("/".join, borders[[*distinct, "cluster"]].to_numpy()), names.index, dtype=str)
    drs, pairs = vsphere_rules.drs_rules(table, scopes), vsphere_rules.fault_tolerance(table, names, scopes)
    drs["anti_affinity"] += pairs["group"]
    unmovable = ~table.flag("movable", "migratable", "live_migratable", default=True) | seen["movable"].eq(
        False
    )
    unmovable |= (
        table.flag("pinned", "non_evictable", "fixed_passthru_hotplug") | drs["tied"] | pairs["unpaired"]
    )
    unmovable |= table.text("connection_state").str.lower().isin(_UNREACHABLE)
    return {
        "movable": ~unmovable.astype(bool),
        **{name: _in_one_spelling(table.text(name).map(parts).astype(object) + drs[name]) for name in GROUPS},
        "allowed_hosts": table.text("allowed_hosts").map(parts),
        "has_hidden_half": pairs["alone"],
    }


def _reservations(table: TextTable, memory_gb: pd.Series) -> dict[str, pd.Series]:
    in_mib = table.large_number("reserved_memory_mb", "reserved_memory_mib", most=1024 * MOST_MEMORY_GB)
    reserved_gb = table.number("reserved_memory_gb", units=GIB, most=MOST_MEMORY_GB).fillna(in_mib / 1024)
    return {
        "reserved_cores": table.number("reserved_cores", most=MAX_VCPUS).fillna(0),
        "reserved_mhz": table.large_number("reserved_mhz", units={"mhz": 1, "ghz": 1000}, most=1e7).fillna(0),
        "reserved_memory_gb": np.fmin(reserved_gb.fillna(0), memory_gb),
    }


def vms_of(trace: Trace, options: DataOptions, is_current: bool = False) -> pd.DataFrame:
    """By id: the VMs of the inventory, and any others that may still be on a host.

    `row` is the VM's in the trace, or -1. Columns that start with `listed_` or `seen_` hold what the
    inventory or the telemetry says alone. `name` is the one to give the platform. An inventory that
    `is_current` was read from the platform after the last sample, so it overrules the telemetry.
    """
    source, seen = str(options.inventory), _seen(trace)
    inventory = (
        read_estate(source, options.decimal, trace) if options.inventory else pd.DataFrame({"vm_id": []})
    )
    inventory = inventory.set_index("vm_id")
    if is_current:
        seen = seen[seen.index.isin(inventory.index)].assign(host="", cluster="")
        sized = seen.index.isin(inventory.index[inventory["vcpus"] != ""])
        seen.loc[sized, ["vcpus", "memory_gb"]] = np.nan
    ids, lists_all = _ids_to_plan(seen, inventory)
    table, seen = (
        TextTable(inventory.reindex(ids).fillna("").astype(str), source, "VM", options.decimal),
        seen.reindex(ids),
    )
    names = table.text(NAME).replace("", None).fillna(ids.to_series()).astype(str)
    said = {
        "vcpus": table.number("vcpus", units={"vcpus": 1, "vcpu": 1, "cores": 1}, most=MAX_VCPUS),
        "memory_gb": table.number("memory_gb", units=GIB, most=MOST_MEMORY_GB),
        "host": table.text("host"),
    }
    of_vms = BORDERS | {"server": BORDERS["server"][1:]}  # a VM's `server` is as often its own name
    borders = pd.DataFrame({name: table.text(*headers) for name, headers in of_vms.items()})
    memory_gb, states = np.fmax(said["memory_gb"], seen["memory_gb"].astype(float)).fillna(0), _states(table)
    vms = pd.DataFrame(
        {
            "row": seen["row"].fillna(-1).astype(int),
            "name": [name if spelling.matched([vm_id], [name]) else vm_id for vm_id, name in names.items()],
            "unique_id": table.text("unique_id").replace("", None).fillna(seen["unique_id"]).fillna(""),
            "left_behind": False,
            "listed": ids.isin(inventory.index),
            "vcpus": np.fmax(said["vcpus"], seen["vcpus"].astype(float)).fillna(options.default_vcpus or 0),
            "memory_gb": memory_gb,
            "host": said["host"]
            .replace("", None)
            .fillna(seen["host"].mask(seen["state"] == "gone"))
            .fillna(""),
            **borders,
            "service": seen["service"].replace("", None).fillna(table.text("service")),
            "role": _roles(table, names, seen),
            **states,
            **_ties(table, names, borders, seen),
            **_reservations(table, memory_gb),
            **{f"listed_{name}": values for name, values in (said | {"cluster": borders["cluster"]}).items()},
            **{f"seen_{name}": seen[name] for name in ("vcpus", "memory_gb", "host", "cluster")},
            "silent_hours": seen["silent_hours"].astype(float).fillna(np.inf),
        }
    )
    vms["cluster"] = vms["cluster"].replace("", None).fillna(seen["cluster"]).fillna("")
    vms["just_deleted"] = lists_all & ~vms["listed"] & (vms["host"] == "")
    vms["stopped"] |= seen["state"].isin(["stopped", "gone"]) & ~vms["said_running"]
    has = {"state": table.headers(*_STATE_HEADERS), **{name: table.headers(name) for name in said}}
    table.refuse_unread(_LOOKS | {ours: looks for ours, looks in _LOOKS_IF_ABSENT.items() if not has[ours]})
    if len(unsized := ids[(vms["vcpus"] == 0) & ~vms["stopped"] & vms["role"].isin(["", "agent"])]):
        raise InputError(
            f"{source}: neither it nor the telemetry gives the vcpus of {listed(unsized)}. Add them, mark "
            "those VMs as stopped, or pass --default_vcpus."
        )
    return vms
