"""Wall time and peak memory of whole commands, each in a fresh process with no compilation cache."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from experiments.benchmarks.timing import Row
from protorail_jax.core.files import write_parquet
from protorail_jax.telemetry.load import load, to_table
from protorail_jax.telemetry.options import DataOptions


def timed_command(benchmark: str, *arguments: str, cache: str = "none") -> Row:
    program = [sys.executable, "-c", "from protorail_jax.cli import run; run()"]
    start = time.perf_counter()
    process = subprocess.Popen([*program, *arguments, f"--compile_cache={cache}"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu = usage.ru_utime + usage.ru_stime
    return {
        "benchmark": benchmark,
        "contender": "protorail",
        "seconds": seconds,
        "cpu_seconds": cpu,
        "peak_gb": peak / 1e9,
    }


def write_copies(data: str, copies: int, path: Path) -> None:
    """The trace with every VM `copies` times."""
    trace, _ = load(DataOptions(data=data, step_minutes=60))
    names = tuple(f"{copy:03d}-{name}" for copy in range(copies) for name in trace.vm_ids)
    fleet = trace.fleet.select(np.tile(np.arange(len(trace.vm_ids)), copies))
    write_parquet(path, to_table(dataclasses.replace(trace, fleet=fleet, vm_ids=names)))


def measure_default(quick: bool, data: str | None) -> list[Row]:
    """The default back-test, with an empty compilation cache and then again."""
    size = ["--synthetic_vms=60", "--policies=vpa"] if quick else [f"--data={data}"] * bool(data)
    with tempfile.TemporaryDirectory() as folder:
        words = ("backtest", f"--out={folder}/out", *size)
        return [
            timed_command(f"backtest, {how}", *words, cache=f"{folder}/cache") for how in ("cold", "warm")
        ]


def measure(quick: bool, data: str | None) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        cases: dict[str, tuple[str, ...]] = {
            "synthetic": (),
            "2,000 synthetic VMs in clusters of 20": ("--synthetic_vms=2000", "--max_cluster_vms=20"),
        }
        if quick:
            cases = {"tiny": ("--synthetic_vms=60", "--policies=vpa", "--placement=repack")}
        elif data:
            # In a process of its own: Linux counts a parent's peak memory toward its children's.
            copying = f"from {__name__} import *; write_copies(sys.argv[1], 10, Path(sys.argv[2]))"
            subprocess.run([sys.executable, "-c", copying, data, f"{folder}/large.parquet"], check=True)
            cases["--data, repack"] = (f"--data={data}", "--placement=repack")
            cases["--data, 10 times the VMs"] = (f"--data={folder}/large.parquet",)
        return [
            timed_command(f"backtest, {name}", "backtest", f"--out={folder}/out", *flags)
            for name, flags in cases.items()
        ]


def measure_planned(quick: bool, data: str | None) -> list[Row]:
    size = [f"--data={data}"] if data else ["--synthetic_vms=40", "--synthetic_days=8", "--steps=20"] * quick
    flags = (
        "--placement=planned",
        "--step_minutes=5",
        "--risk=0.01",
        "--folds=2",
        "--policies=protorail",
        "--seeds=2",
    )
    with tempfile.TemporaryDirectory() as folder:
        return [timed_command("backtest, planned, 5 minutes", "backtest", *size, *flags, f"--out={folder}")]


def measure_large(quick: bool) -> list[Row]:
    vms = 100 if quick else 100_000
    with tempfile.TemporaryDirectory() as folder:
        size, table = f"--synthetic_vms={vms}", f"{folder}/fleet.parquet"
        recommend = (
            "recommend",
            f"--data={table}",
            f"--checkpoint={folder}/out",
            f"--out={folder}/rates.csv",
        )
        return [
            timed_command(
                f"backtest, {vms:,} synthetic VMs, one seed",
                "backtest",
                f"--out={folder}/out",
                size,
                "--seeds=1",
            ),
            timed_command(
                f"ingest, {vms:,} synthetic VMs, two weeks",
                "ingest",
                size,
                "--synthetic_days=14",
                f"--out={table}",
            ),
            timed_command(f"recommend, {vms:,} VMs, two weeks", *recommend, "--allow=all"),
        ]
