"""Why each VM gets its rate, and why that is safe, in a few sentences."""

from typing import Any

import numpy as np
import pandas as pd

from protorail_jax.core.text import counted, percent
from protorail_jax.learning.prototype_policy import tells_kinds
from protorail_jax.policy import WARM_HOURS
from protorail_jax.trained.model import Model

_BECAUSE = {
    "": "",
    "pinned": " It is pinned at its full request.",
    "sustained_use": " Its sustained use raises that to {:.1%}.",
    "floor": " A floor raises that to {:.1%}.",
    "dead_band": " The previous {:.1%} stays, as the change is small.",
    "slow_decrease": " A slow decrease stops at {:.1%} for now.",
}
_COLUMNS = "rate advised_rate guardrail history_hours day_peak week_peak prototype exemplar_vm service vote"


def _why_safe(model: Model) -> str:
    """Of a VM that has peaked above its rate."""
    budget = percent(model.risk.risk)
    if not model.caution.budget_met:
        return f"that may not be safe, as no caution kept hot host-hours within {budget} in a replay."
    return f"it then uses cores that its neighbours leave idle. A replay kept hot hours within {budget}."


def reasons(table: pd.DataFrame, model: Model, hours_above: np.ndarray) -> list[str]:
    """`hours_above` counts the last week's hours in which a VM peaked above its rate."""
    noun, safe = "Of the kind" if tells_kinds(model.policy) else "Nearest to prototype", _why_safe(model)

    def reason(vm: Any, above: int) -> str:
        if vm.guardrail == "at_cap":
            return "Full request: it uses all of it half of the time, and may be starved or under-requested."
        if vm.guardrail == "little_history":
            lack = f"only {counted(vm.history_hours, 'hour')} of history, of the {WARM_HOURS} needed"
            return f"Full request: {lack if vm.history_hours < WARM_HOURS else 'no recent history'}."
        source = f"{noun} {vm.prototype} (like VM {vm.exemplar_vm})" if vm.exemplar_vm else f"By {model.name}"
        subject = "Its service" if vm.service and model.risk.level == "service" and not vm.vote else "It"
        voted = f", after a vote of {vm.vote:+g}" if vm.vote else ""
        peaks = f"It peaked above its rate in {counted(above, 'hour')} of the week; {safe}"
        peaks = peaks if above else "That covers every peak of the week."
        return (
            f"{source}. Peak use was {vm.day_peak:.0%} in the last day and {vm.week_peak:.0%} in the week; "
            f"{vm.history_hours} hours seen. {subject} needs {vm.advised_rate:.1%}{voted}."
            f"{_BECAUSE[vm.guardrail].format(vm.rate)} {peaks}"
        )

    rows = table.reindex(columns=_COLUMNS.split(), fill_value=0).itertuples(index=False)
    return list(map(reason, rows, hours_above.tolist()))
