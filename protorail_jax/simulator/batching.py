"""How much one call replays: which clusters share it, at what padded size, and on how many lanes."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from protorail_jax.core.devices import cores, even_block, one_cpu_device
from protorail_jax.core.padding import round_size

# On a CPU a call's state should stay in the cache. An accelerator needs all the work that memory holds.
CPU_LANES = 11  # a seed has 20 or 21, so two threads get even shares
KERNEL_LANES = 32  # they share each hour's data, and three seeds' lanes make two calls
CPU_FEWEST_PLANNED_LANES = 4  # in a thread; fewer take less time than their scenarios
CPU_BATCH_VMS = 256
CPU_LARGEST_BATCHED = 64  # larger clusters fill the vectors alone, and vmap only slows them
ACCELERATOR_LANES = 256
ACCELERATOR_BATCH_BYTES = 2**30  # for one policy
ACCELERATOR_POLICIES = 12
_LANE_WORDS = 20  # that a VM takes in each lane, roughly
# Compiling the forecasts and the replay for one more size takes about as long as replaying so many VMs.
CPU_VMS_A_COMPILATION = 1000
ACCELERATOR_VMS_A_COMPILATION = 10_000


class Call(NamedTuple):
    """The clusters of one call."""

    clusters: np.ndarray  # their indices
    vms: int  # that each is padded to
    width: int  # C of the call, which copies of the last cluster fill


def padded_sizes(sizes: Sequence[int]) -> np.ndarray:
    """[C] round sizes. Clusters take the next larger one in use where that costs less than compiling."""
    most_spare = CPU_VMS_A_COMPILATION if jax.default_backend() == "cpu" else ACCELERATOR_VMS_A_COMPILATION
    rounded = [round_size(size) for size in sizes]
    padded: dict[int, int] = {}
    larger = max(rounded)
    for size, count in sorted(collections.Counter(rounded).items(), reverse=True):
        if count * (larger - size) > most_spare:
            larger = size
        padded[size] = larger
    return np.array([padded[size] for size in rounded])


def most_clusters(vms: int, hours: int, seeds: int) -> int:
    """How many clusters of this padded size one call may hold."""
    if jax.default_backend() == "cpu":
        return CPU_BATCH_VMS // vms if vms <= CPU_LARGEST_BATCHED else 1
    # Words for a VM: queues and rates by seed, and at most 23 others, in each hour; then the lanes.
    words = hours * (4 * seeds + 23) + _LANE_WORDS * min(21 * seeds, ACCELERATOR_LANES)
    return max(ACCELERATOR_BATCH_BYTES // (4 * words * vms), 1)


def plan_batches(sizes: Sequence[int], hours: int, seeds: int) -> list[Call]:
    """Deals clusters of these sizes into calls. All calls for one padded size have one shape."""
    if len(sizes) == 1:
        return [Call(np.arange(1), sizes[0], 1)]
    # Clusters of like size have queues of like length, and a call waits for its longest.
    padded, by_size, plans = padded_sizes(sizes), np.argsort(sizes, kind="stable"), []
    for vms in map(int, np.unique(padded)):
        alike = by_size[padded[by_size] == vms]
        calls = np.array_split(alike, -(-len(alike) // most_clusters(vms, hours, seeds)))
        plans += [Call(clusters, vms, len(calls[0])) for clusters in calls]
    return plans


def policies_a_call() -> int:
    return 1 if jax.default_backend() == "cpu" else ACCELERATOR_POLICIES


def hours_a_step(hours: int, cells: int) -> int:
    """How many independent hours are replayed side by side. `cells` are a policy's VMs in all its lanes."""
    on_cpu = jax.default_backend() == "cpu"
    return even_block(hours, 1 if on_cpu else ACCELERATOR_BATCH_BYTES // (4 * _LANE_WORDS * cells))


def planned_seeds_a_call(lanes: int) -> int:
    """How many seeds one planned replay takes, if each has this many `lanes`."""
    return 1 if jax.default_backend() == "cpu" else max(ACCELERATOR_LANES // lanes, 1)


def planned_shares_a_seed(seed: np.ndarray) -> int:
    """How many threads share a seed's lanes, given each lane's [L] `seed`. Each makes its own scenarios."""
    threads = min(cores(), len(seed) // CPU_FEWEST_PLANNED_LANES) if one_cpu_device() else 1
    return max(threads // len(set(seed)), 1)


def lanes_and_calls(lanes: int, in_kernel: bool, keep_placements: bool) -> tuple[int, int]:
    """A call's width, at which calibration and the test mostly compile once, and the number of calls."""
    if in_kernel:  # it skips spare lanes and keeps one lane's placements, so one compilation serves all
        even_shares = -(-lanes // (KERNEL_LANES * cores())) * cores()
        return KERNEL_LANES, lanes if keep_placements else min(even_shares, lanes)
    if keep_placements:
        return lanes, 1
    most, step = (CPU_LANES, CPU_LANES) if jax.default_backend() == "cpu" else (ACCELERATOR_LANES, 32)
    devices = jax.local_device_count()
    calls = -(-lanes // (most * devices))
    width = -(-lanes // (calls * step * devices)) * step * devices
    return width, -(-lanes // width)
