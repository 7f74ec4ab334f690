"""Memory by use, and right-sizing."""

import os
import subprocess

import numpy as np
import pandas as pd
import pytest
from estates import check, cluster, hosts_of

import protorail_jax as pr
from experiments.benchmarks.plan_memory import by_size_and_use, memory_hosts
from protorail_jax.planner.consolidation.limits import SHUFFLED, SURPRISE, daily_needs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def full_cluster(held=0.25, vms=48, hours=168, active=None, **columns):
    """48 VMs of 10 GiB that hold these shares of it. By size they need all 6 hosts of 100 GiB."""
    given = cluster(vms, share=0.02, hours=hours, **columns)
    for name, shares in (("mem_peak", held), ("mem_active", active)):
        if shares is not None:
            given["data"][name] = (shares * np.ones((vms, hours))).ravel()
    return given


def test_the_default_goes_by_size_and_shows_what_use_would_free():
    given = full_cluster()
    by_size, by_use = pr.plan(**given), pr.plan(**given, memory="used")
    assert (by_size.summary["hosts_kept"], by_use.summary["hosts_kept"]) == (6, 4)
    facts = by_size.summary["clusters"][0]
    assert facts["hosts_by_use"] == 4
    assert (facts["memory"]["provisioned_gb"], facts["memory"]["peak_used_gb"]) == (480, 120)
    assert (100 * by_use.hosts["memory_used_after"]).tolist() == pytest.approx(
        2.5 * by_use.hosts["vms_after"]
    )
    assert by_use.hosts["memory_after"].max() > 1 and set(by_use.sizes["guaranteed_gb"]) == {2.5}
    given["inventory"]["host"] = by_use.placement["host"]
    assert pr.plan(**given, memory="used").moves.empty


@pytest.mark.slow
def test_peaks_add_up_only_if_they_come_within_a_day():
    def kept(days):
        held = np.full((48, 504), 0.1)
        held[np.arange(48), 24 * days + np.arange(48) % 24] = 0.9  # an hour each, and never the same one
        return pr.plan(**full_cluster(held, hours=504), memory="used", spare_hosts=0).summary["hosts_kept"]

    assert kept(np.arange(48) % 7 * 3) <= 4 and kept(np.full(48, 10)) == 6


@pytest.mark.parametrize(
    "change",
    [
        {"reserved_memory_gb": 10},
        {"hours": 120},
        {"held": None},
        {"held": 1.0},
        {"held": None, "active": 0.1},
    ],
)
def test_what_is_reserved_unknown_or_only_active_is_not_overcommitted(change):
    summary = pr.plan(**full_cluster(**change), memory="used").summary
    assert summary["hosts_kept"] == 6 and any("planned by size" in text for text in summary["warnings"])


def test_active_memory_counts_with_a_tier_behind_it():
    given = full_cluster(held=1.0, active=0.1)
    assert pr.plan(**given, memory="used").summary["hosts_kept"] == 6
    given["hosts"]["memory_tier_gb"] = 100
    plan = pr.plan(**given, memory="used")
    assert plan.summary["hosts_kept"] == 4 and plan.hosts["vms_after"].max() <= 19  # 480 GiB on 3 of 190
    assert set(plan.sizes["guaranteed_gb"]) == {2}
    given["data"]["mem_active"] = 0.5  # which may fill half of the RAM
    assert pr.plan(**given, memory="used").summary["hosts_kept"] == 6


def test_needs_bound_the_odds_of_running_out():
    rng, risk, reserve = np.random.default_rng(0), 0.01, 20
    size = rng.choice([4.0, 16, 64], 30)
    held = size[:, None] * rng.beta(1, 4, (30, 5))
    ram = daily_needs(held, size, reserve, risk).sum(axis=0).max() + reserve
    day, draw = rng.integers(0, 5, (50_000, 1)), rng.random((50_000, 30))
    day = np.where(draw < SHUFFLED, rng.integers(0, 5, draw.shape), day)
    used = np.where(draw > 1 - SURPRISE, size, held[np.arange(30), day]).sum(axis=1)
    assert (used > ram).mean() <= risk and ram < 0.7 * size.sum()


@pytest.mark.slow
def test_a_host_that_ran_out_in_a_past_week_withholds_the_scripts():
    given = full_cluster(np.repeat([0.2, 0.2, 0.9], 168), hours=504)
    summary = pr.plan(**given, memory="used").summary
    assert summary["evidence"]["hours_out_of_memory"] > 0 and summary["unsafe"] == ["blown_budget"]


def test_sizes_are_advised_down_and_up():
    held, given = np.array([[0.3]] * 11 + [[0.95]]), cluster(share=np.array([[0.3], [1.0]] + [[0.7]] * 10))
    given["data"]["mem_peak"] = (held * np.ones((12, 168))).ravel()
    given["inventory"]["reserved_memory_gb"] = [0, 0, 6] + [0] * 9
    plan = pr.plan(**given)
    sizes = plan.sizes.set_index("vm_id")[["vcpus", "memory_gb", "starved"]]
    assert sizes.loc[["vm00", "vm01", "vm02", "vm11"]].to_numpy().tolist() == [
        [2, 4, ""],
        [5, 4, "cpu"],
        [4, 6, ""],
        [4, 13, "memory"],
    ]
    assert plan.summary["starved"] == ["vm01", "vm11"]


def test_full_caches_are_not_taken_for_starvation():
    sizes = pr.plan(**full_cluster(held=0.99, vms=12)).sizes
    assert set(sizes["starved"]) == {""} and set(sizes["memory_gb"]) == {10}


def test_a_resize_frees_hosts_and_its_moves_wait_for_it(tmp_path):
    given = full_cluster()
    plan = pr.plan(**given, resize="advised", out=tmp_path, format="openstack")
    facts = plan.summary["resize"]
    assert (facts["memory_gb_after"], facts["without"]["hosts_kept"], plan.summary["hosts_kept"]) == (
        192,
        6,
        3,
    )
    assert (facts["without"]["cores_kept"], plan.summary["cores_kept"]) == (120, 60)
    as_today, waits = given["inventory"].set_index("vm_id")["host"].copy(), []
    for move in plan.moves.itertuples():
        as_today[move.vm_id] = move.to_host
        waits.append("yes" if 10 * (as_today == move.to_host).sum() > 90 else "no")
    assert list(plan.moves["needs_resize"]) == waits and {*waits} == {"yes", "no"}
    check(plan, given["data"], given["inventory"].assign(memory_gb=4), given["hosts"])
    script = subprocess.run(
        ["bash", tmp_path / "openstack.apply.sh"], capture_output=True, text=True, env={"PATH": os.defpath}
    )
    assert script.returncode == 1 and "smaller sizes for 48 VMs" in script.stderr and not script.stdout
    assert hosts_of(pr.plan(**given, resize=tmp_path / "sizes.csv")) == hosts_of(plan)


def test_a_resize_below_the_use_is_named():
    smaller = pd.DataFrame({"VM": ["VM00", "vm01"], "Memory MB": [2048, None], "vcpus": [None, 2]})
    summary = pr.plan(**full_cluster(vms=12), resize=smaller).summary
    assert (summary["resize"]["memory_gb_after"], summary["resize"]["vcpus_after"]) == (112, 46)
    assert "--resize gives 'vm00' less memory" in " ".join(summary["warnings"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"resize": pd.DataFrame({"vm_id": ["other"], "vcpus": 1})}, "resizes 'other'"),
        ({"resize": pd.DataFrame({"vm_id": ["vm00"], "vcpus": 0})}, "must be above 0"),
        ({"resize": pd.DataFrame({"vm_id": ["vm00"], "host": "h0"})}, "no column vcpus or memory_gb"),
        ({"memory": "used", "memory_headroom": -0.5}, "overcommits by itself"),
    ],
)
def test_a_bad_request_names_its_cause(flags, message):
    with pytest.raises(pr.InputError, match=message):
        pr.plan(**cluster(), **flags)


@pytest.mark.slow
def test_use_keeps_fewer_hosts_on_a_real_trace_and_none_runs_out(real_data):
    table = pd.read_parquet(real_data / "bitbrains_rnd_august_5min.parquet")
    result = by_size_and_use(table, memory_hosts, weeks_back=1, seed=0)
    assert result["by_use"] <= 0.7 * result["by_size"] and result["fullest_held_a_day"] < 1


def test_an_enlarged_vm_is_judged_by_what_it_used():
    given = full_cluster(0.3, vms=12, memory_gb=[16] + [10] * 11)
    data = given["data"].assign(memory_gb=10)
    data.loc[:167, "mem_peak"], data.loc[167, ["memory_gb", "mem_peak"]] = 0.95, (16, 9.5 / 16)
    advice = pr.plan(**given | {"data": data}).sizes.iloc[0]
    assert (advice["peak_memory_gb"], advice["memory_gb"], advice["starved"]) == (9.5, 12, "")


def test_today_stays_as_it_is_and_an_enlargement_waits_for_the_moves(tmp_path):
    larger = pd.DataFrame({"vm_id": ["vm00", "vm06"], "memory_gb": 80})
    plan = pr.plan(**full_cluster(vms=12), resize=larger, out=tmp_path, format="proxmox")
    assert (plan.hosts["memory_before"][0], plan.hosts["memory_used_before"][0]) == (0.2, 0.05)
    assert "\nresized " not in (tmp_path / "proxmox.apply.sh").read_text()


def test_no_size_is_advised_from_under_a_week():
    summary = pr.plan(**cluster(hours=100), resize="advised").summary
    assert summary["resize"]["vms"] == 0 and "no size is advised" in " ".join(summary["warnings"])
