"""The command line: from flags to a job's settings, and from its result to the terminal."""

import atexit
import os
import sys

from protorail_jax.core import interrupts


def _leave(status: list[int]) -> None:
    """Skips Python's teardown of JAX, which is slow, and in which Ctrl-C is no longer ours to handle."""
    if status and "protorail_jax.experiment" not in sys.modules:  # a config may have left files open
        os._exit(status[0])


def run() -> None:
    """The program. Ctrl-C is handled before anything slow is imported."""
    interrupts.install()
    status: list[int] = []
    atexit.register(_leave, status)  # the first to register runs last

    from protorail_jax.cli import main

    try:
        main.run()
    except SystemExit as stop:
        sys.stdout.flush()
        status += [] if isinstance(stop.code, str) else [stop.code or 0]
        raise
