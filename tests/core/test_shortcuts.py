"""Each faster way gives what the plain way gives."""

import copy
import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from protorail_jax.baselines.percentile import VPA
from protorail_jax.core import columns, memo
from protorail_jax.core.comovement import comovement, comovements
from protorail_jax.core.devices import cores, joined, one_cpu_device, split_for_threads
from protorail_jax.evaluation.calibration import fit_and_calibrate
from protorail_jax.learning import vm_examples
from protorail_jax.learning.objectives import CrossEntropy
from protorail_jax.learning.prototype_policy import PrototypePolicy
from protorail_jax.learning.trainer import Trainer, init_seeds, train_until
from protorail_jax.model.encoders import SummaryEncoder
from protorail_jax.policy import Forecast, Policy, Task, rates_over
from protorail_jax.settings import ModelOptions, SiteOptions
from protorail_jax.simulator import hosts
from protorail_jax.telemetry.synthetic import synthetic_trace

FLEET, HOURS = synthetic_trace(60, days=4).fleet, np.arange(60, 90)
LEARNER = PrototypePolicy(options=ModelOptions(steps=10, batch_size=64))


@pytest.mark.parametrize("vms", [5, columns.BLOCK_COLUMNS, 2 * columns.BLOCK_COLUMNS + 7])
def test_columns_in_blocks_also_under_vmap(vms):
    values = np.random.default_rng(0).integers(0, 100, (2, 9, vms))

    def squares(window):
        return columns.by_columns(lambda block: columns.over_rows(jnp.add, jnp.square, block), window)

    np.testing.assert_array_equal(jax.jit(jax.vmap(squares))(values), np.square(values).sum(axis=1))


@pytest.mark.parametrize(("vms", "slots"), [(3, 1), (70, 32), (531, 48)])
def test_totals_in_a_kernel(vms, slots):
    rng = np.random.default_rng(0)
    host, amounts = rng.integers(-1, slots, vms), rng.integers(-50, 50, (2, vms))
    expected = amounts @ (host[:, None] == np.arange(slots))
    np.testing.assert_array_equal(
        jax.jit(lambda *given: hosts.totals(*given, slots, True))(amounts, host), expected
    )


def test_comovements_of_a_day_share_their_work_through_arrivals_gaps_and_resizes():
    fleet = synthetic_trace(200, days=4).fleet
    fleet.vcpus[:5, 70:] *= 2
    hours = np.r_[10:40, 50, 60:80]
    for hour, (mean, factors, leftover) in zip(hours, comovements(fleet, hours, 24, 5), strict=True):
        expected = comovement(fleet, hour, 24, 5)
        np.testing.assert_allclose(mean, expected[0], atol=1e-10)
        np.testing.assert_allclose(factors @ factors.T, expected[1] @ expected[1].T, atol=1e-9)
        np.testing.assert_allclose(leftover, expected[2], atol=1e-9)


def test_a_memo_works_out_again_only_the_hours_whose_window_changed(monkeypatch):
    asked = []

    def last_three(fleet, hours):
        asked.append(hours.tolist())
        return (np.stack([fleet.cpu[:, hour - 3 : hour].sum(axis=1) for hour in hours]),)

    def worked_out(kept, fleet, hours):
        (expected,) = last_three(fleet, hours)
        asked.clear()
        np.testing.assert_array_equal(np.concatenate(kept.rows(last_three, fleet, hours, 3)), expected)
        return [hour for call in asked for hour in call]

    kept, changed = memo.Memo(), copy.deepcopy(FLEET)
    changed.cpu[7, 70] += 0.1
    assert worked_out(kept, FLEET.before(80), HOURS[:20]) == [*range(60, 80)]
    assert worked_out(kept, FLEET, HOURS) == [*range(80, 90)]
    assert worked_out(kept, FLEET, HOURS + 1) == [90, 90]
    assert worked_out(kept, changed, HOURS) == [70, 71, 72, 73]
    assert worked_out(kept, FLEET._replace(service=FLEET.service[::-1]), HOURS) == [*HOURS]
    monkeypatch.setattr(memo, "MOST_BYTES", 0)
    empty = copy.deepcopy(kept)
    assert worked_out(empty, FLEET, HOURS) == worked_out(empty, FLEET, HOURS) == [*HOURS]


def test_a_forecast_takes_the_features_of_training_although_that_leaves_out_later_vms(monkeypatch):
    early = np.arange(len(FLEET.live)) % 9 > 0
    fleet, kept = (
        FLEET._make(field * early[:, None] if np.ndim(field) == 2 else field for field in FLEET),
        memo.Memo(),
    )
    expected = vm_examples.summaries(fleet, HOURS)
    vm_examples.prepare(fleet, kept)
    monkeypatch.delattr(vm_examples, "map_history")
    for table, rows in zip(
        expected, zip(*vm_examples.summaries_by_hour(fleet, HOURS, kept), strict=True), strict=True
    ):
        np.testing.assert_allclose(np.stack(rows)[:, early], table[:, early], atol=1e-4)


@pytest.mark.slow
def test_a_learner_forecasts_its_rates_from_shared_features_unless_they_are_overridden():
    class Fixed(PrototypePolicy):
        def rates(self, parameters, history, present):
            return Forecast(0.25, 0.0)

    task = Task(memo=memo.Memo())
    state = LEARNER.fit(FLEET.before(72), task)
    expected = rates_over(LEARNER, LEARNER.parameters(state), FLEET, HOURS).rate(1.5)
    np.testing.assert_allclose(LEARNER.forecast(state, FLEET, HOURS, task).rate(1.5), expected, atol=1e-5)
    assert (Fixed(options=LEARNER.options).forecast(state, FLEET, HOURS, task).rate(1) == 0.25).all()


@pytest.mark.slow
def test_rules_calibrate_alike_alone_and_while_a_learner_fits():
    task = Task(SiteOptions(host_cores=16), 0.01)
    both = fit_and_calibrate({"vpa": VPA, "learner": LEARNER}, FLEET, HOURS, task, "vm")
    assert list(both) == ["vpa", "learner"]
    for name, policy in (("vpa", VPA), ("learner", LEARNER)):
        alone = fit_and_calibrate({name: policy}, FLEET, HOURS, task, "vm")[name]
        np.testing.assert_equal(both[name][1:], alone[1:])


def test_a_rules_error_waits_for_no_learner():
    refused, fitted = threading.Event(), threading.Event()

    class Slow(PrototypePolicy):
        def fit(self, fleet, task):
            refused.wait(60)
            fitted.set()
            raise KeyError("the learner")

    class Broken(Policy):
        def fit(self, fleet, task):
            raise KeyError("the rule")

    if cores() < 2 or not one_cpu_device():
        pytest.skip("rules run beside learners only on several cores of one CPU device")
    with pytest.raises(KeyError, match="the rule"):
        fit_and_calibrate({"learner": Slow(), "rule": Broken()}, FLEET, HOURS, Task(), "vm")
    assert not fitted.is_set()
    refused.set()


def test_a_vm_that_comes_later_changes_no_bit_of_the_examples():
    longer = FLEET.select(np.r_[0, :60])
    longer.live[0] = False
    jax.tree.map(np.testing.assert_array_equal, *map(vm_examples.examples_of, (longer, FLEET)))


def test_training_in_chunks_takes_the_trainers_own_update():
    @dataclasses.dataclass(frozen=True)
    class Marked(Trainer):
        def update(self, state, *drawn):
            stepped, terms = super().update(state, *drawn)
            return stepped._replace(step=stepped.step + 2 * (state.step == 9)), terms

    examples, trained = vm_examples.examples_of(FLEET), []
    for kind in (Trainer, Marked):
        trainer = kind(SummaryEncoder(), CrossEntropy(), steps=10, batch_size=32)
        trained.append(train_until(trainer, *init_seeds(trainer, [0], examples), 10, examples))
    assert [int(each.step[0]) for each in trained] == [10, 12]
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), *(each.params for each in trained)
    )


@pytest.mark.parametrize("count", [1, 2, 3, 5, 16])
def test_seeds_split_for_threads_join_again(count):
    groups = split_for_threads(np.arange(count))
    assert len({len(group) for group in groups}) == 1
    np.testing.assert_array_equal(joined(groups, count), np.arange(count))
