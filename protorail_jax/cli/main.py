"""The absl program behind `protorail` and `launch.py`."""

import argparse
import gc
import re
import sys
from pathlib import Path
from typing import NoReturn

from absl import app, logging
from absl import flags as absl_flags
from absl.flags import argparse_flags

from protorail_jax import __version__
from protorail_jax.cli import experiment, runtime
from protorail_jax.cli.commands import COMMANDS, REQUIRED
from protorail_jax.cli.flags import add_flags, given, put_first
from protorail_jax.core.errors import InputError, UnsafeError
from protorail_jax.core.text import printable, without_account, without_value

# XLA and the thread library have no error class for it.
_NO_MEMORY = re.compile("RESOURCE_EXHAUSTED|out of memory|bad_alloc|can't start new thread", re.IGNORECASE)


def _fail(message: str, status: int = 2) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{without_account(message)}. See `{self.prog} --help`.")


def _with_home(word: str) -> str:
    """Shells leave the ~ of `--out=~/run` as it is, which would make a folder of that name."""
    flag = re.fullmatch(r"(--\w+=)(~(?:/.*)?)", word)
    return flag[1] + str(Path(flag[2]).expanduser()) if flag else word


def _add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    command = COMMANDS[name]
    for flag, text in command.paths.items():
        default = command.default_out if flag == "out" else None
        text += f" (default: {default})" if default else ""
        required = flag in REQUIRED and not default
        parser.add_argument(f"--{flag}", type=Path, default=default, required=required, help=text)
    if command.settings:
        for record in command.settings.records().values():
            add_flags(parser, record)
    else:
        experiment.add_arguments(parser)
    if name == "train":  # the name that `backtest` has for it
        parser.add_argument("--policies", dest="policy", help=argparse.SUPPRESS)
    runtime.add_cache_flag(parser)
    put_first(parser, command.everyday.split(), f"protorail {name} {command.example}")


def parse(argv: list[str]) -> argparse.Namespace:
    """The flags in `argv`, which starts with the program's name. Exits on a bad one."""
    try:
        words = list(map(_with_home, absl_flags.FLAGS.read_flags_from_files(argv[1:], force_gnu=True)))
    except (absl_flags.Error, UnicodeError) as error:
        _fail(f"cannot read --flagfile: {error}")
    chosen = next((word for word in words if word in COMMANDS), None)
    if chosen:  # flags may stand before the command too
        words.remove(chosen)
        words.insert(0, chosen)
    description = "Learn from CPU telemetry how little each VM can reserve, at a risk that you choose."
    parser = _Parser(prog="protorail", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        own = commands.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage="%(prog)s [--flagfile=F] [flags]",
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == chosen:
            _add_arguments(own, name)
    flags, unknown = parser.parse_known_args(words)
    if unknown and chosen != "experiment":
        parser.error(f"unrecognized arguments: {' '.join(map(without_value, unknown))}")
    flags.config_flags = unknown  # they are known only once the config has run
    return flags


def main(flags: argparse.Namespace) -> None:
    if warning := runtime.configure(flags.compile_cache):
        print(f"warning: {warning}", file=sys.stderr)
    execute, settings, *_ = COMMANDS[flags.command]
    try:
        execute(settings and settings.of(given(flags, *settings.records().values())), flags)
    except InputError as error:
        _fail(str(error), 3 if isinstance(error, UnsafeError) else 2)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (MemoryError, RuntimeError, ValueError) as error:
        if not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        _fail("Out of memory. Read less with --since or --vm_share, or lower --max_cluster_vms or --seeds.")
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)


def run() -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # an interrupt flushes nothing
    logging.set_verbosity(logging.WARNING)  # JAX and Orbax say much at INFO
    gc.set_threshold(50_000)  # imports and tracing make millions of objects, and little garbage
    app.run(main, flags_parser=parse)
