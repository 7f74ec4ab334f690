"""Prototypes as kinds of workload, on a fleet whose kinds are planted."""

import dataclasses
import functools

import estates
import jax
import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.advice.table import Row
from protorail_jax.learning import examples_of, kinds
from protorail_jax.model import signature
from protorail_jax.trained import exporting

HOURS, EACH = 240, 4
FLAGS = {"steps": 60, "batch_size": 128, "risk": 0.05, "host_cores": 16, "prototypes": 6}


def planted_table():
    rng, hour = np.random.default_rng(0), np.arange(HOURS)
    use = {
        "idle": lambda: 0.01 + 0 * hour,
        "office hours": lambda: np.where((hour % 24 >= 9) & (hour % 24 < 17), 0.5, 0.05),
        "nights": lambda: np.where(hour % 24 < 6, 0.6, 0.05),
        "steady": lambda: 0.25 + 0 * hour,
        "bursts together": lambda: np.where(hour % 31 < 4, 0.9, 0.03),
        "saturated": lambda: 0.9 + 0 * hour,
    }
    times = pd.date_range("2026-03-02", periods=HOURS, freq="h", tz="UTC")
    vms = [
        {
            "vm_id": f"{name}-{copy}",
            "service": f"app {index}",
            "cpu_peak": of() * rng.uniform(0.95, 1.05, HOURS),
        }
        for index, (name, of) in enumerate(use.items())
        for copy in range(EACH)
    ]
    return pd.concat([pd.DataFrame(vm | {"timestamp": times, "vcpus": 4}) for vm in vms], ignore_index=True)


TABLE = planted_table()
EARLIER = TABLE[TABLE["timestamp"] < TABLE["timestamp"].max() - pd.Timedelta(hours=30)]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def model():
    return pr.train(TABLE, **FLAGS)


def rates_of(model, table=TABLE):
    return pr.recommend(table, model).set_index("vm_id")


def advice_file(folder, text):
    (folder / "advice.csv").write_text(text)
    return folder / "advice.csv"


def test_a_signature_holds_the_weeks_mean_median_p95_and_peak_hour():
    fleet = pr.load_trace(TABLE).fleet
    points, week = np.asarray(examples_of(fleet).signature[-1]), fleet.cpu[:, -169:-1]
    seen = np.array([signature.behaviour_of(point) for point in points])
    percentiles = np.quantile(week, [0.5, 0.95], axis=1, method="inverted_cdf")
    np.testing.assert_allclose(seen[:, :3], np.c_[week.mean(axis=1), *percentiles], atol=0.005)
    np.testing.assert_allclose(seen[[2 * EACH, 3 * EACH], 4], [2.5, 12.5], atol=0.1)  # nights, office hours


@pytest.mark.parametrize("table", [TABLE, EARLIER], ids=["now", "30 hours earlier"])
def test_each_vm_keeps_its_kind_which_is_named_for_its_behaviour(model, table):
    rates = rates_of(model, table)
    assert list(rates["prototype"]) == [vm_id[:-2] for vm_id in rates.index]
    assert all(each.vm_id[:-2] == each.name for each in model.prototypes)


def test_a_fleet_of_few_distinct_vms_gets_no_empty_kind():
    examples = examples_of(pr.load_trace(TABLE).fleet)
    two = np.resize(np.float32([0.1, 0.3]), examples.signature.shape[::-1][1]).reshape(1, -1, 1)
    centres = kinds.find(
        examples._replace(signature=np.broadcast_to(two, examples.signature.shape)), 6
    ).centres
    np.testing.assert_allclose([*centres.values()], [[0.1] * 5, [0.3] * 5], atol=1e-4)


def test_a_reason_says_how_often_the_vm_peaked_above_its_rate(model):
    week = TABLE[TABLE["timestamp"] > TABLE["timestamp"].max() - pd.Timedelta(hours=168)]
    rates = rates_of(model)
    above = (week["cpu_peak"] > week["vm_id"].map(rates["rate"]) + 1e-6).groupby(week["vm_id"]).sum()
    assert above.any() and not above.all()
    for vm_id, hours in above.items():
        assert (f"above its rate in {hours} hour" if hours else "covers every peak") in rates["reason"][vm_id]


def test_training_from_a_checkpoint_keeps_kinds_and_names(model, tmp_path):
    pr.save_checkpoint(model, tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"name": "nights"', '"name": "backups"'))
    later = pr.train(TABLE.assign(cpu_peak=0.9 * TABLE["cpu_peak"]), checkpoint=tmp_path, **FLAGS)
    assert list(rates_of(later)["prototype"]) == list(
        rates_of(model)["prototype"].replace("nights", "backups")
    )
    before, after = (each.parameters["prototypes"][1:6, 0] for each in (model, later))
    assert (after < before).all()  # the kinds follow their members, which now use less
    with pytest.warns(match="hands on no kinds, since vpa has none"):
        pr.train(TABLE, checkpoint=tmp_path, policy="vpa")


def test_training_from_a_checkpoint_tells_what_is_lost(model, tmp_path):
    pr.save_checkpoint(dataclasses.replace(model, advice=(Row("idle", -1),)), tmp_path / "checkpoint")
    calmer = TABLE.assign(cpu_peak=TABLE["cpu_peak"].mask(TABLE["vm_id"].str.startswith("saturated"), 0.25))
    with pytest.warns(UserWarning) as caught:
        pr.train(calmer, checkpoint=tmp_path, out=tmp_path, **FLAGS)
    told = " ".join(str(each.message) for each in caught)
    assert "not its 1 row of advice" in told
    assert told.count("No VM is of") == 1 and "No VM is of the kind 'saturated'" in told


def test_a_recommended_vote_stays_with_its_vm_when_a_service_shares_a_rate(model):
    model = dataclasses.replace(model, risk=dataclasses.replace(model.risk, level="service"))
    advised = rates_of(dataclasses.replace(model, advice=(Row("steady-1", -0.25),)))
    gain = advised["advised_rate"] - rates_of(model)["advised_rate"]
    np.testing.assert_allclose(gain, (gain.index == "steady-1") * (1 - np.exp(-0.25)), atol=1e-5)
    assert "It needs" in advised["reason"]["steady-1"]


def test_advice_moves_its_targets_and_leaves_the_rest(model, tmp_path):
    text = "target,vote,from,until\nidle-1,-1,,\nnights,down,,\napp 3,1,,\nidle-2,-2,2026-03-12,2026-03-12\n"
    pr.train(TABLE, advice=advice_file(tmp_path, text), out=tmp_path, **FLAGS)
    plain, advised = rates_of(model)["advised_rate"], rates_of(tmp_path)["advised_rate"]
    learned, up = (plain.index.str.startswith(kind) for kind in ("nights", "steady"))
    assert advised["idle-1"] > 0.63 and advised["idle-2"] > 0.86
    assert (advised[learned] > 1.05 * plain[learned]).all() and not rates_of(tmp_path)["vote"][learned].any()
    assert "has learned a vote of -1" in rates_of(tmp_path)["reason"]["nights-0"]
    assert (advised[up] < 0.8 * plain[up]).all()
    assert rates_of(tmp_path, EARLIER)["advised_rate"]["idle-2"] < 0.5  # before its day
    with pytest.warns(UserWarning, match="'idle-1', which is no VM"):
        rates_of(tmp_path, TABLE[TABLE["vm_id"] != "idle-1"].replace({"vm_id": {"idle-1": "other"}}))


def test_advice_for_days_to_come_changes_nothing_else(model, tmp_path):
    advised = pr.train(
        TABLE, advice=advice_file(tmp_path, "target,vote,from\nidle-*,-1,2026-03-12\n"), **FLAGS
    )
    jax.tree.map(np.testing.assert_array_equal, advised.parameters, model.parameters)
    gain = rates_of(advised)["advised_rate"] - rates_of(model)["advised_rate"]
    np.testing.assert_allclose(gain, gain.index.str.startswith("idle") * (1 - np.exp(-1)), atol=0.011)


def test_a_learned_vote_counts_once_reaches_a_vm_that_joins_its_kind_and_leaves_the_caution(model, tmp_path):
    advised = pr.train(TABLE, advice=advice_file(tmp_path, "target,vote\nsteady,-1\n"), **FLAGS)
    assert advised.caution == model.caution
    joined = TABLE.assign(cpu_peak=TABLE["cpu_peak"].mask(TABLE["vm_id"] == "idle-0", 0.25))
    plain, now, without_its_table = (
        rates_of(each, joined)["advised_rate"]
        for each in (model, advised, dataclasses.replace(advised, advice=()))
    )
    assert now["idle-0"] > 1.05 * plain["idle-0"] and now.equals(without_its_table)

    cpu = joined.pivot(index="vm_id", columns="timestamp", values="cpu_peak").to_numpy(np.float32)[:, -168:]
    none, service = 0 * cpu, TABLE.groupby("vm_id")["service"].first().factorize()[0]
    usage = cpu, none + 4, none, none, none[:, 0], service, 0 * service + HOURS - 168, HOURS % 168
    exported = jax.jit(functools.partial(exporting.rates, advised))(*usage, none[:, :1] > 0, 0)
    np.testing.assert_allclose(exported, now.sort_index(), atol=1e-4)


def test_a_reason_names_the_kind_whose_curve_set_the_rate(model):
    rates = rates_of(model).query("guardrail == ''")
    terms = rates.filter(like="contribution_").to_numpy()
    own = terms[np.arange(len(rates)), rates["prototype_slot"]]
    np.testing.assert_allclose(own + rates["bias"], rates["logit"], atol=0.01)
    for vm in rates.itertuples():
        learned = 1 / (1 + np.exp(-vm.logit))
        assert (
            f"whose curve weighs 100% in the model's {learned:.1%}; caution is {vm.caution:.2f}" in vm.reason
        )
        assert vm.advised_rate == pytest.approx(min(learned * vm.caution, 1), abs=1e-4)


def test_a_reason_does_not_take_a_vote_on_a_service_for_one_on_the_kind_of_that_name(model):
    table = TABLE.replace({"service": {"app 0": "nights"}})
    reason = rates_of(dataclasses.replace(model, advice=(Row("nights", -1),)), table)["reason"]
    assert "after a vote of -1" in reason["idle-0"] and "vote" not in reason["nights-0"]


def test_a_plan_warns_that_it_leaves_out_the_advice_of_its_checkpoint(model, tmp_path):
    pr.save_checkpoint(dataclasses.replace(model, advice=(Row("idle-1", -1),)), tmp_path / "model")
    for advice in (None, advice_file(tmp_path, "target,vote\nidle-1,-1\n")):
        plan = pr.plan(TABLE, checkpoint=tmp_path / "model", advice=advice, host_cores=16)
        assert ("not its 1 row of advice" in " ".join(plan.summary["warnings"])) == (advice is None)


def test_a_busy_new_vm_does_not_borrow_its_way_below_its_own_use(model, tmp_path):
    pr.save_checkpoint(model, tmp_path / "model")
    given = estates.cluster(host=["h0"] + ["h1"] * 11, memory_gb=1, share=np.array([[0.95]] + [[0.1]] * 11))
    given["data"] = given["data"][165:]
    assert pr.plan(**given, checkpoint=tmp_path / "model").hosts["mean_before"][0] == pytest.approx(
        0.95 * 4 / 20
    )


def test_a_target_that_matches_nothing_is_refused_with_the_kinds(tmp_path):
    with pytest.raises(pr.InputError, match=r"'nigths', which is no VM.*nor a kind \(idle, "):
        pr.train(TABLE, advice=advice_file(tmp_path, "target,vote\nnigths,-1\n"), out=tmp_path / "o", **FLAGS)
    assert not (tmp_path / "o" / "checkpoint").exists()


def test_advice_reaches_the_same_vms_in_every_cluster_of_a_backtest(tmp_path):
    table = TABLE.assign(cluster=TABLE["vm_id"].str[-1].isin(["0", "1"]).map({True: "a", False: "b"}))
    advice = advice_file(tmp_path, "target,vote\nidle-3,-1\n")
    pr.backtest(table, policies=["vpa"], advice=advice, risk=0.05, host_cores=16, seeds=1, out=tmp_path)
    least = (
        pd.read_parquet(tmp_path / "placements.parquet").groupby("vm_id")["rate"].min().filter(like="idle")
    )
    assert list(least.index[least > 0.63]) == ["idle-3"] and (least.drop("idle-3") < 0.1).all()


def test_a_dated_vote_on_a_kind_reaches_a_wrapped_policy(tmp_path):
    flags = FLAGS | {
        "advice": advice_file(tmp_path, "target,vote,from\nidle,-1,2026-03-02\n"),
        "seeds": 1,
        "out": tmp_path,
    }
    pr.backtest(TABLE, policies=["protorail_guarded"], **flags)
    least = pd.read_parquet(tmp_path / "placements.parquet").groupby("vm_id")["rate"].min()
    assert (least.filter(like="idle") > 0.63).all() and (least.filter(like="steady") < 0.63).all()


def test_a_plan_leaves_room_for_down_voted_vms(tmp_path):
    advice = advice_file(tmp_path, "target,vote,from\nidle-*,-3,2026-03-30\nnights-*,-3,2026-03-30\n")
    flags = {"host_cores": 16, "risk": 0.01, "spare_hosts": 0}
    plain, advised = (pr.plan(TABLE, **flags, **more).summary for more in ({}, {"advice": advice}))
    assert advised["hosts_kept"] > plain["hosts_kept"]
