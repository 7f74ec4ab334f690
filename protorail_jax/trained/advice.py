"""What a model hands on: its standing advice to the data in hand, and its kinds to the next training."""

import dataclasses

from protorail_jax.advice.targets import lost_targets, on_members, votes_of
from protorail_jax.core.text import counted
from protorail_jax.learning import kinds
from protorail_jax.learning.prototype_policy import PrototypePolicy, learns
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained.model import Model
from protorail_jax.trained.next_period import next_period


def advised_on(model: Model, trace: Trace) -> tuple[Model, list[str]]:
    """With those `votes` on this trace's VMs that it has not learned, and a warning for each lost target."""
    votes, slots = votes_of(model.advice, trace), {each.name: each.slot for each in model.prototypes}
    gone = lost_targets([vote for vote in votes if vote.stop > trace.fleet.live.shape[1]], slots)
    votes = tuple(vote for vote in votes if not learns(model.policy, vote))
    if any(vote.kind in slots for vote in votes) and (explained := next_period(model, trace.fleet).explained):
        votes = on_members(votes, lambda kind: explained.prototype == slots.get(kind, -1))
    return dataclasses.replace(model, votes=votes), gone


def advice_left_out(model: Model) -> str:
    """The warning of a command that takes only the kinds of a `model` with advice."""
    return (
        f"--checkpoint hands on kinds, but not its {counted(len(model.advice), 'row')} of advice; "
        "give them as --advice if they still hold."
    )


def keeping_kinds(policy: PrototypePolicy, earlier: Model) -> PrototypePolicy:
    """`policy`, set to train with the kinds and names of the `earlier` model. Both must tell kinds."""
    names = {each.slot: each.name for each in earlier.prototypes}
    return dataclasses.replace(policy, kept_kinds=kinds.kinds_of(earlier.parameters["prototypes"], names))
