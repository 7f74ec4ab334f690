"""The platforms' own lists of VMs and hosts, and their histories, built to the layouts that they document."""

import json
import os
import subprocess

import numpy as np
import openpyxl
import pandas as pd
import pytest

import protorail_jax
from protorail_jax.planning import scripts
from protorail_jax.planning.hosts import hosts_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GIB, START = 2**30, 1_772_409_600


def allocation(inventory, hosts):
    """For each host: its cluster, state, cores, threads, GiB, running VMs, their vCPUs and their GiB."""
    table = protorail_jax.plan(inventory=inventory, hosts=hosts).hosts.set_index("host")
    table["memory_before"] *= table["memory_gb"]
    names = [
        "cluster",
        "state",
        "cores",
        "threads_per_core",
        "memory_gb",
        "running_before",
        "vcpus",
        "memory_before",
    ]
    return {host: list(row) for host, row in table[names].round(2).iterrows()}


@pytest.mark.parametrize(("separator", "decimal"), [(",", "."), (";", ",")])
def test_powercli(tmp_path, separator, decimal):
    def saved(name, rows, **alike):
        text = (
            pd.DataFrame(rows).assign(**alike).to_csv(index=False, sep=separator, decimal=decimal, quoting=1)
        )
        (tmp_path / name).write_text(f"#TYPE VMware.VimAutomation.ViCore.Impl.V1.Inventory.Impl\n{text}")
        return tmp_path / name

    server = "/VIServer=corp\\me@vc1:443/"
    hosts = {
        "State": ["Connected", "Maintenance", "Connected", "Connected"],
        "ParentId": [
            *["ClusterComputeResource-domain-c7"] * 2,
            "ClusterComputeResource-domain-c9",
            "Folder-group-h4",
        ],
        "IsStandalone": [False, False, False, True],
        "HyperthreadingActive": [True, True, False, True],
        "Parent": ["Prod", "Prod", "Prod", "Edge"],
        "Name": ["esx1", "esx2", "esx3", "esx4"],
    }
    sizes = {
        "NumCpu": 32,
        "CpuTotalMhz": 73408,
        "CpuUsageMhz": 18620,
        "MemoryTotalMB": 262144,
        "MemoryTotalGB": 255.90625,
    }
    others = {"PowerState": "PoweredOn", "MemoryUsageGB": 3.5, "TimeZone": "UTC", "CryptoState": "incapable"}
    hosts = saved("hosts.csv", hosts, **sizes, **others, Uid=f"{server}VMHost=HostSystem-host-9/")
    vms = {
        "Name": ["web", "db", "old"],
        "PowerState": ["PoweredOn", "PoweredOn", "PoweredOff"],
        "VMHost": ["esx1", "esx2", "esx1"],
        "DrsAutomationLevel": ["AsSpecifiedByCluster", "Disabled", "Manual"],
        "Id": [f"VirtualMachine-vm-{number}" for number in range(3)],
    }
    sizes = {"NumCpu": 4, "CoresPerSocket": 2, "MemoryMB": 1536, "MemoryGB": 1.5}
    others = {
        "MigrationEncryption": "Opportunistic",
        "MemoryHotAddEnabled": False,
        "Uid": f"{server}VirtualMachine=x/",
    }
    vms = saved("vms.csv", vms, **sizes, **others)
    assert allocation(vms, hosts) == {
        "esx1": ["Prod (ClusterComputeResource-domain-c7)", "up", 32, 2, 255.91, 1, 4, 1.5],
        "esx2": ["Prod (ClusterComputeResource-domain-c7)", "maintenance", 32, 2, 255.91, 1, 4, 1.5],
        "esx3": ["Prod (ClusterComputeResource-domain-c9)", "up", 32, 1, 255.91, 0, 0, 0],
        "esx4": ["esx4", "up", 32, 2, 255.91, 0, 0, 0],
    }
    assert list(hosts_of(hosts, "hosts", None).loc["esx1", ["core_mhz", "cpu_usage_percent"]]) == [2294, 25]
    rules = protorail_jax.plan(inventory=vms, hosts=hosts).summary["clusters"][0]["broken_rules"]
    assert rules[0].startswith("'db' is not movable")


def test_live_optics(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Project ID", 1])
    sheets = {
        "ESX Hosts": [
            [
                "Host Name",
                "Cluster",
                "CPU Sockets",
                "CPU Cores",
                "CPU Threads",
                "CPU Clock Speed (GHz)",
                "Memory (KiB)",
            ],
            ["esx1", "Prod", 2, 24, 48, 2.6, 256 * 2**20],
        ],
        "VMs": [
            [
                "VM Name",
                "MOB ID",
                "Power State",
                "Template",
                "Virtual CPU",
                "Provisioned Memory (MiB)",
                "Host",
            ],
            ["web", "vm-1", "poweredOn", False, 2, 4096, "esx1"],
            ["web", "vm-2", "poweredOff", True, 8, 8192, "esx1"],
        ],
    }
    for title, rows in sheets.items():
        for row, sheet in zip(rows, [book.create_sheet(title)] * len(rows), strict=True):
            sheet.append(row)
    book.save(path := tmp_path / "optics.xlsx")
    assert allocation(path, None) == {"esx1": ["Prod", "up", 24, 2, 256, 1, 2, 4]}
    assert hosts_of(path, "hosts", None).loc["esx1", "core_mhz"] == 2600


def test_proxmox(tmp_path):
    guest = {"node": "pve1", "status": "running", "maxcpu": 2, "maxmem": 4 * GIB, "mem": GIB, "template": 0}
    resources = [
        guest | {"id": "qemu/100", "vmid": 100, "type": "qemu", "name": "web"},
        guest | {"id": "lxc/101", "vmid": 101, "type": "lxc", "name": "dns"},
        guest
        | {"id": "qemu/900", "vmid": 900, "type": "qemu", "name": "gold", "status": "stopped", "template": 1},
        {
            "id": "node/pve1",
            "type": "node",
            "node": "pve1",
            "status": "online",
            "maxcpu": 16,
            "maxmem": 64 * GIB,
        },
        {"id": "node/pve2", "type": "node", "node": "pve2", "status": "offline"},
        {"id": "storage/pve1/local", "type": "storage", "node": "pve1", "status": "available"},
    ]
    (path := tmp_path / "resources.json").write_text(json.dumps({"data": resources}))
    found = allocation(path, path)
    assert found["pve1"] == ["", "up", 8, 2, 64, 2, 4, 8] and found["pve2"][1] == "down"

    (tmp_path / "rrd").mkdir()
    for number, cpu in ((100, 0.25), (101, 0.5)):
        sample = {"cpu": cpu, "maxcpu": 2, "maxmem": 4 * GIB, "mem": GIB}
        points = [{"time": START}, *({"time": START + 1800 * step} | sample for step in range(1, 97))]
        (tmp_path / "rrd" / f"{number}.json").write_text(json.dumps(points))
    rows = protorail_jax.ingest(tmp_path / "rrd", inventory=path)
    assert rows["timestamp"].min().timestamp() == START and set(rows["host"]) == {"pve1"}
    means = rows.groupby("vm_id")[["cpu_peak", "mem_peak", "memory_gb", "mean_minutes"]].mean()
    assert means.T.to_dict("list") == {"100": [0.25, 0.25, 4, 30], "101": [0.5, 0.25, 4, 30]}


def test_openstack(tmp_path):
    (hosts := tmp_path / "hypervisors.csv").write_text(
        '"ID","Hypervisor Hostname","State","vCPUs Used","vCPUs","Memory MB Used","Memory MB"\n'
        '1,"cmp1.example","up",2,48,4608,131072\n2,"cmp2.example","down",0,48,512,131072\n'
    )
    server = {"ID": "0a", "Name": "web", "Status": "ACTIVE", "Task State": None, "Power State": 1}
    server |= {"Networks": {"net": ["192.0.2.9"]}, "Host": "cmp1.example", "vcpus": 2, "memory_gb": 4}
    (servers := tmp_path / "servers.json").write_text(json.dumps([server]))
    assert allocation(servers, hosts) == {
        "cmp1.example": ["", "up", 24, 2, 128, 1, 2, 4],
        "cmp2.example": ["", "down", 24, 2, 128, 0, 0, 0],
    }


@pytest.mark.parametrize("metric", ["vmware_vm_cpu_usage_average", "recorded:usage"])
def test_hundredths_of_a_percent_are_read_or_named(tmp_path, metric):
    series = [
        {
            "metric": {"__name__": metric, "vm": f"app-{vm}"},
            "values": [[START + 3600 * hour, value] for hour in range(24)],
        }
        for vm, value in enumerate([*["190"] * 9, "3900"])
    ]
    (path := tmp_path / "answer.json").write_text(
        json.dumps({"status": "success", "data": {"resultType": "matrix", "result": series}})
    )
    with pytest.raises(protorail_jax.InputError, match="--cpu_unit=hundredths"):
        protorail_jax.ingest(path, default_vcpus=4, cpu_unit="percent")
    rows = protorail_jax.ingest(path, default_vcpus=4, cpu_unit="hundredths" if ":" in metric else None)
    np.testing.assert_allclose(rows["cpu_peak"].unique(), [0.019, 0.39], rtol=1e-6)


def test_openstacks_script_gives_nova_the_name_of_the_compute_service(tmp_path):
    """The listing has the hypervisor cmp1.example, where Nova takes only cmp1."""
    (tmp_path / "openstack").write_text("""#!/bin/bash
case "$*" in
*ATTR:host*) cat where ;;
*task_state*) echo None ;;
*"-c status"*) echo ACTIVE ;;
*"migrate --live-migration --host=cmp2 --"*) echo cmp2 > where ;;
*"list --all-projects --host=cmp1 -f"*) ;;
*) exit 1 ;;
esac""")
    (tmp_path / "openstack").chmod(0o755)
    (tmp_path / "where").write_text("cmp1")
    moves = pd.DataFrame(
        [{"step": 1, "vm_id": "web", "from_host": "cmp1.example", "to_host": "cmp2.example"}]
    )
    vm = {
        "name": "web",
        "unique_id": "0a",
        "shrunk": False,
        "role": "",
        "host": "cmp1.example",
        "planned_host": "cmp2.example",
    }
    hosts = pd.DataFrame([{"host": "cmp1.example", "role": "freed"}])
    tables = (table.assign(cluster="") for table in (moves, pd.DataFrame([vm], ["web"]), hosts))
    script = scripts.scripts(*tables, "openstack")["openstack.apply.sh"]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "POLL_SECONDS": "0"}
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "where").read_text() == "cmp2\n"
