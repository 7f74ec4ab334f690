"""Using the machine: compiler settings for loops of small steps, threads, and sharding over devices."""

import collections
import concurrent.futures
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, PartitionSpec

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


def cores() -> int:
    """The number of CPU cores that this process may use, up to 8."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)


# XLA's CPU back end splits even a few thousand elements among threads, and a reduction over more than 32 into
# stages. In our loops either costs more than the work: the simulator is up to four times as fast without.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_parallel_codegen_split_count": cores(),  # each part of a compilation has its overhead
}

# Less effort shortens a compilation by a third or more. The planner and recurrent networks need it all.
MODERATE: dict[str, Any] = {"xla_backend_optimization_level": 2}  # as fast, and rounds alike
LIGHT: dict[str, Any] = {"xla_backend_optimization_level": 1}  # a long loop can be slower
# Compiles faster still, but rounds differently, which training would amplify. It is gone after JAX 0.10.
OLD_EMITTERS: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
# Leaves XLA's vector library only the matrix products: it is slow to sum along a short axis.
SHORT_SUMS: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
Effort = Literal["full", "moderate", "least"]  # the least suits what runs once, on a few numbers
EFFORTS: dict[Effort, dict[str, Any]] = {
    "full": {},
    "moderate": MODERATE | OLD_EMITTERS,
    "least": {"xla_backend_optimization_level": 0} | OLD_EMITTERS,
}


def jit_small_steps(
    static: str | tuple[str, ...] = (),
    matmuls: bool = True,
    effort: Callable[..., dict[str, Any]] = lambda *_: {},
) -> Callable[[Callable[..., ResultT]], Callable[..., ResultT]]:
    """`jax.jit` for a loop of many small steps. Touches no device until the first call.

    Without `matmuls`, XLA's vector library is left out: calling it costs more than a small reduction.
    `effort` gives further options for a CPU from the static arguments. XLA_FLAGS overrule them.
    """
    options = _CPU_OPTIONS if matmuls else _CPU_OPTIONS | {"xla_cpu_experimental_ynn_fusion_type": ""}

    def decorate(function: Callable[..., ResultT]) -> Callable[..., ResultT]:
        @functools.cache
        def jitted(*chosen: tuple[str, Any]) -> Any:
            unset = {name: value for name, value in chosen if name not in os.environ.get("XLA_FLAGS", "")}
            return jax.jit(function, static_argnames=static, compiler_options=unset)

        signature, names = inspect.signature(function), (static,) if isinstance(static, str) else static
        compiled: set[Any] = set()
        compiling: dict[Any, threading.Lock] = collections.defaultdict(threading.Lock)

        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> ResultT:
            given = signature.bind(*arguments, **named).arguments
            fixed = tuple(given.pop(name, None) for name in names)
            leaves, structure = jax.tree.flatten(given)
            # Only the outermost jit may set compiler options.
            nested = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
            tuned = jax.default_backend() == "cpu" and not nested
            run = jitted(*(options | effort(*fixed)).items()) if tuned else jitted()
            key = fixed, structure, tuple(map(np.shape, leaves))
            if not nested:
                with compiling[key]:  # threads that came together would each compile the same program
                    if key not in compiled:
                        run.lower(*arguments, **named).compile()
                        compiled.add(key)
            return run(*arguments, **named)

        return call

    return decorate


def one_cpu_device() -> bool:
    """Whether JAX has a single CPU device, on which loops take their items in turn and not side by side."""
    return jax.default_backend() == "cpu" and jax.local_device_count() == 1


def as_one_kernel(function: Callable[..., ResultT], *arguments: Any) -> ResultT:
    """Has XLA compile a call into one CPU kernel, as it does unasked for tiny loops.

    Otherwise each operation in a loop is dispatched alone. `function` must not scatter or sort.
    """

    def using_all(*arguments: Any) -> tuple[ResultT, Any]:  # XLA aborts on an unused argument
        return function(*arguments), [jnp.ravel(leaf)[:1] for leaf in jax.tree.leaves(arguments)]

    # The barriers keep XLA from folding constants into the call, which would leave arguments unused.
    results = jax.jit(using_all)(*lax.optimization_barrier(arguments))
    marked = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(marked)[0]


def lane_by_lane(function: Callable[..., ResultT]) -> Callable[..., ResultT]:
    """Under vmap on a CPU, runs `function` for one lane after another.

    For loops over large arrays: vmap would copy them in every step, and make each lane wait for the slowest.
    """
    return sequential_vmap(function) if jax.default_backend() == "cpu" else function


def under_vmap(other: Callable[..., ResultT]) -> Callable[[Callable[..., ResultT]], Callable[..., ResultT]]:
    """Decorates a function, so that vmap maps `other` in its place. The two must give the same results."""

    def rule(_: int, batched: list[Any], *arguments: Any) -> tuple[ResultT, Any]:
        results = jax.vmap(other, jax.tree.map(lambda is_so: 0 if is_so else None, tuple(batched)))(
            *arguments
        )
        return results, jax.tree.map(lambda _: True, results)

    def decorate(function: Callable[..., ResultT]) -> Callable[..., ResultT]:
        either = custom_vmap(function)
        either.def_vmap(rule)
        return either

    return decorate


def side_by_side(function: Callable[[ItemT], ResultT], items: ItemT) -> ResultT:
    """`vmap` over `items`. A single item is called directly, since vmap would slow its loops."""
    if len(jax.tree.leaves(items)[0]) > 1:
        return jax.vmap(function)(items)
    return jax.tree.map(lambda field: field[None], function(jax.tree.map(lambda field: field[0], items)))


def even_block(count: int, most: int) -> int:
    """How many of `count` hours to take at once: a divisor, since a remainder would be compiled apart."""
    return max(size for size in range(1, max(min(most, count), 1) + 1) if count % size == 0)


def _threads() -> int:
    # Programs that span several devices can deadlock when threads launch them in different orders.
    return 1 if jax.local_device_count() > 1 else cores()


def in_threads(function: Callable[[ItemT], ResultT], items: Iterable[ItemT]) -> list[ResultT]:
    """`[function(item) for item in items]` on all cores. Compiled loops release the GIL."""
    items = list(items)
    if min(_threads(), len(items)) <= 1:
        return [function(item) for item in items]
    # A few items all start at once, or the last would have one core and leave the others idle.
    pool = concurrent.futures.ThreadPoolExecutor(len(items) if len(items) < 2 * _threads() else _threads())
    try:
        futures = [pool.submit(function, item) for item in items]
        for future in concurrent.futures.as_completed(futures):
            future.result()  # an error does not wait for the items before it
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def split_for_threads(items: ItemT) -> list[ItemT]:
    """The leading axis in about a group for each core. Copies of the last item pad them to one shape."""
    count = len(jax.tree.leaves(items)[0])
    size = -(-count // _threads()) if jax.default_backend() == "cpu" else count
    if size == 2 and count % 2:  # a copy would cost more than the pairs save
        size = 1
    if size == count:
        return [items]
    rows = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
    return [jax.device_put(jax.tree.map(lambda leaf, own=own: np.asarray(leaf)[own], items)) for own in rows]


def joined(groups: list[ItemT], count: int) -> ItemT:
    """Undoes `split_for_threads`."""
    if len(groups) == 1:
        return groups[0]
    return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *groups))


def sharded_vmap(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Maps `function(item, shared)` over the leading axis of `items`; every device gets all of `shared`.

    Call it inside jit. A count that the devices do not divide is padded with copies of the last item.
    """
    mapped = jax.vmap(function, in_axes=(0, None))

    def over_devices(items: Any, shared: Any) -> Any:
        devices = jax.local_devices()
        if len(devices) == 1:
            return mapped(items, shared)
        count = len(jax.tree.leaves(items)[0])
        padded = jnp.minimum(jnp.arange(count + -count % len(devices)), count - 1)
        split, whole = PartitionSpec("items"), PartitionSpec()
        mesh = Mesh(np.array(devices), ("items",))
        sharded = jax.shard_map(mapped, mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False)
        results = sharded(jax.tree.map(lambda leaf: leaf[padded], items), shared)
        return jax.tree.map(lambda leaf: leaf[:count], results)

    return over_devices
