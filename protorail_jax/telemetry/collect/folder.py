"""The estate folder, a stored format: estate.json, hosts.csv, vms.csv and usage/ (docs/collect.md)."""

import json
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice
from protorail_jax.telemetry import cells, sources, tables

VERSION = 1
MANIFEST, HOSTS, VMS, USAGE = "estate.json", "hosts.csv", "vms.csv", "usage"


class Manifest(NamedTuple):
    platform: str
    source: str
    identity: str  # as in Inventory
    collected: str | None = None  # UTC; None until the first run has written everything
    notices: tuple[Notice, ...] = ()  # what the last run could not read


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


def with_own_columns(table: pd.DataFrame, earlier: Path, key: str) -> pd.DataFrame:
    """Carries over the columns that the user added to the `earlier` table, such as `cost_per_year`."""
    written = set(table)
    for file in sources.files(str(earlier), "out") if earlier.exists() else ():
        with sources.guarded(file.name):
            sheet = tables.sheets_of(file, lambda row: len(written.intersection(row)))[0]
            ours = {sheet.find(name) for name in written}
            own = {name: at for at, name in enumerate(sheet.header) if name and at not in ours}
            if not own:
                break
            if (key_at := sheet.find(key)) is None:
                raise InputError(f"{earlier} has lost its column {key}; restore it, or remove the file.")
            values: dict[str, dict[str, str]] = {name: {} for name in own}
            for block in sheet.named_blocks({key: key_at} | own):
                keys = cells.names(block[key]).to_pylist()
                for name in own:
                    values[name] |= zip(keys, cells.names(block[name]).to_pylist(), strict=True)
            table = table.assign(**{name: table[key].map(values[name]) for name in own})
    return table


def write_inventory(folder: Path, manifest: Manifest, hosts: pd.DataFrame, vms: pd.DataFrame) -> None:
    with files.together(folder, [HOSTS, VMS, MANIFEST]) as draft:
        for name, table in ((HOSTS, hosts), (VMS, vms)):
            # Never three decimals, which a reader could take for thousands.
            files.inert(table).to_csv(draft / name, index=False, float_format=_number)
        write_manifest(draft, manifest)


def _number(value: float) -> str:
    return f"{value:.0f}" if value == round(value) else f"{value:.5f}"
