"""Prototypes over their members (the paper's Figure 5), from plain arrays of any domain."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from protorail_jax.core.text import counted
from protorail_jax.report import figures

MOST_MEMBERS = 2000  # behind one prototype's band
_COLUMNS = 3


@dataclasses.dataclass(frozen=True)
class Panel:
    """One prototype. NaN in a trajectory leaves a gap."""

    title: str
    exemplar: np.ndarray  # [W] the real trajectory nearest to the prototype
    exemplar_name: str
    members: np.ndarray  # [N, W] all of them, or a sample
    member_count: int

    @functools.cached_property
    def band(self) -> np.ndarray:
        """[3, W] the members' 10th percentile, median and 90th; NaN where none has a value."""
        return pd.DataFrame(self.members).quantile([0.1, 0.5, 0.9]).to_numpy(float)

    @property
    def ceiling(self) -> float:
        return float(np.nanmax([0.05, *self.exemplar, *self.band[2]]))


def sample(members: np.ndarray) -> np.ndarray:
    """At most MOST_MEMBERS along the first axis, the same on every call."""
    return members[np.sort(np.random.default_rng(0).permutation(len(members))[:MOST_MEMBERS])]


def prototype_figure(
    panels: Sequence[Panel],
    title: str,
    *,
    synthetic: bool,
    x_label: str = "Hours before the decision",
    y_label: str = "Peak CPU, share of the vCPUs",
) -> Figure:
    """Each panel's exemplar over its members' band, as percentages against the steps before a decision."""
    columns, rows = min(len(panels), _COLUMNS), -(-len(panels) // _COLUMNS)
    figure = figures.new_figure(10, 0.7 + 2.2 * rows, title, synthetic)
    x = np.arange(-len(panels[0].exemplar), 0)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        figures.style(axes)
        low, median, high = panel.band
        axes.fill_between(x, low, high, color=figures.MUTED, alpha=0.2, linewidth=0, label="80% of members")
        axes.plot(x, median, color=figures.INK, linewidth=1, label="Their median")
        name = figures.shortened(panel.exemplar_name, 34)
        axes.plot(x, panel.exemplar, color=figures.ACCENT, linewidth=1.3, label="Exemplar")
        count = counted(panel.member_count, "member")
        heading = f"{figures.shortened(panel.title, 28)}: {count}"
        axes.set_title(heading, loc="left", size=9.5, color=figures.INK, pad=17, parse_math=False)
        axes.text(0, 1.04, name, transform=axes.transAxes, size=8, color=figures.ACCENT, parse_math=False)
        axes.margins(x=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 2.5, 5, 10)))
        axes.set_ylim(0, 1.05 * max(each.ceiling for each in panels))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), frameon=False, fontsize=8, ncols=3, loc="lower right"
    )
    figure.supxlabel(x_label, size=9, color=figures.MUTED, parse_math=False)
    figure.supylabel(y_label, size=9, color=figures.MUTED, parse_math=False)
    return figure
