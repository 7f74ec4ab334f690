import dataclasses
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from protorail_jax.core.errors import InputError
from protorail_jax.evaluation import frontier, metrics, protocol
from protorail_jax.evaluation.backtest import run_backtest
from protorail_jax.evaluation.policies import named_policies
from protorail_jax.policy import Task
from protorail_jax.settings import RULES, BacktestOptions, ModelOptions, RiskOptions, SiteOptions
from protorail_jax.simulator.replaying import Lane
from protorail_jax.simulator.sweep import ClusterHours, sweep
from protorail_jax.telemetry.load import load
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

pytestmark = pytest.mark.slow
TRACE = synthetic_trace(vms=60, days=8)
MODEL = ModelOptions(steps=20, batch_size=64)
RISK = RiskOptions(risk=0.02, seeds=2)


def backtest(trace, name, risk=RISK, folds=1, **site):
    site = SiteOptions(host_cores=16, moves_per_day=0.5, **site)
    options = BacktestOptions(folds=folds)
    return run_backtest(trace, named_policies([name], MODEL), site, risk, options, placements_of=name)


def with_usage_changed_from(hour):
    def changed(series):
        return np.where(
            np.arange(series.shape[1]) >= hour, (1 - series.clip(0, 1)) * TRACE.fleet.live, series
        )

    fleet = TRACE.fleet
    return dataclasses.replace(
        TRACE,
        fleet=fleet._replace(
            cpu=changed(fleet.cpu), mem=changed(fleet.mem), net_kbps=changed(fleet.net_kbps)
        ),
    )


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("protorail", {}),
        ("protorail", {"placement": "repack", "packer": "spread", "period_hours": 6}),
        ("protorail_paper", {}),
        *((rule, {}) for rule in RULES if rule not in ("none", "static")),
    ],
    ids=str,
)
@pytest.mark.parametrize("hours_into_test", [0, 20])
def test_usage_from_an_hour_on_changes_no_decision_up_to_that_hour(name, site, hours_into_test):
    hour = protocol.folds_of(TRACE, 1)[0].test[hours_into_test]
    before, after = (
        backtest(trace, name, **site).placements for trace in (TRACE, with_usage_changed_from(hour))
    )
    decided = before["timestamp"] <= pd.Timestamp(TRACE.timestamps(hour), tz="UTC")
    pd.testing.assert_frame_equal(before[decided], after[decided], check_exact=True)
    assert not before[~decided].equals(after[~decided])


def test_the_same_seed_gives_the_same_result_and_placements_account_for_it():
    first, second = (backtest(TRACE, "protorail") for _ in range(2))
    for table in ("results", "frontier", "placements"):
        pd.testing.assert_frame_equal(getattr(first, table), getattr(second, table), check_exact=True)
    assert_placements_give_the_results(first)


def assert_placements_give_the_results(done):
    rows = done.placements
    vm = np.searchsorted(TRACE.vm_ids, rows["vm_id"])
    hour = (rows["timestamp"].dt.tz_localize(None).to_numpy() - TRACE.start) // np.timedelta64(1, "h")
    assert len(rows) == TRACE.fleet.live[:, done.folds[0].test].sum()
    vcpus = TRACE.fleet.vcpus[vm, hour]
    used = pd.Series(TRACE.fleet.cpu[vm, hour] * vcpus).groupby([hour, rows["host"]]).sum()
    result, hours = done.results.iloc[0], len(set(hour))
    assert result["hosts_mean"] == pytest.approx(len(used) / hours)
    assert result["hot_rate"] == pytest.approx((used > 13.6).mean())
    assert result["saved_cores"] == pytest.approx(((1 - rows["rate"]) * vcpus).sum() / hours, rel=1e-3)


def test_clusters_share_no_host_and_their_figures_add_up():
    named = dataclasses.replace(TRACE, fleet=TRACE.fleet._replace(cluster=np.int32(np.arange(60) >= 50)))
    clusters = protocol.split_clusters(named.fleet, 30)
    assert [len(members) for members in clusters] == [25, 25, 10]
    done = backtest(named, "vpa", max_cluster_vms=30)
    cluster_of = {TRACE.vm_ids[vm]: index for index, members in enumerate(clusters) for vm in members}
    assert (done.placements["vm_id"].map(cluster_of).groupby(done.placements["host"]).nunique() == 1).all()
    assert_placements_give_the_results(done)


def test_a_service_has_one_rate_for_the_vms_that_it_knows():
    rows = backtest(TRACE, "vpa", dataclasses.replace(RISK, level="service")).placements.query("rate < 1")
    service = TRACE.fleet.service[np.searchsorted(TRACE.vm_ids, rows["vm_id"])]
    by_service = rows.groupby(["timestamp", service])["rate"]
    assert by_service.size().max() > 1 and by_service.nunique().max() == 1


def test_a_policy_that_cannot_meet_the_budget_says_so():
    busy = dataclasses.replace(TRACE, fleet=TRACE.fleet._replace(cpu=np.float32(TRACE.fleet.live)))
    assert (
        not backtest(busy, "static").results["budget_met_in_calibration"].any()
    )  # 16 vCPUs pass the line alone
    assert backtest(TRACE, "static").results["budget_met_in_calibration"].all()


def test_folds_roll_back_from_the_end_and_skip_hours_without_rows():
    trace = synthetic_trace(vms=5, days=30)
    trace.fleet.live[:, 700:710] = False
    older, newer = protocol.folds_of(trace, 2)
    assert list(newer.test) == [*range(542, 700), *range(710, 720)]
    assert list(older.test) == list(newer.calibration) == list(range(374, 542))
    assert len(protocol.folds_of(TRACE, 1)[0].test) == 48
    assert set(backtest(TRACE, "static", folds=2).results["fold"]) == {0, 1}
    with pytest.raises(InputError, match="too little history"):
        protocol.folds_of(TRACE, 4)


def test_equal_risk_interpolates_an_exponential_tail():
    cautions = np.linspace(1, 2, 11)
    hot_rate = 10.0 ** (-4 * (cautions - 1))
    assert frontier.hosts_at(20 * cautions, hot_rate, 10**-2.2) == pytest.approx(31, abs=0.05)
    assert np.isnan(frontier.hosts_at(20 * cautions, hot_rate, 1e-5))


def test_the_interval_widens_when_hot_hours_come_together():
    hosts, hour = np.full(336, 30), np.arange(336)
    low, high = metrics.hot_rate_interval(1 * (hour % 7 == 0), hosts)
    clumped_low, clumped_high = metrics.hot_rate_interval(4 * (hour < 12), hosts)
    assert clumped_low < low < 48 / hosts.sum() < high < clumped_high
    assert metrics.hot_rate_interval(0 * hour, hosts) == pytest.approx((0, 1 - 0.025 ** (1 / hosts.sum())))


def test_seeds_sharded_over_devices_give_the_one_device_result(tmp_path):
    flags = {"synthetic_vms": 60, "synthetic_days": 8, "steps": 20, "batch_size": 64, "seeds": 3}
    program = f"""
import sys, jax
from protorail_jax.jobs import backtest, settings
assert jax.local_device_count() == int(sys.argv[1])
given = settings.BacktestSettings.of(dict({flags}, policies="protorail,vpa"))
backtest.run(given, None, settings.Listener(print))[0].backtest.frontier.to_csv("{tmp_path}/" + sys.argv[1])
"""
    for devices in ("1", "2"):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": devices, "JAX_PLATFORMS": "cpu"}
        subprocess.run([sys.executable, "-c", program, devices], env=environment, check=True)
    one, two = (pd.read_csv(tmp_path / devices) for devices in ("1", "2"))
    pd.testing.assert_frame_equal(*(table.query("policy == 'vpa'") for table in (one, two)))
    np.testing.assert_allclose(one["saved_cores"], two["saved_cores"], rtol=1e-3, atol=0.01)


@pytest.mark.parametrize(
    ("name", "hosts"),
    [
        ("none", 89.4),
        ("static", 22.3),
        ("moving_average", 15.9),
        ("vpa", 25.8),
        ("koordinator", 26.9),
        ("krr", 27.6),
        ("oracle", 15.6),
    ],
)
def test_rules_as_shipped_agree_with_an_independent_implementation_on_bitbrains(real_data, name, hosts):
    trace, _ = load(DataOptions(data=str(real_data / "bitbrains_faststorage.parquet")))
    task = Task(SiteOptions(placement="repack"), seeds=tuple(range(5)))
    hours = protocol.folds_of(trace, 1)[0].test
    forecast = named_policies([name], MODEL)[name].forecast(None, trace.fleet, hours, task)
    lanes = Lane(np.arange(5), np.ones(5), np.zeros(5))
    assert sweep(
        ClusterHours(trace.fleet, hours, task), forecast, lanes
    ).outcome.hosts.mean() == pytest.approx(hosts, rel=0.03)
