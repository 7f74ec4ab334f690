"""Which rows are one VM, and which row of the inventory describes it."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import sheets
from protorail_jax.telemetry.inventory import read_inventory
from protorail_jax.telemetry.load import load, to_table
from protorail_jax.telemetry.options import DataOptions

MONDAY = pd.Timestamp("2025-01-06", tz="UTC")


def vm(name, usage, vcpus, hours=range(6), **labels):
    times = MONDAY + pd.to_timedelta(list(hours), unit="h")
    return pd.DataFrame({"vm_id": name, "timestamp": times, "cpu_peak": usage, "vcpus": vcpus, **labels})


def read(*vms, **flags):
    return load(DataOptions(**flags), pd.concat(vms))


def read_files(folder, files, **flags):
    for name, frame in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        frame.to_csv(folder / name, index=False)
    return load(DataOptions(data=str(folder), **flags))


def core_hours(trace):
    return dict(zip(trace.vm_ids, (trace.fleet.cpu * trace.fleet.vcpus).sum(axis=1).tolist(), strict=True))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.sets(st.tuples(st.sampled_from(["east", "west", "north"]), st.sampled_from("abc")), min_size=1),
    st.sampled_from(["cluster", "host", "file", "folder", "vcenter"]),
    st.integers(0, 2**32 - 1),
)
def test_splitting_a_fleet_with_colliding_names_conserves_vms_and_core_hours(names, by, seed):
    rng = np.random.default_rng(seed)
    spans = {each: range(rng.integers(0, 4), rng.integers(16, 20)) for each in sorted(names)}
    vms = [
        vm(name, rng.random(len(hours)), rng.choice([2, 4]), hours, site=site)
        for (site, name), hours in spans.items()
    ]
    table = pd.concat(vms).sample(frac=1, random_state=seed)
    late = table.timestamp >= MONDAY + pd.Timedelta(hours=10)
    if by == "vcenter":
        stats = {
            "Entity": table.vm_id,
            "Timestamp": table.timestamp,
            "Value": table.cpu_peak * 100,
            "NumCpu": table.vcpus,
        }
        ids = {"EntityId": "VirtualMachine-vm-" + table.vm_id, "Uid": "/VIServer=me@" + table.site + ":443/"}
        files = {"stats.csv": pd.DataFrame(stats | ids | {"MetricId": "cpu.usage.average"})}
    elif by == "file":
        files = {f"{site}.csv": part for site, part in table.groupby("site")}
    elif by == "folder":
        files = {f"{site}/week-{int(week)}.csv": part for (site, week), part in table.groupby(["site", late])}
    else:
        table = table.rename(columns={"site": by})
        files = {"early.csv": table[~late], "late.csv": table[late]}
    with tempfile.TemporaryDirectory() as folder:
        trace, audit = read_files(Path(folder), files)
    expected = sorted((each.cpu_peak * each.vcpus).sum() for each in vms)
    assert sorted(core_hours(trace).values()) == pytest.approx(expected, rel=1e-5)
    assert audit.conflicting_vm_hours == 0
    assert load(DataOptions(), to_table(trace))[0].digest() == trace.digest()


@pytest.mark.parametrize("scope", ["cluster", "host"])
def test_only_the_names_that_collide_get_longer(scope):
    east, west = {scope: "east"}, {scope: "west"}
    vms = vm("web", 0.75, 2, **east), vm("web", 0.125, 16, **west), vm("db", 0.5, 1, **west)
    trace, audit = read(*vms, step_minutes=30)
    assert core_hours(trace) == {"db": 3, "east/web": 9, "west/web": 12}
    assert trace.fleet.fine_cpu[:, 0, 0].tolist() == [0.5, 0.75, 0.125]
    assert "2 VMs share a name" in audit.warnings[0]


@pytest.mark.parametrize("scope", ["cluster", "host"])
def test_a_migration_is_one_vm(scope):
    trace, _ = read(
        vm("web", 0.5, 2, range(4), **{scope: "b"}), vm("web", 0.25, 2, range(3, 8), **{scope: "a"})
    )
    assert core_hours(trace) == {"web": 4 + 2}
    assert set(to_table(trace)[scope]) == {"a"}


def test_exports_that_overlap_or_interleave_are_one_vm(tmp_path):
    whole = vm("web", np.linspace(0.1, 0.9, 96), 2, np.arange(96) / 4)
    cut_short = whole[:49].assign(cpu_peak=np.r_[whole.cpu_peak[:48], 0])
    for name, files in {
        "overlapping": {"1.csv": cut_short, "2.csv": whole[24:]},
        "interleaved": {"1.csv": whole[::2], "2.csv": whole[1::2]},
    }.items():
        (tmp_path / name).mkdir()
        assert read_files(tmp_path / name, files)[0].digest() == read(whole)[0].digest()


@pytest.mark.parametrize("batch_rows", [1000, 6])
def test_conflicting_rows_show_in_the_audit_and_repeated_ones_do_not(batch_rows, monkeypatch):
    monkeypatch.setattr(sheets, "BATCH_ROWS", batch_rows)
    assert read(vm("web", 0.5, 2), vm("web", 0.5, 2))[1].conflicting_vm_hours == 0
    audit = read(vm("web", 0.5, 2), vm("db", 0.5, 2), vm("web", 0.75, 2, [1, 4]))[1]
    assert audit.conflicting_vm_hours == 2
    assert any("Conflicting rows in 2 VM-hours, most for 'web'" in line for line in audit.warnings)


def test_an_inventory_tells_namesakes_apart_by_cluster(tmp_path):
    path = tmp_path / "vms.csv"
    path.write_text("vm_id,cluster,vcpus,host\nweb,west,16,w1\nweb,east,2,e1\n")
    east, west = vm("web", 0.5, None, cluster="east"), vm("web", 0.25, None, cluster="west")
    trace, _ = read(east, west, inventory=str(path))
    assert (core_hours(trace), trace.hosts) == ({"east/web": 6, "west/web": 24}, ("e1", "w1"))
    trace, _ = read(east, inventory=str(path))
    assert core_hours(trace) == {"web": 6}
    assert read_inventory(path, trace=trace).vm_id.tolist() == ["west/web", "web"]
    with pytest.raises(InputError, match=r"lists 'web' twice.*cluster or host"):
        read(vm("web", 0.5, None), inventory=str(path))


def test_one_row_does_not_size_a_namesake_elsewhere(tmp_path):
    (tmp_path / "vms.csv").write_text("vm_id,cluster,vcpus\nweb,east,2\n")
    with pytest.raises(InputError, match="vcpus is unknown for 1 of 2 VMs, such as 'west/web'"):
        read(
            *(vm("web", 0.5, None, cluster=name) for name in ("east", "west")),
            inventory=str(tmp_path / "vms.csv"),
        )


def test_a_column_that_numbers_the_rows_is_no_platforms_id(tmp_path):
    (tmp_path / "vms.csv").write_text("id,name,vcpus\n1,2,8\n2,1,4\n")
    trace, _ = read(vm("1", 0.5, None), vm("2", 0.5, None), inventory=str(tmp_path / "vms.csv"))
    assert trace.fleet.vcpus[:, 0].tolist() == [4, 8]


def test_replicas_survive_the_table_and_become_vms_only_on_request():
    trace, _ = read(vm("api", 0.5, 2, range(3), replicas=[1, 3, 2]), vm("db", 0.5, 4, range(3)))
    assert trace.vm_ids == ("api", "db")
    assert (
        read(to_table(trace))[0].digest()
        == trace.digest()
        != read(to_table(trace).drop(columns="replicas"))[0].digest()
    )
    assert core_hours(trace.by_replica()) == {"api": 3, "api#2": 2, "api#3": 1, "db": 6}


def test_coarse_samples_are_named_as_the_cause():
    trace, audit = read(vm("web", 0.5, 2, range(0, 8 * 24, 2), memory_gb=1))
    assert [warning[:21] for warning in audit.warnings] == ["Samples are 2 h apart"]
    assert "2 h apart" in trace.coarseness() and not read(vm("web", 0.5, 2))[0].coarseness()


def test_the_default_size_obeys_the_limit():
    with pytest.raises(InputError, match="at most 4096"):
        DataOptions(default_vcpus=5000)


@pytest.mark.parametrize("batch_rows", [1000, 6])
def test_namesakes_on_two_hosts_stay_apart_though_no_rows_disagree(batch_rows, monkeypatch):
    monkeypatch.setattr(sheets, "BATCH_ROWS", batch_rows)
    first = vm("web", 0.5, 2, host="a")
    sampled_later = vm("web", 0.25, 2, np.arange(6) + 0.25, host="b")
    assert core_hours(read(first, sampled_later)[0]) == {"a/web": 6, "b/web": 3}
    assert core_hours(read(first, vm("web", 0.5, 16, host="b"))[0]) == {"a/web": 6, "b/web": 48}


def test_a_vm_that_moves_back_and_forth_for_some_hours_is_one_vm():
    home, away = vm("web", 0.5, 2, range(24), host="a"), vm("web", 0.25, 2, range(10, 14), host="b")
    assert core_hours(read(home, away)[0]) == {"web": 24}
    assert core_hours(read(home, away.assign(vcpus=4))[0]) == {"a/web": 24, "b/web": 4}


def test_files_that_interleave_a_name_are_joined_with_a_warning(tmp_path):
    files = {"east.csv": vm("web", 0.5, 2), "west.csv": vm("web", 0.25, 2, np.arange(6) + 0.25)}
    assert any(
        "'web'" in text and "cluster column" in text for text in read_files(tmp_path, files)[1].warnings
    )
    files["west.csv"] = files["east.csv"]
    assert not any("cluster column" in text for text in read_files(tmp_path, files)[1].warnings)


def test_exports_that_overlap_a_move_to_another_cluster_are_one_vm(tmp_path):
    whole = vm("web", np.linspace(0.1, 0.9, 24), 2, range(24))
    files = {"1.csv": whole[:16].assign(cluster="old"), "2.csv": whole[8:].assign(cluster="new")}
    assert core_hours(read_files(tmp_path, files)[0]) == pytest.approx({"web": 24})


def test_a_total_beside_tables_of_vms_is_no_vm(tmp_path):
    files = {"all.csv": vm("", 0.5, 2).drop(columns="vm_id"), "fleet.csv": vm("web", 0.5, 2)}
    trace, audit = read_files(tmp_path, files)
    assert trace.vm_ids == ("web",) and any("all.csv names no VM" in text for text in audit.warnings)


def test_a_vcenters_number_does_not_join_a_vm_of_another_vcenter(tmp_path):
    (tmp_path / "vms.csv").write_text("VM,CPUs,VM ID,VI SDK Server\ndb,2,vm-1,East\nstopped,16,vm-2,East\n")
    stats = {"Timestamp": MONDAY, "Value": 50, "MetricId": "cpu.usage.average", "Entity": ["db", "mail"]}
    ids = {
        "EntityId": ["VirtualMachine-vm-1", "VirtualMachine-vm-2"],
        "Uid": ["/VIServer=me@east:443/", "/VIServer=me@west:443/"],
    }
    with pytest.raises(InputError, match="vcpus is unknown for 1 of 2 VMs, such as 'mail'"):
        read(pd.DataFrame(stats | ids), inventory=str(tmp_path / "vms.csv"))


def test_rows_that_differ_only_in_size_conflict_too():
    assert read(vm("web", 0.5, 2), vm("web", 0.5, 16, hours=[1, 2]))[1].conflicting_vm_hours == 2
