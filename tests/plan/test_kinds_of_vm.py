"""VMs that are off, silent or new, and what a platform says of its guests."""

import numpy as np
import openpyxl
import pytest
from estates import cluster, first, hosts_of, roles, without
from prometheus_server import backfilled, counter, gauge, kubevirt_series, span

import protorail_jax as pr
from protorail_jax.jobs import ingest
from protorail_jax.jobs.settings import IngestSettings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def cores_before(plan):
    return list(20 * plan.hosts["peak_before"])


def test_each_vm_counts_as_its_kind():
    given = cluster(vms=6, share=np.array([[0.1]] * 4 + [[0.7], [0.2]]), state=["stopped"] * 2 + [""] * 4)
    data = without(without(given["data"], ["vm01", "vm03"]), ["vm00", "vm02"], 30)
    given["data"] = data[(data["vm_id"] != "vm04") | (data["timestamp"] == data["timestamp"].max())]
    plan = pr.plan(**given)
    # Off with a history, off throughout, silent, never seen, seen for an hour, and known.
    assert cores_before(plan) == pytest.approx([0.4, 0, 2, 2, 2.8, 0.8], abs=1e-4)
    assert list(plan.hosts["memory_before"]) == [0.1, 0, 0.1, 0.1, 0.1, 0.1]
    named = {kind: vms for kind, vms in plan.summary["vms_without_history"].items() if vms}
    assert named == {"silent": ["vm02", "vm03"], "short_history": ["vm04"], "stopped": ["vm01"]}
    assert plan.summary["unsafe"] == ["missing_vms", "short_history"]
    assert {roles(plan)[host] for host in hosts_of(plan).values()} == {"in use"} and len(plan.placement) == 6
    assert cores_before(pr.plan(**given, stopped="reserve"))[1] == pytest.approx(2)


def test_the_cautious_figure_is_never_below_the_fleets_own_and_serves_new_vms_too():
    given = cluster(vms=7, share=0.75, memory_gb=1)
    given["inventory"].loc[6, "host"], given["data"] = "", without(given["data"], ["vm06"])
    plan = pr.plan(**given, spare_hosts=0, new_vm="4x1")
    assert plan.summary["unknown_share"] == 0.75 and plan.summary["unsafe"] == []
    assert 20 * plan.hosts["peak_after"].sum() == pytest.approx(7 * 3)
    assert plan.summary["clusters"][0]["new_vms"]["on_all_hosts"] == 6 * 4 - 7  # four of 3 cores to a host


@pytest.mark.parametrize("silent", [["vm02", "vm08"], ["vm00", "vm01", "vm02", "vm03"]])
def test_a_silent_vm_stays_on_its_last_host_unless_a_full_inventory_lacks_it(silent):
    given = cluster()
    data = without(given["data"].merge(given["inventory"].drop(columns="vcpus")), silent, 30)
    plan = pr.plan(data, hosts=given["hosts"])
    assert len(plan.placement) == 12 and "freed" not in map(roles(plan).get, hosts_of(plan).values())
    assert set(plan.moves["from_host"]) == {host for host, role in roles(plan).items() if role == "freed"}
    remaining = given["inventory"][~given["inventory"]["vm_id"].isin(silent)]
    placed = len(pr.plan(data, inventory=remaining, hosts=given["hosts"]).placement)
    assert placed == (12 if "vm08" in silent else 8)  # an inventory with no VM of h2 may not cover it


def test_unknown_memory_frees_no_host_whatever_is_allowed():
    summary = pr.plan(**cluster(memory_gb=[""] + [10] * 11), allow="all").summary
    assert (summary["hosts_freed"], summary["unsafe"], summary["withheld"]) == (0, ["unknown_size"], [])


def test_a_stopped_vm_that_cannot_move_keeps_its_host():
    given = cluster(vms=6, state=first("stopped", of=6), movable=first("no", of=6))
    plan = pr.plan(**given | {"data": without(given["data"], ["vm00"])})
    assert hosts_of(plan)["vm00"] == "h0" and roles(plan)["h0"] != "freed"


def workbook(path, vms, tabs=None, **of_hosts):
    """RVTools' export of four hosts. Each VM is a name, a host and the cells that are not as usual."""
    usual = {
        "Powerstate": "poweredOn",
        "Template": False,
        "SRM Placeholder": False,
        "CPUs": 4,
        "Memory": 10240,
    }
    usual |= {
        "Connection state": "connected",
        "FT State": "notConfigured",
        "FT Role": None,
        "Cluster": "prod",
    }
    usual |= {"Fixed Passthru HotPlug": False, "Cluster rule(s)": None, "Cluster rule name(s)": None}
    host = {"Cluster": "prod", "in Maintenance Mode": False, "in Quarantine Mode": False, "Speed": 2000}
    host |= {
        "Config status": "green",
        "HT Active": False,
        "# CPU": 2,
        "Cores per CPU": 10,
        "# Cores": 20,
        "# Memory": 102400,
    }
    tables = {
        "vInfo": [
            {"VM": name, **usual, "Host": on, "VM ID": f"vm-{at}"} | own
            for at, (name, on, own) in enumerate(vms)
        ],
        "vHost": [
            {"Host": f"h{at}", **host} | {name: each[at] for name, each in of_hosts.items()}
            for at in range(4)
        ],
    }
    book = openpyxl.Workbook()
    for title, rows in (tables | (tabs or {})).items():
        sheet = book.create_sheet(title)
        for row in (list(rows[0]), *(list(row.values()) for row in rows)):
            sheet.append(row)
    book.save(path)
    return {"inventory": path, "hosts": path}


EIGHT = [(f"vm{at:02d}", f"h{at % 4}", {}) for at in range(8)]


def test_agents_go_with_their_hosts_and_templates_and_placeholders_leave_them(tmp_path):
    agents = [(f"vCLS-0000000{at}-aaaa", f"h{at}", {"CPUs": 1, "Memory": 1024}) for at in range(4)]
    off = {"Powerstate": "poweredOff", "CPUs": 64, "Memory": 1048576}
    resting = [(f"dr{at}", f"h{at}", off | {"SRM Placeholder": True}) for at in range(4)]
    resting += [(f"vm0{at}", f"h{at}", off | {"Template": True}) for at in range(4)]
    plan = pr.plan(
        cluster(8)["data"], **workbook(tmp_path / "rv.xlsx", EIGHT + agents + resting), out=tmp_path
    )
    assert (plan.summary["hosts_freed"], len(plan.moves), plan.summary["unsafe"]) == (2, 8, [])
    assert not plan.moves["vm_id"].str.startswith("vCLS").any() and len(plan.placement) == 8 + 2 + 8
    assert (
        cores_before(plan) == pytest.approx([0.8 + 0.5] * 4)
        and list(plan.hosts["memory_before"]) == [0.21] * 4
    )
    assert "Placeholders: 4 VMs" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "tie",
    [
        {"Fixed Passthru HotPlug": True},
        {"Connection state": "orphaned"},
        {"Cluster rule(s)": "VM to Host", "Cluster rule name(s)": "licence"},
    ],
)
def test_a_vm_that_vsphere_ties_down_stays(tie, tmp_path):
    vms = [(name, host, tie if at < 4 else {}) for at, (name, host, _) in enumerate(EIGHT)]
    assert pr.plan(cluster(8)["data"], **workbook(tmp_path / "rv.xlsx", vms)).moves.empty


def test_the_halves_of_fault_tolerance_stay_apart_and_an_unlisted_one_may_be_anywhere(tmp_path):
    halves = [
        ("db", "h0", {"FT State": "running", "FT Role": 1}),
        ("db (secondary)", "h1", {"FT State": "running", "FT Role": 2}),
    ]
    plan = pr.plan(cluster(8)["data"], **workbook(tmp_path / "rv.xlsx", EIGHT + halves))
    assert hosts_of(plan)["db"] != hosts_of(plan)["db (secondary)"] and plan.summary["hosts_kept"] == 3
    assert (
        pr.plan(cluster(8)["data"], **workbook(tmp_path / "rv.xlsx", EIGHT + halves[:1])).summary[
            "hosts_freed"
        ]
        == 0
    )


def test_rvtools_gives_reservations_and_quarantine(tmp_path):
    tabs = {
        "vCPU": [
            {"VM": name, "CPUs": 4, "Reservation": 13000, "VM ID": f"vm-{at}"}
            for at, (name, *_) in enumerate(EIGHT)
        ]
    }
    given = workbook(tmp_path / "rv.xlsx", EIGHT, tabs, **{"in Quarantine Mode": [True, False, False, False]})
    plan = pr.plan(cluster(8)["data"], **given, spare_hosts=0)  # three reservations to a host
    assert list(plan.hosts["role"]) == ["quarantine", "in use", "in use", "in use"] and len(plan.moves) == 2


def test_a_drs_rules_name_may_hold_commas(tmp_path):
    one = {"Cluster rule(s)": "Anti Affinity", "Cluster rule name(s)": "Separate DC1, DC2"}
    two = {"Cluster rule(s)": "Affinity, Anti Affinity", "Cluster rule name(s)": "web, Separate DC1, DC2"}
    rules = {0: one, 4: two, 1: {"Cluster rule(s)": "Affinity", "Cluster rule name(s)": "web"}}
    vms = [(name, host, rules.get(at, {})) for at, (name, host, _) in enumerate(EIGHT)]
    host = hosts_of(pr.plan(cluster(8)["data"], **workbook(tmp_path / "rv.xlsx", vms)))
    assert host["vm00"] != host["vm04"] == host["vm01"]


HOURS, TICKS = 30, 30 * 12


def proxmox_guest(number, node, up=1, template="0", ticks=TICKS):
    labels, ones = {"id": f"qemu/{number}", "instance": "pve"}, np.ones(ticks)
    facts = {
        "pve_up": up,
        "pve_cpu_usage_ratio": 0.1 * up,
        "pve_cpu_usage_limit": 4,
        "pve_memory_size_bytes": 2**33,
    }
    info = gauge("pve_guest_info", labels | {"node": node, "template": template}, ones, step=300)
    return [info, *(gauge(metric, labels, value * ones, step=300) for metric, value in facts.items())]


def libvirt_domain(name, host, cores):
    labels, ones = {"domain": name, "instance": f"{host}:9177"}, np.ones(TICKS)
    used = counter("libvirt_domain_info_cpu_time_seconds_total", labels, cores * ones, step=300)
    sizes = {"libvirt_domain_info_virtual_cpus": 4, "libvirt_domain_info_maximum_memory_bytes": 2**33}
    return [
        used._replace(values=used.values * bool(cores)),
        *(gauge(metric, labels, value * ones, step=300) for metric, value in sizes.items()),
    ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    series = [*proxmox_guest(100, "h0"), *proxmox_guest(101, "h1"), *proxmox_guest(102, "h1", ticks=24)]
    series += [*proxmox_guest(110, "h2", up=0), *proxmox_guest(9000, "h2", up=0, template="1")]
    series += [*libvirt_domain("on", "h0", 0.4), *libvirt_domain("off", "h2", 0)]
    for name, node in (("gpu", "h0"), ("a", "h1"), ("b", "h1"), ("c", "h2"), ("d", "h2")):
        series += kubevirt_series("shop", name, np.full(HOURS * 30, 0.1), 1, step=120, node=node)
        labels = {"namespace": "shop", "name": name, "node": node}
        series.append(gauge("kubevirt_vmi_non_evictable", labels, np.full(TICKS, name == "gpu"), step=300))
    with backfilled(tmp_path_factory.mktemp("guests"), series) as url:
        yield url


@pytest.mark.parametrize(
    ("preset", "vms", "resting"),
    [
        (
            "proxmox",
            ["qemu/100", "qemu/101", "qemu/110", "qemu/9000"],
            {"stopped": ["qemu/110"], "template": ["qemu/9000"]},
        ),
        ("libvirt", ["off", "on"], {"stopped": ["off"]}),
        ("kubevirt", ["shop/a", "shop/b", "shop/c", "shop/d", "shop/gpu"], {}),
    ],
)
def test_an_exporter_lists_its_stopped_and_unmovable_guests_also_after_ingest(
    server, preset, vms, resting, tmp_path
):
    source = {"data": server, "preset": preset, "rate_minutes": 15, **span(HOURS)}
    ingest.run(IngestSettings.of(source), tmp_path / "fleet.parquet")
    for given in (source, {"data": tmp_path / "fleet.parquet"}):
        plan = pr.plan(**given, hosts=cluster(hosts=3)["hosts"], spare_hosts=0)
        assert list(hosts_of(plan)) == vms and plan.summary["hosts_freed"] == 2  # qemu/102 was deleted
        assert {
            kind: names for kind, names in plan.summary["vms_without_history"].items() if names
        } == resting
        assert hosts_of(plan).get("shop/gpu", "h0") == "h0"


@pytest.mark.parametrize("was_seen", [True, False])
def test_a_cluster_that_the_inventory_leaves_out_is_not_freed(was_seen):
    given = cluster(of_hosts={"cluster": ["a", "b"] * 3})
    homes = given["inventory"].set_index("vm_id")["host"]
    data = given["data"].assign(host=given["data"]["vm_id"].map(homes))
    given |= {
        "data": without(data, homes.index[1::2], 26 if was_seen else 999),
        "inventory": given["inventory"][::2],
    }
    plan = pr.plan(**given)
    assert [host for host, role in roles(plan).items() if role == "freed"] == ["h0"]
    assert ("missing_vms" in plan.summary["unsafe"]) == was_seen


def test_a_host_that_counts_more_vms_than_are_known_is_not_freed():
    plan = pr.plan(**cluster(of_hosts={"# VMs": [2, 9, 2, 2, 2, 2]}))
    assert plan.summary["unsafe"] == ["conflicting_inputs"] and roles(plan)["h1"] != "freed"


def test_what_runs_takes_room_whatever_the_inventory_calls_it():
    given = cluster(share=0.5, template=first("yes", "ubuntu-22"), powerstate="poweredOn", status="inactive")
    plan = pr.plan(**given | {"data": without(given["data"], ["vm11"])})
    assert plan.hosts["running_after"].sum() == 12
    assert plan.hosts["peak_before"][0] == pytest.approx(2 * 4 * 0.5 / 20, abs=1e-3)


def test_an_agent_keeps_its_reservation():
    given = cluster(vms=18, role=first(*["agent"] * 6, of=18), reserved_cores=4, of_hosts={"cores": 12})
    assert pr.plan(**given, spare_hosts=0).moves.empty


def test_weeks_of_data_with_a_day_of_most_vms_are_a_short_history():
    given = cluster(hours=340)
    data = given["data"]
    kept = (data["vm_id"] == "vm00") | (data.groupby("vm_id").cumcount() >= 310)
    assert pr.plan(**given | {"data": data[kept]}).summary["unsafe"] == ["short_history"]


def test_borders_that_the_inputs_disagree_on_are_a_cause():
    given = cluster(of_hosts={"cluster": "a"})
    given["data"]["cluster"] = given["data"]["vm_id"].map(lambda vm: "ab"[int(vm[2:]) % 2])
    for each in given, cluster(datacenter="lon", of_hosts={"datacenter": ["lon", "syd"] * 3}):
        assert pr.plan(**each).summary["unsafe"] == ["conflicting_inputs"]


@pytest.mark.parametrize("name", ["Prod", ""])
def test_a_plan_reads_the_borders_of_its_own_hosts_back(name):
    given = cluster(cluster=name, of_hosts={"cluster": name, "datacenter": ["lon", "syd"] * 3})
    plan = pr.plan(**given)
    again = pr.plan(**given | {"hosts": plan.hosts})
    assert again.summary["unsafe"] == [] and again.moves.equals(plan.moves)


def test_a_vm_deleted_today_keeps_its_room_and_blocks_nothing():
    given = cluster()
    plan = pr.plan(
        without(given["data"], ["vm11"], 5), inventory=given["inventory"][:11], hosts=given["hosts"]
    )
    assert (plan.summary["unsafe"], plan.summary["hosts_freed"], len(plan.placement)) == ([], 3, 12)
