"""The table of standing advice, as people write it."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from protorail_jax.advice.table import Row, read_rows, save_rows
from protorail_jax.advice.targets import rows_of, votes_of
from protorail_jax.baselines.simple_rules import FixedRate, Static
from protorail_jax.core.errors import InputError
from protorail_jax.core.votes import Vote, tally
from protorail_jax.evaluation.playback import forecast_of
from protorail_jax.planner import Beliefs, scenarios_of
from protorail_jax.policy import Task
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.sweep import ClusterHours
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

ROWS = (Row("db-*", -1.0, "month end", "2026-03-30T00:00:00Z", "2026-04-01T00:00:00Z"), Row("idle", 0.5))


def read(folder, text, encoding="utf-8"):
    (folder / "advice.csv").write_text(text, encoding)
    return read_rows(folder / "advice.csv", DataOptions())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("target,vote,note,from,until\ndb-*,-1,month end,2026-03-30,2026-03-31\nidle,0.5,,,\n", "utf-8"),
        (
            "Target;Vote;Note;From;To\r\ndb-*;down;month end;30.03.2026;31.03.2026\r\nidle;0,5;;;\r\n",
            "utf-16",
        ),
        (
            "vote,target,until,from,note\n−1, db-* ,2026-04-01T00:00,2026-03-30,month end\n+.5,idle,,,",
            "utf-8-sig",
        ),
    ],
)
def test_the_ways_to_write_it_agree(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == ROWS


@pytest.mark.parametrize(
    "dates", ["Start Date,End Date", "valid_from,valid_to", "Begins,Expires On", "First day,Deadline"]
)
def test_dates_are_read_under_their_usual_headers(tmp_path, dates):
    text = f"target,vote,note,{dates},owner\ndb-*,-1,month end,2026-03-30,2026-03-31,ops 2\nidle,0.5,,,,\n"
    assert read(tmp_path, text) == ROWS


@pytest.mark.parametrize(
    "date",
    [
        "2026-03-31",
        "31.03.2026",
        "31 March 2026",
        "3/31/26 10:00",
        "20260331",
        "Mar 5 2026",
        "2026-03-01 to 2026-03-05",
    ],
)
def test_dates_under_an_unknown_header_are_refused(tmp_path, date):
    with pytest.raises(InputError, match="'bis', which is not read"):
        read(tmp_path, f"target,vote,bis\ndb-*,2,{date}\nidle,1,\n")


def test_a_workbook_and_a_saved_dialogue_read_back(tmp_path):
    dates = {"from": [pd.Timestamp("2026-03-30"), None], "until": [pd.Timestamp("2026-03-31"), None]}
    table = pd.DataFrame({"target": ["db-*", "idle"], "vote": [-1, 0.5], "note": ["month end", None]} | dates)
    table.to_excel(tmp_path / "advice.xlsx", index=False)
    assert read_rows(tmp_path / "advice.xlsx", DataOptions()) == ROWS
    save_rows(rows := (*ROWS, Row("=cmd()", 1.0)), tmp_path / "out").rename(tmp_path / "saved.csv")
    assert "'=cmd()" in (tmp_path / "saved.csv").read_text()
    assert read_rows(tmp_path / "saved.csv", DataOptions()) == rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vm,vote\na,1\n", "no column is named target"),
        ("target,note\na,1\n", "no column is named vote"),
        ("target,vote\na,\n", "is no vote"),
        ("target,vote\na,-10\n", "is no vote"),
        ("target,vote\na,1\n,-1\n", "has no target"),
        ("target,vote,untill\na,1,2026-03-31\n", "rename it to until"),
        ("target,vote,from\na,1,soon\n", "soon"),
        ("target,vote,from\na,1,03/04/2026\n", "date_order"),
        ("target,vote,from,until\na,1,2026-03-31,2026-03-01\n", "ends before it starts"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_votes_add_up_on_their_vms_and_hours():
    trace = synthetic_trace(vms=32, days=2)
    first, (service,) = trace.vm_ids[0], trace.services[:1]
    rows = [
        Row(first, -1),
        Row(service, -2, "", "2025-01-06T10:00:00Z", "2025-01-06T12:00:00Z"),
        Row("idle", 1),
    ]
    votes, expected = votes_of(rows, trace), np.zeros((48, 32))
    expected[:, 0], expected[:, 5] = -1, 1
    expected[10:12, [0, 30]] -= 2
    np.testing.assert_array_equal(
        tally(votes, np.arange(32), np.arange(48), 1, {"idle": np.arange(32) == 5}), expected
    )
    assert votes[1].in_force(np.array([0, 6, 12]), 6).tolist() == [False, True, False]
    named_alike = rows_of([Vote(1, kind=service)], trace)
    assert votes_of(named_alike, trace) == (Vote(1, kind=service),)


def test_an_up_vote_lowers_no_rate_that_outlasts_it():
    votes = [Vote(1, (0,), "", 20, 50), Vote(-1, (1,), "", 20, 50)]
    assert tally(votes, np.arange(2), np.array([0, 24, 48]), 24).T.tolist() == [[0, 1, 0], [-1, -1, -1]]


def test_a_saved_vote_on_a_vm_does_not_reach_the_service_of_its_name():
    trace = synthetic_trace(vms=32, days=2)
    trace = dataclasses.replace(trace, services=(trace.vm_ids[0], *trace.services[1:]))
    assert votes_of([Row(trace.vm_ids[0], 1)], trace) == (Vote(1, (0, 30)),)
    assert votes_of(rows_of([Vote(1, (0,))], trace), trace) == (Vote(1, (0,)),)


def test_a_replica_stands_for_its_container_but_a_vm_named_like_one_does_not():
    trace = dataclasses.replace(synthetic_trace(vms=3, days=2), vm_ids=("job", "job#2", "web"))
    assert [vote.vms for vote in votes_of([Row("job", 1), Row("job#2", 1)], trace)] == [(0,), (1,)]
    running = dataclasses.replace(trace, replicas=np.repeat([[1], [1], [3]], 48, axis=1)).by_replica()
    assert rows_of([Vote(1, (2,)), Vote(-1, (3,)), Vote(-1, (4,))], running) == (Row("web", -1),)
    assert [vote.vms for vote in votes_of([Row("web#2", -1)], running)] == [(2, 3, 4)]


def replayed_rates(policy, vote, level="vm", **site):
    """[24, 32] on the second day of VMs that always run."""
    fleet = synthetic_trace(vms=32, days=2).fleet
    fleet = fleet._replace(live=np.ones_like(fleet.live), vcpus=np.ones_like(fleet.vcpus))
    cluster = ClusterHours(fleet, np.arange(24, 48), Task(SiteOptions(**site), advice=(vote,)))
    return np.asarray(forecast_of("", policy, None, cluster, level).rate(1)).reshape(24, 32)


@pytest.mark.parametrize(("vote", "rate"), [(-1, 0.25 + 0.6321), (1, 0.25 * 0.4669)])
def test_a_vote_stays_with_its_vm_when_a_service_shares_a_rate(vote, rate):
    rates = replayed_rates(Static(0.25), Vote(vote, (0,)), "service")
    np.testing.assert_allclose(rates[0], [rate] + [0.25] * 31, atol=1e-4)


def test_a_vote_waits_for_its_vms_restart():
    rates = replayed_rates(Static(0.25), Vote(-1, (0,), "", 26, 40), restart_days=0.5)  # at 24, 36 and 48
    np.testing.assert_allclose(rates[:, 0], [0.25] * 12 + [0.8821] * 12, atol=1e-4)


def test_the_present_ratio_takes_no_advice():
    np.testing.assert_allclose(replayed_rates(FixedRate(0.1), Vote(-1, (0,))), 0.1)


def test_the_planner_sees_a_down_voted_vm_as_busier():
    cpu, live = np.full((2, 24, 1), 0.1, np.float32), np.ones((2, 24), bool)
    cores = scenarios_of(cpu, live, np.float32([4, 4]), Beliefs(extra=np.float32([0, 0.5]))).cores
    np.testing.assert_allclose(cores.reshape(2, -1).T, [[0.4, 2.4]] * 24, rtol=1e-6)
