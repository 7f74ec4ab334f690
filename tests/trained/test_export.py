"""The exported function, loaded where this package is not, against `recommend`."""

import dataclasses
import fnmatch
import json
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.advice.table import Row

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# For each folder: reads the signature, and calls the function on each saved batch.
FRESH = """
import dataclasses
import fnmatch
import json, pathlib, sys
sys.modules["protorail_jax"] = sys.modules["flax"] = None
import jax, numpy as np
for folder in map(pathlib.Path, sys.argv[1:]):
    exported = jax.export.deserialize(bytearray((folder / "model").read_bytes()))
    signature = json.loads((folder / "model.json").read_text())
    assert exported.platforms == ("cpu", "cuda", "tpu")
    for path in list(folder.glob("*.npz")):
        batch = np.load(path)
        arguments = [batch[each["name"]].astype(each["dtype"]) for each in signature["arguments"]]
        np.save(path.with_suffix(".npy"), exported.call(*arguments))
"""
VARIANTS = {
    "summary": ({}, (1, 7)),
    "lstm": ({"encoder": "lstm"}, (7,)),
    "transformer": ({"encoder": "transformer", "level": "service", "new_vm_priors": True}, (7,)),
}


def arguments_of(table):
    """From the tidy table, as docs/outputs.md shows."""
    week = pd.date_range(end=table["timestamp"].max(), periods=168, freq="h")
    series = ("cpu_peak", "vcpus", "mem_peak", "net_kbps")
    batch = {
        name: table.pivot(index="vm_id", columns="timestamp", values=name).reindex(columns=week)
        for name in series
    }
    vms, decided = table.groupby("vm_id"), week[-1] + pd.Timedelta(hours=1)
    codes = pd.factorize(vms["service"].last())[0]
    return batch | {
        "memory_gb": vms["memory_gb"].last(),
        "service": np.where(codes < 0, -1, 1000 - 7 * codes),
        "earlier_hours": vms.size() - batch["cpu_peak"].count(axis=1),
        "hour_of_week": decided.day_of_week * 24 + decided.hour,
    }


@pytest.mark.slow
def test_a_fresh_process_gives_the_rates_of_recommend(table, variant, tmp_path):
    batches = {1: table.query("vm_id == 'vm-03'"), 7: table.query("vm_id < 'vm-07'")}
    expected = {}
    for name, (options, sizes) in VARIANTS.items():
        model = variant(**options)
        pr.export(model, tmp_path / name / "model")
        for size in sizes:
            np.savez(tmp_path / name / f"{size}.npz", **arguments_of(batches[size]))
            expected[tmp_path / name / f"{size}.npy"] = pr.recommend(batches[size], model)["advised_rate"]
    subprocess.run([sys.executable, "-c", FRESH, *(tmp_path / name for name in VARIANTS)], check=True)
    for path, rates in expected.items():
        np.testing.assert_allclose(np.load(path), rates, rtol=0, atol=1e-5)
        assert (rates[-6:] < 1).all()
    assert np.load(tmp_path / "summary" / "7.npy")[0] == 1  # vm-00 is too new
    assert json.loads((tmp_path / "summary" / "model.json").read_text())["caution"] == 1.25


def test_an_export_applies_advice_on_vms_services_and_kinds_within_its_dates(table, model, tmp_path):
    table = table.query("vm_id != 'vm-19'")  # it has left
    plain = pr.recommend(table, model)
    advice = (
        Row("vm-0[12]", -1),
        Row("db", 2),
        Row(plain["prototype"].mode()[0], -0.1),
        Row("vm-04", 2, stop="2025-03-12T05:00:00Z"),  # as the data ends
        Row("vm-06", -2, start="2025-03-12T05:00:00Z"),
    )
    advised = dataclasses.replace(model, advice=advice)
    expected = pr.recommend(table, advised)
    pr.export(advised, tmp_path / "model")
    signature = json.loads((tmp_path / "model.json").read_text())
    named = [
        [fnmatch.fnmatchcase(vm, row["target"]) or service == row["target"] for row in signature["advice"]]
        for vm, service in zip(plain["vm_id"], plain["service"], strict=True)
    ]
    batch = arguments_of(table) | {
        "named": named,
        "hour": pd.Timestamp("2025-03-12T05:00Z").timestamp() // 3600,
    }
    arguments = [np.asarray(batch[each["name"]]).astype(each["dtype"]) for each in signature["arguments"]]
    rates = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes())).call(*arguments)
    np.testing.assert_allclose(rates, expected["advised_rate"], rtol=0, atol=1e-5)
    assert (expected["advised_rate"] != plain["advised_rate"]).sum() > 8
