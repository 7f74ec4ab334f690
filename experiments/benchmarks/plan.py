"""`plan` as a whole command on growing synthetic estates, and its plans tried on the week that followed.

    python -m experiments.benchmarks.plan TRACE.parquet

prints the second for a tidy table with vcpus and memory_gb.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import protorail_jax as pr
from experiments.benchmarks.commands import timed_command
from experiments.benchmarks.plan_checker import Checker
from experiments.benchmarks.timing import Row

CLUSTER_VMS, CLUSTER_HOSTS = 1250, 60
FAILOVER_RISK = 0.01


def mixed_hosts(count: int, cores: int, memory_gb: int, cluster: str = "a") -> pd.DataFrame:
    """Every other host has twice the size."""
    size = 1 + np.arange(count) % 2
    names = [f"{cluster}-{index + 1:02d}" for index in range(count)]
    return pd.DataFrame(
        {"host": names, "cores": cores * size, "memory_gb": memory_gb * size, "cluster": cluster}
    )


def dealt(vms: pd.DataFrame, hosts: pd.DataFrame, seed: int, paired: float = 0.1) -> pd.DataFrame:
    """The VMs in a random order, each on the host whose memory is least full, and a share in pairs."""
    vms, used, homes = vms.sample(frac=1, random_state=seed), np.zeros(len(hosts)), []
    for memory in vms["memory_gb"]:
        homes.append(np.argmin((used + memory) / hosts["memory_gb"].to_numpy()))
        used[homes[-1]] += memory
    pairs = [f"pair-{vm // 2}" if vm // 2 < int(paired * len(vms) / 2) else "" for vm in range(len(vms))]
    return vms.assign(host=hosts["host"].to_numpy()[homes], anti_affinity=pairs)


def write_estate(folder: str, clusters: int, vms: int, hosts: int, paired: float) -> None:
    """Four weeks of 5-minute samples for each cluster's VMs, in a file each, with the two tables."""
    table = pr.ingest(synthetic_vms=vms, step_minutes=5)[["vm_id", "timestamp", "cpu_peak"]]
    trace = pr.load_trace(synthetic_vms=vms)
    sizes = {name: getattr(trace.fleet, name).max(axis=1) for name in ("vcpus", "memory_gb")}
    Path(folder, "usage").mkdir()
    inventories, tables, ids = [], [], table["vm_id"].astype("category").cat
    for index in range(clusters):
        own = table.assign(vm_id=ids.rename_categories([f"c{index}-{name}" for name in ids.categories]))
        own.to_parquet(f"{folder}/usage/{index}.parquet", index=False)
        tables.append(mixed_hosts(hosts, 48, 512, f"c{index}"))
        listed = pd.DataFrame({"vm_id": [f"c{index}-{name}" for name in trace.vm_ids], **sizes})
        inventories.append(dealt(listed, tables[-1], index, paired))
    pd.concat(inventories).to_csv(f"{folder}/vms.csv", index=False)
    pd.concat(tables).to_csv(f"{folder}/hosts.csv", index=False)


def _whole_command(clusters: int, vms: int, hosts: int, paired: float = 0.1, spare: int = 1) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own: Linux counts a parent's peak memory toward its children's.
        writing = f"from {__name__} import *; write_estate(sys.argv[1], {clusters}, {vms}, {hosts}, {paired})"
        subprocess.run([sys.executable, "-c", writing, folder], check=True)
        flags = {"data": "usage", "inventory": "vms.csv", "hosts": "hosts.csv", "out": "plan"}
        name = f"plan, {clusters * vms:,} VMs on {clusters * hosts} hosts"
        paths = (f"--{flag}={folder}/{path}" for flag, path in flags.items())
        return timed_command(name, "plan", "--allow=all", f"--spare_hosts={spare}", *paths)


def measure(quick: bool) -> list[Row]:
    if quick:
        return [_whole_command(2, 60, 4)]
    many = [_whole_command(clusters, CLUSTER_VMS, CLUSTER_HOSTS) for clusters in (1, 8)]
    return many + [_whole_command(1, 20 * hosts, hosts, paired=0.5, spare=2) for hosts in (20, 200)]


def real_hosts() -> pd.DataFrame:
    """Sixteen of two sizes and two clock speeds, with two threads a core."""
    return mixed_hosts(16, 24, 512).assign(
        threads_per_core=2, core_mhz=np.resize([2200, 2200, 3000, 3000], 16)
    )


def week_apart(table: pd.DataFrame, weeks_back: int = 1) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """At so many weeks before the end: the running VMs' earlier rows, the next week's, and their sizes."""
    start = table["timestamp"].max().floor("h") - pd.Timedelta(hours=168 * weeks_back - 1)
    past = table[table["timestamp"] < start]
    week = table[table["timestamp"].between(start, start + pd.Timedelta(weeks=1), inclusive="left")]
    running = past[past["timestamp"] >= start - pd.Timedelta(hours=1)].sort_values("timestamp")
    vms = running.groupby("vm_id", observed=True)[["vcpus", "memory_gb"]].last().reset_index()
    return past[past["vm_id"].isin(vms["vm_id"])], week, vms.astype({"vm_id": str})


def week_ahead(table: pd.DataFrame, hosts: pd.DataFrame, risk: float, seed: int) -> Row:
    """Plans from the rows before the last week, and has the checker score that week's raw rows.

    The failure rule asks for some restarts that keep its budget in that week. `overload` is of restarts that
    the checker chose by the earlier rows, so with no hindsight.
    """
    past, week, vms = week_apart(table)
    inventory = dealt(vms, hosts, seed)
    plan = pr.plan(past, inventory=inventory, hosts=hosts, risk=risk)

    checker, where = Checker(inventory, hosts), dict(plan.placement.to_numpy())
    assert [where, *checker.steps(plan.moves)][-1] == where and checker.keeps_the_rules(where)
    before, after = checker.use(past, 5), checker.use(week, 5)
    overloads, passes = [], True
    for lost, *survivors in checker.losses(plan.hosts["host"][plan.hosts["keep"] == "yes"], 1):
        restarted = checker.restarted(where, [lost], survivors, before, most=1)
        overloads.append(checker.hot_rate(restarted, after, line=1) if restarted else 1)
        passes &= overloads[-1] <= FAILOVER_RISK or bool(
            checker.restarted(where, [lost], survivors, after, FAILOVER_RISK)
        )
    figures = {
        name: plan.summary[name] for name in ("vms", "hosts_freed", "moves", "risk_before", "risk_after")
    }
    promised = plan.summary["clusters"][0]["failover"]
    return {
        "risk": risk,
        "seed": seed,
        **figures,
        "hot_rate": checker.hot_rate(where, after),
        "passes_failure_rule": passes,
        "overload_expected": promised["overload"],
        "overload": max(overloads),
        "overload_under_ha": promised["by_free_memory"]["overload"],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    trace = pd.read_parquet(sys.argv[1])
    rows = [week_ahead(trace, real_hosts(), risk, seed) for risk in (0.01, 0.001) for seed in range(5)]
    print(pd.DataFrame(rows).to_string(index=False))
