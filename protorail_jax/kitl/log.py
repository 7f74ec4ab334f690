"""feedback.jsonl: a line for each query, with its answer and who gave it. No answer is ever overwritten."""

import dataclasses
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from protorail_jax.core import files
from protorail_jax.core.errors import InputError

FILE_NAME = "feedback.jsonl"
FORMAT_VERSION = 3  # 2 was of a model with fixed kinds. 1 had no kinds, no undo and no vote on a VM by its id
_FIELDS = {
    "policy": str,
    "fold": int,
    "seed": int,
    "step": int,
    "query": dict,
    "answer": str,
    "by": str,
    "data": str,
    "settings": dict,
}
_QUERY_FIELDS = {"live": int, "prototypes": int, "pairs": list, "actions": str}


class Line(NamedTuple):
    place: str  # file and line, for messages
    entry: dict[str, Any]


def _is(item: Any, kind: type) -> bool:
    if isinstance(item, list):
        return kind is list and [type(slot) for slot in item] == [int, int]
    return isinstance(item, kind)


def _checked(entry: Any, place: str) -> Line:
    remedy = f"give --feedback a {FILE_NAME} that protorail wrote"
    if not isinstance(entry, dict) or "format_version" not in entry:
        raise InputError(f"{place} is not a logged query; {remedy}.")
    if entry["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{place} has format_version {entry['format_version']!r}; upgrade protorail.")
    for field, kind in _FIELDS.items():
        if not isinstance(entry.get(field), kind):
            raise InputError(f"{place} has no valid {field!r}; {remedy}.")
    for field, kind in _QUERY_FIELDS.items():
        items = entry["query"].get(field)
        if not (isinstance(items, list) and all(_is(item, kind) for item in items)):
            raise InputError(f"{place} has no valid {field!r} in its query; {remedy}.")
    return Line(place, entry)


def read_log(path: Path) -> list[Line]:
    """The checked lines of the log at `path`. A last line that was cut off is left out, with a warning."""
    texts = files.read_text(path, "feedback").split("\n")
    lines = []
    for number, text in enumerate(texts, 1):
        place = f"{path}, line {number}"
        try:
            lines += [_checked(json.loads(text), place)] if text.strip() else []
        except (json.JSONDecodeError, RecursionError):
            if number < len(texts) or not lines or text.rstrip().endswith("}}"):
                raise InputError(
                    f"{place} is not JSON; each line must hold one whole logged query."
                ) from None
            print(f"warning: {place} was cut off as it was written, and is left out.", file=sys.stderr)
    return lines


def _text(entry: dict[str, Any]) -> str:
    return json.dumps(entry) + "\n"


@dataclasses.dataclass
class Writer:
    """The log of this run: the lines that it replays, which may come from `path` itself, then new ones."""

    path: Path
    replayed: list[Line]
    started: bool = False

    def start(self) -> None:
        """Called late, so that a run which is refused changes nothing."""
        if self.started:
            return
        opening = "".join(_text(line.entry) for line in self.replayed)
        if self.path.is_file() and not opening.encode().startswith(self.path.read_bytes()):
            numbered = (self.path.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
            kept = self.path.rename(next(path for path in numbered if not path.exists()))
            print(f"note: the earlier {self.path} is kept as {kept.name}.", file=sys.stderr)
        files.write_text(self.path, opening)
        self.started = True

    def append(self, entry: dict[str, Any]) -> None:
        self.start()
        with self.path.open("a", encoding="utf-8") as log:
            log.write(_text({"format_version": FORMAT_VERSION, **entry}))
            log.flush()
            os.fsync(log.fileno())
