"""Plans from an estate folder, whose tables the user cannot simply correct."""

import pandas as pd
from estates import cluster, first, hosts_of, roles

import protorail_jax as pr
from protorail_jax.telemetry.collect import folder


def planned(root, given, days_old=0, **flags):
    collected = (pd.Timestamp.now("UTC") - pd.Timedelta(days=days_old)).strftime("%Y-%m-%dT%H:%M:%SZ")
    manifest = folder.Manifest("proxmox", "proxmox://pve", "pve", collected)
    folder.write_inventory(root, manifest, given["hosts"], given["inventory"])
    return pr.plan(given["data"], estate=root, out=root / "plan", **flags)


def test_a_vm_that_cannot_leave_a_drained_host_stays_and_blocks_nothing(tmp_path):
    given = cluster(movable=first("no"), of_hosts={"state": first("maintenance", of=6)})
    plan = planned(tmp_path, given)
    assert (hosts_of(plan)["vm00"], plan.summary["unsafe"], plan.summary["hosts_freed"]) == ("h0", [], 2)
    assert hosts_of(plan)["vm06"] != "h0" and plan.hosts.loc[0, ["keep", "vms_after"]].tolist() == ["yes", 1]
    assert "expect_empty h0" not in (tmp_path / "plan" / "proxmox.apply.sh").read_text()


def test_no_script_migrates_from_a_host_that_is_down(tmp_path):
    planned(tmp_path, cluster(of_hosts={"state": first("down", of=6)}), allow="all")
    steps = [line for line in (tmp_path / "plan" / "proxmox.apply.sh").open() if line.startswith("step ")]
    assert steps and not any("h0" in line for line in steps)


def test_an_old_estate_does_not_overrule_newer_telemetry(tmp_path):
    given = cluster()
    given["data"] = given["data"].merge(given["inventory"].drop(columns="vcpus"))
    plan = planned(tmp_path, given | {"inventory": given["inventory"][1:]}, days_old=90)
    assert roles(plan)[hosts_of(plan)["vm00"]] == "in use" and plan.summary["unsafe"] == ["stale_data"]
