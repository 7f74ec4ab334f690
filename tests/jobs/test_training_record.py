"""Curves, validation, resuming, and the checkpoints that a study keeps."""

import itertools
import struct
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.baselines.percentile import VPA
from protorail_jax.cli import main
from protorail_jax.evaluation.curves import Curves
from protorail_jax.learning import trainer
from protorail_jax.policy import Task

FLAGS = {"steps": 40, "batch_size": 32, "host_cores": 32, "risk": 0.05}  # 4 chunks, and 2 in the refit
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture
def chunks(monkeypatch):
    """Counts the chunks that are trained, and interrupts the one numbered `fatal`."""
    count, advance = {"done": 0, "fatal": None}, trainer._step_chunk

    def counted(*arguments):
        count["done"] += 1
        if count["done"] == count["fatal"]:
            raise KeyboardInterrupt
        return advance(*arguments)

    monkeypatch.setattr(trainer, "_step_chunk", counted)
    return count


@pytest.fixture(scope="module")
def undisturbed(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    return pr.train(table, out=out, **FLAGS), out


def interrupted(table, out, chunks, **flags):
    chunks.update(done=0, fatal=6)
    with pytest.raises(KeyboardInterrupt):
        pr.train(table, out=out, **FLAGS | flags)
    chunks.update(done=0, fatal=None)


@pytest.mark.parametrize("damaged", [False, True])
def test_an_interrupted_training_resumes_to_the_same_model(table, undisturbed, chunks, tmp_path, damaged):
    interrupted(table, tmp_path, chunks)
    if damaged:
        (path := next((tmp_path / ".unfinished").iterdir())).write_bytes(path.read_bytes()[:-100])
    assert pr.train(table, out=tmp_path, **FLAGS).id == undisturbed[0].id
    assert chunks["done"] == 2 + damaged  # the first, and the one that was interrupted
    assert (tmp_path / "curves.csv").read_text() == (undisturbed[1] / "curves.csv").read_text()
    assert not (tmp_path / ".unfinished").exists()


def test_nothing_is_resumed_from_a_run_with_other_flags(table, undisturbed, chunks, tmp_path):
    interrupted(table, tmp_path, chunks, seed=1)
    assert pr.train(table, out=tmp_path, **FLAGS).id == undisturbed[0].id and chunks["done"] == 6


def study(table, out, *flags):
    out.mkdir()
    table.to_parquet(out / "fleet.parquet")
    config = Path(__file__).resolve().parents[2] / "experiments" / "compare.py"
    given = FLAGS | {"config": config, "data": out / "fleet.parquet", "out": out, "seeds": 2, "seed": 3}
    words = [f"--{flag}={value}" for flag, value in given.items()]
    main.main(main.parse(["protorail", "experiment", *words, "--policies=protorail,n_sigma", *flags]))
    return pd.read_csv(out / "curves.csv")


def test_validation_reads_the_calibration_hours_and_never_the_test(table, tmp_path):
    def busier(first, last):
        hour = (table["timestamp"] - table["timestamp"].min()) // pd.Timedelta(hours=1)
        return table.assign(cpu_peak=table["cpu_peak"].mask(hour.between(first, last), 0.9))

    plain = study(table, tmp_path / "plain")
    fit = plain["step"] < 40
    assert list(plain["validation"].notna()) == list(fit) and set(plain["seed"]) == {3, 4}
    pd.testing.assert_frame_equal(study(busier(144, 191), tmp_path / "test"), plain)
    other = study(busier(120, 143), tmp_path / "calibration")
    assert (other["imitation"] == plain["imitation"])[fit].all()
    assert (other["validation"] > plain["validation"])[fit].all()


def test_a_study_keeps_every_seeds_model_as_a_plain_back_test_trains_it(table, protorail, tmp_path):
    study(table, tmp_path / "study", "--keep_checkpoints")
    kept = tmp_path / "study" / "checkpoints"
    assert [str(path.relative_to(kept)) for path in sorted(kept.glob("*/*"))] == [
        "protorail/seed_3",
        "protorail/seed_4",
    ]
    # `backtest` records and validates nothing.
    pr.backtest(table, policies=["protorail"], seeds=2, seed=4, out=tmp_path / "alone", **FLAGS)
    first, second, alone = map(pr.load_checkpoint, (*sorted(kept.glob("*/*")), tmp_path / "alone"))
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), second.parameters, alone.parameters
    )
    assert second.caution.value == pytest.approx(alone.caution.value) and first.id != second.id
    assert protorail("export", checkpoint=kept / "protorail" / "seed_4", out=tmp_path / "f")[0] == 0


def test_tensorboards_events_hold_the_curves(table, tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    for _ in range(2):
        pr.train(table, out=tmp_path, tensorboard=True, **FLAGS)
    (path,) = (tmp_path / "tensorboard" / "seed_0").iterdir()
    content, read = path.read_bytes(), {}
    while content:  # records of a length, its checksum, an event and its checksum
        (size,) = struct.unpack("<Q", content[:8])
        event, content = event_pb2.Event.FromString(content[12 : 12 + size]), content[16 + size :]
        read |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    curves = pd.read_csv(tmp_path / "curves.csv", index_col="step").drop(columns="seed")
    assert read == pytest.approx(curves.stack().dropna().to_dict())


def test_steps_that_are_undone_leave_the_curves(trace):
    marks = itertools.count()
    curves = Curves(
        VPA, trace.fleet, np.arange(96, 192), Task(), lambda _: (None, np.full((1, 10, 4), next(marks)))
    )
    examples = SimpleNamespace(target=np.zeros(1))
    for first, until in [(0, 10), (10, 20), (20, 30), (10, 15)]:
        curves(trainer.Stretch(None, SimpleNamespace(step=[first]), None, np.array([until]), examples, None))
    assert list(curves.table()["imitation"]) == [0] * 10 + [3] * 5
