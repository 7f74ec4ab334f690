"""`protorail plan`: the moves to make and the hosts to free, as files for review. It changes no cluster."""

import argparse

from protorail_jax.cli.flags import add_out_flag, add_settings, settings_from
from protorail_jax.cli.progress import listening, say
from protorail_jax.core.errors import UnsafeError
from protorail_jax.jobs.settings import PlanSettings

EVERYDAY = (
    "estate",
    "data",
    "preset",
    "inventory",
    "hosts",
    "out",
    "risk",
    "spare_hosts",
    "memory_headroom",
    "max_moves",
    "growth",
    "format",
    "allow",
)
EXAMPLE = "protorail plan --estate=estate --out=runs/plan"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out_flag(parser, "The folder for report.html, the tables and the scripts", default="runs/plan")
    add_settings(parser, PlanSettings)


def execute(flags: argparse.Namespace) -> None:
    settings = settings_from(flags, PlanSettings)

    from protorail_jax.jobs import plan

    with listening() as listener:
        _, lines, withheld = plan.run(settings, flags.out, listener)
    say(lines)
    if withheld:
        raise UnsafeError(withheld)
