"""The scripts in examples/ run as their headers say."""

import pathlib
import runpy

import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.cli import main
from protorail_jax.telemetry.synthetic import synthetic_trace

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_a_down_vote_raises_that_vms_rate_in_every_seed():
    left = runpy.run_path(str(EXAMPLES / "own_gates.py"))
    assert left["plain"].shape == (4,) and (left["voted"] > 1.1 * left["plain"]).all()


def test_own_parts_run_in_a_study(tmp_path):
    flags = [
        f"--config={EXAMPLES / 'own_parts.py'}",
        f"--out={tmp_path}",
        "--synthetic_vms=20",
        "--synthetic_days=5",
    ]
    main.main(main.parse(["protorail", "experiment", "--quick", *flags]))
    results = pd.read_csv(tmp_path / "results.csv")
    assert (
        results.groupby(["setting", "policy"]).size().tolist() == [2] * 4
        and (results["hosts_mean"] > 0).all()
    )


def test_an_export_gives_recommends_rates_downstream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    left = runpy.run_path(str(EXAMPLES / "use_export.py"))
    np.testing.assert_allclose(left["rates"][left["advised"].index], left["advised"], atol=1e-5)


def test_an_own_agent_is_scored_on_its_placements_and_trades_hosts_for_risk():
    left = runpy.run_path(str(EXAMPLES / "own_agent.py"))
    fleet, hours, outcomes = left["fleet"], left["HOURS"], left["outcomes"]
    on = np.asarray(left["placements"])[:, :, None] == np.arange(left["HOSTS"])[:, None]
    used = np.einsum("fthv,vt->fth", on, np.rint(1000 * fleet.cpu * fleet.vcpus)[:, hours])
    np.testing.assert_array_equal(outcomes.hosts, on.any(axis=3).sum(axis=2))
    np.testing.assert_array_equal(outcomes.hot, (used > 850 * left["CORES"]).sum(axis=2))
    assert not outcomes.out_of_slots.any() and outcomes.moves.any(axis=1).all()
    assert (np.diff(outcomes.hosts.sum(axis=1)) < 0).all() and (np.diff(outcomes.hot.sum(axis=1)) > 0).all()


def test_the_forecaster_learns_how_long_a_level_lasts_and_drives_the_planner():
    left = runpy.run_path(str(EXAMPLES / "own_forecaster.py"), run_name="__main__")
    results, fleet = left["results"], synthetic_trace(vms=12, days=8).fleet
    assert list(results["scenarios"]) == ["own", "history", "own"]
    assert results["pinball_cores"].idxmin() == "oracle" and results["pinball_cores"].is_unique
    assert (
        results["hot_rate"].max() < 0.03 and results["hosts_mean"].max() < 1.5 * results["hosts_mean"].min()
    )
    # A level that swings from day to day lasts by −1.
    swinging = np.broadcast_to(np.repeat([0.2, 0.6] * 4, 24), fleet.cpu.shape)
    assert left["Persistent"]().fit(fleet._replace(cpu=swinging), pr.Task())["lasting"] == pytest.approx(-1)
