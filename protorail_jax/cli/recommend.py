"""`protorail recommend`: next period's rates, as files for review. It changes no cluster."""

import argparse
from pathlib import Path

from protorail_jax.cli.flags import add_out_flag, add_settings, settings_from
from protorail_jax.cli.progress import listening, say
from protorail_jax.core.errors import UnsafeError
from protorail_jax.jobs.settings import RecommendSettings

EVERYDAY = (
    "data",
    "preset",
    "inventory",
    "checkpoint",
    "out",
    "format",
    "manifests",
    "previous",
    "pinned",
    "allow",
    "strict",
    "host_metrics",
    "metrics",
)
EXAMPLE = "protorail recommend --data=fleet.parquet --checkpoint=runs/train --out=rates.csv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", type=Path, required=True, help="The folder that `train` wrote")
    add_out_flag(parser, "The file to write. A platform's format puts more beside it (docs/outputs.md)")
    add_settings(parser, RecommendSettings)


def execute(flags: argparse.Namespace) -> None:
    settings = settings_from(flags, RecommendSettings)

    from protorail_jax.jobs import recommend

    with listening() as listener:
        recommendation, lines = recommend.run(settings, flags.checkpoint, flags.out, listener)
    say(lines)
    if blocking := settings.safety.blocking(recommendation.warnings):
        raise UnsafeError(recommend.unsafe_text(blocking, settings.output.format))
