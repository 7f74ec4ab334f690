"""The runner, through the command line, on a toy domain."""

import functools
import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from protorail_jax.experiment import Cell
from protorail_jax.experiment.store import keyed

ALL = ["low", "middle", "high"]


def refusal(toy, capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        toy.run(*flags)
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_significance_follows_from_results(toy):
    toy.run()
    by_seed = pd.read_csv(toy.out / "results.csv").pivot(index="seed", columns="policy", values="cost")
    tested = pd.read_csv(toy.out / "significance.csv")
    assert list(by_seed.index) == list(range(10))
    assert list(tested["versus"]) == ["middle", "high"]
    for row in tested.itertuples():
        assert row.p_value == scipy.stats.wilcoxon(by_seed[row.policy], by_seed[row.versus]).pvalue


def test_a_rerun_computes_only_what_changed(toy):
    assert toy.run("--policies=low,high") == ["low", "high"]
    assert toy.run() == ["middle"]
    assert toy.run() == []
    assert toy.run("--risk=0.01") == ALL
    assert toy.run("--seeds=11") == ALL
    assert toy.run() == []
    toy.data.write_text("11")
    assert toy.run() == ALL


def test_an_edit_to_the_jobs_file_is_a_change(toy):
    toy.run()
    before = toy.outputs()
    toy.config.write_text(toy.config.read_text().replace('"high": 5.0', '"high": 6.0'))
    assert toy.run("--ignore_code_changes") == []
    assert toy.run() == ALL
    assert toy.outputs() != before


def test_keys_see_into_closures_partials_and_arrays():
    def scaled(by):
        return lambda data: data * by

    jobs = [scaled(1), scaled(2), functools.partial(max, 1), functools.partial(min, 1)]
    jobs += [scaled(np.arange(5000)), scaled(np.arange(5000) % 4999)]
    assert len({keyed(Cell("p", job), "data").key for job in jobs}) == len(jobs)
    assert keyed(Cell("p", scaled(1)), "data").key == keyed(Cell("p", scaled(1)), "data").key


@pytest.mark.slow
def test_killed_midway_it_resumes_to_the_same_results(toy):
    toy.order("high", "die once")
    program = [sys.executable, "-c", "from protorail_jax.cli.main import run; run()"]
    assert subprocess.run([*program, *toy.words()], capture_output=True).returncode == -signal.SIGKILL
    assert toy.run() == ["high"]
    assert toy.outputs() == toy.undisturbed()


@pytest.mark.parametrize(("trouble", "told"), [("raise", "on purpose"), ("diverge", "diverged")])
def test_a_failed_cell_is_reported_and_loses_nothing(toy, capsys, trouble, told):
    toy.order("middle", trouble)
    with pytest.raises(SystemExit, match="middle"):
        toy.run()
    assert told in capsys.readouterr().out
    assert json.loads((toy.out / "config.json").read_text())["failed"] == ["middle"]
    assert set(pd.read_csv(toy.out / "results.csv")["policy"]) == {"low", "high"}
    toy.order("middle", "")
    assert toy.run() == ["middle"]
    assert toy.outputs() == toy.undisturbed()


def test_a_damaged_cell_is_computed_again(toy):
    toy.run()
    saved = next((toy.out / "cells").glob("low-*"))
    saved.write_bytes(saved.read_bytes()[:200])
    assert toy.run() == ["low"]


def test_shards_add_up_to_one_run(toy):
    assert toy.run("--shard=1/2") == ["middle"]
    assert not (toy.out / "results.csv").exists()
    assert toy.run("--shard=0/2") == ["low", "high"]
    assert toy.outputs() == toy.undisturbed()


def test_seeds_override_quick_and_too_few_are_named(toy, capsys):
    toy.run("--quick", "--seeds=5")
    assert pd.read_csv(toy.out / "results.csv")["seed"].max() == 4
    assert "cannot go below p = 0.0625" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "told"),
    [
        ("--shard=2/2", "from 0 to n-1"),
        ("--shard=half", "from 0 to n-1"),
        ("--seeds=0", "out of range"),
        ("--policies=lowest", "low, middle, high"),
        ("--host_cores=8", "no effect"),
        ("--config=missing.py", "not a Python file"),
    ],
)
def test_bad_flags_are_refused_before_any_work(toy, capsys, flag, told):
    assert told in refusal(toy, capsys, flag)
    assert not toy.out.exists()


@pytest.mark.parametrize(
    ("source", "told"),
    [("x = (\n", "line 1: SyntaxError"), ("\n1 / 0", "line 2: Zero"), ("", "no experiment")],
)
def test_a_broken_config_is_pointed_at(toy, capsys, source, told):
    toy.config.write_text(source)
    assert told in refusal(toy, capsys)


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("cells/experiment.json", '{"format_version": 2}', "format_version 2"),
        ("cells/experiment.json", '{"format_version": 1, "experiment": "other"}', "'other'"),
        ("cells/experiment.json", "[", "damaged"),
        ("results.csv", "of a back-test", "not an experiment's"),
    ],
)
def test_another_folder_is_left_alone(toy, capsys, name, content, told):
    (toy.out / name).parent.mkdir(parents=True)
    (toy.out / name).write_text(content)
    assert told in refusal(toy, capsys)
    assert (toy.out / name).read_text() == content
