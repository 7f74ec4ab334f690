"""A run of `recommend` as gauges in Prometheus' text format, for the rules in operations/alerts.yml."""

import functools
import time

import numpy as np
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from protorail_jax.core.notices import CAUSES, causes_of
from protorail_jax.evaluation.guardrails import GUARDRAILS
from protorail_jax.rates.recommendation import Recommendation
from protorail_jax.trained.model import end_of


def _seconds(moment: np.datetime64) -> float:
    return float(moment.astype("datetime64[s]").astype(np.int64))


def render(recommendation: Recommendation, withheld: bool) -> str:
    """The text of the file that `--metrics` names."""
    table, model, totals = recommendation.table, recommendation.model, recommendation.totals
    registry = CollectorRegistry()
    gauge = functools.partial(Gauge, namespace="protorail", registry=registry)
    gauge("last_run_timestamp_seconds", "When recommend last finished.").set(int(time.time()))
    gauge("withheld", "1 if the rates were withheld as unsafe.").set(withheld)
    unsafe = gauge("unsafe", "1 for each cause that makes the rates unsafe to apply.", ["cause"])
    for cause in CAUSES:
        unsafe.labels(cause).set(cause in causes_of(recommendation.warnings))
    gauge("data_end_timestamp_seconds", "When the data ends.").set(_seconds(end_of(recommendation.trace)))
    gauge("model_end_timestamp_seconds", "When the model's data ends.").set(_seconds(model.origin.end))
    gauge("vms", "VMs with a rate.").set(totals["vms"])
    gauge("vcpus", "Their vCPUs.").set(totals["vcpus"])
    gauge("reserved_cores", "The cores that the rates reserve.").set(totals["reserved_cores"])
    guarded = gauge("guarded_vms", "VMs whose rate a guardrail set.", ["guardrail"])
    for name in GUARDRAILS:
        guarded.labels(name).set((table["guardrail"] == name).sum())
    gauge("caution", "The caution in force.").set(table["caution"][0])
    gauge("risk_budget_ratio", "The share of host-hours that may be hot.").set(model.risk.risk)
    if seen := recommendation.seen:
        hot = seen.hot / seen.host_hours
        gauge("hot_ratio", "The share of host-hours that were hot since the last run.").set(hot)
    return generate_latest(registry).decode()
