"""Standing advice in a plan, which has no model to tell its kinds."""

import re
from collections.abc import Sequence

import numpy as np

from protorail_jax.advice.targets import on_members
from protorail_jax.core.notices import Notice
from protorail_jax.core.votes import Vote
from protorail_jax.learning import kinds
from protorail_jax.learning.vm_examples import summaries
from protorail_jax.model.signature import behaviour_of
from protorail_jax.telemetry.trace import Trace


def on_vms(votes: Sequence[Vote], trace: Trace) -> tuple[tuple[Vote, ...], list[Notice]]:
    """Only down-votes change a plan. One on a kind goes to each VM whose own last week earns that name."""
    hours = trace.fleet.live.shape[1]
    votes = [vote for vote in votes if vote.vote < 0 and vote.stop > hours]
    if all(vote.vms for vote in votes):
        return tuple(votes), []
    behaviours = map(behaviour_of, summaries(trace.fleet, np.array([hours - 1]))[1][0])
    names = [{kinds.name_of(each, in_step) for in_step in (0, 1)} for each in behaviours]

    def members_of(kind: str) -> np.ndarray:
        name = re.sub(r" \d+$", "", kind)  # a model numbers the kinds that earn one name
        return np.array([name in own for own in names])

    text = "The advice names {!r}, which is no VM, service or pattern, nor a kind that a VM here behaves as."
    lost = [vote.kind for vote in votes if vote.kind and not members_of(vote.kind).any()]
    return on_members(votes, members_of), [Notice(text.format(kind), "unmatched_pin") for kind in lost]
