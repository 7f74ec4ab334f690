"""The flags of `plan`."""

import dataclasses
import re

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options, option, shared
from protorail_jax.settings import RiskOptions, SiteOptions

PLATFORMS = ("openstack", "proxmox", "vsphere", "kubevirt")
MOST_GROWTH = 4
GOALS = ("hosts", "cores", "cost", "mend", "patch")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    """Hosts and goal."""

    estate: str | None = option(
        None, "The folder of `protorail collect`, for --data, --inventory and --hosts"
    )
    hosts: str | None = option(
        None, "A table of host, cores and memory_gb, or RVTools' export. Without it, a new cluster is sized"
    )
    goal: str | None = option(
        None,
        "The fewest hosts or licensed cores, the least cost, only what rules and risks need (mend), or a "
        "round of maintenance (patch). Unset is cost where every host has one, and else hosts",
        choices=GOALS,
    )
    risk: float = shared(RiskOptions, "risk")
    spare_hosts: int = option(1, "So many hosts of each cluster may fail at once", at_least=0, at_most=16)
    failover_risk: float = option(
        0.01, "The share of their hours in which the survivors may then be overloaded", above=0, at_most=1
    )
    max_moves: int | None = option(None, "Make only so many moves, the most valuable ones", at_least=0)
    growth: float = option(
        0.0, "Leave room for this much more load; 0.2 is 20%", at_least=0, at_most=MOST_GROWTH
    )
    memory: str = option(
        "provisioned", "Count each VM's memory by its size, or by its use", choices=("provisioned", "used")
    )
    memory_risk: float = option(
        1e-4, "With --memory=used, the odds that a host runs out of memory on a day", above=0, at_most=0.01
    )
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
    resize: str | None = option(
        None, "Plan as if the VMs had the vcpus and memory_gb of this table, or those that are `advised`"
    )
    checkpoint: str | None = option(None, "A model, by whose kinds new VMs borrow the use of VMs like them")
    previous: str | None = option(None, "The folder of the last plan, to tell how it has held")
    licence_per_core: float = option(0.0, "What a licensed core costs a year", at_least=0)
    socket_minimum: int = option(16, "The fewest cores that are licensed for a socket", at_least=0)
    kwh_price: float = option(0.0, "What a kWh costs, cooling included", at_least=0)
    format: str | None = option(None, "Write the scripts for this platform only", choices=PLATFORMS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory == "used" and self.memory_headroom < 0:
            raise InputError("--memory=used overcommits by itself; leave out the negative --memory_headroom.")
        if self.goal == "patch" and self.max_moves is not None:
            raise InputError("--goal=patch must empty every host; leave out --max_moves.")

    @property
    def frees(self) -> bool:
        return self.goal not in ("mend", "patch")

    @property
    def sizes_a_host(self) -> bool:
        return (self.host_cores, self.host_memory_gb) != (PlanOptions.host_cores, PlanOptions.host_memory_gb)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhatIfOptions(Options):
    """What-ifs."""

    host_types: str | None = option(None, "A table like --hosts, with a row for each kind of host to compare")
    years: int = option(5, "Over which the --host_types are bought and run", at_least=1, at_most=10)
    yearly_growth: float = option(0.1, "Of the load, in those years; 0.1 is 10%", at_least=0)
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
        if self.host_types and (1 + self.yearly_growth) ** self.years > 1 + MOST_GROWTH:
            raise InputError(
                f"--yearly_growth={self.yearly_growth:g} over --years={self.years} is more than "
                f"{1 + MOST_GROWTH} times today's load; lower one of them."
            )
