"""Tables of any origin, read in blocks of columns that know their place in the file."""

import concurrent.futures
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.samples import BATCH_ROWS


class NotTelemetry(InputError):
    """A readable file of no known layout. In a folder or an archive it is passed over."""


class Column(NamedTuple):
    cells: pa.Array  # [N] of any type
    header: str
    where: str  # a place without its number, such as "usage.csv, line"
    rows: np.ndarray  # [N], the number of each cell's line or row

    def place(self, index: int) -> str:
        return f"{self.where} {self.rows[index]}"

    def error(self, index: int, problem: str) -> InputError:
        try:
            value = str(self.cells[index])
        except (OverflowError, ValueError):  # a date that Python cannot hold
            value = "?"
        return InputError(f"{self.place(index)}, column {self.header!r}: {value[:60]!r} {problem}")

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        if bad.any():
            raise self.error(int(bad.argmax()), problem)

    def where_kept(self, keep: np.ndarray) -> "Column":
        return self if keep.all() else self._replace(cells=self.cells.filter(keep), rows=self.rows[keep])


class Sheet(NamedTuple):
    name: str
    header: tuple[str, ...]
    blocks: Callable[[Sequence[int]], Iterator[list[Column]]]  # the columns at these positions; one pass
    metadata: dict[bytes, bytes]
    titles: tuple[str, ...] = ()  # the rows above the header

    def find(self, *names: str) -> int | None:
        """The position of the first of these names, whatever its case, spaces and punctuation."""
        keys = [key(header) for header in self.header]
        for name in names:
            if self.header.count(name) == 1 and keys.count(key(name)) > 1:
                return self.header.index(name)
            if keys.count(key(name)) > 1:
                raise InputError(f"{self.name}: more than one column is named {name!r}; keep one.")
            if key(name) in keys:
                return keys.index(key(name))
        return None

    def positions(self, names: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """By our name, where the columns are that the sheet has. `names` gives the headers of each."""
        return {name: at for name, headers in names.items() if (at := self.find(*headers)) is not None}

    def named_blocks(self, positions: dict[str, int]) -> Iterator[dict[str, Column]]:
        for block in self.blocks(list(positions.values())):
            yield dict(zip(positions, block, strict=True))

    def shown_header(self) -> str:
        more = ", ..." if len(self.header) > 12 else ""
        return ", ".join(repr(name[:40]) for name in self.header[:12]) + more


@functools.lru_cache(1024)  # the search for a header asks for the same few, for every line
def key(header: str) -> str:
    """A header as it is compared: without letter case, spaces and punctuation other than %."""
    return re.sub(r"[^\w%]|_", "", header.casefold())


def parquet_sheet(name: str, file: IO[bytes]) -> Sheet:
    metadata = pq.read_metadata(file)
    schema = metadata.schema.to_arrow_schema()
    parquet = pq.ParquetFile(
        file, metadata=metadata, read_dictionary=_text_fields(schema), pre_buffer=False, buffer_size=1 << 20
    )

    def blocks(positions: Sequence[int]) -> Iterator[list[Column]]:
        names, done = [schema.names[position] for position in positions], 0
        batches = parquet.iter_batches(BATCH_ROWS, columns=list(dict.fromkeys(names)), use_threads=False)
        for batch in _read_ahead(batches):
            rows = np.arange(done + 1, done + 1 + len(batch))
            done += len(batch)
            yield [Column(batch.column(header), header, f"{name}, row", rows) for header in names]

    return Sheet(name, tuple(schema.names), blocks, schema.metadata or {})


def _read_ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Decodes the next batch on a second core."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch


def _text_fields(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.type in (pa.string(), pa.large_string())]


def frame_sheet(name: str, table: pd.DataFrame) -> Sheet:
    if any(level is not None and level not in table.columns for level in table.index.names):
        table = table.reset_index(allow_duplicates=True)
    header = tuple(map(str, table.columns))

    def blocks(positions: Sequence[int]) -> Iterator[list[Column]]:
        for start in range(0, len(table), BATCH_ROWS):
            part = table.iloc[start : start + BATCH_ROWS]
            rows = np.arange(start + 1, start + 1 + len(part))
            yield [Column(_arrow(part.iloc[:, at]), header[at], f"{name}, row", rows) for at in positions]

    return Sheet(name, header, blocks, {})


def _arrow(series: pd.Series) -> pa.Array:
    if series.dtype == object:  # cells may differ in type or zone
        series = series.astype("string")
    cells = pa.array(series, from_pandas=True)
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
