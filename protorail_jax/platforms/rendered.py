"""What a platform's format gives."""

import dataclasses
from typing import Any

import pandas as pd

from protorail_jax.core.text import printable


@dataclasses.dataclass(frozen=True)
class Rendered:
    text: str = ""  # of --out
    lines: list[str] = dataclasses.field(default_factory=list)  # for the terminal
    warnings: list[str] = dataclasses.field(default_factory=list)
    # More files, by the ending that follows the stem of --out.
    beside: dict[str, str | pd.DataFrame] = dataclasses.field(default_factory=dict)
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)  # to add to the rates


def comments(*texts: str) -> str:
    """For YAML and for shells. No text can end its line, so none can leave its comment."""
    return "".join(f"# {printable(text)}\n" for text in texts)


def against(ratio: float, current_ratio: float | None) -> str:
    """How an advised ratio compares with the operator's, as the end of a sentence."""
    if current_ratio is None:
        return ""
    return f", {'LESS' if ratio < current_ratio else 'more'} oversubscription than your {current_ratio:g}:1"
