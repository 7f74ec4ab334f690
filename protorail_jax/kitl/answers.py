"""The one language of answers: a person types it, a language model writes it, and the log keeps it."""

import json
import re
from collections.abc import Collection

from protorail_jax.core.text import printable
from protorail_jax.kitl.dialogue import (
    ActionVote,
    Command,
    Merge,
    Name,
    PairVote,
    PrototypeVote,
    Query,
    Split,
    Undo,
    VmVote,
)

LONGEST_NAME = 60

_SLOT, _VOTE = r"p?(\d{1,6})", r"\s*=\s*([+-]?[01])"
_FORMS = {
    PrototypeVote: _SLOT + _VOTE,
    PairVote: rf"\(?{_SLOT}\s*,\s*{_SLOT}\)?{_VOTE}",
    ActionVote: r"a(\d{1,6})" + _VOTE,
    Merge: rf"merge[\s(]+{_SLOT}[\s,]+{_SLOT}\)?",
    Split: rf"split[\s(]+{_SLOT}\)?",
    Name: rf"name\s+{_SLOT}\s+(.+)",
}
# An id is quoted as in JSON, if need be. Without `vm`, it must not read as a prototype or an action.
_QUOTED = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_VM_VOTE = re.compile(
    rf"(?P<word>(?i:vm)\s+)?(?:(?P<quoted>{_QUOTED})|(?P<bare>.+?))\s*=\s*(?P<vote>[+−-]?[01])"
)
_PART = re.compile(rf"\s*(?i:vm\s+)?{_QUOTED}[^;\n]*|[^;\n]+")
UNDO = "undo"
_WRITTEN = {PrototypeVote: "{} = {}", PairVote: "{},{} = {}", Merge: "merge {} {}", Split: "split {}"}


class BadAnswer(ValueError):
    """Says what is wrong, to whoever gave the answer."""


def command_of(text: str, vms: Collection[str] = ()) -> Command:
    """Reads one command from `text`, or raises BadAnswer. The `vms` can be named without the word `vm`."""
    for kind, form in _FORMS.items():
        if found := re.fullmatch(form, text if kind is Name else text.replace("−", "-"), re.I | re.ASCII):
            if kind is Name:
                return Name(int(found[1]), found[2])
            if kind is ActionVote:
                return ActionVote(int(found[1]) - 1, int(found[2]))
            return kind(*map(int, found.groups()))
    if found := _VM_VOTE.fullmatch(text):
        vm = found["bare"] or json.loads(found["quoted"], strict=False)
        if vm in vms or found["word"]:
            return VmVote(vm, int(found["vote"].replace("−", "-")))
    raise BadAnswer(f"{text[:60]!r} is not an answer")


def _written(command: Command) -> str:
    match command:
        case ActionVote(position, value):
            return f"a{position + 1} = {value}"
        case VmVote(vm, value):
            return f"vm {json.dumps(vm, ensure_ascii=False)} = {value}"
        case Undo():
            return UNDO
        case Name(slot, text):
            return f"name {slot} {text}"
    return _WRITTEN[type(command)].format(*command)


def text_of(commands: tuple[Command, ...]) -> str:
    """A whole answer, as `parse` reads it back."""
    return "; ".join(map(_written, commands)) or "skip"


def _slots(command: Command) -> tuple[int, ...]:
    match command:
        case PairVote(first, second, _) | Merge(first, second):
            return first, second
        case PrototypeVote(slot, _) | Split(slot) | Name(slot, _):
            return (slot,)
    return ()


def check(commands: tuple[Command, ...], query: Query) -> None:
    """Raises BadAnswer unless each of the `commands` is possible in `query` after those before it."""
    live, voted = set(query.cards), set[tuple[type, frozenset]]()
    names = {slot: card.name for slot, card in query.cards.items()}
    for command in commands:
        slots = _slots(command)
        if unknown := set(slots) - live:
            raise BadAnswer(f"there is no prototype {min(unknown)}, only {', '.join(map(str, sorted(live)))}")
        if len(set(slots)) < len(slots):
            raise BadAnswer(f"{_written(command)!r} needs two different prototypes")
        if isinstance(command, PrototypeVote | PairVote | ActionVote | VmVote):
            subject = type(command), frozenset(command[:-1])
            if subject in voted:
                raise BadAnswer(f"{_written(command)!r} is a second vote on the same thing")
            voted.add(subject)
        if isinstance(command, Merge | Split):  # its slots now stand for other VMs
            voted = {(kind, on) for kind, on in voted if kind in (ActionVote, VmVote) or on.isdisjoint(slots)}
        match command:
            case ActionVote(position, _) if not 0 <= position < len(query.actions):
                raise BadAnswer(f"this query has no action a{position + 1}")
            case VmVote(vm, _) if vm not in query.entities:
                raise BadAnswer(f"the data has no VM {vm[:60]!r}")
            case Name(_, text) if printable(text) != text or ";" in text or not 0 < len(text) <= LONGEST_NAME:
                raise BadAnswer(f"a name has 1 to {LONGEST_NAME} printable characters, and no ;")
            case Name() | Merge() | Split() if advised := [s for s in slots if names.get(s) in query.advised]:
                raise BadAnswer(f"--advice names {names[advised[0]]!r}, so that kind stays as it is")
            case Name(slot, text) if query.kinds and text in (names[own] for own in names if own != slot):
                raise BadAnswer(f"another kind is called {text!r}")
            case Name(slot, text):
                names[slot] = text
            case Merge():
                live.remove(max(slots))
                names.pop(max(slots), None)
            case Split() if len(live) == query.slots:
                raise BadAnswer(f"there is room for {query.slots} prototypes, so merge two before a split")
            case Split():
                live.add(min(set(range(query.slots)) - live))
    needed = query.advised.intersection(card.name for card in query.cards.values())
    if needed and query.trial and any(isinstance(command, Merge | Split) for command in commands):
        for name in needed.difference(card.name for card in query.trial.query(commands).cards.values()):
            raise BadAnswer(f"--advice names {name!r}, and this would regroup the VMs of that kind")


def commands_in(text: str, vms: Collection[str] = ()) -> tuple[Command, ...]:
    """Reads `text` without checking it against a query. The `vms` can be named without the word `vm`."""
    parts = [part.strip() for part in _PART.findall(text)]
    return tuple(command_of(part, vms) for part in parts if part.lower() not in ("", "skip"))


def parse(text: str, query: Query) -> tuple[Command, ...]:
    """All of `text`, or BadAnswer. Any VM or live prototype may be named, not only those in question."""
    commands = commands_in(text, query.entities)
    check(commands, query)
    return commands
