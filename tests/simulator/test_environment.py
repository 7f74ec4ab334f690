"""`reset` and `step` against the replay, against a recount, and on actions that break the rules."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from protorail_jax import simulator
from protorail_jax.settings import SiteOptions

HOURS, VMS, KEY = 48, 30, jax.random.key(0)
HOSTS = simulator.Hosts(np.tile([16.0, 24.0], 8), np.full(16, 48.0))
replay = jax.jit(simulator.replay, static_argnames="options")


def random_workload(seed=0):
    """With turnover, and memory that outgrows hosts."""
    rng = np.random.default_rng(seed)
    live = np.repeat(rng.random((HOURS // 6, VMS)) < 0.85, 6, axis=0)
    memory = np.repeat(rng.choice([2.0, 4, 16], (HOURS // 12, VMS)), 12, axis=0)
    return simulator.Workload(live * rng.choice([2.0, 4, 8], VMS), rng.random((HOURS, 2, VMS)), memory)


@jax.jit
def stepped(environment, actions, start=None):
    """The outcomes of [T] actions, and the observation before each."""

    def hour(carry, action):
        state, seen, outcome = simulator.step(environment, carry[0], action)
        return (state, seen), (outcome, carry[1])

    return jax.lax.scan(hour, simulator.reset(environment, start), actions)[1]


@pytest.mark.parametrize("placement", ["sticky", "repack"])
def test_best_fits_own_choices_give_the_replays_outcome(placement):
    workload, options = random_workload(), SiteOptions(placement=placement, moves_per_day=1.0)
    rates = np.random.default_rng(1).uniform(0.1, 0.9, (HOURS, VMS))
    run = replay(workload, rates, HOSTS, KEY, options)
    environment = simulator.environment_of(workload, HOSTS, options)
    outcome, seen = stepped(environment, simulator.Action(run.host, run.rate, tried=np.zeros(HOURS, int)))
    jax.tree.map(np.testing.assert_array_equal, outcome, run.outcome)
    assert outcome.moves.sum() == len(run.moves()) > 20 and outcome.hot.any() and not seen.done.any()


@pytest.mark.slow
def test_a_replay_runs_without_jit_so_that_a_packer_can_be_debugged():
    workload, options = (
        simulator.Workload(*np.ones((3, 2, 3))),
        SiteOptions(packer=lambda hosts, *_: hosts.cpu),
    )
    with jax.disable_jit():
        assert simulator.replay(workload, 0.5, HOSTS, KEY, options).outcome.hosts.tolist() == [1, 1]


def tiny_environment():
    """Three hosts and four VMs, of which the last arrives. One move is in hand."""
    workload = simulator.Workload(
        np.full((2, 4), 4.0), np.array([[1, 1, 0.5, 0.2]] * 2), np.array([[4.0, 4, 4, 2]] * 2)
    )
    hosts = simulator.Hosts.alike(3, 8, 10)
    return simulator.environment_of(workload, hosts, SiteOptions(moves_per_day=6.0)), np.array([0, 0, 1, -1])


def test_of_all_actions_no_invalid_one_scores_better_than_a_valid_one():
    environment, start = tiny_environment()
    state, seen = simulator.reset(environment, start)
    actions = np.array(list(itertools.product([-1, 0, 1, 2, 3], repeat=4)))
    _, after, outcome = jax.jit(jax.vmap(lambda action: simulator.step(environment, state, action)))(actions)

    on = actions[:, None] == np.arange(3)[:, None]
    valid = on.any(axis=1).all(axis=1) & (on @ [4, 4, 4, 2] <= 10).all(axis=1)
    valid &= (actions != start)[:, :3].sum(axis=1) <= 1
    assert seen.moves_left == 1 and 0 < valid.sum() < len(valid)
    np.testing.assert_array_equal(outcome.out_of_slots, ~valid)
    np.testing.assert_array_equal(after.done, ~valid)
    np.testing.assert_array_equal(outcome.hot[valid], (on @ [4, 4, 2, 0.8] > 6.8).sum(axis=1)[valid])
    costs = outcome.hosts, outcome.hot, outcome.hot / outcome.hosts, outcome.over_cores, outcome.moves
    for cost in (*costs, -outcome.saved_cores):
        assert cost[~valid].min() >= cost[valid].max()


@pytest.mark.parametrize("rate", [-1.0, 1.5, np.nan])
def test_a_rate_that_is_no_share_is_invalid_and_the_episode_stays_void(rate):
    environment, start = tiny_environment()
    actions = simulator.Action(np.array([[0, 0, 1, 1]] * 2), np.array([rate, 0.5]), tried=np.zeros(2, int))
    outcome = stepped(environment, actions, start)[0]
    assert outcome.out_of_slots.all() and (outcome.hot == 3).all() and not outcome.saved_cores.any()


def test_a_negative_reservation_is_invalid_and_saves_nothing():
    environment, start = tiny_environment()
    action = simulator.Action(np.array([0, 0, 1, 1]), reserved=np.array([-9000, 0, 0]))
    outcome = simulator.step(environment, simulator.reset(environment, start)[0], action)[2]
    assert outcome.out_of_slots and outcome.saved_cores == 0


def test_an_unsigned_action_leaves_a_vm_that_is_not_live_without_a_host():
    workload = simulator.Workload(np.array([[4.0, 0], [4, 4]]), np.ones((2, 2)), np.ones((2, 2)))
    environment = simulator.environment_of(workload, HOSTS)
    seen = simulator.step(environment, simulator.reset(environment)[0], np.uint8([3, 0]))[1]
    assert seen.host.tolist() == [3, -1]


@pytest.mark.parametrize("moves_per_day", [0.0, 24.0])
def test_the_mask_says_which_single_changes_are_valid(moves_per_day):
    workload, start = random_workload(), np.arange(VMS) % 7
    environment = simulator.environment_of(workload, HOSTS, SiteOptions(moves_per_day=moves_per_day))
    state, seen = simulator.reset(environment, start)
    assert (seen.free_memory >= 0).all()

    def void(vm, host):
        return simulator.step(environment, state, seen.host.at[vm].set(host))[2].out_of_slots

    voids = jax.jit(jax.vmap(jax.vmap(void, (None, 0)), (0, None)))(jnp.arange(VMS), jnp.arange(16))
    np.testing.assert_array_equal(seen.action_mask, ~voids)
    assert voids.any()


def test_moves_are_charged_and_unspent_ones_keep_for_a_day():
    workload = simulator.Workload(np.ones((72, 12)), np.zeros((72, 12)), np.ones((72, 12)))
    environment = simulator.environment_of(workload, HOSTS, SiteOptions(moves_per_day=0.5))
    actions = np.zeros((72, 12), int)
    actions[48:, :6] = 1
    outcome, seen = stepped(environment, actions)
    # 12 VMs earn a move every four hours.
    assert seen.moves_left[np.array([2, 3, 48, 49, 52])].tolist() == [0, 1, 6, 0, 1]
    assert outcome.moves.sum() == 6 and not outcome.out_of_slots.any()
    actions[48:, 6] = 1
    np.testing.assert_array_equal(stepped(environment, actions)[0].out_of_slots, np.arange(72) >= 48)


def test_no_observation_shows_the_use_of_its_own_hour_or_a_later_one():
    workload, options = random_workload(), SiteOptions(placement="repack")
    changed = workload._replace(cpu=np.where(np.arange(HOURS)[:, None, None] < 20, workload.cpu, 0))
    actions = replay(workload, np.full((HOURS, VMS), 0.5), HOSTS, KEY, options).host
    one, other = (
        stepped(simulator.environment_of(each, HOSTS, options), actions)[1] for each in (workload, changed)
    )
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(pair[0][:21], pair[1][:21]), one, other)
    assert (one.used[21] != other.used[21]).any()


def test_replays_chained_hour_by_hour_count_every_change_of_host():
    workload, options = random_workload(), SiteOptions(placement="repack")
    host, counted, changed = np.full(VMS, -1), 0, 0
    for hour in range(12):
        one_hour = jax.tree.map(lambda field, hour=hour: field[hour : hour + 1], workload)
        run = replay(one_hour, 0.5, HOSTS, jax.random.key(hour), options, start=host)
        after = np.asarray(run.host[0])
        changed += np.sum((host >= 0) & (after >= 0) & (host != after))
        host, counted = after, counted + run.outcome.moves.sum()
    assert counted == changed > 100


@pytest.mark.parametrize("host", [99, 16, -2])
def test_a_start_on_no_such_host_is_refused_or_under_jit_void(host):
    workload, start = random_workload(), np.full(VMS, host)
    with pytest.raises(ValueError, match="hosts 0 to 15"):
        simulator.replay(workload, 0.5, HOSTS, KEY, start=start)
    outcome = replay(workload, 0.5, HOSTS, KEY, start=start).outcome
    assert outcome.out_of_slots.all() and (outcome.hosts == 16).all() and (outcome.hot == 16).all()


@pytest.mark.parametrize("start", [np.zeros(VMS + 1, int), np.full(VMS, 0.5)])
def test_a_start_of_the_wrong_shape_or_type_is_refused(start):
    with pytest.raises(AssertionError):
        simulator.reset(simulator.environment_of(random_workload(), HOSTS), start)
