"""Stated rules in place of an expert, for unattended runs. They read the query and nothing else."""

from protorail_jax.kitl import answers
from protorail_jax.kitl.dialogue import (
    HARMFUL_EXPLAINED,
    ActionCard,
    ActionVote,
    Command,
    Merge,
    PairVote,
    PrototypeCard,
    PrototypeVote,
    Query,
    Reply,
    Split,
    pattern_gap,
)

ALIKE = 0.35  # patterns that differ by less are one kind
MARKEDLY = 0.1  # more often short than all examples are
SLIGHT = 0.005
GROSS = 0.3  # of its size, that a VM lacks on average: half of what a vote adds under kinds


def _verdict(card: PrototypeCard | ActionCard, query: Query) -> int:
    if card.short > query.short + MARKEDLY:
        return -1
    return int(card.short <= query.short / 2)


def _is_sound(change: Merge | Split, earlier: list[Command], query: Query) -> bool:
    """With the reply's earlier changes, it does no harm to validation, nor to a kind that advice names."""
    try:
        answers.check((*earlier, change), query)
    except answers.BadAnswer:
        return False
    if not query.trial:
        return True
    before, after = query.trial.estimate(()), query.trial.estimate((*earlier, change))
    if after.harms(before):
        return False
    # k-means has already fitted the kinds, so a split must help, and a merge must cost very little.
    gain, rise = after.explained - before.explained, after.loss - before.loss
    is_free = gain > -SLIGHT and rise < SLIGHT * abs(before.loss)
    return not query.kinds or (gain > HARMFUL_EXPLAINED if isinstance(change, Split) else is_free)


def scripted(query: Query, alike: float = ALIKE) -> Reply:
    """Merges what is alike or deserted, splits what is mixed, and votes on the rest by its risk."""
    changes: list[Command] = []
    votes: list[Command] = []
    changed: set[int] = set()
    for first, second in query.pairs:
        cards = query.cards[first], query.cards[second]
        if changed & {first, second}:
            continue
        if not any(card.deserted for card in cards) and pattern_gap(*cards) >= alike:
            votes.append(PairVote(first, second, -1))  # they differ, so push them apart
        elif _is_sound(Merge(first, second), changes, query):
            changes.append(Merge(first, second))
            changed |= {first, second}
    for slot in query.prototypes:
        card = query.cards[slot]
        may_split = not changes and len(query.cards) < query.slots and card.share > 1 / len(query.cards)
        if may_split and card.mix > alike and _is_sound(Split(slot), changes, query):
            changes.append(Split(slot))
        elif slot not in changed:
            votes.append(PrototypeVote(slot, _verdict(card, query)))
    votes += [ActionVote(position, _verdict(card, query)) for position, card in enumerate(query.actions)]
    if query.kinds:  # a vote overrides the rate, so these rules vote only on a gross shortfall
        gross = [card.expert - card.action > GROSS for card in query.actions]
        votes = [ActionVote(position, -1) for position, is_gross in enumerate(gross) if is_gross]
    return Reply((*votes, *changes), "scripted")
