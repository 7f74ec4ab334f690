"""The study of feedback, at a tiny size."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments.study_jobs.feedback import WithBadLabels
from experiments.study_jobs.surge import SurgeJob
from protorail_jax.baselines.percentile import VPA
from protorail_jax.evaluation.runner_options import RunnerOptions
from protorail_jax.experiment.config import Run
from protorail_jax.experiment.runner import run_experiment
from protorail_jax.policy import Task
from protorail_jax.settings import BacktestOptions, RiskOptions, SiteOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

pytestmark = pytest.mark.slow
CONFIG = Path(__file__).resolve().parents[2] / "experiments" / "kitl.py"


def test_spoilt_labels_are_as_noisy_and_as_sparse_as_stated():
    fleet = synthetic_trace(60, 8).fleet
    clean, spoilt = (
        p.examples(fleet, Task()) for p in (WithBadLabels(), WithBadLabels(noise=0.3, hour_share=0.25))
    )
    kept = np.asarray(spoilt.size) > 0
    factor = np.asarray(spoilt.target)[kept] / np.asarray(clean.target)[kept]
    assert len(spoilt.pool) / len(clean.pool) == pytest.approx(0.25, abs=0.02)
    assert (factor.mean(), np.log(factor).std()) == pytest.approx((1, 0.3), abs=0.02)
    np.testing.assert_array_equal(spoilt.summary, clean.summary)


def test_the_arms_train_equally_long_and_the_tables_tell_them_apart(tmp_path):
    arms = tuple(f"protorail_paper{suffix}" for suffix in ("", "+scripted", "+random"))
    run = Run({"synthetic_vms": 60, "synthetic_days": 8, "seeds": 1, "policies": arms})
    assert run_experiment(CONFIG, tmp_path, run, RunnerOptions(), say=lambda _: None) == []
    assert set(pd.read_csv(tmp_path / "models.csv").query("setting == 'clean'")["steps"]) == {600}
    table = pd.read_csv(tmp_path / "table2.csv").query("setting == 'clean'")
    assert table["queries"].tolist() == [0, 10, 10]
    assert (table["prototypes"] == 6 - table["merges"] + table["splits"]).all()
    assert table["agreement"].iloc[1] > table["agreement"].iloc[0]
    assert (tmp_path / "figure3.png").exists() and (tmp_path / "figure4.png").exists()


def test_informed_advice_removes_a_planted_surge_on_fewer_hosts_than_caution_alone():
    trace = synthetic_trace(60, 8)
    site, risk = SiteOptions(host_cores=32, moves_per_day=2), RiskOptions(risk=0.01, seeds=1)
    job = SurgeJob(VPA, site, risk, BacktestOptions(), vcpu_share=0.3, notice_hours=12)
    surge = job.surge(trace.fleet, np.arange(144, 192))
    changed = job.planted(trace.fleet, surge).cpu != trace.fleet.cpu
    assert set(changed.nonzero()[0]) == set(surge.vms) and set(changed.nonzero()[1]) == set(surge.hours)
    assert not set(surge.vms) & set(surge.others)
    arms = job(trace)["surge"].set_index("advice")
    hot, hosts = arms["hot_in_surge"], arms["hosts_mean"]
    assert hot["informed"] <= 0.2 * hot["none"] and hot["informed"] < hot["random"]
    assert hot["caution alone"] <= hot["informed"] and hosts["informed"] < hosts["caution alone"]


@pytest.mark.parametrize("study", ["gates", "new_vms"])
def test_the_studies_of_gates_and_new_vms_point_the_right_way(study, tmp_path):
    run = Run({"synthetic_vms": 40, "synthetic_days": 6, "seeds": 1, "steps": 100, "prototypes": 3})
    assert (
        run_experiment(CONFIG.with_name(f"{study}.py"), tmp_path, run, RunnerOptions(), lambda _: None) == []
    )
    table = pd.read_csv(tmp_path / f"{study}.csv")
    if study == "gates":
        assert ((table["vote"] * table["members_mean"]).dropna() < 0).all() and table["apart_mean"].max() > 0
    else:
        assert table.set_index("source")["hosts_mean"].pipe(
            lambda hosts: hosts["fixed figure"] >= hosts["kinds"]
        )


def test_the_study_of_advice_writes_its_tables(tmp_path):
    run = Run({"synthetic_vms": 60, "synthetic_days": 8, "seeds": 1, "steps": 20, "policies": ("protorail",)})
    assert run_experiment(CONFIG.with_name("advice.py"), tmp_path, run, RunnerOptions(), lambda _: None) == []
    assert (pd.read_csv(tmp_path / "kinds.csv")["agreement_min"] > 0.5).all()
    assert {"informed", "random", "pinned"} < set(pd.read_csv(tmp_path / "advice.csv")["advice"])
