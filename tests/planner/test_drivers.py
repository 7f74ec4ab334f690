"""The replay's planner in JAX and `plan`'s search in NumPy must see one problem."""

import numpy as np
import pytest
from estates import cluster

import protorail_jax as pr
from protorail_jax import planner
from protorail_jax.planner import moves
from protorail_jax.planner.consolidation import moving
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planning.estate import clusters_of, estate_of, needs_of
from protorail_jax.planning.hosts import hosts_like
from protorail_jax.planning.options import PlanOptions
from protorail_jax.planning.vms import vms_of
from protorail_jax.telemetry.options import DataOptions


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(3))
def test_both_drivers_agree_on_cost_risk_and_the_best_change(seed):
    rng, cores = np.random.default_rng(seed), np.array([12.0, 16, 24])
    shares, host = rng.uniform(0.1, 1, (12, 504)) * rng.uniform(0.3, 1, (12, 1)), rng.permutation(12) % 3
    trace = pr.load_trace(cluster(share=shares, hours=504)["data"].assign(memory_gb=1))
    vms = vms_of(trace, DataOptions()).assign(host=[f"h{each}" for each in host])
    estate = estate_of(trace, vms, hosts_like(["h0", "h1", "h2"], cores, 100), PlanOptions())
    (searched,) = clusters_of(estate, needs_of(estate, PlanOptions(), 504), PlanOptions())
    layout, line, everywhere = Layout(searched, host), 0.85 * cores, np.ones(3, bool)

    scenarios = planner.scenarios_of(trace.fleet.cpu[..., None], trace.fleet.live, np.full(12, 4.0))
    problem = planner.problem_of(scenarios, line, np.ones(12, int), np.full(3, 100), np.ones(12, bool))
    assert layout.cost == pytest.approx(np.asarray(moves.packed_of(problem, host).cost), rel=1e-3)
    odds = planner.hot_odds(scenarios, planner.host_peaks(scenarios, host, 3), line)
    assert layout.odds() == pytest.approx(np.asarray(odds), abs=1e-5)

    layout.left = 1  # so both make the one best move off the smallest host
    ((unit, target),) = moving._best_change(layout, 0, everywhere)[1]
    improved = planner.improve(problem, planner.Plan(host, everywhere), 1)[0].host
    assert np.flatnonzero(improved != host).tolist() == [unit] and improved[unit] == target
