"""The simulator and its inverses, against the binomial law summed term by term."""

import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest

from experiments.study_jobs.airline import implied, policies, study
from experiments.study_jobs.airline.simulator import expected_market, settle, simulate
from experiments.study_jobs.airline.synthetic import synthetic_panel
from protorail_jax.core.errors import InputError
from protorail_jax.evaluation.airline_options import AirlineOptions
from protorail_jax.experiment import Cell
from protorail_jax.experiment.store import keyed

OPTIONS = AirlineOptions(seats=50, flights=20_000, fare=120, volunteer_share=0.75, volunteer_payment=100)
BOARDINGS = np.full((2, 3), 1e6)
SHOW_RATE = np.tile([0.85, 0.92, 0.97], (2, 1))
FLIGHTS = 0.3 * 1e6 / 50


def closed_form(show_rate, extra):
    """Denied passengers, and passengers flown beyond those of a flight that is not overbooked."""
    sold = 50 + extra
    law = [math.comb(sold, n) * show_rate**n * (1 - show_rate) ** (sold - n) for n in range(sold + 1)]
    flown = sum(p * min(n, 50) for n, p in enumerate(law))
    return sum(p * max(n - 50, 0) for n, p in enumerate(law)), flown - 50 * show_rate


@pytest.fixture(scope="module")
def simulated():
    return simulate([0, 1], BOARDINGS, SHOW_RATE, OPTIONS)


@pytest.mark.parametrize("extra", [1, 4, 10])
def test_outcomes_match_the_closed_form(simulated, extra):
    denied, flown = np.vectorize(closed_form)(SHOW_RATE, extra)
    # A flight's standard deviation is under 3 passengers, so 0.08 is about four standard errors.
    for market, tolerance in ((simulated, 0.08), (expected_market(BOARDINGS, SHOW_RATE, OPTIONS), 1e-4)):
        outcome = settle(market, np.full((2, 3), extra / 10))
        np.testing.assert_allclose(outcome.denied / FLIGHTS, denied, atol=tolerance)
        np.testing.assert_allclose(outcome.profit / FLIGHTS / 120, flown, atol=tolerance)
        np.testing.assert_allclose(outcome.cost, outcome.denied * (0.75 * 100 + 0.25 * 544), rtol=1e-5)


def test_no_overbooking_costs_and_earns_exactly_nothing(simulated):
    assert not np.any(settle(simulated, np.zeros((2, 3))))


def test_half_a_ticket_is_one_on_half_of_the_flights(simulated):
    four, between, five = (np.array(settle(simulated, np.full((2, 3), a))) for a in (0.4, 0.45, 0.5))
    np.testing.assert_allclose(between, (four + five) / 2, rtol=1e-5)
    assert (five > four).all()


def test_a_seed_flies_the_same_flights_alone_as_beside_others(simulated):
    alone = simulate([1], BOARDINGS[:1], SHOW_RATE[:1], OPTIONS)
    np.testing.assert_array_equal(alone.outcomes.denied[0], simulated.outcomes.denied[1])
    assert (simulated.outcomes.denied[0] != simulated.outcomes.denied[1]).any()


@pytest.mark.parametrize("effect", [0, 0.5, 1])
def test_the_implied_rate_reproduces_the_reported_denials(effect):
    options, reported = dataclasses.replace(OPTIONS, passenger_effect=effect), np.array([1e-4, 1e-3, 3e-3])
    show_rate = implied.show_rates(reported, 1e-3, options)
    action = implied.action_for(reported, show_rate, options)
    denied = settle(expected_market(np.full(3, 1e6), show_rate, options), action).denied
    np.testing.assert_allclose(denied, 1e6 * reported, rtol=1e-4)
    assert show_rate[1] == pytest.approx(0.92)
    assert (np.ptp(show_rate) < 1e-6) == (effect == 0)
    assert (np.ptp(action) < 1e-3) == (effect == 1)


def test_assumptions_that_cannot_give_the_data_are_refused():
    with pytest.raises(InputError, match="max_overbooking"):
        implied.show_rates(np.array([1e-3]), 1e-3, AirlineOptions(show_rate=0.6))


@pytest.mark.slow
def test_a_job_travels_to_a_worker_that_lacks_the_study():
    """As on Ray, where the user's modules go by value."""
    cloudpickle = pytest.importorskip("cloudpickle")  # Ray's own copy would load Ray before its fixture
    options, panel = AirlineOptions(flights=5, world="reported"), synthetic_panel(carriers=4, years=4)
    job = study.AirlineJob(policies.moving_average, options, {}, 0.001, (0,))
    expected = job(panel)["results"]["profit"].sum()
    modules = keyed(Cell("moving_average", job), "").modules
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        sent = cloudpickle.dumps((job, panel))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    worker = (
        "import pickle, sys; sys.modules['experiments'] = None; job, panel = pickle.load(sys.stdin.buffer); "
        "print(job(panel)['results']['profit'].sum())"
    )
    answer = subprocess.run([sys.executable, "-c", worker], input=sent, stdout=subprocess.PIPE, check=True)
    assert float(answer.stdout) == pytest.approx(expected)
