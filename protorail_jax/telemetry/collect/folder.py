"""The estate folder, a stored format: estate.json, hosts.csv, vms.csv and usage/ (docs/collect.md)."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice
from protorail_jax.telemetry import cells, sources, tables

VERSION = 1
MANIFEST, HOSTS, VMS, USAGE = "estate.json", "hosts.csv", "vms.csv", "usage"
_MARK = "creation_mark"


class Manifest(NamedTuple):
    platform: str
    source: str
    identity: str  # as in Inventory
    collected: str | None = None  # UTC; None until the first run has written everything
    notices: tuple[Notice, ...] = ()  # what the last run could not read
    empty_columns: Mapping[str, list[str]] = {}  # by table: those that the last run left to the user


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} has no {MANIFEST}; name a folder that `protorail collect` wrote.")
    try:
        stored = json.loads(files.as_text(path.read_bytes(), str(path)))
        version = int(stored.pop("format_version"))
        if version <= VERSION:
            return Manifest(**stored | {"notices": tuple(Notice(*each) for each in stored["notices"])})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged; restore it, or collect into a new folder.") from None
    raise InputError(f"{folder} has format {version}, and this release reads up to {VERSION}; upgrade it.")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    files.write_json(folder / MANIFEST, {"format_version": VERSION, **manifest._asdict()})


def earlier_manifest(folder: Path) -> Manifest | None:
    """None for a new estate. Refuses a folder in which someone else's files would be replaced."""
    if (folder / MANIFEST).exists():
        return read_manifest(folder)
    if taken := [name for name in (HOSTS, VMS, USAGE) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} is not of an estate, and would be lost; choose another --out.")
    return None


def empty_columns(table: pd.DataFrame) -> list[str]:
    """Those of which the platform says nothing, so that they are the user's to fill."""
    return [name for name, column in table.items() if (column.isna() | column.eq("")).all()]


def _stored_columns(path: Path, written: Collection[str], key: str, wanted: Collection[str]) -> pd.DataFrame:
    """By `key`, as text: the `wanted` of the `written` columns, and all that the user added."""
    for file in sources.files(str(path), "out") if path.exists() else ():
        with sources.guarded(file.name):
            sheet = tables.sheets_of(file, lambda row: len(set(written).intersection(row)))[0]
            ours = {sheet.find(name): name for name in written}
            names = [ours.get(at, name) for at, name in enumerate(sheet.header)]
            own = {name: at for at, name in enumerate(names) if name and (at not in ours or name in wanted)}
            if (key_at := sheet.find(key)) is None:
                raise InputError(f"{path} has lost its column {key}; restore it, or remove the file.")
            values: dict[str, dict[str, str]] = {name: {} for name in own}
            for block in sheet.named_blocks({key: key_at} | own):
                keys = cells.names(block[key]).to_pylist()
                for name in own:
                    values[name] |= zip(keys, cells.names(block[name]).to_pylist(), strict=True)
            return pd.DataFrame(values, dtype=str)
    return pd.DataFrame()


def with_own_columns(
    table: pd.DataFrame, path: Path, key: str, earlier: Manifest | None
) -> tuple[pd.DataFrame, list[Notice]]:
    """Carries over from `path` the columns that the user added or filled, such as `core_mhz`.

    Only a column that the last run left empty is the user's. Any other holds what the platform said then,
    such as a rule that has been deleted since.
    """
    left_empty = earlier.empty_columns.get(path.name, []) if earlier else []
    stored = _stored_columns(path, list(table), key, [*left_empty, _MARK])
    stored = stored.reindex(table[key]).set_axis(table.index)
    if _MARK in stored and _MARK in table:  # the id may have gone to another VM
        marks = stored.pop(_MARK)
        stored.loc[marks.notna() & (table[_MARK] != "") & (table[_MARK] != marks)] = None
    filled = set(table) - set(empty_columns(table))
    notices = [
        Notice(f"The platform now fills the column {name} of {path.name}, so your values there are gone.")
        for name in stored
        if name in filled and stored[name].notna().any()
    ]
    table = table.copy()
    for name in stored.columns.difference(list(filled), sort=False):
        table[name] = stored[name]
    return table, notices


def write_inventory(folder: Path, manifest: Manifest, hosts: pd.DataFrame, vms: pd.DataFrame) -> None:
    with files.together(folder, [HOSTS, VMS, MANIFEST]) as draft:
        for name, table in ((HOSTS, hosts), (VMS, vms)):
            header = list(_inert(pd.DataFrame({"name": table.columns}))["name"])
            # Never three decimals, which a reader could take for thousands.
            _inert(table).to_csv(draft / name, header=header, index=False, float_format=_number)
        write_manifest(draft, manifest)


def _inert(table: pd.DataFrame) -> pd.DataFrame:
    """The user's numbers are carried as text, and their sign starts no formula."""
    return files.inert(table).replace(r"^'([+-][\d.,]*\d(?:[eE][+-]?\d+)?%?)$", r"\1", regex=True)


def _number(value: float) -> str:
    return f"{value:.0f}" if value == round(value) else f"{value:.5f}"
