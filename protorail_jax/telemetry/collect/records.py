"""What every platform's reader gives, and how that becomes the rows of hosts.csv and vms.csv."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import pandas as pd

from protorail_jax.core.notices import Cause, Notice
from protorail_jax.core.progress import Progress
from protorail_jax.core.text import listed

HISTORY_SECONDS = 28 * 86400  # a plan reads three weeks, and its evidence one more


@dataclasses.dataclass
class Host:
    """A row of hosts.csv. Sizes are None where the platform does not know them."""

    host: str
    cores: float | None = None  # physical
    threads_per_core: int | None = None
    sockets: int | None = None
    core_mhz: float | None = None
    memory_gb: float | None = None
    server: str = ""
    datacenter: str = ""
    cluster: str = ""  # empty for a host on its own
    zone: str = ""
    state: str = "up"  # or down, maintenance or quarantine
    cpu_usage_percent: float | None = None


@dataclasses.dataclass
class Vm:
    """A row of vms.csv, before its ties to hosts are combined."""

    vm_id: str
    unique_id: str
    host: str
    vcpus: float | None
    memory_gb: float | None
    state: str  # running, stopped, suspended or paused
    role: str = ""  # or agent, template or placeholder
    tied_by: str = ""  # why it cannot migrate; empty if it can
    creation_mark: str = ""  # tells VMs apart where the platform gives an id out again; empty if unknown
    reserved_mhz: float | None = None
    reserved_cores: float | None = None
    reserved_memory_gb: float | None = None
    anti_affinity: list[str] = dataclasses.field(default_factory=list)
    affinity: list[str] = dataclasses.field(default_factory=list)
    must_run_on: list[set[str]] = dataclasses.field(default_factory=list)  # hosts, for each requirement
    should_run_on: list[set[str]] = dataclasses.field(default_factory=list)  # likewise, for each preference

    def __post_init__(self) -> None:
        self.vm_id = self.vm_id.strip() or self.unique_id  # as every reader of the tables will see it

    def needs(self, reached_by: Iterable[str]) -> None:
        """Notes a datastore or a network. One that its own host lacks is plainly not needed to run."""
        if self.host in (hosts := set(reached_by)):
            self.must_run_on.append(hosts)


class Inventory(NamedTuple):
    identity: str  # of the vCenter, cluster or cloud, whatever address it was reached at
    hosts: list[Host]
    vms: list[Vm]


class Platform(Protocol):
    notices: list[Notice]  # what could not be read

    def inventory(self, progress: Progress) -> Inventory: ...

    def usage(self, since: Mapping[str, int], progress: Progress) -> Iterator[pd.DataFrame]:
        """Samples of the inventory's VMs, from about the second that `since` has for each `history_id`.

        The columns are `unique_id` (a `history_id`), `seconds` (the sample's start, since 1970),
        `sample_minutes` (its length), and any of the measures of `history.SCHEMA`. Sizes and hosts default
        to today's.
        """


def unread(what: str, names: list[str], cause: Cause | None = None) -> list[Notice]:
    """A notice that names a few of `names`, if there are any."""
    return [Notice(f"Could not read {what}: {listed(sorted(names), 5)}.", cause)] if names else []


def tables(inventory: Inventory) -> tuple[pd.DataFrame, pd.DataFrame]:
    """hosts.csv and vms.csv. VMs that may run on the same part of a cluster share a group of hosts."""
    clusters: dict[object, set[str]] = collections.defaultdict(set)
    peers: dict[str, set[str]] = {}  # by host: the hosts of its cluster and zone that are not down
    for host in inventory.hosts:
        peers[host.host] = clusters[host.datacenter, host.cluster or (host.host,), host.zone]
        peers[host.host] |= {host.host} if host.state != "down" else set()
    names = collections.Counter(vm.vm_id for vm in inventory.vms)
    groups: dict[frozenset[str], str] = {}
    rows = []
    for vm in sorted(inventory.vms, key=lambda vm: (vm.vm_id, vm.unique_id)):
        allowed, tied_by = _allowed(vm, peers.get(vm.host, set()))
        row = {name: value for name, value in vars(vm).items() if not name.endswith("_run_on")}
        row["vm_id"] = vm.vm_id if names[vm.vm_id] == 1 else longer_id(vm.vm_id, vm.unique_id)
        row |= {rule: ";".join(map(_group_name, row[rule])) for rule in ("anti_affinity", "affinity")}
        group = groups.setdefault(allowed, f"host-set-{len(groups) + 1}") if allowed else ""
        rows.append(row | {"tied_by": tied_by, "movable": "no" if tied_by else "yes", "allowed_hosts": group})
    hosts = [
        vars(host) | {"groups": ";".join(name for members, name in groups.items() if host.host in members)}
        for host in sorted(inventory.hosts, key=lambda host: host.host)
    ]
    return pd.DataFrame(hosts), pd.DataFrame(rows)


def longer_id(name: str, unique_id: str) -> str:
    return f"{name} ({unique_id})"


def history_id(unique_id: str, creation_mark: str) -> str:
    """What a VM's samples are stored under. No other VM ever has it."""
    return f"{unique_id}@{creation_mark}" if creation_mark else unique_id


def _group_name(name: str) -> str:
    """Without the two marks that separate groups."""
    return name.replace("%", "%25").replace(",", "%2C").replace(";", "%3B")


def _allowed(vm: Vm, peers: set[str]) -> tuple[frozenset[str], str]:
    """The hosts that the VM may run on, or none if it may run on all its `peers`; and what ties it."""
    allowed, tied_by = peers.intersection(*vm.must_run_on), vm.tied_by
    if vm.host not in peers:  # its host is down, so the plan has to find it another
        if vm.host and vm.must_run_on and not allowed:
            return frozenset({vm.host}), "no host that is up can run it"
        return frozenset(() if allowed == peers else allowed), ""
    if vm.must_run_on and not allowed:
        allowed, tied_by = {vm.host}, tied_by or "no host meets all its rules"
    if allowed == {vm.host} != peers:
        tied_by = tied_by or "no other host can run it"
    if vm.should_run_on:
        # The platform undoes a move away from the preferred hosts, but leaves them when they fail.
        if len(preferred := allowed.intersection(*vm.should_run_on)) > 1:
            allowed = preferred | (allowed & {vm.host})
        else:
            tied_by = tied_by or "a rule that prefers one host"
    return frozenset(() if allowed == peers else allowed), tied_by
