"""Wall time and peak memory of whole commands, each in a fresh process with no compilation cache."""

import configparser
import dataclasses
import functools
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

BACKTEST = ("backtest", "--out={out}")


def _program(checkout: Path) -> list[str]:
    """What the checkout's own `protorail` script runs."""
    setup = configparser.ConfigParser()
    setup.read(checkout / "setup.cfg")
    module, function = setup["options.entry_points"]["console_scripts"].split("=")[1].strip().split(":")
    return [sys.executable, "-c", f"from {module} import {function}; {function}()"]


def timed_command(benchmark: str, *arguments: str, cache: str = "none", checkout: Path | None = None) -> Row:
    """With this code, or with that of another `checkout`, which then needs absolute paths."""
    program = _program(checkout or Path(__file__).parents[2])
    start = time.perf_counter()
    words = [*program, *arguments, f"--compile_cache={cache}"]
    process = subprocess.Popen(
        words, stdout=subprocess.DEVNULL, cwd=checkout
    )  # `-c` imports from there first
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu = usage.ru_utime + usage.ru_stime
    return {
        "benchmark": benchmark,
        "contender": str(checkout or "protorail"),
        "seconds": seconds,
        "cpu_seconds": cpu,
        "peak_gb": peak / 1e9,
    }


def _side_by_side(
    earlier: Path | None, folder: str, benchmark: str, *arguments: str, cache: bool = False
) -> list[Row]:
    """A row for this code, then one for an `earlier` checkout. Each has its own {out} and its own cache."""
    rows = []
    for index, checkout in enumerate([None, earlier] if earlier else [None]):
        own = (word.replace("{out}", f"{folder}/out{index}") for word in arguments)
        kept = f"{folder}/cache{index}" if cache else "none"
        rows.append(timed_command(benchmark, *own, cache=kept, checkout=checkout))
    if earlier:
        rows[0]["share_of_earlier"] = rows[0]["seconds"] / rows[1]["seconds"]
    return rows


def write_copies(data: str, copies: int, path: Path) -> None:
    """The trace with every VM `copies` times."""
    trace, _ = load(DataOptions(data=data, step_minutes=60))
    names = tuple(f"{copy:03d}-{name}" for copy in range(copies) for name in trace.vm_ids)
    fleet = trace.fleet.select(np.tile(np.arange(len(trace.vm_ids)), copies))
    write_parquet(path, to_table(dataclasses.replace(trace, fleet=fleet, vm_ids=names)))


def measure_default(quick: bool, data: str | None, earlier: Path | None) -> list[Row]:
    """The default back-test, with an empty compilation cache and then again."""
    size = ["--synthetic_vms=60", "--policies=vpa"] if quick else [f"--data={data}"] * bool(data)
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(_side_by_side, earlier, folder, cache=True)
        return [row for how in ("cold", "warm") for row in run(f"backtest, {how}", *BACKTEST, *size)]


def measure(quick: bool, data: str | None, earlier: Path | None) -> list[Row]:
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
        run = functools.partial(_side_by_side, earlier, folder)
        return [row for name, flags in cases.items() for row in run(f"backtest, {name}", *BACKTEST, *flags)]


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


def measure_large(quick: bool, earlier: Path | None) -> list[Row]:
    vms = 100 if quick else 100_000
    with tempfile.TemporaryDirectory() as folder:
        size, table = f"--synthetic_vms={vms}", f"{folder}/fleet.parquet"
        recommend = ("recommend", f"--data={table}", "--checkpoint={out}/checkpoint", "--out={out}/rates.csv")
        run = functools.partial(_side_by_side, earlier, folder)
        return [
            *run(f"backtest, {vms:,} synthetic VMs, one seed", *BACKTEST, size, "--seeds=1"),
            timed_command(
                f"ingest, {vms:,} synthetic VMs, two weeks",
                "ingest",
                size,
                "--synthetic_days=14",
                f"--out={table}",
            ),
            *run(f"recommend, {vms:,} VMs, two weeks", *recommend),
        ]
