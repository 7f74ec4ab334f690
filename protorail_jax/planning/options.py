"""The flags of `plan`."""

import dataclasses
import re

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options, option, shared
from protorail_jax.settings import RiskOptions, SiteOptions

PLATFORMS = ("openstack", "proxmox", "vsphere", "kubevirt")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    """Hosts and goal."""

    estate: str | None = option(
        None, "The folder of `protorail collect`, for --data, --inventory and --hosts"
    )
    hosts: str | None = option(
        None, "A table of host, cores and memory_gb, or RVTools' export. Without it, a new cluster is sized"
    )
    risk: float = shared(RiskOptions, "risk")
    spare_hosts: int = option(1, "So many hosts of each cluster may fail at once", at_least=0, at_most=16)
    failover_risk: float = option(
        0.01, "The share of their hours in which the survivors may then be overloaded", above=0, at_most=1
    )
    max_moves: int | None = option(None, "Make only so many moves, the most valuable ones", at_least=0)
    growth: float = option(0.0, "Leave room for this much more load; 0.2 is 20%", at_least=0, at_most=4)
    memory_headroom: float = option(
        0.1, "The share of a host's memory to keep free; below 0 overcommits it", at_least=-4, below=1
    )
    hot_threshold: float = shared(SiteOptions, "hot_threshold")
    thread_gain: float = option(0.25, "What a core's second thread adds to it", at_least=0, at_most=1)
    stopped: str = option(
        "ignore", "Whether to keep room for VMs that were off throughout", choices=("ignore", "reserve")
    )
    host_cores: float = shared(SiteOptions, "host_cores", help="Physical cores of a new cluster's host")
    host_memory_gb: float = shared(SiteOptions, "host_memory_gb", help="GiB of a new cluster's host")
    format: str | None = option(None, "Write the scripts for this platform only", choices=PLATFORMS)

    @property
    def sizes_a_host(self) -> bool:
        return (self.host_cores, self.host_memory_gb) != (PlanOptions.host_cores, PlanOptions.host_memory_gb)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhatIfOptions(Options):
    """What-ifs."""

    host_types: str | None = option(None, "A table like --hosts, with a row for each kind of host to compare")
    new_vm: str | None = option(
        None, "Count how many more VMs of this size fit: 4x16 is 4 vCPUs and 16 GiB. Unset is the median VM"
    )

    def new_vm_size(self) -> tuple[float, float] | None:
        if self.new_vm is None:
            return None
        size = re.fullmatch(r"(\d+(?:\.\d+)?)\s*[x×]\s*(\d+(?:\.\d+)?)", str(self.new_vm).strip().lower())
        if not size or not float(size[1]):
            raise InputError(f"--new_vm={self.new_vm} is no size; give vCPUs and GiB, such as 4x16.")
        return float(size[1]), float(size[2])

    def __post_init__(self) -> None:
        super().__post_init__()
        self.new_vm_size()
