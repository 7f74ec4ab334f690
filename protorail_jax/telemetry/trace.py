"""A fleet with its names and its place in time."""

import dataclasses
import hashlib

import numpy as np
from numpy.typing import ArrayLike

from protorail_jax.core.fleet import Fleet
from protorail_jax.telemetry import slots
from protorail_jax.telemetry.guests import Guest


@dataclasses.dataclass(frozen=True)
class Trace:
    """A `fleet` of arrays with the names of its VMs, which are sorted by id."""

    fleet: Fleet
    vm_ids: tuple[str, ...]
    start: np.datetime64  # of hour 0, UTC, in hours
    source: str  # where the data came from, fit to show: never holds a credential
    services: tuple[str, ...] = ()
    clusters: tuple[str, ...] = ()
    synthetic: bool = False
    hosts: tuple[str, ...] = ()  # each VM's latest host, "" where unknown; empty if no VM has one
    replicas: np.ndarray | None = None  # [V, T] int32, running copies of each container; None if never over 1
    listed_as: dict[str, str] = dataclasses.field(
        default_factory=dict
    )  # the inventory's id -> ours, if not equal
    container_of: dict[str, str] = dataclasses.field(default_factory=dict)  # by id, after `by_replica`
    # [V, T] the host on which each hour was measured, as an index into `host_names`; -1 where unknown
    measured_on: np.ndarray | None = None
    host_names: tuple[str, ...] = ()
    guests: dict[str, Guest] = dataclasses.field(default_factory=dict)  # by id, also those that never ran
    core_mhz: float | None = None  # the speed that the shares are of, if the usage was given in MHz
    mem_active: np.ndarray | None = None  # [V, T] as `fleet.mem`, of the memory that was touched lately

    @property
    def label(self) -> str:
        """How tables, plots and pages name the data."""
        return "synthetic fleet" if self.synthetic else self.source

    def timestamps(self, hours: ArrayLike) -> np.ndarray:
        """The UTC time at which each of these `hours` of the fleet starts."""
        return (self.start + np.asarray(hours).astype("timedelta64[h]")).astype("datetime64[s]")

    def coarseness(self) -> str:
        """A sentence for a message about too few hours, if that is due to samples hours apart."""
        gaps = np.diff(self.fleet.observed_hours())
        if not len(gaps) or (apart := int(np.median(gaps))) < 2:
            return ""
        return (
            f" The samples are {apart} h apart, and only hours with a sample count: export hourly or finer."
        )

    def by_replica(self) -> "Trace":
        """What really runs: a VM for each replica, named `id#2` and so on, as busy as the busiest one."""
        if self.replicas is None:
            return self
        named = sorted(
            (f"{vm_id}#{copy + 1}" if copy else vm_id, vm, copy)
            for vm, vm_id in enumerate(self.vm_ids)
            for copy in range(self.replicas[vm].max())
        )
        vm_ids, vms, copies = zip(*named, strict=True)
        originals = np.array(vms)
        fleet = self.fleet._replace(fine_cpu=None).select(originals)
        absent = np.array(copies)[:, None] >= self.replicas[originals]
        for series in fleet:
            if np.ndim(series) == 2:
                series[absent] = 0
        if self.fleet.fine_cpu is not None:
            fleet = fleet._replace(fine_cpu=slots.unknown((len(vms), *self.fleet.fine_cpu.shape[1:])))
            for part in slots.parts(fleet.fine_cpu.shape):
                fleet.fine_cpu[part] = self.fleet.fine_cpu[originals[part]] * ~absent[part, :, None]
        hosts = tuple("" if copy else self.hosts[vm] for _, vm, copy in named) if self.hosts else ()
        container_of = {name: self.vm_ids[vm] for name, vm, _ in named}
        return dataclasses.replace(
            self,
            fleet=fleet,
            vm_ids=vm_ids,
            hosts=hosts,
            replicas=None,
            container_of=container_of,
            measured_on=None,
            mem_active=None,
        )

    def digest(self) -> str:
        """SHA-256 of the content: the same for the same telemetry in any file format."""
        digest = hashlib.sha256(repr((self.vm_ids, self.services, self.clusters, str(self.start))).encode())
        for field in (*self.fleet, self.replicas):
            if field is not None:
                digest.update(np.ascontiguousarray(field).data)
        return digest.hexdigest()
