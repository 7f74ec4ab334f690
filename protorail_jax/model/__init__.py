"""Encoders, prototype distances and the policy over them: pure functions, for one seed (docs/api.md)."""

from protorail_jax.model.encoders import Encoder, LstmEncoder, Observation, SummaryEncoder, TransformerEncoder
from protorail_jax.model.features import observe
from protorail_jax.model.heads import Head, LinearHead, MixtureHead, QuadraticHead
from protorail_jax.model.prototypes import (
    Params,
    embed,
    nearest,
    quadratic_form,
    quadratic_rates,
    rates,
    squared_distances,
)

__all__ = [
    "Encoder",
    "Head",
    "LinearHead",
    "LstmEncoder",
    "MixtureHead",
    "Observation",
    "Params",
    "QuadraticHead",
    "SummaryEncoder",
    "TransformerEncoder",
    "embed",
    "nearest",
    "observe",
    "quadratic_form",
    "quadratic_rates",
    "rates",
    "squared_distances",
]
