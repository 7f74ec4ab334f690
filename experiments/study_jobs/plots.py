"""A table as a figure."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from protorail_jax.report.figures import ACCENT, INK, MUTED, new_figure, shortened, style


def bars(table: pd.DataFrame, panels: Mapping[str, str], formats: Mapping[str, str], title: str) -> Figure:
    """A bar for each row's `policy`, in a panel for each column that `panels` gives a heading."""
    figure = new_figure(1.8 + 2.6 * len(panels), 1.1 + 0.27 * len(table), title, synthetic=False)
    rows = np.arange(len(table))
    colours = [ACCENT if name.startswith("protorail") else MUTED for name in table["policy"]]
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (column, heading) in zip(all_axes, panels.items(), strict=True):
        values = table[column].to_numpy(float)
        labels = [
            format(value, formats.get(column, ".4g")) if np.isfinite(value) else "–" for value in values
        ]
        drawn = axes.barh(rows, np.where(np.isfinite(values), values, 0), height=0.65, color=colours)
        axes.bar_label(drawn, labels, padding=3, size=8, color=INK)
        axes.set_title(heading, loc="left", size=9, color=INK)
        axes.margins(x=0.3)
        axes.set(xticks=[], xlim=(0, None), ylim=(len(table) - 0.4, -0.6))
        style(axes)
        axes.grid(False)
    all_axes[0].set_yticks(rows, [shortened(name, 36) for name in table["policy"]], parse_math=False)
    return figure
