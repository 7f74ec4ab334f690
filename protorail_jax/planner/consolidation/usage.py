"""The planner's scenarios, pressure and risk for any number of VMs and hosts, from few compiled shapes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.fleet import Fleet
from protorail_jax.planner import risk
from protorail_jax.planner.replaying import WINDOW_HOURS, coarser
from protorail_jax.planner.scenarios import Scenarios, scenarios_of
from protorail_jax.planner.tuning import Tuning

TUNING = Tuning()
_VMS_A_CALL, _HOSTS_A_CALL = 128, 8


def _in_blocks(function: Callable[..., Array], size: int, *arrays: np.ndarray) -> np.ndarray:
    """A function that treats rows separately, called on `size` rows at a time."""
    rows = len(arrays[0])
    blocks = (np.arange(first, first + size).clip(max=rows - 1) for first in range(0, rows, size))
    return np.concatenate([function(*(array[block] for array in arrays)) for block in blocks])[:rows]


@jax.jit
def _cores(cpu: Array, live: Array, vcpus: Array) -> Array:
    return scenarios_of(cpu, live, vcpus).cores.swapaxes(1, 2)


@jax.jit
def _pressure(cpu: Array, live: Array, vcpus: Array, age: Array, theta: Array) -> Array:
    return risk.pressure(scenarios_of(cpu, live, vcpus)._replace(age=age), theta, TUNING)


@jax.jit
def _odds(peaks: Array, line: Array, age: Array) -> Array:
    return risk.hot_odds(Scenarios(peaks, age, top=line), peaks, line)  # it reads only the scenarios' ages


@jax.jit
def _weights(cpu: Array, age: Array) -> Array:
    return risk.slot_weights(Scenarios(cpu, age), TUNING)


class Usage(NamedTuple):
    """What a cluster's VMs may use, from the W hours before the plan."""

    cores: np.ndarray  # [V, N, W] the scenarios
    age: np.ndarray  # [W]
    coarse: np.ndarray  # [V, W, fewer slots] shares, which guide the moves
    live: np.ndarray  # [V, W]
    vcpus: np.ndarray  # [V] times the speed that the shares are of

    def take(self, vms: np.ndarray) -> "Usage":
        """Of the VMs in a [V] mask."""
        if vms.all():
            return self
        return Usage(self.cores[vms], self.age, self.coarse[vms], self.live[vms], self.vcpus[vms])

    def as_scenarios(self, cores: np.ndarray) -> np.ndarray:
        """[H, K] from [H, N, W] `cores`, in the longer slots that guide the moves."""
        peaks = cores.reshape(len(cores), self.coarse.shape[2], -1, cores.shape[2]).max(axis=2)
        return peaks.swapaxes(1, 2).reshape(len(cores), -1)

    def pressure(self, theta: float) -> np.ndarray:
        """[V, K]"""
        return _in_blocks(
            lambda *block: _pressure(*block, self.age, np.float32(theta)),
            _VMS_A_CALL,
            *(self.coarse, self.live, self.vcpus),
        ).astype(float)

    def weights(self) -> np.ndarray:
        """[K]"""
        return np.asarray(_weights(self.coarse[:1], self.age), float)

    def odds(self, peaks: np.ndarray, line: np.ndarray) -> np.ndarray:
        """[H] the share of hot hours, for [H, W] peaks and [H] lines in cores."""
        arrays = peaks.astype(np.float32), line.astype(np.float32)
        return _in_blocks(lambda *block: _odds(*block, self.age), _HOSTS_A_CALL, *arrays).astype(float)


def window(series: np.ndarray, rows: np.ndarray, end: int, hours: int = WINDOW_HOURS) -> np.ndarray:
    """[V, hours, ...] of a fleet's series before the hour `end`; zeros before its start and for row -1."""
    cut = np.zeros((len(rows), hours, *series.shape[2:]), series.dtype)
    cut[rows >= 0, max(hours - end, 0) :] = series[rows[rows >= 0], max(end - hours, 0) : end]
    return cut


def shares_of(fleet: Fleet) -> np.ndarray:
    """[V, T, N]"""
    return fleet.cpu[..., None] if fleet.fine_cpu is None else fleet.fine_cpu


def usage_of(
    fleet: Fleet,
    rows: np.ndarray,
    end: int,
    vcpus: np.ndarray,
    speed: np.ndarray,
    least_share: np.ndarray,
    extra: Numeric = 0.0,
    lender: np.ndarray | None = None,
) -> Usage:
    """What VMs may use, from their history.

    Args:
        fleet: the telemetry.
        rows: [V] each VM's row in it, or -1 for one that has no history.
        end: the hour of the plan. Only earlier ones are read.
        vcpus: [V] today's sizes; 0 for a VM that takes no CPU.
        speed: [V, W] that of the host on which each hour was measured.
        least_share: [V] of its vCPUs, below which a VM is never taken to be.
        extra: as in Beliefs.
        lender: [V, W] the VM whose use each takes in that hour, or -1.
    """
    cpu, live = window(shares_of(fleet), rows, end), window(fleet.live, rows, end)
    age = np.where(live.any(axis=0) | ~live.any(), np.arange(WINDOW_HOURS, 0, -1), np.inf)
    # A VM that was shrunk still needs the cores that it used, up to its new size.
    cpu *= (window(fleet.vcpus, rows, end) / vcpus.clip(1e-3)[:, None]).clip(1)[..., None]
    if lender is not None:
        vm, hour = np.nonzero(lender >= 0)
        cpu[vm, hour], live[vm, hour] = cpu[lender[vm, hour], hour], live[lender[vm, hour], hour]
    np.maximum(cpu, least_share[:, None, None], out=cpu, casting="same_kind")
    cpu += np.reshape(extra, (-1, 1, 1))
    cpu.clip(max=1, out=cpu)
    live[~live.any(axis=1)] = True
    fastest = (speed * live).max(axis=1)
    cpu *= (speed / fastest[:, None]).clip(max=1).astype(np.float32)[..., None]
    size = (vcpus * fastest).astype(np.float32)
    cores = _in_blocks(_cores, _VMS_A_CALL, cpu, live, size)
    np.maximum(cores, (least_share * size)[:, None, None], out=cores, casting="same_kind")
    return Usage(cores, age.astype(np.float32), np.asarray(coarser(cpu, WINDOW_HOURS)), live, size)


def totals(values: np.ndarray, host: np.ndarray, hosts: int) -> np.ndarray:
    """[H, ...] the sums of [V, ...] `values` over the VMs of each host."""
    return np.stack([values[host == each].sum(axis=0) for each in range(hosts)])
