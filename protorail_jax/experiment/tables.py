"""A DataFrame as a Markdown or LaTeX table. Text stays text in both."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from protorail_jax.core.text import printable

MISSING = "–"
_LATEX_NAMES = {
    "\\": "backslash",
    "~": "asciitilde",
    "^": "asciicircum",
    "<": "less",
    ">": "greater",
    "|": "bar",
}
_LATEX = {character: rf"\text{name}{{}}" for character, name in _LATEX_NAMES.items()}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {"±": r"$\pm$", "×": r"$\times$", "≤": r"$\le$", "≥": r"$\ge$", "−": "$-$", MISSING: "--"}


def _markdown(text: str) -> str:
    # An underscore between letters is no emphasis, and policy names read better without a backslash.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in printable(text))


def _shown(value: Any, spec: str | None) -> str:
    if pd.isna(value):
        return MISSING
    return format(value, spec or (".4g" if isinstance(value, float) else ""))


def _texts(table: pd.DataFrame, formats: Mapping[str, str], escaped: Callable[[str], str]) -> pd.DataFrame:
    shown = {name: [escaped(_shown(value, formats.get(name))) for value in table[name]] for name in table}
    return pd.DataFrame(shown).rename(columns=lambda name: escaped(str(name)))


def to_markdown(table: pd.DataFrame, caption: str, formats: Mapping[str, str]) -> str:
    sides = ["right" if dtype.kind in "iuf" else "left" for dtype in table.dtypes] if len(table) else None
    body = _texts(table, formats, _markdown).to_markdown(index=False, colalign=sides, disable_numparse=True)
    return f"{_markdown(caption)}\n\n{body}\n"


def to_latex(table: pd.DataFrame, caption: str, formats: Mapping[str, str]) -> str:
    """Needs the booktabs package."""
    sides = "".join("r" if dtype.kind in "iuf" else "l" for dtype in table.dtypes)
    styled = _texts(table, formats, _latex).style.hide()
    return styled.to_latex(
        caption=_latex(caption), column_format=sides, hrules=True, position_float="centering"
    )
