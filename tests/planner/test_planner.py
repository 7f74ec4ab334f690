"""The planner against closed forms, enumeration and a plain recount of its own placements."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from protorail_jax import planner, simulator
from protorail_jax.core.fleet import Fleet
from protorail_jax.planner.replaying import _make_moves
from protorail_jax.policy import Forecast
from protorail_jax.settings import SiteOptions

KEY, TUNING = jax.random.key(0), planner.Tuning()
VMS, HOSTS, LINE = 8, 3, np.full(3, 6.8, np.float32)


def small_case(seed):
    """VMs that burst in one of three shared rhythms, with memory that sometimes binds."""
    rng = np.random.default_rng(seed)
    bursts = rng.random((3, 48, 2)) < 0.3
    cpu = (
        rng.uniform(0.05, 0.3, (VMS, 1, 1))
        + rng.uniform(0.2, 0.7, (VMS, 1, 1)) * bursts[rng.integers(0, 3, VMS)]
    )
    scenarios = planner.scenarios_of(
        np.float32(cpu), np.ones((VMS, 48), bool), np.float32(rng.choice([2, 4], VMS))
    )
    memory = rng.integers(1, 4, VMS, dtype=np.int32)
    return scenarios, planner.problem_of(
        scenarios, LINE, memory, np.full(HOSTS, 9, np.int32), np.ones(VMS, bool)
    )


ASSIGNMENTS = np.array(list(itertools.product(range(HOSTS), repeat=VMS)))


def every_placement(problem, assignments=ASSIGNMENTS):
    """[A, H, V] membership, and [A] the summed cost in plain NumPy; infinite where memory does not fit."""
    on = assignments[:, None] == np.arange(HOSTS)[:, None]
    cost = np.exp(on @ np.float64(problem.pressure) + np.asarray(problem.empty_log_cost)).sum(axis=(1, 2))
    return on, np.where((on @ np.asarray(problem.memory) <= 9).all(axis=1), cost, np.inf)


@jax.jit
def planned(problem):
    empty = planner.Plan(jnp.full(VMS, -1), jnp.ones(HOSTS, bool))
    return planner.improve(problem, planner.place(problem, empty, KEY), 50, 1e-4)[0].host


def test_placing_and_improving_comes_near_the_enumerated_optimum():
    ratios = []
    for seed in range(12):
        problem = small_case(seed)[1]
        own = every_placement(problem, np.asarray(planned(problem))[None])[1][0]
        ratios.append(own / every_placement(problem)[1].min())
    # The cost is exponential in load, so a ratio stands for this share of the line on every host.
    extra_load = np.log(ratios) / TUNING.sharpness
    assert extra_load.min() > -1e-6 and np.median(extra_load) < 0.01 and extra_load.max() < 0.05


def test_a_large_cluster_scores_its_vms_one_by_one_to_the_same_end(monkeypatch):
    problems = [small_case(seed)[1] for seed in range(6)]
    expected = list(map(planned, problems))
    monkeypatch.setattr(planner.moves, "_FEW_CELLS", 0)
    one_by_one = jax.jit(lambda problem: planned.__wrapped__(problem))
    np.testing.assert_array_equal(list(map(one_by_one, problems)), expected)


def test_it_uses_the_fewest_hosts_that_any_placement_could():
    fewest, gaps = jax.jit(planner.fewest_hosts), []
    for seed in range(12):
        scenarios, problem = small_case(seed)
        on, cost = every_placement(problem)
        peaks = (on @ np.asarray(scenarios.cores).reshape(VMS, -1)).reshape(-1, HOSTS, 48, 2).max(axis=-1)
        odds = 1 / (1 + np.exp(-(TUNING.load_factor * peaks / LINE[0] - 1) / TUNING.softness))
        weight, used = 0.5 ** (np.arange(48)[::-1] / TUNING.estimate_half_life_hours), on.any(axis=2)
        estimate = (odds @ weight / weight.sum() * used).sum(axis=1) / used.sum(axis=1)
        plan, own = fewest(problem, scenarios, LINE, 0.1, KEY)
        assert float(own) == pytest.approx(estimate[(plan.host == ASSIGNMENTS).all(axis=1)][0], abs=1e-4)
        gaps.append(
            int(plan.open.sum()) - used.sum(axis=1)[(estimate <= 0.1) & (cost < np.inf)].min(initial=HOSTS)
        )
    assert min(gaps) == 0 and sum(gaps) <= 1, gaps


def test_pressure_is_the_log_of_the_stated_mixture():
    scenarios, problem = small_case(0)
    theta, cores = TUNING.sharpness / LINE[0], np.float64(scenarios.cores).reshape(VMS, -1)
    weight = np.exp(problem.empty_log_cost[0] + TUNING.sharpness)
    as_then, top = np.exp(theta * cores), np.exp(theta * np.float64(scenarios.top))[:, None]
    mixture = (0.8 - 0.001) * as_then + 0.2 * (as_then @ weight)[:, None] + 0.001 * top
    assert weight.sum() == pytest.approx(1, rel=1e-4)
    np.testing.assert_allclose(problem.pressure, np.log(mixture), atol=1e-4)


def test_hard_limits_hold_whatever_they_cost():
    problem = small_case(1)[1]._replace(
        allowed=np.arange(HOSTS) != np.arange(VMS)[:, None],
        movable=np.arange(VMS) != 7,
        apart=(np.arange(VMS) < 3)[:, None],
    )
    start = planner.Plan(np.array([-1] * 7 + [0]), np.ones(HOSTS, bool))
    host = np.asarray(
        jax.jit(lambda: planner.improve(problem, planner.place(problem, start, KEY), 50)[0].host)()
    )
    assert sorted(host[:3]) == [0, 1, 2] and (host[:3] != [0, 1, 2]).all() and host[7] == 0
    assert (np.bincount(host, problem.memory) <= 9).all()


def test_a_gap_takes_the_same_hour_of_another_day_and_a_new_vm_its_peers():
    cpu = np.float32(np.tile(np.arange(24) / 24, (3, 2)))[..., None]
    live = np.ones((3, 48), bool)
    live[1, 30:35] = live[2] = False
    given = cpu * live[..., None], live, np.float32([1, 1, 2])
    plain = planner.scenarios_of(*given).cores
    np.testing.assert_allclose(plain[1], cpu[1])
    np.testing.assert_allclose(plain[2], 2 * TUNING.new_share)
    with_peers = planner.scenarios_of(*given, planner.Beliefs(peers=np.array([0, 1, 0]))).cores
    np.testing.assert_allclose(with_peers[2], 2 * cpu[0], atol=1e-6)


DAYS, FLEET_VMS, TEST = 12, 40, np.arange(48, 12 * 24)
SITE = SiteOptions(moves_per_day=0.5)
TABLE = simulator.Hosts(np.float32([16, 32] * 8), np.float32([64, 96] * 8))


def fleet_at(level, live=True, memory_gb=4.0):
    """Two halves that are busy at opposite times of day, scaled by a [T] `level`."""
    rng, hour = np.random.default_rng(0), np.arange(DAYS * 24)
    wave = 0.3 + 0.2 * np.sin(2 * np.pi * (hour / 24 + (np.arange(FLEET_VMS) % 2)[:, None] / 2))
    live = np.broadcast_to(live, wave.shape)
    fine = np.float32((level * wave * live)[..., None] * rng.uniform(0.8, 1.2, (*wave.shape, 3))).clip(0, 1)
    sizes = (np.float32(each * live) for each in (4, memory_gb))
    none = np.zeros(FLEET_VMS, np.int32)
    return Fleet(fine.max(axis=2), live, *sizes, 0 * fine[..., 0], 0 * fine[..., 0], none - 1, none, 0, fine)


@jax.jit
def _replays(workload, past, cautions):
    return jax.vmap(lambda caution: planner.replay(workload, past, TABLE, KEY, SITE, caution=caution))(
        cautions
    )


def replayed(fleet):
    """At caution 1, and at 1.5."""
    both = _replays(simulator.workload_of(fleet, TEST), planner.past_of(fleet, TEST), np.float32([1, 1.5]))
    return [jax.tree.map(lambda field, lane=lane: np.asarray(field[lane]), both) for lane in (0, 1)]


def recount(fleet, run):
    """Checks the limits, and the outcome against the placements."""
    live, moves = fleet.live[:, TEST].T, run.moves()
    on = run.host[:, None] == np.arange(len(TABLE.cores))[:, None]
    assert ((run.host >= 0) == live).all() and not run.outcome.out_of_slots.any()
    assert (np.einsum("thv,vt->th", on, fleet.memory_gb[:, TEST]) <= TABLE.memory_gb).all()
    used = np.einsum("thv,vtn->thn", on, np.rint(fleet.fine_cpu[:, TEST] * 4000)).max(axis=2)
    np.testing.assert_array_equal(run.outcome.hot, (used > np.rint(850 * TABLE.cores)).sum(axis=1))
    np.testing.assert_array_equal(run.outcome.hosts, on.any(axis=2).sum(axis=1))
    assert (np.bincount(moves[:, 0], minlength=len(TEST)) <= run.outcome.moves).all()


@pytest.mark.slow
def test_a_steady_fleet_keeps_its_hosts_and_mixes_opposite_rhythms():
    fleet = fleet_at(1.0)
    plain, cautious = replayed(fleet)
    recount(fleet, plain)
    # Each VM peaks at over 2 cores, which would take 5 of these hosts. Together they use about 50 cores.
    assert plain.outcome.hosts.max() <= 4 and np.count_nonzero(np.diff(plain.outcome.hosts)) <= 1
    assert cautious.outcome.hosts.min() > plain.outcome.hosts.max()
    assert plain.outcome.hot.sum() <= 0.01 * plain.outcome.hosts.sum() and plain.outcome.moves[48:].sum() < 20


@pytest.mark.parametrize("level", [1.9, 0.4])
@pytest.mark.slow
def test_a_lasting_change_opens_or_frees_hosts_within_the_move_budget(level):
    fleet = fleet_at(
        np.where(np.arange(DAYS * 24) < 60, 1.0, level),
        np.arange(DAYS * 24) < np.where(np.arange(FLEET_VMS) < 16, 999, 999 if level > 1 else 60)[:, None],
    )
    run = replayed(fleet)[0]
    recount(fleet, run)
    changes = np.diff(run.outcome.hosts)
    assert changes.any() and (np.sign(level - 1) * changes >= 0).all()  # in one direction only
    assert run.outcome.hot[-48:].sum() <= 0.05 * run.outcome.hosts[-48:].sum()
    assert (run.outcome.moves.cumsum() <= (0.5 * fleet.live[:, TEST].sum(axis=0) / 24).cumsum() + 1e-6).all()


def test_turnover_and_growing_memory_break_no_limit():
    rng = np.random.default_rng(1)
    live = np.repeat(rng.random((FLEET_VMS, DAYS * 2)) < 0.8, 12, axis=1)
    fleet = fleet_at(1.0, live, np.repeat(rng.choice([2, 8, 24], (FLEET_VMS, DAYS)), 24, axis=1))
    for run in replayed(fleet):
        recount(fleet, run)


@pytest.mark.parametrize(("away", "staying"), [((48, 49), 0), ((0, 61), 0), ((0, 61), 1), ((60, 161), 0)])
@pytest.mark.slow
def test_a_fleet_that_arrives_on_empty_hosts_gets_enough_of_them_at_once(away, staying):
    live = ~np.isin(np.arange(DAYS * 24), range(*away)) | (np.arange(FLEET_VMS) < staying)[:, None]
    fleet = fleet_at(1.0, live, memory_gb=1.0)
    run = replayed(fleet)[0]
    recount(fleet, run)
    # They use about 50 cores, and the first three hosts carry 54.
    assert run.outcome.hosts[away[1] - TEST[0]] >= 3
    assert run.outcome.hot.sum() <= 0.01 * run.outcome.hosts.sum()


def test_no_decision_reads_its_own_hour_or_a_later_one():
    fleet, cut = fleet_at(1.0), 100
    changed = fleet_at(np.where(np.arange(DAYS * 24) < cut, 1.0, 2.5))
    before, after = (replayed(each)[0] for each in (fleet, changed))
    np.testing.assert_array_equal(before.host[cut >= TEST], after.host[cut >= TEST])
    assert (before.host != after.host).any()


def test_rates_are_one_scenario_and_a_replay_can_start_from_a_placement():
    workload = simulator.workload_of(fleet_at(1.0), TEST[:72])
    replay = jax.jit(
        lambda start: planner.replay(workload, Forecast(0.0, 0.5), TABLE, KEY, SITE, start=start)
    )
    start = np.arange(FLEET_VMS) % 4  # 20 cores on each, and the small hosts admit 13.6
    run = replay(start)
    reserved = np.bincount(run.host[-1], minlength=16) * 2
    assert (np.asarray(run.host[0]) == start).all() and (reserved <= 0.85 * TABLE.cores).all()


def test_a_vm_that_a_drain_takes_to_a_new_host_stays_there():
    scenarios = planner.single_scenario(np.ones(2, np.float32))
    problem = planner.problem_of(scenarios, LINE, np.array([6, 6]), np.full(HOSTS, 9), np.ones(2, bool))
    host, open = jnp.array([0, 2]), jnp.array([True, False, False])  # the last is being freed
    packed, open, moved = _make_moves(jax.tree.map(jnp.asarray, problem), host, open, 10, 0.03, jnp.ones(2))
    assert (packed.host.tolist(), open.tolist(), moved) == ([0, 1], [True, True, False], 1)
