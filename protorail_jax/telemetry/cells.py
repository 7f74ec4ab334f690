"""Names and numbers, as programs and people write them."""

import contextlib
import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from protorail_jax.telemetry.sheets import Column

BLANKS = ("", "-", "–", "—", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "undefined", "no data", "\\n")
_LARGEST = 1e15
_REMEDY = "correct it, or leave the cell empty if it is unknown."
# A number has a decimal point if it cannot be read with points between thousands, and likewise for commas.
_PLAIN = r"[+-]?(\d+{0}?\d*|{0}\d+)([eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}({1}\d{{3}})+({0}\d*)?"
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # decimal, thousands
_SPELLING = {
    style: f"^({_PLAIN}|{_GROUPED})$".format(*map(re.escape, marks)) for style, marks in _MARKS.items()
}


def mask(cells: pa.Array) -> np.ndarray:
    return cells.fill_null(False).to_numpy(zero_copy_only=False)


def is_text(cells: pa.Array) -> bool:
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def decoded(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def names(column: Column) -> pa.DictionaryArray:
    """Text without its outer spaces; null where empty. `007` and `NA` are names like any other."""
    try:
        cells = (
            column.cells if pa.types.is_dictionary(column.cells.type) else column.cells.dictionary_encode()
        )
        texts = pc.utf8_trim_whitespace(cells.dictionary.cast(pa.string()))
    except pa.ArrowException:
        raise column.error(0, "is not text; give a name there.") from None
    # Spreadsheets, and this project's CSV files, put an apostrophe before what looks like a formula.
    texts = pc.replace_substring_regex(texts, r"^'([=+\-@])", r"\1")
    indices, named = cells.indices, mask(pc.not_equal(texts, ""))
    if not named.all():
        indices = pc.if_else(pa.array(named).take(indices), indices, None)
    return pa.DictionaryArray.from_arrays(indices, texts.fill_null(""), safe=False)


def ungrouped(column: Column) -> Column:
    """A column of whole numbers without the marks between thousands, be they points or commas."""
    texts = decoded(column.cells).cast(pa.string())
    grouped = pc.match_substring_regex(texts, r"^\D*[1-9]\d{0,2}((,\d{3})+|(\.\d{3})+)(\D|$)")
    bare = pc.replace_substring_regex(texts, r"[.,](\d{3})", r"\1")
    return column._replace(cells=pc.if_else(grouped, bare, texts))


def is_blank(cells: pa.Array) -> np.ndarray:
    """Where a number or a time is missing."""
    if pa.types.is_timestamp(cells.type) and not cells.null_count:
        return np.zeros(len(cells), bool)
    if not is_text(cells):
        return mask(cells.is_null(nan_is_null=True))
    texts = pc.ascii_trim_whitespace(decoded(cells).cast(pa.string())).fill_null("")
    blank = mask(pc.less_equal(pc.binary_length(texts), max(map(len, BLANKS)))).copy()
    blank[blank] = mask(pc.is_in(pc.utf8_lower(texts.filter(blank)), pa.array(BLANKS)))
    return blank


def has_only_words(cells: pa.Array) -> bool:
    if not is_text(cells):
        return False
    texts = decoded(cells).filter(~is_blank(cells))
    return len(texts) > 0 and all(sum(map(str.isalpha, text.as_py())) > 1 for text in texts)


def _plain_floats(cells: pa.Array) -> np.ndarray | None:
    with contextlib.suppress(pa.ArrowException):
        cells = decoded(cells)
        if is_text(cells):
            cells = pc.ascii_trim_whitespace(cells.cast(pa.string()))
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if not pa.types.is_boolean(cells.type):
            kind = cells.type if cells.type == pa.float32() else pa.float64()
            return cells.cast(kind, safe=False).to_numpy(zero_copy_only=False)
    return None


class Numbers:
    """Reads the numbers of one file, whose decimal mark it learns from the first that shows it."""

    def __init__(self, style: str | None) -> None:
        self._style = style

    def read(
        self, column: Column, units: Collection[str] = ("%",), *, small: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values, NaN where blank, and the number of the unit that each ends in: from 1, or 0 for none.

        A `small` quantity never reaches a thousand, so any mark in it is a decimal mark.
        """
        unit, text = np.zeros(len(column.cells), np.int8), is_text(column.cells)
        values = None if text and self._style == "comma" and not small else _plain_floats(column.cells)
        if values is None:
            if not text:
                raise column.error(0, "is not a number; correct the column.")
            values, unit = self._spelled(column, units, small)
        elif text and small and self._style is None and (values > np.floor(values)).any():
            self._style = "point"
        column.refuse(values < 0, f"is negative; {_REMEDY}")
        column.refuse(values > _LARGEST, f"is too large; {_REMEDY}")
        return values, unit

    def _spelled(self, column: Column, units: Collection[str], small: bool) -> tuple[np.ndarray, np.ndarray]:
        """Parses each distinct text once. pandas' `thousands` will not do: it reads 1,5 as 15."""
        cells = decoded(column.cells).cast(pa.string()).fill_null("").dictionary_encode()
        texts, each = pc.utf8_trim_whitespace(cells.dictionary), cells.indices.to_numpy()
        texts = pc.replace_substring(pc.if_else(pa.array(is_blank(texts)), None, texts), "−", "-")
        pattern = rf"(?is)^'?(?P<number>.*?)\pZ*(?P<unit>{'|'.join(units)}|)$"
        texts, unit = pc.extract_regex(texts, pattern).flatten()
        texts = pc.replace_substring_regex(texts, r"[\pZ'’](\d{3})", r"\1")  # these group thousands
        spellings = {"point": r"\.", "comma": ","} if small else _SPELLING
        point, comma = (mask(pc.match_substring_regex(texts, spelling)) for spelling in spellings.values())
        if self._style is None and (point ^ comma).any():
            self._style = "point" if point[(point ^ comma).argmax()] else "comma"
        if self._style is None:
            problem = "may have a decimal comma or thousands; pass --decimal=comma or --decimal=point."
            column.refuse((point & mask(pc.match_substring(texts, ",")))[each], problem)
        style = "point" if small else self._style or "point"
        texts = pc.replace_substring(texts, ",", ".") if small else texts
        wrong = mask(pc.invert(pc.match_substring_regex(texts, _SPELLING[style])))
        mark = "" if small or not self._style else f" with a decimal {style} (see --decimal)"
        column.refuse(wrong[each], f"is not a number{mark}; {_REMEDY}")
        decimal, thousands = _MARKS[style]
        texts = pc.replace_substring(pc.replace_substring(texts, thousands, ""), decimal, ".")
        unit = (
            pc.index_in(pc.utf8_lower(unit), pa.array(list(units), pa.string())).fill_null(-1).to_numpy() + 1
        )
        return texts.cast(pa.float64()).to_numpy(zero_copy_only=False)[each], unit[each]
