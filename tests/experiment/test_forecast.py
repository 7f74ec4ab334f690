"""The learned forecaster, and `plan`'s search as a cell."""

import dataclasses

import numpy as np
import pytest

import protorail_jax as pr
from experiments.study_jobs.forecaster import Shifted
from experiments.study_jobs.plan_search import PlanSearch
from protorail_jax.baselines.simple_rules import FromHistory
from protorail_jax.evaluation.scores import forecast_scores
from protorail_jax.settings import RiskOptions, SiteOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

pytestmark = pytest.mark.slow
TRACE = synthetic_trace(vms=40, days=12)


def trace_of(cpu):
    ones = np.ones(TRACE.fleet.cpu.shape, np.float32)
    fleet = TRACE.fleet._replace(cpu=np.float32(cpu) * ones, live=ones > 0, vcpus=4 * ones, memory_gb=ones)
    return dataclasses.replace(TRACE, fleet=fleet)


def test_the_forecaster_beats_history_where_levels_drift():
    steps = np.random.default_rng(0).normal(0, 0.015, TRACE.fleet.cpu.shape)
    fleet = trace_of((0.4 + steps.cumsum(axis=1)).clip(0.01, 1)).fleet
    task = pr.Task(SiteOptions(host_cores=16, placement="planned", moves_per_day=1), 0.1)
    learned, history = (
        forecast_scores(policy, policy.fit(fleet.before(192), task), fleet, np.arange(192, 288), task)
        for policy in (Shifted(steps=150), FromHistory())
    )
    assert learned["pinball_cores"] < 0.9 * history["pinball_cores"]


def test_the_search_is_sized_on_the_past_and_scored_on_the_test():
    job = PlanSearch(SiteOptions(host_cores=16), RiskOptions(risk=0.01, seeds=1), folds=1)
    steady, surging = (
        job(trace_of(np.where(np.arange(288) < 276, 0.25, last)))["results"] for last in (0.25, 1)
    )
    # 40 cores in use need 3 hosts with a line of 13.6, or 4 with a margin. The last 12 of 72 hours surge.
    assert steady["hosts_peak"][0] == surging["hosts_peak"][0] in (3, 4)
    assert (steady["hot_rate"][0], surging["hot_rate"][0]) == pytest.approx((0, 12 / 72))
