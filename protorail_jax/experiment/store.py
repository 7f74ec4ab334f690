"""Finished cells on disk: one zip of Parquet tables each, written atomically."""

import contextlib
import dataclasses
import hashlib
import io
import json
import re
import types
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from protorail_jax.core import files, sources
from protorail_jax.core.errors import InputError
from protorail_jax.experiment import identity
from protorail_jax.experiment.config import Cell, Tables

FORMAT_VERSION = 1
_RECORD = "cell.json"
_TABLE_SUFFIXES = (".csv", ".md", ".tex", ".png", ".pdf")
_STANDARD_TABLES = (
    "results.csv frontier.csv significance.csv significance_settings.csv aggregate.csv curves.csv"
)


class Keyed(NamedTuple):
    """A cell with what identifies its results."""

    cell: Cell
    job: Any  # as JSON
    key: str  # of the job and the data
    data: str  # its digest
    code: str
    modules: list[types.ModuleType]  # the user's own, which the job needs


class Computed(NamedTuple):
    tables: Tables
    cpu_seconds: float


def _key(job: Any, data_digest: str) -> str:
    return hashlib.sha256(json.dumps([job, data_digest], sort_keys=True).encode()).hexdigest()


def keyed(cell: Cell, data_digest: str) -> Keyed:
    names: set[str] = set()
    job = identity.describe(cell.job, names)
    modules = sources.own_modules(names)
    return Keyed(cell, job, _key(job, data_digest), data_digest, identity.code_digest(modules), modules)


@dataclasses.dataclass(frozen=True)
class Store:
    out: Path
    ignore_code_changes: bool = False

    @property
    def _manifest(self) -> Path:
        return self.out / "cells" / "experiment.json"

    @property
    def _listing(self) -> Path:
        """Names the last run's tables. A folder of an earlier release has none."""
        return self._manifest.with_name("written.txt")

    def check(self, experiment: str) -> None:
        """Refuses a folder whose contents this experiment would overwrite or misread. Writes nothing."""
        files.check_output_folder(self._manifest.parent)
        if not self._manifest.exists():
            if taken := [name for name in ("results.csv", "config.json") if (self.out / name).exists()]:
                raise InputError(
                    f"{self.out} holds a {taken[0]} that is not an experiment's; choose another --out."
                )
            return
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version, name = manifest["format_version"], manifest.get("experiment")
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(f"{self._manifest} is damaged; choose another --out.") from None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self._manifest} has format_version {version!r}, and this release reads {FORMAT_VERSION}; "
                "use the release that wrote it, or choose another --out."
            )
        if name != experiment:
            raise InputError(
                f"{self.out} holds the experiment {name!r}, not {experiment!r}; choose another --out."
            )

    def claim(self, experiment: str) -> None:
        if not self._manifest.exists():  # whatever lies here is the user's
            files.write_text(self._listing, "")
        files.write_json(self._manifest, {"format_version": FORMAT_VERSION, "experiment": experiment})

    @contextlib.contextmanager
    def dropping_stale_tables(self) -> Iterator[None]:
        """Deletes the tables and figures that the last run wrote, unless this block writes them again.

        Only a file that went through `files` counts as a run's: the user may save others here at any time.
        """

        def stamps() -> dict[str, tuple[int, int]]:
            paths = (
                path for path in self.out.rglob("*") if path.suffix in _TABLE_SUFFIXES and path.is_file()
            )
            return {
                p.relative_to(self.out).as_posix(): (p.stat().st_ino, p.stat().st_mtime_ns) for p in paths
            }

        listing, before = self._listing, stamps()
        last = (
            listing.read_text("utf-8", "replace").splitlines()
            if listing.exists()
            else _STANDARD_TABLES.split()
        )
        with files.recording() as recorded:
            try:
                yield
            finally:
                now = stamps()
                for name in now.keys() & last:
                    if now[name] == before.get(name):
                        (self.out / name).unlink()
                written = [name for name in now if self.out / name in recorded]
                files.write_text(listing, "".join(f"{name}\n" for name in sorted(written)))

    def _path(self, item: Keyed) -> Path:
        readable = re.sub(r"[^A-Za-z0-9]+", "_", item.cell.name).strip("_")[:80]
        return self._manifest.with_name(f"{readable}-{item.key[:16]}.zip")

    def save(self, item: Keyed, computed: Computed) -> None:
        record = {"key": item.key, "code": item.code, "cpu_seconds": computed.cpu_seconds}
        with files.replacing(self._path(item)) as partial, zipfile.ZipFile(partial, "w") as archive:
            archive.writestr(_RECORD, json.dumps(record | {"tables": list(computed.tables), "job": item.job}))
            for name, table in computed.tables.items():
                archive.writestr(f"{name}.parquet", table.to_parquet(index=False))

    def load(self, item: Keyed) -> Computed | None:
        """None if the cell is missing, damaged or out of date."""
        paths = [own := self._path(item)]
        if self.ignore_code_changes:  # an earlier release may have keyed the same job otherwise
            paths += sorted(own.parent.glob(f"{own.stem.rpartition('-')[0]}-*.zip"))
        return next(filter(None, (self._read(path, item) for path in paths)), None)

    def _read(self, path: Path, item: Keyed) -> Computed | None:
        try:
            with zipfile.ZipFile(path) as archive:
                record = json.loads(archive.read(_RECORD))
                same = record["key"] == _key(record["job"], item.data) and identity.is_same_job(
                    record["job"], item.job
                )
                if not (same and (record["code"] == item.code or self.ignore_code_changes)):
                    return None
                tables = {
                    name: pd.read_parquet(io.BytesIO(archive.read(f"{name}.parquet")))
                    for name in record["tables"]
                }
                return Computed(tables, record["cpu_seconds"])
        except Exception:  # a damaged file fails in zipfile, zlib, json or Arrow, each with errors of its own
            return None
