"""What answers do, in words: the help before they are given, and the acknowledgement after."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from protorail_jax.core.text import counted
from protorail_jax.core.votes import extra_share, gate
from protorail_jax.kitl.dialogue import (
    HARMFUL_REGROUPED,
    ActionVote,
    Command,
    Estimate,
    Merge,
    Name,
    PairVote,
    PrototypeVote,
    Query,
    Split,
    VmVote,
)

ESTIMATE = "an estimate on held-out hours, before calibration adds a margin"


class Effect(NamedTuple):
    """What a first vote does."""

    button: str
    text: str


def effects_of(query: Query, kind: type) -> tuple[Effect, Effect]:
    """Of a bad vote and of a good one, by the `kind` of vote."""
    more, less = "Reserve more", "Reserve less"
    added, up, down = extra_share(np.array(-1.0)), gate(np.array(-1.0)), gate(np.array(1.0))
    if kind is PairVote and query.kinds and not query.gates_move_rates:  # in an earlier release's log
        return (Effect("", "nothing changes, since training does not move these kinds"),) * 2
    if kind is PairVote:
        return Effect("Push apart", "the two are pushed apart harder"), Effect(
            "Push less", "they are pushed less"
        )
    if kind is PrototypeVote and query.kinds and query.gates_move_rates:
        return (
            Effect(
                more,
                f"the model learns to reserve up to {up:.1f} times as much, also for VMs that join later",
            ),
            Effect(less, f"it learns to reserve down to {down:.0%} as much"),
        )
    if query.kinds:
        who = "each of its VMs" if kind is PrototypeVote else "the VM"
        return (
            Effect(more, f"{who} reserves {added:.0%} of its size more, added after the model"),
            Effect(less, f"{who} reserves {down:.0%} of its rate"),
        )
    if kind is PrototypeVote:
        return Effect("Pull harder", "it is pulled harder to its members"), Effect(
            "Pull less", "it is pulled less"
        )
    if query.gates_move_rates:
        return (
            Effect(more, "the model learns to reserve more for it and VMs like it"),
            Effect(less, "they reserve less"),
        )
    return (
        Effect("Fit closer", "the model fits the VM more closely, which adds no margin"),
        Effect("Fit looser", "it fits the VM less closely"),
    )


def vote_help(query: Query, kind: type) -> str:
    bad, good = (effect.text for effect in effects_of(query, kind))
    return bad if bad == good else f"if bad, {bad}; if good, {good}"


def tally(query: Query, kind: type, votes: float) -> str:
    """Summed `votes` in words, such as 2 × “Reserve more”."""
    return f"{abs(votes):g} × “{effects_of(query, kind)[votes > 0].button}”" if votes else "no vote"


def title(query: Query, slot: int) -> str:
    return f"P{slot} ({query.cards[slot].name})" if query.cards[slot].name else f"P{slot}"


def help_for(query: Query) -> str:
    return f"""\
1 = -1          vote on prototype 1 (1 good, 0 no opinion, -1 bad): {vote_help(query, PrototypeVote)}
4,1 = -1        vote on a pair: {vote_help(query, PairVote)}
a1 = -1         vote on the VM of action a1: {vote_help(query, ActionVote)}
merge 4 1       make one prototype of two; it keeps the lower number
split 2         make two prototypes of 2
name 2 batch    call prototype 2 "batch"
skip            no answer to this query
Put ; between several answers."""


def _reserves(now: float, before: float) -> str:
    if f"{now:.0%}" == f"{before:.0%}":
        return f"still reserves {now:.0%} of its size"
    return f"now reserves {now:.0%} of its size, not {before:.0%}"


def _weighed(query: Query, kind: type, before: float, value: int) -> str:
    """A vote that only scales a part of the loss."""
    effect, (was, now) = effects_of(query, kind)[before + value > 0], gate(np.array([before, before + value]))
    if not effect.button:
        return effect.text
    return f"{effect.text if before + value else 'the votes cancel'} (a factor of {now:.2f}, from {was:.2f})"


def _in_all(query: Query, kind: type, before: float, value: int) -> str:
    return f". With the earlier ones, that makes {tally(query, kind, before + value)}" if before else ""


def _on_a_vm(vote: VmVote, earlier: tuple[Command, ...], query: Query) -> str:
    if (entity := query.entities[vote.vm]) < 0:
        acts = "acts as advice, after the model" if query.kinds else "is only saved as advice"
        return f"{vote.vm} is not among the training VMs, so the vote {acts}"
    votes = query.entity_votes.get(entity, 0)
    if query.kinds and query.trial:
        before, after = (
            next(card.action for card in query.trial.query((*earlier, own)).actions if card.entity == entity)
            for own in (vote._replace(value=0), vote)
        )
        said = f"{vote.vm} {_reserves(after, before)}"
    else:
        said = f"{vote.vm}: {_weighed(query, ActionVote, votes, vote.value)}"
    return said + _in_all(query, ActionVote, votes, vote.value)


def _on_a_prototype(vote: PrototypeVote, earlier: tuple[Command, ...], query: Query) -> str:
    assert query.trial
    before, (slot, value) = query.trial.query(earlier), vote
    card, votes = before.cards[slot], before.slot_votes.get((slot,), 0)
    if not query.kinds:
        said = f": {_weighed(query, PrototypeVote, votes, value)}"
    elif query.gates_move_rates:
        was, now = gate(np.array([votes, votes + value]))
        rise = now / (was + card.action * (now - was))  # of the rate, when its odds follow the gate
        hosts = query.trial.estimate(earlier).hosts * card.load * (rise - 1)
        said = (
            f" reserves {card.action:.0%} of its size. Once learned, this vote moves that by about "
            f"{100 * card.action * (rise - 1):+z.0f} points, or {hosts:+z.1f} hosts"
        )
    else:
        said = f" {_reserves(query.trial.query((*earlier, vote)).cards[slot].action, card.action)}"
    return title(before, slot) + said + _in_all(query, PrototypeVote, votes, value)


def _regrouped(command: Merge | Split, before: Query, after: Query) -> Iterator[str]:
    """Each prototype that the command is about, or whose name or votes it changed."""

    def marks(query: Query) -> dict[int, tuple[str, float]]:
        return {slot: (card.name, query.slot_votes.get((slot,), 0)) for slot, card in query.cards.items()}

    was = marks(before)
    for slot, (name, votes) in marks(after).items():
        if slot in command or (name, votes) != was.get(slot):
            under = f" under {tally(after, PrototypeVote, votes)}" if before.slot_votes else ""
            yield f"{title(after, slot)} has {counted(len(after.cards[slot].members), 'VM')}{under}"
    gone = [name for name, _ in was.values() if not any(name in card.name for card in after.cards.values())]
    yield from (f"none is called {name} any more" for name in gone)


def _said(command: Command, earlier: tuple[Command, ...], query: Query) -> str:
    trial = query.trial
    match command:
        case PrototypeVote(value=0) | PairVote(value=0) | ActionVote(value=0) | VmVote(value=0):
            return "No opinion, so nothing changes"
        case PrototypeVote() if trial:
            return _on_a_prototype(command, earlier, query)
        case PrototypeVote(slot, value):
            return f"P{slot}: {_weighed(query, PrototypeVote, query.slot_votes.get((slot,), 0), value)}"
        case PairVote(first, second, value):
            votes = (trial.query(earlier) if trial else query).slot_votes.get(tuple(sorted(command[:2])), 0)
            return f"P{first} and P{second}: {_weighed(query, PairVote, votes, value)}"
        case ActionVote(position, value):
            entity = query.actions[position].entity
            for vm in (vm for vm, own in query.entities.items() if own == entity):
                return _on_a_vm(VmVote(vm, value), earlier, query)
            return f"a{position + 1}: {_weighed(query, ActionVote, query.entity_votes.get(entity, 0), value)}"
        case VmVote():
            return _on_a_vm(command, earlier, query)
        case Merge() | Split():
            done = f"merged into P{min(command)}" if isinstance(command, Merge) else "split"
            changes = (
                _regrouped(command, trial.query(earlier), trial.query((*earlier, command))) if trial else ()
            )
            return "; ".join([f"P{max(command)} is {done}", *changes])
        case Name(slot, text):
            return f"P{slot} is called {text}"
    raise ValueError(f"{command} is no answer to a query.")


def harm(commands: tuple[Command, ...], query: Query) -> str:
    """Why the merges and splits among `commands` look wrong, if they do."""
    if not (query.trial and any(isinstance(command, Merge | Split) for command in commands)):
        return ""
    before, after = query.trial.estimate(()), query.trial.estimate(commands)
    if not after.harms(before):
        return ""
    if after.regrouped > HARMFUL_REGROUPED:
        return (
            f"This harms the kinds: {after.regrouped:.0%} of VMs move to one that you did not mean, since a "
            "kind is the VMs nearest to one centre. A kind that is now mostly of other VMs loses its votes."
        )
    return (
        f"This harms validation: on held-out hours the prototypes explain {after.explained:.0%} of how VMs "
        f"differ ({before.explained:.0%} before), "
        f"and the loss is {after.loss:.3g} ({before.loss:.3g} before)."
    )


def acknowledged(commands: tuple[Command, ...], query: Query) -> list[str]:
    """A sentence for each command."""
    return [f"{_said(command, commands[:count], query)}." for count, command in enumerate(commands)]


def compared(now: Estimate, other: Estimate, when: str) -> str:
    return (
        f"{now.hosts:.1f} hosts, with {now.uncovered:.1%} of use above its reservation; "
        f"{when} {other.hosts:.1f} and {other.uncovered:.1%} ({ESTIMATE})."
    )
