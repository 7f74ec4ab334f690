"""Comparing policies at equal risk, from the rows of results.csv and frontier.csv."""

import numpy as np
import pandas as pd

from protorail_jax.evaluation import frontier


def pooled(table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Means over the other rows (seeds, folds), with the hot rate over all their host-hours."""
    columns = ["hosts_mean", "hosts_peak", "saved_cores", "moved_per_day", "hot_host_hours", "host_hours"]
    means = table.groupby(by, sort=False)[columns].mean()
    means.insert(2, "hot_rate", means.pop("hot_host_hours") / means.pop("host_hours"))
    return means.reset_index()


def hot_rate(rows: pd.DataFrame) -> float:
    return float(rows["hot_host_hours"].sum() / rows["host_hours"].sum())


def in_hindsight(swept: pd.DataFrame, risk: float, hosts: str = "hosts_mean") -> float:
    """The `hosts` that one policy needs for a hot rate of `risk`, on its frontier pooled over these rows."""
    curve = pooled(swept, ["caution"])
    return frontier.hosts_at(curve[hosts].to_numpy(), curve["hot_rate"].to_numpy(), risk)


def or_calibrated(hindsight: float, results: pd.DataFrame, risk: float, hosts: str = "hosts_mean") -> float:
    """The better of `hindsight` and the calibrated run's `hosts`, if that run was no hotter than `risk`.

    A frontier forces one caution on all seeds, which overstates a policy whose scale varies among them.
    """
    return float(np.fmin(hindsight, results[hosts].mean() if hot_rate(results) <= risk else np.nan))


def hosts_by_policy(
    results: pd.DataFrame, swept: pd.DataFrame, risk: float, hosts: str = "hosts_mean"
) -> dict[str, float]:
    """What each policy needs for a hot rate of `risk`; NaN if no setting gets there."""
    return {
        name: or_calibrated(in_hindsight(swept[swept["policy"] == name], risk, hosts), rows, risk, hosts)
        for name, rows in results.groupby("policy", sort=False)
    }
