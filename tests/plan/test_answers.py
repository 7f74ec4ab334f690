"""Small clusters whose right plan is known, and requests that must be refused."""

import json
import subprocess
import sys

import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest
from estates import check, cluster, first

import protorail_jax as pr
from experiments.benchmarks.plan import real_hosts, week_ahead
from protorail_jax import planner

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(("spare", "kept"), [(0, 2), (1, 3), (2, 4)])
def test_memory_and_spares_set_the_count(spare, kept):
    given = cluster()  # 120 GiB, and a host takes 90
    plan = pr.plan(**given, spare_hosts=spare, new_vm="1x10")
    check(plan, **given, spare=spare)
    assert (plan.summary["hosts_kept"], len(plan.moves)) == (kept, 2 * (6 - kept))
    found = plan.summary["clusters"][0]
    assert found["limit"] == "memory"
    assert found["with_more_memory"] == {"hosts": 1 + spare, "memory_gb": 120 if spare else 134}
    on_all = 10 * (6 - spare) if spare else 9 * 6  # after a failure, a host takes 100
    assert (found["new_vms"]["on_kept_hosts"], found["new_vms"]["on_all_hosts"]) == (
        8 if spare else 6,
        on_all - 12,
    )
    assert [row["hosts"] for row in found["growth"]] == [kept] * 3


def test_cpu_sets_the_count():
    given = cluster(share=1.0, memory_gb=1)  # three VMs stay clear of the line of 17 cores, and four do not
    plan = pr.plan(**given)
    assert (plan.summary["hosts_kept"], plan.summary["clusters"][0]["limit"]) == (4, "cpu")
    assert pr.plan(**given, growth=0.5).summary["hosts_kept"] == 6


def test_a_cluster_that_is_fine_gets_an_empty_plan():
    given = cluster(hosts=3, anti_affinity="", anti_affinity_note="", available="yes")
    given["hosts"]["customer"] = "shop"  # further columns do no harm
    plan = pr.plan(**given)
    assert plan.moves.empty and plan.summary["headline"].startswith("Nothing to move on 3 hosts")


def test_risk_is_the_planners_and_hot_hours_are_counted():
    shares = np.random.default_rng(0).uniform(0.2, 1, (12, 168)).astype(np.float32)
    shares[0] = 1
    given = cluster(hosts=2, share=shares)
    hosts = pr.plan(**given, spare_hosts=0).hosts

    @jax.jit
    def odds(cpu, live):
        scenarios = planner.scenarios_of(cpu, live, np.full(12, 4.0))
        return planner.hot_odds(scenarios, planner.host_peaks(scenarios, np.arange(12) % 2, 2), 17.0)

    assert list(hosts["risk_before"]) == pytest.approx(odds(shares[..., None], shares > 0).tolist(), abs=1e-5)
    assert list(hosts["hot_hours_seen"]) == [(4 * shares[host::2].sum(axis=0) > 17).sum() for host in (0, 1)]
    assert hosts["peak_vms"][0].startswith("vm00 (")


def test_a_vm_that_was_shrunk_keeps_the_cores_that_it_used():
    given = cluster(share=0.2, memory_gb=1)
    data = given["data"]
    data.loc[data["timestamp"] < data["timestamp"].max(), "vcpus"] = 16  # 3.2 cores each
    plan = pr.plan(**given, spare_hosts=0)
    assert list(20 * plan.hosts["peak_before"]) == pytest.approx([6.4] * 6)
    assert 3.2 * plan.placement["host"].value_counts().max() <= 17


def test_no_host_is_freed_while_a_rule_waits_for_moves():
    given = cluster(hosts=5, memory_gb=20, host=["h0", "h1", "h2"] * 4)  # 240 GiB need three and a spare
    given["hosts"]["maintenance"] = first("yes", of=5)
    assert list(pr.plan(**given, max_moves=0).hosts["keep"]) == ["yes"] * 5


def test_a_move_that_a_rule_forces_says_so_even_off_a_freed_host():
    given = cluster(anti_affinity=first("db", *[""] * 5, "db"))
    assert "Separates anti-affinity group db" in set(pr.plan(**given).moves["reason"])


def test_a_hot_host_does_not_hide_in_the_mean():
    shares = np.full((60, 168), 0.1)
    shares[::12, 9::24] = shares[::12, 10::24] = 1  # all on h0, for two hours a day
    summary = pr.plan(**cluster(60, 12, shares, memory_gb=17), risk=0.01, spare_hosts=0).summary
    assert summary["goal_met"] and "on average, but 'h0' will be hot in up to 8" in summary["warnings"][-1]


def test_costs_choose_the_hosts_and_give_the_savings():
    given = cluster()
    assert pr.plan(**given).summary["savings"] == {"cost_per_year": None, "kwh_per_year": None}
    costs = ["1,000.00", "9,000", "1,000", "9,000", "1,000", "9,000"]
    given["hosts"] = given["hosts"].assign(cost_per_year=costs, watts_idle=100, watts_full=300)
    kinds = pd.DataFrame({"host": ["big", "tiny"], "cores": [40, 2], "memory_gb": 200, "cost_per_year": 7})
    plan = pr.plan(**given, host_types=kinds)
    assert list(plan.hosts["keep"]) == ["yes", "no"] * 3
    assert plan.summary["savings"] == pytest.approx({"cost_per_year": 27_000, "kwh_per_year": 300 * 8.76})
    big, tiny = plan.summary["clusters"][0]["host_types"]
    assert (big["hosts"], big["cost_per_year"], tiny["hosts"]) == (2, 14, None)


def test_one_large_empty_host_replaces_small_ones():
    given = cluster()
    given["hosts"].loc[6] = ["large", 80, 400]
    assert set(pr.plan(**given, spare_hosts=0).placement["host"]) == {"large"}


def test_few_moves_go_to_rules_before_freeing():
    given = cluster(anti_affinity=first("db", *[""] * 5, "db"))
    assert list(pr.plan(**given, max_moves=1).moves["reason"]) == ["Separates anti-affinity group db"]
    three = pr.plan(**given, max_moves=3).summary
    assert (three["hosts_freed"], three["clusters"][0]["limit"]) == (1, "moves")
    none = pr.plan(**given, max_moves=0).summary
    assert not none["goal_met"] and "'vm00', 'vm06'" in none["clusters"][0]["shortfall"]


def test_a_shortfall_names_its_remedy_and_strict_withholds_it(tmp_path):
    given = cluster(hosts=2)
    plan = pr.plan(**given)
    assert not plan.summary["goal_met"] and list(plan.hosts["keep"]) == ["yes", "yes"]
    assert "Adding 1 host like 'h1', of 20 threads and 100 GiB" in plan.summary["clusters"][0]["shortfall"]
    assert plan.summary["clusters"][0]["with_more_memory"] == {"hosts": 2, "memory_gb": 120}
    with pytest.raises(pr.InputError, match="--strict withholds"):
        pr.plan(**given, strict=True, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_vm_without_a_host_is_placed_with_a_warning():
    plan = pr.plan(**cluster(host=["", *["h0", "h1"] * 5, "h2"]))
    assert "No host is known for 'vm00'" in plan.summary["warnings"][-1]
    assert (plan.summary["unsafe"], plan.summary["hosts_freed"]) == (["missing_vms"], 0)  # it may be on any
    assert plan.moves[["vm_id", "from_host"]].to_numpy().tolist() == [["vm00", ""]]


def test_a_vm_that_is_hot_alone_is_named_and_takes_one_host():
    plan = pr.plan(**cluster(vcpus=[20] + [4] * 11, share=np.array([[1.0]] + [[0.1]] * 11)))
    assert plan.summary["clusters"][0]["hot_alone"] == ["vm00"]
    assert (
        list(plan.hosts["role"]).count("spare") == 1
        and (plan.placement["host"] == plan.placement["host"][0]).sum() == 1
    )


def test_a_new_cluster_keeps_headroom_and_pairs_apart(tmp_path):
    given = cluster(vms=20, anti_affinity=first("db", "db", of=20))
    plan = pr.plan(
        given["data"], inventory=given["inventory"], host_cores=20, host_memory_gb=100, out=tmp_path
    )
    assert plan.summary["headline"].startswith("Buy 3 hosts for 20 VMs")
    assert plan.placement["host"].value_counts().max() <= 9 and plan.placement["host"][:2].is_unique
    placed = given["inventory"].assign(host=plan.placement["host"])
    assert pr.plan(given["data"], inventory=placed, hosts=tmp_path / "hosts.csv").moves.empty


def test_the_evidence_does_not_see_its_week():
    shares = np.repeat([0.1, 0.1, 1.0], 168)
    summary = pr.plan(**cluster(share=shares, hours=504, memory_gb=1), spare_hosts=0).summary
    tried = summary["evidence"]
    assert (tried["hosts_kept"], tried["hot_host_hours"], tried["hot_rate"], tried["hot_rate_unmoved"]) == (
        1,
        168,
        1,
        0,
    )
    assert summary["hosts_kept"] == 4 and "last week" in summary["warnings"][-1]


def test_the_evidence_plans_each_week_from_the_plan_before():
    shares = np.repeat([0.1, 0.1, 0.5, 0.5], 168)
    summary = pr.plan(**cluster(share=shares, hours=672, memory_gb=1), spare_hosts=0).summary
    tried = summary["evidence"]
    weeks = [(week["hosts_kept"], week["moves"], week["hot_host_hours"]) for week in tried["weeks"]]
    assert weeks[:2] == [(1, 10, 0), (1, 0, 168)] and weeks[2][::2] == (2, 0)
    assert tried["total"]["hot_rate"] == 1 / 4 and tried["least_risk"] == pytest.approx(10 / 672)
    assert "all past weeks" in summary["warnings"][-1] and summary["unsafe"] == []


def test_oversized_vms_have_a_week_of_low_use():
    plan = pr.plan(**cluster(share=np.array([[0.3]] + [[0.7]] * 11), hours=168))
    assert plan.oversized.to_numpy().tolist() == [["vm00", 4, 1.2, 2]]


def test_an_rvtools_workbook_gives_hosts_and_placement(tmp_path):
    given, book = cluster(), openpyxl.Workbook()
    info, hosts = book.create_sheet("vInfo"), book.create_sheet("vHost")
    info.append(["VM", "Powerstate", "Template", "CPUs", "Memory", "Cluster", "Host", "VM ID"])
    for index, vm in enumerate(given["inventory"].itertuples()):
        info.append([vm.vm_id, "poweredOn", False, 4, 10240, "prod", vm.host, f"vm-{index}"])
    hosts.append(["Host", "Cluster", "in Maintenance Mode", "HT Active", "# CPU", "# Cores", "# Memory"])
    for name in given["hosts"]["host"]:
        hosts.append([name, "prod", False, True, 2, 16, 102400])
    book.save(path := tmp_path / "RVTools_export.xlsx")
    plan = pr.plan(given["data"], inventory=path, hosts=path)
    pd.testing.assert_frame_equal(plan.moves, pr.plan(**given).moves.assign(cluster="prod"))


def test_the_drs_rules_of_rvtools_are_kept():
    given = cluster()
    kinds = first("Anti Affinity", "Affinity", *[""] * 4, "Affinity, Anti Affinity")
    names = first("db", "web", *[""] * 4, "web, db")
    given["inventory"] = given["inventory"].assign(
        **{"Cluster rule(s)": kinds, "Cluster rule name(s)": names}
    )
    host = pr.plan(**given).placement["host"]
    assert host[0] != host[6] == host[1]


def test_the_telemetry_may_carry_the_placement():
    given = cluster()
    data = given["data"].merge(given["inventory"].drop(columns="vcpus"))
    pd.testing.assert_frame_equal(pr.plan(data, hosts=given["hosts"]).moves, pr.plan(**given).moves)


PINNED = first("no", "no")
REFUSED = [
    ({"host": first("h1", "h9")}, {}, "'vm01' is on the host 'h9', which .* does not list"),
    ({}, {"host": ["h0", "h1", "h2", "h3", "h4", "h4"]}, "lists the host 'h4' twice"),
    ({}, {"host": ["h0", "h1", "h2", "h3", "h4", "Total"]}, "'Total', which looks like a sum"),
    ({}, {"cores": first(20, of=6)}, "host h1, column 'cores'"),
    ({"moveable": "no"}, {}, "'moveable', which is not read. Rename it to movable"),
    ({"anti_affinity_group": "db"}, {}, "Rename it to anti_affinity"),
    ({"Cluster rule(s)": "Affinity, Affinity", "Cluster rule name(s)": "a"}, {}, "VM vm00.*each rule's name"),
    ({}, {"Maintenance mode": "no"}, "Rename it to maintenance"),
    ({}, {"cluster_name": list("xyxyxy")}, "Rename it to cluster"),
    ({}, {"memory_gb": 65536}, "'memory_gb': '65536' is not plausible"),
    ({}, {"threads_per_core": 40}, "'threads_per_core': '40' is not plausible"),
    ({}, {"maintenance": "soon"}, "'soon' is neither yes nor no"),
    ({}, {"maintenance": "yes"}, "No host is in service"),
    ({"memory_gb": [95] + [1] * 11}, {}, "'vm00' fits no host: it needs 95 GiB.*--memory_headroom=0.05"),
    ({"vcpus": [32] + [4] * 11}, {}, "'vm00' fits no host: it has 32 vCPUs"),
    ({"memory_gb": 50, "host": ""}, {}, "The VMs need 600 GiB.*Add at least 1 host"),
    ({"allowed_hosts": first("h9")}, {}, "allowed_hosts of 'vm00' name 'h9'"),
    ({"allowed_hosts": first("h1"), "movable": PINNED}, {}, "'vm00' fits no host: its allowed_hosts"),
    ({"reserved_cores": first(30)}, {}, "it needs 30.0 cores of reserved CPU"),
    ({"anti_affinity": first("a", "a"), "affinity": first("b", "b")}, {}, "'a' keeps 'vm00', 'vm01' apart"),
    ({"anti_affinity": first("a", "", "a"), "affinity": first("b", "b;c", "c")}, {}, "'vm00', 'vm02' apart"),
    ({"anti_affinity": first(*"aaaaaaa")}, {}, "only 6 in service. Add 1 host"),
    ({"affinity": first("b", "b"), "movable": PINNED}, {}, "on different hosts and not movable"),
    ({"affinity": first("b", "b")}, {"cluster": list("xyxyxy")}, "in the clusters 'x', 'y'"),
    ({"movable": PINNED}, {"maintenance": first("yes", of=6)}, "'vm00' is not movable, but its host 'h0'"),
]


@pytest.mark.parametrize(("vms", "hosts", "message"), REFUSED)
def test_an_impossible_request_is_refused_by_name(vms, hosts, message, tmp_path):
    given = cluster(**vms)
    given["hosts"] = given["hosts"].assign(**hosts)
    (tmp_path / "moves.csv").write_text("earlier")
    with pytest.raises(pr.InputError, match=message):
        pr.plan(**given, out=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"moves.csv": "earlier"}


def test_the_command_writes_its_files_and_keeps_them_after_an_error(tmp_path):
    def command(*flags):
        program = [sys.executable, "-c", "from protorail_jax.cli.main import run; run()", "plan"]
        return subprocess.run([*program, f"--out={out}", *flags], capture_output=True, text=True)

    out = tmp_path / "plan"
    assert command("--synthetic_vms=200", "--synthetic_days=8", "--format=proxmox").stdout.startswith(
        "Synthetic data."
    )
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    tables = {f"{name}.csv" for name in ("hosts", "placement", "moves", "oversized", "sizes", "load")}
    assert set(before) == tables | {"plan.json", "report.html", "proxmox.apply.sh", "proxmox.rollback.sh"}
    assert before["moves.csv"].startswith(
        b"step,vm_id,from_host,to_host,reason,peak_after,risk_after,hosts_freed,"
    )
    assert json.loads(before["plan.json"])["data"]["synthetic"] and b"Synthetic data" in before["report.html"]

    (tmp_path / "twice.csv").write_text("host,cores,memory_gb\na,8,64\na,8,64\n")
    failed = command(f"--hosts={tmp_path / 'twice.csv'}")
    assert (failed.returncode, failed.stderr.count("\n")) == (2, 1) and "'a' twice" in failed.stderr
    assert before == {path.name: path.read_bytes() for path in out.iterdir()}


@pytest.mark.slow
def test_a_plan_frees_hosts_and_holds_in_the_next_week_of_a_real_trace(real_data):
    table = pd.read_parquet(real_data / "bitbrains_rnd_august_5min.parquet")
    result = week_ahead(table, real_hosts(), risk=0.01, seed=0)
    assert result["hosts_freed"] >= 4 and result["hot_rate"] <= 0.02 and result["passes_failure_rule"]
