"""The main job as a user runs it."""

import contextlib
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from tiny_fleet import TEST_HOURS, VMS, tiny_table

from protorail_jax.cli import main
from protorail_jax.report import page
from protorail_jax.trained import checkpoint

RULES_ONLY = ("--policies=vpa,none", "--seeds=2")


def backtest(*flags):
    """The exit status, stdout and stderr. Any other exception, which would be a traceback, fails the test."""
    status, out, err = 0, io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("COLUMNS", "80")
        try:
            main.main(main.parse(["protorail", "backtest", *flags]))
        except SystemExit as exit:
            status = exit.code
    return status, out.getvalue(), err.getvalue()


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "[red]$x_$.csv"
    tiny_table().to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def first_run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = "--policies=none,static,vpa,protorail\n--steps=20\n--prototypes=3\n--seeds=2\n--current_ratio=3\n"
    (folder / "flags.txt").write_text(flags)
    status, out, err = backtest(
        f"--flagfile={folder / 'flags.txt'}", f"--data={data}", f"--out={folder / 'out'}"
    )
    assert status == 0, err
    return folder / "out", out, err


@pytest.fixture
def earlier(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "out")


def test_the_terminal_gets_a_table_a_verdict_and_the_warnings(first_run, data):
    _, out, err = first_run
    report = out[: out.index("Wrote ")]
    assert max(len(line) for line in report.splitlines() if not line.startswith("  protorail train")) <= 80
    assert data.name in report
    text = " ".join(report.split())
    for phrase in ("Full requests: 5.0 hosts", "Your ratio of 3:1: 2.0 hosts", "Too little to support"):
        assert phrase in text
    assert "synthetic" not in text
    assert "warning: Memory is unknown" in err


def test_results_agree_with_a_recount_of_the_placements(first_run):
    results, placements = (
        pd.read_csv(first_run[0] / "results.csv"),
        pd.read_parquet(first_run[0] / "placements.parquet"),
    )
    assert set(results["policy"]) == {"none", "static", "vpa", "protorail", "current_ratio"}
    assert len(results) == 5 * 2
    assert len(pd.read_csv(first_run[0] / "frontier.csv")) >= 16 * len(results)
    placed = placements.merge(tiny_table(), on=["vm_id", "timestamp"], validate="one_to_one")
    assert len(placed) == VMS * TEST_HOURS
    used = 8 * placed.groupby(["timestamp", "host"])["cpu_peak"].sum()
    own = results.query("policy == 'protorail' and seed == 0").iloc[0]
    assert own["hosts_mean"] == pytest.approx(len(used) / TEST_HOURS)
    assert own["hot_rate"] == pytest.approx(np.mean(used > 0.85 * 48))


def test_the_current_ratio_is_replayed_as_it_is(first_run):
    current = pd.read_csv(first_run[0] / "results.csv").query("policy == 'current_ratio'")
    assert current["saved_cores"].to_numpy() == pytest.approx(VMS * 8 * (1 - 0.85 / 3), abs=0.05)


def test_config_and_checkpoint_record_the_run(first_run):
    config = json.loads((first_run[0] / "config.json").read_text())
    assert (config["settings"]["risk"], config["settings"]["batch_size"]) == (0.001, None)
    assert config["policies"]["protorail"]["steps"] == 20
    assert config["policies"]["protorail"]["batch_size"] > 0
    assert (config["data"]["synthetic"], len(config["data"]["sha256"])) == (False, 64)
    model = checkpoint.load(first_run[0] / "checkpoint")
    assert f"protorail train --policy={model.name} " in first_run[1] and model.caution.budget_met
    assert model.origin.until == config["folds"][-1]["test"][0]
    for name in ("frontier.png", "prototypes.png"):
        assert (first_run[0] / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_nothing_of_an_earlier_run_passes_for_this_one(earlier, data):
    for name in ("notes.txt", "feedback.jsonl"):
        (earlier / name).write_text("mine")
    status, out, _ = backtest(f"--data={data}", f"--out={earlier}", *RULES_ONLY)
    assert status == 0
    assert "No learner was run" in out
    assert json.loads((earlier / "config.json").read_text())["placements_of"] == "vpa"
    assert not any((earlier / name).exists() for name in ("prototypes.png", "feedback.jsonl"))
    assert checkpoint.load(earlier / "checkpoint").name in ("vpa", "none")
    assert backtest(f"--data={data}", f"--out={earlier}", "--policies=n_sigma")[0] == 0
    assert (earlier / "checkpoint.earlier").exists() and not (earlier / "checkpoint").exists()
    assert (earlier / "notes.txt").read_text() == (earlier / "feedback.earlier.jsonl").read_text() == "mine"


def test_an_interrupted_run_leaves_earlier_outputs(earlier, data, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(page, "render", interrupt)  # the last file to be drafted
    before = contents(earlier)
    assert backtest(f"--data={data}", f"--out={earlier}", *RULES_ONLY)[0] == 130
    assert contents(earlier) == before


@pytest.mark.slow
def test_synthetic_data_and_split_clusters_are_declared(tmp_path):
    fleet = "--synthetic_vms=30", "--synthetic_days=5", "--max_cluster_vms=20"
    status, out, _ = backtest(*fleet, "--policies=static", "--seeds=2", f"--out={tmp_path}")
    assert status == 0
    for text in (" ".join(out.split()), (tmp_path / "report.html").read_text()):
        assert "The data is synthetic" in text
        assert "giving 2 in all" in text
    assert json.loads((tmp_path / "config.json").read_text())["data"]["synthetic"]


def with_cell(column, value):
    def change(table):
        table = table.astype({column: object})
        table.loc[7, column] = value
        return table

    return change


@pytest.mark.parametrize(
    ("change", "flag", "named"),
    [
        (None, "--data=no_such_file.csv", "no_such_file.csv"),
        (lambda table: table.drop(columns="cpu_peak"), None, "cpu_peak"),
        (lambda table: table[:0], None, "bad.csv"),
        (lambda table: table[table["timestamp"] < "2026-03-04"], None, "too little history"),
        (with_cell("cpu_peak", -0.5), None, "-0.5"),
        (with_cell("cpu_peak", "busy"), None, "busy"),
        (with_cell("vcpus", 64), None, "--host_cores"),
        (None, "--risk=1.5", "--risk"),
        (None, "--seeds=many", "--seeds"),
        (None, "--current_ratio=0.25", "--current_ratio"),
        (None, "--policies=vpa,best", "'best'"),
        (None, "--folds=9", "--folds"),
        (None, "--flagfile=no_such_flags", "no_such_flags"),
    ],
)
def test_bad_input_gives_one_error_and_touches_nothing(earlier, tmp_path, change, flag, named):
    (change(tiny_table()) if change else tiny_table()).to_csv(tmp_path / "bad.csv", index=False)
    before = contents(earlier)
    status, out, err = backtest(f"--data={tmp_path / 'bad.csv'}", f"--out={earlier}", *filter(None, [flag]))
    assert (status, out) == (2, "")
    (message,) = err.splitlines()
    assert message.startswith("error: ")
    assert named in message
    assert contents(earlier) == before


def test_an_unusable_out_is_refused_before_any_work(tmp_path):
    (tmp_path / "a" / "report.html").mkdir(parents=True)
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "checkpoint").touch()
    (tmp_path / "hourly.csv").write_text("my telemetry")
    before = contents(tmp_path)
    for out, problem in (
        ("a", "is a folder"),
        ("b", "is a file"),
        ("hourly.csv", "is a file"),
        ("", "is an input"),
    ):
        status, _, err = backtest(f"--data={tmp_path / 'hourly.csv'}", f"--out={tmp_path / out}")
        assert status == 2
        assert problem in err
    assert contents(tmp_path) == before


def test_the_program_prints_one_error_and_no_library_logs():
    code = "from protorail_jax.cli import main; import logging\n"
    code += "given = main.given\n"
    code += "main.given = lambda *flags: logging.getLogger('jax').info('chatter') or given(*flags)\n"
    done = subprocess.run(
        [sys.executable, "-c", code + "main.run()", "backtest", "--risk=2"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith("error: --risk=2")


def test_help_lists_its_own_flags_and_imports_nothing_heavy():
    code = "from protorail_jax.cli.main import run; run()"
    command = [sys.executable, "-X", "importtime", "-c", code, "backtest", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(
        f"--{flag} " in done.stdout for flag in ("out", "data", "risk", "current_ratio", "folds", "steps")
    )
    assert not any(f"--{flag} " in done.stdout for flag in ("checkpoint", "format", "config", "log_dir"))
    imported = {line.rsplit("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "pandas", "matplotlib"}
