"""Placement and replay: pure functions, for one seed and one cluster (docs/api.md)."""

from protorail_jax.core.hosts import Hosts
from protorail_jax.simulator.environment import (
    Action,
    Environment,
    Observation,
    State,
    environment_of,
    reset,
    step,
)
from protorail_jax.simulator.hosts import Limits, Load
from protorail_jax.simulator.hour import Outcome
from protorail_jax.simulator.loop import Replayed
from protorail_jax.simulator.packers import BEST_FIT, FIRST_FIT, SPREAD, WORST_FIT, Packer
from protorail_jax.simulator.replaying import replay
from protorail_jax.simulator.workload import Workload, workload_of

__all__ = [
    "BEST_FIT",
    "FIRST_FIT",
    "SPREAD",
    "WORST_FIT",
    "Action",
    "Environment",
    "Hosts",
    "Limits",
    "Load",
    "Observation",
    "Outcome",
    "Packer",
    "Replayed",
    "State",
    "Workload",
    "environment_of",
    "replay",
    "reset",
    "step",
    "workload_of",
]
