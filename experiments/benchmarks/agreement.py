"""The same work on JAX's default back end and on the CPU: what is equal, and how far the rest differs.

Seconds are mostly compilation, and they overlap: the simulator's cases run in threads, and beside an
accelerator the CPU's side runs at the same time.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import serialization

from experiments.benchmarks.timing import Row
from protorail_jax.baselines.n_sigma import NSigma
from protorail_jax.core.arrays import Array
from protorail_jax.core.devices import in_threads
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.evaluation import protocol
from protorail_jax.evaluation.backtest import run_backtest
from protorail_jax.evaluation.calibration import grid_lanes
from protorail_jax.evaluation.policies import named_policies
from protorail_jax.learning.prototype_policy import PrototypePolicy, Trained
from protorail_jax.policy import Forecast, Policy, Task
from protorail_jax.settings import BacktestOptions, ModelOptions, RiskOptions, SiteOptions
from protorail_jax.simulator.control import GAIN
from protorail_jax.simulator.loop import Replayed
from protorail_jax.simulator.sweep import ClusterBatch, ClusterHours, Swept, sweep_policies
from protorail_jax.telemetry.load import load
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.synthetic import synthetic_trace
from protorail_jax.telemetry.trace import Trace

SEEDS = (0, 1, 2)
CAUTIONS = (0.6, 1.0, 1.3)
RULES = ("moving_average", "vpa", "krr", "koordinator", "crane")
MOST_VMS = 2000  # one cluster
REPACK_HOURS = 12  # each places every VM, one after another


class Result(NamedTuple):
    """One side's answer to one piece of work."""

    benchmark: str
    seconds: float
    values: Mapping[str, Array]
    exact: tuple[str, ...] = ()  # the values that no device may change


class _YesterdaysPeak(Policy):
    """Rates that take no arithmetic, so both sides are given the same bits."""

    def forecast(self, state: Any, fleet: Fleet, hours: np.ndarray, task: Task) -> Forecast:
        peaks = [fleet.cpu[:, max(hour - HOURS_PER_DAY, 0) : hour].max(axis=1) for hour in hours]
        return Forecast(0.0, np.stack(peaks))


def _trace(quick: bool, data: str | None) -> Trace:
    if data:
        return load(DataOptions(data=data, step_minutes=60))[0]
    return synthetic_trace(60, days=8) if quick else synthetic_trace()


def _sample(trace: Trace) -> tuple[Fleet, np.ndarray]:
    """The VMs and the hours for all but the back-test."""
    vms = np.arange(min(len(trace.vm_ids), MOST_VMS))
    return trace.fleet.select(vms), protocol.folds_of(trace, 1)[0].test


def _replayed(
    fleet: Fleet, hours: np.ndarray, policy: Policy, site: SiteOptions, clusters: int, gain: float
) -> Replayed:
    task, size = Task(site, seeds=SEEDS), len(fleet.live) // clusters
    hours = hours[:REPACK_HOURS] if site.placement == "repack" else hours
    parts = np.arange(clusters * size).reshape(clusters, size)
    batch = ClusterBatch([ClusterHours(fleet.select(members), hours, task) for members in parts], clusters)
    forecasts = [policy.forecast(None, each.fleet, hours, task) for each in batch.clusters]
    lanes = grid_lanes(np.array(CAUTIONS), len(SEEDS), gain)
    return sweep_policies(batch, [Swept(forecasts, lanes, (0.1, 4.0))], keep_placements=True)[0]


def _simulator(fleet: Fleet, hours: np.ndarray) -> list[Result]:
    def replay(name: str, policy: Policy, site: SiteOptions, clusters: int = 1, gain: float = 0) -> Result:
        start = time.perf_counter()
        replayed = _replayed(fleet, hours, policy, site, clusters, gain)
        outcome = replayed.outcome
        integers = {
            "placements": np.asarray(replayed.host),
            "counts": np.stack([outcome.hosts, outcome.hot, outcome.moves, outcome.memory_bound]),
        }
        floats = {"caution": replayed.caution} if gain else {}
        floats["cores"] = np.stack([outcome.over_cores, outcome.saved_cores])
        exact = () if gain or isinstance(policy, NSigma) else tuple(integers)
        return Result(f"simulator, {name}", time.perf_counter() - start, integers | floats, exact)

    given, settings = _YesterdaysPeak(), itertools.product(("sticky", "repack"), ("best_fit", "spread"))
    cases: list[tuple[Any, ...]] = [
        *((f"{how}, {packer}", given, SiteOptions(placement=how, packer=packer)) for how, packer in settings),
        ("sticky, best_fit, 4 clusters", given, SiteOptions(), 4),
        ("n_sigma", NSigma(), SiteOptions()),
        ("controller", given, SiteOptions(), 1, GAIN),
    ]
    return in_threads(lambda case: replay(*case), cases)


def _rates(benchmark: str, policy: Policy, state: Any, fleet: Fleet, hours: np.ndarray) -> Result:
    start = time.perf_counter()
    rates = policy.forecast(state, fleet, hours, Task(seeds=SEEDS)).rate(1)
    return Result(benchmark, time.perf_counter() - start, {"rates": rates})


def _side(trace: Trace, quick: bool) -> tuple[list[Result], Trained]:
    """All the work that needs nothing from the other side, and the model that it trained."""
    fleet, hours = _sample(trace)
    results = _simulator(fleet, hours)
    options = ModelOptions(steps=20, batch_size=64) if quick else ModelOptions()
    for name, rule in named_policies(RULES, options).items():
        results.append(_rates(f"rule, {name}", rule, None, fleet, hours))
    start, policies = time.perf_counter(), named_policies(["protorail"], options)
    done = run_backtest(trace, policies, SiteOptions(), RiskOptions(seeds=len(SEEDS)), BacktestOptions())
    means = {name: np.asarray(done.results[name].mean()) for name in ("hosts_mean", "hot_rate")}
    results.append(Result("protorail, trained and back-tested", time.perf_counter() - start, means))
    return results, done.calibrated["protorail"].state


def _inference(trace: Trace, model: Trained) -> Result:
    return _rates("inference, the CPU's weights", PrototypePolicy(), model, *_sample(trace))


def write_reference(path: str, quick: bool, data: str | None) -> None:
    trace = _trace(quick, data)
    results, model = _side(trace, quick)
    results.append(_inference(trace, model))
    answers = [{"cpu_seconds": result.seconds, "cpu_values": result.values} for result in results]
    Path(path).write_bytes(serialization.to_bytes({"answers": answers, "states": model.states}))


@contextlib.contextmanager
def _on_the_cpu(path: Path, quick: bool, data: str | None) -> Iterator[None]:
    """Writes the CPU's results to `path` by the end of the block. A process has one default back end."""
    program = f"from {__name__} import write_reference; write_reference({str(path)!r}, {quick}, {data!r})"
    process = subprocess.Popen([sys.executable, "-c", program], env=os.environ | {"JAX_PLATFORMS": "cpu"})
    try:
        if jax.default_backend() == "cpu":
            process.wait()  # both sides would compete for the cores
        yield
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, "the CPU's side")
    finally:
        process.kill()


def compare(default: Result, cpu_seconds: float, cpu_values: Mapping[str, Array]) -> Iterator[Row]:
    """A row for each value. The seconds are those of the whole piece of work, on its first row."""
    seconds = {"default_seconds": default.seconds, "cpu_seconds": cpu_seconds}
    for name, ours in default.values.items():
        theirs = cpu_values[name]
        yield {
            "benchmark": f"{default.benchmark}: {name}",
            "must_be_equal": name in default.exact,
            "values": ours.size,
            "differing": int(np.count_nonzero(ours != theirs)),
            "max_difference": float(np.abs(ours - theirs).max()),
            "on_default": float(ours) if ours.ndim == 0 else np.nan,
            "on_cpu": float(theirs) if ours.ndim == 0 else np.nan,
            **seconds,
        }
        seconds = {}


def measure(quick: bool, data: str | None = None) -> list[Row]:
    trace = _trace(quick, data)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cpu.msgpack"
        with _on_the_cpu(path, quick, data):
            results, model = _side(trace, quick)
        cpu = serialization.msgpack_restore(path.read_bytes())
    states = serialization.from_state_dict(model.states, cpu["states"])
    results.append(_inference(trace, model._replace(states=states)))
    return [row for index, ours in enumerate(results) for row in compare(ours, **cpu["answers"][str(index)])]
