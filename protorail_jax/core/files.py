"""Text input, and atomic output: a reader sees the old file or the new one, never a part."""

import contextlib
import contextvars
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import chardet
import filelock

from protorail_jax.core import interrupts
from protorail_jax.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_recorded: contextvars.ContextVar[list[Path]] = contextvars.ContextVar("recorded")


def as_text(content: bytes, name: str) -> str:
    """Decodes the bytes of the file `name`, in any encoding that Windows or a spreadsheet may have chosen."""
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    try:
        return content.decode(found["encoding"] or "utf-8")
    except UnicodeError:
        problem = "holds binary data, or text in an unknown encoding"
        raise InputError(f"{name} {problem}; save it as UTF-8.") from None


def read_text(path: str | Path, flag: str) -> str:
    """A user's text file. `flag` is the one that named it, for messages."""
    try:
        return as_text(Path(path).expanduser().read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"--{flag}={path} cannot be read ({error.strerror}); check the path.") from None


def check_output_folder(folder: Path) -> None:
    """Fails before any work is done if `folder` could not be written. Creates nothing."""
    existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, but a folder is needed there; choose another --out.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not writable; choose another --out.")


def check_outputs(paths: Iterable[Path], inputs: Iterable[str | os.PathLike[str] | None] = ()) -> None:
    """Fails if a file could not be written, or would replace an input or another output."""
    taken = {Path(path).expanduser().resolve() for path in inputs if path}
    for path in paths:
        check_output_folder(path.parent)
        if path.is_dir():
            raise InputError(f"{path} is a folder, but a file is to be written there; choose another --out.")
        leads_to_stream = path.is_symlink() and path.readlink().parent.name == "fd"  # as /dev/stdout does
        if leads_to_stream or (path.exists() and not path.is_file()):
            raise InputError(f"{path} is a device or a pipe, which writing would replace; name a file.")
        if (place := path.resolve()) in taken:
            raise InputError(f"{path} is an input or another output, and would be lost; choose another name.")
        taken.add(place)


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A hidden folder for unfinished files, which is removed afterwards."""
    draft = folder / f".partial-{uuid.uuid4().hex[:8]}"
    interrupts.drafts.add(draft)
    try:
        draft.mkdir(parents=True)
        yield draft
    except OSError as error:
        if error.errno and (error.filename is None or draft.name in str(error.filename)):
            error.filename = str(folder)  # a full disk names no file, and the user knows no draft
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        interrupts.drafts.discard(draft)


def _move(source: Path, target: Path) -> None:
    if source.exists():
        source.replace(target)
    else:
        target.unlink(missing_ok=True)


@contextlib.contextmanager
def together(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yields a folder to write these files in. They then replace those in `folder`, all or none.

    They move in the order of `names`. One that was not written is removed, as it is of an earlier run.
    """
    check_outputs(folder / name for name in names)
    with draft_in(folder) as draft:
        new, old = draft / "new", draft / "old"
        new.mkdir()
        old.mkdir()
        yield new
        for path in filter(Path.is_file, new.iterdir()):
            with path.open("r+b") as written:
                os.fsync(written.fileno())
        for name in names[:-1]:
            if (folder / name).exists():
                shutil.copy2(folder / name, old / name)
        with interrupts.held(), contextlib.ExitStack() as undo:
            for name in names:
                _move(new / name, folder / name)
                undo.callback(_move, old / name, folder / name)
            undo.pop_all()
            _recorded.get([]).extend(folder / name for name in names)


@contextlib.contextmanager
def recording() -> Iterator[list[Path]]:
    """Yields a list that gets the path of each file which this thread writes through this module."""
    token = _recorded.set(paths := list[Path]())
    try:
        yield paths
    finally:
        _recorded.reset(token)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path of the same name, which takes the place of `path` on success."""
    with together(path.parent, [path.name]) as draft:
        yield draft / path.name


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` on success."""
    with draft_in(path.parent) as draft:
        (draft / "new").mkdir()
        yield draft / "new"
        with interrupts.held():
            _move(path, draft / "old")
            _move(draft / "new", path)


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Keeps other processes out of `folder`, even a read-only one. The system frees a dead process's lock."""
    if os.name != "posix":  # where a folder cannot be opened
        yield
        return
    handle = os.open(folder, os.O_RDONLY)
    try:
        if not filelock.lock_descriptor(handle, blocking=wait):
            raise InputError(f"Another run is writing to {folder}; wait, or choose another --out.")
        yield
    finally:
        os.close(handle)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes an output folder and locks it for a whole run. A run that writes nothing leaves no folder."""
    check_output_folder(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, wait=False):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                for path in made:
                    path.rmdir()


@contextlib.contextmanager
def claimed_file(path: Path) -> Iterator[None]:
    """Locks one output file for a whole run. Other runs may write other files in its folder."""
    lock = path.with_name(f".{path.name}.lock")
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(claimed(lock))
        except InputError:
            raise InputError(f"Another run is writing to {path}; wait, or choose another --out.") from None
        interrupts.drafts.add(lock)
        held.callback(interrupts.drafts.discard, lock)
        yield


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def inert(table: "pd.DataFrame") -> "pd.DataFrame":
    """The table with an apostrophe before each text that a spreadsheet would run as a formula."""
    text_columns = [name for name, dtype in table.dtypes.items() if dtype.kind in "OU"]
    return table.assign(**{str(name): table[name].map(_inert) for name in text_columns})


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Writes the table for a spreadsheet, which will run none of its cells."""
    with replacing(path) as partial:
        inert(table).to_csv(partial, index=False)


def write_parquet(path: Path, table: "pd.DataFrame") -> None:
    with replacing(path) as partial:
        table.to_parquet(partial, index=False)
