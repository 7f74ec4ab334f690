"""By how much do means over half an hour and more hide a host's 5-minute peaks?

    python -m experiments.hidden_peaks FOLDER

reads the 5-minute traces that docs/data.md names, and takes a minute. It deals each trace's VMs to hosts at
random, and sizes each host from the means, so that they pass its line in 1% of the hours. The 5-minute
samples pass that line more often. The allowance is the least factor on the means at which no trace passes it
in over 1% of the hours. It is chosen without each trace's last week, and then tried on that week.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import protorail_jax as pr

MEAN_MINUTES = (30, 120, 1440)
FACTORS = np.arange(100, 401, 5) / 100
RISK, VMS_A_HOST, DEALS = 0.01, 40, 5
SLOTS_AN_HOUR = 12
WEEK = 168 * SLOTS_AN_HOUR


def shares_and_sizes(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """[V, slots] 5-minute means over whole days, and [V] vCPUs."""
    table = pd.read_parquet(path)
    table["cpu_peak"] = table.get("cpu_mean", table["cpu_peak"])  # where a trace has maxima too
    fleet = pr.load_trace(table.assign(vcpus=table.get("vcpus", 4)), step_minutes=5).fleet
    assert fleet.fine_cpu is not None
    hours = fleet.cpu.shape[1] // 24 * 24
    return np.reshape(fleet.fine_cpu[:, -hours:], (len(fleet.cpu), -1)), np.max(fleet.vcpus, axis=1)


def hot_shares(shares: np.ndarray, vcpus: np.ndarray, minutes: int) -> np.ndarray:
    """For each of FACTORS, the share of the host-hours in which the 5-minute load passes the host's line."""
    hosts = len(shares) // VMS_A_HOST
    deals = [np.random.default_rng(seed).permutation(len(shares)) % hosts for seed in range(DEALS)]
    placed = np.concatenate([(deal == np.arange(hosts)[:, None]) * vcpus for deal in deals])  # [hosts, V]

    def hourly_peaks(load: np.ndarray) -> np.ndarray:
        return load.reshape(len(load), -1, SLOTS_AN_HOUR).max(axis=-1)

    peaks, means = hourly_peaks(placed @ shares), shares.reshape(len(shares), -1, minutes // 5).mean(axis=-1)
    hot = []
    for factor in FACTORS:
        seen = hourly_peaks((placed @ np.minimum(factor * means, 1)).repeat(minutes // 5, axis=1))
        lines = np.quantile(seen, 1 - RISK, axis=1, keepdims=True, method="higher")
        hot.append((peaks > lines).mean())
    return np.array(hot)


def main(folder: Path) -> None:
    listed = pd.read_csv(Path(__file__).with_name("traces.csv"))
    traces = {
        name: shares_and_sizes(folder / data)
        for name, data in zip(listed["name"], listed["data"], strict=True)
    }
    rows = []
    for minutes in MEAN_MINUTES:
        early = {
            name: hot_shares(shares[:, :-WEEK], vcpus, minutes) for name, (shares, vcpus) in traces.items()
        }
        needed = {name: min(int((hot > RISK).sum()), len(FACTORS) - 1) for name, hot in early.items()}
        chosen = max(needed.values())
        for name, (shares, vcpus) in traces.items():
            late = hot_shares(shares[:, -WEEK:], vcpus, minutes)
            figures = {"needs": FACTORS[needed[name]], "allowance": FACTORS[chosen]}
            last_week = {"hot_without": f"{late[0]:.1%}", "hot_with": f"{late[chosen]:.2%}"}
            rows.append({"minutes": minutes, "trace": name} | figures | last_week)
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
