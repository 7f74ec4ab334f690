"""The rates, their reasons, the guardrails and the caution."""

import dataclasses
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.special
from tiny_fleet import HOSTILE

import protorail_jax as pr
from protorail_jax.evaluation import playback, policy_wrappers
from protorail_jax.rates import caution, inputs
from protorail_jax.rates.options import CautionOptions
from protorail_jax.report.fleet_views import groups_of
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.control import GAIN
from protorail_jax.simulator.replaying import Lane

pytestmark = pytest.mark.filterwarnings("ignore:Stale")


def before(table, hours):
    """Without its last hours."""
    return table[table["timestamp"] <= table["timestamp"].max() - pd.Timedelta(hours=hours)]


def by_vm(table, model, **options):
    return pr.recommend(table, model, **options).set_index("vm_id")


def warned(table, model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pr.recommend(table, model, **options)
    return "\n".join(str(warning.message) for warning in caught)


@pytest.fixture(scope="module")
def plain(table, model):
    return by_vm(table, model)


@pytest.mark.parametrize(("level", "most_vms"), [("vm", 2000), ("service", 2000), ("vm", 10)])
def test_rates_are_those_that_the_backtest_places(table, trace, variant, level, most_vms):
    model = variant(level, SiteOptions(max_cluster_vms=most_vms, placement="repack"))
    lane = Lane(np.array([0]), np.array([model.caution.value]), np.array([0.0]))
    entry = playback.Entry(
        policy_wrappers.Fitted(model.policy, model.parameters), None, lane, (0.1, 10), kept_lanes=1
    )
    last = np.array([trace.fleet.live.shape[1] - 1])
    placed = playback.play({"it": entry}, trace.fleet, last, model.task, level)["it"].placements.rate[0, 0]

    advised = by_vm(before(table, 1), model)
    assert list(advised.index) == list(trace.vm_ids[:-1])
    np.testing.assert_allclose(advised["advised_rate"], placed[:-1], atol=2e-6)
    assert advised["rate"][1:].std() > 0.01
    if level == "service":
        assert (advised[1:].query("service != ''").groupby("service")["advised_rate"].nunique() == 1).all()


@pytest.mark.parametrize("most_vms", [2000, 10])
def test_a_reports_prototypes_have_the_members_and_rates_that_are_advised(table, trace, variant, most_vms):
    model, last = variant(site=SiteOptions(max_cluster_vms=most_vms)), trace.fleet.live.shape[1] - 1
    now = [each._replace(until=f"{trace.timestamps(np.array([last]))[0]}Z") for each in model.prototypes]
    groups = groups_of(model.policy, model.parameters, now, trace, last, most_vms)

    advised = by_vm(before(table, 1), model).drop("vm-00")
    assert sum(len(group.vms) for group in groups) == len(advised)
    for group in filter(lambda group: len(group.vms), groups):
        own = advised[advised["prototype"] == group.prototype.name]
        assert [trace.vm_ids[vm] for vm in group.vms] == list(own.index)
        rate = np.average(scipy.special.expit(own["logit"]), weights=own["vcpus"])
        assert group.rate == pytest.approx(rate, abs=2e-6)


def test_contributions_sum_to_the_logit_that_gives_the_rate(plain, model):
    known = plain.drop("vm-00")
    terms = known.filter(like="contribution_")
    assert list(terms) == [f"contribution_{each.slot}" for each in model.prototypes]
    np.testing.assert_allclose(known["bias"] + terms.sum(axis=1), known["logit"], atol=1e-5)
    np.testing.assert_allclose(1.25 * scipy.special.expit(known["logit"]), known["advised_rate"], atol=1e-5)
    np.testing.assert_allclose(known["rate"] * known["vcpus"], known["reserved_cores"], atol=1e-4)
    # A contribution is a weight times a distance, so the nearest prototype can be read from them.
    distances = terms / -model.parameters["weights"][model.parameters["alive"]]
    nearest = [model.prototypes[index] for index in distances.to_numpy().argmin(axis=1)]
    assert list(known["prototype"]) == [each.name for each in nearest]
    for row, each in zip(known.itertuples(), nearest, strict=True):
        assert f"like VM {each.vm_id}" in row.reason and f"{row.history_hours} hours seen" in row.reason


def test_a_new_vm_keeps_its_request_and_a_departed_one_gets_no_rate(plain):
    assert tuple(plain.loc["vm-00", ["rate", "guardrail", "history_hours"]]) == (1, "little_history", 10)
    assert "only 10 hours" in plain.loc["vm-00", "reason"]
    assert "vm-19" not in plain.index


def test_dead_band_slow_decrease_and_immediate_increase(table, model, plain):
    advised = plain["rate"]
    assert set(plain["guardrail"][1:5]) == {""}
    held = {"vm-00": 0.95, "vm-01": advised["vm-01"] * 1.05, "vm-02": 1.0, "vm-03": advised["vm-03"] / 2}
    previous = pd.DataFrame({"vm_id": list(held), "rate": list(held.values())})
    guarded = by_vm(table, model, previous=previous)[:5]
    np.testing.assert_allclose(guarded["rate"], [1, held["vm-01"], 0.8, *advised[3:5]], atol=1e-6)
    assert list(guarded["guardrail"]) == ["little_history", "dead_band", "slow_decrease", "", ""]


def test_pins_and_floors_overrule_the_model_and_the_previous_rate(table, model, plain, tmp_path):
    inventory = tmp_path / "inventory.csv"
    inventory.write_text("vm_id;Pinned;Min rate;min_cores\nvm-02;Yes;;\nvm-03;;90%;\nvm-04;no;;7,2\n")
    previous = plain.reset_index()[["vm_id"]].assign(rate=0.85)
    with pytest.warns(match="does not list"):
        guarded = by_vm(table, model, previous=previous, inventory=inventory, pinned="db,*-18", min_rate=0.7)
    expected = {"vm-01": 1, "vm-18": 1, "vm-02": 1, "vm-03": 0.9, "vm-04": 0.9, "vm-06": 0.7}
    assert guarded["rate"][list(expected)].to_dict() == expected
    assert (by_vm(table, model, min_cores=6)["reserved_cores"] >= plain["vcpus"].clip(upper=6)).all()
    assert "'dbb', which matches no VM" in warned(table, model, pinned="dbb")


@pytest.mark.parametrize(
    ("flag", "content", "finding"),
    [
        ("inventory", "vm_id,pinned\nvm-01,perhaps\n", "pinned is 'perhaps' for VM 'vm-01'"),
        ("inventory", "vm_id,min_rate\nvm-01,50\n", "a share from 0 to 1"),
        ("previous", "vm_id,rate\nvm-01,-1\n", "rate is '-1'"),
        ("previous", "vm_id,vcpus\nvm-01,2\n", "has no rates"),
    ],
)
def test_bad_guardrail_files_are_refused(table, model, tmp_path, flag, content, finding):
    (tmp_path / "given.csv").write_text(content)
    with pytest.raises(pr.InputError, match=finding):
        pr.recommend(table, model, **{flag: tmp_path / "given.csv"})


def test_warnings_of_drift_and_age(table, model):
    now = pd.Timestamp.now("UTC").floor("h")
    fresh = table.assign(timestamp=table["timestamp"] + (now - table["timestamp"].max()))
    recent = dataclasses.replace(model, origin=model.origin._replace(until=f"{now:%Y-%m-%dT%H:%M:%SZ}"))
    assert warned(fresh, recent) == ""
    assert "Stale data" in warned(table, model)
    assert "Stale model" in warned(fresh, model)
    assert "Drift: mean use" in warned(fresh.assign(cpu_peak=fresh["cpu_peak"] / 2), recent)
    assert "has mem_peak" in warned(fresh.drop(columns="mem_peak"), recent)
    made_up = dataclasses.replace(recent, origin=recent.origin._replace(synthetic=True))
    assert "trained on synthetic data" in warned(fresh, made_up)


def test_hot_hosts_raise_the_caution_and_a_new_model_starts_afresh(table, model):
    first = pr.recommend(before(table, 24), model)
    week_of_budget = 0.001 * 100 * 168  # of 100 hosts, on top of the day's own
    second = pr.recommend(table, model, previous=first, host_hours=2400, hot_host_hours=2.4 + week_of_budget)
    assert second["caution"][0] == pytest.approx(1.25 * np.exp(GAIN), rel=1e-4)
    assert pr.recommend(table, model, previous=second)["caution"][0] == second["caution"][0]
    assert pr.recommend(table, model, previous=first, host_hours=2400, hot_host_hours=0)["caution"][0] < 1.25
    assert pr.recommend(table, model, previous=second.assign(model="other"))["caution"][0] == 1.25
    with pytest.raises(pr.InputError, match="count twice"):
        pr.recommend(table, model, previous=second, host_hours=10, hot_host_hours=1)


def test_recalibration_follows_the_budget(trace, variant):
    model = variant(site=SiteOptions(placement="repack", host_cores=16))
    strict, loose = (
        caution.recalibrated(model, trace, model.site, CautionOptions(risk=risk), lambda _: lambda _: None)
        for risk in (0.01, 0.3)
    )
    assert strict.caution.value > loose.caution.value
    assert (strict.risk.risk, strict.parameters) == (0.01, model.parameters)


def test_a_calibration_that_never_met_risk_is_called_out(table, model):
    assert not model.caveats()
    with pytest.warns(UserWarning, match="Even the least caution kept the budget"):
        pr.train(table.assign(memory_gb=250), policy="vpa", risk=0.01)


def test_the_flagfile_of_train_serves_recommend(protorail, table, saved, tmp_path):
    table.to_parquet(data := tmp_path / "fleet.parquet")
    (flags := tmp_path / "site.flags").write_text("--host_cores=48\n--risk=0.001\n--period_hours=1\n")
    given = {"data": data, "checkpoint": saved, "out": tmp_path / "rates.csv", "allow": "stale_data"}
    status, out, _ = protorail("recommend", flagfile=flags, **given)
    assert status == 0 and "at caution 1.250" in out  # the checkpoint's: nothing was recalibrated
    status, _, error = protorail("recommend", host_cores=8, **given)
    assert status == 2 and "more than a host's 8" in error


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_hosts_get_a_calibration_of_their_own(table, variant):
    site = SiteOptions(placement="repack", host_cores=16)
    moved = pr.recommend(table, variant(), placement="repack", host_cores=16)
    pd.testing.assert_frame_equal(moved, pr.recommend(table, variant(site=site), recalibrate=True))
    assert moved["caution"][0] != variant().caution.value


@pytest.mark.parametrize(("form", "name"), [("csv", "rates"), ("json", "rates.txt")])
def test_previous_rates_are_known_by_content_not_by_name(form, name, table, model, tmp_path):
    first = pr.recommend(before(table, 1), model, format=form, out=tmp_path / name, min_rate=0.9)
    second = pr.recommend(table, model, previous=tmp_path / name)
    pd.testing.assert_frame_equal(second, pr.recommend(table, model, previous=first))
    assert "slow_decrease" in set(second["guardrail"])


def test_the_backtest_scores_the_guarded_and_pooled_forms_as_emitted(table, trace, model):
    model = dataclasses.replace(model, caution=model.caution._replace(value=1.0))
    hours, job = trace.fleet.live.shape[1] - np.array([3, 2, 1]), None
    for back in (3, 2, 1):
        job = pr.recommend(before(table, back), model, previous=job)
    damped = policy_wrappers.Damped(policy_wrappers.Fitted(model.policy, model.parameters))
    state = damped.refit(None, trace.fleet, model.task)
    scored = damped.forecast(state, trace.fleet, hours, model.task).rate(1)[0, -1, :-1]
    ran = trace.fleet.live[:-1, hours].all(axis=1)
    np.testing.assert_allclose(scored[ran], job["rate"][ran], rtol=0.1)  # the dead band, at a floor
    assert np.isclose(scored[ran], job["rate"][ran], atol=1e-5).mean() > 0.75
    assert (scored[ran] >= job["sustained_use"][ran] - 1e-5).all()
    assert (job["sustained_use"] > 1.2 * job["advised_rate"])[ran].any()
    assert (job["guardrail"] == "dead_band").any()
    pooled = policy_wrappers.Fitted(policy_wrappers.Pooled(model.policy), model.parameters).forecast(
        None, trace.fleet, hours, model.task
    )
    assert pooled.rate(1)[0, -1] == pytest.approx(np.average(job["advised_rate"], weights=job["vcpus"]), 1e-4)


@pytest.mark.parametrize("form", ["csv", "json"])
def test_files_keep_hostile_names_as_text_and_serve_as_previous(table, saved, protorail, tmp_path, form):
    names = dict(zip(("vm-01", "vm-02", "vm-03", "vm-04", "vm-05"), HOSTILE, strict=True))
    names |= {"vm-06": "007", "vm-07": "NA", "vm-08": 'a\\/b,"c"\u2028d'}
    data, out = tmp_path / "fleet.parquet", tmp_path / f"rates.{form}"
    table.replace({"vm_id": names}).to_parquet(data)
    status, printed, _ = protorail(
        "recommend", data=data, checkpoint=saved, out=out, format=form, current_ratio=16, allow="stale_data"
    )
    assert status == 0 and "LESS oversubscription than your 16:1" in printed
    assert set(names.values()) < set(inputs.previous_of(str(out)).rate.index)
    if form == "csv":
        assert not pd.read_csv(out, dtype=str).stack().str.match(r"[=+@]").any()
    else:
        assert json.loads(out.read_text())["totals"]["vms"] == 19
    status, _, error = protorail("recommend", data=data, checkpoint=saved, out=data)
    assert status == 2 and "an input" in error
