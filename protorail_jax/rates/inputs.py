"""What `recommend` reads beside telemetry: the previous recommendation, and the inventory's guardrails."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.files import read_text
from protorail_jax.core.fleet import last_live
from protorail_jax.telemetry import sources
from protorail_jax.telemetry.hourly import Hourly
from protorail_jax.telemetry.inventory import read_inventory
from protorail_jax.telemetry.inventory_columns import NO, STOPPED, YES
from protorail_jax.telemetry.trace import Trace

_SAME_IN_EVERY_ROW = ("valid_from", "valid_until", "model", "synthetic", "row_count")
ABSENT = "absent"  # the guardrail of a container that has no rate now, and is listed for its size
# A table whose platform files were withheld names the table that is still in force, or has this word.
NONE_IN_FORCE = "none"


class Previous(NamedTuple):
    """The last run. A table of only vm_id and rate will do, and leaves the rest None."""

    rate: pd.Series  # by vm_id
    vcpus: pd.Series
    previous_vcpus: pd.Series  # what that run restored sizes to
    model: str | None
    caution: float | None
    start: np.datetime64 | None
    guardrail: pd.Series  # these four are "" where the file has none
    request: pd.Series
    request_before: pd.Series
    size_confirmed: pd.Series
    table: pd.DataFrame  # as it was read, by vm_id

    def left_unaccepted(self, cause: str) -> bool:
        return bool(_texts(self.table, "unaccepted").str.contains(cause).any())

    def hours_until(self, moment: np.datetime64) -> int | None:
        """0 for a retry, which has no newer data."""
        return None if self.start is None else max(int((moment - self.start) // np.timedelta64(1, "h")), 0)


class ListedVms(NamedTuple):
    """By vm_id, for the VMs that are listed."""

    pinned: pd.Series
    min_rate: pd.Series  # NaN where none is given
    min_cores: pd.Series
    host: pd.Series  # "" where none is given
    object: pd.Series
    cluster: pd.Series
    vcpus: pd.Series  # NaN where none is given
    stopped: pd.Series


def _texts(table: pd.DataFrame, column: str) -> pd.Series:
    if column not in table:
        return pd.Series("", table.index, dtype=str)
    return table[column].astype(str).where(table[column].notna(), "").str.strip()


def _refuse(source: str, column: str, texts: pd.Series, bad: pd.Series, wanted: str) -> None:
    if bad.any():
        vm_id, text = next(iter(texts[bad].items()))
        noun = "host" if texts.index.name == "host" else "VM"
        raise InputError(f"{source}: {column} is {text!r} for {noun} {vm_id!r}; give {wanted}.")


def numbers_of(table: pd.DataFrame, column: str, source: str, most: float = np.inf) -> pd.Series:
    """NaN where empty. No value here reaches thousands, so a comma is a decimal mark."""
    texts = _texts(table, column)
    digits = texts.str.removesuffix("%").str.strip().str.replace(",", ".")
    values = pd.to_numeric(digits, errors="coerce")
    # to_numeric may miss the last digit, and a retry must read what was written.
    values = digits.where(values.notna(), "nan").map(float).astype(float) / np.where(
        texts.str.endswith("%"), 100, 1
    )
    wanted = "a share from 0 to 1, or a percentage with its % sign" if most == 1 else "a number, at least 0"
    _refuse(source, column, texts, (texts != "") & ~(values.between(0, most) & np.isfinite(values)), wanted)
    return values


def _by_vm(table: pd.DataFrame, source: str) -> pd.DataFrame:
    if "vm_id" not in table:
        raise InputError(f"{source} has no vm_id column; add one.")
    table = table.set_index(table["vm_id"].astype(str))
    if table.index.has_duplicates:
        raise InputError(f"{source} lists {table.index[table.index.duplicated()][0]!r} twice; keep one row.")
    return table


def _read_rates(path: str) -> pd.DataFrame:
    if not Path(path).is_file() or not any(file.is_json for file in sources.files(path, "previous")):
        return read_inventory(path, "previous")
    try:
        return pd.DataFrame(json.loads(read_text(path, "previous"))["vms"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"{path} is cut short, or is not the JSON that `recommend` writes; check --previous."
        ) from None


def _check_whole(table: pd.DataFrame, source: str) -> None:
    """The VMs that a file has lost would fall to their new rates at once."""
    if "advised_rate" not in table:
        return  # a table of the user's own
    ends = [_texts(table.iloc[[0, -1]], name).tolist() for name in _SAME_IN_EVERY_ROW if name in table]
    mid_row = any(not last or (first.startswith(last) and first != last) for first, last in ends)
    if mid_row or len(table) < numbers_of(table[:1], "row_count", source).iloc[0]:
        raise InputError(
            f"{source} is cut short at VM {table.index[-1]!r}; restore it, or leave out --previous. To give "
            "only some VMs, keep just the columns vm_id and rate."
        )


def previous_of(given: str | pd.DataFrame) -> Previous | None:
    """The rates in force. Those of a run that withheld its files never were, so the ones before count."""
    source = "The previous table" if isinstance(given, pd.DataFrame) else given
    table = _by_vm(given if isinstance(given, pd.DataFrame) else _read_rates(given), source)
    if "rate" not in table or table.empty:
        raise InputError(f"{source} has no rates; give --previous the CSV or JSON that `recommend` wrote.")
    if not isinstance(given, pd.DataFrame):
        _check_whole(table, source)
    first = table[:1]
    if in_force := _texts(first, "in_force").iloc[0]:
        if in_force == NONE_IN_FORCE:
            return None
        path = None if isinstance(given, pd.DataFrame) else Path(given).with_name(Path(in_force).name)
        if path is None or path == Path(source) or not path.is_file():
            raise InputError(f"{source} was withheld, and never applied; give {in_force} as --previous.")
        return previous_of(str(path))
    caution = numbers_of(first, "caution", source).iloc[0]
    start = pd.to_datetime(_texts(first, "valid_from").iloc[0], utc=True, format="ISO8601", errors="coerce")
    return Previous(
        rate=numbers_of(table, "rate", source, most=1),
        vcpus=numbers_of(table, "vcpus", source),
        previous_vcpus=numbers_of(table, "previous_vcpus" if "previous_vcpus" in table else "vcpus", source),
        guardrail=_texts(table, "guardrail"),
        request=_texts(table, "request"),
        request_before=_texts(table, "request_before"),
        size_confirmed=_texts(table, "size_confirmed"),
        table=table,
        model=_texts(first, "model").iloc[0] or None,
        caution=None if np.isnan(caution) else float(caution),
        start=None if pd.isna(start) else start.tz_localize(None).to_datetime64().astype("datetime64[s]"),
    )


def inventory_of(path: str | None, trace: Trace) -> ListedVms:
    """What the inventory at `path` says of each VM, under the ids that the `trace` has."""
    source = str(path)
    table = _by_vm(read_inventory(path, trace=trace) if path else pd.DataFrame({"vm_id": []}), source)
    pinned = _texts(table, "pinned").str.lower()
    _refuse(source, "pinned", pinned, ~pinned.isin(YES + NO), "yes or no")
    return ListedVms(
        pinned=pinned.isin(YES),
        min_rate=numbers_of(table, "min_rate", source, most=1),
        min_cores=numbers_of(table, "min_cores", source),
        host=_texts(table, "host"),
        object=_texts(table, "object"),
        cluster=_texts(table, "cluster"),
        vcpus=pd.to_numeric(_texts(table, "vcpus").str.replace(",", "."), errors="coerce").astype(float),
        stopped=pd.concat([_texts(table, name) for name in ("status", "state", "powerstate")], axis=1)
        .apply(lambda texts: texts.str.contains(STOPPED, case=False))
        .any(axis=1),
    )


def last_sizes(hourly: Hourly) -> pd.Series:
    """By vm_id, as the data has them."""
    last = last_live(hourly.live)
    return pd.Series(hourly.measures["vcpus"][np.arange(len(last)), last].astype(float), hourly.vm_ids)


def restore_sizes(hourly: Hourly, previous: Previous) -> pd.Series:
    """Gives containers the sizes that they had before any patch, in place. Returns those by vm_id.

    A container's size is its request, which a patch lowers. Rates of that size could never raise it again.
    """
    is_retry = previous.hours_until(np.datetime64(hourly.first_hour + hourly.live.shape[1], "h")) == 0
    sizes = previous.previous_vcpus if is_retry else previous.vcpus.mask(previous.size_confirmed == "no")
    original = sizes.reindex(hourly.vm_ids).to_numpy(np.float32)[:, None]
    usage, vcpus = hourly.measures["cpu_peak"], hourly.measures["vcpus"]
    lowered = hourly.live & (vcpus < original)
    np.divide(usage * vcpus, original, out=usage, where=lowered)
    np.copyto(vcpus, original, where=lowered)
    return sizes
