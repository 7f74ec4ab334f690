"""Plans by size and by use on hosts that memory fills, and the memory that the following week then took.

    python -m experiments.benchmarks.plan_memory TRACE.parquet ...

Each trace is a tidy table with vcpus, memory_gb and mem_peak. The check shares no code with the planner.
"""

import math
import sys
import warnings
from collections.abc import Callable

import pandas as pd

import protorail_jax as pr
from experiments.benchmarks.plan import dealt, week_apart
from experiments.benchmarks.timing import Row

CORES, MEMORY_GB, ALLOCATED = 128, 512, 0.75  # with half the cores, CPU would limit the plans by use


def memory_hosts(vms: pd.DataFrame) -> pd.DataFrame:
    """So many that three quarters of their memory is allocated. Each has room for the largest VM."""
    memory_gb = max(MEMORY_GB, 128 * math.ceil(vms["memory_gb"].max() / 0.85 / 128))
    names = [f"h{index:02d}" for index in range(math.ceil(vms["memory_gb"].sum() / ALLOCATED / memory_gb))]
    cores = CORES * memory_gb // MEMORY_GB
    return pd.DataFrame({"host": names, "cores": cores, "threads_per_core": 2, "memory_gb": memory_gb})


def by_size_and_use(
    table: pd.DataFrame, hosts_for: Callable[[pd.DataFrame], pd.DataFrame], weeks_back: int, seed: int
) -> Row:
    """The plans are made so many weeks before the end. The fullest host is a share of its RAM."""
    past, week, vms = week_apart(table, weeks_back)
    hosts = hosts_for(vms)
    given = {"inventory": dealt(vms, hosts, seed), "hosts": hosts, "risk": 0.01}
    by_size, by_use = (pr.plan(past, **given, memory=memory) for memory in ("provisioned", "used"))

    rows = pd.concat([past[past["timestamp"] >= week["timestamp"].min() - pd.Timedelta("1D")], week])
    held = rows["mem_peak"].clip(upper=1) * rows["memory_gb"]
    hourly = held.groupby([rows["timestamp"].dt.floor("h"), rows["vm_id"].astype(str)]).max().unstack()
    where, ram = by_use.placement.set_index("vm_id")["host"], hosts["memory_gb"].iloc[0]

    def fullest(hourly: pd.DataFrame) -> float:
        return float(hourly[-168:].fillna(0).T.groupby(where).sum().max(axis=None) / ram)

    return {
        "weeks_back": weeks_back,
        "hosts": len(hosts),
        "host_gb": ram,
        "by_size": by_size.summary["hosts_kept"],
        "by_use": by_use.summary["hosts_kept"],
        "goal_met": by_size.summary["goal_met"] and by_use.summary["goal_met"],
        "limit": by_use.summary["clusters"][0]["limit"],
        "fullest": fullest(hourly),
        "fullest_held_a_day": fullest(hourly.rolling(24, min_periods=1).max()),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for path in sys.argv[1:]:
        trace = pd.read_parquet(path)
        results = [by_size_and_use(trace, memory_hosts, weeks, seed=weeks) for weeks in (1, 2, 3)]
        print(path, pd.DataFrame(results).to_string(index=False), sep="\n", flush=True)
