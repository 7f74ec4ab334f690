"""Standing advice: a table of votes on VMs, services and kinds, which outlives a training."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.patterns import matching
from protorail_jax.core.votes import MOST_VOTE, Vote
from protorail_jax.telemetry.inventory import read_advice
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.samples import Reading
from protorail_jax.telemetry.sheets import Column
from protorail_jax.telemetry.times import Times
from protorail_jax.telemetry.trace import Trace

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


def read(path: str | os.PathLike[str] | None, options: DataOptions) -> tuple[Row, ...]:
    """`options` say how dates are written."""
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
    targets = table["target"].str.replace(r"^'(?=[-+=@])", "", regex=True)  # as `write` guards a formula
    starts, stops = (_moments(table[name], path, options, name == "until") for name in _COLUMNS[3:])
    rows = tuple(map(Row._make, zip(targets, votes.tolist(), table["note"], starts, stops, strict=True)))
    for row in rows:
        if row.stop and row.start >= row.stop:
            raise InputError(f"{path}: the advice on {row.target!r} ends before it starts; swap its dates.")
    return rows


def write(path: Path, rows: Sequence[Row]) -> None:
    files.write_csv(path, pd.DataFrame(rows, columns=_COLUMNS))


def save(rows: Sequence[Row], folder: Path) -> Path:
    """Writes advice.csv, or advice.1.csv and so on if a different file has that name. Returns the path."""
    numbered = (f"advice.{number}.csv" for number in itertools.count(1))
    with files.draft_in(folder) as draft:
        write(draft / FILE_NAME, rows)
        content = (draft / FILE_NAME).read_bytes()
        paths = (folder / name for name in itertools.chain([FILE_NAME], numbered))
        path = next(
            own for own in paths if not own.exists() or (own.is_file() and own.read_bytes() == content)
        )
        return (draft / FILE_NAME).replace(path)


def _vms(target: str, trace: Trace) -> tuple[int, ...]:
    """A VM's id is no pattern. Replicas share one rate, so each stands for all of its container's."""
    names = [trace.container_of.get(vm_id, vm_id) for vm_id in trace.vm_ids]
    only_vm = target.startswith(VM) and target not in names
    target = target.removeprefix(VM).strip() if only_vm else target
    target = target if only_vm and target in names else trace.listed_as.get(target, target)
    target = trace.container_of.get(target, target)
    found = np.array([name == target for name in names]) if target in names else matching(target, names)
    if not only_vm:
        found |= np.append(matching(target, trace.services), False)[trace.fleet.service]
    return tuple(np.flatnonzero(found).tolist())


def hours_of(row: Row, origin: np.datetime64) -> tuple[float, float]:
    """When the advice starts and stops, in hours since `origin`; infinite where it has no limit."""

    def hour(moment: str, otherwise: float) -> float:
        since = np.datetime64(moment.removesuffix("Z"), "s") - origin
        return float(since / np.timedelta64(1, "h")) if moment else otherwise

    return hour(row.start, -math.inf), hour(row.stop, math.inf)


def votes_of(rows: Iterable[Row], trace: Trace) -> tuple[Vote, ...]:
    """A target that is no VM, service or pattern of this trace is taken for a kind."""

    def vote(row: Row) -> Vote:
        vms = _vms(row.target, trace)
        kind = "" if vms else row.target.removeprefix(KIND).strip()
        return Vote(row.vote, vms, kind, *hours_of(row, trace.start))

    return tuple(map(vote, rows))


def rows_of(votes: Iterable[Vote], trace: Trace, note: str = "") -> tuple[Row, ...]:
    """A dialogue's votes, which have no dates, by name. A container gets the lowest of its replicas'."""

    def targets(vote: Vote) -> list[str]:
        kinds = [KIND * bool(_vms(vote.kind, trace)) + vote.kind] if vote.kind else []
        names = [trace.container_of.get(trace.vm_ids[vm], trace.vm_ids[vm]) for vm in vote.vms]
        return kinds + [VM * (_vms(name, trace) != _vms(VM + name, trace)) + name for name in names]

    lowest: dict[str, float] = {}
    for vote in votes:
        for target in targets(vote):
            lowest[target] = min(float(vote.vote), lowest.get(target, math.inf))
    return tuple(Row(target, vote, note) for target, vote in lowest.items())


def unmatched(votes: Iterable[Vote], kinds: Collection[str]) -> list[str]:
    """A sentence for each target that matches nothing."""
    known = f", nor a kind ({', '.join(kinds)})" if kinds else ""
    lost = (vote.kind for vote in votes if not vote.vms and vote.kind not in kinds)
    return [f"The advice names {name!r}, which is no VM, service or pattern{known}." for name in lost]


def check(votes: Iterable[Vote], kinds: Collection[str]) -> None:
    for problem in unmatched(votes, kinds):
        raise InputError(f"{problem} Correct that row of --advice, or remove it.")
