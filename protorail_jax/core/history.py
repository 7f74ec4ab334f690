"""What a decision knows: a window of history and the present. A window ends the hour before."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array, Tree
from protorail_jax.core.devices import (
    EFFORTS,
    Effort,
    cores,
    even_block,
    in_threads,
    jit_small_steps,
    one_cpu_device,
)
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK, Fleet

# A CPU does best with one hour's window in its cache. An accelerator would idle, so it takes many at once.
ACCELERATOR_WINDOW_CELLS = 2**24
_SPARE_BLOCKS = threading.Semaphore(cores())  # callers are often threads too, and a block takes memory


class History(NamedTuple):
    """What V VMs used in the W hours before a decision: [W, V] each, oldest first, 0 where not live."""

    cpu: Array  # the hour's peak, as a share of the vCPUs
    live: Array  # whether the VM has data for the hour
    vcpus: Array
    mem: Array  # the hour's peak, as a share of the provisioned memory
    net_kbps: Array
    cluster_cpu: Array  # share of all vCPUs of the VM's cluster that was in use
    service_cpu: Array  # the same for its service, or for its cluster if it has none
    fine_cpu: Array | None = None  # [W, N, V] the peak of each slot, with --step_minutes under 60

    def last(self, hours: int) -> "History":
        """The newest `hours` of the window."""
        return jax.tree.map(lambda rows: rows[len(rows) - hours :], self)

    @property
    def samples(self) -> Array:
        """[W, N, V] the finest use that is known."""
        return self.cpu[:, None] if self.fine_cpu is None else self.fine_cpu


class Present(NamedTuple):
    """What is known of V VMs in the hour that is being decided: [V] each."""

    vcpus: Array
    memory_gb: Array
    hour_of_week: Array  # Monday 00:00 UTC is 0
    hours_seen: Array  # for which the VM has been live, also before the window


def group_sums(values: Array, *labels: Array) -> Array:
    """[..., V] for each VM, the sum over the VMs whose [V] labels all equal its own."""
    order = jnp.lexsort(labels)
    starts = jnp.stack([label[order] != jnp.roll(label[order], 1) for label in map(jnp.asarray, labels)])
    group = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts.any(axis=0)) % order.shape[0])
    by_vm = values.reshape(-1, values.shape[-1]).T  # a scatter of whole rows is faster
    return jnp.zeros_like(by_vm).at[group].add(by_vm)[group].T.reshape(values.shape)


def history_of(
    cpu: Array,
    live: Array,
    vcpus: Array,
    mem: Array,
    net_kbps: Array,
    service: Array,
    cluster: Array,
    fine_cpu: Array | None = None,
) -> History:
    """Adds the use of each VM's cluster and service. Those two are [V] labels; a negative service is none."""
    # The barrier keeps the product's rounding the same whether or not the processor fuses it into the sum.
    used_and_size = lax.optimization_barrier(jnp.stack([cpu * vcpus, vcpus]))

    def in_use(*labels: Array) -> Array:
        used, size = group_sums(used_and_size, *labels)
        return used / jnp.maximum(size, 1e-3)

    cluster_cpu = in_use(cluster)
    service_cpu = jnp.where(service >= 0, in_use(cluster, service), cluster_cpu)
    return History(cpu, live, vcpus, mem, net_kbps, cluster_cpu, service_cpu, fine_cpu)


def time_major(series: np.ndarray, start: int, stop: int) -> np.ndarray:
    """[stop - start, ..., V] from [V, T, ...]. Hours outside the data are zeros, which reads as not live."""
    rows = np.zeros((stop - start, *series.shape[2:], len(series)), series.dtype)
    first, last = max(start, 0), min(stop, series.shape[1])
    rows[first - start : last - start] = np.moveaxis(series[:, first:last], 0, -1)
    return rows


def present_of(fleet: Fleet, hours: np.ndarray) -> Present:
    """[T, V] in each field."""
    vcpus = fleet.vcpus[:, hours].T
    hour_of_week = ((fleet.first_hour_of_week + hours) % HOURS_PER_WEEK).astype(np.float32)
    return Present(
        vcpus,
        fleet.memory_gb[:, hours].T,
        np.broadcast_to(hour_of_week[:, None], vcpus.shape),
        fleet.hours_seen(hours),
    )


@jit_small_steps(
    static=("function", "width", "at_once", "effort"), effort=lambda *static: EFFORTS[static[-1]]
)
def _map_block(
    function: Callable[..., Tree],
    width: int,
    at_once: int,
    effort: Effort,
    rows: Tree,
    steps: Tree,
    shared: Tree,
) -> Tree:
    history = history_of(*rows)

    def at(step: tuple[Array, Present]) -> Tree:
        start, present = step
        window = jax.tree.map(lambda series: lax.dynamic_slice_in_dim(series, start, width), history)
        return function(shared, window, present)

    return lax.map(at, steps, batch_size=at_once if at_once > 1 else None)


def _hours_at_once(hours: int, cells: int) -> int:
    return even_block(
        hours, 1 if jax.default_backend() == "cpu" else ACCELERATOR_WINDOW_CELLS // max(cells, 1)
    )


def map_history(
    function: Callable[[Tree, History, Present], Tree],
    shared: Tree,
    fleet: Fleet,
    hours: np.ndarray,
    width: int,
    effort: Effort = "full",
) -> Any:
    """Stacks `function(shared, history, present)` over the ascending `hours`.

    Args:
        function: Decides one hour. It must be hashable, since it keys the compiled code.
        shared: Arrays that every hour gets, such as a model's parameters.
        width: The hours of each history window.
        effort: How hard the compiler works.
    """
    # Blocks of one length share one compilation, whatever the number of hours.
    length = HOURS_PER_DAY if len(hours) > 1 else 1
    at_once, present = _hours_at_once(length, width * len(fleet.live)), present_of(fleet, hours)
    fleet, hours = fleet.without_gaps(hours)
    start, stop = hours[0] - width, hours[-1] + length - 1
    cpu, live, vcpus, mem, net_kbps, fine_cpu = jax.tree.map(
        lambda series: time_major(series, start, stop),
        (fleet.cpu, fleet.live, fleet.vcpus, fleet.mem, fleet.net_kbps, fleet.fine_cpu),
    )

    def block(own: np.ndarray) -> Tree:
        padded, first = np.pad(own, (0, length - len(own)), mode="edge"), hours[own[0]]
        span = slice(first - width - start, max(hours[own[-1]], first + length - 1) - start)
        series = (each[span] for each in (cpu, live, vcpus, mem, net_kbps))
        rows = (*series, fleet.service, fleet.cluster, None if fine_cpu is None else fine_cpu[span])
        steps = (hours[padded] - first).astype(np.int32), Present(*(field[padded] for field in present))
        return jax.device_get(_map_block(function, width, at_once, effort, rows, steps, shared))

    def in_turn(own: np.ndarray) -> Tree:
        with _SPARE_BLOCKS:
            return block(own)

    first, *rest = np.split(np.arange(len(hours)), range(length, len(hours), length))
    # The first may compile, and should keep no other from its turn meanwhile.
    parts = [block(first), *(in_threads(in_turn, rest) if one_cpu_device() else map(block, rest))]
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[: len(hours)], *parts)
