"""Each command: its help, its settings, and what it prints.

A command imports its job only when it runs, so that help and flag errors come before JAX and pandas load.
"""

import argparse
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from protorail_jax.cli import experiment
from protorail_jax.cli.progress import listening, say
from protorail_jax.core.errors import UnsafeError
from protorail_jax.jobs import settings


class Command(NamedTuple):
    execute: Callable[[Any, argparse.Namespace], None]  # takes the settings, and all flags
    settings: type[settings.JobSettings] | None  # None if the command makes its own
    summary: str
    example: str  # the flags that follow the command's name
    everyday: str  # the flags that open the help, separated by spaces
    paths: Mapping[str, str]  # flags that the Python API takes as arguments, with their help
    default_out: str | None = None


def _collect(given: settings.CollectSettings, flags: argparse.Namespace) -> None:
    from protorail_jax.jobs import collect

    with listening() as listener:
        lines = collect.run(given, flags.out, listener)
    say(lines)


def _plan(given: settings.PlanSettings, flags: argparse.Namespace) -> None:
    from protorail_jax.jobs import plan

    with listening() as listener:
        _, lines, withheld = plan.run(given, flags.out, listener)
    say(lines)
    if withheld:
        raise UnsafeError(withheld)


def _backtest(given: settings.BacktestSettings, flags: argparse.Namespace) -> None:
    from protorail_jax.jobs import backtest
    from protorail_jax.report import terminal

    with listening(in_dialogue=given.expert.by_person) as listener:
        done, lines = backtest.run(given, flags.out, listener)
    terminal.print_run(done)
    say(["", *lines])


def _ingest(given: settings.IngestSettings, flags: argparse.Namespace) -> None:
    from protorail_jax.jobs import ingest

    audit = ingest.run(given, flags.out, flags.audit)
    say([*audit.lines(), f"Wrote {flags.out}"])


def _train(given: settings.TrainSettings, flags: argparse.Namespace) -> None:
    from protorail_jax.jobs import train

    with listening(in_dialogue=given.expert.by_person) as listener:
        _, lines = train.run(given, flags.out, listener)
    say(lines)


def _recommend(given: settings.RecommendSettings, flags: argparse.Namespace) -> None:
    from protorail_jax.jobs import recommend

    with listening() as listener:
        recommendation, lines = recommend.run(given, flags.checkpoint, flags.out, listener)
    say(lines)
    if blocking := given.safety.blocking(recommendation.warnings):
        raise UnsafeError(recommend.unsafe_text(blocking, given.output.format))


def _export(given: settings.ExportSettings, flags: argparse.Namespace) -> None:
    from protorail_jax.jobs import export
    from protorail_jax.trained.exporting import LOADS_WITH

    with listening() as listener:
        written = export.run(given, flags.checkpoint, flags.out, listener)
    say([f"Wrote {', '.join(map(str, written))}", f"It loads with {LOADS_WITH}."])


_CHECKPOINT = {"checkpoint": "The folder that `train` wrote"}
REQUIRED = ("out", "checkpoint", "config")  # among a command's `paths`, unless it has a default
COMMANDS = {
    "collect": Command(
        _collect,
        settings.CollectSettings,
        "Read a vCenter, Proxmox or OpenStack into a folder for `plan`. It changes nothing there.",
        example="--source=vsphere://vcenter.example --out=estate",
        everyday="source out ca_file",
        paths={"out": "The estate's folder, to which each run adds what is new"},
    ),
    "plan": Command(
        _plan,
        settings.PlanSettings,
        "From your hosts and today's placement to the moves to make and the hosts to free.",
        example="--estate=estate --out=runs/plan",
        everyday="estate data preset inventory hosts out goal risk memory spare_hosts max_moves growth "
        "previous format allow",
        paths={"out": "The folder for report.html, the tables and the scripts"},
        default_out="runs/plan",
    ),
    "backtest": Command(
        _backtest,
        settings.BacktestSettings,
        "Train, calibrate and replay held-out time beside the operators' rules.",
        example="--data=fleet.parquet --host_cores=48 --risk=0.001 --current_ratio=4",
        everyday="data preset inventory out host_cores host_memory_gb risk platform current_ratio policies",
        paths={"out": "The folder for the tables, plots, report and checkpoint"},
        default_out="runs/backtest",
    ),
    "ingest": Command(
        _ingest,
        settings.IngestSettings,
        "Save any supported source as the tidy table, with an audit.",
        example="--data=http://prometheus:9090 --preset=kubevirt --out=fleet.parquet",
        everyday="data preset selector inventory since until out",
        paths={
            "out": "The tidy table to write: F.parquet or F.csv",
            "audit": "Also write the audit, as JSON",
        },
    ),
    "train": Command(
        _train,
        settings.TrainSettings,
        "Train on all the data and write a checkpoint.",
        example="--data=fleet.parquet --host_cores=48 --platform=kubevirt --out=runs/train",
        everyday="data preset inventory out policy host_cores host_memory_gb risk platform advice checkpoint",
        paths={"out": "The folder for checkpoint/, config.json and prototypes.png"},
        default_out="runs/train",
    ),
    "recommend": Command(
        _recommend,
        settings.RecommendSettings,
        "Next period's rate for each VM, with its reason.",
        example="--data=fleet.parquet --checkpoint=runs/train --out=rates.csv",
        everyday="data preset inventory checkpoint out format manifests previous pinned allow strict "
        "host_metrics metrics",
        paths=_CHECKPOINT | {"out": "The file to write. A platform's format puts more beside it"},
    ),
    "export": Command(
        _export,
        settings.ExportSettings,
        "Serialise a checkpoint as a function that needs only JAX.",
        example="--checkpoint=runs/train --out=model.jaxexport",
        everyday="checkpoint out",
        paths=_CHECKPOINT | {"out": "The file to write. Its signature goes to OUT.json"},
    ),
    "experiment": Command(
        lambda _, flags: experiment.execute(flags),
        None,
        "Run a multi-seed study from a config file.",
        example="--config=experiments/compare.py --policies=protorail,vpa --quick --out=runs/compare",
        everyday="config out data policies seeds quick traces sweep",
        paths={
            "config": "A Python file that defines EXPERIMENT",
            "out": "The folder for results; a rerun into it skips the cells that are finished",
            "traces": "A table of name, data and any other flags: a row for each trace",
        },
    ),
}
