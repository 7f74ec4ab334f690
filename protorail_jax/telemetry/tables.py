"""Opens a file as a table, whatever its name says: Parquet, xlsx, a JSON list or CSV."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.delimited import HEADER_SEARCH_ROWS, HeaderScore, csv_sheet, header_among
from protorail_jax.telemetry.formats import documents
from protorail_jax.telemetry.sheets import Column, Sheet, key, parquet_sheet
from protorail_jax.telemetry.sources import ZIP, File

_WORKBOOK_ROWS = 1 << 16
_CONVINCING_SCORE = 3


def sheets_of(
    file: File, score: HeaderScore, *, every: bool = False, titles: Sequence[str] = ()
) -> list[Sheet]:
    """The file's table; of a workbook, a sheet with one of the `titles`, else the best or `every` one."""
    head = file.head(4)
    if head == b"PAR1":
        return [parquet_sheet(file.name, file.stream)]
    if head == ZIP:
        sheets = list(_workbook(file, score, titles))
        if not sheets:
            raise InputError(f"{file.name} is empty; export the data again.")
        best = max(score(sheet.header) for sheet in sheets)
        return [sheet for sheet in sheets if every or score(sheet.header) >= min(best, _CONVINCING_SCORE)]
    return [_json_sheet(file) if file.is_json else csv_sheet(file, score)]


def _json_sheet(file: File) -> Sheet:
    """A row for each object, and a column for each field that any has."""
    records = list(documents.objects(file))
    header = tuple(dict.fromkeys(itertools.chain.from_iterable(records)))
    rows = ([_json_text(record.get(name)) for name in header] for record in records)
    return _sheet(file.name, header, rows, 1)


def _json_text(value: Any) -> str:
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _workbook(file: File, score: HeaderScore, titles: Sequence[str]) -> Iterator[Sheet]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(file.stream, read_only=True, data_only=True)
    except (KeyError, ValueError, TypeError, SyntaxError, RuntimeError):
        raise InputError(f"{file.name} is a damaged workbook; save it again, or as CSV.") from None
    titled = (
        page for title in filter(None, titles) for page in book.worksheets if key(page.title) == key(title)
    )
    for page in list(titled) or book.worksheets:
        name = f"{file.name}, sheet {page.title!r}"
        rows = _rows(name, page)
        head = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
        if any(map(any, head)):
            index = header_among(head, score)
            sheet = _sheet(name, tuple(head[index]), itertools.chain(head[index + 1 :], rows), index + 2)
            yield sheet._replace(titles=tuple(" ".join(row).strip() for row in head[:index]))


def _rows(name: str, page: Any) -> Iterator[list[str]]:
    page.reset_dimensions()  # some writers state a wrong size
    try:
        for row in page.iter_rows():
            yield [_text(cell) for cell in row]
    except (LookupError, ValueError, TypeError, SyntaxError):
        raise InputError(f"{name} is damaged; save it again, or as CSV.") from None


def _text(cell: Any) -> str:
    """The cell as its user sees it, so that one parser serves workbooks and CSV."""
    if isinstance(cell.value, int | float):
        if cell.number_format.endswith("%"):
            return f"{cell.value * 100:.15g}%"
        if set(cell.number_format) == {"0"} and isinstance(cell.value, int):
            return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value).strip()


def _sheet(name: str, header: tuple[str, ...], rows: Iterator[list[str]], first_row: int) -> Sheet:
    def blocks(positions: Sequence[int]) -> Iterator[list[Column]]:
        start = first_row
        while part := list(itertools.islice(rows, _WORKBOOK_ROWS)):
            numbers = np.arange(start, start + len(part))
            start += len(part)
            texts = {at: [row[at] if at < len(row) else "" for row in part] for at in positions}
            yield [Column(pa.array(texts[at]), header[at], f"{name}, row", numbers) for at in positions]

    return Sheet(name, header, blocks, {})
