"""Plans for random estates, replayed by an independent checker."""

import os

import estates
import pytest

import protorail_jax as pr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def checked(seed):
    """What came of the seed's estate."""
    data, inventory, hosts = estates.random_estate(seed)
    spare = (1, 1, 0, 1, 2)[seed % 5]
    options = {"hosts": hosts, "risk": 0.01, "spare_hosts": spare}
    try:
        plan = pr.plan(data, inventory=inventory, **options)
    except pr.InputError as error:
        assert "'vm" in str(error)
        return "refused"
    estates.check(plan, data, inventory, hosts, spare)
    if plan.summary["goal_met"] and not any(cluster["hot_alone"] for cluster in plan.summary["clusters"]):
        assert plan.summary["risk_after"] <= 0.01

    if hosts["core_mhz"].nunique() == 1:  # else the same shares would mean other loads on the new hosts
        again = pr.plan(data, inventory=inventory.drop(columns="host").merge(plan.placement), **options)
        assert again.moves.empty
        assert list(again.hosts["keep"]) == list(plan.hosts["keep"])
    else:
        part = pr.plan(data, inventory=inventory, max_moves=len(plan.moves) // 2, **options)
        assert len(part.moves) <= len(plan.moves) // 2
        estates.check(part, data, inventory, hosts, spare)
    return "freed" if plan.summary["hosts_freed"] else "kept" if plan.summary["goal_met"] else "short"


@pytest.mark.slow
def test_every_step_is_valid_every_loss_is_survived_and_a_second_plan_is_empty():
    seeds = 300 if os.environ.get("PROTORAIL_TEST_FULL") else 10
    outcomes = [checked(seed) for seed in range(seeds)]
    assert outcomes.count("freed") >= seeds / 4 and outcomes.count("refused") <= seeds / 4
