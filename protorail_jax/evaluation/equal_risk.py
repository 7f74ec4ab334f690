"""Comparing policies at equal risk, from the rows of results.csv and frontier.csv."""

import numpy as np
import pandas as pd

from protorail_jax.evaluation import frontier

AT_RISK = {"hosts_at_risk": "hosts_mean", "hosts_peak_at_risk": "hosts_peak"}  # each with its measure


def pooled(table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Means over the other rows (seeds, folds), with the hot rate over all their host-hours."""
    columns = ["hosts_mean", "hosts_peak", "saved_cores", "moved_per_day", "hot_host_hours", "host_hours"]
    means = table.groupby(by, sort=False)[columns].mean()
    means.insert(2, "hot_rate", means.pop("hot_host_hours") / means.pop("host_hours"))
    return means.reset_index()


def hot_rate(rows: pd.DataFrame) -> float:
    return float(rows["hot_host_hours"].sum() / rows["host_hours"].sum())


def pooled_severity(rows: pd.DataFrame) -> float:
    """Cores over the line in a hot host-hour, over all the rows."""
    hot = rows["hot_host_hours"]
    return float((rows["severity_cores"] * hot).sum() / max(hot.sum(), 1))


def in_hindsight(swept: pd.DataFrame, risk: float, hosts: str = "hosts_mean") -> float:
    """The `hosts` that one policy needs for a hot rate of `risk`, on its frontier pooled over these rows."""
    curve = pooled(swept, ["caution"])
    return frontier.hosts_at(curve[hosts].to_numpy(), curve["hot_rate"].to_numpy(), risk)


def hosts_at_risk(results: pd.DataFrame, swept: pd.DataFrame, risk: float, hosts: str) -> pd.Series:
    """The hosts in each of one policy's `results`, at the leanest setting that keeps `risk` over all of them.

    That is a point on the frontier, or the calibrated run: a frontier forces one caution on all rows, which
    overstates a policy whose scale varies among them. The hosts are NaN if neither keeps the risk.

    Args:
        results: Rows of results.csv.
        swept: The rows of frontier.csv for the same runs.
        risk: The share of host-hours that may be hot.
        hosts: "hosts_mean" for the hosts to power, or "hosts_peak" for those to buy.
    """
    curve = pooled(swept, ["caution"]).set_index("caution")
    shares = frontier.shares_at(curve[hosts].to_numpy(), curve["hot_rate"].to_numpy(), risk)
    if hot_rate(results) <= risk and not shares @ curve[hosts] < results[hosts].mean():
        return results[hosts].astype(float)
    run = [label for label in ("seed", "fold", "cluster") if label in results]
    by_run = swept.pivot_table(hosts, run, "caution")[curve.index] @ shares
    return results.join(by_run.rename("needed"), on=run)["needed"]


def by_seed(results: pd.DataFrame, swept: pd.DataFrame, hosts: str, times: float = 1) -> pd.Series:
    """`hosts_at_risk` for a study's rows, at so many `times` their `risk`, with a caution for each seed."""
    labels = [
        label for label in ("trace", "setting", "policy", "seed") if label in results and label in swept
    ]
    # A cell without a setting has NaN there, which would equal nothing.
    runs, frontiers = (
        table.groupby([table[each].fillna("") for each in labels]) for table in (results, swept)
    )
    needs = [
        hosts_at_risk(rows, frontiers.get_group(key), times * rows["risk"].iloc[0], hosts)
        for key, rows in runs
        if key in frontiers.indices
    ]
    return pd.concat(needs).reindex(results.index)


def hosts_by_policy(
    results: pd.DataFrame, swept: pd.DataFrame, risk: float, hosts: str = "hosts_mean"
) -> dict[str, float]:
    """The mean `hosts_at_risk` of each policy, at one caution for all its seeds."""
    return {
        name: float(np.mean(hosts_at_risk(rows, swept[swept["policy"] == name], risk, hosts)))
        for name, rows in results.groupby("policy", sort=False)
    }
