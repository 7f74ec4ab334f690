"""A run of `recommend` as gauges in Prometheus' text format, for the rules in operations/alerts.yml."""

import time

import numpy as np

from protorail_jax.core.notices import CAUSES, causes_of
from protorail_jax.evaluation.guardrails import GUARDRAILS
from protorail_jax.rates.recommendation import Recommendation
from protorail_jax.trained.model import end_of


def _gauge(name: str, meaning: str, values: float | dict[str, float], label: str = "") -> str:
    """Label values are our own words, so none needs escaping."""
    name = f"protorail_{name}"
    samples = (
        [f'{name}{{{label}="{key}"}} {float(value)}\n' for key, value in values.items()]
        if isinstance(values, dict)
        else [f"{name} {float(values)}\n"]
    )
    return f"# HELP {name} {meaning}.\n# TYPE {name} gauge\n{''.join(samples)}"


def _seconds(moment: np.datetime64) -> float:
    return float(moment.astype("datetime64[s]").astype(np.int64))


def render(recommendation: Recommendation, withheld: bool) -> str:
    table, model, seen = recommendation.table, recommendation.model, recommendation.seen
    causes = causes_of(recommendation.warnings)
    totals = recommendation.totals
    gauges = [
        _gauge("last_run_timestamp_seconds", "When recommend last finished", int(time.time())),
        _gauge("withheld", "1 if the rates were withheld as unsafe", withheld),
        _gauge(
            "unsafe",
            "1 for each cause that makes the rates unsafe to apply",
            {cause: cause in causes for cause in CAUSES},
            "cause",
        ),
        _gauge("data_end_timestamp_seconds", "When the data ends", _seconds(end_of(recommendation.trace))),
        _gauge("model_end_timestamp_seconds", "When the model's data ends", _seconds(model.origin.end)),
        _gauge("vms", "VMs with a rate", totals["vms"]),
        _gauge("vcpus", "Their vCPUs", totals["vcpus"]),
        _gauge("reserved_cores", "The cores that the rates reserve", totals["reserved_cores"]),
        _gauge(
            "guarded_vms",
            "VMs whose rate a guardrail set",
            {name: (table["guardrail"] == name).sum() for name in GUARDRAILS},
            "guardrail",
        ),
        _gauge("caution", "The caution in force", table["caution"][0]),
        _gauge("risk_budget_ratio", "The share of host-hours that may be hot", model.risk.risk),
    ]
    if seen:
        hot = seen.hot / seen.host_hours
        gauges.append(_gauge("hot_ratio", "The share of host-hours that were hot since the last run", hot))
    return "".join(gauges)
