"""The weekly routine."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from estates import cluster, hosts_of

import protorail_jax as pr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def a_week_later(folder, shares):
    """Plans from the first of two weeks of `shares`. Returns that plan, and all inputs once it is applied."""
    given = cluster(share=shares, hours=336, memory_gb=1) | {"spare_hosts": 0}
    data = given["data"]
    plan = pr.plan(**given | {"data": data[data["timestamp"] < data["timestamp"].unique()[168]]}, out=folder)
    given["inventory"]["host"] = plan.placement["host"]
    return plan, given


def test_it_tells_the_moves_made_the_hot_hours_and_the_surprises(tmp_path):
    shares = np.full((12, 336), 0.26)
    shares[[3, 5], 200:204] = 1
    before, given = a_week_later(tmp_path, shares)
    assert before.summary["hosts_kept"] == 1
    stayed, strayed = before.moves.iloc[0], before.moves.iloc[1]
    hosts = hosts_of(before) | {stayed.vm_id: stayed.from_host}
    hosts[strayed.vm_id] = min({"h0", "h1", "h2"} - {strayed.from_host, strayed.to_host})
    given["inventory"]["host"] = list(hosts.values())
    facts = pr.plan(**given, previous=tmp_path, out=tmp_path).summary["previous"]
    assert (facts["moves"]["not_made"], facts["moves"]["elsewhere"]) == ([stayed.vm_id], [strayed.vm_id])
    assert len(facts["moves"]["made"]) == 8 and facts["expected"] == before.summary["risk_after"]
    assert facts["as_planned"] == {"hot_host_hours": 4, "host_hours": 168, "hot_rate": 4 / 168}
    assert [(each["vm_id"], each["peak_before"], each["peak_since"]) for each in facts["surprises"]] == [
        ("vm03", 1.04, 4),
        ("vm05", 1.04, 4),
    ]
    assert pr.plan(**given, previous=tmp_path, out=tmp_path).summary["previous"] == facts
    assert "Not moved" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("later", "hot_hour", "asked_back"), [(0.272, False, False), (0.272, True, True), (0.31, False, True)]
)
def test_a_freed_host_is_not_asked_back_for_a_hair(later, hot_hour, asked_back, tmp_path):
    shares = np.repeat([0.26, later], 168)
    shares[170] = 0.36 if hot_hour else later
    before, given = a_week_later(tmp_path, shares)
    alone, plan = pr.plan(**given).summary, pr.plan(**given, previous=tmp_path).summary
    assert (before.summary["hosts_kept"], alone["hosts_kept"]) == (1, 2)
    assert plan["goal_met"] and plan["hosts_kept"] == 1 + asked_back
    assert any("none is asked back" in text for text in plan["warnings"]) != asked_back


@pytest.mark.parametrize("version", [1, 2])
def test_the_plans_of_earlier_releases_open(version, request):
    folder = request.config.rootpath / "tests" / "released" / f"plan{version}"
    given, moves = cluster(hours=336), pd.read_csv(folder / "moves.csv")
    until = pd.Timestamp(json.loads((folder / "plan.json").read_text())["data"]["until"])
    given["data"]["timestamp"] -= given["data"]["timestamp"].unique()[168] - until
    facts = pr.plan(**given, previous=folder).summary["previous"]
    assert facts["hours"] == 168 and facts["moves"]["not_made"] == sorted(moves["vm_id"])


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not as `protorail plan` wrote it"), ('{"format_version": 99}', "later release")],
)
def test_a_folder_that_is_no_plan_is_refused(text, message, request, tmp_path):
    folder = shutil.copytree(request.config.rootpath / "tests" / "released" / "plan2", tmp_path / "plan")
    (folder / "plan.json").write_text(text)
    with pytest.raises(pr.InputError, match=message):
        pr.plan(**cluster(), previous=folder)


def test_leeway_is_only_for_a_cluster_that_freed_a_host(tmp_path):
    shares = np.repeat([0.26, 0.272], 168)
    given = cluster(24, 4, shares, 336, {"cluster": list("aaab")}, memory_gb=1, host=["h0", "h3"] * 12)
    early = given["data"][given["data"]["timestamp"] < given["data"]["timestamp"].unique()[168]]
    assert pr.plan(**given | {"data": early}, spare_hosts=0, out=tmp_path).summary["freed"] == ["h1", "h2"]
    given["hosts"] = given["hosts"].loc[[0, 3]]
    clusters = pr.plan(**given, spare_hosts=0, previous=tmp_path).summary["clusters"]
    assert [bool(each["shortfall"]) for each in clusters] == [False, True]
