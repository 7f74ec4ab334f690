"""Azure Monitor's JSON for the metric `Percentage CPU`, from the REST API, its batch form or `az`."""

import re
from collections.abc import Iterator
from typing import Any

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.formats.documents import Json, block
from protorail_jax.telemetry.rows import Rows
from protorail_jax.telemetry.samples import Reading, Samples
from protorail_jax.telemetry.sources import File

NAME = "Azure Monitor"
_RESOURCE = re.compile(
    r"/subscriptions/([^/]+)/resourceGroups/([^/]+)/providers/(?!Microsoft\.Insights)[^/]+/[^/]+/([^/]+)"
    r"(?:/virtualMachines/([^/]+))?",
    re.IGNORECASE,
)


def read(answer: Json, file: File, reading: Reading) -> Iterator[Samples]:
    for metric in _cpu_metrics(answer, file.name):
        reading.layouts.add(NAME)
        yield from _metric_samples(metric, file, reading)


def _cpu_metrics(node: Any, name: str) -> Iterator[Json]:
    if isinstance(node, list):
        for item in node:
            yield from _cpu_metrics(item, name)
    elif isinstance(node, dict) and "timeseries" in node:
        if node["name"]["value"].casefold() == "percentage cpu":
            yield node
    elif isinstance(node, dict) and isinstance(node.get("error"), dict):
        raise InputError(
            f"{name} holds an error from Azure: {node['error'].get('message')!r}; export it again."
        )
    elif isinstance(node, dict):
        yield from _cpu_metrics([node.get("value"), node.get("values")], name)


def _identity(metric: Json, series: Json, name: str, reading: Reading) -> tuple[str, str]:
    """The VM's full name and its resource group. Azure varies the case of the group."""
    dimensions = {
        entry["name"]["value"].casefold(): entry["value"] for entry in series.get("metadatavalues") or ()
    }
    resource = _RESOURCE.match(dimensions.get("microsoft.resourceid") or metric["id"])
    if resource is None:
        raise InputError(
            f"{name}: a series names no VM; query each VM, or filter by Microsoft.ResourceId eq '*'."
        )
    subscription, group = resource[1].lower(), resource[2].lower()
    vm = dimensions.get("vmname") or "_".join(filter(None, resource.group(3, 4)))
    reading.short_names[f"{subscription}/{group}/{vm}"] = (vm, f"{group}/{vm}")
    reading.certain.add(f"{subscription}/{group}/{vm}")
    return f"{subscription}/{group}/{vm}", group


def _metric_samples(metric: Json, file: File, reading: Reading) -> Iterator[Samples]:
    name = file.name
    if metric.get("errorCode") not in (None, "Success"):
        reading.warn(
            f"{name}: Azure reported {metric['errorCode']!r} for a VM, whose data may be missing.",
            "missing_vms",
        )
    for series in metric["timeseries"]:
        vm_id, group = _identity(metric, series, name, reading)
        points = series.get("data") or []
        statistic = "maximum" if any(point.get("maximum") is not None for point in points) else "average"
        if statistic == "average" and any(point.get("average") is not None for point in points):
            reading.means = True
        times, usage = ((field, [point.get(field) for point in points]) for field in ("timeStamp", statistic))
        yield Rows(reading, "percent").samples(block(file, times, usage, vm_id=vm_id, service=group))
