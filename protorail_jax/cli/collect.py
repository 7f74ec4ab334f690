"""`protorail collect`: a platform's hosts, VMs, rules and history, as a folder that `plan` reads."""

import argparse

from protorail_jax.cli.flags import add_out_flag, add_settings, settings_from
from protorail_jax.cli.progress import listening, say
from protorail_jax.jobs.settings import CollectSettings

EVERYDAY = ("source", "out", "ca_file")
EXAMPLE = "protorail collect --source=vsphere://vcenter.example --out=estate"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out_flag(parser, "The estate's folder, to which each run adds what is new")
    add_settings(parser, CollectSettings)


def execute(flags: argparse.Namespace) -> None:
    settings = settings_from(flags, CollectSettings)

    from protorail_jax.jobs import collect

    with listening() as listener:
        lines = collect.run(settings, flags.out, listener)
    say(lines)
