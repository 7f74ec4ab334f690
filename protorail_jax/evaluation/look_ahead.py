"""Refusing a policy whose decisions move when the future does."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.evaluation import protocol
from protorail_jax.policy import Policy, Task


def _with_another_future(fleet: Fleet, hour: int) -> Fleet:
    def changed(series: np.ndarray) -> np.ndarray:
        series, live = np.array(series), fleet.live[:, hour:]
        series[:, hour:] = (0.97 - 0.9 * series[:, hour:].clip(0, 1)) * live.reshape(
            *live.shape, *[1] * (series.ndim - 2)
        )
        return series

    usage = [name for name in ("cpu", "mem", "net_kbps", "fine_cpu") if getattr(fleet, name) is not None]
    return fleet._replace(**{name: changed(getattr(fleet, name)) for name in usage})


def _reads_ahead(decide: Callable[..., Any], state: Any, fleet: Fleet, hours: np.ndarray, task: Task) -> bool:
    shape = (len(task.seeds), len(hours), len(fleet.live))

    def decisions(given: Fleet) -> np.ndarray:
        parts = jax.device_get(decide(state, given, hours, task)[:3])
        return np.stack([np.broadcast_to(part, shape) for part in parts])

    def moves(given: Fleet, last: int) -> bool:
        before, after = plain[:, :, : last + 1], decisions(given)[:, :, : last + 1]
        return not np.allclose(before, after, rtol=1e-4, atol=1e-5, equal_nan=True)

    plain = decisions(fleet)
    # A policy may decide only at the first hour of a period. One that draws its rates at random differs
    # from itself, and cannot be judged this way.
    return any(
        moves(_with_another_future(fleet, hours[last]), last) and not moves(fleet, len(hours))
        for last in (0, len(hours) - 1)
    )


def check(name: str, policy: Policy, state: Any, fleet: Fleet, hours: np.ndarray, task: Task) -> None:
    """Tries half a day of one cluster. `rates` and `scenarios` need no trial: they are handed no future."""
    source = task.scenario_source(policy)
    if policy.kind == "bound":
        return
    if source == "own" and policy.hours_ahead(task.site):
        raise InputError(f'Policy {name} reads the future by `hours_ahead`, which only kind = "bound" may.')
    own = [policy.beliefs] if source != "rates" else [policy.forecast] * bool(policy.why_not_deployable)
    if not own:
        return
    clusters = protocol.split_clusters(fleet, task.site.max_cluster_vms)
    fleet = protocol.cluster_fleet(fleet, max(clusters, key=len), alone=len(clusters) == 1)
    if any(_reads_ahead(method, state, fleet, hours[: HOURS_PER_DAY // 2 + 1], task) for method in own):
        raise InputError(
            f"Policy {name} reads the future: its decisions change with usage at or after their hour. "
            'For hour t, read usage before t only; or set kind = "bound" if it is meant as an oracle.'
        )
