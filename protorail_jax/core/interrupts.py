"""Ctrl-C and SIGTERM end a command at once, except while it puts its files in place.

A KeyboardInterrupt would not do: raised in a garbage collector's callback, which JAX has, it is dropped, and
raised while an extension loads, it becomes another error. The Python API leaves signals to its caller.
"""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator

drafts: set[os.PathLike[str]] = set()  # folders to remove on the way out
_holds: list[None] = []
_prompts: list[None] = []
_waiting: list[int] = []
_SHOW_CURSOR = b"\x1b[?25h"  # progress bars hide it


def _stop(number: int, _: object = None) -> None:
    if _prompts and number == signal.SIGINT:
        raise KeyboardInterrupt
    if _holds:
        _waiting.append(number)
        return
    for draft in list(drafts):
        shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.write(2, _SHOW_CURSOR * os.isatty(2) + b"\nInterrupted.\n")
    os._exit(128 + number)


def install() -> None:
    """Takes over Ctrl-C and SIGTERM, unless the parent process has them ignored."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """A signal takes effect when the block ends."""
    _holds.append(None)
    try:
        yield
    finally:
        _holds.pop()
        if _waiting and not _holds:
            _stop(_waiting[0])


@contextlib.contextmanager
def raising() -> Iterator[None]:
    """For a dialogue that Ctrl-C ends while the command goes on: it raises KeyboardInterrupt."""
    _prompts.append(None)
    try:
        yield
    finally:
        _prompts.pop()
