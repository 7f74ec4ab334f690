import numpy as np
import pytest

from protorail_jax.baselines import percentile
from protorail_jax.baselines.n_sigma import NSigma
from protorail_jax.baselines.oracle import Oracle
from protorail_jax.baselines.simple_rules import MovingAverage
from protorail_jax.policy import Task
from protorail_jax.settings import SiteOptions
from protorail_jax.telemetry.synthetic import KINDS, planted_kinds, synthetic_trace

TRACE = synthetic_trace(vms=60, days=16)
FLEET, HOURS = TRACE.fleet, np.array([30, 200, 201, 380])


def rates(policy, fleet=FLEET, task=None):
    return policy.forecast(None, fleet, HOURS, task or Task()).rate(1)


@pytest.mark.parametrize(
    ("rule", "share", "margin", "window", "half_life"),
    [
        (percentile.VPA, 0.9, 1.15, 192, 24),
        (percentile.KRR, 0.95, 1.0, 336, np.inf),
        (percentile.KOORDINATOR, 0.95, 1.1, 168, 12),
        (percentile.CRANE, 0.99, 1.15, 168, np.inf),
    ],
)
def test_percentile_rules_match_numpy(rule, share, margin, window, half_life):
    actual = rates(rule)
    for t, hour in enumerate(HOURS):
        for vm in np.flatnonzero(FLEET.live[:, hour]):
            seen = np.flatnonzero(FLEET.live[vm, :hour])
            expected = 1.0
            if len(seen) >= 24:
                seen = seen[seen >= hour - window]
                cores, weights = (FLEET.cpu * FLEET.vcpus)[vm, seen], 0.5 ** ((hour - seen) / half_life)
                weights = weights * np.maximum(cores, 1e-5) if rule is percentile.CRANE else weights
                level = np.quantile(cores, share - 1e-7, weights=weights, method="inverted_cdf")
                expected = min(margin * level / FLEET.vcpus[vm, hour], 1)
            assert actual[t, vm] == pytest.approx(expected, abs=1e-3)


def test_crane_counts_a_short_burst_by_its_use():
    # One slot in 2,016 is far under 1% of the samples, and 4% of the use.
    fine = np.full((*FLEET.live.shape, 12), 0.01, np.float32)
    fine[:, 190, 3] = 0.8
    ones = np.ones_like(FLEET.vcpus)
    fleet = FLEET._replace(cpu=fine.max(axis=2), fine_cpu=fine, live=ones > 0, vcpus=ones)
    np.testing.assert_allclose(
        rates(percentile.CRANE, fleet)[:, 0], 1.15 * np.array([0.01, 0.8, 0.8, 0.01]), 1e-5
    )


def test_a_missing_hour_is_not_an_idle_one():
    live = np.arange(FLEET.live.shape[1]) % 7 != np.zeros((60, 1))
    np.testing.assert_allclose(
        rates(MovingAverage(), FLEET._replace(cpu=np.float32(0.4 * live), live=live)), 0.4, rtol=1e-5
    )


@pytest.mark.parametrize(
    "policy", [MovingAverage(), percentile.CRANE, NSigma()], ids=lambda p: type(p).__name__
)
def test_a_vm_that_is_new_or_was_long_away_keeps_its_request(policy):
    live = np.ones_like(FLEET.live)
    live[0, :177] = False  # 23 hours of history at hour 200, and 24 at 201
    live[1, 100:380] = False
    rate = rates(policy, FLEET._replace(cpu=np.float32(0.1 * live), live=live, vcpus=np.float32(2 * live)))
    assert rate[1, 0] == 1 > rate[2, 0]
    assert rate[3, 1] == 1 > rate[3, 2]


def test_the_oracle_knows_the_peak_of_its_period():
    forecast = Oracle().forecast(None, FLEET, np.arange(48, 96), Task(SiteOptions(period_hours=24)))
    np.testing.assert_array_equal(forecast.margin[24], FLEET.cpu[:, 72:96].max(axis=1))


def test_the_synthetic_fleet_is_seeded_and_has_its_three_kinds():
    assert TRACE.digest() == synthetic_trace(60, 16).digest() != synthetic_trace(60, 16, seed=1).digest()
    assert TRACE.synthetic and not FLEET.live.all()
    day = {
        name: FLEET.cpu[planted_kinds(TRACE) == kind].reshape(-1, 24).mean(axis=0)
        for kind, name in enumerate(KINDS)
    }
    assert 10 <= day["working hours"].argmax() <= 15 and 19 <= day["evening"].argmax() <= 22
    assert day["flat"].max() < 1.2 * day["flat"].min()
