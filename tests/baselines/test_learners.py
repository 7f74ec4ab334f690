"""Each learner on a small problem whose answer is known."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.study_jobs.airline.learners import Imitator, actions
from protorail_jax.baselines.dagger import Dagger
from protorail_jax.baselines.ddpg import Ddpg
from protorail_jax.baselines.environment import Feedback, Scene
from protorail_jax.baselines.experience import Tally
from protorail_jax.baselines.grid_search import GridSearch
from protorail_jax.baselines.learner import Problem
from protorail_jax.baselines.marl import Marl
from protorail_jax.baselines.vm_learners import SQUARED_ERROR
from protorail_jax.learning.adversarial import Adversarial
from protorail_jax.learning.examples import make_examples
from protorail_jax.learning.inference import assess, of_seed
from protorail_jax.learning.objectives import CrossEntropy, Quantile
from protorail_jax.learning.trainer import Trainer, init_seeds, train_until
from protorail_jax.model import LinearHead
from protorail_jax.model.encoders import LstmEncoder, SummaryEncoder

pytestmark = pytest.mark.slow
TIMES, AGENTS = 12, 16
NEED = np.tile(np.float32([0.2, 0.6]), (TIMES, AGENTS // 2))  # [T, E]: two kinds of agent
SUMMARY = np.stack([np.sign(NEED - 0.4), np.ones_like(NEED)], axis=-1)
EVERYONE = np.ones(NEED.shape, bool)


class Cover(NamedTuple):
    """A unit saved earns 1 and a unit short costs 4, so the best action is the need itself."""

    need: Any

    def scene(self, time):
        return Scene(time, jnp.arange(AGENTS), jnp.zeros((AGENTS, 0)))

    def reset(self, key):
        time = jax.random.randint(key, (), 0, TIMES)
        return time, self.scene(time)

    def step(self, time, action):
        short = jnp.maximum(self.need[time] - action, 0)
        following = (time + 1) % TIMES
        return following, self.scene(following), Feedback(1 - action, 4 * short, (short > 1e-6).sum(), AGENTS)


def problem_of(need=NEED, summary=SUMMARY, budget=0.001, sequences=None):
    return Problem(
        make_examples(summary, need, np.ones(need.shape), sequences), Cover(jnp.asarray(need)), budget
    )


def learned(learner, problem):
    params = learner.fit(problem, seeds=(0,))
    return actions(learner, params, problem.examples.summary, EVERYONE, problem.examples.sequences)[0]


def imitator(objective, encoder=SummaryEncoder, **settings):
    return Imitator(Trainer(encoder(width=16), objective, head=LinearHead(), batch_size=32, **settings))


def test_bc_learns_the_mean_and_with_a_quantile_loss_the_top():
    need = NEED + np.float32([-0.1, 0.1] * (TIMES // 2))[:, None]
    assert learned(imitator(CrossEntropy()), problem_of(need)) == pytest.approx(NEED, abs=0.03)
    assert learned(imitator(Quantile(level=0.9)), problem_of(need)) == pytest.approx(NEED + 0.1, abs=0.03)


def test_gail_matches_an_expert_that_it_sees_only_through_the_discriminator():
    gail = imitator(Adversarial(), steps=600, learning_rate=0.001)
    assert learned(gail, problem_of()) == pytest.approx(NEED, abs=0.05)


def test_prototypes_learn_adversarially_too():
    examples = problem_of().examples
    trainer = Trainer(SummaryEncoder(width=16), Adversarial(), steps=600, batch_size=32, learning_rate=0.001)
    states = train_until(trainer, *init_seeds(trainer, (0,), examples), trainer.steps, examples)
    rate = assess(
        trainer.encoder, trainer.head, *of_seed((states.params, states.alive), 0), SUMMARY, None
    ).rate
    assert np.asarray(rate) == pytest.approx(NEED, abs=0.05)


class FirstStepTells(NamedTuple):
    need: Any

    def gather(self, time, entity):
        return jnp.zeros((len(time), 5, 1)).at[:, 0, 0].set(self.need[time, entity] * 4 - 1.6)


def test_lstm_remembers_what_only_the_start_of_the_sequence_shows():
    problem = problem_of(summary=0 * SUMMARY, sequences=FirstStepTells(NEED))
    assert learned(imitator(SQUARED_ERROR, LstmEncoder), problem) == pytest.approx(NEED, abs=0.03)


def test_guided_steps_cure_a_clone_that_copies_its_own_last_action():
    # Only the previous action tells these agents apart, and a learner's own says nothing: the mean is best.
    blind = problem_of(summary=0 * SUMMARY)
    dagger = Dagger(steps=400, batch_size=32)
    assert learned(dagger, problem_of()) == pytest.approx(NEED, abs=0.03)
    guided, unguided = learned(dagger, blind), learned(Dagger(0, steps=400, batch_size=32), blind)
    assert np.abs(guided - 0.4).max() < 0.08 < np.abs(unguided - 0.4).max()


def test_ddpg_finds_the_action_with_the_most_reward():
    assert learned(Ddpg(steps=800, batch_size=32, price=1), problem_of()) == pytest.approx(NEED, abs=0.08)


def test_marl_raises_its_price_until_the_budget_holds():
    # At the price that it starts from, a shortfall pays, and the best level would be the lowest.
    marl = Marl(steps=1000, batch_size=32, price=0.1, dual_rate=0.05, levels=(0.05, 0.2, 0.6, 1.0))
    assert learned(marl, problem_of()) == pytest.approx(NEED)
    assert learned(marl, problem_of(budget=2.0)) == pytest.approx(0.05)


def test_marl_price_rests_on_budget():
    assert Marl().next_price(2.0, Tally(5, 1000), 0.005) == pytest.approx(2.0)


@pytest.mark.parametrize(("budget", "best"), [(0.001, 0.6), (0.5, 0.2), (1.0, 0.05)])
def test_grid_search_takes_the_least_rate_that_keeps_the_budget(budget, best):
    assert learned(GridSearch(episodes=4), problem_of(budget=budget)) == pytest.approx(best)
