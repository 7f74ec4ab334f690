"""Small estates for the tests of `plan`, and the whole check of a plan."""

import numpy as np
import pandas as pd
import pytest

from experiments.benchmarks.plan_checker import Checker

HOSTILE = ["$(touch pwned) `touch pwned`", "--it's’; touch pwned; '", "=a*\n[b] é <script>" + "x" * 70]


def telemetry(vms, shares, start=None):
    """The tidy table of an inventory's VMs, from [V, T] hourly shares. By default it ends now."""
    end = {"start": start} if start else {"end": pd.Timestamp.now("UTC").floor("h") - pd.Timedelta("1h")}
    times = pd.date_range(**end, periods=shares.shape[1], freq="h", tz="UTC")
    rows = {"vm_id": np.repeat(vms["vm_id"].to_numpy(), len(times)), "timestamp": np.tile(times, len(vms))}
    sizes = np.repeat(vms["vcpus"].to_numpy(), len(times))
    return pd.DataFrame(rows | {"cpu_peak": shares.ravel(), "vcpus": sizes})


def cluster(vms=12, hosts=6, share=0.1, hours=168, of_hosts=None, **columns):
    """VMs of 4 vCPUs and 10 GiB at a steady share, dealt in turn to hosts of 20 cores and 100 GiB."""
    names = [f"h{index}" for index in range(hosts)]
    inventory = pd.DataFrame(
        {"vm_id": [f"vm{index:02d}" for index in range(vms)], "vcpus": 4, "memory_gb": 10}
    )
    inventory = inventory.assign(host=np.resize(names, vms)).assign(**columns)
    table = pd.DataFrame({"host": names, "cores": 20, "memory_gb": 100}).assign(**of_hosts or {})
    return {
        "data": telemetry(inventory, share * np.ones((vms, hours))),
        "inventory": inventory,
        "hosts": table,
    }


def first(*values, of=12):
    return [*values, *[""] * (of - len(values))]


def without(data, vms, last_hours=10**6):
    """The telemetry, with these VMs silent in its last hours."""
    late = data["timestamp"] > data["timestamp"].max() - pd.Timedelta(hours=min(last_hours, 10**4))
    return data[~(late & data["vm_id"].isin(vms))]


def hosts_of(plan):
    return dict(plan.placement.to_numpy())


def roles(plan):
    return dict(zip(plan.hosts["host"], plan.hosts["role"], strict=True))


def random_estate(seed):
    """Telemetry, inventory and hosts of mixed threads and speeds. Today's placement may break any rule."""
    rng = np.random.default_rng(seed)
    count, vms = rng.integers(6, 12), rng.integers(20, 50)
    hosts = pd.DataFrame(
        {
            "host": [f"h{index}" for index in range(count)],
            "cores": rng.choice([12, 16], count),
            "threads_per_core": rng.choice([1, 2], count),
            "core_mhz": rng.choice([2000, 3000] if seed % 4 else [2500], count),
            "memory_gb": rng.choice([128, 256], count),
            ("cluster", "zone")[seed % 2]: [
                "b" if seed % 3 == 0 and index % 2 else "a" for index in range(count)
            ],
            "state": [
                rng.choice(["maintenance", "quarantine"]) if index == 0 and seed % 2 else "up"
                for index in range(count)
            ],
        }
    )
    if seed % 4 == 1:
        hosts["cost_per_year"] = rng.choice([3000, 5000, 9000], count)
    memory, border = rng.choice([1, 2, 4, 8, 16], vms), hosts.iloc[:, 5]
    home = hosts.iloc[rng.integers(0, count - seed % 2, vms)]
    inventory = pd.DataFrame(
        {
            "vm_id": [f"vm{index}" for index in range(vms)],
            "vcpus": rng.choice([1, 2, 4, 8, 12], vms, p=[0.3, 0.3, 0.25, 0.12, 0.03]),
            "memory_gb": (memory * rng.uniform(0.2, 0.65) * hosts["memory_gb"].sum() / memory.sum()).round(1),
            "host": home["host"].to_numpy(),
            "anti_affinity": [f"apart{index // 2}" if index < 6 else "" for index in range(vms)],
            "affinity": [
                f"{name}{index // 3}" if 5 <= index < 12 else ""
                for index, name in enumerate(border[home.index])
            ],
            "allowed_hosts": [
                ";".join(hosts["host"][border == name].sample(frac=0.8, random_state=rng))
                if 12 <= index < 15
                else ""
                for index, name in enumerate(border[home.index])
            ],
            "reserved_mhz": 6000 * (rng.random(vms) < 0.2 * (seed % 3 == 1)),
            "movable": np.where((rng.random(vms) < 0.04) & (home["state"] == "up"), "no", "yes"),
            "state": ["running"] * (vms - 2) + ["stopped"] * 2,
        }
    )
    daily = 0.5 + 0.5 * np.sin(np.arange(72) * np.pi / 12 + rng.uniform(0, 3, (vms, 1)))
    shares = rng.uniform(0, rng.uniform(0.2, 0.8), (vms, 1)) * daily + rng.uniform(0, 0.1, (vms, 72))
    return telemetry(inventory[:-2], shares[:-2]), inventory, hosts


def check(plan, data, inventory, hosts, spare=1, headroom=0.1):
    """Every step keeps the rules and states its true load. A plan that meets its goal survives every loss."""
    checker = Checker(inventory, hosts, headroom)
    use, where = checker.use(data), dict(inventory[["vm_id", "host"]].to_numpy())
    cluster_of = dict(zip(plan.hosts["host"], plan.hosts["cluster"], strict=True))
    for where, move in zip(checker.steps(plan.moves), plan.moves.itertuples(), strict=True):
        peaks = [
            each.max()
            for host, each in checker.shares(where, use).items()
            if cluster_of[host] == move.cluster
        ]
        assert move.peak_after == pytest.approx(max(peaks), abs=1e-4), move
    assert where == hosts_of(plan)
    kept = list(plan.hosts["host"][plan.hosts["keep"] == "yes"])
    assert set(where.values()) <= set(kept)
    if plan.summary["goal_met"]:
        assert checker.keeps_the_rules(where)
        in_service = [host for host in kept if roles(plan)[host] in ("in use", "spare")]
        for own in checker.losses(in_service, spare) if spare else ():
            assert checker.restarted(where, own[:spare], own[spare:], use, 0.01) is not None, own[:spare]
