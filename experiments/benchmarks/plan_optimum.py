"""`plan`'s cost against an exact solver's, on small random estates with priced hosts.

    python -m experiments.benchmarks.plan_optimum

The solver shares no code with the planner. Loads are steady and low, so memory, threads and anti-affinity
decide, which are the limits that both hold exactly. Every other estate must survive the loss of any host.
"""

import itertools
import warnings

import numpy as np
import pandas as pd
from scipy import optimize, sparse

import protorail_jax as pr
from experiments.benchmarks.timing import Row

ESTATES, HEADROOM, HOURS = 100, 0.1, 48


def small_estate(seed: int) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Telemetry, VMs and hosts of three kinds. The VMs take 25 to 50% of the memory."""
    rng = np.random.default_rng(seed)
    count, vms = rng.integers(5, 9), rng.integers(10, 21)
    kinds = pd.DataFrame({"cores": [16, 24, 32], "memory_gb": rng.permutation([128, 192, 256])})
    kinds["cost_per_year"] = (100 * kinds["cores"] + rng.integers(5, 20, 3) * kinds["memory_gb"]).round(-1)
    hosts = kinds.iloc[rng.integers(0, 3, count)].assign(host=[f"h{index}" for index in range(count)])
    memory = rng.choice([4, 8, 16, 32, 48], vms)
    memory = memory * rng.uniform(0.25, 0.5) * hosts["memory_gb"].sum() / memory.sum()
    inventory = pd.DataFrame(
        {
            "vm_id": [f"vm{index}" for index in range(vms)],
            "vcpus": rng.choice([2, 4, 8, 20], vms, p=[0.4, 0.35, 0.2, 0.05]),
            "memory_gb": memory.round().clip(1, 112),
            "host": np.resize(hosts["host"], vms),
            "anti_affinity": [f"pair{index // 2}" if index < 4 else "" for index in range(vms)],
        }
    )
    inventory["vcpus"] = inventory["vcpus"].clip(upper=hosts["cores"].nlargest(2).min())
    times = pd.date_range(end=pd.Timestamp.now("UTC").floor("h"), periods=HOURS, freq="h")
    data = inventory[["vm_id", "vcpus"]].merge(pd.DataFrame({"timestamp": times}), how="cross")
    return data.assign(cpu_peak=0.02), inventory, hosts.reset_index(drop=True)


def fits(vms: pd.DataFrame, hosts: pd.DataFrame, spare: int) -> bool:
    """Whether there is a placement on these hosts, with restarts after the loss of each if `spare` is 1.

    x[0] is the placement and x[1 + h] that after the loss of h, in which the VMs of other hosts stay put.
    """
    size, ram, count = vms["memory_gb"].to_numpy(), hosts["memory_gb"].to_numpy(), len(hosts)
    if size.sum() > min((1 - HEADROOM) * ram.sum(), ram.sum() - spare * ram.max()):
        return False
    cases, eye = 1 + spare * count, sparse.eye_array
    allowed = np.tile(vms["vcpus"].to_numpy()[:, None] <= hosts["cores"].to_numpy(), (cases, 1, 1))
    for lost in range(cases - 1):
        allowed[1 + lost, :, lost] = False
    pairs = pd.get_dummies(vms["anti_affinity"]).drop(columns="").to_numpy(float).T
    room = np.concatenate([(1 - HEADROOM) * ram, np.tile(ram, cases - 1)])
    rules = [
        optimize.LinearConstraint(sparse.kron(eye(cases * len(vms)), np.ones((1, count))), 1, 1),
        optimize.LinearConstraint(sparse.kron(eye(cases), sparse.kron(size[None], eye(count))), ub=room),
        optimize.LinearConstraint(sparse.kron(eye(cases), sparse.kron(pairs, eye(count))), ub=1),
    ]
    for lost in range(cases - 1):
        stays = sparse.kron(eye(len(vms)), np.delete(np.eye(count), lost, axis=0))
        after_less_before = np.eye(cases)[[1 + lost]] - np.eye(cases)[[0]]
        rules.append(optimize.LinearConstraint(sparse.kron(after_less_before, stays), lb=0))
    bounds = optimize.Bounds(0, allowed.ravel())
    return optimize.milp(np.zeros(allowed.size), integrality=1, bounds=bounds, constraints=rules).success


def optimum(vms: pd.DataFrame, hosts: pd.DataFrame, spare: int) -> pd.DataFrame | None:
    """The cheapest hosts that fit."""
    kinds = [own.index for _, own in hosts.groupby(["cores", "memory_gb"])]
    sets = [
        hosts.loc[[host for own, count in zip(kinds, counts, strict=True) for host in own[:count]]]
        for counts in itertools.product(*(range(len(own) + 1) for own in kinds))
        if sum(counts) > spare
    ]
    sets.sort(key=lambda each: each["cost_per_year"].sum())
    return next((each for each in sets if fits(vms, each, spare)), None)


def compared(seed: int) -> Row:
    (data, vms, hosts), spare = small_estate(seed), seed % 2
    plan, best = pr.plan(data, inventory=vms, hosts=hosts, spare_hosts=spare), optimum(vms, hosts, spare)
    return {
        "seed": seed,
        "goal_met": plan.summary["goal_met"],
        **plan.summary["clusters"][0]["objective"],
        "optimum": np.nan if best is None else best["cost_per_year"].sum(),
        "more_hosts": np.nan if best is None else plan.summary["hosts_kept"] - len(best),
        "dearest_host": hosts["cost_per_year"].max(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    table = pd.DataFrame(map(compared, range(ESTATES)))
    print(table[table["kept"] != table["optimum"]].to_string(index=False))
    print(f"The optimum in {(table['kept'] == table['optimum']).sum()} of {ESTATES}.")
    excess = (table["kept"] - table["optimum"]) / table["dearest_host"]
    print(f"At most {excess.max():.2f} of a host's cost more, and {table['more_hosts'].max():g} hosts.")
    print(f"The lower bound is the optimum in {np.isclose(table['lower_bound'], table['optimum']).sum()}.")
