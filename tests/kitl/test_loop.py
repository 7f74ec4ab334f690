"""Gates, merges, splits and the schedule of queries, on a small synthetic fleet."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.special
from sklearn.metrics import adjusted_rand_score

from protorail_jax.kitl.answers import parse
from protorail_jax.kitl.dialogue import Merge, Reply, Split
from protorail_jax.kitl.dialogue_state import EXTRA_STEPS
from protorail_jax.kitl.gates import Answered, gates_of, no_votes
from protorail_jax.kitl.loop import train_with_feedback
from protorail_jax.kitl.query_building import Subject
from protorail_jax.kitl.regrouping import regroup
from protorail_jax.kitl.scripted import scripted
from protorail_jax.kitl.survey import sample_of, survey_of
from protorail_jax.kitl.vm_coach import hour_of_day
from protorail_jax.learning import gated_loss
from protorail_jax.learning.examples import take
from protorail_jax.learning.inference import of_seed
from protorail_jax.learning.prototype_policy import OURS, PAPER, PrototypePolicy
from protorail_jax.learning.prototype_rules import FreePrototypes
from protorail_jax.learning.trainer import init_seeds, train_until
from protorail_jax.learning.vm_examples import training_vms
from protorail_jax.model import prototypes
from protorail_jax.policy import Task
from protorail_jax.settings import QueryOptions
from protorail_jax.telemetry.synthetic import planted_kinds, synthetic_trace

TRACE, TASK = synthetic_trace(60, 8), Task(seeds=(0, 1, 2))


class Setup:
    def __init__(self, recipe):
        policy = PrototypePolicy(recipe)
        self.trainer, self.examples = policy.trainer(TASK), policy.examples(TRACE.fleet, TASK)
        self.fresh = init_seeds(self.trainer, TASK.seeds, self.examples)
        self.phase = hour_of_day(TRACE.fleet)
        self.plain = train_until(self.trainer, *self.fresh, self.trainer.steps, self.examples)

    def coached(self, source, **options):
        return train_with_feedback(
            self.trainer, *self.fresh, self.examples, source, QueryOptions(**options), phase=self.phase
        )

    def survey(self, state):
        sample = sample_of(self.examples, self.phase)
        return survey_of(self.trainer, state.params, state.alive, self.examples, sample)


@pytest.fixture(scope="module")
def paper():
    return Setup(PAPER)


@pytest.fixture(scope="module")
def ours():
    """The host-level loss, with the paper's weights: its own are too light to hold prototypes to kinds."""
    return Setup(
        dataclasses.replace(OURS, rule=FreePrototypes(), steps=300, w1=PAPER.w1, w2=PAPER.w2, w3=PAPER.w3)
    )


@pytest.fixture
def answered(paper):
    votes = no_votes(paper.trainer.slots, paper.examples.size.shape[1])
    return Answered(of_seed(paper.plain, 0), votes, {})


def saying(*texts, seed=0):
    """Gives these answers about one seed, and has nothing to say about the others."""

    def source(query):
        if query.seed == seed and query.number <= len(texts):
            return Reply(parse(texts[query.number - 1], query), "test")
        return None

    return source


def same(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


class Reference:
    """Eq. 2 to 6 in plain loops, each as the list of its summands."""

    def __init__(self, setup, state):
        self.batch = take(
            setup.examples, *np.divmod(np.asarray(setup.examples.pool)[::29], setup.examples.size.shape[1])
        )
        self.terms = lambda votes: np.array(
            jax.jit(gated_loss, static_argnums=1)(
                state.params, setup.trainer, state, self.batch, gates_of(votes)
            )[1][0]
        )
        embeddings = np.asarray(prototypes.embed(setup.trainer.encoder, state.params, self.batch.observation))
        points = state.params.prototypes[:6]
        distance = np.array([[np.sum((h - p) ** 2) for p in points] for h in embeddings])
        members = {k: distance[distance.argmin(axis=1) == k, k] for k in set(distance.argmin(axis=1))}
        self.representative = {k: own.mean() / len(members) for k, own in members.items()}
        self.diversity = {
            (i, j): -np.sum((points[i] - points[j]) ** 2) / 15 for j in range(6) for i in range(j)
        }
        self.interpretable = distance.min(axis=0) / 6
        rate = scipy.special.expit(
            state.params.bias - prototypes.WEIGHT_SCALE * distance @ state.params.weights[:6]
        )
        target = np.asarray(self.batch.target)
        self.imitation = -(target * np.log(rate) + (1 - target) * np.log(1 - rate)) / len(rate)


def test_no_votes_give_equation_8_and_a_vote_scales_only_its_own_summand(paper, answered, query):
    plain = Reference(paper, answered.state)
    neutral = plain.terms(answered.votes)
    sums = [sum(plain.representative.values()), sum(plain.diversity.values())]
    np.testing.assert_allclose(neutral, [*sums, plain.interpretable.sum(), plain.imitation.sum()], rtol=1e-4)

    down, up = np.exp(np.tanh(1)) - 1, np.exp(-np.tanh(1)) - 1
    of_entity = plain.imitation[np.asarray(plain.batch.entity) == query.actions[0].entity].sum()
    assert of_entity > 0
    for text, change in {
        "1 = -1": [down * plain.representative[1], 0, down * plain.interpretable[1], 0],
        "4,1 = 1": [0, up * plain.diversity[1, 4], 0, 0],
        "a1 = -1": [0, 0, 0, down * of_entity],
    }.items():
        voted = Subject.carry_out(None, answered, *parse(text, query), query, None)
        np.testing.assert_allclose(plain.terms(voted.votes) - neutral, change, rtol=2e-3, err_msg=text)


def test_skipping_every_query_trains_the_very_same_model(paper):
    coached = paper.coached(lambda query: Reply((), "test"))
    assert {exchange.query.seed for exchange in coached.exchanges} == {0, 1, 2}
    assert same(coached.states, paper.plain)


def test_votes_add_up_and_each_seed_has_its_own(paper):
    coached = paper.coached(saying("1 = -1; 2 = 1", "1 = -1; 2 = -1; merge 5 3; name 3 night", seed=1))
    np.testing.assert_allclose(coached.gates.prototype[1, 1:3], [np.exp(np.tanh(2)), 1])
    assert coached.states.alive.sum(axis=1).tolist() == [6, 5, 6]
    assert coached.states.step.tolist() == [300, 300 + EXTRA_STEPS, 300]
    assert coached.names == ({}, {3: "night"}, {})
    assert all(same(of_seed(coached.states, seed), of_seed(paper.plain, seed)) for seed in (0, 2))


def test_votes_merges_and_splits_compile_nothing(paper):
    paper.coached(saying("skip"))
    events = []

    def listen(name, seconds, **_):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        coached = paper.coached(saying("0 = 1; 1,2 = -1; a1 = -1", "merge 4 1", "split 2; split 0"))
        during = [name for name in events if "compile" in name]
        jax.jit(lambda value: value + 1)(0)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert coached.states.step[0] == 300 + 3 * EXTRA_STEPS
    assert during == []
    assert any("compile" in name for name in events)  # the listener does hear one


def test_a_merge_takes_the_mean_and_carries_the_rest_along(paper, answered):
    before, measured = answered.state, paper.survey(answered.state)
    answered.votes.prototype[[1, 4]] = -1, -2
    answered.votes.pair[[1, 4, 4, 2], [4, 1, 2, 4]] = 1
    state, votes, names, *_ = regroup(
        answered._replace(names={4: "web"}), Merge(4, 1), paper.trainer, measured.embedding, paper.examples
    )
    assert np.flatnonzero(state.alive).tolist() == [0, 1, 2, 3, 5]
    np.testing.assert_allclose(state.params.prototypes[1], before.params.prototypes[[1, 4]].mean(axis=0))
    moments = [own.optimiser[1].nu.prototypes for own in (state, before)]
    np.testing.assert_allclose(moments[0][1], moments[1][[1, 4]].mean(axis=0))
    assert (votes.prototype[[1, 4]].tolist(), names) == ([-3, 0], {1: "web"})
    assert np.argwhere(votes.pair).tolist() == [[1, 2], [2, 1]]

    weights = before.params.weights.copy()
    weights[1] += weights[4]
    summed = state._replace(params=state.params._replace(weights=weights, bias=before.params.bias))
    refitted, naive = (np.abs(paper.survey(own).action - measured.action).mean() for own in (state, summed))
    assert refitted < naive


def test_a_split_starts_on_the_farthest_member_and_changes_no_action(paper, answered):
    measured = paper.survey(answered.state)
    slot = int(np.bincount(measured.prototype).argmax())
    answered.votes.prototype[slot] = -1
    state, votes, *_ = regroup(answered, Split(slot), paper.trainer, measured.embedding, paper.examples)
    farthest = np.where(measured.prototype == slot, measured.distance, 0).argmax()
    assert state.alive.sum() == 7 and votes.prototype[6] == -1
    np.testing.assert_array_equal(state.params.prototypes[6], measured.embedding[farthest])
    np.testing.assert_array_equal(paper.survey(state).action, measured.action)


def test_queries_keep_their_budget_and_their_distance(paper):
    coached = paper.coached(lambda query: Reply((), "test"), query_budget=3, query_every=17, query_after=0.1)
    asked = [exchange.query for exchange in coached.exchanges if exchange.query.seed == 2]
    assert [query.step for query in asked] == [30, 47, 64]
    items = [item for q in asked for item in (*q.prototypes, *q.pairs, *(f"a{a.entity}" for a in q.actions))]
    assert len(items) == len(set(items))


def test_nothing_worth_asking_asks_nothing(paper):
    """One prototype has no pair, and rates above an expert who needs nothing are not risky."""
    idle = paper.examples._replace(target=0 * paper.examples.target)
    states = paper.fresh[0]._replace(alive=paper.fresh[0].alive & (np.arange(8) == 0))
    options = QueryOptions(prototype_threshold=1, action_threshold=1)
    coached = train_with_feedback(paper.trainer, states, paper.fresh[1], idle, scripted, options)
    assert coached.exchanges == ()
    assert coached.states.step.tolist() == [300] * 3


@pytest.mark.parametrize("recipe", ["paper", "ours"])
@pytest.mark.slow
def test_the_script_finds_the_planted_kinds_in_most_seeds(recipe, request):
    setup = request.getfixturevalue(recipe)
    coached, kinds, found = setup.coached(scripted), planted_kinds(TRACE)[training_vms(TRACE.fleet)], 0
    for state in (of_seed(coached.states, seed) for seed in TASK.seeds):
        measured = setup.survey(state)
        found += (
            state.alive.sum() == 3 and adjusted_rand_score(measured.prototype, kinds[measured.entity]) >= 0.8
        )
    assert found >= 2
    assert max(exchange.query.number for exchange in coached.exchanges) <= 10
