"""`--expert=web`: a training that waits at its page, which Chromium and a plain client then use."""

import concurrent.futures
import math
import socket
import sys
import threading

import pytest
import urllib3
from pages import clipped, lost_in_print, opened

import protorail_jax as pr
from protorail_jax.advice.table import read_rows
from protorail_jax.core.errors import InputError
from protorail_jax.kitl import log
from protorail_jax.telemetry.options import DataOptions

web = pytest.importorskip("protorail_jax.kitl.web")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FLAGS = {"synthetic_vms": 60, "synthetic_days": 8, "steps": 100, "query_budget": 2, "action_threshold": 0}
NAME = '<img src=x> "&amp\u3000夜\u00a0نیم\u200cشب'
MORE, LESS = "Reserve more", "Reserve less"


@pytest.fixture
def asking(request, tmp_path, monkeypatch):
    """The Web of a training that waits at its first query, and the future of its model."""
    serving, serve, made = threading.Event(), web.Web._serve, []

    def announced(self):
        serve(self)
        made.append(self)
        serving.set()

    monkeypatch.setattr(web.Web, "_serve", announced)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        model = pool.submit(pr.train, expert="web", out=tmp_path, **FLAGS, **getattr(request, "param", {}))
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


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def click(tab, within, label):
    with tab.expect_navigation():
        tab.locator(within).get_by_role("button", name=label).first.click()
    tab.wait_for_selector("footer, h1:text('No more queries')")


def rename(tab, card, name):
    tab.fill(f"{card} [name=text]", name)
    click(tab, card, "Rename")


def double_click(tab, within, label, redrawn):
    """Twice at one spot: on the same page, or on the next one as soon as that is `redrawn`."""
    button = tab.locator(within).get_by_role("button", name=label).first
    button.click(trial=True)
    box = button.bounding_box()
    spot = box["x"] + 9, box["y"] + 9
    with tab.expect_navigation():
        (tab.mouse.click if redrawn else tab.mouse.dblclick)(*spot)
    if redrawn:
        tab.mouse.click(*spot)
    tab.wait_for_timeout(700)


def answers_in(folder):
    return [line.entry["answer"] for line in log.read_log(folder / log.FILE_NAME)]


@pytest.mark.slow
def test_names_and_votes_last_through_a_split_a_merge_and_later_queries(asking, browser, tmp_path):
    source, model = asking
    tab = opened(browser, source.url, width=360)
    assert len(set(texts(tab, ".ticks"))) == 1
    rename(tab, "#p2", NAME)
    click(tab, "#p2", MORE)
    assert tab.locator("#last").is_visible() and "Once learned, this vote" in texts(tab, "#last")[0]
    click(tab, "#p2", "Split")
    assert texts(tab, "#p2 .name") == [NAME] and not texts(tab, "img")
    assert texts(tab, "#p2 .voted, #p6 .voted") == [f"1 × “{MORE}”"] * 2
    click(tab, "footer", "Undo")
    assert texts(tab, "#last")[0].startswith("Undone, so this no longer holds: “P2 is split")
    tab.select_option("#p1 select", "2")
    click(tab, "#p1", "Merge")
    size = texts(tab, "#p1 small")[0]
    assert f"P1 ({NAME}) has {size} under 1 × “{MORE}”" in texts(tab, "#last")[0]

    for vm in ("nobody", "synthetic-07"):
        tab.fill("[name=vm]", vm)
        with tab.expect_navigation():
            tab.press("[name=vm]", "Enter")
        assert bool(texts(tab, "#problem")) == (vm == "nobody") and len(texts(tab, "#said li")) == 3
    click(tab, "#sought", LESS)
    click(tab, "#sought", MORE)
    said = texts(tab, "#said li")
    assert texts(tab, "#sought b.own")[0] in said[-1] and len(said) == 4
    assert clipped(tab) == [] and [text for _, text in lost_in_print(tab) if NAME[-2:] not in text] == []

    click(tab, "footer", "Next query")
    assert tab.evaluate("scrollY") == 0
    assert texts(tab, "#in-force li") == [f"P1 ({NAME}): 1 × “{MORE}”", f"synthetic-07: 1 × “{MORE}”"]
    click(tab, "footer", "Undo")
    assert texts(tab, "#said li") == said and "query 1" in texts(tab, "#last")[0]
    click(tab, "footer", "Next query")
    click(tab, "#p1", MORE)
    assert f"that makes 2 × “{MORE}”" in texts(tab, "#last")[0]
    click(tab, "footer", "Next query")
    assert texts(tab, "h1") == ["Keep these answers?"]
    click(tab, "footer", "Finish")

    trained, answer = model.result(), f'name 2 {NAME}; 2 = -1; merge 1 2; vm "synthetic-07" = -1'
    assert answers_in(tmp_path) == [answer, "undo", answer, "1 = -1"]
    saved = read_rows(tmp_path / "advice.csv", DataOptions())
    assert {row.target: row.vote for row in saved} == {NAME: -2, "synthetic-07": -1}
    replayed = pr.train(feedback=tmp_path / log.FILE_NAME, **FLAGS)
    assert replayed.parameters["prototypes"].tolist() == trained.parameters["prototypes"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("redrawn", [False, True])
def test_a_double_click_counts_once(asking, browser, redrawn):
    tab = opened(browser, asking[0].url, width=360)
    for count, (within, label) in enumerate([("#vm1", MORE), ("#p0", LESS), ("#p2", "Split")], 1):
        double_click(tab, within, label, redrawn)
        assert (len(texts(tab, "#said li")), texts(tab, "#problem")) == (count, [])
    double_click(tab, "footer", "Undo", redrawn)
    assert (len(texts(tab, "#said li")), texts(tab, "#problem")) == (2, [])


@pytest.mark.slow
def test_a_second_tab_counts_while_its_kinds_are_the_same_and_else_keeps_the_name(asking, browser, tmp_path):
    source, model = asking
    first, second = (opened(browser, source.url) for _ in range(2))
    click(first, "#p0", MORE)
    rename(second, "#p1", "batch")
    click(first, "footer", "Undo")
    assert "out of date" in texts(first, "#problem")[0] and len(texts(first, "#said li")) == 2
    click(first, "#p2", "Split")
    rename(second, "#p2", "web")
    assert "“web” was not taken in" in texts(second, "#problem")[0]
    assert second.input_value("#p2 [name=text]") == "web"
    click(second, "#p2", "Rename")
    with source.changed:  # holds training back, so that the server is still there
        source._click({"do": "stop", "version": str(source.version)})
        late = source.app.test_client().post(source.url, data={"do": "0 = 1", "version": source.version})
    assert "not taken in: it came after Finish" in late.text
    model.result()
    assert answers_in(tmp_path) == ["0 = -1; name 1 batch; split 2; name 2 web"]


@pytest.mark.parametrize("asking", [{"policy": "protorail_paper"}], indirect=True)
def test_only_the_token_opens_the_page_and_a_click_counts_once(asking, tmp_path):
    source, model = asking
    bare, client = source.url.split("?")[0], urllib3.PoolManager()
    assert source.server.socket.getsockname()[0] == "127.0.0.1"
    for url in (bare, f"{bare}?token=", f"{bare}?token=%C3%A9", source.url[:-1]):
        assert client.request("GET", url).status == post(source, url, do="split 1").status == 403
    assert client.request("GET", source.url, headers={"Host": "other.example"}).status == 400

    version = str(source.version)
    for _ in range(2):
        assert b'id="last">P1 is split' in post(source, do="split 1", version=version).data
    assert b"out of date" in post(source, do="split 2", version=version).data
    assert b"was not taken in: a name has" in post(source, do="name", slot="1", text="a; merge 1 2").data
    page = post(source, do="0 = -1").data.decode()
    assert "Pull harder" in page and MORE not in page and f"a factor of {math.exp(math.tanh(1)):.2f}" in page
    post(source, do="undo")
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
