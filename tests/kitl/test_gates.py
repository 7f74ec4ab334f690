"""What gates alone do in `Trainer.step`, under the default policy's trainer and on planted kinds."""

import dataclasses
import types

import flax.linen as nn
import jax
import numpy as np
import pytest

from protorail_jax import kitl, learning, model
from protorail_jax.learning.prototype_rules import FixedKinds
from protorail_jax.policy import Task

HOURS, EACH, STEPS = 60, 12, 800
LEVELS = np.float32([0.02, 0.12, 0.3])
KIND = np.repeat(np.arange(len(LEVELS)), EACH)
SEEN = np.arange(len(KIND)) % 3 > 0  # the others give no example


def planted():
    rng = np.random.default_rng(0)
    use = LEVELS[KIND] * rng.uniform(0.8, 1.2, len(KIND)) * rng.uniform(0.7, 1.3, (HOURS, len(KIND)))
    signature = np.sqrt(use.mean(axis=0))[:, None] * [1, 1, 1, 0, 0] + rng.normal(0, 0.01, (*use.shape, 5))
    examples = learning.make_examples(np.float32(4 * signature), use, np.broadcast_to(SEEN, use.shape))
    return examples._replace(signature=jax.numpy.float32(signature))


EXAMPLES = planted()
OBSERVED = model.Observation(EXAMPLES.summary[-1], None, EXAMPLES.signature[-1])
CENTRES = np.stack([OBSERVED.signature[kind == KIND].mean(axis=0) for kind in range(len(LEVELS))])
DEFAULT = dataclasses.replace(
    learning.PrototypePolicy().trainer(Task()),
    encoder=model.SummaryEncoder(width=16, kind_size=5),
    prototypes=len(LEVELS),
    spare_slots=0,
    steps=STEPS,
    batch_size=256,
)


@jax.jit(static_argnums=0)
def _trained(trainer, gates, shift):
    state = trainer.init(0, EXAMPLES)
    if trainer.rule.tells_kinds:
        state = state.with_prototypes(state.params.prototypes.at[:, :5].set(CENTRES + shift))
    return jax.lax.scan(lambda state, _: trainer.step(state, gates, EXAMPLES), state, length=trainer.steps)[0]


def trained(trainer=DEFAULT, shift=0.0, **votes):
    neutral = kitl.no_votes(trainer.slots, len(KIND))
    return _trained(trainer, kitl.gates_of(neutral._replace(**votes)), shift)


def rates(state, trainer=DEFAULT, observed=OBSERVED):
    embeddings = model.embed(trainer.encoder, state.params, observed)
    return np.asarray(model.rates(state.params, state.alive, embeddings, trainer.head))


@pytest.mark.parametrize("vote", [-1, 1])
@pytest.mark.parametrize("kind", range(len(LEVELS)))
def test_a_vote_on_a_kind_moves_its_members_seen_or_not_and_no_others(kind, vote):
    before, after = rates(trained()), rates(trained(prototype=vote * np.eye(len(LEVELS))[kind]))
    odds, own = after / (1 - after) / (before / (1 - before)), kind == KIND
    assert (before[own] < 0.6).all() and (-vote * (after / before - 1)[own] > 0.1).all()
    np.testing.assert_allclose(odds[own], np.exp(-np.tanh(vote)), rtol=0.15)
    np.testing.assert_allclose(after[~own], before[~own], rtol=0.05)


def test_a_bad_vote_on_busy_vms_under_the_bare_host_loss_leaves_the_others():
    trainer = dataclasses.replace(DEFAULT, rule=learning.FreePrototypes(), head=model.QuadraticHead())
    busy = KIND == 2
    before, after = (rates(trained(trainer, action=vote * busy), trainer) for vote in (0.0, -1.0))
    assert (after[busy] > 1.1 * before[busy]).all()
    assert after[~busy].mean() == pytest.approx(before[~busy].mean(), rel=0.1)


def test_a_bad_pair_moves_apart_and_the_third_kind_stays():
    pair = -np.float32([[0, 1, 0], [1, 0, 0], [0, 0, 0]])
    before, after = (np.asarray(state.params.prototypes) for state in (trained(), trained(pair=pair)))
    assert np.linalg.norm(after[0] - after[1]) > 1.05 * np.linalg.norm(before[0] - before[1])
    np.testing.assert_allclose(after[2, :5], before[2, :5], atol=0.002)


def test_kinds_that_start_off_their_members_are_trained_onto_them():
    np.testing.assert_allclose(trained(shift=0.05).params.prototypes[:, :5], CENTRES, atol=0.02)


def test_a_kinds_own_curve_sets_its_members_rates():
    state = trained()
    for kind in range(len(LEVELS)):
        weights = state.params.weights.at[kind, 0].add(0.1)
        changed = rates(state._replace(params=state.params._replace(weights=weights))) / rates(state)
        assert list(changed > 1.01) == list(kind == KIND)


class Regularised(model.Encoder):
    def read(self, observation):
        hidden = nn.BatchNorm(use_running_average=False, momentum=0.9)(observation.summary)
        return nn.Dropout(0.2)(nn.relu(nn.Dense(16)(hidden)), deterministic=not self.training)


def test_dropout_and_batch_statistics_act_in_training_and_a_rate_depends_on_neither():
    trainer = dataclasses.replace(DEFAULT, encoder=Regularised(kind_size=5))
    state = trained(trainer)
    (statistics,) = state.params.encoder["batch_stats"].values()
    np.testing.assert_allclose(statistics["mean"], EXAMPLES.summary[:, SEEN].mean(axis=(0, 1)), atol=0.1)
    alone = rates(state, trainer, jax.tree.map(lambda field: field[:1], OBSERVED))
    assert alone == pytest.approx(rates(state, trainer)[0], rel=1e-4)
    np.testing.assert_allclose(rates(state, trainer), rates(trained()), atol=0.06)

    batch, gates, _ = trainer.draw(state.key, 0, learning.neutral_gates(trainer.slots, len(KIND)), EXAMPLES)
    update = jax.jit(lambda key: trainer.update(state, batch, gates, key)[1].imitation)
    assert update(jax.random.key(0)) != update(jax.random.key(1))


def test_with_fixed_kinds_a_gate_weighs_its_vm_as_in_logs_of_format_2():
    rng, rule = np.random.default_rng(0), FixedKinds()
    logit, target, size, gate = np.float32(rng.uniform([-2, 0, 1, 1], [0, 0.5, 8, 2.7], (32, 4)).T)
    batch = DEFAULT.draw(
        jax.random.key_data(jax.random.key(0)), 0, learning.neutral_gates(DEFAULT.slots, len(KIND)), EXAMPLES
    ).batch._replace(target=target, size=size, slots=None)
    given = None, types.SimpleNamespace(logit=logit), batch, learning.Gates(None, None, gate)

    weight = (gate * size / size.mean()).reshape(2, 16)
    reserved, used = (
        (share.reshape(2, 16) * weight).sum(axis=1) for share in (jax.nn.sigmoid(logit), target)
    )
    expected = (reserved + 12 * 0.5 * np.logaddexp(0, (used - reserved) / 0.5)).sum() / 32
    assert rule.imitation(learning.HostLoss(softness=0.5), *given) == pytest.approx(float(expected), rel=1e-5)
    other = learning.CrossEntropy()
    assert rule.imitation(other, *given) == other.loss(None, logit, batch, gate)
