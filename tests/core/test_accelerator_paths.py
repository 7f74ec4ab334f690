"""The branches that an accelerator takes, run on whatever device is here."""

import jax
import numpy as np
import pytest

from protorail_jax.baselines.percentile import KRR, VPA
from protorail_jax.evaluation import planned, playback
from protorail_jax.evaluation.calibration import grid_lanes
from protorail_jax.policy import Beliefs, Task
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator import batching, replaying, sweep
from protorail_jax.telemetry.synthetic import synthetic_trace

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("placement", "packer"), [("repack", "best_fit"), ("sticky", "spread")])
def test_they_give_the_same_replay_and_lower_for_cuda_and_tpu(monkeypatch, placement, packer):
    fleet, calls = synthetic_trace(140, days=3).fleet, []
    task = Task(SiteOptions(host_cores=16, placement=placement, packer=packer, max_cluster_vms=80))
    entries = {
        "vpa": playback.Entry(VPA, None, grid_lanes(np.linspace(0.5, 2, 8), 1), (0.5, 2)),
        "krr": playback.Entry(KRR, None, grid_lanes(np.linspace(3, 0.6, 8), 1, gain=0.1), (0.7, 3)),
    }

    def play():
        return playback.play(entries, fleet, np.arange(48, 72), task, "vm")

    def recorded(*arguments):
        calls.append(arguments)
        return replaying.replay_lanes(*arguments)

    expected = play()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(sweep, "replay_lanes", recorded)
    for values, on_cpu in zip(jax.tree.leaves(play()), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(values, on_cpu, rtol=1e-5)

    *arrays, mode = calls[0]
    assert arrays[1].rates.floor.shape[:2] == (2, 2)  # both policies and both clusters in one call
    replay = jax.jit(lambda *arrays: replaying.replay_lanes(*arrays, mode))
    program = jax.export.export(replay, platforms=["cuda", "tpu"])(*arrays).mlir_module()
    assert "custom_call" not in program and "xla_cpu" not in program  # no host callback, no CPU kernel


def test_independent_hours_go_side_by_side_as_far_as_memory_allows(monkeypatch):
    hours, modes = np.arange(24, 72), []
    cluster = sweep.ClusterHours(
        synthetic_trace(60, days=3).fleet, hours, Task(SiteOptions(host_cores=16, placement="repack"))
    )
    forecast, lanes = (
        VPA.forecast(None, cluster.fleet, hours, cluster.task),
        grid_lanes(np.array([0.5, 2]), 1),
    )
    expected = sweep.sweep(cluster, forecast, lanes, keep_placements=True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(batching, "ACCELERATOR_BATCH_BYTES", 200_000)
    monkeypatch.setattr(
        sweep, "replay_lanes", lambda *given: modes.append(given[-1]) or replaying.replay_lanes(*given)
    )
    replayed = sweep.sweep(cluster, forecast, lanes, keep_placements=True)
    assert modes[0].hours_at_once == 16 and expected.outcome.moves[:, 16].all()
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-6), replayed, expected)


def test_the_planners_seeds_and_lanes_give_the_same_however_calls_share_them(monkeypatch):
    task = Task(SiteOptions(host_cores=16, placement="planned"), 0.01, (3, 4))
    cluster = sweep.ClusterHours(synthetic_trace(20, days=3).fleet, np.arange(60, 72), task)
    lanes = replaying.Lane(np.array([1, 0, 1]), np.array([1.0, 1.0, 1.5]), np.zeros(3))
    apart = planned.sweep_planned(cluster, Beliefs(), lanes, (0.5, 2))
    monkeypatch.setattr(planned, "planned_seeds_a_call", lambda lanes: 2)
    monkeypatch.setattr(planned, "planned_shares_a_seed", lambda seed: 2)
    together = planned.sweep_planned(cluster, Beliefs(), lanes, (0.5, 2))
    np.testing.assert_array_equal(together.host, apart.host)
    np.testing.assert_array_equal(together.caution[:, 0], lanes.caution)
    assert (apart.host[0] != apart.host[1]).any()
