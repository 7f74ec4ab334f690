"""The shipped experiments and the manual's examples, on a tiny synthetic fleet."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments.study_jobs.placed import Placement
from experiments.study_jobs.validation import validation_time
from protorail_jax.cli import main
from protorail_jax.evaluation import playback
from protorail_jax.evaluation.policies import named_policies
from protorail_jax.experiment import Run, vm
from protorail_jax.experiment.config import read_config
from protorail_jax.experiment.store import keyed
from protorail_jax.settings import ModelOptions, SiteOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[2]
TINY = ["--quick", "--synthetic_vms=40", "--synthetic_days=6", "--host_cores=32"]


def run(config, out, *flags):
    flags = ["--placement=repack"] * (config != "headroom") + [*flags]
    config = config if isinstance(config, Path) else ROOT / "experiments" / f"{config}.py"
    main.main(main.parse(["protorail", "experiment", f"--config={config}", f"--out={out}", *TINY, *flags]))
    return pd.read_csv(out / "results.csv")


def written(out, *names):
    return all((out / f"{name}.{suffix}").stat().st_size for name in names for suffix in ("csv", "md", "tex"))


def test_table1_takes_the_flags_and_names_its_data(tmp_path):
    results = run("table1", tmp_path, "--policies=none,oracle", "--risk=0.02")
    assert list(zip(results["policy"], results["seed"], strict=True)) == [
        (name, seed) for name in ("none", "oracle") for seed in (0, 1)
    ]
    job = json.loads((tmp_path / "config.json").read_text())["cells"][0]["job"]
    assert (job["site"]["host_cores"], job["risk"]["risk"]) == (32, 0.02)
    trained = pd.read_csv(tmp_path / "as_trained.csv", index_col="policy")
    assert trained["saved_cores"]["none"] == 0 == trained["hot_rate"].max()
    assert written(tmp_path, "as_trained", "equal_risk")
    assert "synthetic" in (tmp_path / "equal_risk.tex").read_text()


def test_pressure_at_the_sites_threshold_is_the_back_test(tmp_path):
    flags = ("--policies=static", "--risk=0.1")
    pressure = run("pressure", tmp_path / "pressure", *flags).query("setting == 'calibrated'")
    backtest = run("table1", tmp_path / "table1", *flags)
    assert list(pressure["hot_at_85"]) == list(backtest["hot_host_hours"])
    assert list(pressure["hosts_mean"]) == pytest.approx(list(backtest["hosts_mean"]))
    assert (pressure["hot_at_45"] > pressure["hot_at_85"]).all()


def test_a_later_first_seed_gives_those_seeds_of_a_longer_run(tmp_path):
    both, second = (
        run("table1", tmp_path / name, "--policies=static", *flags)
        for name, flags in (("both", ["--seed=6"]), ("second", ["--seed=7"]))
    )
    assert (list(both["seed"]), list(second["seed"])) == ([6, 7], [7, 8])
    frontiers = [
        pd.read_csv(tmp_path / name / "frontier.csv", index_col="seed") for name in ("both", "second")
    ]
    pd.testing.assert_frame_equal(frontiers[0].loc[7], frontiers[1].loc[7])
    assert list(frontiers[0].loc[6, "hot_host_hours"]) != list(frontiers[0].loc[7, "hot_host_hours"])


def test_headroom_finds_the_papers_hot_rate_and_table1_agrees_there(tmp_path, capsys):
    matched = run("headroom", tmp_path / "headroom", "--policies=moving_average").query("setting == 'repack'")
    swept = pd.read_csv(tmp_path / "headroom" / "headroom.csv").query("setting == 'repack'")
    nearest = swept["admit_share"].iloc[(swept["hot_rate"] - 0.0139).abs().argmin()]
    assert set(matched["admit_share"]) == {nearest} and swept["hot_rate"].max() > 0.05
    flags = re.search(r"table1.py (.*)", capsys.readouterr().out)[1].split()
    run("table1", tmp_path / "table1", "--policies=moving_average", *flags)
    trained = vm.as_trained(pd.read_csv(tmp_path / "table1" / "frontier.csv"))
    assert list(trained["hot_host_hours"]) == list(matched["hot_host_hours"])


def test_deployment_of_the_oracle_has_no_risk(tmp_path):
    results = run("deployment", tmp_path, "--policies=oracle").query("setting == 'as trained'")
    assert results["mse"].max() < 0.01**2
    assert results["vms_at_risk"].max() == 0
    assert "not deployed" in (tmp_path / "deployment.md").read_text()


def test_deployment_counts_by_hand():
    run = Run({"host_cores": 1000})
    job = read_config(ROOT / "experiments" / "deployment.py").cells(run, None)[0].job
    # Two hours. VMs 0 and 1 share a host that is hot in the second; VM 2 has left by then.
    host, cpu = np.array([[0, 0, 0], [1, 1, -1]]), np.array([[0, 0, 0], [1, 0.25, 0]])
    placement = Placement(host, np.full((2, 3), 0.25), cpu, np.array([[800, 400, 800], [800, 400, 0]]))
    (row,) = job.score(placement)["results"].itertuples()
    assert (row.vms_with_benefit, row.vms_at_risk) == (1, 2)
    assert row.mse == pytest.approx((3 * 0.25**2 + 0.75**2) / 5)


def test_ablations_time_training_and_tune_on_validation(tmp_path, monkeypatch):
    play, clock, replays = playback.play, time.process_time, []

    def slow_play(*arguments):
        replays.append(play(*arguments))
        return replays[-1]

    monkeypatch.setattr(playback, "play", slow_play)
    monkeypatch.setattr(time, "process_time", lambda: clock() + 1000 * len(replays))
    results = run("ablations", tmp_path, "--policies=protorail_paper,grid")
    assert set(results["setting"]) == {"test", "validation"}
    assert 0 < pd.read_csv(tmp_path / "training_cost.csv")["cpu_seconds"].item() < 1000
    assert written(tmp_path, "ablations", "weights")


@pytest.mark.parametrize("name", ["table1", "ablations", "tuning"])
def test_every_cell_is_another_job_and_quick_keeps_them_all(name):
    experiment, trace = read_config(ROOT / "experiments" / f"{name}.py"), synthetic_trace(10, 6)
    full, quick = (experiment.cells(Run(quick=quick), trace) for quick in (False, True))
    assert [cell.name for cell in full] == [cell.name for cell in quick]
    assert len({keyed(cell, "").key for cell in full}) == len(full)
    assert {name for pair in experiment.pairs or () for name in pair} <= {cell.policy for cell in full}


def test_a_flag_does_not_override_the_value_that_is_being_tuned():
    cells = read_config(ROOT / "experiments" / "tuning.py").cells(Run({"learning_rate": 0.5}), None)
    tried = [cell.job.policy.resolved.learning_rate for cell in cells if cell.policy == "bc"]
    assert tried == [0.003, 0.01, 0.03]


def test_validation_time_ends_two_weeks_early():
    assert validation_time(synthetic_trace(10, 30)).fleet.live.shape[1] == 16 * 24


def test_a_site_too_small_is_refused_before_any_cell(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        run("table1", tmp_path / "out", "--host_cores=1")
    assert stop.value.code == 2
    assert "--host_cores" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_flag_overrides_the_configs_default():
    assert Run().options(SiteOptions, placement="repack").placement == "repack"
    assert Run({"placement": "sticky"}).options(SiteOptions, placement="repack").placement == "sticky"


def test_the_manuals_config_runs(tmp_path):
    config, policy = tmp_path / "mine.py", "recent_peak"
    config.write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.S)[1]
    )
    results = run(config, tmp_path / "out", f"--policies={policy}")
    assert set(results["policy"]) == {policy}
    assert (results["saved_cores"] > 0).all()


@pytest.mark.parametrize(
    ("calibrated", "swept", "at_risk", "at_10x_risk"),
    [
        ((42, 7), [(29, 100), (50, 10)], 42, 29),  # within the budget, on fewer hosts than the frontier
        ((42, 11), [(29, 100), (50, 10)], 50, 29),  # over the budget
        ((55, 7), [(29, 100), (50, 10)], 50, 29),  # on more hosts
        ((25, 50), [(29, 100), (50, 10)], 50, 25),  # within ten times the budget only
        ((42, 7), [(29, 100)], 42, 29),  # the frontier never gets there
        ((42, 11), [(29, 100)], np.nan, 29),  # neither does
    ],
)
def test_hosts_at_risk_is_the_better_of_hindsight_and_a_calibrated_run_within_budget(
    calibrated, swept, at_risk, at_10x_risk
):
    def rows(points):
        table = pd.DataFrame(points, columns=["hosts_mean", "hot_host_hours"])
        unread = dict.fromkeys(("hosts_peak", "saved_cores", "moved_per_day"), 0)
        return table.assign(policy="p", seed=0, fold=0, caution=table.index, host_hours=10_000, **unread)

    table = vm.summary({"results": rows([calibrated]).assign(risk=0.001), "frontier": rows(swept)})
    np.testing.assert_allclose(
        table.loc[0, ["hosts_at_risk", "hosts_at_10x_risk"]].tolist(), [at_risk, at_10x_risk]
    )


@pytest.mark.parametrize(
    ("name", "encoder", "flag", "expected"),
    [
        ("protorail", "transformer", None, 0.002),
        ("protorail", "transformer", 0.01, 0.01),
        ("protorail", "lstm", None, 0.007),
        ("protorail_ail", "transformer", None, 0.001),
    ],
)
def test_only_the_transformer_has_its_default_learning_rate_lowered(name, encoder, flag, expected):
    policy = named_policies([name], ModelOptions(encoder=encoder, learning_rate=flag))[name]
    assert policy.resolved.learning_rate == expected
