"""A user's table of hosts or VMs, read column by column. It knows which columns nobody has read."""

import difflib
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import cells
from protorail_jax.telemetry.formats.rvtools import TRUE
from protorail_jax.telemetry.inventory_columns import NO, YES
from protorail_jax.telemetry.sheets import Column, key

GIB = {f"{prefix}{end}": 1024.0**power for power, prefix in enumerate("mgt", -1) for end in ("b", "ib")}
_FALSE = ("falsch", "faux", "falso", "onwaar")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_REMARK = re.compile("note|comment|descr")


def parts(text: str) -> tuple[str, ...]:
    """The names in a cell that lists several."""
    return tuple(each.strip() for each in re.split("[;,]", text) if each.strip())


class TextTable:
    """Every cell is text, and errors name the row, which is a `noun` such as "host"."""

    def __init__(self, table: pd.DataFrame, source: str, noun: str, decimal: str | None) -> None:
        self._table, self._source, self._noun, self._decimal = table, source, noun, decimal
        self._numbers, self._asked, self._read = cells.Numbers(decimal), set[str](), set[str]()
        if total := next(filter(_TOTAL.fullmatch, table.index), None):  # it would pass for a very large one
            raise InputError(
                f"{source} has a row {total!r}, which looks like a sum and no {noun}; remove it."
            )

    def headers(self, *names: str) -> list[str]:
        """The columns that have one of these names, in any spacing. They count as read from here on."""
        found = [header for name in names for header in self._table if key(header) == key(name)]
        self._asked.add(names[0])
        self._read.update(found)
        return found

    def text(self, *names: str) -> pd.Series:
        """The first of these columns that there is, or else empty cells."""
        found = self.headers(*names)
        return self._table[found[0]] if found else pd.Series("", self._table.index, dtype=str)

    def _column(self, texts: pd.Series) -> Column:
        where = f"{self._source}, {self._noun}"
        return Column(pa.array(list(texts), pa.string()), str(texts.name), where, self._table.index.values)

    def refuse(self, name: str, bad: pd.Series, problem: str) -> None:
        self._column(self.text(name).rename(name)).refuse(bad.to_numpy(bool), problem)

    def number(
        self, *names: str, units: Mapping[str, float] | None = None, most: float = np.inf
    ) -> pd.Series:
        """NaN where empty. A cell may end in one of the `units`, which has the factor to ours."""
        texts, units = self.text(*names), units or {}
        if not texts.any():
            return pd.Series(np.nan, texts.index)
        values, unit = self._numbers.read(column := self._column(texts), list(map(re.escape, units)))
        factors = np.array([1, *units.values()])[unit]
        column.refuse(values * factors > most, f"is not plausible: the limit is {most:,g}. Check its unit.")
        return pd.Series(values * factors, texts.index, float)

    def large_number(self, *names: str, units: Mapping[str, float] | None = None, most: float) -> pd.Series:
        """As `number`, for a quantity that may reach thousands, so that 1.024 can be read in two ways."""
        texts, values = self.text(*names), self.number(*names, units=units, most=most)
        digits = texts.str.extract(r"^\D*([1-9]\d{0,2}\.\d{3})\D*$")[0].astype(float)
        self._column(texts).refuse(
            ((values == digits) & (1000 * values <= most) & (self._decimal is None)).to_numpy(),
            "may have a decimal point or thousands; pass --decimal=point or --decimal=comma.",
        )
        return values

    def without_currency(self, name: str, currency: str = "") -> str:
        """Takes a sign such as $ or EUR off a column's amounts, and returns it, or else `currency`.

        All must be in one currency, which is `currency` if that is known.
        """
        sign, texts = r"[A-Z]{0,2}[$€£¥₹]|\b[A-Z]{3}\b", self.text(name)
        signs = texts.str.findall(sign).str[0]
        if signs.notna().any():
            currency = currency or signs.dropna().iloc[0]
            self.refuse(name, signs.notna() & (signs != currency), "is in another currency.")
            self._table = self._table.assign(**{str(texts.name): texts.str.replace(sign, "", regex=True)})
        return currency

    def flag(self, *names: str, default: bool = False) -> pd.Series:
        """Whether any of these columns says other than the `default`."""
        found = pd.Series(False, self._table.index)
        for header in self.headers(*names):
            words = self._table[header].str.lower()
            self.refuse(header, ~words.isin([*YES, *TRUE, *NO, *_FALSE]), "is neither yes nor no.")
            found |= (words != "") & (words.isin([*YES, *TRUE]) != default)
        return found != default

    def unread(self, pattern: str) -> list[str]:
        """The headers that match, of the columns that hold something and that nobody has read."""
        return [
            header
            for header in self._table
            if header not in self._read and re.search(pattern, header) and self._table[header].any()
            if not _REMARK.search(header)
        ]

    def refuse_unread(self, looks: Mapping[str, str]) -> None:
        """Refuses a column that would be lost: one that is nearly one of ours, or has the `looks` of one."""
        absent = [name for name in sorted(self._asked) if key(name) not in map(key, self._table)]
        misspelt = [
            (header, near[0])
            for header in self.unread("")
            if (near := difflib.get_close_matches(header, absent, 1, cutoff=0.88))
        ]
        alike = [(header, ours) for ours, pattern in looks.items() for header in self.unread(pattern)]
        for header, ours in misspelt + alike:
            raise InputError(
                f"{self._source} has a column {header!r}, which is not read. Rename it to {ours}, "
                "or remove it."
            )
