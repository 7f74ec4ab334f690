"""Fleets are padded to a few sizes, since each size is compiled apart."""

import numpy as np

from protorail_jax.core.fleet import Fleet


def round_size(vms: int) -> int:
    """Rounds up to a multiple of 32, and to one of four sizes in each doubling."""
    return vms + -vms % max((1 << vms.bit_length()) // 8, 32)


def staggered(vms: int) -> int:
    """A number of VMs whose rows are not whole KiB. Those share cache lines, which costs a third."""
    return vms + 16 * (vms % 256 == 0)


def padded_fleet(fleet: Fleet, members: np.ndarray, vms: int) -> Fleet:
    """The members' fleet, filled up to `vms` with VMs that never run."""
    padded = fleet.select(np.pad(members, (0, vms - len(members)), mode="edge"))
    for series in padded:
        if np.ndim(series) >= 2:
            series[len(members) :] = 0
    return padded
