"""report.html in a real browser."""

import json

import pandas as pd
import pytest
from pages import clipped, lost_in_print, opened, printed
from tiny_fleet import HOSTILE, VMS, tiny_table

from protorail_jax.jobs import backtest as job
from protorail_jax.jobs.settings import BacktestSettings, Listener
from protorail_jax.report import page
from protorail_jax.trained import checkpoint

pytestmark = pytest.mark.slow


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def found(tab, text=None):
    """The VMs in the table, after a search for `text`."""
    if text is not None:
        tab.fill("#search", text)
    return texts(tab, "#vm-table td:first-child")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def run(folder):
    settings = BacktestSettings.of(
        {"policies": "protorail,vpa", "seeds": 2, "steps": 20, "prototypes": 3, "checkpoint_of": "protorail"}
    )
    return job.run(settings, folder, Listener(print), tiny_table())[0]


@pytest.fixture
def tab(browser, run, folder):
    return opened(browser, folder / "report.html")


def test_hostile_names_stay_text(tab, folder):
    first = found(tab)
    tab.click("#next")
    assert sorted(first + found(tab)) == sorted(set(tiny_table()["vm_id"]))
    exemplars = [prototype.vm_id for prototype in checkpoint.load(folder).prototypes]
    assert sorted(texts(tab, "figcaption b")) == sorted(exemplars)
    assert (tab.title(), tab.locator("script").count()) == ("ProtoRAIL back-test: the table", 2)


def test_the_page_is_whole_offline_on_a_phone_and_on_paper(tab):
    assert tab.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True, True]
    links = tab.locator("[src], [href]").evaluate_all(
        "all => all.map((e) => e.src ?? e.getAttribute('href'))"
    )
    assert all(link.startswith(("#", "data:")) for link in links)
    assert clipped(tab) == lost_in_print(tab) == []
    assert f"1 to {VMS} of {VMS}" in "".join(printed(tab)) and len(found(tab)) == 20


def test_hosts_to_buy_is_one_figure_the_most_in_the_results(tab, folder):
    policy, *_, in_comparison, _, _ = texts(tab, ".compared .own > *")
    results = pd.read_csv(folder / "results.csv")
    peaks = results.loc[results["policy"] == policy, "hosts_peak"]
    in_table = (
        tab.locator("#policies tr", has_text=policy).last.locator("[data-label='To buy']").text_content()
    )
    _, figure, note = texts(tab, ".figures dl:first-child > *")
    assert figure == in_comparison == in_table == str(peaks.max())
    assert f"({', '.join(map(str, peaks))})" in note


def test_a_prototypes_name_finds_as_many_vms_as_it_has(tab):
    names, counts = texts(tab, ".gallery h3 span"), texts(tab, ".gallery h3 small")
    assert [len(found(tab, name)) for name in names] == [int(count.split()[0]) for count in counts]


def test_search_and_sort(tab, run):
    assert sorted(vm[-2:] for vm in found(tab, "<B>BILLING")) == ["00", "01", "02", "03"]
    assert (found(tab, ".*"), texts(tab, "#count")) == ([], ["No VM matches"])
    tested = tiny_table().merge(run.backtest.placements, on=["vm_id", "timestamp"])
    found(tab, "")
    tab.click("button:text('Highest peak')")
    assert found(tab)[0] == tested["vm_id"][tested["cpu_peak"].idxmax()]
    found(tab, "vm02 billing")
    vm, service, _, *numbers = texts(tab, "#vm-table td")
    assert (vm, service) == (f"{HOSTILE[2]} vm02", "<b>billing</b>")
    own = tested[tested["vm_id"] == vm]
    peak, rate = 100 * own["cpu_peak"], own["rate"].mean()
    expected = [8, peak.mean(), peak.max(), 100 * rate, 8 * (1 - rate)]
    assert [float(number.rstrip("%")) for number in numbers] == pytest.approx(expected, abs=0.06)


def test_a_large_fleet_is_searched_whole_but_drawn_by_the_page(browser, run, folder, tmp_path, monkeypatch):
    times = 4200

    def repeated(column):
        return column * times if isinstance(column, list) else column | {"index": column["index"] * times}

    columns = {name: repeated(column) for name, column in page.vm_columns(run, []).items()}
    columns["id"] = [f"vm-{number:06}" for number in range(VMS * times)]
    columns["id"][:2] = "steady 2", "steady 21"
    monkeypatch.setattr(page, "vm_columns", lambda *_: columns)
    text = page.render(
        run, [], {"frontier": b"", "timeline": b""}, json.loads((folder / "config.json").read_text())
    )
    (tmp_path / "report.html").write_text(text, encoding="utf-8")
    tab = opened(browser, tmp_path / "report.html")
    assert (texts(tab, "#count"), len(found(tab))) == (["1 to 20 of 100,800"], 20)
    found(tab, "vm-0000")
    assert sum("Mean peak" in sheet for sheet in printed(tab)) > 2  # the header repeats
    assert found(tab, "099999") == ["vm-099999"]
    assert found(tab, " Steady  2") == ["steady 2"] and len(found(tab, "2 stead")) == 2
