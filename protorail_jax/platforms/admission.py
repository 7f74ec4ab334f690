"""A pod as Kubernetes admits it: its template, filled in and bounded by its namespace's LimitRanges."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Literal

from protorail_jax.platforms.manifests import Object, Skip, dig, objects_at, quantity

MILLICORE = Decimal("0.001")
Role = Literal["main", "sidecar", "init"]


@dataclasses.dataclass
class Container:
    """In cores, with 0 for none."""

    name: str
    role: Role
    stated: Any  # the template's own CPU request, or None
    request: Decimal
    limit: Decimal
    guaranteed: bool


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _cpu(rule: Object, key: str) -> Decimal:
    return quantity(dig(rule, key, "cpu")) or Decimal(0)


def _default(rules: list[Object], resource: str, keys: tuple[str, ...]) -> Decimal | None:
    """A rule's missing default is the first of its other `keys` that it has."""
    stated = (_first(*(dig(rule, key, resource) for key in keys)) for rule in rules)
    defaults = {quantity(value) for value in stated if value is not None}
    if len(defaults) > 1:
        raise Skip("its LimitRanges give different defaults, of which Kubernetes may take either")
    return defaults.pop() if defaults else None


def _admitted(template: Object, role: Role, rules: list[Object]) -> Container:
    def filled(resource: str) -> tuple[Decimal, Decimal]:
        """A request defaults to the container's own limit before any LimitRange is read."""
        request, limit = (dig(template, "resources", side, resource) for side in ("requests", "limits"))
        sides = (
            (_first(request, limit), ("defaultRequest", "default", "max", "min")),
            (limit, ("default", "max")),
        )
        request, limit = (
            _default(rules, resource, keys) if own is None else quantity(own) for own, keys in sides
        )
        return request or Decimal(0), limit or Decimal(0)

    cpu, stated = filled("cpu"), dig(template, "resources", "requests", "cpu")
    guaranteed = all(0 < request == limit for request, limit in (cpu, filled("memory")))
    return Container(str(template.get("name")), role, stated, *cpu, guaranteed)


def _least_request(rule: Object, limit: Decimal) -> Decimal:
    ratio = _cpu(rule, "maxLimitRequestRatio")
    if not (limit and ratio):
        return _cpu(rule, "min")
    millicores = math.ceil(1000 * limit / ratio)
    # The server divides in floating point, and so can refuse a request that meets the ratio exactly.
    millicores += float(1000 * limit) / millicores * 1000 > 1000 * ratio
    return max(_cpu(rule, "min"), millicores * MILLICORE)


class Pod:
    def __init__(self, spec: Any, rules: list[Object]) -> None:
        """`rules` are the `limits` of the namespace's LimitRanges."""
        self._rules = {
            kind: [rule for rule in rules if rule.get("type", "Container") == kind]
            for kind in ("Container", "Pod")
        }
        own = self._rules["Container"]
        self.containers = [
            *(
                _admitted(each, "sidecar" if each.get("restartPolicy") == "Always" else "init", own)
                for each in objects_at(spec, "initContainers")
            ),
            *(_admitted(each, "main", own) for each in objects_at(spec, "containers")),
        ]
        self.has_own_resources = any(dig(spec, "resources", side) for side in ("requests", "limits"))

    @property
    def guaranteed(self) -> bool:
        return all(each.guaranteed for each in self.containers)

    def _total(self, of: Callable[[Container], Decimal]) -> Decimal:
        """The most at any time. An init container runs alone, beside the sidecars that started before it."""
        lasting = list(itertools.accumulate(of(each) * (each.role != "init") for each in self.containers))
        return max(
            beside + of(each) * (each.role == "init")
            for each, beside in zip(self.containers, lasting, strict=True)
        )

    @property
    def request(self) -> Decimal:
        """What the scheduler reserves."""
        return self._total(lambda each: each.request)

    @property
    def lasting_request(self) -> Decimal:
        """Once the init containers have ended."""
        return sum((each.request for each in self.containers if each.role != "init"), Decimal(0))

    def allowed(self, container: Container, cores: Decimal, size: Decimal) -> Decimal:
        """The nearest request that is admitted, given the other containers' requests. At most `size`."""
        others = self.lasting_request - container.request
        pod_limit = self._total(lambda each: each.limit)
        least = [
            *(_least_request(rule, container.limit) for rule in self._rules["Container"]),
            *(_least_request(rule, pod_limit) - others for rule in self._rules["Pod"]),
        ]
        most = min(size, container.limit or size)
        if max(least, default=0) > most:
            raise Skip("a LimitRange asks for more than its size")
        return min(max([cores, *least]), most)
