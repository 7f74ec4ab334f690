"""CSV as people save it: any separator and encoding, with titles, empty rows and ragged ends."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.sheets import Column, Sheet
from protorail_jax.telemetry.sources import File

HeaderScore = Callable[[Sequence[str]], int]  # how many known column names a row holds
HEADER_SEARCH_ROWS = 50
_SEPARATORS = (";", ",", "\t", "|")  # the earlier wins a tie, as a tab may only pad
_CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)  # around a table that was copied from Markdown
_CHUNK_CHARACTERS = 1 << 24
_LONGEST_ROW = 1 << 20  # characters


def header_among(rows: Sequence[Sequence[str]], score: HeaderScore) -> int:
    """The row with the most known names; among those, the first of the widest."""
    return max(range(len(rows)), key=lambda index: (score(rows[index]), sum(map(bool, rows[index]))))


def _split(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def _separators(line: str, score: HeaderScore) -> list[str]:
    """Those outside quotes. Spaces count only in a line that has nothing else, and is plainly a header."""
    found = list(filter(re.sub(r'"[^"]*"', "", line).count, _SEPARATORS))
    return found or [" " if score(line.split()) > 2 else ","]


def first_row(file: File) -> tuple[list[str], str]:
    """The cells of the first line, and their separator."""
    line = file.opening.partition("\n")[0]
    return max(((_split(line, mark), mark) for mark in _SEPARATORS), key=lambda row: len(row[0]) > 1)


def csv_sheet(file: File, header: HeaderScore | tuple[str, ...]) -> Sheet:
    """`header` finds the header, or is that of a file that has none."""
    separator, chunks = first_row(file)[1], _whole_rows(file)
    head = next(chunks).split("\n", HEADER_SEARCH_ROWS)
    if any("\0" in line for line in head[:HEADER_SEARCH_ROWS]):
        raise InputError(f"{file.name} holds binary data; save it as Parquet, CSV, xlsx or JSON.")
    if not any(line.strip() for line in head):
        raise InputError(f"{file.name} is empty; export the data again.")
    if isinstance(header, tuple):
        names, skipped = header, 0
    else:
        splits = [
            (_split(line, mark), mark, index)
            for index, line in enumerate(head[:HEADER_SEARCH_ROWS])
            for mark in _separators(line, header)
        ]
        cells, separator, index = splits[header_among([split[0] for split in splits], header)]
        names, skipped = tuple(cells), index + 1
        if len(names) == 1 and any(header(names[0].split(mark)) > 1 for mark in _SEPARATORS):
            raise InputError(
                f"{file.name}, line {skipped}: the separators stand inside quotes, so the line is one cell; "
                "remove the quotes around whole lines."
            )

    chunks = itertools.chain(iter(["\n".join(head[skipped:])]), chunks)  # `iter` lets go of it once read

    def blocks(positions: Sequence[int]) -> Iterator[list[Column]]:
        line, where = skipped + 1, f"{file.name}, line"
        for chunk in filter(None, chunks):
            chunk = _CODE_FENCE.sub("", chunk) if "```" in chunk else chunk
            columns, rows = _parsed(chunk, where, line, separator, len(names), positions)
            yield [
                Column(cells, names[at], where, rows) for at, cells in zip(positions, columns, strict=True)
            ]
            line += chunk.count("\n")

    return Sheet(file.name, names, blocks, {}, tuple(head[:skipped][:-1]))


def _whole_rows(file: File) -> Iterator[str]:
    """Chunks that end with a line, outside any quoted cell."""
    rest = ""
    for text in file.texts(_CHUNK_CHARACTERS // 4):
        rest += text
        if len(rest) >= _CHUNK_CHARACTERS:
            lines = rest[-_LONGEST_ROW:].split("\n")
            quotes = rest[:-_LONGEST_ROW].count('"') + np.cumsum([line.count('"') for line in lines[:-1]])
            closed = np.flatnonzero(quotes % 2 == 0)
            unread = "\n".join(lines[closed[-1] + 1 :]) if len(closed) else rest.rpartition("\n")[2]
            end = len(rest) - len(unread)
            text, rest = rest[:end], rest[end:]
            yield text
    yield rest


def _parsed(
    chunk: str, where: str, line: int, separator: str, width: int, positions: Sequence[int]
) -> tuple[list[pa.Array], np.ndarray]:
    """The columns as text, and each row's line. Arrow is fast, but reads no ragged row or padded quote."""
    wanted, data = dict.fromkeys(map(str, positions), pa.string()), chunk.encode()
    names = list(map(str, range(width)))
    padded = '"' in chunk and (f'{separator} "' in chunk or f'{separator}\t"' in chunk)
    with contextlib.suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(include_columns=list(wanted), column_types=wanted),
        )
        if len(table) == chunk.count("\n") + (not chunk.endswith("\n")) and not padded:
            return [table[str(at)].combine_chunks() for at in positions], np.arange(line, line + len(table))
    # The last line comes back as a row of its own, unless a quote is open.
    reader = csv.reader(itertools.chain(io.StringIO(chunk), "\0"), delimiter=separator, skipinitialspace=True)
    rows: dict[int, list[str]] = {}  # by line
    number = line
    with contextlib.suppress(csv.Error):
        for row in reader:
            if row == ["\0"]:
                columns = [
                    pa.array([row[index] for row in rows.values()], pa.string())
                    for index in range(len(positions))
                ]
                return columns, np.array(list(rows), np.int64)
            if any(map(str.strip, row[width:])):
                raise InputError(
                    f"{where} {number}: {len(row)} cells stand under {width} headers; "
                    f"put quotes around a cell that holds {separator!r}."
                )
            if len(row) > 1 or (row and not row[0].startswith("#")):
                rows[number] = [row[at] if at < len(row) else "" for at in positions]
            began, number = number, line + reader.line_num
        number = began
    raise InputError(f"{where} {number}: a quote opens and never closes; close or remove it.")
