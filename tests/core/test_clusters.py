"""Clusters that share a call give what each gives alone."""

import jax
import numpy as np
import pytest

from protorail_jax.baselines.n_sigma import NSigma
from protorail_jax.baselines.percentile import VPA
from protorail_jax.core import history
from protorail_jax.core.comovement import comovement
from protorail_jax.evaluation import playback
from protorail_jax.learning import vm_examples
from protorail_jax.policy import Forecast, Policy, Task
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator import batching
from protorail_jax.simulator.control import GAIN
from protorail_jax.simulator.replaying import Lane
from protorail_jax.simulator.sweep import ClusterHours, sweep
from protorail_jax.telemetry.synthetic import synthetic_trace

HOURS = np.arange(48, 72)
LANES = Lane(seed=np.array([1, 0, 1]), caution=np.array([1.0, 2.0, 0.5]), gain=np.array([GAIN, 0, 0]))
RANGE = (0.2, 3.0)
CLUSTERS, VMS = 5, 14


def fleet_in_clusters():
    """The clusters interleave, and have from none to all of their VMs live, so their queues differ."""
    fleet = synthetic_trace(CLUSTERS * VMS, days=4).fleet
    cluster = np.arange(CLUSTERS * VMS, dtype=np.int32) % CLUSTERS
    absent = np.arange(len(cluster)) // CLUSTERS >= np.array([9, VMS, 0, 3, VMS])[cluster]
    series = (np.where(absent[:, None], np.zeros_like(field), field) for field in fleet[:6])
    return type(fleet)(*series, fleet.service, cluster, fleet.first_hour_of_week)


class FromTheFirstHour(Policy):
    def forecast(self, state, fleet, hours, task):
        return Forecast(0.0, fleet.cpu[:, : hours[0]].max(axis=1))


@pytest.mark.parametrize(
    ("policy", "setting"),
    [(VPA, {}), (VPA, {"restart_days": 1}), (VPA, {"period_hours": 4}), (FromTheFirstHour(), {})],
)
def test_overlapping_stretches_play_as_each_does_alone(policy, setting):
    fleet, task = synthetic_trace(30, days=4).fleet, Task(SiteOptions(host_cores=16, **setting), 0.02, (0, 1))
    entries, stretches = {"it": playback.Entry(policy, None, LANES, RANGE)}, np.stack([HOURS, HOURS - 9])
    together = playback.play(entries, fleet, stretches, task, "vm")["it"].outcome
    alone = [playback.play(entries, fleet, each, task, "vm")["it"].outcome for each in stretches]
    np.testing.assert_equal(together, jax.tree.map(lambda *each: np.hstack(each), *alone))


def assert_plays_as_one_by_one(policy, fleet, site):
    task = Task(site, risk=0.02, seeds=(0, 1))
    entry = playback.Entry(policy, None, LANES, RANGE, kept_lanes=1)
    played = playback.play({"it": entry}, fleet, HOURS, task, "vm")["it"]
    alone, hosts_before = [], 0
    for cluster in np.unique(fleet.cluster):
        own = fleet.select(fleet.cluster == cluster)
        forecast = policy.forecast(None, own, HOURS, task)
        alone.append(sweep(ClusterHours(own, HOURS, task), forecast, LANES, RANGE, keep_placements=True))
        host, rate = (field[0][:, fleet.cluster == cluster] for field in played.placements)
        np.testing.assert_array_equal(np.where(host < 0, host, host - hosts_before), alone[-1].host[0])
        np.testing.assert_allclose(rate, alone[-1].rate[0], rtol=1e-5)
        hosts_before += alone[-1].host[0].max() + 1
    for name, total in played.outcome._asdict().items():
        expected = np.sum([getattr(each.outcome, name) for each in alone], axis=0)
        np.testing.assert_allclose(total, expected, rtol=1e-5, err_msg=name)
    np.testing.assert_allclose(played.caution, np.mean([each.caution for each in alone], axis=0), rtol=1e-5)
    return played


@pytest.mark.parametrize(
    ("policy", "setting"),
    [
        (VPA, {}),
        (VPA, {"placement": "repack"}),
        (VPA, {"placement": "repack", "packer": "spread", "period_hours": 3}),
        (NSigma(), {"packer": "spread"}),
    ],
    ids=["sticky", "repack", "spread", "n_sigma"],
)
def test_batched_clusters_play_as_they_do_one_by_one(monkeypatch, policy, setting):
    monkeypatch.setattr(batching, "most_clusters", lambda *_: 3)  # two calls, the second with a filler
    site = SiteOptions(host_cores=16, moves_per_day=2, **setting)
    assert assert_plays_as_one_by_one(policy, fleet_in_clusters(), site).outcome.moves.any()


def test_clusters_of_unlike_size_keep_their_order(monkeypatch):
    monkeypatch.setattr(batching, "padded_sizes", lambda sizes: np.where(np.array(sizes) > 32, 64, 32))
    fleet = synthetic_trace(40 + 2 * VMS, days=4).fleet
    cluster = np.random.default_rng(0).permutation(np.repeat(np.int32([0, 1, 2]), [VMS, 40, VMS]))
    site = SiteOptions(host_cores=16, placement="repack")
    assert_plays_as_one_by_one(VPA, fleet._replace(cluster=cluster), site)


class RankByCluster(NSigma):
    def forecast(self, state, fleet, hours, task):
        return NSigma(rank=1 + int(fleet.cluster[0]) % 2).forecast(state, fleet, hours, task)


def test_forecasts_that_do_not_stack_are_replayed_all_the_same():
    fleet, site = fleet_in_clusters(), SiteOptions(host_cores=16, placement="repack")
    task = Task(site, seeds=(0, 1))
    entries = {"it": playback.Entry(RankByCluster(), None, LANES, RANGE)}
    together, first, second = (
        playback.play(entries, fleet.select(np.isin(fleet.cluster, chosen)), HOURS, task, "vm")["it"].outcome
        for chosen in ([0, 1], [0], [1])
    )
    np.testing.assert_array_equal(together.hosts, first.hosts + second.hosts)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_plan_holds_each_cluster_once_in_few_shapes_of_bounded_size(monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    sizes = np.exp(np.random.default_rng(0).uniform(0, np.log(2000), 500)).astype(int).tolist()
    plans = batching.plan_batches(sizes, hours=168, seeds=3)
    assert sorted(np.concatenate([plan.clusters for plan in plans])) == list(range(len(sizes)))
    for plan in plans:
        assert len(plan.clusters) <= plan.width and max(sizes[i] for i in plan.clusters) <= plan.vms
        assert plan.width * plan.vms <= (2048 if backend == "cpu" else 50_000)
    assert len({(plan.vms, plan.width) for plan in plans}) < len(set(map(batching.round_size, sizes)))
    assert backend == "cpu" or len(plans) < 10


@pytest.mark.parametrize("vms", [3, 12, 60], ids=["under the rank", "under the window", "over it"])
def test_comovement_gives_the_best_low_rank_covariance(vms):
    fleet = synthetic_trace(vms, days=4).fleet
    fleet = fleet._replace(live=np.ones_like(fleet.live), vcpus=np.full_like(fleet.vcpus, 2))
    _, factors, leftover = comovement(fleet, 72, window=24, rank=5)
    covariance = np.cov(2 * fleet.cpu[:, 48:72])
    left, values, right = np.linalg.svd(covariance)
    np.testing.assert_allclose(factors @ factors.T, left[:, :5] * values[:5] @ right[:5], atol=1e-10)
    np.testing.assert_allclose(np.square(factors).sum(axis=1) + leftover, np.diag(covariance), atol=1e-10)


def test_windows_taken_many_hours_at_once_give_the_same(monkeypatch):
    fleet, answers = fleet_in_clusters(), []
    for at_once in (1, 8):
        monkeypatch.setattr(history, "_hours_at_once", lambda *_, count=at_once: count)
        answers.append(
            (VPA.forecast(None, fleet, HOURS, Task()).margin, vm_examples.summaries(fleet, HOURS)[0])
        )
    for one, many in zip(*answers, strict=True):
        np.testing.assert_allclose(many, one, atol=1e-4)
