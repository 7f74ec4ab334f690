"""Calibration on synthetic fleets that are built to mislead it."""

import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.baselines.percentile import VPA
from protorail_jax.evaluation import frontier, protocol
from protorail_jax.evaluation.policies import policy_of
from protorail_jax.settings import ModelOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CAUTIONS = np.linspace(1, 2, 11)
HOT_RATE = 10.0 ** (-4 * (CAUTIONS - 1))


def table_of(use):
    """From [VMs, hours] shares of 4 vCPUs, NaN where a VM does not run."""
    vm, hour = np.nonzero(~np.isnan(use))
    moments = pd.Timestamp("2025-03-03") + pd.to_timedelta(hour, unit="h")
    names = [f"vm-{number:04}" for number in vm]
    return pd.DataFrame({"vm_id": names, "timestamp": moments, "cpu_peak": use[vm, hour], "vcpus": 4})


def calibrated(hot_rates, host_hours, risk=0.01, hours=400):
    host_hours = np.tile(host_hours * CAUTIONS, (len(hot_rates), 1))
    return frontier.calibrate(CAUTIONS, np.array(hot_rates) * host_hours, host_hours, risk, hours, 1.0)


def test_calibration_aims_below_the_budget_and_further_with_fewer_hosts_or_hours():
    plenty = calibrated([HOT_RATE], 1e9)
    assert plenty.caution == pytest.approx(1 - np.log10(0.006) / 4, abs=0.002)
    assert plenty.margin_cost == pytest.approx(plenty.caution / 1.5 - 1, abs=0.002)
    for scarce in (calibrated([HOT_RATE], 100), calibrated([HOT_RATE], 1e9, hours=60)):
        assert scarce.caution > 1.1 * plenty.caution and scarce.margin_cost > plenty.margin_cost + 0.1
    assert calibrated([HOT_RATE], 1e9, risk=1e-5)[:2] == (2.0, False)


def test_calm_earlier_weeks_do_not_excuse_the_last_and_a_calm_last_week_excuses_none():
    calm = 0 * HOT_RATE
    assert calibrated([HOT_RATE, calm, calm, calm], 1e9).caution == pytest.approx(1.5, abs=0.002)
    assert calibrated([calm, calm, calm, HOT_RATE], 1e9).caution > 1.4


@pytest.mark.parametrize("days", [4, 8, 14, 30])
def test_the_replays_lie_in_the_past_and_start_at_different_times_of_day(days):
    trace = synthetic_trace(vms=3, days=days)
    hours = protocol.final_calibration(trace)
    replays = protocol.calibration_replays(trace.fleet, hours)
    assert sorted((each[0] - hours[0]) % 24 for each in replays) == [0, 6, 12, 18]
    assert all(len(each) == len(hours) and each[0] >= 24 and each[-1] <= hours[-1] for each in replays)


@pytest.mark.slow
def test_the_slack_of_new_vms_in_calibration_does_not_lower_the_caution():
    use = np.random.default_rng(0).uniform(0.05, 0.35, (100 + 30 * 12, 16 * 24))
    day, born = np.arange(use.shape[1]) // 24, np.arange(30 * 12)[:, None] // 30
    use[100:][day != born] = np.nan  # until the test, 30 more VMs come and go each day
    results = pr.backtest(table_of(use), policies="vpa", host_cores=16, risk=0.01, seeds=1)
    alone = pr.backtest(table_of(use[:100]), policies="vpa", host_cores=16, risk=0.01, seeds=1)
    assert results["hot_rate"][0] <= 0.01 and results["caution"][0] == pytest.approx(alone["caution"][0])


@pytest.mark.slow
def test_idle_vms_that_wake_get_a_floor_which_recommend_keeps():
    use = np.zeros((40, 14 * 24))
    use[:, 30::40] = 0.5  # too seldom for a 90th percentile
    with pytest.warns(match="No multiple of the rates of vpa kept the budget"):
        model = pr.train(table_of(use), policy="vpa", host_cores=16, risk=0.01)
    rates = pr.recommend(table_of(use), model)["rate"]
    assert model.caution.budget_met and rates.between(0.45, 0.8).all()
    assert pr.backtest(table_of(use), policies="vpa", host_cores=16, risk=0.01, seeds=1)["hot_rate"][0] < 0.01


@pytest.mark.slow
def test_with_nothing_to_calibrate_on_every_vm_keeps_its_full_request():
    use = np.full((8 * 6, 6 * 24), 0.1)
    use[np.arange(use.shape[1]) // 24 != np.arange(len(use))[:, None] // 8] = np.nan
    with pytest.warns(match="No VM had a rate in calibration"):
        model = pr.train(table_of(use), policy="vpa", host_cores=16)
    assert pr.recommend(table_of(np.full((8, 72), 0.1)), model)["rate"].to_numpy() == pytest.approx(1)


def test_hosts_that_memory_fills_do_not_lower_the_caution():
    table = table_of(np.random.default_rng(0).uniform(0.05, 0.2, (40, 14 * 24))).assign(memory_gb=128)
    assert pr.train(table, policy=VPA, host_cores=48, host_memory_gb=512).caution.value >= 1


@pytest.mark.parametrize("name", ["vpa", "moving_average", "n_sigma", "protorail"])
def test_history_reaches_back_over_days_without_data(name):
    whole, task = synthetic_trace(vms=16, days=10).fleet, pr.Task()

    def with_gap(series):  # two weeks, so that the day of the week stays
        return np.insert(series, [216] * 336, 0, axis=1) if np.ndim(series) == 2 else series

    policy = policy_of(name, ModelOptions(steps=5, batch_size=64))
    state, hours = policy.fit(whole.before(200), task), np.arange(216, 240)
    gapped = type(whole)(*map(with_gap, whole))
    expected = policy.forecast(state, whole, hours, task).rate(1)
    found = policy.forecast(state, gapped, hours + 336, task).rate(1)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert (expected < 1).mean() > 0.5
