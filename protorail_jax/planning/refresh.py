"""A hardware refresh: the growth that the data shows, and each kind of host bought and run year by year."""

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.core.notices import Notice
from protorail_jax.core.text import listed
from protorail_jax.planner.consolidation import what_if
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planning import costs
from protorail_jax.planning.estate import host_table
from protorail_jax.planning.options import WhatIfOptions
from protorail_jax.planning.verdict import Facts

WEEKS_PER_YEAR, LEAST_WEEKS = 52.18, 3
CONFIDENCE = 0.9


def _trend(weeks: np.ndarray, levels: np.ndarray) -> Facts:
    """A straight line through the weeks' means, as a year's share of the last one."""
    from scipy import special  # here, since it is slow to load

    (slope, _), covariance = np.polyfit(weeks, levels / levels[-1], 1, cov=True)
    doubt = special.stdtrit(len(weeks) - 2, (1 + CONFIDENCE) / 2) * np.sqrt(covariance[0, 0])
    yearly = (WEEKS_PER_YEAR * (slope + np.array([0, -doubt, doubt]))).clip(-1)
    return dict(zip(("yearly", "low", "high"), yearly.round(4).tolist(), strict=True))


def growth_seen(fleet: Fleet) -> Facts | None:
    """Of the CPU used and the memory provisioned by all VMs, deleted ones too. None with too few weeks."""

    def by_week(hourly: np.ndarray) -> np.ndarray:
        return hourly[len(hourly) % HOURS_PER_WEEK :].reshape(-1, HOURS_PER_WEEK).sum(axis=1, dtype=float)

    hours = by_week(fleet.live.max(axis=0))
    if len(weeks := np.flatnonzero(hours > HOURS_PER_WEEK / 2)) < LEAST_WEEKS:
        return None
    hourly = {"cpu": np.einsum("vt,vt->t", fleet.cpu, fleet.vcpus), "memory": fleet.memory_gb.sum(axis=0)}
    levels = {name: by_week(each)[weeks] / hours[weeks] for name, each in hourly.items()}
    trends = {name: _trend(weeks, each) if each[-1] > 0 else None for name, each in levels.items()}
    return {"weeks": len(weeks), "confidence": CONFIDENCE, **trends}


def _running(cluster: Cluster, one: pd.DataFrame, hosts: int, growth: float, kwh_price: float) -> Facts:
    """A year of so many hosts like the `one` row, with so much more load."""
    cores = cluster.usage.cores[..., np.isfinite(cluster.usage.age)].mean(axis=(1, 2)).sum() * (1 + growth)
    kwh = costs.kilowatt_hours(one, float(cores) / hosts / one["capacity"].iloc[0])
    power = one["idle_cost"].iloc[0] if kwh is None else kwh_price * kwh
    cost = hosts * (one["fixed_cost"].iloc[0] + power)
    return {"cost_per_year": float(cost), "kwh_per_year": kwh and hosts * kwh}


def _known(cost: float) -> float | None:
    return float(cost) if cost > 0 else None


def _kind(cluster: Cluster, one: pd.DataFrame, asked: WhatIfOptions, kwh_price: float) -> Facts:
    kind, table, years = one.iloc[0], host_table(one, cluster.usage.cores.shape[1]), list[Facts]()
    today, owned, total = what_if.hosts_of_a_kind(cluster, table), 0, 0.0
    for year in range(1, asked.years + 1 if today else 0):
        growth = round((1 + cluster.goal.growth) * (1 + asked.yearly_growth) ** year - 1, 4)
        if not (hosts := what_if.hosts_of_a_kind(cluster.with_goal(growth=growth), table)):
            total = np.nan
            break
        hosts = max(hosts, owned)
        running = _running(cluster, one, hosts, growth, kwh_price)
        cost = (hosts - owned) * kind["price"] + running["cost_per_year"]
        years.append(
            {"year": year, "growth": growth, "hosts": hosts, "to_buy": hosts - owned, "cost": _known(cost)}
        )
        owned, total = hosts, total + cost
    running = (
        _running(cluster, one, today, 0, kwh_price) if today else {"cost_per_year": 0, "kwh_per_year": None}
    )
    return {
        "name": kind.name,
        **{name: float(kind[name]) for name in ("cpus", "capacity", "memory_gb", "licensed_cores")},
        "hosts": today,
        "cost_per_year": _known(running["cost_per_year"]),
        "kwh_per_year": running["kwh_per_year"],
        "years": years,
        "total_cost": _known(total),
    }


def host_types(cluster: Cluster, kinds: pd.DataFrame | None, asked: WhatIfOptions, kwh_price: float) -> Facts:
    """For the hosts of --host_types. Each year has the hosts that its end needs, bought at its start."""
    if kinds is None:
        return {"host_types": [], "cheapest_type": None}
    kinds = kinds.assign(price=costs.or_zero(kinds["price"]))
    found = [_kind(cluster, kinds.loc[[name]], asked, kwh_price) for name in kinds.index]
    priced = [(kind["total_cost"], kind["name"]) for kind in found if kind["total_cost"]]
    return {
        "host_types": found,
        "cheapest_type": min(priced)[1] if priced and not notices_of(kinds) else None,
    }


def notices_of(kinds: pd.DataFrame | None) -> list[Notice]:
    if kinds is None:
        return []
    unknown = (costs.or_zero(kinds["price"]) + kinds["fixed_cost"] + kinds["idle_cost"]).isna()
    text = f"--host_types lacks a price, a cost_per_year or watts for {listed(kinds.index[unknown])}"
    return [Notice(f"{text}, so no kind is called the cheapest.")] if unknown.any() else []
