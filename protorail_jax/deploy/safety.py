"""Signs that a recommendation is unsafe to apply. Each is a warning, and with `--strict` an error."""

import time

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.core.notices import Notice
from protorail_jax.deploy import drift
from protorail_jax.deploy.inputs import Inventory, Previous
from protorail_jax.deploy.model import Model, end_of
from protorail_jax.deploy.next_period import PRESENT_HOURS
from protorail_jax.telemetry.trace import Trace

OLD_MODEL_DAYS = 14
MOST_MISSING = 0.1  # of the VMs; some are deleted every day


def of_model(model: Model, trace: Trace) -> list[Notice]:
    warnings = list(map(Notice, model.caveats()))
    if not model.caution.budget_met:
        warnings[0] = warnings[0]._replace(cause="blown_budget")
    drifted = drift.drift_warnings(model.reference, drift.reference_of(trace.fleet))
    if model.origin.synthetic and not trace.synthetic:
        drifted.append("The model was trained on synthetic data; run `train` on yours before you use a rate.")
    warnings += [Notice(text, "drift") for text in drifted]
    if (age := (end_of(trace) - model.origin.end) / np.timedelta64(1, "D")) > OLD_MODEL_DAYS:
        text = f"Stale model: its data ends {age:.0f} days before this data does; run `train` again."
        warnings.append(Notice(text, "stale_model"))
    return warnings


def of_data(trace: Trace, period_hours: int, previous: Previous | None) -> list[Notice]:
    live, now, found = trace.fleet.live, np.datetime64(int(time.time()), "s"), []
    present = live[:, -PRESENT_HOURS:].any(axis=1)
    if not trace.synthetic and now > end_of(trace) + np.timedelta64(period_hours, "h"):
        found.append(f"it ends at {end_of(trace)}Z, so the period of these rates is already over.")
    if not trace.synthetic and end_of(trace) > now + np.timedelta64(1, "h"):
        found.append(f"it ends at {end_of(trace)}Z, which is in the future. Check the clocks and --timezone.")
    if previous and previous.start is not None and end_of(trace) < previous.start:
        found.append(f"it is older than the data of --previous, which ended at {previous.start}Z.")
    if (silent := present & ~live[:, -1]).sum() > MOST_MISSING * present.sum():
        found.append(
            f"{silent.sum():,} of {present.sum():,} VMs have no row in the last hour. Those with none in "
            f"the last {PRESENT_HOURS} hours get no rate."
        )
    return [Notice(f"Stale data: {text}", "stale_data") for text in found]


def of_vms(
    table: pd.DataFrame, trace: Trace, inventory: Inventory, previous: Previous | None
) -> list[Notice]:
    """VMs that should have a rate and have none, or should have had one."""
    rated, found = pd.Index(table["vm_id"]), []

    def compare(expected: pd.Index, given: pd.Index, text: str) -> None:
        if len(missing := expected.difference(given)) > MOST_MISSING * len(expected):
            found.append(f"{len(missing):,} of the {len(expected):,} {text}, such as {missing[0]!r}.")

    compare(inventory.stopped.index[~inventory.stopped], rated, "that run by --inventory have no rate")
    if previous:
        settled = previous.rate.index[previous.guardrail != "little_history"]
        compare(settled, rated, "in --previous have no rate now")
    if previous and previous.start is not None:
        hour = int((previous.start - trace.timestamps(0)) // np.timedelta64(1, "h"))
        ran = pd.Index(trace.vm_ids)[trace.fleet.live[:, : max(hour, 0)][:, -1:].any(axis=1)]
        compare(ran.intersection(rated), previous.rate.index, "that ran then are not in --previous")
    counts = trace.fleet.live.sum(axis=0)
    if len(rated) < (usual := np.median(counts[counts > 0][-HOURS_PER_WEEK:])) / 2:
        last = trace.vm_ids[trace.fleet.live[:, -1].argmax()]
        found.append(
            f"about {usual:,.0f} usually run, and {len(rated):,} have a row in the data's last day. It ends "
            f"with a row of {last!r} at {trace.timestamps(len(counts) - 1)}Z."
        )
    warnings = [Notice(f"Missing VMs: {text}", "missing_vms") for text in found]
    if previous and not rated.isin(previous.rate.index).any():
        warnings.append(Notice("--previous lists none of these VMs, so no rate was held back by it."))
    return warnings
