"""Tables as people write them, borders, and the causes that withhold the scripts."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from estates import check, cluster, first, hosts_of, roles, without

import protorail_jax as pr
from protorail_jax.core.names import matched

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def changed(table, drop=(), **columns):
    return table.drop(columns=list(drop)).assign(**columns)


@pytest.fixture(scope="module")
def plain():
    return pr.plan(**cluster(of_hosts={"cores": 16, "threads_per_core": 2, "cost_per_year": 12000}))


@pytest.mark.parametrize(
    ("vms", "hosts"),
    [
        ({"drop": ["memory_gb"], "RAM (GB)": 10}, {"drop": ["memory_gb"], "Memory MB": "102,400"}),
        ({"drop": ["memory_gb"], "Memory": "10 GiB"}, {"memory_gb": "0.09765625 TB"}),
        (
            {"drop": ["vcpus"], "sockets": 2, "cores": 2},
            {"drop": ["cores"], "Sockets": 2, "Cores per socket": 8},
        ),
        ({"host": [f"H{at % 6}.corp.example" for at in range(12)]}, {"cost_per_year": "$12,000.00"}),
        (
            {"vm_id": [f"VM{at:02d}.corp.example" for at in range(12)]},
            {"drop": ["threads_per_core"], "HT": "yes"},
        ),
        (
            {"role": "agent smith", "quantity": 1, "Status": "ACTIVE"},
            {"drop": ["host"], "Hostname": [f"h{at}" for at in range(6)]},
        ),
    ],
)
def test_a_table_as_typed_gives_the_same_plan(vms, hosts, plain):
    given = cluster(of_hosts={"cores": 16, "threads_per_core": 2, "cost_per_year": 12000})
    given["inventory"], given["hosts"] = changed(given["inventory"], **vms), changed(given["hosts"], **hosts)
    plan = pr.plan(**given | {"data": given["data"].drop(columns="vcpus")})
    pd.testing.assert_frame_equal(
        *(each.hosts.filter(regex="^(?!sockets|licensed)") for each in (plan, plain))
    )
    assert hosts_of(plan) == hosts_of(plain) and plan.summary["unsafe"] == []


@pytest.mark.parametrize("header", ["powerstate", "state", "Status", "Power State"])
def test_a_vms_state_is_read_under_any_header(header):
    given = cluster(**{header: first("poweredOff", "SHUTOFF", "paused")})
    summary = pr.plan(**given | {"data": without(given["data"], ["vm00", "vm01", "vm02"])}).summary
    assert summary["vms_without_history"]["stopped"] == ["vm00", "vm01"]  # a paused VM holds its memory


@pytest.mark.parametrize(
    ("header", "word", "role"),
    [
        ("ConnectionState", "Maintenance", "maintenance"),
        ("State", "down", "down"),
        ("status", "disabled", "quarantine"),
    ],
)
def test_a_host_out_of_service_takes_nothing(header, word, role):
    given = cluster(
        hosts=5, of_hosts={header: first("", "", "", "", word, of=5), "memory_gb": [100] * 4 + [999]}
    )
    plan = pr.plan(**given)
    assert roles(plan)["h4"] == role and "h4" not in hosts_of(plan).values()
    assert plan.summary["unsafe"] == ["conflicting_inputs"] * (role == "down")  # its VMs cannot be migrated


@pytest.mark.parametrize(
    ("vms", "hosts", "message"),
    [
        ({}, {"cores": 83200}, "'cores': '83200' is not plausible"),
        ({}, {"memory_gb": "1.024"}, "'memory_gb': '1.024' may have a decimal point or thousands"),
        ({}, {"core_mhz": 2.6}, "too slow for MHz"),
        ({}, {"speed": first(2600, of=6)}, "'speed'.*one unit"),
        ({}, {"thread_per_core": 2}, "Rename it to threads_per_core"),
        ({}, {"logical_cpus": 40}, "Rename it to threads_per_core"),
        ({}, {"State": "so-so"}, "is no state of a host"),
        (
            {},
            {"state": "up", "admin_status": first("disabled", of=6)},
            "'admin_status': 'disabled' is not read",
        ),
        ({}, {"enabled": "no"}, "'enabled', which is not read"),
        ({}, {"in_service": "no"}, "'in_service', which is not read"),
        ({}, {"state": "up", "lifecycle": first("Decommissioned", of=6)}, "'Decommissioned' is not read"),
        ({}, {"datacenter": "eu", "site": ["lon", "ams"] * 3}, "'ams' is not read, but divides a cluster"),
        ({}, {"pool": ["lon", "ams"] * 3}, "'ams' is not read, but divides a cluster"),
        ({}, {"sockets": 1, "cores_per_socket": 10}, "'20' is not sockets × cores_per_socket"),
        ({}, {"speed": 0}, "must be above 0"),
        ({}, {"host": ["h0", "h1", "h2", "h3", "h4", "h4.corp"]}, "lists the host 'h4.corp' twice"),
        ({"do_not_move": "yes"}, {}, "Rename it to movable, with no"),
        ({"must_run_on": "h1"}, {}, "Rename it to allowed_hosts"),
        ({}, {"cost_per_year": first("$1", "€1", of=6)}, "another currency"),
        ({}, {"host": ["h0", "h1", "h2", "h3", "h4", "H4"]}, "lists the host 'H4' twice"),
        ({"drop": ["memory_gb"], "Memory": 10}, {}, "'Memory': '10' has no unit"),
        ({"drop": ["memory_gb"], "maxmem": 10}, {}, "Rename it to memory_gb"),
        ({"drop": ["vcpus"], "sockets": 4}, {}, "Rename it to vcpus"),
        ({"memory_gb": 10 * 2**20}, {}, "'memory_gb'.*not plausible"),
        ({"server_group": "db"}, {}, "Rename it to anti_affinity"),
        ({"preferred_host": "h1"}, {}, "Rename it to allowed_hosts"),
        ({"cpu_reservation": 2000}, {}, "Rename it to reserved_cores"),
        ({"run_state": "off"}, {}, "Rename it to state"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(vms, hosts, message):
    given = cluster()
    with pytest.raises(pr.InputError, match=message):
        pr.plan(
            given["data"],
            inventory=changed(given["inventory"], **vms),
            hosts=changed(given["hosts"], **hosts),
        )


def test_thousands_are_read_once_the_decimal_mark_is_given():
    given = cluster(of_hosts={"memory_gb": "1.024"})
    given["data"]["cpu_peak"] = 0
    assert list(pr.plan(**given, decimal="comma").hosts["memory_gb"]) == [1024] * 6


def test_names_match_only_where_that_is_unambiguous():
    known = ["esx1", "esx2.a.example", "esx2.b.example", "esx3.a.example", "esx4", "10.0.0.1"]
    names = ["ESX1.a.example", "esx2", "ESX2.B", "esx3.b.example", "Esx3", "esx4.a", "esx4.b", "10"]
    assert matched(names, known) == {
        "ESX1.a.example": "esx1",
        "ESX2.B": "esx2.b.example",
        "Esx3": "esx3.a.example",
    }


def test_groups_match_in_any_letter_case():
    host = hosts_of(pr.plan(**cluster(AntiAffinity=first("DB", *[""] * 5, "db"))))
    assert host["vm00"] != host["vm06"]


@pytest.mark.parametrize(
    ("borders", "names"),
    [
        ({"cluster": "Prod", "VI SDK Server": ["vc1", "vc2"] * 3}, ["vc1/Prod", "vc2/Prod"]),
        ({"cluster": "Prod", "datacenter": ["London", "Sydney"] * 3}, ["London/Prod", "Sydney/Prod"]),
        ({"zone": ["az1", "az2"] * 3}, ["az1", "az2"]),
    ],
)
def test_no_vm_crosses_a_border(borders, names):
    plan = pr.plan(**cluster(of_hosts=borders))
    assert [(each["name"], each["hosts_kept"]) for each in plan.summary["clusters"]] == [
        (name, 2) for name in names
    ]
    assert all(int(move.from_host[1]) % 2 == int(move.to_host[1]) % 2 for move in plan.moves.itertuples())


def test_hosts_are_in_the_zone_of_their_vms():
    plan = pr.plan(**cluster(**{"Availability Zone": ["az1", "az2"] * 6}))
    assert list(plan.hosts["cluster"]) == ["az1", "az2"] * 3


@pytest.mark.parametrize("clusters", [[""] * 6, ["a", "", "", "a", "h1", ""]])
def test_a_host_in_no_cluster_stands_alone(clusters):
    plan = pr.plan(**cluster(of_hosts={"cluster": clusters}))
    assert plan.moves.empty and len(plan.summary["clusters"]) == 6 - ("a" in clusters)


def test_a_vm_keeps_to_its_allowed_hosts_and_host_groups():
    given = cluster(
        allowed_hosts=first("Licensed", "h4; H5.example"),
        of_hosts={"groups": first("", "licensed", "gpu;licensed", of=6)},
    )
    plan = pr.plan(**given)
    assert hosts_of(plan)["vm00"] in ("h1", "h2") and hosts_of(plan)["vm01"] in ("h4", "h5")
    given["inventory"]["allowed_hosts"] = first("h1;h2", "h4;h5")
    check(plan, **given)
    assert plan.summary["hosts_kept"] == 4  # each of the two needs a host to restart on


def test_a_host_that_the_telemetry_names_against_the_inventory_is_not_freed():
    given = cluster(host=["h0", "h1", "h2"] * 4)
    given["data"] = given["data"].merge(given["inventory"][["vm_id", "host"]].replace({"host": {"h2": "h5"}}))
    plan = pr.plan(**given)
    assert plan.summary["unsafe"] == ["conflicting_inputs"] and "'vm02'" in plan.summary["warnings"][0]
    assert roles(plan)["h5"] != "freed"


def half_hour_means(data):
    rows = pd.concat([data, data.assign(timestamp=data["timestamp"] + pd.Timedelta("30min"))])
    names = {"vm_id": "Entity", "timestamp": "Timestamp", "cpu_peak": "Value"}
    return rows.rename(columns=names).assign(Value=10, MetricId="cpu.usage.average", IntervalSecs=1800)


@pytest.mark.parametrize(
    ("cause", "spoilt"),
    [
        ("stale_data", lambda data: data.assign(timestamp=data["timestamp"] - pd.Timedelta("74h"))),
        ("stale_data", lambda data: data.assign(timestamp=data["timestamp"] + pd.Timedelta("3h"))),
        ("short_history", lambda data: data[data["timestamp"] > data["timestamp"].min()]),
        (
            "coarse_samples",
            lambda data: data[data["timestamp"].dt.hour % 2 == data["timestamp"].max().hour % 2],
        ),
        ("coarse_samples", half_hour_means),
        ("coarse_samples", lambda data: pr.ingest(half_hour_means(data), default_vcpus=4, step_minutes=60)),
        ("conflicting_inputs", lambda data: data.assign(vcpus=2)),
    ],
)
def test_a_cause_withholds_the_scripts_until_it_is_allowed(cause, spoilt, tmp_path):
    given = cluster()
    pr.plan(**given, out=tmp_path)
    given["data"] = spoilt(given["data"])
    with pytest.warns(UserWarning, match=f"--allow={cause}"):
        assert pr.plan(**given, out=tmp_path).summary["unsafe"] == [cause]
    assert not list(tmp_path.glob("*.sh")) and cause in (tmp_path / "report.html").read_text()
    with pytest.raises(pr.UnsafeError, match=cause):
        pr.plan(**given, strict=True, allow="drift")
    assert pr.plan(**given, out=tmp_path, allow=cause, strict=True).summary["unsafe"] == [cause]
    assert (tmp_path / "proxmox.apply.sh").exists()


def test_an_assumed_size_is_a_cause_also_after_ingest_and_the_command_exits_with_3(tmp_path):
    def command(*words):
        program = [sys.executable, "-c", "from protorail_jax.cli.main import run; run()"]
        return subprocess.run([*program, *words], cwd=tmp_path, capture_output=True, text=True)

    for name, table in cluster().items():
        table.drop(columns="vcpus", errors="ignore").to_csv(tmp_path / f"{name}.csv", index=False)
    assert command("ingest", "--data=data.csv", "--default_vcpus=4", "--out=fleet.parquet").returncode == 0
    done = command(
        "plan", "--data=fleet.parquet", "--inventory=inventory.csv", "--hosts=hosts.csv", "--out=out"
    )
    assert done.returncode == 3 and "--allow=unknown_size" in done.stderr
    assert json.loads((tmp_path / "out" / "plan.json").read_text())["unsafe"] == ["unknown_size"]


def test_a_cluster_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("protorail_jax.planning.estate.MOST_VMS", 11)
    with pytest.raises(pr.InputError, match="12 VMs, and the limit is 11"):
        pr.plan(**cluster())
