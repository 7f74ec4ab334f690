"""A policy's own scenarios through the back-test, and the choice of what the planner gets."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax import planner
from protorail_jax.baselines.oracle import Oracle
from protorail_jax.evaluation import look_ahead
from protorail_jax.evaluation.backtest import backtest_task, run_backtest
from protorail_jax.evaluation.policies import policy_of
from protorail_jax.evaluation.scores import forecast_scores
from protorail_jax.planner.scenarios import scenarios_from
from protorail_jax.policy import Beliefs, Scenarios
from protorail_jax.settings import BacktestOptions, ModelOptions, RiskOptions, SiteOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

TRACE = synthetic_trace(vms=160, days=6)
FLEET, SITE = TRACE.fleet, SiteOptions(host_cores=32, moves_per_day=1, placement="planned")


@dataclasses.dataclass(frozen=True)
class Scaled(pr.Policy):
    """History times a factor, which differs between the seeds."""

    def fit(self, past, task):
        return {"factor": np.float32([1.0, 0.6])}

    def scenarios(self, parameters, history, recent):
        return history._replace(cores=parameters["factor"] * history.cores)


def recent_at(hour, beliefs=Beliefs(), ahead=0):
    return planner.past_of(FLEET, np.array([hour]), ahead).recent(0, FLEET.vcpus[:, hour], beliefs)


def backtest(policies, site=SITE, **options):
    return run_backtest(TRACE, policies, site, RiskOptions(risk=0.05, seeds=2), BacktestOptions(**options))


@pytest.mark.slow
def test_own_scenarios_reach_the_planner_and_calibration_makes_up_for_low_ones():
    done = backtest({"mine": Scaled(), "history": policy_of("history", ModelOptions())})
    assert list(done.results["scenarios"]) == ["own", "own", "history", "history"]
    plain = done.frontier.query("caution == 1").set_index(["policy", "seed"])[["hosts_mean", "hot_rate"]]
    pd.testing.assert_series_equal(plain.loc["mine", 0], plain.loc["history", 0], check_names=False)
    assert plain["hosts_mean"]["mine", 1] < 0.8 * plain["hosts_mean"]["history", 1]
    right, low = done.results["caution"][:2]
    assert low > 1.3 * right and done.results["hot_rate"][1] < plain["hot_rate"]["mine", 1] / 2


@pytest.mark.slow
def test_the_flags_choose_the_scenarios_and_the_planners_constants():
    chosen = backtest({"mine": Scaled()}, scenarios="history", tuning="load_factor=1.5").results
    assert set(chosen["scenarios"]) == {"history"}
    assert (
        chosen["hosts_mean"] > 1.2 * backtest({"mine": Scaled()}, scenarios="history").results["hosts_mean"]
    ).all()


@pytest.mark.parametrize("part", [{}, {"head": "linear"}, {"loss": "quantile"}, {"encoder": "lstm"}])
def test_another_part_does_not_change_the_planner(part):
    sources = [
        pr.Task(SITE).scenario_source(policy_of(name, ModelOptions(**part)))
        for name in ("protorail", "protorail_paper")
    ]
    assert sources == ["history", "rates"]


def test_a_forecasters_scenarios_get_advice_a_burst_and_each_vms_size():
    recent = recent_at(100, Beliefs(extra=0.25))
    shares = np.float32([-1, 0.25, 2])[None, :, None]
    given = Scenarios(shares * recent.vcpus[:, None, None], np.zeros(3), weight=np.float32([0, 6, 2]))
    made = scenarios_from(recent, lambda history, recent: given)
    np.testing.assert_allclose(made.cores[..., 0], np.outer(recent.vcpus, [0, 0.5, 1]))
    np.testing.assert_allclose(made.top, recent.vcpus)
    np.testing.assert_allclose(made.weights(168), [0, 0.75, 0.25])
    with pytest.raises(pr.InputError, match=r"must be \[160, W, N\]"):
        scenarios_from(recent, lambda history, recent: history._replace(age=jnp.zeros(5)))


def test_the_oracle_gets_the_day_ahead_as_far_as_there_is_data():
    hour, oracle = FLEET.live.shape[1] - 10, Oracle()
    recent = recent_at(hour, ahead=oracle.hours_ahead(SITE))
    made = scenarios_from(recent, lambda *given: oracle.scenarios(None, *given))
    np.testing.assert_allclose(made.cores[:, :10, 0], FLEET.cpu[:, hour:] * FLEET.vcpus[:, [hour]], 1e-6)
    assert list(made.weights(168) > 0) == [True] * 10 + [False] * 14


def test_only_a_bound_may_look_ahead():
    class Cheat(Oracle):
        kind = "rule"

    with pytest.raises(pr.InputError, match="reads the future"):
        look_ahead.check("mine", Cheat(), None, FLEET, np.arange(48, 96), pr.Task(SITE))


def test_scenarios_without_the_planner_are_refused():
    with pytest.raises(pr.InputError, match="need --placement=planned"):
        backtest({"mine": Scaled()}, SiteOptions(host_cores=32))
    with pytest.raises(pr.InputError, match="only with --placement=planned"):
        backtest_task(SiteOptions(), RiskOptions(), BacktestOptions(scenarios="history"))


@pytest.mark.parametrize(
    "text", ["sharp=1", "sharpness", "sharpness=x", "softness=0", "shuffled=nan", "shuffled=2"]
)
def test_a_bad_tuning_is_refused(text):
    with pytest.raises(pr.InputError, match="--tuning="):
        backtest_task(SITE, RiskOptions(), BacktestOptions(tuning=text))


@dataclasses.dataclass(frozen=True)
class TwoLevels(pr.Policy):
    odds: float  # of 60% use; else it is 20%

    def scenarios(self, parameters, history, recent):
        cores = recent.vcpus[:, None, None] * jnp.array([0.2, 0.6])[:, None]
        return Scenarios(cores, jnp.zeros(2), weight=jnp.array([1 - self.odds, self.odds]))


@pytest.mark.parametrize(("odds", "pinball", "coverage"), [(0.05, 0.9 * 0.3 * 8, 0), (0.2, 0.1 * 0.1 * 8, 1)])
def test_the_scores_are_of_the_weighted_quantile(odds, pinball, coverage):
    ones = np.ones((8, 96), np.float32)  # one group of 8 cores, half in use
    fleet = synthetic_trace(vms=8, days=4).fleet._replace(cpu=ones / 2, live=ones > 0, vcpus=ones)
    scores = forecast_scores(TwoLevels(odds), None, fleet, np.arange(60, 96), pr.Task(SITE, 0.1))
    assert (*scores["pinball_cores"], *scores["coverage"]) == pytest.approx((pinball, coverage), 1e-4)


@pytest.mark.parametrize("odds", [np.nan, -0.5])
def test_weights_that_are_no_odds_are_refused_before_a_replay(odds):
    with pytest.raises(pr.InputError, match="Policy mine gave scenarios that"):
        backtest({"mine": TwoLevels(odds)})


def test_scenarios_that_fail_in_one_hour_of_the_day_are_refused():
    class Gap(pr.Policy):
        def scenarios(self, parameters, history, recent):
            return history._replace(cores=jnp.where(recent.hour_of_week % 24 == 7, jnp.nan, history.cores))

    with pytest.raises(pr.InputError, match="Policy mine gave scenarios that"):
        backtest({"mine": Gap()})


def test_a_back_test_by_rates_warns_that_it_leaves_the_scenarios_out():
    class Both(Scaled):
        def rates(self, parameters, history, present):
            return pr.Forecast(0.0, 0.5)

    with pytest.warns(UserWarning, match="mine is tested by its rates"):
        pr.backtest(own={"mine": Both()}, policies=["none"], seeds=2, synthetic_vms=20, synthetic_days=8)
