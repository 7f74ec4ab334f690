"""What several jobs read: telemetry, and a model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from protorail_jax.rates.options import PartOptions
from protorail_jax.telemetry import load
from protorail_jax.telemetry.audit import Audit
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.trace import Trace

if TYPE_CHECKING:
    from protorail_jax.trained.model import Model


def read_trace(options: DataOptions, table: pd.DataFrame | None) -> tuple[Trace, Audit]:
    """What really runs: a VM for each replica of a container."""
    trace, audit = load.load(options, table)
    return trace.by_replica(), audit


def model_files(model: "Model | str | os.PathLike[str]", options: PartOptions) -> list[Path]:
    """What `read_model` reads, which no output may replace."""
    from protorail_jax.trained import checkpoint

    own = [Path(part) for part in options.parts if isinstance(part, str | os.PathLike)]
    return own + (checkpoint.paths_of(model) if isinstance(model, str | os.PathLike) else [])


def read_model(model: "Model | str | os.PathLike[str]", options: PartOptions) -> "Model":
    from protorail_jax.trained import checkpoint  # here, since `ingest` needs no JAX

    return checkpoint.load(model, options.parts) if isinstance(model, str | os.PathLike) else model
