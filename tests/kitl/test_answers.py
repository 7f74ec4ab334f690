"""The answer language, the choice of queries, and the scripted rules."""

import types

import numpy as np
import pytest

from protorail_jax.kitl import effects, queries, survey
from protorail_jax.kitl.answers import BadAnswer, parse, text_of
from protorail_jax.kitl.dialogue import (
    ActionVote,
    Estimate,
    Merge,
    Name,
    PairVote,
    PrototypeVote,
    Split,
    VmVote,
)
from protorail_jax.kitl.scripted import scripted
from protorail_jax.settings import QueryOptions


@pytest.mark.parametrize(
    ("text", "commands"),
    [
        ("1 = -1", [PrototypeVote(1, -1)]),
        (" P2=+1 ", [PrototypeVote(2, 1)]),
        ("1 = −1", [PrototypeVote(1, -1)]),
        ("(4,1) = 0", [PairVote(4, 1, 0)]),
        ("a1 = -1", [ActionVote(0, -1)]),
        ("merge 4 1", [Merge(4, 1)]),
        ("Merge (4, 1)", [Merge(4, 1)]),
        ("split 2; name 3 Büro = 9 to 5", [Split(2), Name(3, "Büro = 9 to 5")]),
        ("merge 4 1\r\nsplit 1\nsplit 2", [Merge(4, 1), Split(1), Split(2)]),
        ("web-7 = -1; vm 1 = 1; 1 = 1", [VmVote("web-7", -1), VmVote("1", 1), PrototypeVote(1, 1)]),
        ('vm "a; \\"b\\" = 1" = -1; split 2', [VmVote('a; "b" = 1', -1), Split(2)]),
        ("skip", []),
        ("", []),
    ],
)
def test_answers_are_read_and_written_back(query, text, commands):
    parsed = parse(text, query)
    assert [(type(command), command) for command in parsed] == [(type(c), c) for c in commands]
    assert repr(parse(text_of(parsed), query)) == repr(parsed)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("mrege 4 1", "not an answer"),
        ("1 = 5", "not an answer"),
        ("merge 41", "not an answer"),
        ("3 = 1", "no prototype 3"),
        ("merge 1 1", "two different"),
        ("merge 4 1; 4 = 1", "no prototype 4"),
        ("split 1; split 2", "room for 5"),
        ("a2 = 1", "no action a2"),
        ("vm web-8 = 1", "no VM 'web-8'"),
        ("web-8 = 1", "not an answer"),
        ("a0 = 1", "no action a0"),
        ("1,4 = 1; 4,1 = 1", "second vote"),
        ("name 1 \x1b[2J", "printable"),
    ],
)
def test_a_bad_answer_is_refused_whole(query, text, reason):
    with pytest.raises(BadAnswer, match=reason):
        parse(f"2 = 1; {text}", query)


def test_entropies_span_zero_to_one():
    assert survey.distance_entropy(np.full(50, 0.3)) == survey.distance_entropy(np.zeros(0)) == 0
    assert survey.distance_entropy(np.linspace(0, 1, 1000)) == pytest.approx(1)
    assert survey.distance_entropy(np.repeat([0.0, 1.0], 50)) == pytest.approx(np.log10(2))
    np.testing.assert_allclose(
        survey.action_entropy(np.array([0, 0.25, 0.5, 1])), [0, 0.8113, 1, 0], atol=1e-4
    )


def test_unstable_prototypes_are_both_uncertain_and_wide(query):
    measured = {0: (0.9, 0.1), 1: (0.9, 0.4), 2: (0.2, 0.3), 4: (0.9, 0.2)}
    cards = {k: query.cards[k]._replace(entropy=h, distance=d) for k, (h, d) in measured.items()}
    assert queries.unstable_prototypes(cards, QueryOptions(query_top=2)) == [1]
    assert queries.unstable_prototypes(cards, QueryOptions(query_top=3)) == [1, 4]
    assert queries.unstable_prototypes(cards, QueryOptions(prototype_threshold=0.95)) == []


def test_a_busy_and_an_idle_prototype_are_never_redundant(query):
    """Not if their shapes are the same, they overlap, and one is near-empty."""
    busy, idle = (query.cards[2]._replace(profile=np.full(24, level)) for level in (0.64, 0.04))
    cards = {0: busy._replace(share=0.01), 1: idle}
    assert queries.redundant_pairs(cards, np.array([[0.0], [0.01]]), QueryOptions()) == []
    cards[1] = idle._replace(profile=np.full(24, 0.6))
    assert queries.redundant_pairs(cards, np.array([[0.0], [9.0]]), QueryOptions()) == [(0, 1)]


def test_bursts_and_steady_use_of_one_mean_are_not_redundant(query):
    cards = {
        slot: query.cards[2]._replace(quantiles=own) for slot, own in enumerate([(0.02, 0.9), (0.2, 0.3)])
    }
    assert queries.redundant_pairs(cards, np.array([[0.0], [0.01]]), QueryOptions()) == []


def test_pairs_are_redundant_if_deserted_alike_or_overlapping(query):
    points = np.array([[0.0], [1.0], [3.0], [9.0], [5.0]])
    assert queries.redundant_pairs(query.cards, points, QueryOptions(shape_threshold=0)) == [(0, 2)]
    empty = query.cards | {0: query.cards[0]._replace(share=0.0)}  # it has no shape, so the nearest
    assert queries.redundant_pairs(empty, points, QueryOptions(shape_threshold=0)) == [(0, 1)]
    assert set(queries.redundant_pairs(query.cards, points, QueryOptions())) == {(0, 2), (1, 4)}
    points[4] = 3.3  # radii of 0.1 each, 0.3 apart
    assert queries.redundant_pairs(query.cards, points, QueryOptions(shape_threshold=0)) == [(0, 2), (2, 4)]
    assert queries.redundant_pairs(query.cards, points, QueryOptions(shape_threshold=0), True) == [(0, 2)]


def test_an_action_is_doubtful_if_uncertain_and_risky_and_worse_than_the_fleet():
    action, expert, size = np.array(
        [
            (0.5, 0.8, 1),
            (0.5, 0.7, 8),  # lacks the most cores
            (0.02, 0.3, 8),  # risky, but the model is sure
            (0.5, 0.1, 8),  # uncertain, but safe
            (0.5, 0.51, 8),  # lacks less than the fleet does
        ]
    ).T
    measured = survey.Survey(np.arange(5), None, None, None, action, expert, expert - action, size)
    assert survey.doubtful_entities(measured, 5, threshold=0.55) == [1, 0]


def test_prototypes_explain_all_if_they_part_the_levels_and_nothing_if_they_are_one():
    entity, expert = np.arange(8) // 2, np.repeat([0.04, 0.04, 0.64, 0.64], 2)
    for prototype, share in ((entity // 2, 1), (entity % 2, 0), (0 * entity, 0)):
        measured = survey.Survey(entity, None, prototype, None, None, expert, None, None)
        assert survey.explained(measured) == pytest.approx(share)


def said(query):
    return text_of(scripted(query).commands)


def test_the_script_follows_its_stated_rules(query):
    assert scripted(query).by == "scripted"
    assert said(query) == "a1 = -1; merge 1 4"
    query = query._replace(actions=())
    assert said(query._replace(pairs=((1, 2),))) == "1,2 = -1; 1 = 0"
    assert said(query._replace(pairs=((0, 1), (1, 4)))) == "merge 0 1"
    assert said(query._replace(pairs=(), short=0.9)) == "1 = 1"
    mixed = query._replace(pairs=(), cards=query.cards | {1: query.cards[1]._replace(mix=0.6)})
    assert (said(mixed), said(mixed._replace(slots=4))) == ("split 1", "1 = 0")


def validated(query, **change):
    """With a trial in which any command changes the estimate so."""
    before = Estimate(loss=1.0, explained=0.8, uncovered=0.1, hosts=10)
    estimate = lambda commands: before._replace(**change) if commands else before  # noqa: E731
    return query._replace(trial=types.SimpleNamespace(estimate=estimate))


@pytest.mark.parametrize(
    ("change", "harms"), [({"loss": 1.01}, False), ({"loss": 1.1}, True), ({"explained": 0.6}, True)]
)
def test_a_merge_that_harms_validation_is_reported_and_the_script_leaves_it(query, change, harms):
    query = validated(query, **change)
    assert ("merge" in said(query)) != harms
    assert ("harms validation" in effects.harm((Merge(1, 4),), query)) == harms


def test_under_kinds_the_script_votes_only_on_a_gross_shortfall_and_splits_only_to_gain(query):
    alike = query._replace(kinds=True)
    assert (said(validated(alike)), said(validated(alike, loss=1.01))) == ("merge 1 4", "skip")
    mixed = query._replace(
        kinds=True, pairs=((1, 2),), cards=query.cards | {1: query.cards[1]._replace(mix=1)}
    )
    assert (said(validated(mixed)), said(validated(mixed, explained=0.9))) == ("skip", "split 1")
    assert said(validated(mixed._replace(actions=(query.actions[0]._replace(expert=0.9),)))) == "a1 = -1"


def test_help_says_what_a_vote_does_under_the_loss_in_use(query):
    assert "adds no margin" in effects.help_for(query)
    assert "reserve more for it and VMs like it" in effects.help_for(query._replace(gates_move_rates=True))
    assert "vote on a pair: nothing changes" in effects.help_for(query._replace(kinds=True))
