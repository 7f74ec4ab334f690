"""A saved answer of Prometheus' `query_range`, with a series for each VM."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.formats.documents import Json, block
from protorail_jax.telemetry.prometheus.naming import by_own_labels, check_own_labels
from protorail_jax.telemetry.rows import Rows
from protorail_jax.telemetry.samples import Reading, Samples
from protorail_jax.telemetry.sources import File

NAME = "Prometheus"
_IN_HUNDREDTHS = re.compile("^vmware_(vm|host)_cpu_usage_(average|maximum)$")  # vCenter's raw counter


def is_answer(answer: Json) -> bool:
    return "status" in answer and ("data" in answer or "errorType" in answer)


def _points(series: Json) -> tuple[dict[str, str], np.ndarray, np.ndarray]:
    numbers = pd.to_numeric(np.array(series["values"], object).ravel(), errors="coerce")
    seconds, values = np.asarray(numbers, float).reshape(-1, 2).T
    return series["metric"], seconds, values


def read(answer: Json, file: File, reading: Reading) -> Iterator[Samples]:
    if answer["status"] != "success" or answer.get("isPartial"):
        cause = "the answer is partial" if answer.get("isPartial") else answer.get("error", answer["status"])
        raise InputError(f"{file.name} holds an error from Prometheus: {str(cause)[-300:]!r}; ask again.")
    if answer["data"]["resultType"] != "matrix":
        raise InputError(f"{file.name} holds one moment only; save the answer of query_range, not of query.")
    for warning in answer.get("warnings") or ():
        reading.warn(f"Prometheus warns, so data may be missing: {str(warning)[:300]}", "missing_vms")
    reading.layouts.add("a saved answer of Prometheus")
    for series in answer["data"]["result"]:
        labels = series["metric"]
        if labels.get("__name__", "").endswith("_total"):
            raise InputError(f"{file.name} holds the counter {labels['__name__']!r}; ask for its rate().")
        unit = "hundredths" if _IN_HUNDREDTHS.search(labels.get("__name__", "")) else None
        if unit and reading.options.cpu_unit not in (None, unit):
            raise InputError(
                f"{file.name} holds {labels['__name__']!r}, which is in hundredths of a percent; leave out "
                "--cpu_unit, or pass --cpu_unit=hundredths."
            )
        names = by_own_labels(labels, reading.options.id_labels)._asdict()
        del names["unique_id"]
        times = ("time", [time for time, _ in series["values"]])
        usage = ("value", [None if "Inf" in str(value) else value for _, value in series["values"]])
        yield Rows(reading, unit).samples(block(file, times, usage, **names))
    check_own_labels(map(_points, answer["data"]["result"]), reading.options.id_labels)
