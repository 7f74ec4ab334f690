"""report.html in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from tiny_fleet import HOSTILE, VMS, tiny_table

from protorail_jax.jobs import backtest as job
from protorail_jax.jobs.settings import BacktestSettings, Listener
from protorail_jax.report import page
from protorail_jax.trained import checkpoint

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")]

# A phone-sized frame around the report, whose script acts as a user and then prints what it saw.
DRIVER = """<meta charset="utf-8"><iframe src="report.html" width="375"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const ids = () => texts("#vm-table td:first-child"), count = () => texts("#count")[0];
  const box = all("#search")[0];
  const type = (text) => { box.value = text; box.dispatchEvent(new Event("input")); };
  const click = (label) => all("button").find((button) => button.textContent === label).click();
  const seen = {};
  STEPS
  document.querySelector("pre").textContent = JSON.stringify(seen);
};</script>"""


def browse(folder, steps):
    (folder / "driver.html").write_text(DRIVER.replace("STEPS", steps), encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--allow-file-access-from-files"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [CHROMIUM, *flags, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    shown = subprocess.run([*command, (folder / "driver.html").as_uri()], capture_output=True, timeout=180)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown.stdout.decode(), re.DOTALL)[1]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def run(folder):
    settings = BacktestSettings.of({"policies": "protorail,vpa", "seeds": 2, "steps": 20, "prototypes": 3})
    return job.run(settings, folder, Listener(print), tiny_table())[0]


@pytest.fixture(scope="module")
def seen(run, folder):
    steps = """
      seen.ids = ids(); click("Next"); seen.ids.push(...ids());
      seen.title = page.title;
      seen.exemplars = texts("figcaption b");
      seen.scripts = all("script").length;
      seen.images = all("img").map((image) => image.naturalWidth > 0);
      seen.links = all("[src], [href]").map((e) => e.src?.slice(0, 5) ?? e.getAttribute("href"));
      seen.overflow = page.documentElement.scrollWidth - page.documentElement.clientWidth;
      seen.cut = all(".card").filter((card) => card.scrollWidth > card.clientWidth).length;
      seen.cut += all(".scroll").filter((box) => box.scrollWidth > box.clientWidth).length;
      type("<B>BILLING"); seen.billing = ids();
      type("vm02 billing"); seen.row = texts("#vm-table td");
      type(".*"); seen.nothing = [ids(), count()];
      type(""); click("Highest peak"); seen.highest = ids()[0];
    """
    return browse(folder, steps)


def test_hostile_names_stay_text(seen, run, folder):
    assert sorted(seen["ids"]) == sorted(set(tiny_table()["vm_id"]))
    assert sorted(seen["exemplars"]) == sorted(
        prototype.vm_id for prototype in checkpoint.load(folder).prototypes
    )
    assert (seen["title"], seen["scripts"]) == ("ProtoRAIL back-test: the table", 2)


def test_the_page_is_whole_offline_and_fits_a_phone(seen):
    assert seen["images"] == [True, True]
    assert all(link.startswith(("#", "data:")) for link in seen["links"])
    assert seen["overflow"] == seen["cut"] == 0


def test_search_and_sort(seen, run, folder):
    assert sorted(vm[-2:] for vm in seen["billing"]) == ["00", "01", "02", "03"]
    assert seen["nothing"] == [[], "No VM matches"]
    tested = tiny_table().merge(run.backtest.placements, on=["vm_id", "timestamp"])
    assert seen["highest"] == tested["vm_id"][tested["cpu_peak"].idxmax()]
    vm, service, _, *numbers = seen["row"]
    assert (vm, service) == (f"{HOSTILE[2]} vm02", "<b>billing</b>")
    own = tested[tested["vm_id"] == vm]
    peak, rate = 100 * own["cpu_peak"], own["rate"].mean()
    expected = [8, peak.mean(), peak.max(), 100 * rate, 8 * (1 - rate)]
    assert [float(number.rstrip("%")) for number in numbers] == pytest.approx(expected, abs=0.06)


def test_a_large_fleet_is_searched_whole_but_drawn_by_the_page(run, folder, tmp_path, monkeypatch):
    times = 4200

    def repeated(column):
        return column * times if isinstance(column, list) else column | {"index": column["index"] * times}

    columns = {name: repeated(column) for name, column in page.vm_columns(run, []).items()}
    columns["id"] = [f"vm-{number:06}" for number in range(VMS * times)]
    monkeypatch.setattr(page, "vm_columns", lambda *_: columns)
    text = page.render(
        run, [], {"frontier": b"", "timeline": b""}, json.loads((folder / "config.json").read_text())
    )
    (tmp_path / "report.html").write_text(text, encoding="utf-8")
    seen = browse(tmp_path, 'seen.all = [count(), ids().length]; type("099999"); seen.one = ids();')
    assert seen == {"all": ["1 to 20 of 100,800", 20], "one": ["vm-099999"]}
