"""How the labels of each exporter's series name a VM."""

import collections
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from protorail_jax.core.errors import InputError

_HANDOVER_SECONDS = 2 * 3600  # for which a VM that moves, or whose labels change, may have two series

Labels = dict[str, str]
Known = dict[tuple[str, ...], Labels]  # (info metric, *its key labels' values) -> its labels


class Identity(NamedTuple):
    vm_id: str
    service: str | None = None
    cluster: str | None = None
    host: str | None = None
    place: str | None = None  # as in Samples
    unique_id: str | None = None


class Info(NamedTuple):
    """A metric whose labels describe a VM. It is joined here, as duplicates make a join in PromQL fail."""

    metric: str
    keys: tuple[str, ...]
    facts: tuple[str, ...]

    def key(self, labels: Labels) -> tuple[str, ...]:
        return (self.metric, labels.get("cluster", ""), *(labels.get(name, "") for name in self.keys))

    def of(self, labels: Labels, known: Known) -> Labels:
        """An info without an instance holds for all."""
        return known.get(self.key(labels)) or known.get(self.key(labels | {"instance": ""}), {})


OPENSTACK = Info("libvirt_domain_openstack_info", ("instance", "domain"), ("project_name", "instance_id"))
PROXMOX_GUEST = Info("pve_guest_info", ("instance", "id"), ("tags",))
PROXMOX_CLUSTER = Info("pve_cluster_info", ("instance",), ("id",))
_OWNER = ("owner_kind", "owner_name")
OWNERS = {
    "Pod": Info("kube_pod_owner", ("namespace", "pod"), _OWNER),
    "ReplicaSet": Info("kube_replicaset_owner", ("namespace", "replicaset"), _OWNER),
    "ReplicationController": Info(
        "kube_replicationcontroller_owner", ("namespace", "replicationcontroller"), _OWNER
    ),
    "Job": Info("kube_job_owner", ("namespace", "job_name"), _OWNER),
}
# Without honor_labels, the scraper's own labels take these names, and the exporter's get a prefix.
EXPORTED = ("namespace", "pod", "container")


def as_exported(labels: Labels) -> Labels:
    return labels | {name: labels[f"exported_{name}"] for name in EXPORTED if f"exported_{name}" in labels}


def _machine(labels: Labels) -> str | None:
    return re.sub(r":\d+$", "", labels.get("instance", "")) or None


def libvirt_domain(labels: Labels, known: Known) -> Identity:
    nova, host = OPENSTACK.of(labels, known), _machine(labels)
    # A domain's name is unique on its host only, but Nova's id follows the VM.
    uuid = nova.get("instance_id") or None
    return Identity(
        labels.get("domain", ""), nova.get("project_name"), labels.get("cluster"), host, host, uuid
    )


def proxmox_guest(labels: Labels, known: Known) -> Identity:
    """Each node of a cluster reports all of its guests."""
    cluster = PROXMOX_CLUSTER.of(labels, known).get("id", "").removeprefix("cluster/")
    tags, place = PROXMOX_GUEST.of(labels, known).get("tags"), cluster or _machine(labels)
    return Identity(
        labels.get("id", ""), tags, labels.get("cluster") or cluster or None, labels.get("node"), place
    )


def virtual_machine(labels: Labels, _: Known) -> Identity:
    namespace, node = labels.get("namespace", ""), labels.get("node")
    return Identity(f"{namespace}/{labels.get('name', '')}", namespace, labels.get("cluster"), node, node)


def workload(labels: Labels, known: Known) -> Identity:
    """Pods come and go, so a container is named by the object that owns its template."""
    namespace, kind, name = labels.get("namespace", ""), "Pod", labels.get("pod", "")
    for child, info in OWNERS.items():
        owner = info.of(labels | {info.keys[1]: name}, known) if kind == child else {}
        if owner.get("owner_kind", "<none>") not in ("<none>", "Node"):
            kind, name = owner["owner_kind"], owner.get("owner_name", "")
    vm_id = f"{namespace}/{kind}/{name}/{labels.get('container', '')}"
    return Identity(vm_id, f"{namespace}/{name}", labels.get("cluster"))


def by_own_labels(labels: Labels, id_labels: tuple[str, ...]) -> Identity:
    own = [name for name in labels if name not in ("__name__", "service", "cluster")]
    names = id_labels or (own if len(own) == 1 else ())
    if not names or not set(names) <= set(labels):
        raise InputError(f"Say with --id_labels which labels name a VM; a series has {sorted(labels)}.")
    place = None if "instance" in names else _machine(labels)
    vm_id = "/".join(labels[name] for name in names)
    return Identity(vm_id, labels.get("service"), labels.get("cluster"), place=place)


def check_own_labels(
    answer: Iterable[tuple[Labels, np.ndarray, np.ndarray]], id_labels: tuple[str, ...]
) -> None:
    """Refuses series, as labels, seconds and values, that run side by side and would be read as one VM."""
    by_identity = collections.defaultdict(list)
    for series in answer:
        by_identity[by_own_labels(series[0], id_labels)._replace(service=None)].append(series)
    for identity, rivals in by_identity.items():
        for (labels, seconds, values), (other_labels, other_seconds, others) in itertools.combinations(
            rivals, 2
        ):
            shared, own, theirs = np.intersect1d(seconds, other_seconds, return_indices=True)
            if not len(shared):
                continue
            lasting = np.ptp(shared) > _HANDOVER_SECONDS or len(shared) == max(len(values), len(others))
            alike = np.isclose(values[own], others[theirs], rtol=0.1, atol=0, equal_nan=True)
            busy = (values[own] != 0) | (others[theirs] != 0)  # any two VMs are alike while both are idle
            differing = sorted({name for name, _ in labels.items() ^ other_labels.items()})
            if lasting and differing and 2 * alike[busy].sum() < busy.sum():
                raise InputError(
                    f"Several series are named {identity.vm_id!r} at the same time, and differ in "
                    f"{', '.join(differing)}. If they are different VMs, add that to --id_labels; if they "
                    "are parts of one, sum them in the query."
                )
