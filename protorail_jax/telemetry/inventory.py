"""Tables with a row for each VM or each host, in any form that telemetry may have."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence

import pandas as pd
import pyarrow as pa

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import cells, joining, sources, tables
from protorail_jax.telemetry.formats import azure_public, listings, rvtools
from protorail_jax.telemetry.inventory_columns import HOST_NAMES, VM_NAMES, Names, in_our_units
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.rows import Block, fact_table
from protorail_jax.telemetry.sheets import Sheet, key
from protorail_jax.telemetry.trace import Trace

_TRACE_NAMES: Names = {"name": ("name",), "data": ("data",)}
_ADVICE_NAMES: Names = {
    "target": ("target",),
    "vote": ("vote",),
    "from": ("from", "since", "start"),
    "until": ("until", "to", "end"),
}


def read_inventory(
    path: str | os.PathLike[str],
    flag: str = "inventory",
    trace: Trace | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """A row for each `vm_id`. Every cell is text, "" where empty, and headers are in lower_snake_case.

    Messages name `--flag` as the origin of the path. Given the `trace` that was loaded with this inventory,
    a VM has the id that it has there, even if it was renamed or shares its name.
    """
    return _under_ids(_vms(str(path), flag, decimal, _texts, extras=True)[0], trace).drop(
        columns=joining.NAME
    )


def read_estate(path: str, decimal: str | None, trace: Trace) -> pd.DataFrame:
    """As `read_inventory`, with all that takes room on a host or is kept there.

    That adds RVTools' templates and its reservations, and each VM's name as listed, in `joining.NAME`.
    """
    vms, templates = _vms(path, "inventory", decimal, _texts, extras=True)
    table, templates = _under_ids(vms, trace), templates.to_pandas()
    if len(templates):
        templates[joining.NAME] = names = templates["vm_id"]
        shared = names.isin([*table["vm_id"], *trace.vm_ids]) | names.duplicated(keep=False)
        templates["vm_id"] = names.mask(
            shared, names + " (template " + (templates.index + 1).astype(str) + ")"
        )
        table = pd.concat([table, templates], ignore_index=True)
    for tab, reserved in rvtools.RESERVATIONS.items() if "powerstate" in table else ():
        table = _with_reservations(table, path, tab, reserved)
    return table.fillna("").astype(str)


def _with_reservations(table: pd.DataFrame, path: str, tab: str, column: str) -> pd.DataFrame:
    """From a further tab of RVTools, if the export has it."""
    names, parts = {**rvtools.TAB_NAMES, column: ("Reservation",)}, list[pa.Table]()
    for file in _files(path, "inventory", tab):
        with sources.guarded(file.name):
            sheet = _sheet(file, names, tab)
            if tab.lower() in sheet.name.lower().rpartition("/")[2] and sheet.find("Reservation") is not None:
                parts += map(_texts, _blocks(sheet, names, extras=False))
    if not parts:
        return table
    found = pa.concat_tables(parts, promote_options="default").to_pandas().fillna("")
    found = found.rename(columns={"vm_id": joining.NAME})
    keys = [name for name in found if name != column and name in table]
    return table.fillna("").merge(found[[*keys, column]].drop_duplicates(keys), "left", on=keys)


def _under_ids(table: pa.Table, trace: Trace | None) -> pd.DataFrame:
    frame = table.to_pandas().fillna("").astype(str)
    if trace and trace.listed_as:
        taken = frame["vm_id"].isin(trace.listed_as.values()) & ~frame["vm_id"].isin(trace.listed_as)
        others = frame["vm_id"].mask(taken, frame["vm_id"] + " (another)")
        frame["vm_id"] = frame["vm_id"].map(trace.listed_as).fillna(others)
    return frame


def read_hosts(path: str | os.PathLike[str], flag: str = "hosts", decimal: str | None = None) -> pd.DataFrame:
    """The rows that name a `host`, as text like an inventory's. Of RVTools' export, its tab vHost."""
    parts: list[pa.Table] = []
    for file in _files(str(path), flag, "vHost"):
        with sources.guarded(file.name):
            sheet = _sheet(file, HOST_NAMES, "vHost")
            theirs = (
                rvtools.HOST_NAMES if rvtools.lists_hosts(sheet) else listings.names_in(sheet, listings.HOSTS)
            )
            for block in map(listings.converted, _blocks(sheet, {**HOST_NAMES, **theirs}, extras=True)):
                parts.append(_texts(in_our_units(rvtools.converted(block), decimal)))
    return _named_rows(parts, "host", str(path), flag).to_pandas().fillna("").astype(str)


def _plain_table(path: str, flag: str, names: Names) -> pd.DataFrame:
    parts: list[pa.Table] = []
    for file in _files(path, flag, ""):
        with sources.guarded(file.name):
            parts += map(_texts, _blocks(_sheet(file, names, ""), names, extras=True))
    first = next(iter(names))
    for part in map(pa.Table.to_pandas, parts):
        if part[part[first].isna()].notna().any(axis=None):
            raise InputError(f"{path}: a row has no {first}; fill it in, or remove the row.")
    return _named_rows(parts, first, path, flag).to_pandas().fillna("").astype(str)


def read_traces(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A study's table of traces, as text: `name`, `data` and any further columns."""
    return _plain_table(str(path), "traces", _TRACE_NAMES)


def read_advice(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Standing advice, as text: `target`, `vote` and any further columns."""
    return _plain_table(str(path), "advice", _ADVICE_NAMES)


def read_vm_rows(path: str | os.PathLike[str], flag: str) -> pd.DataFrame:
    """A table that may have several rows for a VM, as text: `vm_id` and any further columns."""
    return _plain_table(str(path), flag, {"vm_id": ("vm_id",)})


def facts(path: str, options: DataOptions) -> pa.Table:
    """`vm_id` with its sizes as numbers, its labels and what identifies it; null where unknown."""
    convert = functools.partial(fact_table, decimal=options.decimal)
    return _vms(path, "inventory", options.decimal, convert, extras=False)[0]


def _texts(block: Block) -> pa.Table:
    return pa.table({name: cells.names(column).dictionary_decode() for name, column in block.items()})


def _files(path: str, flag: str, tab: str) -> Iterator[sources.File]:
    return (
        file for file in sources.files(path, flag) if file.alone or not rvtools.is_other_tab(file.name, tab)
    )


def _sheet(file: sources.File, names: Names, tab: str) -> Sheet:
    def score(row: Sequence[str]) -> int:
        return sum(not set(map(key, row)).isdisjoint(map(key, headers)) for headers in names.values())

    return tables.sheets_of(file, score, titles=(tab, listings.TITLES.get(tab, "")))[0]


def _blocks(sheet: Sheet, names: Names, extras: bool) -> Iterator[Block]:
    found = sheet.positions(names)
    if (first := next(iter(names))) not in found:
        raise InputError(
            f"{sheet.name}: no column is named {first}; it has {sheet.shown_header()}. Rename yours."
        )
    for at, header in enumerate(sheet.header if extras else ()):
        if at not in found.values() and (name := re.sub(r"\W+", "_", header.casefold()).strip("_")):
            found[f"{name}_{at + 1}" if name in found else name] = at
    return sheet.named_blocks(found)


def _named_rows(parts: list[pa.Table], column: str, path: str, flag: str) -> pa.Table:
    table = pa.concat_tables(parts, promote_options="default") if parts else pa.table({column: []})
    if not len(table := table.filter(table[column].is_valid())):
        kind = {"host": "host", "name": "trace", "target": "target"}.get(column, "VM")
        raise InputError(f"{path} lists no {kind}; check --{flag}.")
    return table


def _vms(
    path: str, flag: str, decimal: str | None, convert: Callable[[Block], pa.Table], extras: bool
) -> tuple[pa.Table, pa.Table]:
    """The VMs, and apart from them RVTools' templates, which never run and may share a VM's name."""
    parts, templates = list[pa.Table](), [pa.table({})]
    for file in _files(path, flag, "vInfo"):
        with sources.guarded(file.name):
            if azure_public.is_vm_table(file):
                table = azure_public.vm_table(file)
                table = table.append_column(joining.NAME, table["vm_id"])
                as_text = pa.schema(dict.fromkeys(table.column_names, pa.string()))
                return table.cast(as_text) if extras else table, templates[0]
            sheet = _sheet(file, VM_NAMES, "vInfo")
            theirs = rvtools.VM_NAMES if rvtools.lists_vms(sheet) else listings.names_in(sheet, listings.VMS)
            for block in map(listings.converted, _blocks(sheet, {**VM_NAMES, **theirs}, extras)):
                is_template = rvtools.is_template(block)
                part = convert(in_our_units(rvtools.converted(block), decimal))
                parts.append(part.filter(~is_template))
                templates.append(part.filter(is_template))
    table = _named_rows(parts, "vm_id", path, flag)
    table = joining.with_ids(table.group_by(table.column_names, use_threads=False).aggregate([]), path)
    return table, pa.concat_tables(templates, promote_options="default")
