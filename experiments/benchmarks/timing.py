"""Timing, with the first call (compilation) kept apart."""

import time
from collections.abc import Callable
from typing import Any

import jax

Row = dict[str, Any]


def timed(run: Callable[[], Any], repeats: int = 5, warm_up: bool = True) -> tuple[Any, Row]:
    """The result, the best of `repeats` calls in seconds and CPU seconds, and what the first took on top."""
    times = []
    for _ in range(repeats + warm_up):
        start, cpu_start = time.perf_counter(), time.process_time()
        result = jax.block_until_ready(run())
        times.append((time.perf_counter() - start, time.process_time() - cpu_start))
    best, cpu = map(min, zip(*times[warm_up:], strict=True))
    return result, {
        "seconds": best,
        "cpu_seconds": cpu,
        "compile_seconds": warm_up * max(times[0][0] - best, 0),
    }
