"""New VMs borrow the hours of VMs of their service and likely kind, in `plan` and in the back-test."""

import pathlib

import jax
import numpy as np
import pytest
from estates import cluster, without

import protorail_jax as pr
from protorail_jax.learning import PAPER, PrototypePolicy, new_vms
from protorail_jax.planner import scenarios_of
from protorail_jax.policy import Recent

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RELEASED = pathlib.Path(__file__).parents[1] / "released"
HOURS = 96
# Idle VMs of service 0, busy ones of service 1, and ones of no service that all burst in the same hours.
USE = np.repeat(
    [np.full(HOURS, 0.02), np.full(HOURS, 0.6), np.where(np.arange(HOURS) % 8, 0.1, 1)], 4, axis=0
)
SERVICE = np.repeat([0, 1, -1], 4)
KINDS = np.pad(np.sqrt(np.array([[0.02] * 3, [0.6] * 3, [0.21, 0.1, 1]]) + 0.02) - 0.5, [(0, 0), (0, 2)])


def with_a_new_vm(service, seen):
    own = np.pad(seen, (HOURS - len(seen), 0))
    live = np.vstack([USE > 0, own > 0])
    return Recent(np.vstack([USE, own])[..., None], live, np.full(13, 4.0), np.append(SERVICE, service), 0)


@pytest.mark.parametrize(
    ("service", "seen", "shares"),
    [
        (1, [], np.array([1, 13, 1]) / 15),  # four of its service, and strangers that count for one
        (-1, [], [1 / 3] * 3),
        (-1, [0.1, 0.1], [0, 0, 1]),
        (1, [0.02] * 4, [1, 0, 0]),  # its own hours overrule its service
    ],
)
def test_lenders_follow_the_service_and_the_vms_own_hours(service, seen, shares):
    lender = jax.jit(new_vms.lenders)(
        KINDS, np.ones(3, bool), with_a_new_vm(service, seen), np.arange(13) < 12
    )
    assert (lender[:12] < 0).all() and (lender[12] < 0).sum() == len(seen) * HOURS // 24
    drawn = np.asarray(lender[12])[lender[12] >= 0]
    np.testing.assert_allclose(np.bincount(drawn // 4) / len(drawn), np.trim_zeros(shares, "b"), atol=0.15)


def test_a_vm_borrows_mostly_from_vms_of_its_size():
    recent = with_a_new_vm(-1, [])._replace(vcpus=np.repeat([2.0, 16, 2, 16], [4, 4, 4, 1]))
    lender = jax.jit(new_vms.lenders)(KINDS, np.ones(3, bool), recent, np.arange(13) < 12)
    assert np.mean(lender[12] // 4 == 1) > 0.9


def test_a_new_vm_bursts_when_its_lenders_did_and_known_vms_keep_their_history():
    recent, parameters = with_a_new_vm(-1, [0.1, 0.1]), {"prototypes": KINDS, "alive": np.ones(3, bool)}
    history = jax.jit(scenarios_of)(*recent[:3])
    cores = jax.jit(PrototypePolicy().scenarios)(parameters, history, recent).cores[..., 0]
    np.testing.assert_allclose(cores, 4 * np.vstack([USE, USE[-1]]), rtol=1e-5)


def test_a_plan_with_a_checkpoint_counts_new_vms_as_their_service_and_a_silent_one_cautiously():
    shares = np.array([[0.1]] * 30 + [[0.9], [0.1]])
    given = cluster(vms=32, hosts=32, share=shares, service=["web"] * 29 + ["web", "batch", "web"])
    given["inventory"].loc[31, "host"] = ""
    data = without(without(given["data"], ["vm31"]), ["vm28"], 30)
    given["data"] = data[(data["vm_id"] != "vm29") | (data["timestamp"] == data["timestamp"].max())]
    plain, borrowing = (
        pr.plan(**given, goal="mend", spare_hosts=0, checkpoint=model) for model in (None, RELEASED / "kinds")
    )
    for plan, new in ((plain, 0.5), (borrowing, 0.1)):
        assert list(5 * plan.hosts.set_index("host")["peak_before"][["h28", "h29"]]) == pytest.approx(
            [0.5, new]
        )
        assert 5 * plan.hosts["peak_after"].sum() == pytest.approx(28 * 0.1 + 0.5 + 0.9 + 2 * new, abs=0.01)
    assert any("its service and likely kind" in text for text in borrowing.summary["warnings"])
    with pytest.raises(pr.InputError, match="has no kinds"):
        pr.plan(**given, checkpoint=RELEASED / "train")


@pytest.mark.slow
def test_a_backtest_gives_the_planner_borrowed_hours_only_when_asked():
    flags = {
        "synthetic_vms": 40,
        "synthetic_days": 6,
        "host_cores": 32,
        "risk": 0.05,
        "steps": 20,
        "seeds": 1,
    }
    results = pr.backtest(policies=["protorail"], placement="planned", scenarios="own", **flags)
    assert list(results["scenarios"]) == ["own"] and results["hot_rate"].max() < 0.25
    assert (
        PrototypePolicy().scenario_source == "history" and PrototypePolicy(PAPER).scenario_source == "rates"
    )
