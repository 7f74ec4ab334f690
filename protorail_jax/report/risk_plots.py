"""Hosts against risk, and both over time."""

import itertools
from typing import Any

import matplotlib.dates
import matplotlib.scale
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from protorail_jax.evaluation import frontier
from protorail_jax.evaluation.verdict import Verdict, mean_by_hour
from protorail_jax.report import figures, wording

_COLOURS = ("#d9822b", "#3b6fc4", "#9a5bb5", "#c94f7c", "#7d9a2d", "#8a6642", "#4aa8d8", "#c9a800", "#2b2b3a")
_MARKERS = "sD^vP<>Xp"  # so that colour is never the only difference


def _looks(verdict: Verdict) -> dict[str, dict[str, Any]]:
    """Each policy's line, the same in every plot."""
    others, looks = itertools.cycle(zip(_COLOURS, _MARKERS, strict=True)), {}
    for standing in verdict.standings.values():
        if standing.policy == verdict.subject:
            look = {"color": figures.ACCENT, "marker": "o", "linewidth": 2.6, "markersize": 9, "zorder": 4}
        elif standing.kind == "bound" or standing.policy == "none":
            marker = "*" if standing.kind == "bound" else "h"
            look = {
                "color": figures.MUTED,
                "marker": marker,
                "linewidth": 1,
                "linestyle": ":",
                "markersize": 9,
            }
        else:
            look = dict(zip(("color", "marker"), next(others), strict=True), linewidth=1.2, markersize=6.5)
        looks[standing.policy] = look | {"markeredgecolor": "white", "markeredgewidth": 0.7}
    return looks


def _risk_scale(axes: Axes, which: str, risk: float, highest: float) -> None:
    """Logarithmic, with room for zero. Straight lines on it are those of `frontier.hosts_at`."""
    shift = risk / 10
    functions = (lambda rate: np.log(np.maximum(rate + shift, 1e-300)), lambda log: np.exp(log) - shift)
    axes.set(**{f"{which}scale": matplotlib.scale.FuncScale(None, functions)})
    axes.set(**{f"{which}lim": (-shift / 6, min(max(1.4 * highest, 4 * risk), 1.05))})
    axis = axes.xaxis if which == "x" else axes.yaxis
    least = 2 * shift if highest > 100 * shift else shift  # on a long axis that label would touch zero's
    axis.set_major_locator(
        FixedLocator([0, *(10.0**power for power in range(-9, 1) if 10.0**power >= least)])
    )
    axis.set_major_formatter(FuncFormatter(lambda rate, _: wording.percent(rate)))
    axis.set_minor_locator(NullLocator())
    line, span = (axes.axvline, axes.axvspan) if which == "x" else (axes.axhline, axes.axhspan)
    line(risk, color=figures.ALERT, linewidth=1, linestyle="--")
    span(risk, 2, color=figures.ALERT, alpha=0.04, linewidth=0)


def _legend(figure: Figure, looks: dict[str, dict[str, Any]], risk: float, narrow: bool) -> None:
    handles = [Line2D([], [], label=name, **look) for name, look in looks.items()]
    budget = f"budget, {wording.percent(risk)}"
    handles.append(Line2D([], [], label=budget, color=figures.ALERT, linewidth=1, linestyle="--"))
    place: dict[str, Any] = (
        {"loc": "outside lower center", "ncols": 2} if narrow else {"loc": "outside right center"}
    )
    legend = figure.legend(handles=handles, frameon=False, fontsize=9, labelspacing=0.8, **place)
    for text in legend.get_texts():
        text.set(color=figures.INK, parse_math=False)


def _draw_frontiers(axes: Axes, verdict: Verdict, title: str, highest: float, column: str) -> None:
    for name, look in _looks(verdict).items():
        standing, swept = verdict.standings[name], verdict.frontier[verdict.frontier["policy"] == name]
        if column == "severity_cores":
            hot = swept[swept["hot_rate"] > 0]
            (line,) = axes.plot(hot["hot_rate"], hot[column], ".", color=look["color"], markersize=4)
        else:
            best = swept.iloc[frontier.unbeaten(swept[column].to_numpy(), swept["hot_rate"].to_numpy())]
            hosts, hot_rate = best[column].to_numpy(), best["hot_rate"].to_numpy()
            # A larger budget never costs hosts, so each line runs on to the right.
            (line,) = axes.plot([1, *hot_rate], [hosts[0], *hosts], **look)
            line.set_marker("")
        (mark,) = axes.plot(standing.hot_rate, getattr(standing, column), **look)
        mark.set_zorder(line.get_zorder() + 3)  # above every line
    _risk_scale(axes, "x", verdict.risk, highest)
    axes.set_title(title, loc="left", size=9, color=figures.MUTED)
    figures.style(axes)


def frontier_figure(verdict: Verdict, label: str, synthetic: bool, narrow: bool = False) -> Figure:
    """A line for each policy's swept caution, and a mark where calibration on the past put it."""
    if narrow:
        figure = figures.new_figure(4.2, 12, "Hosts against risk", synthetic)
        whole, near, buy, over = figure.subplots(4)
    else:
        figure = figures.new_figure(10, 7.6, f"Hosts against risk: {figures.shortened(label, 56)}", synthetic)
        (whole, near), (over, buy) = figure.subplots(2, 2, width_ratios=(2, 3))
    standings, own = verdict.standings.values(), wording.featured(verdict)
    highest = max(50 * verdict.risk, *(standing.hot_rate for standing in standings))
    _draw_frontiers(whole, verdict, "Hosts to power: all policies", highest, "hosts_mean")
    most = max(1.5 * own.hosts_mean, *(1.05 * standing.hosts_mean for standing in standings))
    whole.set(ylabel="Mean hosts in use", ylim=(0, most))

    # Full requests need several times the hosts, which flattens the differences that decide the verdict.
    close = max(7 * verdict.risk, own.hot_rate)
    _draw_frontiers(near, verdict, "Hosts to power: close up", close, "hosts_mean")
    contenders = (own.policy, verdict.best_rule, verdict.rival)
    marks = [standing.hosts_mean for standing in standings if standing.policy in contenders]
    at_budget = [standing.hosts_at_budget for standing in standings if standing.kind != "bound"]
    near.set_ylim(0.8 * np.nanmin([*marks, *at_budget]), 1.25 * max(marks))
    _draw_frontiers(buy, verdict, "Peak hosts: the mean of the seeds", close, "hosts_peak")
    peaks = [standing.hosts_peak for standing in standings if standing.policy in contenders]
    buy.set(ylabel="Hosts in the fullest hour", ylim=(0.9 * min(verdict.floor, *peaks), 1.25 * max(peaks)))
    buy.axhline(verdict.floor, color=figures.INK, linewidth=1)
    look: dict[str, Any] = {
        "xycoords": buy.get_yaxis_transform(),
        "size": 8.5,
        "color": figures.INK,
        "va": "bottom",
    }
    buy.annotate("pooled floor at the budget", (0.01, verdict.floor), **look)
    _draw_frontiers(over, verdict, "How far a hot host is over the line", close, "severity_cores")
    over.set(ylabel="Cores", ylim=(0, 1.5 * max(1, *(standing.severity_cores for standing in standings))))
    reading = "Hot host-hours. Lines and dots: caution swept in hindsight. Marks: calibrated on the past"
    (over.set_xlabel if narrow else figure.supxlabel)(
        reading.replace(". ", ".\n" if narrow else ". "), size=9, color=figures.MUTED
    )
    _legend(figure, _looks(verdict), verdict.risk, narrow)
    return figure


def timeline_figure(
    verdict: Verdict,
    hourly: pd.DataFrame,
    names: list[str],
    label: str,
    synthetic: bool,
    narrow: bool = False,
) -> Figure:
    """Hosts in use and the hot rate so far, for the named policies, averaged over seeds."""
    title = "Through the test" if narrow else f"Through the test: {figures.shortened(label, 56)}"
    figure = figures.new_figure(4.2 if narrow else 10, 5.2, title, synthetic)
    above, below = figure.subplots(2, sharex=True)
    looks = {name: look | {"marker": ""} for name, look in _looks(verdict).items() if name in names}
    highest = 0.0
    for name, look in looks.items():
        hours = mean_by_hour(hourly, name).asfreq("h")  # hours without data stay gaps
        so_far = hours["hot"].cumsum() / hours["hosts"].cumsum()
        above.plot(hours.index, hours["hosts"], **look)
        below.plot(hours.index, so_far, **look)
        highest = max(highest, so_far.max())
    above.set(ylabel="Hosts in use", ylim=(0, 1.05 * above.get_ylim()[1]))
    above.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    below.set(ylabel="Hot rate so far", xlabel="Time, UTC")
    below.margins(x=0)
    above.margins(x=0)
    _risk_scale(below, "y", verdict.risk, highest)
    locator = matplotlib.dates.AutoDateLocator()
    below.xaxis.get_offset_text().set(size=8.5)
    below.xaxis.set(major_locator=locator, major_formatter=matplotlib.dates.ConciseDateFormatter(locator))
    figures.style(above)
    figures.style(below)
    _legend(figure, looks, verdict.risk, narrow)
    return figure
