"""`--expert=web`: a training that waits at its page, which Chromium and a plain client then use."""

import concurrent.futures
import html
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading

import pytest
import urllib3

import protorail_jax as pr
from protorail_jax.core.errors import InputError
from protorail_jax.kitl import log

web = pytest.importorskip("protorail_jax.kitl.web")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = {"synthetic_vms": 60, "synthetic_days": 8, "policy": "protorail_paper", "query_budget": 2}
NAME = '<img src=x> "&amp'

# A phone-sized frame around the page. Its script acts as a user, and then prints what it saw.
DRIVER = """<meta charset="utf-8"><iframe src="URL" width="400" height="800"></iframe><pre></pre><script>
onload = async () => {
  const frame = document.querySelector("iframe"), page = () => frame.contentDocument;
  const all = (selector) => [...page().querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent.trim());
  const loaded = () => new Promise((resolve) => frame.onload = resolve);
  const go = async (action) => {
    action();
    do await loaded(); while (texts("h1")[0] === "Training goes on");
  };
  const click = (within, label) =>
    go(() => all(`${within} button`).find((b) => b.textContent === label).click());
  const seen = {};
  STEPS
  document.querySelector("pre").textContent = JSON.stringify(seen);
};</script>"""


@pytest.fixture
def asking(tmp_path, monkeypatch):
    """The Web of a training that waits at its first query, and the future of its model."""
    serving, serve, made = threading.Event(), web.Web._serve, []

    def announced(self):
        serve(self)
        made.append(self)
        serving.set()

    monkeypatch.setattr(web.Web, "_serve", announced)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        model = pool.submit(pr.train, expert="web", out=tmp_path, **FLAGS)
        model.add_done_callback(lambda _: serving.set())
        serving.wait()
        assert made, model.result()
        try:
            yield made[0], model
        finally:
            while not (model.done() or made[0].stopped):
                post(made[0], do="stop")


def post(source, url=None, **form):
    form = {"version": str(source.version)} | form
    return urllib3.PoolManager().request("POST", url or source.url, fields=form, encode_multipart=False)


def browse(source, folder, steps):
    """The driver comes from the page's own server, since only a page of the same origin may frame it."""
    driver, app = DRIVER.replace("URL", source.url).replace("STEPS", steps), source.app.wsgi_app

    def with_driver(environ, start):
        if environ["PATH_INFO"] != "/driver":
            return app(environ, start)
        start("200 OK", [("Content-Type", "text/html")])
        return [driver.encode()]

    source.app.wsgi_app = with_driver
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        *(f"--user-data-dir={folder / 'profile'}", "--virtual-time-budget=600000", "--dump-dom"),
    ]
    address = source.url.split("?")[0] + "driver"
    shown = subprocess.run([CHROMIUM, *flags, address], capture_output=True, timeout=180)
    source.app.wsgi_app = app
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown.stdout.decode(), re.DOTALL)[1]))


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
@pytest.mark.slow
def test_a_person_answers_in_a_browser_closes_it_and_goes_on(asking, tmp_path):
    source, model = asking
    first = f"""
      seen.lines = all(".prototype polyline").length;
      seen.vm = all(".vm h3")[0].firstChild.textContent.trim();
      await click(".vm", "Good");
      await click(".vm", "Bad");
      await click("#p2", "Split");
      seen.split = all(".prototype").length;
      await click("header", "Undo");
      all("#p1 select")[0].value = "4";
      await click("#p1", "Merge");
      all("#p1 [name=text]")[0].value = {json.dumps(NAME)};
      await click("#p1", "Name");
      all("[name=vm]")[0].value = "nobody";
      await click("#vms > form", "Bad");
      seen.problem = texts("#problem");
      await go(() => frame.contentWindow.location.reload());
      seen.said = texts("#said li");
      seen.name = [texts("#p1 .name")[0], all("img").length];
      seen.overflow = page().documentElement.scrollWidth - page().documentElement.clientWidth;
    """
    seen = browse(source, tmp_path, first)
    assert seen["lines"] > 6 + 30 and seen["split"] == 7 and len(seen["said"]) == 3
    assert seen["name"] == [NAME, 0] and seen["overflow"] == 0
    assert "no VM 'nobody'" in seen["problem"][0]

    second = """
      seen.said = [texts("#said li")];
      await click("header", "Next query");
      seen.hosts = [texts("#hosts")[0], texts("#hosts + dd")[0]];
      await click("header", "Undo");
      seen.said.push(texts("#said li"));
      await click("header", "Next query");
      await click("#p0", "Bad");
      await click("header", "Next query");
      seen.titles = texts("h1");
      await click("header", "Finish");
      seen.titles.push(...texts("h1"));
    """
    again = browse(source, tmp_path, second)
    assert again["said"] == [seen["said"]] * 2 and float(again["hosts"][0]) > 0
    assert again["titles"][0].startswith("That was the last") and again["titles"][1] == "No more queries"

    trained, answer = model.result(), f'vm "{seen["vm"]}" = -1; merge 1 4; name 1 {NAME}'
    lines = log.read_log(tmp_path / log.FILE_NAME)
    assert [line.entry["answer"] for line in lines] == [answer, "undo", answer, "0 = -1"]
    assert {line.entry["by"] for line in lines} == {"web"}
    replayed = pr.train(feedback=tmp_path / log.FILE_NAME, **FLAGS)
    assert replayed.parameters["prototypes"].tolist() == trained.parameters["prototypes"].tolist()


def test_only_the_token_opens_the_page_and_a_click_counts_once(asking, tmp_path):
    source, model = asking
    bare, client = source.url.split("?")[0], urllib3.PoolManager()
    assert source.server.socket.getsockname()[0] == "127.0.0.1"
    for url in (bare, f"{bare}?token=", f"{bare}?token=%C3%A9", source.url[:-1]):
        assert client.request("GET", url).status == post(source, url, do="split 1").status == 403
    assert client.request("GET", source.url, headers={"Host": "other.example"}).status == 400

    version = str(source.version)
    assert b"P1 is split" in post(source, do="split 1", version=version).data
    assert b"out of date" in post(source, do="split 1", version=version).data
    assert b"Nothing was changed" in post(source, do="name", slot="1", text="a; merge 1 2").data
    post(source, do="stop")
    assert len(model.result().prototypes) <= 7 and source.server is None
    assert [line.entry["answer"] for line in log.read_log(tmp_path / log.FILE_NAME)] == ["split 1"]


def test_a_taken_port_and_a_missing_extra_are_refused_before_training(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--web_port"):
        pr.train(expert="web", web_port=taken.getsockname()[1], **FLAGS)
    monkeypatch.delitem(sys.modules, "protorail_jax.kitl.web")
    monkeypatch.setitem(sys.modules, "flask", None)
    with pytest.raises(InputError, match=r"\[web\]"):
        pr.train(expert="web", **FLAGS)
