"""What a config's `report` is given: the cells' tables, and ways to write its own."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from protorail_jax.core import files
from protorail_jax.core.text import printable
from protorail_jax.experiment import tables
from protorail_jax.experiment.config import Run, Tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Findings:
    """A study's results, as its `report` gets them, with methods that write tables and figures."""

    run: Run
    data: Any  # from `Experiment.load`
    tables: Tables  # of the cells that finished, joined, with `policy` (and `setting`) in front
    significance: pd.DataFrame  # paired tests between the policies
    out: Path  # the folder to write to
    say: Callable[[str], None] = print
    label: str | None = None  # of the data, where there are several traces

    @property
    def results(self) -> pd.DataFrame:
        return self.tables["results"]

    @property
    def basis(self) -> str:
        """The data and the seeds in words, which every caption and figure states."""
        quick = " A quick run: it shows that the study works, and no more." if self.run.quick else ""
        first = f", from {seed}" if (seed := self.run.flags.get("seed")) else ""
        return f"Data: {self.label or self.data.label}. Seeds: {self.run.seeds}{first}.{quick}"

    def table(
        self, name: str, table: pd.DataFrame, caption: str, formats: Mapping[str, str] | None = None
    ) -> None:
        """Writes name.csv in full precision, and name.md and name.tex with `formats` such as ".2%"."""
        caption, formats = f"{caption} {self.basis}", formats or {}
        markdown = tables.to_markdown(table, caption, formats)
        files.write_csv(self.out / f"{name}.csv", table)
        files.write_text(self.out / f"{name}.md", markdown)
        files.write_text(self.out / f"{name}.tex", tables.to_latex(table, caption, formats))
        self.say(f"\n{markdown}")

    def figure(self, name: str, figure: "Figure") -> None:
        """Writes name.png and name.pdf."""
        figure.text(0, 0, printable(self.basis), va="top", fontsize=8, color="0.35", parse_math=False)
        for suffix in ("png", "pdf"):
            with files.replacing(self.out / f"{name}.{suffix}") as partial:
                figure.savefig(partial, dpi=130, bbox_inches="tight")
