"""What a host can carry, what a failure does, and the load on the way."""

import numpy as np
import pandas as pd
import pytest
from estates import check, cluster, first, hosts_of, telemetry

import protorail_jax as pr
from protorail_jax.report import plan_wording

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(("options", "worth"), [({}, 20), ({"thread_gain": 0}, 16), ({"thread_gain": 1}, 32)])
def test_a_second_thread_adds_a_quarter_of_a_core(options, worth):
    given = cluster(share=0.5, of_hosts={"cores": 16, "threads_per_core": 2})
    assert list(pr.plan(**given, **options).hosts["peak_before"]) == pytest.approx([4 / worth] * 6)


@pytest.mark.parametrize("column", ["core_mhz", "speed"])
def test_use_counts_at_the_speed_that_it_was_measured_at(column):
    speeds = np.array([3200, 3200, 1600, 1600]) / (1 if column == "core_mhz" else 1600)
    of_hosts = {column: speeds, "cost_per_year": [9, 9, 1, 1], "memory_gb": 400}
    given = cluster(hosts=4, share=0.5, host=["h0", "h1"] * 6, of_hosts=of_hosts)
    kinds = pd.DataFrame({"host": ["fast", "slow"], "cores": 20, "memory_gb": 400, column: speeds[1:3]})
    plan = pr.plan(**given, spare_hosts=0, host_types=kinds)
    # A VM takes 2 fast cores or 4 slow ones, and a host is safe up to 13 of its 20.
    shares = plan.placement["host"].value_counts() * pd.Series([0.1, 0.1, 0.2, 0.2], given["hosts"]["host"])
    assert list(plan.hosts["peak_after"]) == pytest.approx(list(shares.fillna(0))) and shares.max() < 0.85
    assert [kind["hosts"] for kind in plan.summary["clusters"][0]["host_types"]] == [2, 4]


def test_each_hour_counts_at_the_speed_of_its_own_host_also_after_ingest(tmp_path):
    given = cluster(vms=2, hosts=2, share=0.5, host="h1", of_hosts={"core_mhz": [3000, 1500]})
    data = given.pop("data")
    data["host"] = np.where(data["timestamp"] < data["timestamp"].median(), "H0.example", "h1")
    pr.ingest(data).to_parquet(tmp_path / "tidy.parquet")
    for source in (data, tmp_path / "tidy.parquet"):
        before = pr.plan(source, **given).hosts.iloc[1]
        assert (before["peak_before"], before["mean_before"]) == pytest.approx((0.4, 0.3))


def test_usage_in_mhz_is_the_same_on_any_host():
    given = cluster(vms=2, hosts=2, of_hosts={"core_mhz": [3000, 1500]})
    plan = pr.plan(**given | {"data": given["data"].assign(cpu_peak=3000)}, cpu_unit="mhz", core_mhz=2000)
    assert list(plan.hosts["peak_before"]) == pytest.approx([1 / 20, 2 / 20])


def test_the_evidence_counts_speed_too():
    shares = np.repeat([0.2, 0.6], [336, 168])
    given = cluster(vms=4, hosts=2, share=shares, hours=504, host="h0")
    given["hosts"] = given["hosts"].assign(core_mhz=[3000, 1500], cost_per_year=[9, 1])
    tried = pr.plan(**given, spare_hosts=0).summary["evidence"]
    assert (tried["hot_rate"], tried["hot_rate_unmoved"]) == (1, 0)  # 9.6 fast cores on 10, and on 20


@pytest.mark.parametrize(("stated", "unsafe"), [(5, []), (60, ["conflicting_inputs"])])
def test_a_hosts_own_figure_is_compared_with_ours(stated, unsafe):
    assert pr.plan(**cluster(of_hosts={"CPU usage %": stated})).summary["unsafe"] == unsafe


@pytest.mark.parametrize(("failover_risk", "kept"), [(0.01, 3), (1, 2)])
def test_the_survivors_of_a_failure_carry_the_cpu_load(failover_risk, kept):
    given = cluster(share=0.5, memory_gb=1)  # 24 cores: two hosts are enough, and one is not
    plan = pr.plan(**given, failover_risk=failover_risk, host_types=given["hosts"][:1])
    found = plan.summary["clusters"][0]
    assert (plan.summary["hosts_kept"], found["host_types"][0]["hosts"]) == (kept, kept)
    assert found["failover"]["peak"] == pytest.approx(24 / 20 / (kept - 1))


def test_a_failure_that_overloads_the_rest_is_a_shortfall():
    summary = pr.plan(**cluster(hosts=2, share=0.5, memory_gb=1)).summary
    assert (
        summary["unsafe"] == ["blown_budget"] and "100% of their hours" in summary["clusters"][0]["shortfall"]
    )


def test_the_load_under_has_restarts_is_shown():
    given = cluster(hosts=3, share=0.5, memory_gb=1, movable="no", of_hosts={"memory_gb": [100, 100, 900]})
    after_loss = pr.plan(**given).summary["clusters"][0]["failover"]
    assert (after_loss["peak"], after_loss["by_free_memory"]["peak"]) == pytest.approx((0.6, 0.8))


def test_headroom_may_be_used_after_a_failure():
    summary = pr.plan(**cluster(hosts=3, memory_gb=16)).summary  # 192 GiB on the 200 that are left
    assert summary["goal_met"] and summary["hosts_kept"] == 3


def test_restarts_that_no_greedy_order_finds_are_found():
    memory = [50, 40, 40, 30, 20, 20, 1, 1]  # only 50 + 30 + 20 and 40 + 40 + 20 fit
    given = cluster(8, 3, memory_gb=memory, host=["h0"] * 6 + ["h1", "h2"], movable="no")
    given["hosts"]["memory_gb"] = [400, 101, 101]
    assert pr.plan(**given, memory_headroom=0).summary["goal_met"]


@pytest.mark.parametrize(("in_use", "kept"), [(0.3, 2), (0.95, 3)])
def test_memory_in_use_is_never_overcommitted(in_use, kept):
    given = cluster(memory_gb=20)  # 240 GiB, and a host takes 150
    given["data"]["mem_peak"] = in_use
    assert pr.plan(**given, memory_headroom=-0.5, spare_hosts=0).summary["hosts_kept"] == kept


@pytest.mark.parametrize(
    "reserved", [{"reserved_cores": 4}, {"reserved_mhz": 8000}, {"reserved_memory_gb": 20}]
)
def test_reservations_fit_their_hosts_also_after_a_failure(reserved):
    given = cluster(memory_gb=20, **reserved, of_hosts={"core_mhz": 2000})  # five VMs to a host
    assert [
        pr.plan(**given, memory_headroom=-2, spare_hosts=spare).summary["hosts_kept"] for spare in (0, 1)
    ] == [3, 4]


def test_the_exact_solver_finds_a_way_where_the_search_gives_up():
    memory, homes = [50, 50, 38, 10, 3, 3], ["h2", "h2", "h0", "h2", "h0", "h0"]
    given = cluster(6, 3, memory_gb=memory, host=homes, of_hosts={"maintenance": ["yes", "no", "no"]})
    plan = pr.plan(**given, spare_hosts=0)
    check(plan, **given, spare=0)
    assert plan.summary["goal_met"] and "h0" not in hosts_of(plan).values()


def test_only_a_proof_says_that_no_placement_exists(monkeypatch):
    given = cluster(3, 2, memory_gb=50)
    assert "No placement on these hosts" in pr.plan(**given).summary["clusters"][0]["shortfall"]
    monkeypatch.setattr("protorail_jax.planner.consolidation.dead_end.MOST_CHOICES", 0)
    shortfall = pr.plan(**given).summary["clusters"][0]["shortfall"]
    assert "The search gave up" in shortfall and "No placement" not in shortfall


@pytest.mark.parametrize("of_b", [{"memory_gb": [10, 60] * 6}, {"memory_gb": [10, 95] + [10] * 10}])
def test_a_cluster_that_cannot_be_mended_blocks_no_other(of_b):
    given = cluster(**of_b, of_hosts={"cluster": ["a", "b"] * 3})
    plan = pr.plan(**given)
    a, b = plan.summary["clusters"]
    assert (a["shortfall"], a["hosts_kept"], b["hosts_kept"]) == (None, 2, 3) and b["shortfall"]
    assert set(plan.moves["cluster"]) == {"a"}


def test_a_host_is_relieved_before_it_takes_more():
    shares = np.array([[1.0]] * 5 + [[0.1]] * 5)
    given = cluster(
        10,
        3,
        shares,
        host=["h0"] * 2 + ["h1"] * 3 + ["h2"] * 5,
        allowed_hosts=first("h1", "h1", "h2", "h2", of=10),
    )
    plan = pr.plan(**given, spare_hosts=0)
    check(plan, **given, spare=0)
    assert plan.moves["peak_after"].max() <= 0.85  # h1 would be at 100% if vm00 and vm01 came first


def test_each_step_has_its_figures_and_the_plan_its_safe_hours():
    given = cluster(memory_gb=1, host=["h0"] * 7 + ["h1", "h2", "h3", "h4", "h5"])
    office = np.isin(np.arange(168) % 24, range(9, 17)) & (np.arange(168) < 120)
    given["data"] = telemetry(given["inventory"], np.tile(np.where(office, 0.75, 0.1), (12, 1)), "2026-03-02")
    plan = pr.plan(**given, spare_hosts=0, out=None)
    check(plan, **given, spare=0)
    assert plan.moves["peak_after"][0] == pytest.approx(0.9)  # six VMs of 3 cores are still on h0
    assert plan.summary["clusters"][0]["safe_hours"] == np.flatnonzero(~office).tolist()
    last = plan.moves.iloc[-1]
    assert last["risk_after"] == pytest.approx(plan.summary["risk_after"], abs=1e-5)
    assert (
        last["hosts_freed"] == plan.summary["hosts_freed"] > 0
        and plan.moves["hosts_freed"].is_monotonic_increasing
    )
    assert plan_wording.safe_hours(np.flatnonzero(~office).tolist()).endswith(
        "Mon–Fri 00–09, 17–24; Sat–Sun 00–24."
    )
