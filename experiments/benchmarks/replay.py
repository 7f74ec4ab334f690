"""Whole replays of a week: sticky, repack and planned, each beside Numba; and the environment's step."""

import os

import jax
import numpy as np

from experiments.benchmarks.timing import Row, timed
from protorail_jax import simulator
from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK
from protorail_jax.evaluation import frontier
from protorail_jax.evaluation.calibration import grid_lanes
from protorail_jax.evaluation.planned import sweep_planned
from protorail_jax.planner.moves import order_noise
from protorail_jax.policy import Beliefs, Forecast, Task
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator import workload
from protorail_jax.simulator.loop import Replayed
from protorail_jax.simulator.replaying import Lane
from protorail_jax.simulator.sweep import ClusterBatch, ClusterHours, Swept, sweep, sweep_policies
from protorail_jax.telemetry.load import load
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

SEEDS = (0, 1, 2)
SMALL_FLEET = 100  # VMs, among which near-ties are so rare that every lane of the planner must agree
# On its means for a lane and hour: five times what rounding has moved them on five seeds of Bitbrains.
TOLERANCES = {"hosts": 0.01, "hot": 0.01, "moves": 0.05}


def last_week(quick: bool, data: str | None, placement: str, risk: float = 0.001) -> ClusterHours:
    trace = (
        load(DataOptions(data=data, step_minutes=60))[0]
        if data
        else synthetic_trace(60 if quick else 1250, days=21)
    )
    hours = trace.fleet.observed_hours()[-(HOURS_PER_DAY if quick else HOURS_PER_WEEK) :]
    return ClusterHours(trace.fleet, hours, Task(SiteOptions(placement=placement), risk, SEEDS))


def yesterdays_peak(cluster: ClusterHours) -> Forecast:
    """Rates that take no arithmetic, so that every contender is given the same bits."""
    peaks = [cluster.fleet.cpu[:, max(hour - HOURS_PER_DAY, 0) : hour].max(axis=1) for hour in cluster.hours]
    return Forecast(0.0, np.stack(peaks))


def row(cluster: ClusterHours, lanes: int, contender: str, time: Row) -> Row:
    """Its millions a second are of VM-hours, in all lanes."""
    vms, hours = len(cluster.fleet.live), len(cluster.hours)
    return {
        "benchmark": f"{cluster.task.site.placement}, {vms:,} VMs, {hours} hours, {lanes:,} lanes",
        "contender": contender,
        **time,
        "millions_a_second": vms * hours * lanes / time["seconds"] / 1e6,
    }


def _stepped(cluster: ClusterHours, replayed: Replayed) -> Row:
    """`step` under plain jit, vmap and scan, on a replay's own [L, T, V] placements and rates."""
    options = cluster.task.site
    hosts = simulator.Hosts.alike(replayed.host.max() + 1, options.host_cores, options.host_memory_gb)
    environment = simulator.environment_of(
        simulator.workload_of(cluster.fleet, cluster.hours), hosts, options
    )

    def episode(environment: simulator.Environment, host: Array, rate: Array) -> simulator.Outcome:
        def hour(
            state: simulator.State, own: tuple[Array, Array]
        ) -> tuple[simulator.State, simulator.Outcome]:
            state, _, outcome = simulator.step(environment, state, simulator.Action(*own))
            return state, outcome

        return jax.lax.scan(hour, simulator.reset(environment)[0], (host, rate))[1]

    episodes = jax.jit(jax.vmap(episode, in_axes=(None, 1, 1)))
    arguments = jax.device_put((environment, replayed.host.swapaxes(0, 1), replayed.rate.swapaxes(0, 1)))
    outcome, time = timed(lambda: episodes(*arguments))
    np.testing.assert_allclose(np.array(outcome), np.array(replayed.outcome), rtol=1e-6)
    return row(cluster, len(replayed.host), "JAX, `step` under vmap and scan", time)


def _beside_numba(cluster: ClusterHours) -> list[Row]:
    from experiments.benchmarks import numba_replay  # the other rows need no Numba

    batch, forecast, options = ClusterBatch([cluster], 1), yesterdays_peak(cluster), cluster.task.site
    lanes = grid_lanes(np.geomspace(0.3, 3, frontier.CAUTIONS, dtype=np.float32), len(SEEDS))
    replayed, ours = timed(lambda: sweep_policies(batch, [Swept([forecast], lanes)])[0], repeats=10)

    hour, site = workload.hours_of(cluster.fleet, cluster.hours, options, SEEDS), workload.site_of(options)
    assert hour.queue is not None
    tables = hour.requested, hour.memory, hour.used[:, 0], forecast.margin, hour.queue.vms.swapaxes(0, 1)
    hours = tuple(map(np.ascontiguousarray, (*tables, hour.queue.length)))
    slots = 2 * replayed.outcome.hosts.max() + 16
    numbers = tuple(map(int, (site.limits.cpu, site.limits.memory, site.hot, slots, site.moves_per_mille)))
    sticky, seeds, cautions = options.placement == "sticky", np.asarray(lanes.seed), np.asarray(lanes.caution)
    counts, theirs = timed(lambda: numba_replay.replay(hours, seeds, cautions, numbers, sticky), repeats=10)
    for index, name in enumerate(("hosts", "hot", "moves")):
        np.testing.assert_array_equal(getattr(replayed.outcome, name)[0], counts[:, index], err_msg=name)
    return [
        row(cluster, len(counts), f"JAX, {jax.default_backend()}", ours),
        row(cluster, len(counts), f"Numba, {os.cpu_count()} threads", theirs),
        _stepped(cluster, sweep(cluster, forecast, lanes, keep_placements=True)),
    ]


def _planned_in_jax(cluster: ClusterHours) -> tuple[Replayed, Row]:
    cautions = frontier.PLANNER_CAUTIONS
    lanes, extremes = Lane(np.zeros(len(cautions), int), cautions, np.zeros(len(cautions))), cautions[[0, -1]]
    replayed, time = timed(lambda: sweep_planned(cluster, Beliefs(), lanes, tuple(extremes)), repeats=3)
    return replayed, row(cluster, len(cautions), f"JAX, {jax.default_backend()}", time)


def planned(quick: bool, data: str | None) -> Row:
    """One seed of the planner on history, at the back-test's cautions."""
    return _planned_in_jax(last_week(quick, data, "planned", 0.01))[1]


def _check_planned(replayed: Replayed, counts: np.ndarray, placements: np.ndarray) -> None:
    """Where two costs are almost equal, most often for an idle VM, rounding chooses and a lane drifts.

    A difference in logic would show in most lanes, so a third must have every VM on the same host throughout.
    """
    same = (replayed.host == placements).all(axis=(1, 2))
    needed = len(same) if placements.shape[2] <= SMALL_FLEET else len(same) // 3
    assert same.sum() >= needed, f"Only {same.sum()} of {len(same)} lanes place their VMs alike."
    for index, (name, tolerance) in enumerate(TOLERANCES.items()):
        ours, theirs = getattr(replayed.outcome, name), counts[:, index]
        np.testing.assert_array_equal(ours[same], theirs[same], err_msg=name)
        np.testing.assert_allclose(ours.mean(), theirs.mean(), rtol=0, atol=tolerance, err_msg=name)


def _planned_beside_numba(cluster: ClusterHours) -> list[Row]:
    from experiments.benchmarks import numba_planned

    (replayed, ours), cautions = _planned_in_jax(cluster), frontier.PLANNER_CAUTIONS
    noise = np.asarray(order_noise(jax.random.key(SEEDS[0]), len(cluster.fleet.live)))
    slots = 2 * int(replayed.outcome.hosts.max()) + 16
    results, theirs = timed(lambda: numba_planned.replay(cluster, cautions, noise, slots), repeats=3)
    _check_planned(replayed, *results)
    return [ours, row(cluster, len(cautions), f"Numba, {numba_planned.THREADS} threads", theirs)]


def measure(quick: bool, data: str | None) -> list[Row]:
    clusters = [last_week(quick, data, placement) for placement in ("sticky", "repack")]
    rows = [each for cluster in clusters for each in _beside_numba(cluster)]
    return rows + _planned_beside_numba(last_week(quick, data, "planned", 0.01))
