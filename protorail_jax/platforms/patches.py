"""CPU requests as patches to Kubernetes workloads and KubeVirt VMs. Limits are never changed."""

import dataclasses
import math
import re
from decimal import Decimal
from typing import Any, NamedTuple

from protorail_jax.platforms.admission import MILLICORE, Container, Pod
from protorail_jax.platforms.manifests import Manifests, Object, Skip, dig, quantity

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_POD = ("spec", "template", "spec")
_DOMAIN = (*_POD, "domain")
_TOPOLOGY = ("sockets", "cores", "threads")
_OTHER_SIZE = "its size in --manifests is not that in the data"
API_VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "DaemonSet": "apps/v1",
    "CronJob": "batch/v1",
    "VirtualMachine": "kubevirt.io/v1",
}


class ObjectName(NamedTuple):
    kind: str
    namespace: str  # "" for the one that kubectl is set to
    name: str


class Wanted(NamedTuple):
    """A row of the rates, in cores."""

    vm_id: str
    size: Decimal
    cores: Decimal
    seen: Decimal  # the last size in the data, which for a container is its request
    restored: bool  # `size` is that of --previous
    confirmed: bool  # and a manifest once had it
    retried: tuple[str, str] | None  # on a retry, the request of the first try and the one before it


class Change(NamedTuple):
    new: str
    old: Any  # the template's own request; None if it has none


@dataclasses.dataclass
class Patch:
    """For one object, so that its pods restart once. Every VM's id is in `changes` or in `skipped`."""

    forward: Object = dataclasses.field(default_factory=dict)
    back: Object = dataclasses.field(default_factory=dict)
    changes: dict[str, Change] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    size_confirmed: dict[str, bool] = dataclasses.field(default_factory=dict)
    restarts: bool = True  # its pods roll by themselves, or the VM runs
    outage: bool = False  # all its pods stop before a new one starts


def _checked(target: ObjectName, container: str = "") -> ObjectName:
    labels = (target.namespace or "a", container or "a")
    subdomain = len(target.name) <= 253 and re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", target.name)
    if not (subdomain and all(re.fullmatch(_LABEL, label) for label in labels)):
        raise Skip("its id is no Kubernetes name; give one in the inventory's object column")
    return target


def _millicores(cores: Decimal) -> str:
    return f"{max(math.ceil(cores * 1000), 1)}m"


def _request(cpu: Any) -> Object:
    """None removes the request."""
    return {"resources": {"requests": {"cpu": cpu}}}


def _nested(path: tuple[str, ...], value: Any) -> Object:
    return {path[0]: _nested(path[1:], value) if path[1:] else value}


def _change(pod: Pod, container: Container, wanted: Wanted) -> Change:
    new = _millicores(pod.allowed(container, wanted.cores, wanted.size))
    old = container.stated
    if wanted.retried and quantity(old) == quantity(wanted.retried[0]):
        old = wanted.retried[1] or None  # the first try was applied, and its way back must stay
    if quantity(new) == (container.request if old is None else quantity(old)):
        raise Skip("its request is right already")
    return Change(new, old)


def vm_target(name: str) -> tuple[ObjectName, str]:
    """`name` is NAME or NAMESPACE/NAME."""
    return _checked(ObjectName("VirtualMachine", *["", *name.split("/")][-2:])), ""


def container_target(name: str) -> tuple[ObjectName, str]:
    """`name` is NAMESPACE/KIND/NAME/CONTAINER, or a Deployment's NAME or NAMESPACE/NAME, which gives ""."""
    parts = name.split("/")
    if len(parts) == 3:
        raise Skip("its id is not NAMESPACE/KIND/NAME/CONTAINER")
    if len(parts) < 3:
        namespace, owner = ["", *parts][-2:]
        return _checked(ObjectName("Deployment", namespace, owner), owner or "?"), ""
    namespace, kind, owner, container = parts[-4:]
    target = _checked(ObjectName(kind, namespace, owner), container or "?")
    if kind not in API_VERSIONS or kind == "VirtualMachine":
        raise Skip("it is not in a Deployment, StatefulSet, DaemonSet or CronJob")
    return target, container


def vm_patch(target: ObjectName, rows: dict[str, Wanted], manifests: Manifests | None) -> Patch:
    """A VM with no topology gets as many vCPUs as it requests, so its patch has to state the topology."""
    (wanted,) = rows.values()
    if wanted.size != int(wanted.size):
        raise Skip("its size is not a whole number of vCPUs")
    forward: Object = {"cpu": {"sockets": int(wanted.size), "cores": 1, "threads": 1}}
    back: Object = {}
    change, runs = Change(_millicores(wanted.cores), None), True
    if manifests is not None:
        vm = manifests.patchable(*target)
        cpu, resources = (dig(vm, *_DOMAIN, key) for key in ("cpu", "resources"))
        if dig(vm, "spec", "instancetype"):
            raise Skip("it has an instancetype, which forbids a CPU request")
        spec = {"containers": [{"resources": resources}]}
        if dig(cpu, "dedicatedCpuPlacement") or Pod(spec, []).guaranteed:
            raise Skip("it has dedicated or guaranteed CPUs")
        stated = [count for key in _TOPOLOGY if (count := quantity(dig(cpu, key)))]
        implied = (
            quantity(dig(resources, "limits", "cpu")) or quantity(dig(resources, "requests", "cpu")) or 1
        )
        if (math.prod(stated) if stated else math.ceil(implied)) != wanted.size:
            raise Skip(_OTHER_SIZE)
        launcher = Pod(spec, manifests.limit_rules(vm))
        (compute,) = launcher.containers
        compute.request = quantity(compute.stated) or Decimal(0)  # KubeVirt fills it in, not a LimitRange
        change, runs = _change(launcher, compute, wanted), dig(vm, "status", "printableStatus") != "Stopped"
        forward, back = ({}, {}) if stated else (forward, {"cpu": dict.fromkeys(_TOPOLOGY)})
    return Patch(
        _nested(_DOMAIN, forward | _request(change.new)),
        _nested(_DOMAIN, back | _request(change.old)),
        {wanted.vm_id: change},
        restarts=runs,
    )


def _has_its_size(request: Decimal, wanted: Wanted) -> bool | None:
    """None if the request only fits a size that an earlier patch may have lowered, and nobody confirmed."""
    if abs(request - wanted.size) < MILLICORE:
        return True
    if not (wanted.restored and 0 < request < wanted.size):
        return False
    return wanted.confirmed or (None if abs(request - wanted.seen) < MILLICORE else False)


def _check_pod(pod: Pod) -> None:
    if pod.has_own_resources:
        raise Skip("its pod has pod-level resources, which the scheduler uses in place of the containers'")
    if pod.guaranteed:
        raise Skip("its pods would lose the Guaranteed class, and any pinned CPUs with it")


def _checked_changes(
    pod: Pod, rows: dict[str, Wanted], workload: Object, manifests: Manifests, patch: Patch
) -> dict[str, Change]:
    """By container. Each is bounded given the changes before it, so the pod stays admissible throughout."""
    by_name, changes = {each.name: each for each in pod.containers}, {}
    before, lasting = pod.request, pod.lasting_request
    for name, wanted in rows.items():
        try:
            if (container := by_name.get(name)) is None:
                raise Skip(f"its {workload['kind']} has no container of that name")
            if container.role == "init":
                raise Skip("it is an init container, which runs only at the start")
            if (confirmed := _has_its_size(container.request, wanted)) is not None:
                patch.size_confirmed[wanted.vm_id] = confirmed
            if confirmed is False:
                raise Skip(_OTHER_SIZE)
            if manifests.resized_by_autoscaler(workload, name):
                raise Skip("a VerticalPodAutoscaler sets its request")
            changes[name] = _change(pod, container, wanted)
            container.request = quantity(changes[name].new) or container.request
        except Skip as why:
            patch.skipped[wanted.vm_id] = str(why)
    if pod.lasting_request < lasting and pod.request == before:
        why_not = "an init container's larger request would leave the pod's as it is"
        patch.skipped |= {rows[name].vm_id: why_not for name in changes}
        return {}
    return changes


def workload_patch(target: ObjectName, rows: dict[str, Wanted], manifests: Manifests | None) -> Patch:
    """`rows` are by container, where "" is the only one, or the one with the workload's name."""
    path = ("spec", "jobTemplate", *_POD) if target.kind == "CronJob" else _POD
    patch = Patch(restarts=target.kind != "CronJob")
    if manifests is None:
        rows = {name or target.name: wanted for name, wanted in rows.items()}
        changes = {name: Change(_millicores(row.cores), _millicores(row.size)) for name, row in rows.items()}
        lists = {"containers": list(changes)}
    else:
        workload = manifests.patchable(*target)
        pod = Pod(dig(workload, *path), manifests.limit_rules(workload))
        main = [each.name for each in pod.containers if each.role == "main"]
        if not main:
            raise Skip(f"its {target.kind} has no container of that name")
        _check_pod(pod)
        rows = {name or (main[0] if len(main) == 1 else target.name): row for name, row in rows.items()}
        changes = _checked_changes(pod, rows, workload, manifests, patch)
        # A merge takes the order of the patch, and init containers start in theirs: so all of them are named.
        first = [each.name for each in pod.containers if each.role != "main"]
        lists = {"containers": [name for name in main if name in changes]}
        lists["initContainers"] = first * any(name in changes for name in first)
        by_hand = (
            dig(workload, "spec", "paused") or dig(workload, "spec", "updateStrategy", "type") == "OnDelete"
        )
        patch.restarts &= not by_hand
        replicas = dig(workload, "spec", "replicas")
        recreates = dig(workload, "spec", "strategy", "type") == "Recreate" and replicas != 0
        patch.outage = patch.restarts and (
            recreates or (target.kind == "StatefulSet" and replicas in (None, 1))
        )

    def body(way: str) -> Object:
        def entry(name: str) -> Object:
            return {"name": name} | (_request(getattr(changes[name], way)) if name in changes else {})

        return _nested(path, {key: list(map(entry, names)) for key, names in lists.items() if names})

    patch.forward, patch.back = body("new"), body("old")
    patch.changes = {rows[name].vm_id: change for name, change in changes.items()}
    return patch
