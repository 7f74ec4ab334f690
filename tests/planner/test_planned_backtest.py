"""Fine samples and the planner through the back-test, on a small synthetic fleet."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.baselines.n_sigma import NSigma
from protorail_jax.baselines.percentile import KRR
from protorail_jax.evaluation import protocol
from protorail_jax.evaluation.backtest import run_backtest
from protorail_jax.evaluation.planned import _per_vm
from protorail_jax.evaluation.policies import named_policies
from protorail_jax.learning import Batch, HostLoss
from protorail_jax.policy import Task
from protorail_jax.settings import BacktestOptions, ModelOptions, RiskOptions, SiteOptions
from protorail_jax.simulator.sweep import ClusterHours
from protorail_jax.telemetry.synthetic import synthetic_trace

pytestmark = pytest.mark.slow
TRACE = synthetic_trace(vms=40, days=6, step_minutes=20)
FLEET, TEST = TRACE.fleet, protocol.folds_of(TRACE, 1)[0].test
SITE = SiteOptions(host_cores=32, moves_per_day=1, placement="planned")


def backtest(trace, name):
    policies = named_policies([name], ModelOptions(steps=20, batch_size=64))
    return run_backtest(
        trace, policies, SITE, RiskOptions(risk=0.05, seeds=1), BacktestOptions(), placements_of=name
    )


@pytest.mark.parametrize("name", ["protorail", "history", "reactive", "vpa"])
def test_fine_samples_from_an_hour_on_change_no_decision_up_to_that_hour(name):
    hour, fine = TEST[12], FLEET.fine_cpu.copy()
    fine[:, hour:] = FLEET.fine_cpu[::-1, hour:, ::-1] * FLEET.live[:, hour:, None]
    changed = dataclasses.replace(TRACE, fleet=FLEET._replace(cpu=fine.max(axis=2), fine_cpu=fine))
    before, after = (backtest(trace, name).placements for trace in (TRACE, changed))
    decided = before["timestamp"] <= pd.Timestamp(TRACE.timestamps(hour), tz="UTC")
    pd.testing.assert_frame_equal(before[decided], after[decided], check_exact=True)
    assert not before[~decided].equals(after[~decided])


def test_the_placements_account_for_the_results_and_the_floor():
    done = backtest(TRACE, "history")
    placed, result = done.placements, done.results.iloc[0]
    vm = pd.Index(TRACE.vm_ids).get_indexer(placed["vm_id"])
    hour = (placed["timestamp"].dt.tz_localize(None).to_numpy("datetime64[h]") - TRACE.start).astype(int)
    used = pd.DataFrame(FLEET.fine_cpu[vm, hour] * FLEET.vcpus[vm, hour, None])
    by_host = used.groupby([hour, placed["host"]]).sum().max(axis=1)
    assert (result["host_hours"], result["hot_host_hours"]) == (len(by_host), (by_host > 27.2).sum())
    assert result["hosts_peak"] == by_host.groupby(level=0).size().max() and result["moved_per_day"] <= 1
    assert result["pooled_floor"] == pytest.approx(
        used.groupby(hour).sum().max(axis=1).quantile(0.95) / 27.2, 1e-4
    )
    assert done.frontier["hosts_peak"].iloc[-1] > done.frontier["hosts_peak"].iloc[0]


def test_a_percentile_rule_reads_every_sample():
    vm = np.flatnonzero(FLEET.live.all(axis=1))[0]
    expected = np.quantile(FLEET.fine_cpu[vm, : TEST[0]], 0.95, method="inverted_cdf")
    assert KRR.forecast(None, FLEET, TEST[:1], Task()).rate(1)[0, vm] == pytest.approx(expected, abs=1e-3)


def test_the_host_loss_adds_only_peaks_that_coincide():
    def loss(slots):
        batch = Batch(None, slots.max(axis=1), np.ones(2), None, None, slots)
        return float(HostLoss(price=10, group_size=2, softness=1e-3).loss((), np.zeros(2), batch, np.ones(2)))

    assert loss(np.float32([[0.8, 0], [0, 0.8]])) == pytest.approx(0.5)
    assert loss(np.float32([[0.8, 0], [0.8, 0]])) == pytest.approx((1 + 10 * 0.6) / 2)


def test_n_sigma_is_shared_out_so_that_one_host_holds_back_what_it_would():
    cluster = ClusterHours(FLEET, TEST[:1], Task(SiteOptions(host_cores=1024)))
    forecast = NSigma().forecast(None, FLEET, cluster.hours, cluster.task)
    factors, own = (field[0] for field in forecast.covariance)
    held_back = (_per_vm(forecast, cluster).margin[0] * FLEET.vcpus[:, TEST[0]]).sum()
    whole = 5 * np.sqrt(np.square(factors.sum(axis=0)).sum() + own.sum())
    assert (
        whole <= held_back * 1.001 <= 1.5 * whole
    )  # more, as a VM that moves against the rest gets no credit


def test_n_sigma_holds_nothing_back_for_an_idle_fleet():
    live = np.ones_like(FLEET.live)
    idle = FLEET._replace(cpu=0 * FLEET.cpu, fine_cpu=None, live=live, vcpus=np.float32(live))
    cluster = ClusterHours(idle, TEST[:1], Task())
    assert not _per_vm(NSigma().forecast(None, idle, cluster.hours, cluster.task), cluster).margin.any()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_remembers_its_step_for_recommend_and_the_export(tmp_path):
    table = pr.ingest(synthetic_vms=12, synthetic_days=5, step_minutes=20)
    model = pr.train(table, policy="koordinator", step_minutes=20, host_cores=32, risk=0.05)
    advised = pr.recommend(table, model).set_index("vm_id")["advised_rate"]
    pr.export(model, tmp_path / "f")
    fleet = (trace := pr.load_trace(table, step_minutes=20)).fleet
    earlier = ((0, 0), (168 - fleet.live.shape[1], 0))
    cpu, vcpus = np.pad(fleet.fine_cpu, (*earlier, (0, 0))), np.pad(fleet.vcpus, earlier)
    function, none = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes())), np.zeros(12, np.int32)
    rates = function.call(cpu, vcpus, 0 * vcpus, 0 * vcpus, np.float32(none), none, none, np.int32(0))
    np.testing.assert_allclose(pd.Series(rates, trace.vm_ids)[advised.index], advised, atol=1e-5)
    with pytest.raises(pr.InputError, match="trained with --step_minutes=20"):
        pr.recommend(table, model, step_minutes=5)
