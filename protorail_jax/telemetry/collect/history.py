"""An estate's `usage/`: a tidy Parquet file for each UTC day, which keeps the finest sample of each time."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from protorail_jax.core import files
from protorail_jax.telemetry import sources, tidy
from protorail_jax.telemetry.collect.records import history_id, longer_id
from protorail_jax.telemetry.samples import FINE_MINUTES

_TEXT = pa.dictionary(pa.int32(), pa.string())
_MEASURES = ("cpu_peak", "vcpus", "memory_gb", "mem_peak", "mem_active", "mean_minutes")
SCHEMA = pa.schema(
    {"vm_id": _TEXT, "unique_id": _TEXT, "timestamp": pa.timestamp("ms", "UTC"), "host": _TEXT}
    | dict.fromkeys(_MEASURES, pa.float32())
    | {"sample_minutes": pa.int32()},
    {tidy.ORIGIN_KEY: tidy.MEASURED},
)
DAY_FILES = "????-??-??.parquet"


def _seconds(rows: pd.DataFrame) -> np.ndarray:
    return rows["timestamp"].to_numpy("datetime64[s]").astype(np.int64)


def _row_seconds(rows: pd.DataFrame) -> np.ndarray:
    """A sample of several hours has a row for each, since an hour without a row counts as unknown."""
    return 60 * rows["sample_minutes"].to_numpy(np.int64).clip(max=60)


def _read(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    with sources.guarded(str(path)):
        return pq.read_table(path, columns=columns).to_pandas()


class UsageStore:
    """The samples in `folder`. `vms` is today's vms.csv, whose ids replace those of VMs since renamed."""

    def __init__(self, folder: Path, vms: pd.DataFrame) -> None:
        self._folder = folder
        self.ends: dict[str, int] = {}  # by `history_id`: the second at which its last sample ends
        stored = {}  # by the name of a file: each history id in it, with the VM's name
        for path in sorted(folder.glob(DAY_FILES)):
            rows = _read(path, ["vm_id", "unique_id", "timestamp", "sample_minutes"])
            rows["end"] = _seconds(rows) + _row_seconds(rows)
            ends = rows.groupby(["unique_id", "vm_id"], observed=True)["end"].max()
            self.ends |= {unique_id: int(end) for (unique_id, _), end in ends.items()}
            stored[path.name] = ends.index
        # A VM whose mark could not be read, as on a host that is down, is the last that had its id.
        last = {key.partition("@")[0]: key for key in sorted(self.ends, key=self.ends.__getitem__)}
        keys = [
            history_id(unique_id, mark) if mark else last.get(unique_id, unique_id)
            for unique_id, mark in zip(vms["unique_id"], vms["creation_mark"], strict=True)
        ]
        self._vms = vms.set_axis(keys)
        self._ids: Mapping[str, str] = self._vms["vm_id"].to_dict()
        # A plan finds a VM's samples under any of these three names.
        self._taken = {*vms["vm_id"], *vms["unique_id"], *map(longer_id, vms["vm_id"], vms["unique_id"])}
        self._misnamed = {
            file for file, names in stored.items() if any(self._id(key, old) != old for key, old in names)
        }

    def _id(self, unique_id: str, stored: str) -> str:
        """A VM that is gone gives its name up to one that has it now."""
        return self._ids.get(unique_id) or (longer_id(stored, unique_id) if stored in self._taken else stored)

    def spool(self, samples: Iterable[pd.DataFrame], draft: Path) -> None:
        """Sorts a platform's samples into a file for each day in `draft`, so that memory holds one batch."""
        with contextlib.ExitStack() as stack:
            writers = {}
            for rows in map(self._rows, samples):
                for day, part in rows.groupby(_seconds(rows) // 86400):
                    if day not in writers:
                        path = draft / f"{np.datetime64(int(day), 'D')}.parquet"
                        writers[day] = stack.enter_context(pq.ParquetWriter(path, SCHEMA))
                    writers[day].write_table(pa.Table.from_pandas(part, SCHEMA, preserve_index=False))

    def _rows(self, samples: pd.DataFrame) -> pd.DataFrame:
        samples = samples[samples["cpu_peak"] >= 0].reset_index(drop=True)
        rows = samples.loc[samples.index.repeat(-(-samples["sample_minutes"] // 60))]
        seconds = rows["seconds"] + 3600 * rows.groupby(level=0).cumcount()
        rows = rows.assign(timestamp=pd.to_datetime(seconds, unit="s", utc=True))
        codes, unique_ids = pd.factorize(rows["unique_id"])
        today = self._vms.loc[unique_ids].astype({"vm_id": "category", "host": "category"})
        defaults = [name for name in ("vm_id", "host", "vcpus", "memory_gb") if name not in rows]
        rows = rows.assign(**{name: today[name].array.take(codes) for name in defaults})
        return rows.reindex(columns=SCHEMA.names)

    def merge(self, draft: Path) -> int:
        """Adds what `spool` wrote, a whole day at a time. Gives the number of rows that are new."""
        added = 0
        for name in sorted({path.name for path in draft.glob(DAY_FILES)} | self._misnamed):
            found = {new: folder / name for new, folder in ((False, self._folder), (True, draft))}
            rows = _finest(
                pd.concat([_read(path).assign(new=new) for new, path in found.items() if path.exists()])
            )
            if rows["new"].any() or name in self._misnamed:
                added += int(rows["new"].sum())
                vms = rows.drop_duplicates("unique_id")
                ids = {
                    key: self._id(key, old) for key, old in zip(vms["unique_id"], vms["vm_id"], strict=True)
                }
                rows["vm_id"] = rows["unique_id"].astype("category").map(ids)
                table = pa.Table.from_pandas(rows, SCHEMA, preserve_index=False)
                with files.replacing(self._folder / name) as partial:
                    pq.write_table(table, partial, compression="zstd")
        return added


def _finest(rows: pd.DataFrame) -> pd.DataFrame:
    """Drops each row that a finer sample replaces at its start, or soon after. Of equals, the first stays."""
    times = pd.factorize(rows["unique_id"], sort=True)[0].astype(np.int64) << 40 | _seconds(rows)
    ends, minutes = times + _row_seconds(rows).clip(max=60 * FINE_MINUTES), rows["sample_minutes"].to_numpy()
    kept = np.empty(0, np.int64)
    for length in np.unique(minutes):
        same = np.flatnonzero(minutes == length)
        same = same[np.unique(times[same], return_index=True)[1]]
        finer = np.sort(times[kept])
        kept = np.r_[kept, same[finer.searchsorted(times[same]) == finer.searchsorted(ends[same])]]
    return rows.iloc[kept[times[kept].argsort()]].reset_index(drop=True)
