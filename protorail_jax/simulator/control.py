"""Online risk control: an integral controller on log caution, after adaptive conformal inference."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.fleet import HOURS_PER_WEEK

# Overspending by a whole week's budget raises caution by about this share; a calm week lowers it as much.
GAIN = 0.1
# One burst can make every host hot at once. So an hour counts for at most this many weeks of budget.
MOST_WEEKS_AN_HOUR = 1.0


class Control(NamedTuple):
    risk: Numeric  # [] the budget, as a share of host-hours
    least: Numeric  # [] caution
    most: Numeric  # [] caution
    floor_from: Numeric = math.inf  # [] as in `Forecast.rate`


class Controller(NamedTuple):
    """The caution of one replay."""

    caution: Numeric  # [] at the first hour
    gain: Numeric  # [] 0 holds it
    control: Control
    applies: Array  # [T] bool, the hours in which a changed caution comes into force


def next_caution(caution: Numeric, hot: Numeric, hosts: Numeric, gain: Numeric, control: Control) -> Array:
    """Caution after an hour in which `hot` of `hosts` were hot. A gain of 0 holds it."""
    overspent_weeks = (hot - control.risk * hosts) / (control.risk * jnp.maximum(hosts, 1) * HOURS_PER_WEEK)
    moved = caution * jnp.exp(gain * jnp.minimum(overspent_weeks, MOST_WEEKS_AN_HOUR))
    return jnp.where(gain > 0, jnp.clip(moved, control.least, control.most), caution)
