"""A model's view of the hour that follows a fleet's data, computed as the back-test would."""

import operator
from typing import NamedTuple

import jax
import numpy as np

from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.core.memo import Memo
from protorail_jax.evaluation import protocol
from protorail_jax.learning.inference import explain
from protorail_jax.learning.prototype_policy import has_prototypes
from protorail_jax.model.prototypes import Outputs
from protorail_jax.trained.model import Model

PRESENT_HOURS = HOURS_PER_DAY  # a VM without a row for longer than this has left


class NextPeriod(NamedTuple):
    """[V] each, as in a Forecast."""

    base: Array
    margin: Array
    floor: Array
    explained: Outputs | None  # if the policy has prototypes


def last_seen(fleet: Fleet) -> np.ndarray:
    """[V] each VM's last live hour."""
    return fleet.live.shape[1] - 1 - fleet.live[:, ::-1].argmax(axis=1)


def next_hour(fleet: Fleet) -> Fleet:
    """The one hour after the data: recent VMs run on at their last sizes, and their use is unknown."""
    last = last_seen(fleet)[:, None]
    present = fleet.live[:, -PRESENT_HOURS:].max(axis=1, keepdims=True)
    unknown = Fleet._make(np.zeros_like(field) if np.ndim(field) >= 2 else field for field in fleet.before(1))
    sizes = {
        name: np.take_along_axis(getattr(fleet, name), last, 1) * present for name in ("vcpus", "memory_gb")
    }
    return unknown._replace(live=present, **sizes)


def with_next_hour(fleet: Fleet) -> Fleet:
    """`fleet`, with its `next_hour` appended."""
    pairs = zip(fleet, next_hour(fleet), strict=True)
    return Fleet._make(np.hstack([past, now]) if np.ndim(past) >= 2 else past for past, now in pairs)


def _of_cluster(model: Model, fleet: Fleet) -> NextPeriod:
    hours, parameters = np.array([fleet.live.shape[1] - 1]), model.as_only_seed
    memo = Memo()
    forecast = model.policy._rates_over(parameters, fleet, hours, memo)
    explained = (
        explain(model.policy.encoder, model.policy.head, parameters, fleet, hours, memo)
        if has_prototypes(model.policy)
        else None
    )
    base, margin, floor = (np.ravel(part) for part in forecast[:3])
    return NextPeriod(base, margin, floor, jax.tree.map(lambda field: field[0, 0], explained))


def next_period(model: Model, fleet: Fleet) -> NextPeriod:
    """Cluster by cluster, which bounds memory and gives each VM the neighbours it has in a back-test."""
    clusters = protocol.split_clusters(fleet, model.site.max_cluster_vms)
    parts = []
    for members in clusters:
        cluster = with_next_hour(protocol.cluster_fleet(fleet, members, alone=len(clusters) == 1))
        parts.append(jax.tree.map(operator.itemgetter(slice(len(members))), _of_cluster(model, cluster)))
    restore = np.argsort(np.concatenate(clusters))
    return jax.tree.map(lambda *fields: np.concatenate(fields)[restore], *parts)
