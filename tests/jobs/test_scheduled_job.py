"""The job in operations/, day after day against a real Prometheus, and its alert rules."""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import yaml
from prometheus_server import START, backfilled, counter, kubevirt_series

import protorail_jax as pr
from protorail_jax.cli import main

OPERATIONS = pathlib.Path(pr.__file__).parents[1] / "operations"
DAY, STEP, VMS = 86_400, 300, 8
HOT_HOURS = {5 * 24 + 3: 1, 5 * 24 + 9: 1} | dict.fromkeys(range(8 * 24, 8 * 24 + 20), 3)  # hour -> hosts
OUTAGE = slice(6 * DAY // STEP - 24, 7 * DAY // STEP + 12)  # of the VMs' exporter
AT_A_TIME = (
    "import os, time; time.time = lambda: float(os.environ['NOW']); from protorail_jax.cli import run; run()"
)


def site():
    """Nine days of eight VMs, and of three hosts with two CPUs."""
    rng, hours = np.random.default_rng(0), 9 * 24
    for vm in range(VMS):
        cores = np.repeat(8 * (0.05 + 0.05 * vm) * rng.uniform(0.6, 1, hours), 3600 // STEP)
        for series in kubevirt_series("shop", f"vm{vm}", cores, 8, step=STEP):
            up = np.delete(np.arange(len(series.values)), OUTAGE)
            yield series._replace(seconds=series.seconds[up], values=series.values[up])
    for host in range(3):
        idle = np.full((hours, 3600 // STEP), 0.5)
        idle[[hour for hour, count in HOT_HOURS.items() if host < count], 3:8] = 0.02
        for cpu in "01":
            for mode, share in (("idle", idle), ("iowait", 0 * idle + 0.05), ("user", 0.95 - idle)):
                labels = {"instance": f"node{host}", "cpu": cpu, "mode": mode}
                yield counter("node_cpu_seconds_total", labels, share.ravel(), step=STEP)


def stand_ins(folder, protorail):
    domain = {"template": {"spec": {"domain": {"cpu": {"cores": 8}}}}}
    vms = [
        {"kind": "VirtualMachine", "metadata": {"name": f"vm{vm}", "namespace": "shop"}, "spec": domain}
        for vm in range(VMS)
    ]
    programs = {"kubectl": f"echo '{json.dumps({'items': vms})}'", "curl": "cp run.prom pushed"}
    for name, text in (programs | {"protorail": protorail}).items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)


@pytest.mark.slow
def test_the_job_runs_for_days_through_a_retry_an_outage_and_a_blown_budget(tmp_path, monkeypatch):
    job, state = shutil.copytree(OPERATIONS, tmp_path / "job"), tmp_path / "state"
    state.mkdir()
    monkeypatch.chdir(state)
    # Starting JAX for each command is slow, so by default the script's commands are noted and run here.
    whole = bool(os.environ.get("PROTORAIL_TEST_FULL"))
    stand_ins(job, f'exec {sys.executable} -c "{AT_A_TIME}" "$@"' if whole else 'echo "$@" >>commands')

    def run(day, minutes=10):
        now = START + day * DAY + 60 * minutes
        variables = {"PATH": f"{job}:{os.environ['PATH']}", "NOW": str(now), "PUSHGATEWAY": "stand-in"}
        (state / "commands").write_text("")
        status = subprocess.run(["sh", job / "daily.sh"], env=os.environ | variables).returncode
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now)
            for command in (state / "commands").read_text().splitlines():
                try:
                    main.main(main.parse(["protorail", *command.split()]))
                except SystemExit as stop:
                    status = stop.code
        metrics = (state / ("pushed" if whole else "run.prom")).read_text()
        subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
        return status, {path.name: path.read_bytes() for path in (state / "rates").iterdir()}, metrics

    with backfilled(tmp_path, list(site())) as url:
        for name in ("site.flags", "recommend.flags"):
            flags = (job / name).read_text().replace("http://prometheus.monitoring:9090", url)
            small = "--host_cores=16\n--risk=0.01\n--rate_minutes=15\n--since=2025-01-06\n"
            small += "--allow=short_history\n" * (name == "recommend.flags")
            (job / name).write_text(flags + small)
        (job / "daily.sh").write_text(
            (job / "daily.sh")
            .read_text()
            .replace("--out=model", "--out=model" + " --policy=vpa" * (not whole))
        )

        assert run(4)[0] == 0
        trained = (state / "model" / "checkpoint" / "manifest.json").read_bytes()
        status, files, metrics = run(5)
        assert status == 0 and "protorail_hot_ratio 0.0\n" in metrics
        assert len(list(yaml.safe_load_all(files["cpu.yaml"]))) == VMS
        assert run(5, minutes=40)[:2] == (0, files)  # a retry
        calm = pd.read_csv(state / "rates" / "cpu.rates.csv")

        status, files, metrics = run(6)  # the exporter stopped two hours ago, and a rate outlasts it
        assert status == 0 and f"protorail_hot_ratio {2 / (3 * 23)}\n" in metrics
        assert pd.read_csv(state / "rates" / "cpu.rates.csv")["caution"][0] > calm["caution"][0]
        status, kept, metrics = run(7)
        assert (status, kept) == (3, files) and 'protorail_unsafe{cause="stale_data"} 1' in metrics
        status, files, metrics = run(8)
        assert status == 0 and files != kept and "protorail_withheld 0" in metrics
        status, kept, metrics = run(9)
        assert (status, kept) == (3, files) and f"protorail_hot_ratio {20 / 24}\n" in metrics
        assert (state / "model" / "checkpoint" / "manifest.json").read_bytes() == trained
    for rule in yaml.safe_load((job / "alerts.yml").read_text())["groups"][0]["rules"]:
        names = [word for word in rule["expr"].replace("{", " ").split() if word.startswith("protorail_")]
        assert f"# TYPE {names[0]} gauge" in metrics


@pytest.mark.parametrize(
    ("has_model", "refused", "keeps"),
    [(False, "nothing", [False]), (True, "nothing", [True]), (True, "train*--checkpoint*", [True])],
)
def test_a_training_keeps_the_last_models_kinds_even_after_a_failure(tmp_path, has_model, refused, keeps):
    stand_ins(tmp_path, f'echo "$@" >>commands; case "$*" in {refused}) exit 2;; esac')
    (tmp_path / "model" / ("checkpoint" * has_model)).mkdir(parents=True)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["sh", OPERATIONS / "daily.sh"], env=variables, cwd=tmp_path, check=True)
    *trainings, _ = (tmp_path / "commands").read_text().splitlines()
    assert [main.parse(["protorail", *each.split()]).checkpoint == "model" for each in trainings] == keeps


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_alert_fires_for_its_cause(tmp_path):
    series = {
        "protorail_last_run_timestamp_seconds": "0x1800",
        'protorail_unsafe{cause="drift"}': "0x10 1x10 0x10",
        'protorail_unsafe{cause="blown_budget"}': "0x30 1x10 0",
        'protorail_guarded_vms{guardrail="at_cap"}': "0x50 2x10 0",
    }
    firing = {
        "5m": None,
        "15m": "RatesUnsafe",
        "35m": "BudgetBlown",
        "55m": "VmsAtCap",
        "25h": None,
        "28h": "NotRunning",
    }
    checks = [
        {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": moment,
            "exp_samples": [{"labels": f'{{alertname="Protorail{name}"}}', "value": 1}] * bool(name),
        }
        for moment, name in firing.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    (tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": [str(OPERATIONS / "alerts.yml")], "tests": tests})
    )
    subprocess.run(["promtool", "check", "rules", OPERATIONS / "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
