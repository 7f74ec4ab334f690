"""What the readers of JSON share."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from protorail_jax.core.errors import InputError
from protorail_jax.core.files import as_text
from protorail_jax.telemetry.rows import Block
from protorail_jax.telemetry.samples import repeated
from protorail_jax.telemetry.sheets import Column
from protorail_jax.telemetry.sources import File

Json = dict[str, Any]
_SPACE = re.compile(r"\s*")


def objects(file: File) -> Iterator[Json]:
    """One object, an array of them, or several that a loop appended."""
    text, position = as_text(file.stream.read(), file.name).strip(), 0
    while position < len(text):
        try:
            document, end = json.JSONDecoder().raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            raise InputError(f"{file.name}, line {line}: this is not valid JSON; export it again.") from None
        yield from _objects_in(document)
        position = _SPACE.match(text, end).end()  # type: ignore[union-attr]


def _objects_in(node: Any) -> Iterator[Json]:
    for item in node if isinstance(node, list) else ():
        yield from _objects_in(item)
    if isinstance(node, dict):  # Proxmox's API wraps its lists so
        yield from _objects_in(node["data"]) if list(node) == ["data"] else [node]


def block(
    file: File, times: tuple[str, Sequence[Any]], usage: tuple[str, Sequence[Any]], **names: str | None
) -> Block:
    """One series. `times` and `usage` are a field's name and values; `names` are vm_id and any labels."""
    count, where = len(times[1]), f"{file.name}, VM {str(names['vm_id']).rpartition('/')[2]!r}, point"
    if len(usage[1]) != count:
        raise InputError(f"{where}s: there are {count} times for {len(usage[1])} values; export it again.")
    numbers = np.arange(1, count + 1)
    columns = {
        ours: Column(repeated(name, count), ours, where, numbers)
        for ours, name in names.items()
        if name is not None
    }
    for ours, (theirs, values) in (("timestamp", times), ("cpu_peak", usage)):
        texts = ["" if value is None else str(value) for value in values]
        columns[ours] = Column(pa.array(texts, pa.string()), theirs, where, numbers)
    return columns
