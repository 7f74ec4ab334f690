"""All figures of an accelerator, in a few minutes. Each is printed and saved as it comes.

    python -m experiments.benchmarks.gpu [--data=TRACE] [--quick] [--out=runs/benchmarks/gpu.csv]

It needs Numba. With --quick it takes tiny sizes and runs on a CPU too.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import pandas as pd

from experiments.benchmarks import agreement, best_fit, replay
from experiments.benchmarks.timing import Row, timed
from protorail_jax.core.files import write_csv
from protorail_jax.learning.prototype_policy import PrototypePolicy
from protorail_jax.learning.trainer import init_seeds, train_until
from protorail_jax.policy import Task
from protorail_jax.simulator import batching
from protorail_jax.simulator.replaying import Lane
from protorail_jax.simulator.sweep import ClusterBatch, ClusterHours, Swept, sweep_policies

LANES, SEEDS, STEPS = (64, 2048, 65_536), (10, 100, 1000), 100
CHECKED_LANES = 16  # of each width, against the NumPy loop


def _best_fit(contender: str, vms: int, hosts: int, lanes: int) -> list[Row]:
    demands = best_fit.demands(vms, hosts, lanes)
    run: Callable[[], Any]
    if contender == "Numba":
        run = functools.partial(best_fit.numba_on_all_threads, *demands, hosts, True)
    else:
        run = functools.partial(best_fit.jax_best_fit, *jax.device_put(demands), hosts)
    chosen, seconds = timed(run, repeats=3)
    some = np.linspace(0, lanes - 1, CHECKED_LANES).astype(int)
    expected = best_fit.numpy_best_fit(demands[0][some], demands[1][some], hosts)
    np.testing.assert_array_equal(np.asarray(chosen)[some], expected)
    benchmark, speed = (
        f"best-fit, {vms:,} VMs, {hosts} hosts, {lanes:,} lanes",
        vms * lanes / seconds["seconds"],
    )
    return [{"benchmark": benchmark, "contender": contender, **seconds, "millions_a_second": speed / 1e6}]


def _replay(cluster: ClusterHours, count: int) -> list[Row]:
    lanes = Lane(np.arange(count) % len(replay.SEEDS), np.geomspace(0.3, 3, count), np.zeros(count))
    batch, policy = ClusterBatch([cluster], 1), Swept([replay.yesterdays_peak(cluster)], lanes)
    with mock.patch.object(batching, "ACCELERATOR_LANES", count):  # all in one call, to find the best width
        return [
            replay.row(cluster, count, "JAX", timed(lambda: sweep_policies(batch, [policy]), repeats=1)[1])
        ]


def _training(cluster: ClusterHours, seeds: int, steps: int) -> list[Row]:
    policy, past = PrototypePolicy(), cluster.fleet.before(cluster.hours[0])
    trainer, examples = policy.trainer(Task()), policy.examples(past, Task())
    fresh, gates = init_seeds(trainer, range(seeds), examples)
    _, seconds = timed(lambda: train_until(trainer, fresh, gates, steps, examples), repeats=1)
    return [{"benchmark": f"training, {seeds:,} seeds of {steps} steps", "contender": "JAX", **seconds}]


def pieces(quick: bool, data: str | None) -> Iterator[tuple[str, Callable[[], list[Row]]]]:
    """The most telling first."""
    widths, size = ((8,), (100, 24)) if quick else (LANES, (1250, 64))
    cluster = replay.last_week(quick, data, "sticky")
    for lanes in widths:
        for contender in ("Numba", "JAX"):
            yield f"best-fit, {contender}, {lanes}", functools.partial(_best_fit, contender, *size, lanes)
    for lanes in widths:
        yield f"replay, {lanes}", functools.partial(_replay, cluster, lanes)
    yield "planner", lambda: [replay.planned(quick, data)]
    for seeds in (2,) if quick else SEEDS:
        yield f"training, {seeds}", functools.partial(_training, cluster, seeds, 10 if quick else STEPS)
    yield "agreement", lambda: agreement.measure(quick=True, data=None)  # on its small fleet, to be short


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="A real trace; unset is a synthetic fleet of 1,250 VMs")
    parser.add_argument("--quick", action="store_true", help="Tiny sizes, to see that everything runs")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/gpu.csv"))
    parser.add_argument("--seconds", type=float, default=240, help="No measurement begins later than this")
    flags, start, rows = parser.parse_args(), time.monotonic(), list[Row]()
    machine = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    for name, measure in pieces(flags.quick, flags.data):
        if time.monotonic() - start > flags.seconds:
            new = [{"benchmark": name, "problem": "not begun within --seconds"}]
        else:
            try:
                new = measure()
            except Exception as error:  # a size that a card cannot hold must not cost the other figures
                new = [{"benchmark": name, "problem": f"{type(error).__name__}: {error}"[:500]}]
        rows += [row | machine for row in new]
        write_csv(flags.out, pd.DataFrame(rows))
        print(pd.DataFrame(new).to_string(index=False, float_format="{:.4g}".format, na_rep=""), flush=True)
    wrong = [row for row in rows if "problem" in row or (row.get("must_be_equal") and row["differing"])]
    if wrong:
        sys.exit(f"FAILED: {'; '.join(row['benchmark'] for row in wrong)}.")


if __name__ == "__main__":
    main()
