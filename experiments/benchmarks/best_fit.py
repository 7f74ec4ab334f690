"""The simulator's packing loop against a per-VM NumPy loop and a tuned Numba one, on the same VMs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numba
import numpy as np

from experiments.benchmarks.timing import Row, timed
from protorail_jax.core.arrays import Array
from protorail_jax.core.devices import (
    as_one_kernel,
    in_threads,
    jit_small_steps,
    one_cpu_device,
    split_for_threads,
)
from protorail_jax.simulator.hosts import NO_HOST, Limits, Load
from protorail_jax.simulator.hour import Queue
from protorail_jax.simulator.packers import BEST_FIT
from protorail_jax.simulator.packing import pack

CPU_LIMIT, MEMORY_LIMIT = 40_800, 1 << 20
FILL = 0.85  # of the host slots


@jit_small_steps(static="hosts", matmuls=False)
def jax_best_fit(cpu: Array, memory: Array, hosts: int) -> Array:
    """[L, V] hosts from [L, V] demands."""
    empty = Load(jnp.zeros(hosts, jnp.int32), jnp.zeros(hosts, jnp.int32))
    limits = Limits(jnp.int32(CPU_LIMIT), jnp.int32(MEMORY_LIMIT))
    queue, nowhere = Queue(jnp.arange(cpu.shape[1]), jnp.int32(cpu.shape[1])), jnp.full_like(cpu[0], NO_HOST)

    def one_lane(vms: Load) -> Array:
        return pack(BEST_FIT, empty, nowhere, vms, queue, limits, 0)[1]

    if one_cpu_device():
        return as_one_kernel(functools.partial(jax.lax.map, one_lane), Load(cpu, memory))
    return jax.vmap(one_lane)(Load(cpu, memory))


def numpy_best_fit(cpu: np.ndarray, memory: np.ndarray, hosts: int) -> np.ndarray:
    chosen = np.empty_like(cpu)
    for lane in range(len(cpu)):
        free_cpu, free_memory = np.full(hosts, CPU_LIMIT), np.full(hosts, MEMORY_LIMIT)
        for vm, (cores, size) in enumerate(zip(cpu[lane].tolist(), memory[lane].tolist(), strict=True)):
            host = np.where((free_cpu >= cores) & (free_memory >= size), free_cpu, CPU_LIMIT + 1).argmin()
            free_cpu[host] -= cores
            free_memory[host] -= size
            chosen[lane, vm] = host
    return chosen


@numba.njit(inline="always")
def _numba_lane(cpu: np.ndarray, memory: np.ndarray, chosen: np.ndarray, hosts: int, simd: bool) -> None:
    """Both forms look at open hosts only. One branches; the other vectorises a min of packed keys."""
    free_cpu, free_memory = np.full(hosts, CPU_LIMIT, np.int32), np.full(hosts, MEMORY_LIMIT, np.int32)
    bits, opened = 10, 0
    keys = ((CPU_LIMIT << bits) + np.arange(hosts)).astype(np.int32)
    for vm in range(len(cpu)):
        cores, size, host = cpu[vm], memory[vm], 0
        if simd:
            best, wanted = np.uint32(2**32 - 1), np.int32(cores << bits)
            for h in range(min((opened + 32) & -32, hosts)):
                # What does not fit turns negative, and so is huge as an unsigned number.
                best = min(
                    best, np.uint32(np.int32(keys[h] - wanted) | (np.int32(free_memory[h] - size) >> 31))
                )
            host = int(best & ((1 << bits) - 1))
            keys[host] -= wanted
        else:
            least = CPU_LIMIT + 1
            for h in range(min(opened + 1, hosts)):
                if cores <= free_cpu[h] < least and free_memory[h] >= size:
                    least, host = free_cpu[h], h
            free_cpu[host] -= cores
        free_memory[host] -= size
        chosen[vm], opened = host, max(opened, host + 1)


def _numba_best_fit(cpu: np.ndarray, memory: np.ndarray, hosts: int, simd: bool) -> np.ndarray:
    chosen = np.empty_like(cpu)
    for lane in numba.prange(len(cpu)):
        _numba_lane(cpu[lane], memory[lane], chosen[lane], hosts, simd)
    return chosen


numba_on_all_threads = numba.njit(parallel=True)(_numba_best_fit)


@functools.lru_cache(maxsize=1)
def demands(vms: int, hosts: int, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """Skewed sizes, as in real fleets, in another order in each lane."""
    rng = np.random.default_rng(0)
    cpu, memory = rng.lognormal(0, 1, (2, vms))
    cpu = np.clip(cpu / cpu.sum() * FILL * hosts * CPU_LIMIT, 10, CPU_LIMIT)
    memory = np.clip(memory / memory.sum() * 0.5 * hosts * MEMORY_LIMIT, 1, MEMORY_LIMIT)
    order = rng.permuted(np.tile(np.arange(vms), (lanes, 1)), axis=1)
    return cpu[order].astype(np.int32), memory[order].astype(np.int32)


def _side_by_side(vms: int, hosts: int, lanes: int) -> list[Row]:
    cpu, memory = demands(vms, hosts, lanes)
    on_device = jax.device_put((cpu, memory))
    expected, reference = timed(lambda: numpy_best_fit(cpu, memory, hosts), repeats=1, warm_up=False)
    contenders: dict[str, Callable[[], Array]] = {
        f"JAX, {jax.default_backend()}, one call": functools.partial(jax_best_fit, *on_device, hosts)
    }
    if jax.default_backend() == "cpu":
        groups = split_for_threads((cpu, memory))
        contenders["JAX, cpu, all threads"] = lambda: np.concatenate(
            in_threads(lambda group: np.asarray(jax_best_fit(*group, hosts)), groups)
        )[:lanes]
    for threads, compiled in (
        ("one thread", numba.njit(_numba_best_fit)),
        ("all threads", numba_on_all_threads),
    ):
        for form, simd in (("branching", False), ("SIMD", True)):
            contenders[f"Numba, {form}, {threads}"] = functools.partial(compiled, cpu, memory, hosts, simd)

    times = {"NumPy loop": reference}
    for name, run in contenders.items():
        chosen, times[name] = timed(run, repeats=20)
        np.testing.assert_array_equal(chosen, expected, err_msg=name)
    benchmark = f"best-fit, {vms:,} VMs, {hosts} hosts, {lanes} lanes"
    return [
        {
            "benchmark": benchmark,
            "contender": name,
            **time,
            "millions_a_second": vms * lanes / time["seconds"] / 1e6,
        }
        for name, time in times.items()
    ]


def measure(quick: bool) -> list[Row]:
    cases = [(200, 32, 8)] if quick else [(1250, 64, 64), (10_000, 512, 16)]
    return [row for case in cases for row in _side_by_side(*case)]
