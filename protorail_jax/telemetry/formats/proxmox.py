"""Proxmox VE's own JSON of a guest's history, `rrddata`."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.formats.documents import Json
from protorail_jax.telemetry.rows import Rows
from protorail_jax.telemetry.samples import BYTES_PER_GIB, FINE_MINUTES, Reading, Samples
from protorail_jax.telemetry.sheets import NotTelemetry, frame_sheet
from protorail_jax.telemetry.sources import File

NAME = "Proxmox"
SLOT_SECONDS = 300


def is_point(answer: Json) -> bool:
    """A point for which Proxmox has no values holds only its time."""
    in_seconds = isinstance(answer.get("time"), int) and answer["time"] < 2**32
    return in_seconds and (len(answer) == 1 or "maxcpu" in answer)


def history(points: Iterable[Json]) -> pd.DataFrame:
    """The times at which the guest ran: `seconds`, `sample_minutes` and the tidy table's measures.

    A point is stamped with its end. Points of a minute become whole slots of five.
    """
    fields = ["time", "cpu", "maxcpu", "mem", "memhost", "maxmem"]
    table = (
        pd.DataFrame(points).reindex(columns=fields).astype(float).drop_duplicates("time").sort_values("time")
    )
    gaps = table["time"].diff()  # they change where the history from before an upgrade ends, or at a hole
    step = pd.concat([gaps, gaps.shift(-1)], axis=1).min(axis=1)
    length = step.clip(lower=SLOT_SECONDS)
    samples = pd.DataFrame(
        {
            "seconds": (table["time"] - step) // length * length,
            "sample_minutes": length // 60,
            "cpu_peak": table["cpu"],
            "vcpus": table["maxcpu"].round(2),
            "memory_gb": table["maxmem"] / BYTES_PER_GIB,
            "mem_peak": table[["mem", "memhost"]].max(axis=1) / table["maxmem"],
        }
    )
    whole = samples["seconds"] + length <= table["time"].max()
    samples = samples[whole & table["cpu"].notna() & (table["mem"] != 0)]
    times = ["seconds", "sample_minutes"]
    return samples.astype(dict.fromkeys(times, int)).groupby(times, as_index=False).mean()


def read(points: list[Json], file: File, reading: Reading) -> Iterator[Samples]:
    """The answer names neither its guest nor whether it holds maxima, so it is the file's, and means."""
    if any("memtotal" in point for point in points):
        raise NotTelemetry(f"{file.name} is the history of a node; save those of the guests.")
    if not all(map(is_point, points)):
        raise InputError(f"{file.name} is not laid out as {NAME} answers; save the answer unchanged.")
    reading.layouts.add(NAME)
    reading.one_vm_a_file = True
    table = history(points).rename(columns={"seconds": "timestamp"}).assign(vm_id=file.stem)
    minutes = table.pop("sample_minutes")
    table["mean_minutes"] = np.where(minutes > FINE_MINUTES, minutes, np.nan)
    positions = {name: at for at, name in enumerate(table)}
    return map(Rows(reading, "share").samples, frame_sheet(file.name, table).named_blocks(positions))
