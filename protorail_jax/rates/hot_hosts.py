"""The hot host-hours that were really seen, as the user gives them or as Prometheus has them."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import scipy.special

from protorail_jax.core.errors import InputError
from protorail_jax.core.text import percent
from protorail_jax.rates.options import CautionOptions
from protorail_jax.telemetry import prometheus
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.prometheus.presets import matchers
from protorail_jax.telemetry.prometheus.ranges import Ranges, over_step
from protorail_jax.telemetry.samples import Reading

_BY_CHANCE = 0.01


class HotHours(NamedTuple):
    hot: float
    host_hours: float

    def against(self, risk: float) -> str:
        return (
            f"{self.hot:,g} of {self.host_hours:,g} host-hours since --previous were hot: "
            f"{percent(self.hot / self.host_hours)}, against a budget of {percent(risk)}."
        )


def most_hot(host_hours: float, risk: float) -> int:
    """More hot host-hours blow the budget: over twice what it allows, and too many for Poisson chance."""
    expected = risk * host_hours
    return max(math.floor(2 * expected), math.ceil(scipy.special.pdtrik(1 - _BY_CHANCE, expected)))


def _busy_share(selector: str | None, minutes: int) -> str:
    """By node_exporter. A CPU that waits for a disk is free for other work."""
    idle = f'rate(node_cpu_seconds_total{{mode=~"idle|iowait",{matchers(selector)}}}[{minutes}m])'
    return f"1 - avg without (cpu) (sum without (mode) ({idle}))"


def count(
    options: CautionOptions, data: DataOptions, since: np.datetime64, until: np.datetime64, threshold: float
) -> HotHours:
    """A host counts in each hour in which it reports, and is hot if its peak passes the threshold."""
    own = dataclasses.replace(data, data=options.host_metrics)
    if not prometheus.is_url(str(own.data)):
        raise InputError("--host_metrics must be the URL of a Prometheus, such as http://prometheus:9090.")
    server = prometheus.connect(own)
    if prometheus.is_url(data.data or "") and prometheus.connect(data).url != server.url:
        server = dataclasses.replace(server, headers={})  # they are another server's credentials
    query = options.host_query or _busy_share(options.host_selector, data.rate_minutes)
    hours = range(*(int(moment.astype("datetime64[h]").astype(int)) for moment in (since, until)))
    answer = Ranges(server, Reading(own)).query(over_step("max", query), hours)
    peaks = np.concatenate([[], *(series.values for series in answer)])
    peaks = peaks[np.isfinite(peaks)]
    if not len(peaks):
        raise InputError(
            f"{server.url} has no host's load from {since}Z to {until}Z for {query!r}; check the exporter, "
            "--host_selector or --host_query."
        )
    if np.median(peaks) > 1.5:
        raise InputError(f"--host_query gives about {np.median(peaks):.0f}; it must be a share, 0 to 1.")
    return HotHours(float((peaks > threshold).sum()), float(len(peaks)))
