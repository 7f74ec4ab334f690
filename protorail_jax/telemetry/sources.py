"""Files, folders and archives, opened one file at a time and never unpacked to disk."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple

import pyarrow as pa

from protorail_jax.core.errors import InputError
from protorail_jax.core.files import as_text

_DATA_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq", ".json", ".xlsx", ".gz", ".bz2", ".xz", ".zip"}
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
ZIP = b"PK\x03\x04"
_MAX_NESTING = 3
_DAMAGE = (
    RuntimeError,
    UnicodeError,
    EOFError,
    OSError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def stem(name: str) -> str:
    """A file's name without its folder and its endings."""
    path = PurePosixPath(name)
    while path.suffix.lower() in _DATA_SUFFIXES:
        path = path.with_suffix("")
    return path.name


class File(NamedTuple):
    name: str  # as messages show it
    stream: IO[bytes]
    alone: bool  # the user named this very file, so it may not be passed over

    @property
    def stem(self) -> str:
        return stem(self.name)

    def head(self, size: int) -> bytes:
        head = self.stream.read(size)
        self.stream.seek(0)
        return head

    def texts(self, size: int) -> Iterator[str]:
        """The text, about `size` bytes at a time. `size` is a multiple of 4, so that no character is cut."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        while block := self.stream.read(size):
            while not block[-4:].isascii() and (more := self.stream.read(4)):
                block += more
            yield newlines.decode(as_text(block, self.name))

    @property
    def opening(self) -> str:
        """The first lines of a text, and nothing of any other file."""
        try:
            return next(self.texts(1024), "").lstrip()
        except InputError:
            return ""
        finally:
            self.stream.seek(0)

    @property
    def is_json(self) -> bool:
        return bool(re.match(r'\{\s*["}]|\[\s*[\[{\]]', self.opening))


@contextlib.contextmanager
def guarded(name: str) -> Iterator[None]:
    """Turns the errors of a damaged file into a message."""
    try:
        yield
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{name} cannot be read ({cause}); check the file, or export it again.") from None


def files(name: str, flag: str) -> Iterator[File]:
    """The file `name`, or each data file in that folder or archive. Messages blame `--flag`."""
    path = Path(name).expanduser()
    if not name or not path.exists():
        raise InputError(f"{name or repr(name)} does not exist; check the path given to --{flag}.")
    inside = [each for each in path.rglob("*") if each.is_file() and _is_data(each.relative_to(path))]
    for member in sorted(inside) if path.is_dir() else [path]:
        with guarded(str(member)), member.open("rb") as stream:
            seekable = stream if stream.seekable() else io.BytesIO(stream.read())
            yield from _unpacked(File(member.as_posix(), seekable, alone=member == path))


def _is_data(path: PurePath) -> bool:
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    return not hidden and path.suffix.lower() in _DATA_SUFFIXES


def _unpacked(file: File, depth: int = 0) -> Iterator[File]:
    """Goes by the content, since a browser may unpack a download and keep its name."""
    if depth > _MAX_NESTING:
        raise InputError(f"{file.name} is an archive within archives; unpack it first.")
    if decompressor := _DECOMPRESSORS.get(file.head(3)):
        with decompressor(file.stream) as stream:
            yield from _unpacked(file._replace(stream=stream), depth + 1)
    elif (
        file.head(4) == ZIP and "xl/workbook.xml" not in (archive := zipfile.ZipFile(file.stream)).namelist()
    ):
        members = sorted(name for name in archive.namelist() if _is_data(PurePosixPath(name)))
        for member in members:
            with archive.open(member) as stream:
                alone = file.alone and len(members) == 1
                yield from _unpacked(File(f"{file.name}/{member}", stream, alone), depth + 1)
    else:
        file.stream.seek(0)
        yield file
