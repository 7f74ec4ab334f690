"""Reads and writes the table of advice: votes on VMs, services and kinds, which outlive a training."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.votes import MOST_VOTE, Vote
from protorail_jax.telemetry.inventory import read_advice
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.samples import Reading
from protorail_jax.telemetry.sheets import Column
from protorail_jax.telemetry.times import Times

FILE_NAME = "advice.csv"
KIND, VM = "kind:", "vm:"  # before a target whose name means something else too
_COLUMNS = ("target", "vote", "note", "from", "until")
_WORDS = {"down": "-1", "bad": "-1", "up": "1", "good": "1"}
# A header such as "Start Date" or "valid_to" is one of these words, and perhaps some of the fillers.
_LIMITS = {
    "from": re.compile("from|since|starts?|begins?|first"),
    "until": re.compile("until|till|to|through|ends?|stop|expir(es?|y|ation)|deadline|last"),
}
_FILLERS = re.compile("date|time|day|valid|effective|utc|_at$|_on$|_")


class Row(NamedTuple):
    """A line of the table, as a checkpoint keeps it."""

    target: str
    vote: float
    note: str = ""
    start: str = ""  # UTC, as 2026-03-30T00:00:00Z; "" for no limit
    stop: str = ""

    def as_vote(self, origin: np.datetime64) -> Vote:
        """The vote with its dates as hours since `origin`, and its target taken for a kind."""

        def hour(moment: str, otherwise: float) -> float:
            since = np.datetime64(moment.removesuffix("Z"), "s") - origin
            return float(since / np.timedelta64(1, "h")) if moment else otherwise

        kind = self.target.removeprefix(KIND).strip()
        return Vote(self.vote, (), kind, hour(self.start, -math.inf), hour(self.stop, math.inf))


def _column(texts: pd.Series, path: str) -> Column:
    return Column(pa.array(texts, pa.string()), str(texts.name), f"{path}, entry", texts.index.to_numpy() + 1)


def _moments(texts: pd.Series, path: str, options: DataOptions, whole_day: bool) -> list[str]:
    """With `whole_day`, a date without a time stands for the end of that day."""
    given, moments = (texts != "").to_numpy(), np.full(len(texts), "", object)
    seconds = Times(Reading(options)).read(_column(texts[given], path))
    # A spreadsheet may have added a midnight to a date.
    timed = texts[given].str.replace(r"\s0?0:00(:00)?$", "", regex=True).str.contains(r"T\d|\d:\d|^\d{10}")
    days = whole_day & ~timed.to_numpy(bool)
    moments[given] = [f"{each}Z" for each in (seconds + 86400 * days).astype("datetime64[s]")]
    return moments.tolist()


def _holds_dates(texts: pd.Series) -> bool:
    texts = texts[texts != ""]
    spelled = texts[
        texts.str.contains(r"\d[-/. ]\w+[-/., ]+\d|[a-zA-Z]\.? \d\d?,? \d{4}|^[12]\d{7}(?:\d\d)?$")
    ]
    dated = pd.to_datetime(spelled, errors="coerce", format="mixed", utc=True).notna() | spelled.str.isdigit()
    dated |= spelled.str.count(r"\d{4}-\d\d-\d\d") == 2  # a period
    return 2 * dated.sum() > len(texts)


def _with_dates(table: pd.DataFrame, path: str) -> pd.DataFrame:
    """With the columns of dates under our names. Advice that lost its dates would hold for ever."""
    for header in table.columns.difference(_COLUMNS):
        for name in (name for name, words in _LIMITS.items() if words.fullmatch(_FILLERS.sub("", header))):
            if name in table:
                raise InputError(f"{path} has two columns for {name!r}, one of them {header!r}; keep one.")
            table = table.rename(columns={header: name})
    if lacking := [name for name in _LIMITS if name not in table]:
        for header in table.columns.difference(_COLUMNS):
            if (near := difflib.get_close_matches(header, lacking, 1, 0.7)) or _holds_dates(table[header]):
                raise InputError(
                    f"{path} has a column {header!r}, which is not read; rename it to "
                    f"{' or '.join(near or lacking)}, or remove it if it does not limit the advice."
                )
    return table


def read_rows(path: str | os.PathLike[str] | None, options: DataOptions) -> tuple[Row, ...]:
    """The rows of the table at `path`, or none without one. `options` say how its dates are written."""
    if not path:
        return ()
    table, path = read_advice(path), str(path)
    if "vote" not in table:
        raise InputError(f"{path}: no column is named vote; add it, with -1 for a target that needs more.")
    table = _with_dates(table, path).reindex(columns=_COLUMNS, fill_value="")
    written = table["vote"].str.lower().replace(_WORDS).str.replace("−", "-").str.replace(",", ".")
    votes = pd.to_numeric(written.str.removeprefix("'"), errors="coerce").to_numpy(float)
    wanted = f"is no vote; give down, up, or a number from -{MOST_VOTE} to {MOST_VOTE}."
    _column(table["vote"], path).refuse(~(np.abs(votes) <= MOST_VOTE), wanted)
    targets = table["target"].str.replace(r"^'(?=[-+=@])", "", regex=True)  # as `write_csv` guards a formula
    starts, stops = (_moments(table[name], path, options, name == "until") for name in _COLUMNS[3:])
    rows = tuple(map(Row._make, zip(targets, votes.tolist(), table["note"], starts, stops, strict=True)))
    for row in rows:
        if row.stop and row.start >= row.stop:
            raise InputError(f"{path}: the advice on {row.target!r} ends before it starts; swap its dates.")
    return rows


def save_rows(rows: Sequence[Row], folder: Path) -> Path:
    """Writes advice.csv, or advice.1.csv and so on if a different file has that name. Returns the path."""
    numbered = (f"advice.{number}.csv" for number in itertools.count(1))
    with files.draft_in(folder) as draft:
        files.write_csv(draft / FILE_NAME, pd.DataFrame(rows, columns=_COLUMNS))
        content = (draft / FILE_NAME).read_bytes()
        paths = (folder / name for name in itertools.chain([FILE_NAME], numbered))
        path = next(
            own for own in paths if not own.exists() or (own.is_file() and own.read_bytes() == content)
        )
        return (draft / FILE_NAME).replace(path)
