"""What hosts cost: licences, power and the user's own figures. A price that nobody gave is 0."""

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.text import listed
from protorail_jax.planning.options import PlanOptions

KWH_A_WATT_YEAR = 8760 / 1000


def or_zero(figures: pd.Series) -> pd.Series:
    """A figure that only some hosts have stays unknown for the others."""
    return figures if figures.notna().any() else figures.fillna(0)


def _fixed_cost(hosts: pd.DataFrame, options: PlanOptions) -> pd.Series:
    """A year's, of hosts that have their `licensed_cores`."""
    return or_zero(hosts["cost_per_year"]) + options.licence_per_core * hosts["licensed_cores"]


def with_costs(hosts: pd.DataFrame, options: PlanOptions) -> pd.DataFrame:
    """Adds `licensed_cores`, and for a year the `fixed_cost` with licences and the `idle_cost` of power."""
    cores = np.maximum(hosts["cores"], hosts["sockets"].fillna(1) * options.socket_minimum)
    hosts = hosts.assign(licensed_cores=cores)
    return hosts.assign(
        fixed_cost=_fixed_cost(hosts, options),
        idle_cost=options.kwh_price and options.kwh_price * KWH_A_WATT_YEAR * or_zero(hosts["watts_idle"]),
    )


def objective(hosts: pd.DataFrame, goal: str | None) -> tuple[str, np.ndarray]:
    """What a plan for these hosts keeps least of, "hosts", "cores" or "cost", and [H] each host's part."""
    cost = hosts["fixed_cost"] + hosts["idle_cost"]
    unpriced = hosts.index[~cost.gt(0) & (hosts["state"] == "up")]
    if goal == "cost" and len(unpriced):
        raise InputError(
            f"--goal=cost needs what {listed(unpriced)} cost; give cost_per_year in --hosts, "
            "--licence_per_core, or --kwh_price with watts_idle."
        )
    if goal == "cores":
        return "cores", hosts["licensed_cores"].to_numpy(float)
    if goal == "hosts" or len(unpriced):
        return "hosts", np.ones(len(hosts))
    return "cost", cost.where(cost > 0, 1).to_numpy(float)


def kilowatt_hours(hosts: pd.DataFrame, load: pd.Series | float) -> float | None:
    """In a year, on a straight line from idle to full; None unless every host has both figures."""
    watts = hosts["watts_idle"] + (hosts["watts_full"] - hosts["watts_idle"]) * np.minimum(load, 1)
    return None if watts.isna().any() else float(watts.sum() * KWH_A_WATT_YEAR)


def savings(hosts: pd.DataFrame, options: PlanOptions) -> dict[str, float | None]:
    """A year's, if the freed hosts are switched off. From the rows of hosts.csv."""
    on = hosts[(hosts["state"] == "up") | (hosts["vms_before"] > 0)]
    kept, freed = on[on["role"] != "freed"], on["role"] == "freed"
    before, after = kilowatt_hours(on, on["mean_before"]), kilowatt_hours(kept, kept["mean_after"])
    kwh = before - after if freed.any() and before is not None and after is not None else None
    cost = _fixed_cost(on, options)[freed].sum(skipna=False) + options.kwh_price * (kwh or 0)
    return {"cost_per_year": float(cost) if cost > 0 else None, "kwh_per_year": kwh}
