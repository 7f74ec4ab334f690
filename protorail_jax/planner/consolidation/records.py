"""What the search is given: a cluster's VMs, its hosts and the goal."""

from typing import NamedTuple

import numpy as np


class Vms(NamedTuple):
    """[V] each."""

    name: np.ndarray
    vcpus: np.ndarray
    memory_gb: np.ndarray
    held_gb: np.ndarray  # the most that it was seen to use, or its reservation if that is more
    reserved_cores: np.ndarray
    host: np.ndarray  # today's; -1 for none
    runs: np.ndarray  # false for a VM that takes no room, such as a template
    movable: np.ndarray
    anti_affinity: np.ndarray  # a tuple of group names for each
    affinity: np.ndarray
    allowed_hosts: np.ndarray  # a tuple of host names for each, or None for any host


class HostTable(NamedTuple):
    """[H] each. Cores, here and in the VMs' use, are those of a host of speed 1."""

    name: np.ndarray
    cpus: np.ndarray  # its threads, and so the most vCPUs that one VM may have
    capacity: np.ndarray  # cores, with what second threads add
    reservable: np.ndarray  # cores, without them
    memory_gb: np.ndarray
    tier_gb: np.ndarray  # slower memory or swap behind its RAM
    usable: np.ndarray  # in service
    stays: np.ndarray  # is not to be freed, since more may be on it than is known
    cost: np.ndarray  # of keeping it; 1 where costs are not known
    own_memory_gb: np.ndarray  # that the host itself and its agents take
    own_cores: np.ndarray  # [H, N, W] likewise

    def take(self, rows: np.ndarray) -> "HostTable":
        return HostTable._make(field[rows] for field in self)


class Goal(NamedTuple):
    risk: float
    hot_threshold: float
    memory_headroom: float
    spare_hosts: int
    failover_risk: float
    growth: float = 0.0
    memory_risk: float | None = None  # that a host runs out on a day; None counts memory by size
    frees: bool = True  # false keeps every host, and makes only the moves that rules and risks need


class MemoryUse(NamedTuple):
    """[V, D] GiB on each of D past days, at most each VM's size."""

    held_gb: np.ndarray
    in_ram_gb: np.ndarray  # the part of it that a tier or swap could not take
