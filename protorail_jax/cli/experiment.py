"""`protorail experiment`: a multi-seed study from a config file."""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

from protorail_jax.cli import flags as cli_flags
from protorail_jax.cli.flags import add_flags, value_of
from protorail_jax.core.errors import InputError
from protorail_jax.core.options import shared
from protorail_jax.evaluation.airline_options import AirlineOptions
from protorail_jax.evaluation.runner_options import SEEDS, ModelKeeping, RunnerOptions
from protorail_jax.settings import (
    BacktestOptions,
    ExpertOptions,
    ModelOptions,
    QueryOptions,
    RiskOptions,
    SiteOptions,
)
from protorail_jax.telemetry.options import DataOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Risk(RiskOptions):
    """Risk. From here on, a config may have defaults of its own; a flag that is given overrides them."""

    seeds: int = shared(RiskOptions, "seeds", default=SEEDS, help="Counted from --seed; overrides --quick")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Backtest(BacktestOptions):
    """Back-test."""

    policies: tuple[str, ...] = shared(
        BacktestOptions, "policies", default=None, help="Only these of the config's, separated by commas"
    )


_RECORDS = (
    _Risk,
    _Backtest,
    ModelKeeping,
    SiteOptions,
    ModelOptions,
    DataOptions,
    ExpertOptions,
    QueryOptions,
    AirlineOptions,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that a config may read, and those of the runner."""
    text = "A setting for each value; repeat it for a grid"
    parser.add_argument("--sweep", action="append", default=[], metavar="FLAG=A,B", help=text)
    for record in (RunnerOptions, *_RECORDS):
        add_flags(parser, record)


def _values(texts: dict[str, str], origin: str) -> dict[str, Any]:
    from protorail_jax.experiment import own_flags

    records = {field.name: record for record in _RECORDS for field in dataclasses.fields(record)}
    known = {*records, *own_flags.defined()} - {"policies"}
    if unknown := [flag for flag in texts if flag not in known]:
        raise InputError(f"{origin} names {unknown[0]!r}, which is not a flag that can vary; see --help.")
    return {
        flag: value_of(records[flag], flag, text) if flag in records else own_flags.value_of(flag, text)
        for flag, text in texts.items()
    }


def _sweep(words: list[str], given: dict[str, object]) -> dict[str, list[Any]]:
    sweep: dict[str, list[Any]] = {}
    for word in words:
        flag, _, texts = word.removeprefix("--").partition("=")
        if not texts or flag in sweep or flag in given:
            raise InputError(f"--sweep={word} must be FLAG=A,B for a flag that is not given elsewhere.")
        sweep[flag] = [_values({flag: text.strip()}, "--sweep")[flag] for text in texts.split(",")]
    return sweep


def _traces(path: Path, given: dict[str, object]) -> dict[str, dict[str, Any]]:
    """A row's flags override those of the command line. Its files may lie beside the table."""
    from protorail_jax.telemetry.inventory import read_traces

    table, traces = read_traces(path), {}
    if "data" not in table or "data" in given:
        raise InputError(
            f"{path} needs a column `data`, in place of --data; an empty cell is the synthetic fleet."
        )
    for row in table.to_dict("records"):
        if (name := row.pop("name")) in traces:
            raise InputError(f"{path} lists {name!r} twice; give each trace its own name.")
        beside = {flag: path.parent / row[flag] for flag in ("data", "inventory") if row.get(flag)}
        row |= {flag: str(file) for flag, file in beside.items() if file.exists()}
        traces[name] = _values({flag: text for flag, text in row.items() if text}, str(path))
    return traces


def execute(flags: argparse.Namespace) -> None:
    """Runs the study, once for each trace and swept setting."""
    options = RunnerOptions(**cli_flags.given(flags, RunnerOptions))
    given = cli_flags.given(flags, *_RECORDS)
    for record in _RECORDS:
        record(**cli_flags.given(flags, record))  # refuses a bad value at once

    from protorail_jax.experiment import own_flags
    from protorail_jax.experiment.config import Run, read_config
    from protorail_jax.experiment.runner import run_experiment
    from protorail_jax.experiment.variants import variants_of

    try:
        experiment = read_config(flags.config)
        if taken := [name for name in own_flags.defined() if name in flags]:
            raise InputError(f"{flags.config} defines --{taken[0]}, which is built in; give it another name.")
        given |= own_flags.parse(flags.config_flags)
        traces = _traces(flags.traces, given) if flags.traces else {}
        variants, run = variants_of(traces, _sweep(flags.sweep, given)), Run(given, options.quick)
        say = functools.partial(print, flush=True)
        failed = run_experiment(flags.config, flags.out, run, options, say, variants, experiment)
    finally:
        own_flags.forget()
    if failed:
        sys.exit(
            f"error: these cells failed: {', '.join(failed)}. The others are saved; a rerun tries only these."
        )
