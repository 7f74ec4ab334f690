"""A checkpoint's arrays in an Orbax folder."""

import contextlib
import hashlib
import logging
import os
import re
import time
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
    except Exception as error:  # Orbax's storage layer has the system's error only in its text
        time.sleep(0.5)  # its other writes cannot be joined, and a late one would bring the folder back
        if not (code := re.search(r"os_error_code='(\d+)'", f"{error} {error.__cause__}")):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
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
