"""A checkpoint's arrays in an Orbax folder."""

import contextlib
import errno
import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax


@contextlib.contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Orbax logs dozens of lines for each call, and a traceback for each error that it also raises."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def sha256(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def write(arrays: dict[str, Any], state: Path) -> dict[str, str | None]:
    """Returns each file's checksum."""
    try:
        if arrays:
            with _quiet_orbax():
                orbax.save(state, arrays)
    except ValueError as error:  # as Orbax's storage layer reports a full disk
        raise OSError(errno.EIO, f"The arrays cannot be written ({str(error)[:600]})") from error
    for marker in state.rglob("commit_success.txt"):  # Orbax notes this machine's path there
        marker.write_text("Checkpoint commit was successful", encoding="utf-8")
    paths = sorted(filter(Path.is_file, state.rglob("*")))
    for path in paths:
        with path.open("r+b") as written:
            os.fsync(written.fileno())
    return {path.relative_to(state).as_posix(): sha256(path) for path in paths}


def read(state: Path) -> dict[str, Any]:
    with _quiet_orbax():
        return jax.tree.map(np.asarray, orbax.load(state.resolve()))
