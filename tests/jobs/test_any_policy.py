"""Any policy with per-VM rates is deployed by one rate function, and never loads as another model."""

import dataclasses
import json
import pathlib
import shlex

import jax
import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
PARTS = pathlib.Path(pr.__file__).parents[1] / "examples" / "own_parts.py"
SITE = {"placement": "repack", "host_cores": 32, "risk": 0.02, "control": False, "seeds": 1}


def exported_rates(path, table):
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    hours = pd.date_range(end=table["timestamp"].max(), periods=exported.in_avals[0].shape[1], freq="h")
    series = [
        table.pivot(index="vm_id", columns="timestamp", values=name)
        .reindex(columns=hours)
        .to_numpy(np.float32)
        for name in ("cpu_peak", "vcpus", "mem_peak", "net_kbps")
    ]
    last, decided = table.groupby("vm_id").last(), hours[-1] + pd.Timedelta(hours=1)
    earlier = (table["timestamp"] < hours[0]).groupby(table["vm_id"]).sum()
    facts = np.float32(last["memory_gb"]), np.int32(pd.factorize(last["service"])[0]), np.int32(earlier)
    return pd.Series(
        exported.call(*series, *facts, np.int32(decided.day_of_week * 24 + decided.hour)), last.index
    )


@pytest.mark.parametrize("name", ["vpa", "krr", "static", "bc", "protorail", "ddpg"])
def test_the_backtest_recommend_and_the_export_agree(name, table, tmp_path):
    pr.backtest(table, policies=[name], checkpoint_of=name, steps=20, batch_size=32, out=tmp_path, **SITE)
    placed = pd.read_parquet(tmp_path / "placements.parquet")
    last = placed["timestamp"].max()
    placed, past = (
        placed[placed["timestamp"] == last].set_index("vm_id")["rate"],
        table[table["timestamp"] < last],
    )
    advised = pr.recommend(past, tmp_path).set_index("vm_id")["advised_rate"]
    pr.export(tmp_path, tmp_path / "f")
    assert len(placed) == 19 and (name == "static" or placed.nunique() > 5)
    np.testing.assert_allclose(advised[placed.index], placed, atol=1e-5)
    np.testing.assert_allclose(exported_rates(tmp_path / "f", past)[placed.index], placed, atol=1e-5)


def test_the_verdict_prints_a_command_that_deploys_the_winner(table, protorail, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.to_csv("my fleet.csv", index=False)
    flags = SITE | {
        "risk": 0.2,
        "data": "my fleet.csv",
        "policies": "vpa,none",
        "out": "tested",
    }
    status, shown, _ = protorail("backtest", **flags)
    assert status == 0 and pr.load_checkpoint("tested").name == "vpa"
    _, command, *words = shlex.split(next(line for line in shown.splitlines() if "protorail train" in line))
    assert protorail(command, **dict(word[2:].split("=") for word in words))[0] == 0
    model = pr.load_checkpoint("runs/model")
    assert (model.name, model.site.host_cores, model.risk.risk) == ("vpa", 32, 0.2)
    assert (
        protorail(
            "recommend",
            data="my fleet.csv",
            checkpoint="runs/model",
            format="json",
            out="r.json",
            allow="stale_data",
        )[0]
        == 0
    )
    row = json.loads(pathlib.Path("r.json").read_text())["vms"][1]
    assert row["reason"].startswith("By vpa.") and row["logit"] is None


@pytest.mark.parametrize(("name", "reason"), [("n_sigma", "whole host"), ("oracle", "peak ahead")])
def test_those_that_cannot_be_deployed_say_why(name, reason, protorail, tmp_path):
    for command, flag in (("train", "policy"), ("backtest", "checkpoint_of")):
        status, _, error = protorail(command, **{flag: name}, out=tmp_path / "out")
        assert status == 2 and f"{name} cannot be deployed" in error and reason in error


def test_own_parts_load_only_when_they_are_passed_in_unchanged(table, protorail, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(PARTS.read_text())
    names = {"encoder": "WideEncoder", "head": "NearestHead", "loss": "Huber", "packer": "emptiest_in_memory"}
    parts = {flag: f"{file}:{name}" for flag, name in names.items()}
    model = pr.train(table, steps=20, batch_size=32, out=tmp_path, **parts, **SITE)
    curves = pd.read_csv(tmp_path / "curves.csv")  # 20 steps, and half as many in the refit
    assert list(curves)[:2] == ["seed", "step"] and list(curves["step"]) == list(range(30))
    assert (curves["diversity"] < 0).all() and curves["imitation"].nunique() == 30
    with pytest.raises(pr.InputError, match="trained with your own Huber"):
        pr.load_checkpoint(tmp_path)
    pd.testing.assert_frame_equal(pr.recommend(table, tmp_path, parts=[file]), pr.recommend(table, model))
    assert protorail("export", checkpoint=tmp_path, parts=file, out=tmp_path / "f")[0] == 0

    file.write_text(file.read_text().replace("nn.gelu", "nn.tanh"))  # the same names and shapes
    with pytest.raises(pr.InputError, match=r"gave other rates with .*WideEncoder"):
        pr.load_checkpoint(tmp_path, file)


@dataclasses.dataclass(frozen=True)
class LastHour(pr.Policy):
    spare: float = 0.0

    def rates(self, parameters, history, present):
        return pr.Forecast(base=self.spare, margin=history.cpu[-1])


def test_a_policy_of_ones_own_is_deployed_with_its_settings(table, tmp_path):
    pr.train(table, policy=LastHour(spare=0.125), out=tmp_path, **SITE)
    model = pr.load_checkpoint(tmp_path, [LastHour])
    last = table[table["timestamp"] == table["timestamp"].max()].set_index("vm_id")["cpu_peak"]
    advised = pr.recommend(table, model).set_index("vm_id")["advised_rate"][last.index]
    np.testing.assert_allclose(advised, (0.125 + model.caution.value * last).clip(upper=1), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ({"encoder": f"{PARTS}:Huber"}, "Huber is no Encoder"),
        ({"head": f"{PARTS}:Missing"}, "defines no 'Missing'"),
        ({"packer": f"{PARTS}:Huber"}, "Huber is no Packer"),
        ({"loss": "nowhere.py:Loss"}, "nowhere.py is not a Python file"),
    ],
)
def test_a_wrong_part_gets_one_clear_error(flags, finding, protorail, tmp_path):
    status, _, error = protorail("train", out=tmp_path, synthetic_vms=5, synthetic_days=4, **flags)
    assert (status, error.count("\n")) == (2, 1) and finding in error
