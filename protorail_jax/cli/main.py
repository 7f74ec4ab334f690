"""The absl program behind `protorail` and `launch.py`.

A command is a module with `add_arguments(parser)` and `execute(flags)`. It imports JAX and pandas inside
`execute`, so that help and flag errors come at once. Its help opens with the module's `EXAMPLE` and the
flags that its `EVERYDAY` names.
"""

import argparse
import gc
import importlib
import re
import sys
from pathlib import Path
from typing import NoReturn

from absl import app, logging
from absl import flags as absl_flags
from absl.flags import argparse_flags

from protorail_jax import __version__
from protorail_jax.cli import runtime
from protorail_jax.cli.flags import put_first
from protorail_jax.core.errors import InputError, UnsafeError
from protorail_jax.core.text import printable, without_account, without_value

COMMANDS = {
    "collect": "Read a vCenter, Proxmox or OpenStack into a folder for `plan`. It changes nothing there.",
    "plan": "From your hosts and today's placement to the moves to make and the hosts to free.",
    "backtest": "Train, calibrate and replay held-out time beside the operators' rules.",
    "ingest": "Save any supported source as the tidy table, with an audit.",
    "train": "Train on all the data and write a checkpoint.",
    "recommend": "Next period's rate for each VM, with its reason.",
    "export": "Serialise a checkpoint as a function that needs only JAX.",
    "experiment": "Run a multi-seed study from a config file.",
}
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


def parse(argv: list[str]) -> argparse.Namespace:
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
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage="%(prog)s [--flagfile=F] [flags]",
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == chosen:
            module = importlib.import_module(f"protorail_jax.cli.{name}")
            module.add_arguments(command)
            runtime.add_cache_flag(command)
            put_first(command, module.EVERYDAY, module.EXAMPLE)
            command.set_defaults(execute=module.execute)
    flags, unknown = parser.parse_known_args(words)
    if unknown and "config_flags" not in flags:
        parser.error(f"unrecognized arguments: {' '.join(map(without_value, unknown))}")
    flags.config_flags = unknown  # they are known only once the config has run
    return flags


def main(flags: argparse.Namespace) -> None:
    if warning := runtime.configure(flags.compile_cache):
        print(f"warning: {warning}", file=sys.stderr)
    try:
        flags.execute(flags)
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
