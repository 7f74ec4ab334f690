"""Next period's rate for each VM, with its reason."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from protorail_jax.baselines.simple_rules import FixedRate
from protorail_jax.core import votes
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK, Fleet
from protorail_jax.core.notices import Notice
from protorail_jax.core.patterns import matching
from protorail_jax.core.text import counted, listed
from protorail_jax.evaluation import guardrails
from protorail_jax.evaluation.advised import advised as with_votes
from protorail_jax.learning.prototype_policy import has_prototypes
from protorail_jax.model.heads import AdditiveHead, MixtureHead
from protorail_jax.model.prototypes import Outputs
from protorail_jax.policy import Forecast, pool_by_service
from protorail_jax.rates import safety
from protorail_jax.rates.hot_hosts import HotHours
from protorail_jax.rates.inputs import ListedVms, Previous
from protorail_jax.rates.reasons import reasons
from protorail_jax.settings import GuardOptions
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained.model import Model, end_of, hour_text
from protorail_jax.trained.next_period import next_hour, next_period

_DECIMALS = 6
_MOST_NAMED = 10


@dataclasses.dataclass(frozen=True)
class Recommendation:
    table: pd.DataFrame  # a row for each VM that is present; docs/outputs.md has the columns
    model: Model
    trace: Trace
    inventory: ListedVms
    warnings: list[Notice]
    plain: Forecast  # [V] each for the table's rows, before guardrails
    previous: Previous | None
    seen: HotHours | None = None
    # By vm_id: the last size `seen` in the data, and the `previous` one that may have restored it.
    sizes: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)

    @property
    def is_retry(self) -> bool:
        return self.previous is not None and self.previous.hours_until(end_of(self.trace)) == 0

    @property
    def totals(self) -> dict[str, Any]:
        """With every replica of a container."""
        vcpus = (self.table["vcpus"] * self.table.get("replicas", 1)).to_numpy()
        rate = float(guardrails.pooled(self.table["rate"].to_numpy(), vcpus))
        return {
            "vms": len(self.table),
            "vcpus": round(float(vcpus.sum()), 3),
            "reserved_cores": round(rate * float(vcpus.sum()), 3),
            "ratio": round(self.model.site.admit_share / rate, 3),
        }

    @property
    def heading(self) -> str:
        first = self.table.iloc[0]
        synthetic = "SYNTHETIC DATA. " * bool(first["synthetic"])
        period = f"{first['valid_from']} to {first['valid_until']}"
        return f"{synthetic}Rates of ProtoRAIL model {self.model.id}, for {period}."


def _explanation(model: Model, explained: Outputs | None) -> dict[str, Any]:
    """A policy without prototypes leaves these columns empty."""
    if explained is None or not has_prototypes(model.policy):
        blank = {"prototype": "", "prototype_slot": np.nan, "exemplar_vm": "", "exemplar_until": ""}
        return blank | {"logit": np.nan, "bias": np.nan}
    slots, bias = [prototype.slot for prototype in model.prototypes], float(model.parameters["bias"])
    index = np.searchsorted(slots, explained.prototype)
    names, vms, ends = np.array([(each.name, each.vm_id, each.until) for each in model.prototypes], object).T
    columns = {
        "prototype": names[index],
        "prototype_slot": explained.prototype,
        "exemplar_vm": vms[index],
        "exemplar_until": ends[index],
        "logit": explained.logit.astype(float),
        "bias": bias,
    }
    head, weights, alive = model.policy.head, model.parameters["weights"], model.parameters["alive"]
    if not isinstance(head, AdditiveHead):
        return columns
    terms = head.contributions(weights, explained.embedding, explained.distances, alive).astype(float)
    columns |= {"logit": bias + terms.sum(axis=1)} | {
        f"contribution_{slot}": terms[:, slot] for slot in slots
    }
    if isinstance(head, MixtureHead):
        columns["prototype_share"] = head.shares(explained.distances, alive).max(axis=1).astype(float)
    return columns


def _pinned(
    table: pd.DataFrame, inventory: ListedVms, options: GuardOptions
) -> tuple[np.ndarray, list[Notice]]:
    pinned, warnings = inventory.pinned.reindex(table["vm_id"], fill_value=False).to_numpy(bool), []
    if len(absent := inventory.pinned.index[inventory.pinned].difference(table["vm_id"])):
        warnings.append(
            f"The inventory pins {counted(len(absent), 'VM')} without a rate, such as {absent[0]!r}."
        )
    for pattern in options.pinned:
        named = matching(pattern, table["vm_id"].tolist()) | matching(pattern, table["service"].tolist())
        pinned = pinned | named
        if not named.any():
            warnings.append(f"--pinned names {pattern!r}, which matches no VM or service.")
    return pinned, [Notice(text, "unmatched_pin") for text in warnings]


def _hours_above(fleet: Fleet, present: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Of the last week, in which each VM's peak lay above its rate."""
    return (fleet.cpu[present, -HOURS_PER_WEEK:] > rate[:, None] + 10**-_DECIMALS).sum(axis=1)


def _at_cap(table: pd.DataFrame) -> list[str]:
    names = table["vm_id"][table["sustained_use"] == 1].tolist()
    return [
        f"Possibly starved or under-requested: {counted(len(names), 'VM')} at or over the full request "
        f"half of the time. Each keeps it, and may need a larger size: {listed(names, _MOST_NAMED)}."
    ] * bool(names)


def recommend(
    model: Model,
    trace: Trace,
    caution: float,
    options: GuardOptions,
    inventory: ListedVms,
    previous: Previous | None,
) -> Recommendation:
    """Rates for the period that starts where the `trace` ends.

    Args:
        caution: The one in force, which may have moved from the model's.
        options: The guardrails for all VMs; `inventory` has those of single VMs.
        previous: The rates in force, if any, from which the new ones fall slowly.
    """
    running = trace.by_replica()  # as in the back-test; the first replica stands for its container
    fleet, coming, hours = running.fleet, next_hour(running.fleet), trace.fleet.live.shape[1]
    view = next_period(model, fleet)
    vms = np.arange(len(fleet.live))
    (tally,) = votes.tally(model.votes, vms, np.array([hours]), model.site.period_hours)
    forecast = Forecast(view.base, view.margin, view.floor)
    if model.risk.level == "service":
        forecast = pool_by_service(forecast, coming.vcpus[:, 0], fleet.service)
    forecast = with_votes(forecast, tally)  # after pooling, which would spread a vote over the service
    present = coming.live[:, 0] & pd.Index(running.vm_ids).isin(trace.vm_ids)
    base, margin, least = (np.asarray(part, float)[present] for part in forecast[:3])
    plain = Forecast(base, margin, least.round(_DECIMALS))
    table = pd.DataFrame(
        {
            "vm_id": np.array(running.vm_ids, object),
            "vcpus": coming.vcpus[:, 0].astype(float).round(3),
            "service": np.array([*trace.services, ""], object)[fleet.service],
            "cluster": np.array(trace.clusters or [""], object)[fleet.cluster],
            "history_hours": fleet.live.sum(axis=1),
            "day_peak": fleet.cpu[:, -HOURS_PER_DAY:].max(axis=1).astype(float),
            "week_peak": fleet.cpu[:, -HOURS_PER_WEEK:].max(axis=1).astype(float),
            **_explanation(model, view.explained),
            **({"vote": tally.astype(float)} if model.advice else {}),
        }
    )[present].reset_index(drop=True)

    def by_row(values: pd.Series) -> np.ndarray:
        return values.reindex(table["vm_id"]).to_numpy(float)

    vcpus = table["vcpus"].to_numpy()
    advised = np.asarray(plain.rate(caution, model.floor_from)).round(_DECIMALS)
    own_floor = np.fmax(by_row(inventory.min_rate), by_row(inventory.min_cores) / np.maximum(vcpus, 1e-6))
    floor = np.fmax(guardrails.floor_of(vcpus, options), np.minimum(own_floor, 1)).round(_DECIMALS)
    sustained = guardrails.sustained_use(fleet, hours, coming.vcpus[:, 0], model.site.period_hours)[present]
    before = np.full(len(table), np.nan) if previous is None else by_row(previous.rate)
    pinned, warnings = _pinned(table, inventory, options)
    little_known = (np.asarray(view.base)[present] >= 1) & (not isinstance(model.policy, FixedRate))
    passed = previous.hours_until(end_of(trace)) if previous else None
    periods = 1 if passed is None else passed / model.site.period_hours
    rate, guardrail = guardrails.guard(
        advised, before, floor, sustained.round(_DECIMALS), pinned, little_known, options, periods
    )
    if previous and not periods:  # a slow decrease that has reached the dead band keeps its name
        slowed = previous.guardrail.reindex(table["vm_id"]).to_numpy() == "slow_decrease"
        guardrail = np.where(slowed & (guardrail == "dead_band"), "slow_decrease", guardrail)
    rate = rate.round(_DECIMALS)  # as the next run reads it
    table = table.assign(rate=rate, reserved_cores=rate * vcpus, advised_rate=advised, guardrail=guardrail)
    table = table.round(_DECIMALS).assign(
        reason=reasons(table, model, running, caution, _hours_above(fleet, present, rate)),
        caution=caution,
        valid_from=hour_text(trace, hours),
        valid_until=hour_text(trace, hours + model.site.period_hours),
        model=model.id,
        synthetic=trace.synthetic or model.origin.synthetic,
        sustained_use=sustained.round(_DECIMALS),
        row_count=len(table),
    )
    first = ["vm_id", "rate", "reserved_cores", "prototype", "reason", "advised_rate", "guardrail"]
    if trace.replicas is not None:
        table["replicas"] = by_row(pd.Series(trace.replicas[:, -1].clip(1), trace.vm_ids)).astype(int)
    warnings += [
        *map(Notice, _at_cap(table)),
        *safety.of_vms(table, trace, inventory, previous),
        *safety.of_data(trace, previous),
        *safety.of_model(model, running),
    ]
    table = table[[*first, *table.columns.drop(first)]]
    return Recommendation(table, model, trace, inventory, warnings, plain, previous)
