"""A forecaster of your own drives the planner, beside plain history and the oracle.

    python examples/own_forecaster.py

It learns one number: how much of a VM's departure from its mean lasts into the next day.
"""

import dataclasses

import numpy as np

import protorail_jax as pr
from protorail_jax.policy import Recent, Scenarios


@dataclasses.dataclass(frozen=True)
class Persistent(pr.Policy):
    kind = "learner"

    def fit(self, past: pr.Fleet, task: pr.Task) -> dict:
        """Least squares of each day's departure on that of the day before, over VMs that always ran."""
        cpu = past.cpu[past.live.all(axis=1), past.cpu.shape[1] % 24 :]
        days = cpu.reshape(len(cpu), past.cpu.shape[1] // 24, 24).mean(axis=2)
        departure = days - days.mean(axis=1, keepdims=True)
        before, after = departure[:, :-1].ravel(), departure[:, 1:].ravel()
        lasting = before @ after / max(before @ before, 1e-9)
        return {"lasting": np.full(len(task.seeds), lasting, np.float32)}

    def scenarios(self, parameters: dict, history: Scenarios, recent: Recent) -> Scenarios:
        """Shifts each VM's history by what should last of its latest day. Its bursts still coincide."""
        hourly = history.cores.mean(axis=2)
        departure = hourly[:, -24:].mean(axis=1) - hourly @ history.weights(half_life_hours=1000)
        return history._replace(cores=history.cores + parameters["lasting"] * departure[:, None, None])


if __name__ == "__main__":
    results = pr.backtest(
        own={"persistent": Persistent()},
        policies=["history", "oracle"],
        placement="planned",
        moves_per_day=1,
        risk=0.01,
        seeds=1,
        synthetic_vms=200,
        synthetic_days=12,
        step_minutes=60,
    ).set_index("policy")
    print(results[["scenarios", "hosts_mean", "hot_rate", "pinball_cores", "coverage"]])
