"""What `recommend` withholds unasked, and what it keeps for the next run."""

import dataclasses
import json
import os
import pathlib
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.cli import main
from protorail_jax.core import files
from protorail_jax.settings import SiteOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HOUR = pd.Timedelta(hours=1)
KUBEVIRT = SiteOptions(period_hours=24, moves_per_day=0, restart_days=7)


def last(table, hours):
    return table["timestamp"] > table["timestamp"].max() - hours * HOUR


def causes(rates):
    return set(rates["unsafe"].fillna("")[0].split())


@pytest.fixture
def run(fresh, recent, protorail, tmp_path):
    """`recommend` for KubeVirt into out/, with a model that fits it unless another `site` is given."""

    def run(table=fresh, site=KUBEVIRT, **flags):
        table.to_parquet(tmp_path / "fleet.parquet")
        pr.save_checkpoint(dataclasses.replace(recent, site=site), tmp_path / "checkpoint")
        given = {"format": "kubevirt", "out": tmp_path / "out" / "cpu.yaml"} | flags
        return protorail("recommend", data=tmp_path / "fleet.parquet", checkpoint=tmp_path, **given)

    return run


def test_a_withheld_run_leaves_no_patch_and_keeps_the_way_back_and_the_rates_in_force(run, fresh, tmp_path):
    out, previous = tmp_path / "out", tmp_path / "out" / "cpu.rates.csv"
    assert run(fresh[~last(fresh, 24)], min_rate=0.9)[0] == 0
    rollback = (out / "cpu.rollback.sh").read_bytes()
    for _ in range(2):
        status, _, error = run(fresh[~last(fresh, 12)], previous=previous, pinned="nobody", min_rate=1)
        assert status == 3 and "--allow=unmatched_pin" in error
        assert {each.name for each in out.iterdir()} == {
            "cpu.rates.csv",
            "cpu.in_force.csv",
            "cpu.rollback.sh",
        }
        assert causes(pd.read_csv(previous)) == {"unmatched_pin"}
        assert (out / "cpu.rollback.sh").read_bytes() == rollback
    assert run(previous=previous, pinned="nobody", allow="unmatched_pin")[0] == 0
    assert pd.read_csv(previous, index_col="vm_id")["rate"]["vm-01"] == pytest.approx(0.9 * 0.8)  # one step
    assert (out / "cpu.apply.sh").exists() and not (out / "cpu.in_force.csv").exists()


def test_a_table_is_written_and_names_its_cause(run, fresh, tmp_path):
    old = fresh.assign(timestamp=fresh["timestamp"] - 80 * HOUR)
    status, _, error = run(old, format="json", out=tmp_path / "rates.json")
    assert status == 3 and "unsafe to apply: stale_data" in error
    assert json.loads((tmp_path / "rates.json").read_text())["unsafe"] == ["stale_data"]


def test_the_api_warns_and_withholds(table, model, tmp_path):
    with pytest.warns(match="Withheld the files for openstack"):
        rates = pr.recommend(table, model, format="openstack", out=tmp_path / "ratios.sh")
    assert len(rates) == 19 and [each.name for each in tmp_path.iterdir()] == ["ratios.rates.csv"]


@pytest.mark.parametrize("hours", [30, 72])
def test_silent_vms_and_flat_lines_are_causes(hours, fresh, recent):
    quarter, use = fresh["vm_id"].between("vm-04", "vm-08") & last(fresh, hours), fresh["cpu_peak"]
    assert causes(pr.recommend(fresh, recent)) == set()
    assert causes(pr.recommend(fresh[~quarter], recent)) == {"missing_vms"}
    for broken in (use.mask(last(fresh, hours), 0), use.mask(quarter, 0), use.mask(last(fresh, hours), 0.3)):
        assert "stale_data" in causes(pr.recommend(fresh.assign(cpu_peak=broken), recent))
    always_idle = use.mask(fresh["vm_id"].between("vm-04", "vm-08"), 0)
    assert "stale_data" not in causes(pr.recommend(fresh.assign(cpu_peak=always_idle), recent))


@pytest.mark.parametrize(
    ("form", "change", "fits"),
    [
        ("kubevirt", {"restart_days": 0}, False),
        ("kubevirt", {"restart_days": 2, "period_hours": 168}, True),
        ("kubernetes", {"restart_days": 0}, True),
        ("kubernetes", {"period_hours": 1}, False),
        ("kubernetes", {"moves_per_day": 0.05}, False),
        ("kubernetes", {"placement": "repack"}, False),
    ],
)
def test_a_model_of_kinder_terms_gives_no_platform_file(form, change, fits, run, tmp_path):
    status, _, error = run(site=dataclasses.replace(KUBEVIRT, **change), format=form)
    assert (status, (tmp_path / "out" / "cpu.yaml").exists()) == ((0, True) if fits else (3, False))
    assert (f"--platform={form}" in error) != fits


def test_the_printed_command_has_the_flags_of_the_model(fresh, variant):
    old = pathlib.Path(__file__).parents[1] / "released" / "train"
    for model, ending in (variant(encoder="lstm"), "--encoder=lstm"), (old, "--steps=100"):
        with pytest.warns(UserWarning, match=f"protorail train .* {ending} ") as said:
            pr.recommend(fresh, model, format="kubevirt")
        assert not any("Encoder" in str(each.message) for each in said)


@pytest.mark.slow
def test_the_printed_command_trains_a_model_that_fits(fresh, protorail, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fresh.to_parquet("fleet.parquet")
    assert protorail("train", data="fleet.parquet", policy="vpa", host_cores=32, out="runs/model")[0] == 0
    flags = {"data": "fleet.parquet", "checkpoint": "runs/model", "format": "kubevirt", "out": "cpu.yaml"}
    status, _, error = protorail("recommend", **flags)
    assert status == 3
    main.main(main.parse(shlex.split(re.search("protorail train .*", error)[0])))
    assert pr.load_checkpoint("runs/model").site == dataclasses.replace(KUBEVIRT, host_cores=32)
    assert protorail("recommend", **flags)[0] == 0
    # Who names the platform may say how theirs differs, also with a value that is the default.
    own = {"data": "fleet.parquet", "policy": "vpa", "platform": "kubevirt", "moves_per_day": 0.05}
    assert protorail("train", **own, out="runs/model")[0] == protorail("recommend", **flags)[0] == 0
    assert pr.load_checkpoint("runs/model").site == dataclasses.replace(KUBEVIRT, moves_per_day=0.05)


def test_a_second_run_on_one_output_is_refused(run, tmp_path):
    with files.claimed_file(tmp_path / "out" / "cpu.rates.csv"):
        status, _, error = run()
        assert status == 2 and "Another run is writing" in error
        assert run(out=tmp_path / "out" / "other.yaml")[0] == 0
    assert not list((tmp_path / "out").glob(".*"))


def test_a_container_that_was_absent_gets_its_size_back(table, model, tmp_path):
    start, own = table["timestamp"].min(), table["vm_id"] == "vm-01"
    hour = (table["timestamp"] - start) // HOUR
    patched = own & (hour >= 100)  # its request is its size in the data
    table = table.assign(vcpus=table["vcpus"].mask(patched, 2))[~(own & hour.between(100, 170))]
    flags = {"format": "kubernetes", "out": tmp_path / "cpu.yaml", "allow": "all"}
    pr.recommend(table[hour[table.index] < 100], model, **flags)
    previous = tmp_path / "cpu.rates.csv"
    for end in (130, 160, 160):
        rates = pr.recommend(table[hour[table.index] < end], model, previous=previous, **flags)
        assert "vm-01" not in set(rates["vm_id"]) and "vm-01" not in flags["out"].read_text()
    rates = pr.recommend(table, model, previous=previous, **flags).set_index("vm_id")
    assert rates["vcpus"]["vm-01"] == 8 and np.isfinite(rates["rate"]).all()


def test_a_retry_does_not_accept_missing_vms(fresh, recent):
    silent = fresh[~(fresh["vm_id"].between("vm-04", "vm-08") & last(fresh, 30))]
    for allow, left in (((), {"missing_vms"}), ("missing_vms", set())):
        first = pr.recommend(silent, recent, allow=allow)
        assert causes(pr.recommend(silent, recent, previous=first)) == left


def test_naming_the_models_own_platform_keeps_its_terms(fresh, recent):
    own = dataclasses.replace(
        recent, site=dataclasses.replace(KUBEVIRT, period_hours=168), platform="kubevirt"
    )
    pd.testing.assert_frame_equal(pr.recommend(fresh, own, platform="kubevirt"), pr.recommend(fresh, own))


def test_an_output_that_is_no_file_is_refused_and_left(run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    status, _, error = run(format="csv", out=pipe)
    assert status == 2 and "a device or a pipe" in error and pipe.is_fifo()
