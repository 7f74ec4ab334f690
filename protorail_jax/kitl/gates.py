"""One seed's answers so far: its summed votes, which become gates (Def. 2), and its prototypes' names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import numpy as np

from protorail_jax.core.arrays import Array
from protorail_jax.core.votes import gate
from protorail_jax.learning.losses import Gates
from protorail_jax.learning.trainer import TrainState


class Votes(NamedTuple):
    """The summed votes F of Def. 2. A negative vote means bad."""

    prototype: Array  # [K]
    pair: Array  # [K, K] symmetric
    action: Array  # [E]


class Answered(NamedTuple):
    """One seed's model with the answers so far applied, as NumPy arrays."""

    state: TrainState
    votes: Votes
    names: Mapping[int, str]
    typed: frozenset[str] = frozenset()  # the names that answers gave
    regrouped: float = 0.0  # as in Estimate

    def voted(self, field: str, index: Any, value: int) -> "Answered":
        """With `value` added to that `field` of the votes, at `index`."""
        tally = np.array(getattr(self.votes, field))
        tally[index] += value
        return self._replace(votes=self.votes._replace(**{field: tally}))


def no_votes(slots: int, entities: int) -> Votes:
    """Returns votes of all zeros, for K prototype `slots` and E `entities`."""
    return Votes(np.zeros(slots), np.zeros((slots, slots)), np.zeros(entities))


def gates_of(votes: Votes) -> Gates:
    """Turns votes into gates, Φ = exp(−tanh F): 1 without votes, up to e if bad, down to 1/e if good."""
    chex.assert_rank(list(votes), [1, 2, 1])
    chex.assert_shape(votes.pair, 2 * votes.prototype.shape)
    return Gates(*map(gate, votes))
