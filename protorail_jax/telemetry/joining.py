"""Which row of the inventory is which VM: by the platform's unique id where both have it, else by name."""

import collections
import re
from typing import Any

import pyarrow as pa

from protorail_jax.core import names as spelling
from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import identity
from protorail_jax.telemetry.hourly import Hourly
from protorail_jax.telemetry.samples import Reading

NAME = "name as listed"  # the column beside vm_id, which is longer if VMs share a name
_SCOPES = ("cluster", "vi_sdk_server", "host")
_PROXMOX_KIND = re.compile("^(qemu|lxc)/")  # a guest's number is unique without it
_Row = dict[str, Any]


def _unique_id(text: str | None) -> str:
    return (text or "").casefold().removeprefix("virtualmachine-")


def _names(row: _Row) -> tuple[str, ...]:
    """From the shortest, as the readers of telemetry would spell them."""
    name, unique_id = row[NAME], _unique_id(row.get("unique_id"))
    names = [f"{name} (VirtualMachine-{unique_id})"] if unique_id.startswith("vm-") else []
    names += [f"{row[scope]}/{name}" for scope in _SCOPES if row.get(scope)]
    return (name, *names, *([f"{name} ({unique_id})"] if unique_id else []))


def _identifying(table: pa.Table) -> list[_Row]:
    columns = ("vm_id", NAME, "unique_id", "powerstate", *_SCOPES)
    return table.select([name for name in columns if name in table.column_names]).to_pylist()


def with_ids(table: pa.Table, path: str) -> pa.Table:
    """Rows that share a name get longer ids, if something tells them apart."""
    table = table.append_column(NAME, table["vm_id"])
    if len(table["vm_id"].unique()) == len(table):
        return table
    rows = _identifying(table)
    same = collections.Counter(
        (row[NAME], row.get("vi_sdk_server"), row.get("unique_id") or (row.get("cluster"), row.get("host")))
        for row in rows
    )
    (name, *_), times = same.most_common(1)[0]
    if times > 1:
        raise _listed_twice(path, name)
    ids = pa.array(identity.unique(list(map(_names, rows))))
    return table.set_column(table.column_names.index("vm_id"), "vm_id", ids)


def _listed_twice(path: str, name: str) -> InputError:
    return InputError(
        f"{path} lists {name!r} twice, with different values. Keep one row, or, for two VMs, "
        "give their cluster or host both here and in the telemetry."
    )


def joined(
    table: pa.Table, hourly: Hourly, vms: dict[str, identity.MergedSeries], reading: Reading
) -> pa.Table:
    """The rows of these VMs, under the VMs' ids. Notes in `hourly` where the inventory's differ."""
    listed, measured = table["vm_id"].to_pylist(), set(hourly.vm_ids)
    owners = {index: vm_id for index, vm_id in enumerate(listed) if vm_id in measured}
    scoped = len(owners) < len(measured) and set(_SCOPES) & set(table.column_names)
    if scoped or "unique_id" in table.column_names:
        owners = _owners(table, hourly, vms, reading)
    # What is left on both sides may differ only in letter case, or by a domain.
    left = {vm_id: index for index, vm_id in enumerate(listed) if index not in owners}
    meant = spelling.matched(measured - set(owners.values()), left)
    claims = collections.Counter(meant.values())
    owners |= {left[name]: vm_id for vm_id, name in meant.items() if claims[name] == 1}
    hourly.listed_as = {listed[index]: vm_id for index, vm_id in owners.items() if listed[index] != vm_id}
    table = table.take(pa.array(owners, pa.int64()))
    return table.set_column(
        table.column_names.index("vm_id"), "vm_id", pa.array(owners.values(), pa.string())
    )


def _owners(
    table: pa.Table, hourly: Hourly, vms: dict[str, identity.MergedSeries], reading: Reading
) -> dict[int, str]:
    """The VM of each row that has one."""
    names = {vm_id: reading.short_names.get(vm.series.name, vm.series)[0] for vm_id, vm in vms.items()}
    rows, rows_by_key = _identifying(table), collections.defaultdict(set)
    for index, row in enumerate(rows):
        unique_id = _unique_id(row.get("unique_id"))
        for key in filter(None, (row["vm_id"], *_names(row), unique_id, _PROXMOX_KIND.sub("", unique_id))):
            rows_by_key[key].add(index)
    users, claims = collections.Counter(names.values()), []
    places = {vm.series.place for vm in vms.values()} - {""}
    for vm, vm_id in enumerate(hourly.vm_ids):
        series, name = vms[vm_id].series, names[vm_id]
        # Telemetry may name a VM by its unique id, but a bare number in the inventory may only count rows.
        unique_id = _unique_id(reading.unique_ids.get(series.name, "" if vm_id.isdecimal() else vm_id))
        scopes = {
            series.place,
            *(labels[vm] for kind, labels in hourly.labels.items() if kind in _SCOPES),
        } - {""}
        scores = {}
        for index in rows_by_key[vm_id] | rows_by_key[name] | rows_by_key[unique_id]:
            row = rows[index]
            server = (row.get("vi_sdk_server") or "").casefold()
            if name != row[NAME] and server in places and series.place not in ("", server):
                continue  # each vCenter numbers its own VMs
            evidence = (
                unique_id == _unique_id(row.get("unique_id")) != "",
                vm_id in (row["vm_id"], *_names(row)),
                name == row[NAME],
                sum(row.get(scope) in scopes for scope in _SCOPES),
            )
            if users[name] == 1 or evidence[0] or evidence[1] or evidence[3]:
                scores[index] = (*evidence, row.get("powerstate") == "poweredOn")
        best = [index for index, score in scores.items() if score == max(scores.values())]
        if len(best) > 1:
            raise _listed_twice(str(reading.options.inventory), name)
        claims += [(scores[index], vm_id, index) for index in best]
    return {index: vm_id for _, vm_id, index in sorted(claims)}  # the strongest claim comes last
