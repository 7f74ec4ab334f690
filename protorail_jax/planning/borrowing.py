"""With `--checkpoint`, a new VM borrows the hours of VMs of its service and likely kind."""

import jax
import numpy as np
import pandas as pd

from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.learning import new_vms
from protorail_jax.planner.consolidation.usage import window
from protorail_jax.policy import Recent

BORROWERS = ("short_history", "new")


def lenders(
    kinds: np.ndarray | None, fleet: Fleet, vms: pd.DataFrame, basis: pd.Series, end: int
) -> np.ndarray:
    """[V, W] for each of a cluster's `vms` and hour before `end`, the VM whose use it takes; -1 for none.

    Args:
        kinds: [K, M] a model's live prototypes. Without them, no VM borrows.
        basis: What each VM counts as, from `demand.bases`.
    """
    rows, borrows = vms["row"].to_numpy(), basis.isin(BORROWERS).to_numpy()
    lends = ((basis == "history") & ~vms["stopped"] & (vms["role"] == "")).to_numpy()
    live = window(fleet.live, rows, end)
    if kinds is None or not (borrows.any() and lends.any()):
        return np.full(live.shape, -1)
    service, hour = pd.factorize(vms["service"].replace("", None))[0], fleet.first_hour_of_week + end
    vcpus = vms["vcpus"].to_numpy()
    recent = Recent(window(fleet.cpu, rows, end)[..., None], live, vcpus, service, hour % HOURS_PER_WEEK)
    lender = jax.jit(new_vms.lenders)(kinds, np.ones(len(kinds), bool), recent, lends)
    return np.where(borrows[:, None], lender, -1)
