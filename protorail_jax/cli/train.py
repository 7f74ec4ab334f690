"""`protorail train`: a checkpoint from all the data."""

import argparse

from protorail_jax.cli.flags import add_out_flag, add_settings, settings_from
from protorail_jax.cli.progress import listening, say
from protorail_jax.jobs.settings import TrainSettings

EVERYDAY = (
    "data",
    "preset",
    "inventory",
    "out",
    "policy",
    "host_cores",
    "host_memory_gb",
    "risk",
    "platform",
    "advice",
    "checkpoint",
)
EXAMPLE = "protorail train --data=fleet.parquet --host_cores=48 --platform=kubevirt --out=runs/train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out_flag(parser, "The folder for checkpoint/, config.json and prototypes.png", default="runs/train")
    add_settings(parser, TrainSettings)
    # The name that `backtest` has for it.
    parser.add_argument("--policies", dest="policy", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def execute(flags: argparse.Namespace) -> None:
    settings = settings_from(flags, TrainSettings)

    from protorail_jax.jobs import train

    with listening(in_dialogue=settings.expert.by_person) as listener:
        _, lines = train.run(settings, flags.out, listener)
    say(lines)
