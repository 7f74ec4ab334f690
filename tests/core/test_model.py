import dataclasses
import itertools

import jax
import numpy as np
import pytest

from protorail_jax.core.history import history_of, present_of
from protorail_jax.learning import inference, losses, objectives, vm_examples
from protorail_jax.learning.examples import make_examples
from protorail_jax.learning.host_loss import HostLoss
from protorail_jax.learning.losses import Terms
from protorail_jax.learning.prototype_policy import PAPER, PrototypePolicy
from protorail_jax.learning.trainer import Trainer, init_seeds, train_until
from protorail_jax.model import features, prototypes
from protorail_jax.model.encoders import ENCODERS, Observation, SummaryEncoder
from protorail_jax.policy import Task
from protorail_jax.settings import ModelOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

pytestmark = pytest.mark.slow


def vm_encoder(name):
    return PrototypePolicy(PAPER, ModelOptions(encoder=name)).encoder


RNG = np.random.default_rng(0)
EMBEDDINGS, PROTOTYPES = np.float32(RNG.uniform(-1, 1, (20, 3))), np.float32(RNG.uniform(-1, 1, (5, 3)))
ALIVE = np.array([True, True, False, True, True])
DISTANCES = np.array([[np.sum((h - p) ** 2) for p in PROTOTYPES] for h in EMBEDDINGS])
FLEET = synthetic_trace(vms=30, days=9).fleet


def test_the_policy_equals_eq_5_and_its_quadratic_form():
    params = prototypes.Params(None, PROTOTYPES, np.float32(RNG.normal(0, 0.05, 5)), np.float32(0.3))
    logits = 0.3 - DISTANCES[:, ALIVE] @ (prototypes.WEIGHT_SCALE * params.weights[ALIVE])
    np.testing.assert_allclose(
        prototypes.rates(params, ALIVE, EMBEDDINGS), 1 / (1 + np.exp(-logits)), atol=1e-5
    )
    form = prototypes.quadratic_form(params, ALIVE)
    np.testing.assert_allclose(
        prototypes.quadratic_rates(form, EMBEDDINGS), 1 / (1 + np.exp(-logits)), atol=1e-5
    )


def test_eq_2_to_4_match_their_definitions_over_live_prototypes():
    slots, ones = np.flatnonzero(ALIVE), np.ones(5)
    nearest = slots[DISTANCES[:, ALIVE].argmin(axis=1)]
    representative = np.mean([DISTANCES[nearest == k, k].mean() for k in set(nearest)])
    diversity = -np.mean(
        [np.sum((PROTOTYPES[i] - PROTOTYPES[j]) ** 2) for i, j in itertools.combinations(slots, 2)]
    )
    assert losses.representative(DISTANCES, ALIVE, ones) == pytest.approx(representative, rel=1e-5)
    assert losses.diversity(PROTOTYPES, ALIVE, np.ones((5, 5))) == pytest.approx(diversity, rel=1e-5)
    assert losses.interpretable(DISTANCES, ALIVE, ones) == pytest.approx(
        DISTANCES[:, ALIVE].min(axis=0).mean(), rel=1e-5
    )


def test_features_are_those_of_the_week_before():
    hours = np.array([200])
    series = (each[:, 32:200].T for each in (FLEET.cpu, FLEET.live, FLEET.vcpus, FLEET.mem, FLEET.net_kbps))
    window, present = history_of(*series, FLEET.service, FLEET.cluster), present_of(FLEET, hours)
    used, own = FLEET.cpu[:, 199] * FLEET.vcpus[:, 199], FLEET.service == FLEET.service[0]
    assert window.cluster_cpu[-1, 0] == pytest.approx(used.sum() / FLEET.vcpus[:, 199].sum())
    assert window.service_cpu[-1, 0] == pytest.approx(used[own].sum() / FLEET.vcpus[own, 199].sum())
    named = features.named_features(window, jax.tree.map(lambda field: field[0], present))
    np.testing.assert_allclose(
        vm_examples.summaries(FLEET, hours)[0][0], np.stack(list(named.values()), -1), atol=1e-4
    )
    whole = FLEET.live.all(axis=1)
    for name, share in {"lag_1": FLEET.cpu[:, 199], "peak_24": FLEET.cpu[:, 176:200].max(axis=1)}.items():
        np.testing.assert_allclose(named[name][whole], 2 * np.sqrt(share[whole]) - 0.5, atol=1e-5)
    assert list(named)[-features.CONTEXT_FEATURES] == "cluster_correlation"
    sequence = vm_examples.sequences_of(FLEET, hours).gather(np.array([0]), np.flatnonzero(whole)[:1])
    assert sequence[0, -1, 6] == pytest.approx(named["lag_1"][whole][0])


def test_the_day_shape_follows_the_clock_and_not_the_hour_of_the_decision():
    wave = 0.3 + 0.2 * np.cos(2 * np.pi * (np.arange(216) - 6) / 24)
    fleet = FLEET._replace(cpu=np.float32(np.tile(wave, (30, 1))), live=np.ones((30, 216), bool))
    shapes = vm_examples.summaries(fleet, np.arange(170, 194))[0][:, 0, : features.ANCHORS]
    np.testing.assert_allclose(shapes, np.tile([0, 1, 0, 0], (24, 1)), atol=1e-3)


def trained_rates(trainer, examples, seeds=(0,)):
    states = train_until(trainer, *init_seeds(trainer, seeds, examples), trainer.steps, examples)
    models = [inference.of_seed((states.params, states.alive), s) for s in range(len(seeds))]
    rates = [
        inference.assess(
            trainer.encoder, trainer.head, *model, examples.summary, examples.sequences, examples.signature
        ).rate
        for model in models
    ]
    return np.stack(rates), models


@pytest.mark.parametrize(
    ("objective", "optimum"),
    [
        (objectives.CrossEntropy(), 0.3),
        (objectives.Quantile(level=0.9), 0.54),
        (objectives.Expectile(level=0.9), 0.45),  # 0.6 × 3 / (3 + 1)
        # The mean of 16 is about normal with deviation 0.6 / √(12 × 16), and 1 group in 50 overflows.
        (HostLoss(price=50), 0.3 + 2.054 * 0.6 / np.sqrt(12 * 16)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_objective_reaches_its_closed_form_optimum_on_uniform_usage(objective, optimum):
    usage = np.random.default_rng(1).uniform(0, 0.6, (200, 200))
    examples = make_examples(np.zeros((200, 200, 2), np.float32), usage, np.ones((200, 200)))
    trainer = Trainer(SummaryEncoder(width=4), objective, steps=400, batch_size=1024, learning_rate=0.02)
    assert trained_rates(trainer, examples)[0].mean() == pytest.approx(optimum, abs=0.015)


def test_surprises_make_an_idle_vm_reserve_for_its_bursts_once_they_outweigh_the_price():
    # All VMs are busy in every other hour, and a feature foretells it. Surprises make an idle hour busy
    # with probability surprise / 2, which is worth covering when that times the price passes 1.
    busy = np.broadcast_to(np.arange(200)[:, None] % 2, (200, 32))
    examples = make_examples(np.float32(busy[..., None]), 0.1 + 0.5 * busy, np.ones(busy.shape))
    for surprise, idle_rate in ((0.1, 0.1), (0.4, 0.6)):
        objective = HostLoss(price=10, surprise=surprise, feature_noise=0)
        trainer = Trainer(SummaryEncoder(width=16), objective, Terms(0, 0, 0, 1), steps=400, batch_size=1024)
        rates = trained_rates(trainer, examples)[0][0]
        np.testing.assert_allclose([rates[0].mean(), rates[1].mean()], [idle_rate, 0.6], atol=0.03)


@pytest.mark.parametrize("name", ENCODERS)
def test_each_encoder_learns_usage_better_than_a_constant(name):
    examples = vm_examples.examples_of(FLEET, sequences=ENCODERS[name].reads_sequence)
    rates, _ = trained_rates(
        Trainer(vm_encoder(name), objectives.CrossEntropy(), steps=200, batch_size=64), examples
    )
    present = np.asarray(examples.size) > 0
    target = np.asarray(examples.target)[present]
    assert np.mean((rates[0][present] - target) ** 2) < 0.6 * target.var()


@pytest.mark.parametrize(
    ("policy", "unread"),
    [
        (PrototypePolicy(), features.HOUR_MARKS + features.SERVICE_MARKS),
        (PrototypePolicy(options=ModelOptions(new_vm_priors=True)), features.HOUR_MARKS),
        (PrototypePolicy(PAPER), ()),
    ],
)
def test_an_embedding_depends_on_every_feature_but_those_that_its_recipe_leaves_out(policy, unread):
    encoder, count = policy.trainer(Task()).encoder, len(features.names())
    one_raised_in_each_row = Observation(
        np.eye(count + 1, count, dtype=np.float32), None, np.zeros((count + 1, 5))
    )
    embeddings, _ = encoder.init_with_output(jax.random.key(0), one_raised_in_each_row)
    unmoved = np.flatnonzero((embeddings[:-1] == embeddings[-1]).all(axis=1))
    assert {features.names()[index] for index in unmoved} == set(unread)


def test_a_seed_trains_alike_alone_or_among_others_and_its_exemplars_are_the_nearest_examples():
    examples = vm_examples.examples_of(FLEET)
    trainer = Trainer(vm_encoder("summary"), objectives.CrossEntropy(), steps=15, batch_size=64)
    (first, second), models = trained_rates(trainer, examples, (0, 1))
    np.testing.assert_allclose(trained_rates(trainer, examples, (1,))[0][0], second, atol=1e-4)
    assert np.abs(first - second).max() > 0.01
    assert (
        np.abs(trained_rates(dataclasses.replace(trainer, steps=20), examples, (0, 1))[0][0] - first).max()
        > 0
    )

    params = models[0][0]
    time, entity = np.nonzero(examples.size)
    embeddings = prototypes.embed(
        trainer.encoder,
        params,
        Observation(examples.summary[time, entity], None, examples.signature[time, entity]),
    )
    best = np.asarray(prototypes.squared_distances(embeddings, params.prototypes)).argmin(axis=0)
    found = inference.exemplars(trainer.encoder, trainer.head, *models[0], examples)
    assert np.array_equal(found, (time[best], entity[best]))
