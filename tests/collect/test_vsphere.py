"""`collect` against VMware's simulator of vCenter."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from platform_servers import Relay, administered, built_simulator, contents, serving, simulator, tables_of

import protorail_jax
from protorail_jax.core import files

vim = pytest.importorskip("pyVmomi").vim
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
HOSTS = [f"DC0_C0_H{number}" for number in range(4)]
VMS = [f"DC0_C0_RP0_VM{number}" for number in range(8)]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return built_simulator(tmp_path_factory.mktemp("vcsim"))


@pytest.fixture
def vcenter(program, certificate, tmp_path):
    with (
        simulator(program) as address,
        administered(address) as (content, named),
        serving(Relay(int(address.split(":")[1]), certificate, to_tls=True)) as relay,
    ):
        run = {"source": f"vsphere://{relay.address}", "out": tmp_path / "estate", "ca_file": certificate}
        yield SimpleNamespace(
            run=run,
            out=run["out"],
            relay=relay,
            hosts=named(vim.HostSystem),
            vms=named(vim.VirtualMachine),
            named=named,
            set=lambda key, value: content.setting.UpdateOptions(
                [vim.option.OptionValue(key=key, value=value)]
            ),
        )


def calls(relay):
    names = re.findall(rb"<soapenv:Body><(\w+)", relay.requests)
    return pd.Series([name.decode() for name in names]).value_counts().to_dict()


def test_a_plan_that_is_applied_leaves_nothing_to_move(program, tmp_path):
    """From the command line, against the simulator as VMware ships it."""

    def command(*words):
        return subprocess.run([sys.executable, "-m", "launch", *words], capture_output=True, text=True)

    estate, goal = tmp_path / "estate", {"risk": 0.05, "failover_risk": 0.05, "allow": "coarse_samples"}
    with (
        simulator(program, "-plain", "-hosts=6", "-vms=6", "-alone=0") as address,
        administered(address) as (_, named),
    ):
        hosts, vms = named(vim.HostSystem), named(vim.VirtualMachine)
        for vm, host in zip(vms.values(), hosts.values(), strict=True):
            vm.RelocateVM_Task(vim.vm.RelocateSpec(host=host))
        assert (
            command("collect", f"--source=vsphere://{address}", "--insecure", f"--out={estate}").returncode
            == 0
        )
        first = command("plan", f"--estate={estate}", "--risk=0.05", f"--out={tmp_path / 'first'}")
        assert first.returncode == 3 and "--allow=coarse_samples." in first.stderr
        assert "count 15% to 30% higher" in first.stderr
        plan = protorail_jax.plan(estate=estate, out=tmp_path / "first", **goal)
        assert plan.summary["data"]["step_minutes"] == 5 and plan.summary["goal_met"]
        scripts = {path.name for path in (tmp_path / "first").glob("*.*.*")}
        assert scripts == {"vsphere.apply.ps1", "vsphere.rollback.ps1"}
        for move in plan.moves.itertuples():
            assert vms[move.vm_id].runtime.host.name == move.from_host
            task = vms[move.vm_id].RelocateVM_Task(vim.vm.RelocateSpec(host=hosts[move.to_host]))
            assert task.info.state == "success"
        freed = set(plan.hosts["host"][plan.hosts["role"] == "freed"])
        assert len(plan.moves) and freed and freed.isdisjoint(vm.runtime.host.name for vm in vms.values())
        protorail_jax.collect(f"vsphere://{address}", estate, insecure=True)
    again = protorail_jax.plan(estate=estate, **goal)
    assert again.moves.empty and again.summary["unsafe"] == ["coarse_samples"]
    assert again.placement.equals(plan.placement)


def test_it_reads_sizes_states_and_rules_and_only_reads(vcenter):
    hosts, vms = [vcenter.hosts[name] for name in HOSTS], [vcenter.vms[name] for name in VMS]
    for vm in vms:
        vm.RelocateVM_Task(vim.vm.RelocateSpec(host=hosts[0]))
    rules = [
        vim.cluster.AntiAffinityRuleSpec(name="db, a;b", enabled=True, vm=vms[:2]),
        vim.cluster.AffinityRuleSpec(name="off", enabled=False, vm=vms[:2]),
        vim.cluster.AffinityRuleSpec(name="pair", enabled=True, vm=vms[2:4]),
        *(
            vim.cluster.VmHostRuleInfo(
                name=side, enabled=True, mandatory=True, vmGroupName="licensed", **{side: group}
            )
            for side, group in (("affineHostGroupName", "left"), ("antiAffineHostGroupName", "first"))
        ),
    ]
    groups = [
        vim.cluster.VmGroup(name="licensed", vm=vms[:1]),
        vim.cluster.HostGroup(name="left", host=hosts[:3]),
        vim.cluster.HostGroup(name="first", host=hosts[:1]),
    ]
    pinned = vim.cluster.DrsVmConfigInfo(key=vms[4], enabled=False)
    spec = vim.cluster.ConfigSpecEx(
        rulesSpec=[vim.cluster.RuleSpec(operation="add", info=rule) for rule in rules],
        groupSpec=[vim.cluster.GroupSpec(operation="add", info=group) for group in groups],
        drsVmConfigSpec=[vim.cluster.DrsVmConfigSpec(operation="add", info=pinned)],
    )
    hosts[0].parent.ReconfigureComputeResource_Task(spec, modify=True)
    hosts[3].EnterMaintenanceMode_Task(timeout=0)
    vms[0].ReconfigVM_Task(vim.vm.ConfigSpec(numCPUs=2, memoryMB=2048))
    agent = vim.ext.ManagedByInfo(extensionKey="com.vmware.vim.eam", type="cluster-agent")
    vms[5].ReconfigVM_Task(vim.vm.ConfigSpec(managedBy=agent))
    vms[6].PowerOffVM_Task()
    vms[6].MarkAsTemplate()
    card = vim.vm.device.VirtualDeviceSpec(
        operation="add", device=vim.vm.device.VirtualPCIPassthrough(key=-1)
    )
    vms[7].ReconfigVM_Task(vim.vm.ConfigSpec(deviceChange=[card]))
    vms[3].Rename_Task("=a%2fb")

    protorail_jax.collect(**vcenter.run)

    host_rows, vm_rows, _ = tables_of(vcenter.out)
    hardware = hosts[0].summary.hardware
    sizes = host_rows.loc[HOSTS[0], ["cores", "core_mhz", "memory_gb"]].astype(float)
    assert list(sizes) == pytest.approx(
        [hardware.numCpuCores, hardware.cpuMhz, hardware.memorySize / 2**30], 1e-4
    )
    assert list(host_rows["state"]) == ["up", "up", "up", "maintenance", "up"]
    assert list(host_rows["cluster"]) == [*["DC0_C0"] * 4, ""] and set(host_rows["datacenter"]) == {"DC0"}
    rows = vm_rows.reset_index().set_index("unique_id").loc[[vm._moId for vm in vms]]
    assert list(rows["vm_id"][2:4]) == [VMS[2], "'=a/b"]
    assert list(rows.iloc[0][["vcpus", "memory_gb", "host"]]) == ["2", "2", HOSTS[0]]
    assert list(rows["anti_affinity"][:3]) == [*["DC0/DC0_C0/db%2C a%3Bb"] * 2, ""]
    assert list(rows["affinity"][:5]) == ["", "", *["DC0/DC0_C0/pair"] * 2, ""]
    assert list(rows["role"][4:]) == ["", "agent", "template", ""]
    assert list(rows["movable"] == "no") == [False] * 4 + [True, False, False, True]
    assert list(rows["allowed_hosts"] != "") == [True] + [False] * 7
    assert list(host_rows.index[host_rows["groups"] == rows["allowed_hosts"].iloc[0]]) == HOSTS[1:3]
    reads = "Retrieve|Continue|Fetch|Query|Login|Logout|CurrentTime|HasPrivilege|CreateContainerView"
    assert [name for name in calls(vcenter.relay) if not re.match(reads, name)] == []
    assert not any(b"horse" in (content or b"") for content in contents(vcenter.out).values())


def test_a_vm_may_run_only_where_its_datastores_are(vcenter, tmp_path):
    host, vm = vcenter.hosts[HOSTS[1]], vcenter.vms[VMS[0]]
    local = host.configManager.datastoreSystem.CreateLocalDatastore("local", str(tmp_path))
    vm.RelocateVM_Task(vim.vm.RelocateSpec(host=host, datastore=local))
    protorail_jax.collect(**vcenter.run)
    hosts, vms, _ = tables_of(vcenter.out)
    assert list(vms.index[vms["allowed_hosts"] != ""]) == [VMS[0]]
    assert list(hosts.index[hosts["groups"] == vms.loc[VMS[0], "allowed_hosts"]]) == [HOSTS[1]]

    vcenter.vms[VMS[1]].PowerOffVM_Task()
    vcenter.vms[VMS[1]].Destroy_Task()
    protorail_jax.collect(**vcenter.run)
    plan = protorail_jax.plan(estate=vcenter.out)
    placement = plan.placement.set_index("vm_id")["host"]
    assert placement[VMS[0]] == HOSTS[1] and VMS[1] not in placement
    assert plan.summary["hosts_freed"] == 2
    assert f"No other host can run {VMS[0]!r}" in " ".join(plan.summary["warnings"])


def alter(monkeypatch, change):
    """For what the simulator cannot be set to: `change` edits each object's properties as they are read."""
    from protorail_jax.telemetry.collect.vsphere import VCenter

    def objects(self, read=VCenter._objects):
        for ref, facts in read(self):
            change(ref, facts)
            yield ref, facts

    monkeypatch.setattr(VCenter, "_objects", objects)


@pytest.mark.parametrize("evc_mode", [None, "intel-skylake"])
def test_without_evc_a_running_vm_keeps_its_cpu_model(vcenter, monkeypatch, evc_mode):
    def change(_, facts):
        if facts.get("name") in HOSTS:
            facts["summary.currentEVCModeKey"] = evc_mode
            facts["summary.hardware"].cpuModel = "older" if facts["name"] in HOSTS[:2] else "newer"

    alter(monkeypatch, change)
    vcenter.vms[VMS[0]].RelocateVM_Task(vim.vm.RelocateSpec(host=vcenter.hosts[HOSTS[0]]))
    vcenter.vms[VMS[1]].PowerOffVM_Task()
    protorail_jax.collect(**vcenter.run)
    hosts, vms, _ = tables_of(vcenter.out)
    running, stopped = vms.loc[VMS[:2], "allowed_hosts"]
    assert stopped == "" and set(vms["movable"]) == {"yes"}
    assert running == "" if evc_mode else list(hosts.index[hosts["groups"] == running]) == HOSTS[:2]


def test_a_vm_on_the_own_datastore_of_a_host_that_is_down_stays(vcenter, monkeypatch, tmp_path):
    host = vcenter.hosts[HOSTS[1]]
    local = host.configManager.datastoreSystem.CreateLocalDatastore("local", str(tmp_path))
    vcenter.vms[VMS[0]].RelocateVM_Task(vim.vm.RelocateSpec(host=host, datastore=local))
    vcenter.vms[VMS[1]].RelocateVM_Task(vim.vm.RelocateSpec(host=host))

    def change(ref, facts):
        if ref._moId == host._moId:
            facts["runtime.connectionState"] = "notResponding"
        if ref._moId == local._moId:
            facts["host"] = [
                vim.Datastore.HostMount(key=host, mountInfo=vim.host.MountInfo(accessible=False))
            ]

    alter(monkeypatch, change)
    protorail_jax.collect(**vcenter.run)
    hosts, vms, _ = tables_of(vcenter.out)
    assert list(vms.loc[VMS[:2], "movable"]) == ["no", "yes"]
    assert vms.loc[VMS[0], "tied_by"] == "no host that is up can run it"
    assert list(hosts.index[hosts["groups"] == vms.loc[VMS[0], "allowed_hosts"]]) == [HOSTS[1]]
    placement = protorail_jax.plan(estate=vcenter.out, allow="all").placement.set_index("vm_id")["host"]
    assert placement[VMS[0]] == HOSTS[1]


def test_names_that_differ_only_in_outer_spaces_are_told_apart(vcenter):
    vms = [vcenter.vms[name] for name in VMS[:3]]
    for vm, name in zip(vms, ("app", "app ", " db"), strict=True):
        vm.Rename_Task(name)
    protorail_jax.collect(**vcenter.run)
    planned = set(protorail_jax.plan(estate=vcenter.out).placement["vm_id"])
    assert planned >= {f"app ({vms[0]._moId})", f"app ({vms[1]._moId})", "db"}


def test_the_history_is_the_finest_on_offer_in_batches_within_the_limit(vcenter):
    vcenter.set("config.vpxd.stats.maxQueryMetrics", "18")
    protorail_jax.collect(**vcenter.run)
    assert calls(vcenter.relay)["QueryPerf"] == 3 * 3  # intervals × batches: 16 VMs, 6 at a time
    hosts, _, usage = tables_of(vcenter.out)
    rows = usage[usage["vm_id"] == VMS[0]]
    days_ago = (pd.Timestamp.now("UTC") - rows["timestamp"]) / pd.Timedelta(days=1)
    oldest = days_ago.groupby(rows["sample_minutes"]).max()
    assert oldest.to_dict() == pytest.approx({5: 1, 30: 7, 120: 28}, abs=0.1)
    assert rows["timestamp"].diff().max() == pd.Timedelta(hours=1) and rows["timestamp"].is_unique
    # The simulator's pattern, for 1 vCPU and 32 MiB.
    mhz = rows["cpu_peak"] * float(hosts.loc[HOSTS[0], "core_mhz"])
    np.testing.assert_allclose(mhz, 200 + rows["sample_minutes"], rtol=1e-5)
    assert set(rows["mem_peak"]) == {0.5} and set(rows["mem_active"]) == {0.25}
    assert rows["mean_minutes"].fillna(5).eq(rows["sample_minutes"]).all()
    assert rows["mean_minutes"].min() == 30

    before = contents(vcenter.out / "usage")
    vcenter.relay.cut(None)
    protorail_jax.collect(**vcenter.run)
    assert calls(vcenter.relay).get("QueryPerf", 0) <= 3  # if five minutes have turned meanwhile
    assert sum(contents(vcenter.out / "usage")[name] != content for name, content in before.items()) <= 1


def test_a_later_run_follows_a_renamed_vm_and_keeps_the_users_columns(vcenter):
    protorail_jax.collect(**vcenter.run)
    hosts, vms, before = tables_of(vcenter.out)
    hosts.assign(cost_per_year="4000").to_csv(vcenter.out / "hosts.csv", sep=";")
    vcenter.vms[VMS[0]].PowerOffVM_Task()
    vcenter.vms[VMS[0]].Destroy_Task()
    vcenter.vms[VMS[1]].Rename_Task(VMS[0])
    protorail_jax.collect(**vcenter.run)
    hosts, _, usage = tables_of(vcenter.out)
    gone, renamed = vms.loc[VMS[:2], "unique_id"]
    ids = usage.groupby("unique_id", observed=True)["vm_id"].agg(lambda each: ",".join(set(each)))
    assert (ids[gone], ids[renamed]) == (f"{VMS[0]} ({gone})", VMS[0])
    assert 0 <= len(usage) - len(before) <= 16 and set(hosts["cost_per_year"]) == {"4000"}


def test_each_failure_gives_one_error_and_leaves_the_folder(vcenter, refused, monkeypatch, tmp_path):
    vcenter.relay.cut(b"<QueryPerf")
    refused("connection to vsphere://.* failed", **vcenter.run)
    assert not vcenter.out.exists()
    vcenter.relay.cut(None)
    protorail_jax.collect(**vcenter.run)
    max((vcenter.out / "usage").iterdir()).unlink()  # so that there is history to ask for

    for request in (b"<ContinueRetrieve", b"<QueryPerf"):
        vcenter.relay.cut(request)
        refused("connection to vsphere://.* failed", **vcenter.run)
    vcenter.relay.cut(None)
    refused("certificate .* cannot be verified .* --ca_file", **vcenter.run | {"ca_file": None})
    refused("must name no account", "vsphere://reader:correct horse@vcenter", vcenter.out)
    with files.locked(vcenter.out):
        refused("Another run is writing", **vcenter.run)
    (tmp_path / "vms.csv").write_text("mine")
    refused("would be lost", **vcenter.run | {"out": tmp_path})
    manifest = json.loads((vcenter.out / "estate.json").read_text())
    for change, words in (({"identity": "other"}, "another estate"), ({"format_version": 2}, "has format 2")):
        files.write_json(vcenter.out / "estate.json", manifest | change)
        refused(words, **vcenter.run)
    files.write_json(vcenter.out / "estate.json", manifest)
    vcenter.set("test.unprivileged", "1")
    refused("lacks a privilege. It needs the role Read-only", **vcenter.run)
    monkeypatch.setenv("PROTORAIL_PASSWORD", "wrong horse")
    refused("refuses the login", **vcenter.run)


def test_a_run_that_is_killed_while_it_writes_loses_nothing(vcenter):
    dies = """import os, sys, pathlib, protorail_jax
replace, moved = pathlib.Path.replace, []
pathlib.Path.replace = lambda *paths: os._exit(9) if len(moved) == 10 else moved.append(replace(*paths))
protorail_jax.collect(sys.argv[1], sys.argv[2], insecure=True)"""
    assert subprocess.run([sys.executable, "-c", dies, vcenter.run["source"], vcenter.out]).returncode == 9
    assert 0 < len(list((vcenter.out / "usage").glob("*.parquet"))) < 28
    protorail_jax.collect(**vcenter.run)
    times = tables_of(vcenter.out)[2].groupby("vm_id", observed=True)["timestamp"]
    assert times.diff().max() == pd.Timedelta(hours=1) and times.diff().min() == pd.Timedelta(minutes=5)
    assert len(times) == 16 and (times.max() - times.min()).min() > pd.Timedelta(days=27.9)
