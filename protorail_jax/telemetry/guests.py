"""What a platform's exporter says of its guests at the end of the data, beside their usage."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from protorail_jax.core.fleet import HOURS_PER_DAY


class Guest(NamedTuple):
    name: str  # as in its series; its vm_id, once the data is read
    cluster: str
    place: str  # within which the name is unique, and whose exporter lists all its guests
    host: str
    hour: int  # since 1970 UTC, when this held
    state: str  # "running", "stopped", "template" or "gone"
    movable: bool = True
    vcpus: float = 0.0  # 0 where unknown
    memory_gb: float = 0.0
    unique_id: str = ""


def by_vm_id(
    listed: Iterable[Guest], vm_of: Mapping[Any, str], hosts: dict[str, str], last_hour: int
) -> dict[str, Guest]:
    """The last day's guests under their final ids, and as "gone" the VMs that their exporter has dropped.

    Args:
        listed: the guests as the readers found them.
        vm_of: the VM of each series, by its name, cluster and place.
        hosts: each VM's last host.
        last_hour: of the data.
    """
    guests: dict[str, Guest] = {}
    recent = sorted(
        (each for each in listed if abs(each.hour - last_hour) < HOURS_PER_DAY), key=lambda g: g.hour
    )
    known, owners = set(vm_of.values()), dict[str, tuple[str, ...]]()
    for guest in recent:
        if (vm_id := vm_of.get(guest[:3])) is None:  # it never ran, and may share its name with one that did
            vm_id = guest.name.removesuffix(f" ({guest.unique_id})")
            if vm_id in known or owners.setdefault(vm_id, guest[:3]) != guest[:3]:
                vm_id = f"{guest.cluster or guest.place or guest.host}/{vm_id}"
        guests[vm_id] = guest._replace(name=vm_id)
    # Nova's guests are named by their id and have no place, but their host's exporter lists them all.
    reporting = {guest.place or guest.host * bool(guest.unique_id) for guest in recent} - {""}
    whole_clusters = reporting - set(hosts.values())
    for (_, cluster, place), vm_id in vm_of.items():
        host = hosts.get(vm_id, "")
        if vm_id not in guests and (host in reporting or place in whole_clusters):
            guests[vm_id] = Guest(vm_id, cluster, "", host, last_hour, "gone")
    return guests
