"""What answers do, in words: the help before they are given, and the acknowledgement after."""

from protorail_jax.core.text import counted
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


def _votes(query: Query) -> dict[type, tuple[str, str]]:
    """What a bad vote and a good one do, by what is voted on."""
    more, less = "63% of its size more", "47% of its rate"
    effects = {
        PrototypeVote: ("it is pulled harder to its members", "it is pulled less"),
        PairVote: ("the two are pushed apart harder", "they are pushed less"),
        ActionVote: (
            "the model fits the VM more closely, which adds no margin",
            "it fits the VM less closely",
        ),
    }
    if query.gates_move_rates:
        effects[ActionVote] = "the model learns to reserve more for it and VMs like it", "they reserve less"
    if query.kinds:
        effects[ActionVote] = f"the VM reserves {more}, added after the model", f"the VM reserves {less}"
        effects[PrototypeVote] = (
            "the model learns to reserve up to twice as much for this kind, also for VMs that join it later",
            "it learns to reserve down to half as much",
        )
    if query.kinds and not query.gates_move_rates:  # an earlier release's log is being continued
        effects[PrototypeVote] = f"each of its VMs reserves {more}", f"each of its VMs reserves {less}"
        effects[PairVote] = ("nothing changes, since training does not move these kinds",) * 2
    return effects


def vote_help(query: Query, kind: type) -> str:
    bad, good = _votes(query)[kind]
    return bad if bad == good else f"if bad, {bad}; if good, {good}"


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


def _on_a_vm(vm: str, value: int, earlier: tuple[Command, ...], query: Query) -> str:
    entity = query.entities[vm]
    if entity < 0 and not query.kinds:
        return f"{vm} is not among the training VMs, so the vote acts only as saved advice"
    if entity < 0 or not (query.kinds and query.trial):
        return f"{vm}: {_votes(query)[ActionVote][value > 0]}"
    before, after = (
        next(
            card for card in query.trial.query((*earlier, VmVote(vm, vote))).actions if card.entity == entity
        )
        for vote in (0, value)
    )
    return f"{vm} now reserves {after.action:.0%} of its size, not {before.action:.0%}"


def _said(command: Command, earlier: tuple[Command, ...], query: Query) -> str:
    def members(commands: tuple[Command, ...]) -> dict[int, str]:
        cards = query.trial.query(commands).cards if query.trial else {}
        return {slot: f"P{slot} has {counted(len(card.members), 'VM')}" for slot, card in cards.items()}

    match command:
        case PrototypeVote(value=0) | PairVote(value=0) | ActionVote(value=0) | VmVote(value=0):
            return "No opinion, so nothing changes"
        case PrototypeVote(slot, value):
            return f"P{slot}: {_votes(query)[PrototypeVote][value > 0]}"
        case PairVote(first, second, value):
            return f"P{first} and P{second}: {_votes(query)[PairVote][value > 0]}"
        case ActionVote(position, value):
            named = [vm for vm, entity in query.entities.items() if entity == query.actions[position].entity]
            unnamed = f"a{position + 1}: {_votes(query)[ActionVote][value > 0]}"
            return _on_a_vm(named[0], value, earlier, query) if named else unnamed
        case VmVote(vm, value):
            return _on_a_vm(vm, value, earlier, query)
        case Merge():
            sizes = [text for slot, text in members((*earlier, command)).items() if slot == min(command)]
            return "; ".join([f"P{max(command)} is merged into P{min(command)}", *sizes])
        case Split(slot):
            others = members(earlier).keys() - {slot}
            sizes = [text for own, text in members((*earlier, command)).items() if own not in others]
            return "; ".join([f"P{slot} is split", *sizes])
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
            "kind is the VMs nearest to one centre. A kind that is now mostly of other VMs is renamed."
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
