import dataclasses

import numpy as np
import pytest
import reference_simulator

from protorail_jax.baselines.n_sigma import NSigma
from protorail_jax.core.fleet import Fleet
from protorail_jax.policy import Forecast, Task
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator import workload
from protorail_jax.simulator.control import GAIN
from protorail_jax.simulator.mover import RELIEF_RESERVE_HOURS
from protorail_jax.simulator.replaying import Lane
from protorail_jax.simulator.sweep import ClusterHours, sweep

VMS, HOURS = 40, 60
TEST_HOURS = np.delete(np.arange(30, HOURS), [7, 8])  # with a gap
SITE = SiteOptions(host_cores=16, host_memory_gb=64, moves_per_day=1.0)


def fleet_of(cpu, vcpus, memory_gb=0.0, live=True):
    live = np.broadcast_to(live, cpu.shape)
    cpu, vcpus, memory_gb = (np.float32(values * live) for values in (cpu, vcpus, memory_gb))
    none = np.zeros(len(cpu), np.int32)
    return Fleet(cpu, live, vcpus, memory_gb, 0 * cpu, 0 * cpu, none - 1, none, np.int32(0))


def random_case(case):
    """Turnover, resizes, growing memory, ties, and VMs above the admission limit."""
    rng = np.random.default_rng(case)

    def now_and_then(choices):
        changed = np.cumsum(rng.random((VMS, HOURS)) < 0.04, axis=1)
        return np.take_along_axis(rng.choice(choices, (VMS, HOURS + 1)), changed, axis=1)

    fleet = fleet_of(
        rng.random((VMS, HOURS)) ** 2,
        now_and_then([0.5, 1, 2, 2, 4, 8, 16]),
        now_and_then([0, 1, 4, 8, 8, 31]),
        now_and_then([True, True, True, False]),
    )
    return fleet, np.float32(now_and_then([0.01, 0.125, 0.25, 0.5, 0.9, 1])[:, TEST_HOURS].T)


def placed(fleet, hours, site, forecast, lanes):
    task = Task(site, seeds=(0, 1))
    return sweep(ClusterHours(fleet, hours, task), forecast, lanes, keep_placements=True)


LANES = Lane(seed=np.array([1, 0, 1]), caution=np.array([1.0, 0.5, 0.25]), gain=np.zeros(3))
SETTINGS = [
    {"placement": "repack"},
    {"placement": "repack", "period_hours": 4},
    {"placement": "repack", "packer": "spread"},
    {"placement": "sticky"},
    {"placement": "sticky", "moves_per_day": 0.0, "period_hours": 3},
    {"placement": "sticky", "packer": "spread"},
    {"placement": "sticky", "packer": "worst_fit"},
    {"placement": "repack", "packer": "first_fit"},
]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize("case", range(4))
def test_agrees_exactly_with_the_plain_reference(case, setting):
    site = dataclasses.replace(SITE, **setting)
    fleet, rates = random_case(case)
    forecast = Forecast(0.0, rates)
    replayed = placed(fleet, TEST_HOURS, site, forecast, LANES)
    spreading = {}
    if site.packer == "spread":
        burst = workload.burst_signatures(fleet, TEST_HOURS, site)
        priority = workload.spread_priority(workload.millicores(fleet.vcpus[:, TEST_HOURS].T), burst, site)
        spreading = {"burst": burst, "priority": priority}
    for lane, (seed, caution) in enumerate(zip(LANES.seed, LANES.caution, strict=True)):
        rate = np.float32(forecast.rate(np.float32(caution)))
        hosts, totals = reference_simulator.replay(fleet, TEST_HOURS, rate, site, seed, **spreading)
        np.testing.assert_array_equal(replayed.host[lane], hosts)
        for name, expected in totals.items():
            np.testing.assert_array_equal(getattr(replayed.outcome, name)[lane], expected, err_msg=name)


@pytest.mark.parametrize("setting", [SETTINGS[1], SETTINGS[3]], ids=str)
def test_lanes_side_by_side_give_what_they_give_one_after_another(monkeypatch, setting):
    """Side by side, `step` sums every action itself. A kernel scores the totals that its placer kept."""
    (fleet, rates), site = random_case(0), dataclasses.replace(SITE, **setting)
    fleet = fleet._replace(
        fine_cpu=fleet.cpu[..., None] * np.random.default_rng(0).random((VMS, HOURS, 3), "f")
    )
    expected = placed(fleet, TEST_HOURS, site, Forecast(0.0, rates), LANES)
    monkeypatch.setattr("protorail_jax.simulator.sweep.one_cpu_device", lambda: False)
    np.testing.assert_equal(placed(fleet, TEST_HOURS, site, Forecast(0.0, rates), LANES), expected)


def test_many_lanes_give_what_each_gives_in_a_call_of_its_own():
    (fleet, rates), count = random_case(1), 70
    lanes = Lane(np.arange(count) % 2, np.random.default_rng(0).uniform(0.2, 1, count), np.full(count, GAIN))
    cluster = ClusterHours(fleet, TEST_HOURS, Task(SITE, seeds=(0, 1)))
    together, alone = (
        sweep(cluster, Forecast(0.0, rates), lanes, keep_placements=keep) for keep in (False, True)
    )
    np.testing.assert_equal(together, alone._replace(host=None, rate=None))


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_no_vm_is_lost_and_none_is_admitted_past_a_limit(setting):
    site = dataclasses.replace(SITE, **setting)
    fleet, rates = random_case(9)
    replayed = placed(fleet, TEST_HOURS, site, Forecast(0.0, rates), LANES)
    host, rate = replayed.host[0], replayed.rate[0]
    np.testing.assert_array_equal(host >= 0, fleet.live[:, TEST_HOURS].T)
    for t, hour in enumerate(TEST_HOURS):
        live = fleet.live[:, hour]
        assert np.bincount(host[t, live], fleet.memory_gb[live, hour]).max() <= site.host_memory_gb
        reserved = np.bincount(host[t, live], rate[t, live] * fleet.vcpus[live, hour])
        admitted_to = host[t, live & (host[t] != host[t - 1] if t else live)]
        if site.placement == "repack" or site.moves_per_day == 0:
            shared = np.bincount(host[t, live])[admitted_to] > 1
            assert (reserved[admitted_to][shared] <= site.admit_share * site.host_cores + 1e-4).all()


def test_a_known_packing():
    # Twelve VMs of 4 reserved cores fit three to a host of 13.6, and all at full use pass the line.
    fleet = fleet_of(np.ones((12, 2)), 8)
    outcome = placed(fleet, np.arange(2), SITE, Forecast(0.5, 0.0), LANES).outcome
    assert (outcome.hosts == 4).all() and (outcome.hot == 4).all()
    np.testing.assert_allclose(outcome.over_cores, 4 * (24 - 13.6), rtol=1e-6)
    np.testing.assert_allclose(outcome.saved_cores, 48)


def test_a_vm_with_exactly_a_hosts_memory_stays_on_it():
    fleet, site = fleet_of(np.zeros((VMS, HOURS)), 1, 251.3), dataclasses.replace(SITE, host_memory_gb=251.3)
    outcome = placed(fleet, TEST_HOURS, site, Forecast(1.0, 0.0), LANES).outcome
    assert (outcome.hosts == VMS).all() and not outcome.moves.any()


def test_host_slots_grow_when_packing_wastes_more_than_expected():
    fleet = fleet_of(np.zeros((VMS, HOURS)), 7)  # 21 hosts by volume, but no two fit together
    site = dataclasses.replace(SITE, placement="repack")
    assert (placed(fleet, TEST_HOURS, site, Forecast(1.0, 0.0), LANES).outcome.hosts == VMS).all()


def test_the_mover_consolidates_within_its_budget_and_keeps_moves_for_relief():
    fleet, site = fleet_of(np.zeros((VMS, HOURS)), 4), dataclasses.replace(SITE, moves_per_day=0.3)
    hours = np.arange(HOURS)
    rates = np.where((hours == 0) | (hours == HOURS - 1), 1.0, np.full((VMS, 1), 0.1)).T
    outcome = placed(fleet, hours, site, Forecast(rates, 0.0), LANES).outcome
    assert (outcome.hosts[:, 0] == 14).all() and (outcome.hosts[:, -2] <= 10).all()
    assert (outcome.moves.cumsum(axis=1) <= 0.3 * VMS / 24 * (1 + hours)).all()
    assert (outcome.moves[:, -1] >= 10).all()  # of a day's 12, when every rate jumps


def test_a_large_cluster_with_the_largest_move_budget_keeps_its_reserve_and_then_drains():
    hours, site = np.arange(30), SiteOptions(moves_per_day=24)
    fleet = fleet_of(np.zeros((5000, len(hours))), 0.1)
    rates = np.where(hours == 0, 1.0, 0.6)[:, None]
    outcome = placed(fleet, hours, site, Forecast(rates, 0.0), Lane(*(field[:1] for field in LANES))).outcome
    assert not outcome.moves[0, :RELIEF_RESERVE_HOURS].any()
    assert outcome.hosts[0, [0, -1]].tolist() == [13, 8]  # 500 and 300 cores, at 40.8 a host


@pytest.mark.parametrize("moves_a_day", [0.5, 1.2, 1.9, 2.5])
def test_a_cluster_with_few_moves_still_drains(moves_a_day):
    fleet, hours = fleet_of(np.zeros((VMS, HOURS)), 4), np.arange(HOURS)
    site = dataclasses.replace(SITE, moves_per_day=moves_a_day / VMS)
    rates = np.where(hours[:, None] == 0, 1.0, np.full(VMS, 0.1))
    assert (placed(fleet, hours, site, Forecast(rates, 0.0), LANES).outcome.hosts[:, -1] < 14).all()


def test_spreading_on_huge_hosts_is_that_on_small_ones_scaled_up():
    cpu, hosts = np.random.default_rng(0).random((VMS, HOURS)), []
    for scale in (1, 16):
        site = dataclasses.replace(SITE, placement="repack", packer="spread", host_cores=64 * scale)
        hosts.append(placed(fleet_of(cpu, 64 * scale), TEST_HOURS, site, Forecast(0.0625, 0.0), LANES).host)
    np.testing.assert_array_equal(*hosts)


def test_spreading_keeps_vms_that_burst_together_apart():
    bursting = np.arange(HOURS) % 4 == np.arange(VMS)[:, None] % 4  # four groups that take turns
    fleet, hot = fleet_of(0.9 * bursting + 0.01, 4), {}
    for packer in ("best_fit", "spread"):
        site = dataclasses.replace(SITE, placement="repack", packer=packer)
        outcome = placed(fleet, TEST_HOURS, site, Forecast(0.34, 0.0), LANES).outcome
        assert (outcome.hosts == 4).all()
        hot[packer] = outcome.hot.sum()
    assert hot["spread"] == 0 < hot["best_fit"]


def test_n_sigma_admits_by_the_mean_and_deviation_of_the_hosts_sum():
    rng = np.random.default_rng(0)
    fleet = fleet_of(0.3 * rng.random((VMS, HOURS)) + 0.3 * rng.random(HOURS) * rng.random((VMS, 1)), 4)
    site, policy, hour = dataclasses.replace(SITE, placement="repack"), NSigma(3.0, 12, rank=12), 40
    forecast = policy.forecast(None, fleet, np.array([hour]), Task(site))
    host = placed(fleet, np.array([hour]), site, forecast, Lane(*np.array([[0], [1], [0]]))).host[0, 0]

    def peak(vms):
        total = 4 * fleet.cpu[vms, hour - 12 : hour].sum(axis=0)
        return min(total.mean() + 3 * total.std(ddof=1), 4 * len(vms))

    expected = []
    for vm in np.argsort(np.random.default_rng(0).random(VMS)):
        fitting = [members for members in expected if peak([*members, vm]) <= 13.6]
        if fitting:
            max(fitting, key=lambda members: peak([*members, vm])).append(vm)
        else:
            expected.append([vm])
    assert [sorted(members) for members in expected] == [
        list(np.flatnonzero(host == h)) for h in range(host.max() + 1)
    ]


def test_the_controller_follows_the_budget_when_usage_drifts():
    hours = np.arange(1500)
    level = 0.2 * np.where(hours > 100, 1.6, 1)
    fleet = fleet_of(level * np.random.default_rng(0).uniform(0.4, 1.6, (120, len(hours))), 4)
    scenario = ClusterHours(fleet, hours, Task(dataclasses.replace(SITE, placement="repack"), risk=0.02))
    lanes = Lane(np.zeros(2), np.full(2, 1.2), np.array([0, GAIN]))
    outcome = sweep(scenario, Forecast(0.0, 0.2), lanes, (0.5, 5.0)).outcome
    held, controlled = outcome.hot[:, 300:].sum(axis=1) / outcome.hosts[:, 300:].sum(axis=1)
    assert held > 0.5
    assert controlled == pytest.approx(0.02, rel=0.3)
