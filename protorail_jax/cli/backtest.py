"""`protorail backtest`: the main job."""

import argparse

from protorail_jax.cli.flags import add_out_flag, add_settings, settings_from
from protorail_jax.cli.progress import listening, say
from protorail_jax.jobs.settings import BacktestSettings

EVERYDAY = (
    "data",
    "preset",
    "inventory",
    "out",
    "host_cores",
    "host_memory_gb",
    "risk",
    "platform",
    "current_ratio",
    "policies",
)
EXAMPLE = "protorail backtest --data=fleet.parquet --host_cores=48 --risk=0.001 --current_ratio=4"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out_flag(parser, "The folder for the tables, plots, report and checkpoint", default="runs/backtest")
    add_settings(parser, BacktestSettings)


def execute(flags: argparse.Namespace) -> None:
    settings = settings_from(flags, BacktestSettings)

    from protorail_jax.jobs import backtest
    from protorail_jax.report import terminal

    with listening(in_dialogue=settings.expert.by_person) as listener:
        done, lines = backtest.run(settings, flags.out, listener)
    terminal.print_run(done)
    say(["", *lines])
