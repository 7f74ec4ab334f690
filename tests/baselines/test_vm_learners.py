"""The simulator as an environment, and the learners as policies for VMs."""

import dataclasses

import jax
import numpy as np
import pytest

from protorail_jax.baselines.vm_environment import vm_environment
from protorail_jax.evaluation.policies import named_policies
from protorail_jax.learning.prototype_rules import FreePrototypes
from protorail_jax.learning.vm_examples import examples_of
from protorail_jax.model import LinearHead
from protorail_jax.policy import Task
from protorail_jax.settings import ModelOptions, SiteOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

SITE = SiteOptions(host_cores=32)


@pytest.fixture(scope="module")
def fleet():
    return synthetic_trace(40, 4).fleet


def best_fit(reserved, limit):
    hosts = []
    for vm, size in enumerate(reserved):
        fitting = [host for host in hosts if reserved[host].sum() + size <= limit]
        if fitting:
            max(fitting, key=lambda host: reserved[host].sum()).append(vm)
        else:
            hosts.append([vm])
    return hosts


def test_the_agents_shares_add_up_to_the_papers_reward(fleet):
    examples = examples_of(fleet)
    environment, hot_seen = vm_environment(fleet, examples, SITE), 0
    state, scene = environment.reset(jax.random.key(0))
    step = jax.jit(type(environment).step)
    for rate in (1.0, 0.25, 0.125, 0.0625):
        vcpus, usage = (
            np.asarray(table[scene.time, scene.entity]) for table in (examples.size, examples.target)
        )
        used = (vcpus * usage)[vcpus > 0]
        hosts = best_fit(rate * vcpus[vcpus > 0], 0.85 * 32)
        hot = sum(used[host].sum() > 0.85 * 32 for host in hosts)
        state, scene, feedback = step(environment, state, np.full(len(vcpus), rate, np.float32))
        assert (feedback.events, feedback.exposure) == (hot, len(hosts))
        assert feedback.benefit.sum() == pytest.approx((1 - rate) * vcpus.sum(), abs=0.05)
        assert feedback.harm.sum() == pytest.approx(32 * hot)
        hot_seen += hot
    assert hot_seen


@pytest.mark.parametrize(("name", "loss"), [("bc", "host"), ("dagger", None)])
def test_rates_read_the_past_only(fleet, name, loss):
    (policy,) = named_policies([name], ModelOptions(steps=40, loss=loss)).values()
    task, hours = Task(SITE, seeds=(0, 1)), np.arange(72, 96)
    state = policy.refit(policy.fit(fleet.before(72), task), fleet.before(72), task)
    busier = fleet._replace(cpu=np.where(np.arange(96) >= 80, fleet.live, fleet.cpu).astype(np.float32))
    before, after = (policy.forecast(state, each, hours, task).rate(1) for each in (fleet, busier))
    assert (before[:, :9] == after[:, :9]).all()
    assert (before[:, 9] != after[:, 9]).any()
    assert (before[0] != before[1]).any()


def test_bc_with_our_loss_differs_from_protorail_in_its_head_alone():
    bc, ours = named_policies(["bc", "protorail"], ModelOptions(loss="host")).values()
    # A linear head reads no prototype, so it has no kinds to fix them on.
    assert bc.trainer(Task()) == dataclasses.replace(
        ours.trainer(Task()), head=LinearHead(), rule=FreePrototypes()
    )
