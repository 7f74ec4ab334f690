"""Losses and the one trainer: pure functions, for one seed. Then ProtoRAIL as a Policy (docs/api.md)."""

from protorail_jax.learning.adversarial import Adversarial
from protorail_jax.learning.examples import Batch, Examples, make_examples
from protorail_jax.learning.host_loss import HostLoss
from protorail_jax.learning.losses import (
    Gates,
    Terms,
    diversity,
    interpretable,
    neutral_gates,
    representative,
)
from protorail_jax.learning.objectives import CrossEntropy, Expectile, Objective, Quantile
from protorail_jax.learning.prototype_policy import OURS, PAPER, PrototypePolicy
from protorail_jax.learning.prototype_rules import FixedKinds, FreePrototypes, LearnedKinds
from protorail_jax.learning.trainer import Trainer, TrainState, full_loss, gated_loss, init_seeds
from protorail_jax.learning.vm_examples import examples_of

__all__ = [
    "OURS",
    "PAPER",
    "Adversarial",
    "Batch",
    "CrossEntropy",
    "Examples",
    "Expectile",
    "FixedKinds",
    "FreePrototypes",
    "Gates",
    "HostLoss",
    "LearnedKinds",
    "Objective",
    "PrototypePolicy",
    "Quantile",
    "Terms",
    "TrainState",
    "Trainer",
    "diversity",
    "examples_of",
    "full_loss",
    "gated_loss",
    "init_seeds",
    "interpretable",
    "make_examples",
    "neutral_gates",
    "representative",
]
