"""Training curves as figures, and as TensorBoard's events."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.evaluation.curves import COLUMNS
from protorail_jax.learning.losses import Terms
from protorail_jax.report import figures

MOST_PANELS = 48


def _draw(axes: Axes, table: pd.DataFrame, term: str, title: str) -> None:
    """A line for each seed and fold, smoothed over a fiftieth of the steps."""
    for _, own in table.groupby([label for label in ("seed", "fold") if label in table]):
        smoothed = own[term].rolling(max(len(own) // 50, 1), min_periods=1).mean()
        axes.plot(own["step"], smoothed, color=figures.ACCENT, linewidth=1, alpha=0.7)
        if term == "imitation":
            known = own.dropna(subset="validation")
            axes.plot(
                known["step"], known["validation"], ".-", color=figures.ALERT, linewidth=1, markersize=2
            )
    axes.set_title(title, loc="left", size=9, color=figures.MUTED, parse_math=False)
    axes.set_xlabel("Step")
    figures.style(axes)


def _legend(figure: Figure, place: Any) -> None:
    lines = [Line2D([], [], color=colour) for colour in (figures.ACCENT, figures.ALERT)]
    labels = ["Training", "Validation, until the refit"]
    figure.legend(lines, labels, loc=place, ncols=2, frameon=False, fontsize=8.5)


def curves_figure(table: pd.DataFrame, synthetic: bool) -> Figure:
    """A panel for each term."""
    figure = figures.new_figure(10, 3.2, "Training: the unweighted terms of the loss", synthetic)
    for axes, term in zip(figure.subplots(1, len(Terms._fields)), Terms._fields, strict=True):
        _draw(axes, table, term, term)
    _legend(figure, "outside lower left")
    return figure


def cells_figure(by_cell: Mapping[str, pd.DataFrame]) -> Figure:
    """A panel for each cell of a study."""
    shown = list(by_cell.items())[:MOST_PANELS]
    columns = min(len(shown), 3)
    rows = -(-len(shown) // columns)
    part = f", in the first {MOST_PANELS} cells" * (len(by_cell) > MOST_PANELS)
    figure = figures.new_figure(4.5 * max(columns, 1.5), 0.7 + 2.3 * rows, f"The imitation loss{part}", False)
    for index, (name, table) in enumerate(shown):
        _draw(figure.add_subplot(rows, columns, index + 1), table, "imitation", figures.shortened(name, 64))
    _legend(figure, "outside upper right")
    return figure


def check_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise InputError(
            '--tensorboard needs tensorboardX; install the extra with pip install ".[tensorboard]".'
        )


def write_events(table: pd.DataFrame, folder: Path) -> None:
    """Replaces `folder`, with a run for each seed and fold."""
    from tensorboardX import SummaryWriter

    labels = [label for label in ("seed", "fold") if label in table]
    with files.replacing_folder(folder) as draft:
        for key, own in table.groupby(labels):
            run = "_".join(f"{label}_{value}" for label, value in zip(labels, key, strict=True))
            with SummaryWriter(str(draft / run)) as writer:
                for (step, term), value in own.set_index("step")[list(COLUMNS)].stack().dropna().items():
                    writer.add_scalar(term, value, step)
