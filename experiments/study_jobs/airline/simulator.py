"""Sold-out flights with binomial show-ups: denied boardings, their cost, and the extra profit.

Action 1 sells `most_extra_tickets` beyond the seats of each sold-out flight, and 0 sells none; a fraction of
a ticket is sold on that share of the flights. The axis X counts extra tickets from 0 to the most.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.devices import sharded_vmap
from protorail_jax.evaluation.airline_options import AirlineOptions


class Outcome(NamedTuple):
    """Of a carrier's quarter."""

    denied: Array  # passengers
    cost: Array  # dollars of compensation
    profit: Array  # dollars of fares, from seats that would have flown empty


class Market(NamedTuple):
    """What every number of extra tickets would bring, so that all policies meet the same passengers."""

    boardings: Array  # [...] 0 where nothing flies
    outcomes: Outcome  # [..., X]


def expected_denied(show_rate: Numeric, options: AirlineOptions) -> np.ndarray:
    """[..., X] on one flight: an extra ticket's holder is denied if they show up and the seats are taken."""
    show_rate, seats = np.asarray(show_rate, float)[..., None], options.seats
    full = scipy.stats.binom.sf(seats - 1, seats + np.arange(options.most_extra_tickets), show_rate)
    return np.insert(np.cumsum(show_rate * full, axis=-1), 0, 0, axis=-1)


def _market(boardings: Array, shown: Array, denied: Array, options: AirlineOptions) -> Market:
    """From [..., X] means a flight: extra tickets' holders who show up, and passengers without a seat."""
    flights = options.sellout_share / options.seats * np.asarray(boardings)[..., None]
    shown, denied = flights * np.asarray(shown), flights * np.asarray(denied)
    outcomes = Outcome(denied, options.payment * denied, options.fare * (shown - denied))
    return jax.tree.map(np.float32, Market(np.asarray(boardings), outcomes))


def expected_market(boardings: Array, show_rate: Array, options: AirlineOptions) -> Market:
    """The mean over infinitely many flights."""
    shown = np.asarray(show_rate)[..., None] * np.arange(options.most_extra_tickets + 1)
    return _market(boardings, shown, expected_denied(show_rate, options), options)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _fly(seeds: Array, show_rates: Array, seats: int, extra_tickets: int, flights: int) -> Array:
    """[S, N, X, 2]: the `shown` and `denied` of `_market`."""

    def quarter(key_and_rate: tuple[Array, Array]) -> Array:
        key, show_rate = key_and_rate
        seat_key, extra_key = jax.random.split(key)
        no_shows = jax.scipy.stats.binom.pmf(jnp.arange(seats + 1), seats, 1 - show_rate)
        empty_seats = jax.random.choice(seat_key, seats + 1, (flights,), p=no_shows)

        def sell_one(shown: jax.Array, shows_up: Array) -> tuple[jax.Array, Array]:
            shown += shows_up
            return shown, jnp.stack([shown.mean(), jnp.maximum(shown - empty_seats, 0).mean()])

        shows_up = jax.random.bernoulli(extra_key, show_rate, (extra_tickets, flights))
        return jnp.pad(jax.lax.scan(sell_one, jnp.zeros_like(empty_seats), shows_up)[1], ((1, 0), (0, 0)))

    def one_seed(own: tuple[Array, Array], _: None) -> Array:
        seed, show_rate = own
        return jax.lax.map(quarter, (jax.random.split(jax.random.key(seed), len(show_rate)), show_rate))

    return sharded_vmap(one_seed)((seeds, show_rates), None)


def simulate(seeds: Sequence[int], boardings: Array, show_rate: Array, options: AirlineOptions) -> Market:
    """Draws `options.flights` flights for each of [S, N] carrier-quarters."""
    means = _fly(np.asarray(seeds), show_rate, options.seats, options.most_extra_tickets, options.flights)
    shown, denied = np.moveaxis(np.asarray(means), -1, 0)
    return _market(boardings, shown, denied, options)


@jax.jit
def settle(market: Market, action: Array) -> Outcome:
    """The outcome of actions in the shape of `market.boardings`."""
    tickets = jnp.arange(market.outcomes.denied.shape[-1])
    weights = jnp.maximum(1 - jnp.abs(jnp.clip(action, 0, 1)[..., None] * (len(tickets) - 1) - tickets), 0)
    return jax.tree.map(lambda curve: (weights * curve).sum(axis=-1), market.outcomes)
