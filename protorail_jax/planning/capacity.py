"""What a host can carry: its cores, what their second threads add, and their speed."""

import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.planning.hosts import MOST_SPEED_RATIO


def relative_speeds(hosts: pd.DataFrame, today: pd.DataFrame) -> pd.Series:
    """The speeds of `hosts`, where `today`'s fastest is 1. A benchmark's `speed` comes before the clock.

    Where only one of the tables has clocks, the doubt goes against `hosts`: they count as no faster.
    """
    if today["speed"].notna().any() and hosts["speed"].notna().any():
        return hosts["speed"].fillna(1) / today["speed"].fillna(1).max()
    if hosts["core_mhz"].notna().any():
        fastest = today["core_mhz"].max() if today["core_mhz"].notna().any() else hosts["core_mhz"].max()
        speeds = hosts["core_mhz"] / fastest
        return speeds.fillna(speeds.min())
    if hosts["speed"].notna().any() and today["core_mhz"].isna().all():
        return hosts["speed"].fillna(1) / (
            1 if hosts["speed"].max() < MOST_SPEED_RATIO else hosts["speed"].max()
        )
    if hosts["speed"].notna().any():
        raise InputError("--host_types gives speed, and --hosts only core_mhz; give the same column in both.")
    return pd.Series(1.0 if hosts is today else relative_speeds(today, today).min(), hosts.index)


def with_capacity(hosts: pd.DataFrame, thread_gain: float, today: pd.DataFrame | None = None) -> pd.DataFrame:
    """Adds `cpus`, which are threads, and what each host can carry, in cores of `today`'s fastest host.

    That is `capacity`. Of it, `reservable` is what the cores give without their second threads.
    """
    speed, cpus = (
        relative_speeds(hosts, hosts if today is None else today),
        hosts["cores"] * hosts["threads_per_core"],
    )
    reservable = hosts["cores"] * speed * (1 - hosts["reserved_cores"] / cpus)
    capacity = reservable * (1 + thread_gain * (hosts["threads_per_core"] - 1))
    return hosts.assign(cpus=cpus, relative_speed=speed, reservable=reservable, capacity=capacity)
