"""Knowledge in the loop: votes become gate arrays by pure functions, and a loop on the host asks for them."""

from protorail_jax.kitl.dialogue import (
    ActionVote,
    Merge,
    PairVote,
    PrototypeVote,
    Query,
    Reply,
    Split,
    VmVote,
)
from protorail_jax.kitl.gates import Votes, gates_of, no_votes
from protorail_jax.kitl.loop import train_with_feedback

__all__ = [
    "ActionVote",
    "Merge",
    "PairVote",
    "PrototypeVote",
    "Query",
    "Reply",
    "Split",
    "VmVote",
    "Votes",
    "gates_of",
    "no_votes",
    "train_with_feedback",
]
