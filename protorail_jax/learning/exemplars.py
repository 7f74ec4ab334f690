"""The real VM behind each prototype."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from protorail_jax.core.arrays import Tree
from protorail_jax.core.fleet import Fleet
from protorail_jax.learning import inference, kinds, vm_examples
from protorail_jax.learning.prototype_policy import PrototypePolicy, params_of
from protorail_jax.model.features import WINDOW_HOURS
from protorail_jax.policy import Task
from protorail_jax.telemetry.trace import Trace

# An exemplar is there to be looked at, so it should show this much of a week, or of what the data has.
_WHOLE = 0.75


class Prototype(NamedTuple):
    """A live prototype, and the real week of a VM that lies nearest to it."""

    slot: int
    name: str
    vm_id: str
    until: str  # the week ends before this hour
    trajectory: list[float | None]  # hourly peaks, oldest first; None where the VM had no row


def _hours_shown(past: Fleet, hours: np.ndarray) -> np.ndarray:
    """[T, V] how many hours each VM was live in the week before each of `hours`."""
    return past.hours_seen(hours) - past.hours_seen(np.maximum(hours - WINDOW_HOURS, 0))


def _nearest_examples(policy: PrototypePolicy, parameters: Tree, past: Fleet, task: Task) -> Tree:
    """The [K] VMs and [K] hours of Eq. 4's argmin."""
    vms, hours = vm_examples.training_vms(past), vm_examples.training_hours(past)
    examples, model = policy.examples(past, task), (params_of(parameters), parameters["alive"])
    shown = _hours_shown(past, hours)[:, vms] * (np.asarray(examples.size) > 0)
    examples = examples._replace(size=examples.size * (shown >= _WHOLE * shown.max()))
    time, entity = inference.exemplars(policy.encoder, policy.head, *model, examples)
    return vms[entity], hours[time]


def _typical_members(prototypes: np.ndarray, past: Fleet) -> Tree:
    """The [K] present VMs whose last week lies nearest to each kind, and the [K] hours at which it ends."""
    vms, end = vm_examples.training_vms(past), past.observed_hours()[-1:]
    points = vm_examples.summaries(past.select(vms), np.repeat(end, 2))[1][0]  # as compiled for training
    shown = _hours_shown(past, end)[0, vms] * past.live[vms, end[0]]
    whole = shown >= _WHOLE * shown.max()
    return vms[whole][kinds.nearest_centre(prototypes, points[whole])], np.repeat(end, len(prototypes))


def prototypes_of(
    policy: PrototypePolicy, parameters: Tree, names: Mapping[int, str], trace: Trace, task: Task
) -> tuple[Prototype, ...]:
    """One seed's live prototypes, with exemplars from the trace that it was trained on."""
    past = trace.fleet
    if policy.rule.tells_kinds:
        vms, hours = _typical_members(np.asarray(policy.rule.place(parameters["prototypes"])), past)
    else:
        vms, hours = _nearest_examples(policy, parameters, past, task)

    def prototype(slot: int) -> Prototype:
        vm, week = vms[slot], range(hours[slot] - WINDOW_HOURS, hours[slot])
        peaks = [round(float(past.cpu[vm, t]), 4) if t >= 0 and past.live[vm, t] else None for t in week]
        until = f"{trace.timestamps(hours[slot])}Z"
        return Prototype(slot, names.get(slot, f"P{slot}"), trace.vm_ids[vm], until, peaks)

    return tuple(map(prototype, np.flatnonzero(parameters["alive"]).tolist()))
