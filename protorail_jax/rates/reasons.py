"""Why each VM gets its rate, and why that is safe, in a few sentences."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from protorail_jax.advice.targets import votes_of
from protorail_jax.core.text import counted, percent
from protorail_jax.learning.prototype_policy import learns, tells_kinds
from protorail_jax.policy import WARM_HOURS
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained.model import Model

_BECAUSE = {
    "": "",
    "pinned": " It is pinned at its full request.",
    "sustained_use": " Its sustained use raises that to {:.1%}.",
    "floor": " A floor raises that to {:.1%}.",
    "dead_band": " The previous {:.1%} stays, as the change is small.",
    "slow_decrease": " A slow decrease stops at {:.1%} for now.",
}
_COLUMNS = "rate advised_rate guardrail history_hours day_peak week_peak service vote"


def _why_safe(model: Model) -> str:
    """Of a VM that has peaked above its rate."""
    budget = percent(model.risk.risk)
    if not model.caution.budget_met:
        return f"that may not be safe, as no caution kept hot host-hours within {budget} in a replay."
    return f"it then uses cores that its neighbours leave idle. A replay kept hot hours within {budget}."


def _sources(table: pd.DataFrame, model: Model, trace: Trace, caution: float) -> list[tuple[str, str]]:
    """For each row, what set its rate: the sentence that opens its reason, and any that closes it."""
    if not model.prototypes:
        return [(f"By {model.name}.", "")] * len(table)
    noun = "Of the kind" if tells_kinds(model.policy) else "Nearest to prototype"
    openings = [f"{noun} {vm.prototype} (like VM {vm.exemplar_vm})" for vm in table.itertuples()]
    if "prototype_share" in table:
        learned = [vote for vote in votes_of(model.advice, trace) if learns(model.policy, vote)]

        def by_its_curve(opening: str, kind: str, share: float, rate: float) -> tuple[str, str]:
            vote = sum(each.vote for each in learned if each.kind == kind)
            curve = f"whose curve has learned a vote of {vote:+g} and" if vote else "whose curve"
            return (
                f"{opening}, {curve} weighs {share:.0%} in the model's {rate:.1%}; caution is {caution:.2f}.",
                "",
            )

        rates = scipy.special.expit(table["logit"])
        return list(map(by_its_curve, openings, table["prototype"], table["prototype_share"], rates))
    # Under any other head the nearest prototype only describes the VM, and may add little to its rate.
    closings = [" That prototype describes it, and need not have set its rate."] * len(table)
    if len((terms := table.filter(regex=r"^contribution_\d+$")).columns):
        names = [model.prototypes[index].name for index in terms.abs().to_numpy().argmax(axis=1)]
        closings = [f" All prototypes add to its rate; the largest term is that of {name}." for name in names]
    return [(f"{opening}.", closing) for opening, closing in zip(openings, closings, strict=True)]


def reasons(
    table: pd.DataFrame, model: Model, trace: Trace, caution: float, hours_above: np.ndarray
) -> list[str]:
    """A reason for each row of `recommend`'s table, whose rates are for the `trace` and at this `caution`.

    `hours_above` counts the last week's hours in which a VM peaked above its rate.
    """
    safe = _why_safe(model)

    def reason(vm: Any, above: int, source: tuple[str, str]) -> str:
        if vm.guardrail == "at_cap":
            return "Full request: it uses all of it half of the time, and may be starved or under-requested."
        if vm.guardrail == "little_history":
            lack = f"only {counted(vm.history_hours, 'hour')} of history, of the {WARM_HOURS} needed"
            return f"Full request: {lack if vm.history_hours < WARM_HOURS else 'no recent history'}."
        subject = "Its service" if vm.service and model.risk.level == "service" and not vm.vote else "It"
        voted = f", after a vote of {vm.vote:+g}" if vm.vote else ""
        peaks = f"It peaked above its rate in {counted(above, 'hour')} of the week; {safe}"
        peaks = peaks if above else "That covers every peak of the week."
        return (
            f"{source[0]} Peak use was {vm.day_peak:.0%} in the last day and {vm.week_peak:.0%} in the week; "
            f"{vm.history_hours} hours seen. {subject} needs {vm.advised_rate:.1%}{voted}."
            f"{_BECAUSE[vm.guardrail].format(vm.rate)} {peaks}{source[1]}"
        )

    rows = table.reindex(columns=_COLUMNS.split(), fill_value=0).itertuples(index=False)
    return list(map(reason, rows, hours_above.tolist(), _sources(table, model, trace, caution)))
