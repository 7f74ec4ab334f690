"""A checkpoint gives back the model, survives a killed save, and explains damage."""

import dataclasses
import json
import pathlib
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.trained import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Stale")


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoint")


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_moved_checkpoint_alone_gives_the_same_recommendation(model, table, copy):
    pd.testing.assert_frame_equal(pr.recommend(table, copy.parent), pr.recommend(table, model))


def test_each_prototype_holds_a_real_week_of_a_real_vm(saved, table):
    prototypes = pr.load_checkpoint(saved).prototypes
    assert [each.name for each in prototypes][:3] == ["P0", "office hours", "P3"]
    for each in prototypes:
        week = pd.date_range(end=each.until, periods=169, freq="h")[:-1]
        real = table[table["vm_id"] == each.vm_id].set_index("timestamp")["cpu_peak"].reindex(week)
        np.testing.assert_allclose(np.array(each.trajectory, float), real, atol=1e-4)
        assert real.count() >= 126


def test_saving_again_leaves_one_state_and_other_files(model, copy):
    (copy / "notes.txt").write_text("mine")
    other = dataclasses.replace(model, caution=model.caution._replace(value=2.0))
    pr.save_checkpoint(other, copy)
    assert pr.load_checkpoint(copy).id == other.id != model.id
    assert len(list(copy.glob("state-*"))) == 1
    assert (copy / "notes.txt").read_text() == "mine"


# Saves new weights over `old` and to `fresh`, and is killed once both states are written but no manifest is.
KILLED_SAVE = """
import dataclasses, os, pathlib, signal, sys, threading
from protorail_jax.trained import checkpoint
old, fresh = sys.argv[1:]
model = checkpoint.load(old)
model = dataclasses.replace(model, parameters=model.parameters | {"weights": 2 * model.parameters["weights"]})
both, replace = threading.Barrier(2), pathlib.Path.replace
def killed(self, target):
    if pathlib.Path(target).name != "manifest.json":
        return replace(self, target)
    if threading.current_thread() is threading.main_thread():
        if pathlib.Path(target).parent != pathlib.Path(old):
            return replace(self, target)
        threading.Thread(target=checkpoint.save, args=(model, fresh)).start()
    both.wait(60)
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.replace = killed
checkpoint.save(model, old)
"""


@pytest.mark.slow
def test_a_killed_save_keeps_the_last_good_checkpoint_and_leaves_no_half_one(model, copy, tmp_path):
    fresh = tmp_path / "fresh"
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, copy, fresh]).returncode == -signal.SIGKILL
    assert len(list(copy.glob("state-*"))) == 2
    assert pr.load_checkpoint(copy).id == model.id
    assert not fresh.exists()
    pr.save_checkpoint(model, copy)
    assert len(list(copy.glob("state-*"))) == 1


def largest_file(folder):
    return max(
        (path for path in folder.glob("state-*/**/*") if path.is_file()), key=lambda p: p.stat().st_size
    )


def flip_a_bit(folder):
    content = bytearray(largest_file(folder).read_bytes())
    content[len(content) // 2] ^= 1
    largest_file(folder).write_bytes(content)


def encoder_in(manifest):
    return manifest["parts"]["policy"]["fields"]["options"]["fields"]["encoder"]["fields"]


DAMAGE = {
    "not a checkpoint": lambda folder: (folder / "manifest.json").unlink(),
    "is not JSON": lambda folder: (folder / "manifest.json").write_text('{"format_version": 1, "sta'),
    "no valid format_version": lambda folder: (folder / "manifest.json").write_text("[]"),
    "format_version 6, newer": lambda folder: edit(folder, lambda m: m.update(format_version=6)),
    "lacks 'caution'": lambda folder: edit(folder, lambda m: m.pop("caution")),
    "caution is out of range": lambda folder: edit(folder, lambda m: m["caution"].update(value=-1)),
    "holds a bad value": lambda folder: edit(folder, lambda m: m["site"].update(host_cores="many")),
    "parts do not fit": lambda folder: edit(folder, lambda m: encoder_in(m).update(width=8)),
    "do not fit the weights": lambda folder: edit(folder, lambda m: encoder_in(m).pop("ignored")),
    "not those of the weights": lambda folder: edit(folder, lambda m: m["prototypes"].pop()),
    "other features": lambda folder: edit(folder, lambda m: m["features"].reverse()),
    "'../elsewhere' is missing": lambda folder: edit(folder, lambda m: m.update(state="../elsewhere")),
    "is missing or": lambda folder: largest_file(folder).unlink(),
    "does not match its checksum": flip_a_bit,
}


@pytest.mark.parametrize("finding", DAMAGE)
def test_damage_gives_one_clear_error_and_writes_nothing(finding, copy, protorail, tmp_path):
    DAMAGE[finding](copy)
    status, _, error = protorail("export", checkpoint=copy, out=tmp_path / "model")
    assert (status, error.count("\n")) == (2, 1)
    assert finding in error and str(copy) in error
    assert not (tmp_path / "model").exists()


def test_damage_is_reported_when_the_folder_is_the_current_one(copy, monkeypatch):
    edit(copy, lambda m: m["site"].update(no_such_option=1))
    monkeypatch.chdir(copy)
    with pytest.raises(pr.InputError, match="is damaged"):
        checkpoint.load(".")


def test_files_made_to_be_shared_name_no_folder_of_this_machine(model, tmp_path):
    pr.save_checkpoint(model, tmp_path / "checkpoint")
    pr.export(tmp_path, tmp_path / "model.jaxexport")
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for folder in (tmp_path, pathlib.Path(pr.__file__).parent):
        assert bytes(folder) not in content


def test_names_stay_text(model, tmp_path):
    name = '"}, ../../x\n\x1b[31m数据库'
    prototypes = tuple(each._replace(name=name, vm_id=name) for each in model.prototypes)
    pr.save_checkpoint(dataclasses.replace(model, prototypes=prototypes), tmp_path / "c")
    assert checkpoint.load(tmp_path / "c").prototypes == prototypes


@pytest.mark.parametrize("version", range(1, 5))
def test_a_checkpoint_of_each_format_still_gives_the_rates_that_it_gave(version, table):
    """Never regenerate them: they stand for users' checkpoints. Each was trained on 12 synthetic VMs."""
    folder = pathlib.Path(__file__).parent / f"format_{version}"
    with pytest.warns(UserWarning):
        rates = pr.recommend(table, folder / "checkpoint")
    then = pd.read_csv(folder / "rates.csv")
    rates["rate"] = rates["advised_rate"]  # sustained use may raise it
    pd.testing.assert_frame_equal(rates[list(then)], then, atol=1e-5, check_dtype=False)
