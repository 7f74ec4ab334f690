"""The page of `--expert=web`: what it shows of a query, and what its buttons mean."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jinja2
import numpy as np

from protorail_jax.core.text import counted
from protorail_jax.kitl import answers, effects, presenting
from protorail_jax.kitl.dialogue import (
    ActionVote,
    Command,
    Labels,
    Merge,
    Name,
    PairVote,
    PrototypeVote,
    Query,
    Split,
    VmVote,
)

MOST_LINES = 40  # members that are drawn under a prototype
MOST_SUGGESTIONS = 2000  # ids that the box for a VM offers

_TEMPLATE = jinja2.Environment(
    loader=jinja2.PackageLoader("protorail_jax.kitl"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
).get_template("dialogue.html.j2")


class Note(NamedTuple):
    """About the last click."""

    text: str = ""
    refused: Mapping[str, str] = {}  # its form, so that what was typed is shown again


class State(NamedTuple):
    subject: str
    version: int
    note: Note
    is_last: bool
    may_undo: bool
    may_go_on: bool
    sought: str  # the id of a VM to show, if any
    earlier: Sequence[Command]  # the answers to earlier queries


def refusal(form: Mapping[str, str], reason: str) -> Note:
    what = f"The name “{form['text']}”" if "text" in form else "That click"
    return Note(f"{what} was not taken in: {reason}.", form)


def _command(form: Mapping[str, str], query: Query) -> Command:
    button, slot = form.get("do", ""), form.get("slot", "")
    if button in ("vm -1", "vm 1"):
        ids = {str(row): vm for row, vm in enumerate(query.entities)}  # a form would alter some ids
        return VmVote(ids.get(form.get("row", ""), ""), int(button[3:]))
    if button == "name" and slot.isdecimal():
        return Name(int(slot[:6]), form.get("text", "").strip())
    return answers.command_of(f"merge {slot} {form.get('other', '')}" if button == "merge" else button)


def clicked(form: Mapping[str, str], draft: tuple[Command, ...], query: Query) -> tuple[Command, ...]:
    """`draft` with a button's command. A vote replaces one on the same thing, unless that was regrouped."""
    command = _command(form, query)
    if isinstance(command, PrototypeVote | PairVote | VmVote):
        for at, own in reversed(list(enumerate(draft))):
            if isinstance(own, Merge | Split) and set(own) & set(command[:-1]):
                break
            if type(own) is type(command) and own[:-1] == command[:-1]:
                if own == command:
                    raise answers.BadAnswer("this query has that vote already; a later query can add to it")
                draft = draft[:at] + draft[at + 1 :]
    answers.check((*draft, command), query)
    return (*draft, command)


def _points(values: np.ndarray, top: float) -> str:
    """For a polyline in a box of 100 by 100."""
    across = np.linspace(0, 100, len(values))
    return " ".join(f"{x:.1f},{100 - 100 * value / top:.1f}" for x, value in zip(across, values, strict=True))


def _top(*values: np.ndarray) -> float:
    """Of a chart's axis: the next of a few round shares."""
    highest = max(float(np.max(own, initial=0)) for own in values)
    return next((top for top in (0.05, 0.1, 0.25, 0.5, 0.75) if highest <= top), 1.0)


def _in_force(query: Query, labels: Labels, commands: Sequence[Command]) -> Iterator[tuple[str, str]]:
    """Each thing with votes, and their sum in words. `commands` add the VMs that are not trained on."""
    for slots, votes in query.slot_votes.items():
        kind = PairVote if slots[1:] else PrototypeVote
        yield " and ".join(effects.title(query, slot) for slot in slots), effects.tally(query, kind, votes)
    by_vm = collections.defaultdict(float, {labels.vms[at]: own for at, own in query.entity_votes.items()})
    for command in commands:
        if isinstance(command, VmVote) and query.entities[command.vm] < 0:
            by_vm[command.vm] += command.value
    yield from ((vm, effects.tally(query, ActionVote, votes)) for vm, votes in by_vm.items() if votes)


def waiting(subject: str, stopped: bool, note: Note) -> str:
    return _TEMPLATE.render(query=None, subject=subject, stopped=stopped, note=note)


def render(asked: Query, draft: tuple[Command, ...], labels: Labels, state: State) -> str:
    """The model as it stands after `draft`."""
    assert asked.trial
    query = asked.trial.query((*draft, VmVote(state.sought, 0)) if state.sought else draft)
    actions = {labels.vms[card.entity]: card for card in query.actions}
    members = {
        slot: query.profiles[list(card.members[:: -(-len(card.members) // MOST_LINES) or 1])]
        for slot, card in query.cards.items()
    }
    profiles = [card.profile for card in query.cards.values()]
    top = _top(*members.values(), *profiles, *(card.by_time for card in query.actions))
    return _TEMPLATE.render(
        state._asdict(),
        query=query,
        labels=labels,
        actions=actions,
        doubtful=[labels.vms[card.entity] for card in asked.actions],
        members=members,
        top=top,
        points=lambda values: _points(values, top),
        said=effects.acknowledged(draft, asked),
        harm=effects.harm(draft, asked),
        in_force=dict(_in_force(query, labels, [*state.earlier, *draft])),
        now=asked.trial.estimate(draft),
        unanswered=asked.trial.unanswered(),
        on_prototype=effects.effects_of(query, PrototypeVote),
        on_pair=effects.effects_of(query, PairVote),
        on_vm=effects.effects_of(query, ActionVote),
        vms=list(query.entities),
        most_suggestions=MOST_SUGGESTIONS,
        longest_name=answers.LONGEST_NAME,
        counted=counted,
        examples=presenting.examples,
        effects=effects,
    )
