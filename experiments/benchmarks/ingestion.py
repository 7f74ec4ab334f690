"""Time and peak memory of reading telemetry, against a pandas group-by that holds every row.

    python experiments/benchmarks/ingestion.py [--quick]

The data is synthetic noise, written to a temporary folder (about 0.7 GB at full size). Each contender runs in
a process of its own, so that its peak memory is its own; times leave out the imports.
"""

import concurrent.futures
import contextlib
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from protorail_jax.telemetry.load import load, load_hourly
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.tidy import write_tidy_parquet

_HOURS = 336
_START = 1_736_121_600
_ROWS_AT_ONCE = 1 << 20

Contender = Callable[[Path], float]  # returns the sum of the hourly peaks, which rivals must agree on


def _batches(vms: int, step: int, order: str) -> Iterator[pa.RecordBatch]:
    """Two weeks, by "time" as monitoring systems write them, or by "VM" as `ingest` does."""
    random, rows = np.random.default_rng(0), vms * _HOURS * 3600 // step
    names = pa.array([f"vm-{vm:06d}" for vm in range(vms)])
    services = pa.array([f"service-{vm % 30}" for vm in range(vms)])
    for start in range(0, rows, _ROWS_AT_ONCE):
        row = np.arange(start, min(rows, start + _ROWS_AT_ONCE))
        tick, vm = np.divmod(row, vms) if order == "time" else np.divmod(row, rows // vms)[::-1]
        shares = random.integers(0, 1000, (3, len(vm))).astype(np.float32) / 1000
        yield pa.record_batch(
            {
                "vm_id": names.take(vm),
                "timestamp": pa.array(_START + tick * step, pa.timestamp("s", "UTC")),
                "cpu_peak": shares[0],
                "vcpus": np.float32(2) ** (vm % 4).astype(np.float32),
                "memory_gb": np.float32(4) ** (vm % 4).astype(np.float32),
                "mem_peak": shares[1],
                "net_kbps": shares[2] * 100,
                "service": services.take(vm),
            }
        )


@contextlib.contextmanager
def _telemetry(vms: int, step: int, order: str, suffix: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path, batches = Path(folder) / f"telemetry.{suffix}", _batches(vms, step, order)
        first = next(batches)
        with (pyarrow.csv.CSVWriter if suffix == "csv" else pq.ParquetWriter)(path, first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
        yield path


def _ingest(path: Path) -> float:
    hourly, _ = load_hourly(DataOptions(data=str(path), step_minutes=60))
    write_tidy_parquet(path.with_name("tidy.parquet"), hourly, synthetic=True)
    return float(hourly.measures["cpu_peak"].sum(dtype=np.float64))


def _load(path: Path) -> float:
    return float(load(DataOptions(data=str(path), step_minutes=60))[0].fleet.cpu.sum(dtype=np.float64))


def _load_slots(path: Path) -> float:
    return float(load(DataOptions(data=str(path), step_minutes=5))[0].fleet.cpu.sum(dtype=np.float64))


def _pandas(path: Path) -> float:
    table = pd.read_csv(path, engine="pyarrow") if path.suffix == ".csv" else pd.read_parquet(path)
    table["timestamp"] = table["timestamp"].dt.floor("h")
    peaks = table.groupby(["vm_id", "service", "timestamp"], as_index=False).max()
    peaks.to_parquet(path.with_name("tidy.parquet"))
    return float(peaks["cpu_peak"].to_numpy().sum(dtype=np.float64))


def _peak_memory_gb() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage starts from the parent's peak
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def _timed(contender: Contender, path: Path) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    checksum = contender(path)
    seconds, cpu_seconds = time.perf_counter() - wall, time.process_time() - cpu
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_gb": _peak_memory_gb(), "sum": checksum}


def measure(quick: bool) -> list[dict[str, Any]]:
    both: dict[str, Contender] = {"protorail": _ingest, "pandas": _pandas}
    # The job, the VMs at full size, the seconds between samples, the order, the file type, the rivals.
    cases: list[tuple[str, int, int, str, str, dict[str, Contender]]] = [
        ("ingest", 2_500, 300, "time", "parquet", both),
        ("ingest", 2_500, 300, "time", "csv", both),
        (
            "ingest",
            25_000,
            300,
            "time",
            "parquet",
            {"protorail": _ingest, "protorail, loading slots": _load_slots},
        ),
        ("load", 100_000, 3600, "time", "parquet", {"protorail": _load}),
        ("load", 100_000, 3600, "VM", "parquet", {"protorail": _load}),
    ]
    results = []
    for job, vms, step, order, suffix, contenders in [cases[0], cases[-1]] if quick else cases:
        vms = vms // 100 if quick else vms
        rows, sums = vms * _HOURS * 3600 // step, []
        with _telemetry(vms, step, order, suffix) as path:
            for name, contender in contenders.items():
                with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    result = pool.submit(_timed, contender, path).result()
                sums.append(result.pop("sum"))
                benchmark = f"{job} {suffix} by {order}, {vms:,} VMs, {rows:,} rows"
                results.append({"benchmark": benchmark, "contender": name, "rows": rows, **result})
        np.testing.assert_allclose(sums, sums[0], rtol=1e-6)
    return results


if __name__ == "__main__":
    print(pd.DataFrame(measure("--quick" in sys.argv)).round(2).to_string(index=False))
