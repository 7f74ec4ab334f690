"""`protorail export`: a checkpoint as a function that needs only JAX."""

import argparse
from pathlib import Path

from protorail_jax.cli.flags import add_out_flag, add_settings, settings_from
from protorail_jax.cli.progress import listening, say
from protorail_jax.jobs.settings import ExportSettings

EVERYDAY = ("checkpoint", "out")
EXAMPLE = "protorail export --checkpoint=runs/train --out=model.jaxexport"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", type=Path, required=True, help="The folder that `train` wrote")
    add_out_flag(parser, "The file to write, such as model.jaxexport. Its signature goes to OUT.json")
    add_settings(parser, ExportSettings)


def execute(flags: argparse.Namespace) -> None:
    from protorail_jax.jobs import export
    from protorail_jax.trained.exporting import LOADS_WITH

    with listening() as listener:
        written = export.run(settings_from(flags, ExportSettings), flags.checkpoint, flags.out, listener)
    say([f"Wrote {', '.join(map(str, written))}", f"It loads with {LOADS_WITH}."])
