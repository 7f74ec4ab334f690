"""The plan's page in a browser."""

import numpy as np
import pages
import pandas as pd
import pytest
from estates import HOSTILE, cluster, first, telemetry

import protorail_jax as pr
from protorail_jax.report.plan_charts import labels, loads
from protorail_jax.report.plan_wording import findings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def hot_on_mondays(tmp_path_factory):
    """Seven VMs on h0 are busy together on Monday mornings. One host is in maintenance."""
    given, out = (
        cluster(42, 7, memory_gb=4, of_hosts={"maintenance": [*[""] * 6, "yes"]}),
        tmp_path_factory.mktemp("plan"),
    )
    given["inventory"]["host"] = np.resize([f"h{index}" for index in range(6)], 42)
    shares = np.full((42, 336), 0.1)
    shares[::6, 9::168] = shares[::6, 10::168] = 0.9
    given["data"] = telemetry(given["inventory"], shares, start="2026-03-02")
    return pr.plan(**given, out=out, growth=0.25), given, out


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def test_the_tables_say_when_a_host_is_hot_and_who_is_behind_it(hot_on_mondays):
    plan, _, out = hot_on_mondays
    load = pd.read_csv(out / "load.csv").query("host == 'h0'")
    assert list(load["before"]) == pytest.approx(np.where(np.isin(np.arange(336) % 168, (9, 10)), 1.26, 0.14))
    assert plan.load.groupby("host")["after"].max().to_dict() == pytest.approx(
        plan.hosts.set_index("host")["peak_after"][:6].to_dict(), abs=1e-4
    )
    assert plan.hosts["peak_vms"][0].count("(14%)") == 7
    assert (
        pr.plan(**cluster(12, 1, memory_gb=1), spare_hosts=0).hosts["peak_vms"][0].endswith("; 4 more (33%)")
    )


def test_a_single_hot_hour_is_dated():
    times = pd.date_range("2026-03-02", periods=3, freq="h", tz="UTC")
    load = pd.DataFrame({"host": "h", "timestamp": times, "before": [0.1, 0.9, 0.1], "after": 0.1})
    assert loads(load, 0.85)["before"]["h"]["when"] == "Hot in 1 hour, the last on Mon 02 Mar, 01:00"


@pytest.mark.slow
def test_a_good_stop_needs_no_further_move(hot_on_mondays):
    plan, given, _ = hot_on_mondays
    stops = plan.moves[plan.moves["good_stop"] == "yes"]
    assert stops["hosts_freed"].tolist() == list(range(plan.summary["hosts_freed"] + 1))
    for step in stops["step"][:2]:
        made = plan.moves[:step].groupby("vm_id")["to_host"].last()
        vms = given["inventory"].assign(
            host=given["inventory"]["vm_id"].map(made).fillna(given["inventory"]["host"])
        )
        hosts = given["hosts"][given["hosts"]["host"].isin(vms["host"])]
        summary = pr.plan(given["data"], inventory=vms, hosts=hosts, growth=0.25, goal="mend").summary
        assert summary["goal_met"] and not summary["moves"]


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["esx-a-very-long-name-01.example.org", "esx-a-very-long-name-02.example.org"], ["…-01…", "…-02…"]),
        (["node.first-site.example", "node.other-site.example"], ["….first…", "….other…"]),
        (["a-rather-long-name", "a-rather-long-name-2"], ["…-name", "…-name-2"]),
        (["h1", "h2"], ["h1", "h2"]),
    ],
)
def test_long_names_keep_what_tells_them_apart(names, short):
    assert labels(names) == short


@pytest.mark.slow
def test_the_page_has_the_figures_of_the_files_and_finds_any_vm(hot_on_mondays, browser):
    plan, _, out = hot_on_mondays
    page, summary = pages.opened(browser, out / "report.html"), plan.summary
    assert f"of 7; {summary['hosts_freed']} freed, 1 in maintenance" in texts(page, ".figures dd")
    assert ", ".join(map(repr, summary["freed"])) + "." in texts(page, ".findings dd")
    assert "Hot in 4 hours, the last on Mon 09 Mar, 10:00: Mon 09–11." in texts(page, ".host .note")[0]
    assert texts(page, "#moves tbody th") == [
        f"{move.step}. {move.vm_id}" for move in plan.moves.itertuples()
    ]
    assert texts(page, "#what-if tbody th") == ["25%", "50%"]
    assert not pages.clipped(page)

    stays = min(set(plan.placement["vm_id"]) - set(plan.moves["vm_id"]))
    page.fill("#search", stays.upper())
    assert page.locator("#vms tbody tr:visible").count() == 1 and page.inner_text("#count").endswith("1 VM")
    assert texts(page, "#vms tbody tr:visible td")[:2] == [
        plan.placement.set_index("vm_id")["host"][stays],
        "stays",
    ]
    assert not pages.lost_in_print(page)
    assert all(
        f"{move.step}. {move.vm_id}" in "".join(pages.printed(page)) for move in plan.moves[-2:].itertuples()
    )


@pytest.mark.slow
def test_a_search_for_a_whole_name_finds_only_that_vm_and_its_hosts(tmp_path, browser):
    given = cluster(12, 4, vm_id=[f"web-{index}" for index in range(12)], of_hosts={"cluster": [*"aabb"]})
    pr.plan(**given, out=tmp_path, goal="mend")
    page = pages.opened(browser, tmp_path / "report.html")
    for typed, count, hosts in (
        ("web-1", "1 host, 1 VM", ["h1"]),
        ("eb-1", "3 hosts, 3 VMs", ["h1", "h2", "h3"]),
        ("h2", "1 host, 3 VMs", ["h2"]),
        ("hot", "Nothing has that name", []),
    ):
        page.fill("#search", typed)
        assert (page.inner_text("#count"), sorted(texts(page, ".host:visible bdi"))) == (count, hosts)
        assert texts(page, "#hosts > h3:visible") == sorted({"aabb"[int(host[1])] for host in hosts})


@pytest.mark.slow
def test_the_waves_hold_every_move_and_a_failover_that_falls_short_is_marked(
    hot_on_mondays, tmp_path, browser
):
    plan = pr.plan(**hot_on_mondays[1], out=tmp_path, goal="patch", failover_risk=0.001, allow="all")
    page = pages.opened(browser, tmp_path / "report.html")
    assert ".wave-00.apply." in page.inner_text("#moves code")
    assert texts(page, "[data-find=wave] th")[0] == "0. Mends what is wrong today"
    assert sum(map(int, texts(page, "[data-find=wave] [data-label=Moves]"))) == len(plan.moves)
    assert plan.summary["clusters"][0]["failover_before"]["fits"]
    assert page.locator("#failover dd").first.get_attribute("class") == "warns"
    assert not pages.clipped(page) and not pages.lost_in_print(page)


def test_the_headline_says_that_the_plan_needs_new_sizes():
    headline = pr.plan(**cluster(), resize="advised").summary["headline"]
    assert headline.startswith("With 12 VMs resized, free ")


@pytest.mark.slow
def test_names_stay_text_and_a_risk_that_the_plan_raises_is_red(tmp_path, browser):
    names = [f"<img src=x>esx-{index}.a-long-name-of-a-data-centre.example.org" for index in range(3)]
    hosts = pd.DataFrame({"host": names, "cores": 16, "memory_gb": 64, "cluster": "<script>"})
    vms = pd.DataFrame({"vm_id": HOSTILE, "vcpus": 8, "memory_gb": 4, "host": names[::-1]})
    hosts["maintenance"] = first("yes", of=3)
    data = telemetry(vms, np.full((3, 168), 0.9))
    plan = pr.plan(data, inventory=vms, hosts=hosts, host_types=hosts[1:2], out=tmp_path, resize="advised")
    assert "'=a*" in (tmp_path / "moves.csv").read_text(encoding="utf-8")

    page = pages.opened(browser, tmp_path / "report.html", scheme="dark")
    assert page.locator("[src], a:not([href^='#'])").count() == 0 and page.locator("script").count() == 1
    assert page.locator("#moves tbody th").all_text_contents() == [f"1. {HOSTILE[2]}"]
    assert page.inner_text("h1") == plan.summary["headline"] and not pages.clipped(page)
    assert (
        page.locator(".host > div:last-child .over").count() == 1 == page.locator(".host .risk.over").count()
    )


def test_the_summary_of_several_clusters_names_one_that_ha_would_overload():
    sizes = {"cores": [8, 40, 40, 20, 20, 20], "memory_gb": [400, *[100] * 5], "cluster": list("aaabbb")}
    given = cluster(share=0.8, of_hosts=sizes, host=["h1", "h2"] * 4 + ["h3", "h4"] * 2)
    summary = pr.plan(**given, goal="mend").summary
    assert summary["goal_met"] and dict(findings(summary))["Under HA"].endswith("hosts in 'a'.")
