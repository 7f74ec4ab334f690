"""The commands as functions: DataFrame in, DataFrame out (docs/api.md).

`data` is a DataFrame, or anything that `--data` takes, or None for the synthetic fleet. Keyword options are
the command's flags. A command's warnings are UserWarnings here, and bad input raises InputError.
"""

import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from protorail_jax.jobs import backtest as backtest_job
from protorail_jax.jobs import collect as collect_job
from protorail_jax.jobs import export as export_job
from protorail_jax.jobs import plan as plan_job
from protorail_jax.jobs import recommend as recommend_job
from protorail_jax.jobs import settings
from protorail_jax.jobs import train as train_job
from protorail_jax.policy import Policy
from protorail_jax.telemetry import tidy
from protorail_jax.telemetry.audit import Audit
from protorail_jax.telemetry.hourly import Hourly
from protorail_jax.telemetry.load import load_hourly
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained import checkpoint
from protorail_jax.trained.model import Model

PathLike = str | os.PathLike[str]
Data: TypeAlias = pd.DataFrame | PathLike | None

_LISTENER = settings.Listener(warn=lambda text: warnings.warn(text, stacklevel=4))


def _table(given: Data) -> pd.DataFrame | None:
    return given if isinstance(given, pd.DataFrame) else None


def _flags(options: Mapping[str, Any], **inputs: Data) -> dict[str, Any]:
    """An input that is a table reaches the job apart from the flags."""
    return {**options, **{flag: given for flag, given in inputs.items() if _table(given) is None}}


def _path(out: PathLike | None) -> Path | None:
    return None if out is None else Path(out)


def _read(data: Data, options: Mapping[str, Any]) -> tuple[Hourly, Audit]:
    hourly, audit = load_hourly(settings.IngestSettings.of(_flags(options, data=data)).data, _table(data))
    for text in audit.warnings:
        _LISTENER.warn(text)
    return hourly, audit


def collect(source: str, out: PathLike, **options: Any) -> None:
    """Reads a platform's hosts, VMs and usage, and adds them to the estate folder `out`.

    Args:
        source: The platform's address, such as "vsphere://HOST".
        out: The estate's folder, which is made on the first run.
        options: The flags of the `collect` command.
    """
    collect_job.run(settings.CollectSettings.of({"source": source, **options}), Path(out), _LISTENER)


def ingest(data: Data = None, **options: Any) -> pd.DataFrame:
    """Reads telemetry into the tidy table: a row for each live VM and hour, or slot of an hour.

    Args:
        data: A DataFrame, anything that `--data` takes, or None for the synthetic fleet.
        options: The flags of the `ingest` command.
    """
    return tidy.to_frame(_read(data, options)[0])


def load_trace(data: Data = None, **options: Any) -> Trace:
    """Reads telemetry into arrays: a Trace with `fleet` and `vm_ids`. Each replica of a container is a VM.

    Args:
        data: As in `ingest`.
        options: The flags of the `ingest` command.
    """
    hourly, audit = _read(data, options)
    return tidy.to_trace(hourly, audit.source, audit.synthetic).by_replica()


def backtest(
    data: Data = None, *, own: Mapping[str, Policy] | None = None, out: PathLike | None = None, **options: Any
) -> pd.DataFrame:
    """Replays policies on past telemetry, and returns results.csv: a row per policy, seed and fold.

    Args:
        data: As in `ingest`.
        own: Your own policies by name, to test beside the built-in ones.
        out: A folder for the tables, plots, report and checkpoint. None writes nothing.
        options: The flags of the `backtest` command.
    """
    given = settings.BacktestSettings.of(_flags(options, data=data))
    return backtest_job.run(given, _path(out), _LISTENER, _table(data), own)[0].backtest.results


def train(data: Data = None, *, out: PathLike | None = None, **options: Any) -> Model:
    """Trains and calibrates a model on the telemetry, for `recommend` and `export`.

    Args:
        data: As in `ingest`.
        out: A folder for the checkpoint and the command's other files. None writes nothing.
        options: The flags of the `train` command.
    """
    given = settings.TrainSettings.of(_flags(options, data=data))
    return train_job.run(given, _path(out), _LISTENER, _table(data))[0]


def recommend(
    data: Data, model: Model | PathLike, *, previous: Data = None, out: PathLike | None = None, **options: Any
) -> pd.DataFrame:
    """Returns a row for each VM, with the share of its vCPUs to reserve and the reason.

    If the rates are unsafe to apply, for a cause that `allow` does not name, it warns and does not write a
    platform's files.

    Args:
        data: Recent telemetry, as in `ingest`.
        model: A Model, or the path of a checkpoint.
        previous: An earlier result of this function, or its file.
        out: Where to write the result in `format`. None writes nothing.
        options: The flags of the `recommend` command.
    """
    given = settings.RecommendSettings.of(_flags(options, data=data, previous=previous))
    result, _ = recommend_job.run(given, model, _path(out), _LISTENER, _table(data), _table(previous))
    if out and (blocking := given.safety.blocking(result.warnings)):
        warnings.warn(recommend_job.unsafe_text(blocking, given.output.format), stacklevel=2)
    return result.table


def plan(data: Data = None, *, out: PathLike | None = None, **options: Any) -> plan_job.Planned:
    """Works out how many hosts the VMs need, and which moves get them there.

    Args:
        data: As in `ingest`.
        out: A folder for the tables, the page and the scripts. None writes nothing.
        options: The flags of the `plan` command. Those that name a table may be DataFrames.

    Returns:
        The tables under the names of their files, such as `moves`, and plan.json as `summary`.
    """
    with tempfile.TemporaryDirectory() as folder:
        for flag in ("inventory", "hosts", "host_types", "resize"):
            if (table := _table(options.get(flag))) is not None:  # so that it is read as a file is
                options[flag] = Path(folder, f"{flag}.csv")
                table.to_csv(options[flag], index=False)
        given = settings.PlanSettings.of(_flags(options, data=data))
        planned, _, withheld = plan_job.run(given, _path(out), _LISTENER, _table(data))
    if withheld and out:
        warnings.warn(withheld, stacklevel=2)
    return planned


def export(model: Model | PathLike, out: PathLike, **options: Any) -> None:
    """Writes a model as a `jax.export` function, which needs only JAX to run.

    Args:
        model: A Model, or the path of a checkpoint.
        out: The file to write. Its signature goes to `out`.json.
        options: The flags of the `export` command.
    """
    export_job.run(settings.ExportSettings.of(options), model, Path(out), _LISTENER)


save_checkpoint, load_checkpoint = checkpoint.save, checkpoint.load
