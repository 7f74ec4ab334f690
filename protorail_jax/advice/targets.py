"""From rows of advice to votes on a trace's VMs and kinds, and back."""

import math
from collections.abc import Callable, Collection, Iterable

import numpy as np

from protorail_jax.advice.table import KIND, VM, Row
from protorail_jax.core.arrays import Array
from protorail_jax.core.errors import InputError
from protorail_jax.core.patterns import matching
from protorail_jax.core.votes import Vote
from protorail_jax.telemetry.trace import Trace


def _vms(target: str, trace: Trace) -> tuple[int, ...]:
    """A VM's id is no pattern. Replicas share one rate, so each stands for all of its container's."""
    names = [trace.container_of.get(vm_id, vm_id) for vm_id in trace.vm_ids]
    only_vm = target.startswith(VM) and target not in names
    target = target.removeprefix(VM).strip() if only_vm else target
    target = target if only_vm and target in names else trace.listed_as.get(target, target)
    target = trace.container_of.get(target, target)
    found = np.array([name == target for name in names]) if target in names else matching(target, names)
    if not only_vm:
        found |= np.append(matching(target, trace.services), False)[trace.fleet.service]
    return tuple(np.flatnonzero(found).tolist())


def votes_of(rows: Iterable[Row], trace: Trace) -> tuple[Vote, ...]:
    """Finds each row's VMs in `trace`. A target that is no VM, service or pattern is taken for a kind."""
    found = ((row.as_vote(trace.start), _vms(row.target, trace)) for row in rows)
    return tuple(vote._replace(vms=vms, kind="") if vms else vote for vote, vms in found)


def on_members(votes: Iterable[Vote], members_of: Callable[[str], Array]) -> tuple[Vote, ...]:
    """Turns each vote on a kind into one on its VMs. `members_of` gives a [V] mask for a kind's name."""
    return tuple(
        vote._replace(vms=tuple(np.flatnonzero(members_of(vote.kind)).tolist()), kind="")
        if vote.kind
        else vote
        for vote in votes
    )


def rows_of(votes: Iterable[Vote], trace: Trace, note: str = "") -> tuple[Row, ...]:
    """Names the targets of `votes` that have no dates. A container gets the lowest of its replicas'."""

    def targets(vote: Vote) -> list[str]:
        kinds = [KIND * bool(_vms(vote.kind, trace)) + vote.kind] if vote.kind else []
        names = [trace.container_of.get(trace.vm_ids[vm], trace.vm_ids[vm]) for vm in vote.vms]
        return kinds + [VM * (_vms(name, trace) != _vms(VM + name, trace)) + name for name in names]

    lowest: dict[str, float] = {}
    for vote in votes:
        for target in targets(vote):
            lowest[target] = min(float(vote.vote), lowest.get(target, math.inf))
    return tuple(Row(target, vote, note) for target, vote in lowest.items())


def lost_targets(votes: Iterable[Vote], kinds: Collection[str]) -> list[str]:
    """A sentence for each vote whose target is no VM, nor among the names of `kinds`."""
    known = f", nor a kind ({', '.join(kinds)})" if kinds else ""
    lost = (vote.kind for vote in votes if not vote.vms and vote.kind not in kinds)
    return [f"The advice names {name!r}, which is no VM, service or pattern{known}." for name in lost]


def check_targets(votes: Iterable[Vote], kinds: Collection[str]) -> None:
    """Refuses the first of the `lost_targets`."""
    for problem in lost_targets(votes, kinds):
        raise InputError(f"{problem} Correct that row of --advice, or remove it.")
