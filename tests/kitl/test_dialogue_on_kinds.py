"""The dialogue under `protorail`, where prototypes are kinds and votes act on the rates."""

import itertools
import re
import types

import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.advice.table import Row, save_rows
from protorail_jax.kitl import effects
from protorail_jax.kitl.answers import BadAnswer, parse
from protorail_jax.kitl.dialogue import Merge, Reply, Split
from protorail_jax.learning import kinds
from protorail_jax.model import signature

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA = {"synthetic_vms": 60, "synthetic_days": 8}
FLAGS = DATA | {"steps": 100, "seeds": 1, "action_threshold": 0}
VM = "synthetic-07"


def asked(text, **flags):
    """The model after this answer to the first query, and that query."""
    queries = []

    def source(query):
        queries.append(query)
        return Reply(parse(text, query), "test")

    return pr.train(expert=source, query_budget=1, **FLAGS | flags), queries[0]


def rates(model):
    return pr.recommend(None, model, **DATA).set_index("vm_id")


@pytest.fixture(scope="module")
def plain():
    return asked("skip")


@pytest.mark.slow
def test_a_vote_does_what_it_is_said_to_and_is_saved_as_advice(plain, tmp_path):
    text = f"{VM} = -1; name 0 quiet; 0 = 1"
    model, query = asked(text, out=tmp_path)
    commands = parse(text, query)
    before, after = (query.trial.query((commands[0]._replace(value=vote),)).actions for vote in (0, -1))
    ((was, now),) = [(a.action, b.action) for a, b in zip(before, after, strict=True) if a.action != b.action]
    assert now == pytest.approx(min(was + 1 - np.exp(-1), 1), abs=0.1) and now > was + 0.3
    assert f"reserves {now:.0%} of its size, not {was:.0%}" in effects.acknowledged(commands, query)[0]
    assert query.trial.estimate(commands[:1]).hosts > query.trial.unanswered().hosts

    saved = pd.read_csv(tmp_path / "advice.csv")
    assert dict(zip(saved["target"], saved["vote"], strict=True)) == {"quiet": 1, VM: -1}
    assert rates(model)["rate"][VM] > rates(plain[0])["rate"][VM] + 0.3
    replayed = pr.train(feedback=tmp_path / "feedback.jsonl", **FLAGS)
    pd.testing.assert_frame_equal(rates(replayed), rates(model))


@pytest.mark.slow
def test_training_moves_a_kind_about_as_far_as_its_vote_is_said_to():
    (plain, _), (model, query) = (asked(text, steps=300) for text in ("skip", "0 = -1"))
    (said,) = effects.acknowledged(parse("0 = -1", query), query)
    members = [vm for vm, entity in query.entities.items() if entity in query.cards[0].members]
    before, after = (rates(each).eval("rate / caution").reindex(members).mean() for each in (plain, model))
    assert 100 * (after - before) == pytest.approx(int(re.search(r"about (\S+) points", said)[1]), rel=0.35)


def test_kinds_keep_members_and_names_of_their_own_through_a_merge_and_a_split(plain):
    model, query = asked("merge 0 1; split 0; split 2")
    names = [each.name for each in model.prototypes]
    assert len(set(names)) == len(names) == 7 and all(names) and all(map(kinds.is_automatic, names))
    shared = model.parameters["prototypes"][model.parameters["alive"], signature.SIZE :]
    assert (shared == shared[0]).all()
    after = query.trial.query(parse("split 2", query))
    assert all(card.share > 0 for card in after.cards.values())
    assert query.trial.estimate(parse("split 2", query)).hosts == pytest.approx(
        query.trial.estimate(()).hosts, rel=0.02
    )
    with pytest.raises(BadAnswer, match="another kind"):
        parse(f"name 0 {query.cards[1].name}", query)


def test_a_merge_that_regroups_the_fleet_is_reported_and_names_follow_the_vms(plain):
    query = plain[1]
    commands = max(
        ((Merge(*pair),) for pair in itertools.combinations(query.cards, 2)),
        key=lambda own: query.trial.estimate(own).regrouped,
    )
    assert "did not mean" in effects.harm(commands, query)
    after = query.trial.query(commands).cards
    assert len({card.name for card in after.values()}) == len(query.cards) - 1
    assert not effects.harm(parse("name 0 quiet", query), query)


def test_a_persons_names_and_votes_last_through_any_split_and_merge(plain):
    query = plain[1]
    for slot in query.cards:
        given = parse(f"name {slot} nights 9; {slot} = -1", query)  # an automatic name could read so too
        split = query.trial.query((*given, Split(slot)))
        assert split.cards[slot].name == "nights 9" and split.slot_votes == {(slot,): -1, (6,): -1}
        others = query.cards.keys() - {slot}
        assert all(split.cards[other].name == query.cards[other].name for other in others)
        for merge in (Merge(slot, other) for other in others):
            merged = query.trial.query((*given, merge))
            assert merged.cards[min(merge)].name == "nights 9"
            votes = "1 × “Reserve more”" if merged.slot_votes else "no vote"
            said = effects.acknowledged((*given, merge), query)[-1]
            assert f"(nights 9) has {len(merged.cards[min(merge)].members)} VMs under {votes}" in said
    assert query.trial.query(parse("name 0 a; name 1 b; merge 1 0", query)).cards[0].name == "a + b"


def test_a_vote_is_acknowledged_on_top_of_the_earlier_ones(plain):
    query = plain[1]
    vote, rate = parse("0 = -1", query), query.cards[0].action
    said = effects.acknowledged(3 * vote, query)
    odds = rate / (1 - rate) * np.exp(np.tanh(1))
    assert (
        f"reserves {rate:.0%} of" in said[0] and f"{100 * (odds / (1 + odds) - rate):+.0f} points" in said[0]
    )
    assert "+0.0 hosts" in said[2] and "that makes 3 × “Reserve more”" in said[2]


def test_no_merge_regroups_a_kind_that_advice_names(plain):
    query = plain[1]
    name, regrouped = query.cards[2].name, query._replace(cards={0: query.cards[0]})
    trial = types.SimpleNamespace(query=lambda _: regrouped)
    with pytest.raises(BadAnswer, match=f"{name}', and this would regroup"):
        parse("merge 0 1", query._replace(advised=frozenset([name]), trial=trial))


def test_standing_advice_shows_in_the_dialogue_and_keeps_its_kind(plain, tmp_path):
    kind = plain[1].cards[0].name
    (tmp_path / "given.csv").write_text(f"target,vote\n{kind},-1\n")
    _, query = asked(f"{VM} = -1", advice=tmp_path / "given.csv", out=tmp_path)
    assert list(pd.read_csv(tmp_path / "advice.csv")["target"]) == [kind, VM]
    assert (
        query.cards[0].short < plain[1].cards[0].short or query.cards[0].wasteful > plain[1].cards[0].wasteful
    )
    for text in ("name 0 other", "merge 1 0", "split 0"):
        with pytest.raises(BadAnswer, match="--advice names"):
            parse(text, query)


def test_saved_advice_never_replaces_a_file_that_differs(tmp_path):
    (tmp_path / "advice.csv").write_text("target,vote\nmine,-1\n")
    saved = [save_rows([Row(vm, -1)], tmp_path).name for vm in ("a", "b", "a")]
    assert saved == ["advice.1.csv", "advice.2.csv", "advice.1.csv"]
    assert "mine" in (tmp_path / "advice.csv").read_text()
