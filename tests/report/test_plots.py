import numpy as np
import pytest
from matplotlib.text import Text

from protorail_jax.report import figures
from protorail_jax.report.prototype_plot import Panel, prototype_figure


def test_prototypes_are_drawn_over_the_median_and_band_of_their_members():
    members = np.random.default_rng(0).random((100, 12))
    exemplar = np.append(np.nan, members[0, 1:])
    mathtext = r"$\undefined{x}$"  # would raise if it were parsed
    panels = [Panel(mathtext, exemplar, mathtext, members, 1234), Panel("P1", exemplar, "b", members[:0], 0)]
    figure = prototype_figure(panels, mathtext, synthetic=True)
    assert figures.png(figure).startswith(b"\x89PNG")
    texts = {text.get_text() for text in figure.findobj(Text)}
    assert {f"{mathtext}: 1,234 members", "P1: 0 members", "SYNTHETIC DATA"} <= texts
    median, drawn = (line.get_ydata() for line in figure.axes[0].lines)
    np.testing.assert_array_equal(drawn, exemplar)
    np.testing.assert_allclose(median, np.median(members, axis=0))
    low, _, high = panels[0].band
    assert (((members >= low) & (members <= high)).sum(axis=0) == 80).all()


def test_real_data_is_not_labelled_synthetic():
    assert [text.get_text() for text in figures.new_figure(4, 3, "Title", synthetic=False).texts] == ["Title"]


@pytest.mark.filterwarnings("error")  # matplotlib warns of each letter that it draws as a box
def test_a_name_in_any_script_is_drawn_or_spelled_out():
    name = figures.shortened("数据\u3000한글\u00a0نیم\u200cشب \U00010e80", 40)
    figure = figures.new_figure(4, 1, name, synthetic=False)
    figures.png(figure)
    assert figure.get_suptitle().encode("raw_unicode_escape") == name.encode("raw_unicode_escape")
