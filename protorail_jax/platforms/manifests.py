"""The objects of a Kubernetes cluster, as `kubectl get -o yaml` or `-o json` prints them."""

import collections
import re
from decimal import Decimal
from typing import Any

import yaml

from protorail_jax.core.errors import InputError
from protorail_jax.core.files import read_text

Object = dict[str, Any]

_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?([numkMGTPE]|[KMGTPE]i)?")
_SCALES = {suffix: Decimal(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)}
_SCALES |= {f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", 1)}


class Skip(Exception):
    """Why a VM or a container must be left as it is."""


def dig(value: Any, *keys: str) -> Any:
    """The value under these keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects_at(value: Any, *keys: str) -> list[Object]:
    """The objects in the list under these keys, if there is one."""
    items = dig(value, *keys)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def quantity(value: Any) -> Decimal | None:
    """`750m` or `2Gi` as a number. None where absent or zero, which Kubernetes treats as not set."""
    if value is None:
        return None
    if not (parts := _QUANTITY.fullmatch(str(value))):
        raise Skip(f"{value!r} in --manifests is not a quantity")
    return Decimal(parts[1] + (parts[2] or "")) * _SCALES[parts[3] or ""] or None


def _scales_on_cpu_share(autoscaler: Object) -> bool:
    """With no metrics listed, an autoscaler follows CPU use as a share of the request."""
    metrics = objects_at(autoscaler, "spec", "metrics")
    sources = (metric.get("resource") or metric.get("containerResource") for metric in metrics)
    return not metrics or any(
        dig(source, "name") == "cpu" and dig(source, "target", "type") != "AverageValue" for source in sources
    )


def _sets_cpu(autoscaler: Object, container: str) -> bool:
    policies = {
        str(policy.get("containerName")): policy
        for policy in objects_at(autoscaler, "spec", "resourcePolicy", "containerPolicies")
    }
    policy = policies.get(container, policies.get("*"))
    modes = dig(autoscaler, "spec", "updatePolicy", "updateMode"), dig(policy, "mode")
    resources = dig(policy, "controlledResources")
    is_off = any(mode in ("Off", False) for mode in modes)  # YAML reads a bare Off as false
    return not is_off and (not isinstance(resources, list) or "cpu" in resources)


class Manifests:
    def __init__(self, objects: list[Object]) -> None:
        self._named: dict[tuple[str, str], list[Object]] = collections.defaultdict(list)
        self._limits: dict[str, list[Object]] = collections.defaultdict(list)
        self._resized: dict[tuple[str, ...], list[Object]] = collections.defaultdict(list)
        self._autoscaled = set()
        for item in objects:
            kind, namespace = str(item.get("kind")), namespace_of(item)
            self._named[kind, str(dig(item, "metadata", "name"))].append(item)
            if kind == "HorizontalPodAutoscaler" and _scales_on_cpu_share(item):
                scaled = (str(dig(item, "spec", "scaleTargetRef", key)) for key in ("kind", "name"))
                self._autoscaled.add((namespace, *scaled))
            if kind == "VerticalPodAutoscaler":
                target = (str(dig(item, "spec", "targetRef", key)) for key in ("kind", "name"))
                self._resized[namespace, *target].append(item)
            if kind == "LimitRange":
                self._limits[namespace] += objects_at(item, "spec", "limits")

    def patchable(self, kind: str, namespace: str, name: str) -> Object:
        """The one object of this name. Raises Skip if a change of its request would do harm or not last."""
        found = [item for item in self._named.get((kind, name), ()) if namespace in ("", namespace_of(item))]
        if len(found) != 1:
            raise Skip(f"--manifests has {'several' if found else 'no'} such {kind}{'s' * bool(found)}")
        if (namespace_of(found[0]), kind, name) in self._autoscaled:
            raise Skip("an autoscaler follows its CPU use as a share of the request")
        if any(owner.get("controller") for owner in objects_at(found[0], "metadata", "ownerReferences")):
            raise Skip("a controller owns it, and would undo the patch")
        return found[0]

    def limit_rules(self, item: Object) -> list[Object]:
        """Of the LimitRanges in the object's namespace."""
        return self._limits.get(namespace_of(item), [])

    def resized_by_autoscaler(self, item: Object, container: str) -> bool:
        """A VerticalPodAutoscaler sets this container's CPU request, whatever the template says."""
        key = namespace_of(item), str(item.get("kind")), str(dig(item, "metadata", "name"))
        return any(_sets_cpu(autoscaler, container) for autoscaler in self._resized.get(key, ()))

    def awaiting_restart(self) -> list[Object]:
        """The VMs whose running instance lacks an earlier change."""
        return [
            item
            for (kind, _), items in self._named.items()
            for item in items
            for condition in objects_at(item, "status", "conditions")
            if (kind, condition.get("type"), str(condition.get("status")))
            == ("VirtualMachine", "RestartRequired", "True")
        ]


def namespace_of(item: Object) -> str:
    return str(dig(item, "metadata", "namespace") or "")


def read_manifests(path: str) -> Manifests:
    text = read_text(path, "manifests")
    try:
        documents = list(yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}," if mark else ""
        raise InputError(f"{path}{place} is neither YAML nor JSON; check --manifests.") from None
    objects = [item for each in documents for item in (*objects_at(each, "items"), each) if dig(item, "spec")]
    if not objects:
        raise InputError(
            f"{path} holds no Kubernetes object; give --manifests the output of `kubectl get -o yaml`."
        )
    return Manifests(objects)
