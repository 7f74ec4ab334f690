"""Range queries over whole hours, in parts that the server can bear."""

import time
from typing import NamedTuple

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.prometheus.client import Server, TooHeavy
from protorail_jax.telemetry.prometheus.naming import Labels
from protorail_jax.telemetry.samples import SECONDS_PER_HOUR, Reading

CHUNK_HOURS = 24  # at most 288 points a series, far under the server's limit of 11,000
_PAUSE_SHARE = 0.25  # of a request's time, left to the server's other users


class Series(NamedTuple):
    labels: Labels
    seconds: np.ndarray  # [N] int64, the start of each step, since 1970
    values: np.ndarray  # [N] float64


def over_step(function: str, expression: str, step: int = SECONDS_PER_HOUR) -> str:
    """A function such as max, minute by minute, of the `step` seconds that end at the evaluation time.

    Prometheus 2 includes both ends of a range, so a full step would take a point from the one before.
    The line break ends any comment in the expression.
    """
    return f"{function}_over_time(({expression}\n)[{step - 1}s:1m])"


class Ranges:
    def __init__(self, server: Server, reading: Reading) -> None:
        self._server, self._reading, self._hours_at_once = server, reading, CHUNK_HOURS

    def query(self, query: str, hours: range, step: int = SECONDS_PER_HOUR) -> list[Series]:
        """Asks for half as many hours at once from the time the server finds a query too heavy."""
        parts: dict[frozenset[tuple[str, str]], list[Series]] = {}
        while hours:
            part = hours[: self._hours_at_once]
            try:
                for series in self._query_range(query, part, step):
                    parts.setdefault(frozenset(series.labels.items()), []).append(series)
                hours = hours[len(part) :]
            except TooHeavy:
                if len(part) == 1:
                    raise
                self._hours_at_once = len(part) // 2
        joined = (zip(*each, strict=True) for each in parts.values())
        return [Series(labels[0], *map(np.concatenate, points)) for labels, *points in joined]

    def _query_range(self, query: str, hours: range, step: int) -> list[Series]:
        first_end, last_end = hours.start * SECONDS_PER_HOUR + step, hours.stop * SECONDS_PER_HOUR
        began = time.monotonic()
        data, warnings = self._server.get(
            "query_range", {"query": query, "start": first_end, "end": last_end, "step": step}
        )
        time.sleep(_PAUSE_SHARE * (time.monotonic() - began))
        for warning in warnings:
            self._reading.warn(f"Prometheus warns, so data may be missing: {warning[:300]}", "missing_vms")
        try:
            points = [(series["metric"], np.array(series["values"], float)) for series in data["result"]]
            return [
                Series(dict(labels), (np.round(pairs[:, 0] / step).astype(np.int64) - 1) * step, pairs[:, 1])
                for labels, pairs in points
                if len(pairs)
            ]
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{self._server.url} does not answer as Prometheus does; check port and path."
            ) from None
