"""AWS CloudWatch's JSON for `CPUUtilization`, from `get-metric-data` or `get-metric-statistics`."""

import re
from collections.abc import Iterator

from protorail_jax.telemetry.formats.documents import Json, block
from protorail_jax.telemetry.rows import Rows
from protorail_jax.telemetry.samples import Reading, Samples
from protorail_jax.telemetry.sources import File

NAME = "CloudWatch"
_METRIC = "CPUUtilization"
_OTHER_METRIC = re.compile(
    r"\b(Network(In|Out|Packets)|(Disk|EBS)(Read|Write|IO|Byte)|StatusCheck|CPU(Credit|Surplus)|MetadataNo"
    r"|MemoryUtil|(mem|disk|swap)_used)"
)
_STATISTICS = ("Maximum", "", "Average", "Minimum")  # by preference; "" is one that the label leaves out
_NO_NAME = re.compile(rf"AWS/\S+|{_METRIC}|\b(Maximum|Average|Minimum|Sum|SampleCount)\b")
_INSTANCE = re.compile(r"\bi-[0-9a-f]+\b")


def is_answer(answer: Json) -> bool:
    return "MetricDataResults" in answer or "Datapoints" in answer


def read(answer: Json, file: File, reading: Reading) -> Iterator[Samples]:
    return _statistics(answer, file, reading) if "Datapoints" in answer else _data(answer, file, reading)


def _statistics(answer: Json, file: File, reading: Reading) -> Iterator[Samples]:
    """The answer does not name its instance, so the file must."""
    if answer.get("Label", _METRIC) != _METRIC:
        return
    points = answer["Datapoints"]
    statistic = "Maximum" if any("Maximum" in point for point in points) else "Average"
    if statistic == "Average" and points:
        reading.means = True
    reading.layouts.add(NAME)
    reading.one_vm_a_file = True
    times, usage = ((field, [point.get(field) for point in points]) for field in ("Timestamp", statistic))
    yield Rows(reading, "percent").samples(block(file, times, usage, vm_id=file.stem))


def _name(label: str) -> str:
    """A default label holds what differs between the queries: namespace, instance, metric and statistic."""
    return instance[0] if (instance := _INSTANCE.search(label)) else _NO_NAME.sub("", label).strip()


def _statistic(label: str) -> str:
    return "".join(_NO_NAME.findall(label))


def _usage_labels(labels: set[str]) -> set[str]:
    """For each VM, those of CPU usage with the best statistic."""
    explicit = {_name(label) for label in labels if _METRIC in label}
    ranks = {
        label: _STATISTICS.index(_statistic(label))
        for label in labels
        if _METRIC in label or not (explicit & {"", _name(label)} or _OTHER_METRIC.search(label))
        if _statistic(label) in _STATISTICS
    }
    best = {_name(label): ranks[label] for label in sorted(ranks, key=ranks.__getitem__, reverse=True)}
    return {label for label, rank in ranks.items() if rank == best[_name(label)]}


def _data(answer: Json, file: File, reading: Reading) -> Iterator[Samples]:
    results = answer["MetricDataResults"]
    wanted = _usage_labels({each["Label"] for each in results})
    # The pages of one query follow each other, and all but the last are marked as partial.
    status = {
        (each["Id"], each["Label"]): each.get("StatusCode", "Complete")
        for each in results
        if each["Label"] in wanted
    }
    if answer.get("NextToken") or answer.get("Messages") or set(status.values()) - {"Complete"}:
        reading.warn(
            f"{file.name}: CloudWatch's answer is partial, so data may be missing; fetch every page.",
            "missing_vms",
        )
    if "Average" in map(_statistic, wanted):
        reading.means = True
    for result in results:
        if (label := result["Label"]) not in wanted:
            where = f"{file.name}, {label!r}"
            reading.drop("another metric or statistic", len(result["Values"]), where, expected=True)
            continue
        if instance := _INSTANCE.search(label):
            reading.certain.add(instance[0])
        vm_id = _name(label) or (file.stem if len(status) == 1 else result["Id"])
        place = None if instance else result["Id"]
        reading.layouts.add(NAME)
        times, usage = ((field, result[field]) for field in ("Timestamps", "Values"))
        yield Rows(reading, "percent").samples(block(file, times, usage, vm_id=vm_id, place=place))
