"""Votes that outlast one training: which VMs and hours they apply to, and what they do to a rate."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from protorail_jax.core.arrays import Array, Numeric, namespace

MOST_VOTE = 5


class Vote(NamedTuple):
    """A vote on some VMs, or on all VMs of a kind. A negative one means riskier than they look."""

    vote: float
    vms: tuple[int, ...] = ()  # indices in the trace
    kind: str = ""  # a prototype's name
    start: float = -math.inf  # hours of the trace
    stop: float = math.inf  # the first hour to which it no longer applies

    @property
    def is_learnable(self) -> bool:
        """It is on a kind and has no dates. No feature of a VM holds its name, or the date."""
        return bool(self.kind) and (self.start, self.stop) == (-math.inf, math.inf)

    def in_force(self, hours: Array, period: float) -> Array:
        """[T] for the `period` from each hour. A down-vote needs to touch it, and an up-vote to cover it."""
        if self.vote > 0:
            return (hours >= self.start) & (hours + period <= self.stop)
        return (hours + period > self.start) & (hours < self.stop)


def tally(
    votes: Iterable[Vote],
    vms: np.ndarray,
    hours: np.ndarray,
    period: float = 1,
    kinds: Mapping[str, np.ndarray] | None = None,
) -> np.ndarray:
    """[T, V] F of Def. 2, for the trace's `vms`. `kinds` has masks by name, which broadcast to [T, V]."""
    total = np.zeros((len(hours), len(vms)), np.float32)
    for vote in votes:
        target = (kinds or {}).get(vote.kind, False) if vote.kind else np.isin(vms, vote.vms)
        total += vote.vote * (vote.in_force(hours, period)[:, None] & target)
    return total


def gate(votes: Numeric) -> Array:
    """Φ = exp(−tanh F): 1 without votes, up to e when voted down, down to 1/e when voted up."""
    xp = namespace(votes)
    return xp.exp(-xp.tanh(votes)).astype(np.float32)


def extra_share(votes: Numeric) -> Array:
    """What down-votes add, as a share of the VM's size. No multiple of an idle VM's rate covers a surge."""
    xp = namespace(votes)
    return -xp.expm1(xp.minimum(votes, 0))


def applied(base: Numeric, margin: Numeric, votes: Array) -> tuple[Array, Array]:
    """The two parts of a rate, base + caution × margin, after the summed `votes`.

    A down-vote adds to a rate, and an up-vote multiplies it by its gate. A full request stays one.
    """
    xp = namespace(base, votes)
    factor = xp.where(xp.asarray(base) >= 1, 1, gate(votes.clip(0)))
    return base * factor + extra_share(votes), margin * factor
