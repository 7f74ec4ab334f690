"""Signs that a recommendation is unsafe to apply."""

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK
from protorail_jax.core.notices import Notice
from protorail_jax.core.text import percent
from protorail_jax.rates.inputs import ABSENT, ListedVms, Previous
from protorail_jax.settings import PLATFORM_TERMS
from protorail_jax.telemetry import freshness
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained import drift
from protorail_jax.trained.model import Model, end_of
from protorail_jax.trained.next_period import PRESENT_HOURS

OLD_MODEL_DAYS = 14
MOST_MISSING = 0.1  # of the VMs; some are deleted every day
MOST_FLAT = 0.2  # of the VMs, beyond the share that usually shows a flat line
_FROZEN_HOURS = 6
_USUAL_HOURS = 2 * HOURS_PER_WEEK


def of_model(model: Model, trace: Trace) -> list[Notice]:
    """Notices of a model that broke its budget, is old, or was trained on other usage than the `trace`."""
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


def of_platform(model: Model, platform: str, train_command: str) -> list[Notice]:
    """Whether the model was calibrated under kinder terms than `platform` has."""
    site, terms, kinder = model.site, PLATFORM_TERMS[platform], []
    if site.placement != "sticky":
        kinder.append(f"--placement={site.placement}")
    if model.platform != platform:  # else the user has said how their own differs
        if site.period_hours < terms["period_hours"]:
            kinder.append(f"new rates every {site.period_hours} h")
        if site.moves_per_day > terms["moves_per_day"]:
            kinder.append(f"{percent(site.moves_per_day)} of the VMs moved a day")
        if "restart_days" in terms and not site.restart_days:
            kinder.append("no wait for a restart")
    text = (
        f"The model was calibrated for {', '.join(kinder)}, so on {platform} its budget would not hold. "
        f"Train for that platform: {train_command}"
    )
    return [Notice(text, "platform_terms")] if kinder else []


def _flat_lines(trace: Trace) -> str | None:
    """A broken exporter may go on sending zeros, or its last values. Some VMs are like that on any day."""
    cpu, live = trace.fleet.cpu[:, -_USUAL_HOURS:], trace.fleet.live[:, -_USUAL_HOURS:]
    flat = live.copy()
    flat[:, :_FROZEN_HOURS] = False
    for back in range(1, _FROZEN_HOURS + 1):
        flat[:, back:] &= cpu[:, back:] == cpu[:, :-back]
    count, running = (flat | live & (cpu == 0)).sum(axis=0), live.sum(axis=0)
    share = (count / np.maximum(running, 1))[running > 0][_FROZEN_HOURS:]
    if not len(share):
        return None
    excess = share[-HOURS_PER_DAY:] - np.quantile(share, 0.25)
    if (max(excess[-1], np.median(excess)) <= MOST_FLAT or count.max() < 2) and cpu[:, -1].any():
        return None
    return (
        f"in the last day up to {share[-HOURS_PER_DAY:].max():.0%} of the VMs showed a use of exactly 0, "
        "or one that never changed. Check the exporter."
    )


def of_age(trace: Trace, period_hours: int, strict: bool) -> list[Notice]:
    """Rates whose period is over are a cause under --strict, and otherwise only once the data is days old."""
    over = [
        Notice(f"{each.text} The period of these rates is already over.", each.cause if strict else None)
        for each in freshness.staleness(trace, period_hours)
    ]
    return freshness.staleness(trace) or over


def of_data(trace: Trace, previous: Previous | None) -> list[Notice]:
    """Notices of data that is older than that of `previous`, or whose VMs fall silent or flat."""
    live, found = trace.fleet.live, []
    present = live[:, -PRESENT_HOURS:].any(axis=1)
    if previous and previous.start is not None and end_of(trace) < previous.start:
        found.append(f"it is older than the data of --previous, which ended at {previous.start}Z.")
    if (silent := present & ~live[:, -1]).sum() > MOST_MISSING * present.sum():
        found.append(
            f"{silent.sum():,} of {present.sum():,} VMs have no row in the last hour. Those with none in "
            f"the last {PRESENT_HOURS} hours get no rate."
        )
    if flat := _flat_lines(trace):
        found.append(flat)
    return [Notice(f"Stale data: {text}", "stale_data") for text in found]


def _usual_count(trace: Trace) -> float:
    """VMs that usually run at once: the median of the earlier days' peaks, or that of a week ago if fewer."""
    running = trace.fleet.live.sum(axis=0)[::-1][HOURS_PER_DAY : HOURS_PER_DAY + _USUAL_HOURS]
    if not running.any():
        return 0.0
    by_day = np.maximum.reduceat(running, np.arange(0, len(running), HOURS_PER_DAY))
    week_ago = by_day[6] if len(by_day) > 6 and by_day[6] else np.inf  # a weekend may have fewer
    return float(min(np.median(by_day[by_day > 0]), week_ago))


def of_vms(
    table: pd.DataFrame, trace: Trace, inventory: ListedVms, previous: Previous | None
) -> list[Notice]:
    """Notices of VMs that the inventory, `previous` or the history have, and the `table` of rates lacks."""
    rated, found = pd.Index(table["vm_id"]), []

    def compare(expected: pd.Index, given: pd.Index, text: str) -> None:
        if len(missing := expected.difference(given)) > MOST_MISSING * len(expected):
            found.append(f"{len(missing):,} of the {len(expected):,} {text}, such as {missing[0]!r}.")

    compare(inventory.stopped.index[~inventory.stopped], rated, "that run by --inventory have no rate")
    if previous:
        settled = previous.rate.index[~previous.guardrail.isin(["little_history", ABSENT])]
        compare(settled, rated, "in --previous have no rate now")
    if previous and previous.start is not None:
        hour = int((previous.start - trace.timestamps(0)) // np.timedelta64(1, "h"))
        ran = pd.Index(trace.vm_ids)[trace.fleet.live[:, : max(hour, 0)][:, -1:].any(axis=1)]
        compare(ran.intersection(rated), previous.rate.index, "that ran then are not in --previous")
    # Against --previous a loss is named once, and not again after it was accepted.
    accepted = previous is not None and not previous.left_unaccepted("missing_vms")
    if len(rated) < (usual := _usual_count(trace)) * (0.5 if accepted else 1 - MOST_MISSING):
        last, hours = trace.vm_ids[trace.fleet.live[:, -1].argmax()], trace.fleet.live.shape[1]
        found.append(
            f"about {usual:,.0f} usually run, and {len(rated):,} have a row in the data's last day. It ends "
            f"with a row of {last!r} at {trace.timestamps(hours - 1)}Z."
        )
    warnings = [Notice(f"Missing VMs: {text}", "missing_vms") for text in found]
    if previous and not rated.isin(previous.rate.index).any():
        warnings.append(Notice("--previous lists none of these VMs, so no rate was held back by it."))
    return warnings
