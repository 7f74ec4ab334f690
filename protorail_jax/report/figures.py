"""What all plots share. They use matplotlib's objects alone, so they need no display and keep no state."""

import functools
import io
from pathlib import Path

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from protorail_jax.core import files
from protorail_jax.core.text import printable

INK, MUTED, GRID, ACCENT, ALERT = "#16222e", "#5b6875", "#e4e8ec", "#0b6e6e", "#b4432b"


def new_figure(width: float, height: float, title: str, synthetic: bool) -> Figure:
    """Sizes are in inches."""
    figure = Figure(figsize=(width, height), dpi=150, layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", color=INK, size=11, weight="bold", parse_math=False)
    if synthetic:
        figure.text(0.99, 0.985, "SYNTHETIC DATA", ha="right", va="top", color=ALERT, size=9, weight="bold")
    return figure


def style(axes: Axes) -> None:
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(MUTED)
    axes.tick_params(which="both", colors=MUTED, labelsize=8.5, length=0, pad=4)
    axes.grid(color=GRID, linewidth=0.7)
    axes.set_axisbelow(True)
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set(color=MUTED, size=9, parse_math=False)


def shortened(text: str, most: int) -> str:
    """A user's name, fit for one line of a plot."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


@functools.cache
def _font_with(letter: str) -> str | None:
    """An installed family that can draw `letter`. Matplotlib's last resort has only a box for each."""
    fonts = [font for font in font_manager.fontManager.ttflist if not font.name.startswith("Last Resort")]
    fonts.sort(key=lambda font: (font.name != "DejaVu Sans", "Sans" not in font.name, font.name))
    able = (font.name for font in fonts if font_manager.get_font(font.fname).get_char_index(ord(letter)))
    return next(able, None)


def _make_legible(text: Text) -> None:
    """Adds the fonts that a name needs. A letter that no font has is written as its code."""
    fonts = {letter: _font_with(letter) for letter in text.get_text() if not letter.isascii()}
    text.set_fontfamily([*text.get_fontfamily(), *dict.fromkeys(filter(None, fonts.values()))])
    codes = {ord(letter): ascii(letter)[1:-1] for letter, font in fonts.items() if not font}
    text.set_text(text.get_text().translate(codes))


def png(figure: Figure) -> bytes:
    for text in figure.findobj(Text):
        _make_legible(text)
    content = io.BytesIO()
    FigureCanvasAgg(figure).print_png(content, metadata={"Software": None})
    return content.getvalue()


def save(figure: Figure, path: Path) -> None:
    with files.replacing(path) as partial:
        partial.write_bytes(png(figure))
