"""The scripts, run against stand-ins for each platform's tool."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from estates import HOSTILE, cluster

import protorail_jax as pr
from protorail_jax.core import files
from protorail_jax.planning.scripts import scripts

# One program for the three tools. It answers in their documented formats, and a migration takes two looks.
TOOL = """
import json, os, sys
tool, words = os.path.basename(sys.argv[0]), sys.argv[1:]
state = json.load(open("state.json"))
hosts, under_way = state["hosts"], state["under_way"]
def start(vm, to):
    assert not under_way, "the last migration has not ended"
    under_way.extend([vm, to, 2])
def busy():
    if under_way:
        under_way[2] -= 1
        if not under_way[2]:
            hosts[under_way[0]] = hosts[under_way[0]] if under_way[0] == state["fails"] else under_way[1]
            state["failed"] = under_way[0] == state["fails"]
            under_way.clear()
            hosts.update(state["sent_back"] if list(hosts.values())[2] == state["all"][1] else {})
    return bool(under_way)
def flag(name):
    return next(word.split("=", 1)[1] for word in words if word.startswith(name + "="))
if tool == "openstack" and words[3] == "list" and words[5].startswith("--host="):
    print(*(f"uuid {vm}" for vm in hosts if hosts[vm] == flag("--host")), sep="\\n")
elif tool == "openstack" and words[3] == "list":
    print("uuid of " + flag("--instance-name"))
elif tool == "openstack":
    assert not words[-1].startswith("instance-"), "Nova knows no domain by name"
    words[-1] = words[-1].removeprefix("uuid of ")
    assert words[:3] == ["--os-compute-api-version", "2.56", "server"] and words[-2] == "--"
    if words[3] == "migrate":
        assert "--live-migration" in words
        start(words[-1], flag("--host"))
    else:
        task = "migrating" if busy() else None
        fields = {"OS-EXT-STS:task_state": task, "status": "ACTIVE", "OS-EXT-SRV-ATTR:host": hosts[words[-1]]}
        print(fields[words[-3]])
elif tool == "pvesh":
    path, names = words[1].split("/"), list(hosts)
    if words[0] == "create":
        assert hosts[names[int(path[4]) - 100]] == path[2] and words[-2:] == ["--online", "1"]
        start(names[int(path[4]) - 100], flag("--target"))
        print("UPID:a:0001:0002:0003:qmigrate:100:root@pam:")  # it exits with 0, whatever the task does
    elif path[3:4] == ["tasks"]:
        result = {} if busy() else {"exitstatus": "migration aborted" if state["failed"] else "OK"}
        print(json.dumps({"status": "stopped" if result else "running"} | result))
    elif path[-1] == "config":
        print("{}")
    else:
        busy()
        guest = lambda at: {"id": f"qemu/{100 + at}", "vmid": 100 + at, "status": "running", "type": "qemu"}
        rows = [guest(at) | {"name": name, "node": hosts[name]} for at, name in enumerate(names)]
        print(json.dumps(rows, ensure_ascii=False))
elif words[:3] == ["get", "vmi", "--all-namespaces"]:
    print(*(f"{node} {vm}" for vm, node in hosts.items()), sep="\\n")
elif words[:2] == ["get", "node"]:
    print(words[2])
elif words[1] == "create":
    spec = json.load(sys.stdin)["spec"]
    start(flag("--namespace") + "/" + spec["vmiName"], spec["addedNodeSelector"]["kubernetes.io/hostname"])
    print("virtualmachineinstancemigration.kubevirt.io/protorail-x")
elif words[2] == "vmi":
    print(hosts[flag("--namespace") + "/" + words[3]])
else:
    print("Running" if busy() else "Failed" if state["failed"] else "Succeeded")
json.dump(state, open("state.json", "w"))
"""
POWERCLI = """
New-Module -Name VMware.VimAutomation.Core {
    $state = Get-Content state.json -Raw | ConvertFrom-Json -AsHashtable
    function Get-VM($Id) {
        $names = @($state.hosts.Keys)
        0..($names.Count - 1) | ForEach-Object {
            $on = @{Name = $state.hosts[$names[$_]]}
            @{Name = $names[$_]; Id = "VirtualMachine-vm-$_"; Uid = $_; VMHost = $on}
        } | Where-Object { -not $Id -or $_.Id -eq $Id }
    }
    function Get-VMHost { $state.all | ForEach-Object { @{Name = $_} } }
    function Move-VM {
        [CmdletBinding(SupportsShouldProcess)] param($VM, $Destination)
        if ($VM.Name -ceq $state.fails) { Write-Error "vMotion failed"; return }
        $state.hosts[$VM.Name] = $Destination.Name
        $back = if ($VM.Uid -eq 2) { $state.sent_back.Keys }
        $back | Where-Object { $_ } | ForEach-Object { $state.hosts[$_] = $state.sent_back[$_] }
        $state | ConvertTo-Json | Set-Content state.json
        Get-VM -Id $VM.Id
    }
} | Import-Module
& $args[0]
"""


def run(folder, script, state):
    """Runs a script against the stand-ins. Returns its exit code, the VMs' hosts and its complaints."""
    (folder / "powercli.ps1").write_text(POWERCLI)
    for tool in ("openstack", "pvesh", "kubectl"):
        (folder / tool).write_text(f"#!{sys.executable} -IS\n{TOOL}")
        (folder / tool).chmod(0o755)
    (folder / "state.json").write_text(json.dumps({"under_way": [], "fails": None, "sent_back": {}} | state))
    shell = ["pwsh", "-NoProfile", "-File", "powercli.ps1"] if script.endswith(".ps1") else ["bash"]
    quick = {"PATH": f"{folder}:{os.environ['PATH']}", "POLL_SECONDS": "0", "MOST_POLLS": "4"}
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    done = subprocess.run(
        [*shell, f"./{script}"], cwd=folder, env=os.environ | quick | quiet, capture_output=True, text=True
    )
    return (
        done.returncode,
        list(json.loads((folder / "state.json").read_text())["hosts"].values()),
        done.stderr,
    )


@pytest.mark.parametrize("platform", ["openstack", "proxmox", "kubevirt", "vsphere"])
def test_scripts_wait_stop_at_a_failure_go_on_check_and_roll_back(platform, tmp_path):
    needed = {"vsphere": "pwsh", "proxmox": "perl"}.get(platform, "bash")
    if not shutil.which(needed):
        pytest.skip(f"{needed} is not on the PATH")
    vms = ["shop/a", "shop/b", "lab/c.1"] if platform == "kubevirt" else HOSTILE
    vms = ["instance-0000002a", *vms[:2]] if platform == "openstack" else vms
    a, b, c = hosts = ["a", "b", "c $(touch pwned)'" if platform in ("openstack", "vsphere") else "c"]
    steps = [(1, vms[0], a, b), (2, vms[1], a, c), (3, vms[0], b, c), (4, vms[2], a, b)]
    moves = pd.DataFrame(steps, columns=["step", "vm_id", "from_host", "to_host"]).assign(cluster="")
    table = pd.DataFrame({"name": vms, "host": a, "planned_host": [c, c, b]}, vms).assign(
        unique_id="", role="", cluster="", shrunk=False
    )
    roles = pd.DataFrame({"host": hosts, "role": ["freed", "in use", "in use"], "cluster": ""})
    for name, text in scripts(moves, table, roles, platform).items():
        (tmp_path / name).write_text(text, encoding="utf-8")

    def after(action, homes, **state):
        state |= {"hosts": dict(zip([*vms, "lab/stray"], homes, strict=False)), "all": hosts}
        return run(tmp_path, f"{platform}.{action}.{'ps1' if platform == 'vsphere' else 'sh'}", state)

    code, homes, complaint = after("apply", [a, a, a], fails=vms[1])
    assert (code, homes) == (1, [b, a, a]) and "in time" not in complaint
    assert after("apply", [b, a, a])[:2] == (0, [c, c, b])
    assert after("rollback", [c, c, a])[:2] == (0, [a, a, a])
    assert after("apply", [a, b, a])[:2] == (1, [b, b, a])  # a VM is not where the plan has it
    code, _, complaint = after("apply", [c, c, a], sent_back={vms[0]: b})  # as HA's failback does
    assert code == 1 and "is on b" in complaint
    code, _, complaint = after("apply", [c, c, b, a])
    assert code == 1 and "lab/stray" in complaint
    assert not (tmp_path / "pwned").exists()


@pytest.mark.skipif(not shutil.which("perl"), reason="perl is not on the PATH")
def test_the_last_checks_cover_a_drained_host_and_say_what_they_did_not_find(tmp_path):
    hosts = {"host": ["H0", "H1", "H2", "H3"], "state": ["maintenance", "up", "up", "up"]}
    given = cluster(vms=8, hosts=4, memory_gb=20, role=["agent", *[""] * 7], of_hosts=hosts)
    plan = pr.plan(**given, out=tmp_path, format="proxmox")
    homes = dict(given["inventory"][["vm_id", "host"]].to_numpy())

    def after(homes):
        return run(tmp_path, "proxmox.apply.sh", {"hosts": homes, "all": ["", ""]})

    code, now, _ = after(homes)
    assert code == 0 and now[4] == plan.moves["to_host"][0].lower()  # as the platform spells it
    code, _, complaint = after(homes | {"vm00-clone": "h0"})
    assert code == 1 and "H0 still has qemu/108 vm00-clone" in complaint
    del homes["vm07"]
    code, _, complaint = after(homes)
    assert code == 0 and "Not checked: vm07" in complaint


@pytest.mark.skipif(not shutil.which("perl"), reason="perl is not on the PATH")
def test_each_cluster_has_a_script_that_runs_on_it_alone(tmp_path):
    given = cluster(memory_gb=1, of_hosts={"cluster": ["East", "../east"] * 3})
    plan = pr.plan(**given, out=tmp_path)
    assert {path.name for path in tmp_path.glob("proxmox*apply*")} == {
        "proxmox.east.apply.sh",
        "proxmox._east.apply.sh",
    }
    assert (tmp_path / "vsphere.apply.ps1").exists()  # one connection reaches both
    for label, own in (("east", np.s_[::2]), ("_east", np.s_[1::2])):
        state = {"hosts": dict(given["inventory"][["vm_id", "host"]].to_numpy()[own]), "all": ["", ""]}
        assert run(tmp_path, f"proxmox.{label}.apply.sh", state)[:2] == (0, list(plan.placement["host"][own]))


def test_a_new_plan_keeps_the_last_rollback_and_two_runs_do_not_mix(tmp_path):
    given = cluster()
    plan = pr.plan(**given, out=tmp_path, format="proxmox")
    rollback = (tmp_path / "proxmox.rollback.sh").read_text()
    pr.plan(**given, out=tmp_path, format="proxmox")
    assert not (tmp_path / "earlier").exists()  # the same plan again

    given["inventory"]["host"] = plan.placement["host"]
    with files.claimed(tmp_path), pytest.raises(pr.InputError, match="Another run is writing"):
        pr.plan(**given, out=tmp_path)
    for _ in range(2):
        assert pr.plan(**given, out=tmp_path).moves.empty
    assert [(path.name, path.read_text()) for path in tmp_path.rglob("*.sh")] == [
        ("proxmox.rollback.sh", rollback)
    ]
    assert len(pd.read_csv(next(tmp_path.glob("earlier/*/moves.csv")))) == len(plan.moves)
