"""One table of denied boardings, in any of the four layouts, as reports."""

import enum
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import cells
from protorail_jax.telemetry.sheets import Column, Sheet, key

from .panel import Finding, Report


class Origin(enum.IntEnum):
    """Where files overlap, the first of these counts."""

    WORKBOOK = 0
    OPEN_DATA = 1
    TIDY = 2
    MARKETING_WORKBOOK = 3


class Layout(NamedTuple):
    origin: Origin
    needed: dict[str, str]  # our name: its header
    optional: dict[str, str]
    parts: tuple[str, ...] = ()  # the headers whose counts add up to the involuntary total


_COUNTS = ("boardings", "voluntary", "involuntary")
_FORM = {"carrier": "CARRIER", "involuntary": "3", "voluntary": "5"}
_FORM_PARTS = ("1(a)", "1(b)", "2(a)", "2(b)", "2(c)")
# Item 7 is the boardings in the form with items 8(a) to 8(c). From 2021 it is dollars.
_FORM_TO_2020 = Layout(Origin.WORKBOOK, _FORM | {"boardings": "7", "paid": "8(a)"}, {}, _FORM_PARTS)
_FORM_FROM_2021 = Layout(Origin.WORKBOOK, _FORM | {"boardings": "6", "paid": "7"}, {}, _FORM_PARTS)
_OPEN_DATA = Layout(
    Origin.OPEN_DATA,
    {"carrier": "OP_CARRIER_NAME", "year": "YEAR", "quarter": "QUARTER", "code_share": "CODE_SHARE"}
    | {"boardings": "TOT_BOARDING", "voluntary": "PAX_COMP_2", "involuntary": "TOT_DEN_BOARDING"},
    {"code": "OP_CARRIER"},
    ("PAX_ALT_TRANS", "PAX_NO_ALT_TRANS", "PAX_NO_COMP_1", "PAX_NO_COMP_2", "PAX_NO_COMP_3"),
)
_TIDY = Layout(
    Origin.TIDY, {name: name for name in ("carrier", "year", "quarter", *_COUNTS)}, {"flags": "flags"}
)
_LAYOUTS = (_FORM_TO_2020, _FORM_FROM_2021, _OPEN_DATA, _TIDY)

_YEAR = r"(?P<year>(?:19|20)\d\d)(?!\d)"
_PERIODS = (
    rf"(?P<quarter>[1-4])(?:st|nd|rd|th)[ _-]quarter.*?{_YEAR}",
    rf"(?<![a-z])q(?P<quarter>[1-4])[ _-]*{_YEAR}",
    rf"{_YEAR}[ _-]*q(?P<quarter>[1-4])",
)
_FOOTNOTE = re.compile(r"[\d(*]|.{40}", re.DOTALL)


class UnknownLayout(InputError):
    """A table that has nothing to do with denied boardings. Beside others, it is passed over."""


def header_score(row: Sequence[str]) -> int:
    """How many of one layout's names the row holds. Bare numbers, which may be counts, need a name."""
    keys = set(map(key, row))
    known = (keys & set(map(key, (*layout.needed.values(), *layout.parts))) for layout in _LAYOUTS)
    return max(0 if all(map(str.isdigit, names)) else len(names) for names in known)


def _periods(text: str) -> set[int]:
    found = (re.search(pattern, text, re.IGNORECASE) for pattern in _PERIODS)
    return {4 * int(match["year"]) + int(match["quarter"]) - 1 for match in found if match}


def _named_periods(sheet: Sheet) -> set[int]:
    own_name = re.split(r"/|, sheet ", sheet.name)[-1]
    return set().union(*map(_periods, (own_name, *sheet.titles)))


def _layout_of(sheet: Sheet) -> Layout:
    def missing(layout: Layout) -> list[str]:
        return [header for header in layout.needed.values() if sheet.find(header) is None]

    closest = min(_LAYOUTS, key=lambda layout: len(missing(layout)) / len(layout.needed))
    if not missing(closest):
        is_marketing = closest.origin == Origin.WORKBOOK and "marketing" in " ".join(sheet.titles).lower()
        return closest._replace(origin=Origin.MARKETING_WORKBOOK) if is_marketing else closest
    error = InputError if header_score(sheet.header) >= 3 or _named_periods(sheet) else UnknownLayout
    raise error(
        f"{sheet.name}, row {len(sheet.titles) + 1}: unknown layout; the header has {sheet.shown_header()}, "
        f"and lacks {', '.join(map(repr, missing(closest if error is InputError else _TIDY)))}. Give a BTS "
        f"Denied Confirmed Space workbook, its open-data CSV, or a table of {', '.join(_TIDY.needed)}."
    )


def _texts(column: Column) -> list[str]:
    return [" ".join((text or "").split()) for text in cells.names(column).to_pylist()]


def _whole_numbers(numbers: cells.Numbers, column: Column) -> np.ndarray:
    values, percent = numbers.read(cells.ungrouped(column) if cells.is_text(column.cells) else column)
    column.refuse(percent | (values % 1 > 0), "is not a whole number; correct it.")
    return values


def _quarters(sheet: Sheet, block: dict[str, Column], numbers: cells.Numbers) -> np.ndarray:
    if "year" not in block:
        if len(named := _named_periods(sheet)) != 1:
            problem = "its name and its title give different quarters" if named else "no quarter is named"
            raise InputError(f"{sheet.name}, row {len(sheet.titles) + 1}: {problem}; name it like Q12019.")
        return np.full(len(block["carrier"].rows), named.pop())
    plain = pa.array([text.upper().removeprefix("Q") for text in _texts(block["quarter"])], pa.string())
    year, quarter = (
        _whole_numbers(numbers, c) for c in (block["year"], block["quarter"]._replace(cells=plain))
    )
    block["year"].refuse(~((year >= 1960) & (year <= 2100)), "is not a year; give all four digits.")
    block["quarter"].refuse(~((quarter >= 1) & (quarter <= 4)), "is not a quarter; give 1 to 4.")
    return (4 * year + quarter - 1).astype(int)


def _data_rows(block: dict[str, Column], findings: list[Finding]) -> dict[str, Column]:
    """Without empty rows, footnotes, totals, repeated headers and code-share rows."""
    carrier, names = block["carrier"], _texts(block["carrier"])
    keep = ~np.all([cells.is_blank(block[name].cells) for name in _COUNTS], axis=0)
    for index in np.flatnonzero(~keep).tolist():
        if names[index] and not _FOOTNOTE.match(names[index]):
            findings.append(Finding(carrier.place(index), f"{names[index]} has no counts", "left out"))
    for label in (block[name] for name in ("carrier", "year") if name in block):
        keep &= [
            key(text) not in ("total", "totals", "grandtotal", key(label.header)) for text in _texts(label)
        ]
    if "code_share" in block:
        marks = np.array([text.lower() for text in _texts(block["code_share"])], object)
        shared = keep & np.isin(marks, ("true", "1", "yes"))
        unclear = keep & ~shared & ~np.isin(marks, ("false", "0", "no", *cells.BLANKS))
        block["code_share"].refuse(unclear, "is neither true nor false; correct it.")
        if shared.any():
            problem = f"{shared.sum()} code-share rows, which would count passengers twice"
            findings.append(Finding(carrier.place(int(shared.argmax())), problem, "left out"))
        keep &= ~shared
    return {name: column.where_kept(keep) for name, column in block.items()}


def _reports(
    sheet: Sheet, layout: Layout, block: dict[str, Column], numbers: cells.Numbers, findings: list[Finding]
) -> Iterator[Report]:
    carriers = _texts(block["carrier"])
    if "code" in block:
        carriers = [name or code for name, code in zip(carriers, _texts(block["code"]), strict=True)]
    block["carrier"].refuse(np.array([not name for name in carriers]), "is empty; name the carrier.")
    counts = np.stack([_whole_numbers(numbers, block[name]) for name in _COUNTS], axis=1)
    problem = "is less than the passengers denied boarding, which is impossible; correct the row."
    block["boardings"].refuse(np.nansum(counts[:, 1:], axis=1) > counts[:, 0], problem)
    parts = [_whole_numbers(numbers, block[name]) for name in layout.parts if name in block]
    summed = np.nansum(parts, axis=0) if parts and len(parts) == len(layout.parts) else counts[:, 2]
    flags = _texts(block["flags"]) if "flags" in block else [""] * len(carriers)
    for index, quarter in enumerate(_quarters(sheet, block, numbers)):
        place, carrier = block["carrier"].place(index), carriers[index]
        if np.isnan(counts[index]).any() or not counts[index, 0]:
            findings.append(Finding(place, f"{carrier} has an unknown count, or no boardings", "left out"))
            continue
        if summed[index] != counts[index, 2]:
            problem = (
                f"{carrier}: the kinds of involuntary denial add up to {summed[index]:.0f}, not the total"
            )
            findings.append(Finding(place, problem, "kept"))
        if flags[index]:
            findings.append(Finding(place, f"{carrier} is flagged: {flags[index]}", "kept"))
        boardings, voluntary, involuntary = map(int, counts[index])
        yield Report(carrier, int(quarter), boardings, voluntary, involuntary, place)


def read_sheet(sheet: Sheet, decimal: str | None, findings: list[Finding]) -> tuple[Origin, list[Report]]:
    sheet = sheet._replace(
        header=tuple(name.removesuffix(".0") for name in sheet.header)
    )  # items saved as floats
    layout, numbers = _layout_of(sheet), cells.Numbers(decimal)
    headers = layout.needed | layout.optional | {part: part for part in layout.parts}
    positions = {name: at for name, header in headers.items() if (at := sheet.find(header)) is not None}
    reports: list[Report] = []
    for block in sheet.named_blocks(positions):
        if len(block["carrier"].rows) and len((rows := _data_rows(block, findings))["carrier"].rows):
            reports += _reports(sheet, layout, rows, numbers, findings)
    return layout.origin, reports
