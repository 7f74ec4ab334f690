"""Interrupts, a second run, a full disk and a lack of memory leave whole files and one plain message."""

import errno
import os
import pathlib
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest

import protorail_jax as pr
from protorail_jax.core import files
from protorail_jax.jobs import train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAUNCH = pathlib.Path(pr.__file__).parents[1] / "launch.py"
INTERRUPTS = 30 if os.environ.get("PROTORAIL_TEST_FULL") else 2


def contents(folder):
    return {path.relative_to(folder): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def started(*words):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    return process


@pytest.mark.slow
def test_an_interrupt_at_any_moment_exits_130_and_leaves_one_runs_files(table, saved, tmp_path):
    table.to_parquet(data := tmp_path / "fleet.parquet")
    out, rng = tmp_path / "out", random.Random(0)
    pr.recommend(
        table, saved, format="kubevirt", allow="all", min_rate=0.9, out=tmp_path / "old" / "cpu.yaml"
    )
    flags = f"--data={data}", f"--checkpoint={saved}", "--format=kubevirt", f"--out={out}/cpu.yaml"
    flags += ("--allow=all",)
    began = time.monotonic()
    assert started(LAUNCH, "recommend", *flags).wait() == 0
    seconds, runs, interrupted = time.monotonic() - began, [contents(tmp_path / "old"), contents(out)], 0
    while interrupted < INTERRUPTS:
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "old", out)
        began, process = time.monotonic(), started(LAUNCH, "recommend", *flags)
        try:
            process.wait(seconds * rng.uniform(0.05, 1))  # before that, Python itself is starting
            seconds = time.monotonic() - began  # the first run also compiled
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            sent = time.monotonic()
            error = process.communicate()[1]
            if process.returncode == 0 and contents(out) == runs[1] and time.monotonic() - sent < 0.5:
                continue  # it had exited, and the system was still freeing its memory
            assert process.returncode == 130 and b"Traceback" not in error and contents(out) in runs
            interrupted += 1


SIGNALLED = """
import gc, os, pathlib, signal, sys
from protorail_jax.core import files, interrupts
interrupts.install()
folder, moment = pathlib.Path(sys.argv[1]), sys.argv[2]
def interrupt(*_):
    signal.raise_signal(signal.SIGINT)
with files.together(folder, ["a", "b"]) as draft:
    for name in "ab":
        (draft / name).write_text("new")
    if moment == "collecting":
        gc.callbacks.append(interrupt)
        gc.collect()
    pathlib.Path.replace = lambda source, target: (os.replace(source, target), interrupt())
"""


@pytest.mark.parametrize(("moment", "left"), [("collecting", b"old"), ("moving", b"new")])
def test_an_interrupt_is_never_dropped_and_never_splits_the_files(moment, left, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("old")
    process = started("-c", SIGNALLED, tmp_path, moment)
    assert (process.communicate()[1], process.returncode) == (b"\nInterrupted.\n", 130)
    assert list(contents(tmp_path).values()) == [left, left]


def test_a_failed_move_puts_the_earlier_files_back(tmp_path, monkeypatch):
    def replace(source, target):
        if target.name == "c":
            raise OSError(errno.ENOSPC, "No space left on device")
        os.rename(source, target)  # noqa: PTH104

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr(pathlib.Path, "replace", replace)
    with pytest.raises(OSError, match="No space"), files.together(tmp_path, "abc") as draft:
        for name in "abc":
            (draft / name).write_text("new")
    assert contents(tmp_path) == {pathlib.Path("a"): b"old"}


@pytest.fixture
def small_files_only():
    """Calling it makes the system refuse longer files, as a full disk would."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_leaves_the_last_checkpoint(model, saved, tmp_path, small_files_only):
    before = contents(folder := shutil.copytree(saved, tmp_path / "checkpoint"))
    for size in (100, 4000):
        small_files_only(size)
        with pytest.raises(OSError, match="File too large") as refusal:
            pr.save_checkpoint(model, folder)
        small_files_only(None)
        assert refusal.value.filename == str(folder) and contents(folder) == before


def test_a_full_disk_leaves_the_last_scripts(table, model, tmp_path, small_files_only):
    pr.recommend(table, model, format="kubevirt", allow="all", min_rate=0.9, out=tmp_path / "cpu.yaml")
    before = contents(tmp_path)
    small_files_only(max(map(len, before.values())) - 500)
    with pytest.raises(OSError, match="File too large"):
        pr.recommend(table, model, format="kubevirt", allow="all", out=tmp_path / "cpu.yaml")
    small_files_only(None)
    assert contents(tmp_path) == before


def test_a_second_train_in_a_folder_is_refused(protorail, tmp_path):
    with files.claimed(tmp_path / "run"):
        status, _, error = protorail("train", policy="vpa", out=tmp_path / "run")
        assert status == 2 and "Another run is writing" in error and (tmp_path / "run").is_dir()


@pytest.mark.parametrize("library", [np, jnp])
def test_a_lack_of_memory_is_one_line(library, protorail, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "check_deployable", lambda *_: np.asarray(library.ones((2**28, 2**28))))
    status, _, error = protorail("train", out=tmp_path / "run")
    assert status == 2 and error.startswith("error: Out of memory") and error.count("\n") == 1


@pytest.mark.parametrize(("command", "name"), [("recommend", "manifest.json"), ("export", "manifest")])
def test_no_output_replaces_the_checkpoint(command, name, saved, protorail):
    before = contents(saved)
    for out in (saved / name, next(saved.glob("state-*/_CHECKPOINT_METADATA"))):
        status, _, error = protorail(command, checkpoint=saved.parent, out=out)
        assert status == 2 and "is an input" in error and contents(saved) == before
