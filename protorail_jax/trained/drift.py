"""Whether a fleet still looks like the one that a model was trained on."""

from typing import NamedTuple

import numpy as np

from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet

USAGE_BANDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.7)  # edges, as shares of the vCPUs
MOST_LOAD_CHANGE = 1.5  # a factor, either way
MOST_MIX_CHANGE = 0.2  # the share of VM-hours that would have to change band (total variation)


class Reference(NamedTuple):
    """A fleet's last week."""

    load: float  # cores used for each vCPU
    mix: list[float]  # the share of VM-hours in each of the USAGE_BANDS
    columns: list[str]  # the optional inputs that had values


def reference_of(fleet: Fleet) -> Reference:
    """Sums up the last week of `fleet`, for a checkpoint to keep."""
    week = slice(-HOURS_PER_WEEK, None)
    cpu, vcpus, hours = fleet.cpu[:, week], fleet.vcpus[:, week], max(int(fleet.live[:, week].sum()), 1)
    at_least = np.array([hours, *((cpu >= edge).sum() for edge in USAGE_BANDS), 0])
    optional = {
        "memory_gb": fleet.memory_gb[:, week],
        "mem_peak": fleet.mem[:, week],
        "net_kbps": fleet.net_kbps[:, week],
        "service": fleet.service >= 0,
    }
    return Reference(
        load=float((cpu * vcpus).sum(dtype=np.float64) / max(vcpus.sum(dtype=np.float64), 1e-9)),
        mix=(-np.diff(at_least) / hours).tolist(),
        columns=[name for name, values in optional.items() if values.any()],
    )


def drift_warnings(then: Reference, now: Reference) -> list[str]:
    """A warning if the fleet `now` differs much from the one that the model was trained on `then`."""
    warnings = []
    if max(now.load, then.load) > MOST_LOAD_CHANGE * min(now.load, then.load):
        warnings.append(f"mean use is {now.load:.1%} of the vCPUs, against {then.load:.1%} in training")
    if (moved := np.abs(np.subtract(now.mix, then.mix)).sum() / 2) > MOST_MIX_CHANGE:
        warnings.append(f"{moved:.0%} of VM-hours lie at other levels of use than in training")
    if differing := sorted(set(then.columns) ^ set(now.columns)):
        warnings.append(f"only one of this data and the training data has {', '.join(differing)}")
    if not warnings:
        return []
    return [f"Drift: {'; '.join(warnings)}. The risk budget may not hold; run `train` on this data."]
