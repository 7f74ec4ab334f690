"""A model whose weights are drawn, not trained: its rates vary, and it is made in a moment."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

from protorail_jax.cli import main
from protorail_jax.evaluation.calibration import Calibrated
from protorail_jax.learning.prototype_policy import OURS, PrototypePolicy, Trained
from protorail_jax.learning.prototype_rules import FreePrototypes
from protorail_jax.learning.trainer import TrainState
from protorail_jax.model import features
from protorail_jax.model.encoders import Observation
from protorail_jax.model.prototypes import Params
from protorail_jax.policy import Task
from protorail_jax.settings import ModelOptions, RiskOptions, SiteOptions
from protorail_jax.telemetry.load import load
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.trained import checkpoint
from protorail_jax.trained.model import model_of

VMS, HOURS = 20, 8 * 24


@pytest.fixture(scope="session")
def table():
    """vm-00 to vm-19, in three services or none. vm-00 is 10 hours old, and vm-19 left two days ago."""
    rng = np.random.default_rng(0)
    vm, hour = np.divmod(np.arange(VMS * HOURS), HOURS)
    cycle = 1 + np.sin(2 * np.pi * (hour / 24 + rng.random(VMS)[vm]))
    rows = pd.DataFrame(
        {
            "vm_id": [f"vm-{number:02}" for number in vm],
            "timestamp": pd.Timestamp("2025-03-04T05:00", tz="UTC") + pd.to_timedelta(hour, unit="h"),
            "cpu_peak": rng.uniform(0.02, 0.4, VMS)[vm] * cycle + 0.1 * rng.random(len(vm)),
            "vcpus": np.where((vm == 2) & (hour < 100), 2, 4 * (1 + vm % 3)),
            "memory_gb": 8.0 * (1 + vm % 2),
            "mem_peak": rng.random(len(vm)),
            "net_kbps": 100 * rng.random(len(vm)),
            "service": np.array(["web", "db", "batch", None])[vm % 4],
        }
    )
    absent = (vm == 0) & (hour < HOURS - 10) | (vm == 19) & (hour >= HOURS - 48) | (vm == 3) & (hour % 7 == 0)
    return rows[~absent].reset_index(drop=True)


@pytest.fixture(scope="session")
def trace(table):
    return load(DataOptions(), table)[0]


def drawn_params(encoder, slots):
    rng, week = np.random.default_rng(0), np.zeros((1, features.WINDOW_HOURS), np.float32)
    blank = Observation(np.zeros((1, len(features.names()))), features.as_sequence(week, week > 0))
    embedding, variables = jax.eval_shape(encoder.init_with_output, jax.random.key(0), blank)

    def drawn(*shape):
        return rng.normal(0, 0.2, shape).astype(np.float32)

    variables = jax.tree.map(lambda leaf: drawn(*leaf.shape), variables)
    weights = np.resize(np.float32([0.04, -0.04]), slots)
    return Params(variables, drawn(slots, embedding.shape[1]), weights, np.array(-1.2, np.float32))


@pytest.fixture(scope="session")
def model(trace):
    policy = PrototypePolicy(dataclasses.replace(OURS, rule=FreePrototypes(), head="quadratic"))  # no kinds
    trainer = policy.trainer(Task())
    alive = ~np.isin(np.arange(trainer.slots), [1, 4])  # as a merge leaves them
    params, alive = jax.tree.map(
        lambda leaf: leaf[None], (drawn_params(trainer.encoder, trainer.slots), alive)
    )
    states = TrainState(**dict.fromkeys(TrainState._fields) | {"params": params, "alive": alive})
    parts = {"trainer": trainer, "states": states, "names": ({2: "office hours"},)}
    trained = Trained(**dict.fromkeys(Trained._fields) | parts)
    calibrated = Calibrated(trained, np.array([0.6, 2.5]), np.array([1.25]), np.array([True]), 1e5)
    return model_of("protorail", policy, calibrated, trace, SiteOptions(), RiskOptions())


@pytest.fixture(scope="session")
def fresh(table):
    """It ends with the running hour, so it stays fresh while these tests run."""
    return table.assign(
        timestamp=table["timestamp"] + (pd.Timestamp.now("UTC").floor("h") - table["timestamp"].max())
    )


@pytest.fixture(scope="session")
def recent(model, fresh):
    until = f"{fresh['timestamp'].max():%Y-%m-%dT%H:%M:%SZ}"
    return dataclasses.replace(model, origin=model.origin._replace(until=until))


@pytest.fixture(scope="session")
def variant(model):
    """The model with another encoder, level or site."""

    def make(level="vm", site=model.site, **options):
        policy = PrototypePolicy(model.policy.recipe, ModelOptions(**options))
        parameters = model.parameters | drawn_params(policy.encoder, len(model.parameters["alive"]))._asdict()
        risk = dataclasses.replace(model.risk, level=level)
        return dataclasses.replace(model, policy=policy, parameters=parameters, risk=risk, site=site)

    return make


@pytest.fixture(scope="session")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "checkpoint"
    checkpoint.save(model, folder)
    return folder


@pytest.fixture
def protorail(capsys):
    """Runs a command. Gives its exit status, stdout and stderr; a traceback fails the test."""

    def run(command, **flags):
        status = 0
        try:
            main.main(
                main.parse(["protorail", command, *(f"--{name}={value}" for name, value in flags.items())])
            )
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
