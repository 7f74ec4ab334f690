"""A policy's decisions in the simulator: as trained, calibrated on the past, and in hindsight."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from protorail_jax.core.arrays import Array, Numeric

from .domain import Domain, span
from .panel import FIRST_PANDEMIC_QUARTER
from .simulator import Market, settle

# Caution divides the action. The sweep is densest near 1, the policy as trained.
CAUTIONS = np.round(np.exp(np.sinh(np.linspace(-3, 3, 21)) / 14), 4)
_MOST_CAUTION = 64.0


@jax.jit
def caution_for(market: Market, action: Array, risk: Array) -> Array:
    """[S] the least caution that keeps [S, N] actions within the budget, by bisection."""

    def halve(step: Array, safe: Array) -> Array:
        bolder = safe * _MOST_CAUTION ** -(0.5**step)
        denied = settle(market, action / bolder[:, None]).denied.sum(axis=-1)
        return jnp.where(denied <= risk * market.boardings.sum(axis=-1), bolder, safe)

    return jax.lax.fori_loop(0, 22, halve, jnp.full(len(action), _MOST_CAUTION))


def periods(domain: Domain) -> dict[str, np.ndarray]:
    """[T, E] masks by name: the whole test, then its parts before and from 2020 if it has both."""
    test, later = domain.split.test, domain.panel.quarters[:, None] >= FIRST_PANDEMIC_QUARTER
    return {span(domain.panel, mask): mask for mask in (test, test & ~later, test & later) if mask.any()}


def _scores(domain: Domain, action: np.ndarray, caution: Numeric, period: np.ndarray) -> pd.DataFrame:
    """A row a seed. Money is in dollars a quarter, for all carriers together."""
    market, counted = domain.world.market, period[domain.split.test]
    caution = np.broadcast_to(np.asarray(caution, np.float32), len(action))
    action = np.minimum(action / caution[:, None], 1)
    denied, cost, profit = (np.asarray(x, float) @ counted for x in settle(market, action))
    quarters, boardings = period.any(axis=1).sum(), market.boardings @ counted.astype(float)
    extra_tickets = action * domain.options.most_extra_tickets / domain.options.seats
    columns = {
        "seed": domain.seeds,
        "cost": cost / quarters,
        "profit": profit / quarters,
        "denial_rate": denied / boardings,
        "overbooking": (extra_tickets * market.boardings) @ counted / boardings,
        "caution": caution,
    }
    return pd.DataFrame(columns)


def score(domain: Domain, actions: np.ndarray) -> dict[str, pd.DataFrame]:
    """The tables "results" (calibrated, the whole test), "periods" and "frontier", from [S, T, E] actions."""
    split = domain.split
    actions = np.broadcast_to(actions, (len(domain.seeds), *split.test.shape)).astype(np.float32)
    if not np.isfinite(actions[:, domain.active]).all():
        raise ValueError("training diverged; lower --learning_rate")
    action = actions[:, split.test]

    def at_budget(market: Market, action: np.ndarray) -> np.ndarray:
        return np.where(action.any(axis=1), caution_for(market, action, domain.risk), 1)

    calibrated = at_budget(domain.reported_market(split.calibration), actions[:, split.calibration])
    rows = []
    for name, period in periods(domain).items():
        counted = period[split.test]
        market = domain.world.market._replace(boardings=domain.world.market.boardings * counted)
        cautions: dict[str, Numeric] = {
            "as_trained": 1.0,
            "calibrated": calibrated,
            "hindsight": at_budget(market, action * counted),
        }
        for basis, caution in cautions.items():
            rows.append(_scores(domain, action, caution, period).assign(period=name, basis=basis))
    _, results, in_hindsight = rows[:3]
    return {
        "results": results.drop(columns=["period", "basis"]).assign(profit_at_risk=in_hindsight["profit"]),
        "periods": pd.concat(rows, ignore_index=True),
        "frontier": pd.concat([_scores(domain, action, c, split.test) for c in CAUTIONS], ignore_index=True),
    }
