"""A feedback log as a source: each logged query is put again at its step, whatever would be asked today."""

import collections
import dataclasses
import hashlib
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from protorail_jax.advice.table import Row
from protorail_jax.advice.targets import rows_of
from protorail_jax.core.errors import InputError
from protorail_jax.core.text import printable
from protorail_jax.core.votes import Vote
from protorail_jax.kitl import answers
from protorail_jax.kitl.dialogue import ActionVote, Labels, PairVote, PrototypeVote, Query, Reply
from protorail_jax.kitl.log import Line
from protorail_jax.kitl.query_building import Items
from protorail_jax.learning.examples import Examples
from protorail_jax.learning.host_loss import HostLoss
from protorail_jax.learning.prototype_policy import PrototypePolicy
from protorail_jax.learning.prototype_rules import FixedKinds, FreePrototypes, UsageGates
from protorail_jax.policy import Task
from protorail_jax.settings import QueryOptions
from protorail_jax.telemetry.trace import Trace

_AS_LOGGED = "use the log's flags and version, and drop the lines after any that you edit"


class Misfit(InputError):
    """A line of the log cannot be replayed in this run."""

    def __init__(self, line: Line, reason: str, remedy: str) -> None:
        super().__init__(printable(f"{line.place} does not fit this run: {reason}; {remedy}."))
        self.reason = reason


def not_undone(lines: Iterable[Line]) -> list[Line]:
    """An `undo` cancels the last answer about its model. Training went back too, so neither left a trace."""
    kept: list[Line] = []
    model_of = operator.itemgetter("policy", "fold", "seed")
    for line in lines:
        if line.entry["answer"] != answers.UNDO:
            kept.append(line)
        elif own := [each for each in kept if model_of(each.entry) == model_of(line.entry)]:
            kept.remove(own[-1])
        else:
            raise Misfit(line, "it undoes nothing", "delete it")
    return kept


def as_logged(name: str, policy: PrototypePolicy, lines: list[Line]) -> PrototypePolicy:
    """Under the recipe that the log was made with. Before format 3, kinds were fixed, or there were none."""
    earlier = [
        line.entry for line in lines if line.entry["policy"] == name and line.entry["format_version"] < 3
    ]
    if not earlier:
        return policy
    rule: FreePrototypes = FreePrototypes()
    if policy.kept_kinds or earlier[0]["settings"].get("kinds"):
        rule = FixedKinds()
    elif isinstance(policy.objective_for(Task()), HostLoss):
        rule = UsageGates()
    return dataclasses.replace(policy, recipe=dataclasses.replace(policy.recipe, rule=rule, head="quadratic"))


def settings_of(policy: PrototypePolicy, queries: QueryOptions) -> dict[str, Any]:
    """The flags that shape the queries. The budget is free, so that a dialogue can be made longer."""
    resolved = {
        name: value for name, value in vars(policy.resolved).items() if isinstance(value, str | int | float)
    }
    model = {flag: resolved.get(flag, value) for flag, value in policy.options.as_flags().items()}
    flags = model | queries.as_flags() | {"kinds": policy.rule.tells_kinds}
    return {flag: value for flag, value in flags.items() if flag != "query_budget"}


def digest_of(examples: Examples) -> str:
    """A hash of the training labels, by which a log knows its data."""
    return hashlib.sha256(np.stack([examples.target, examples.size]).tobytes()).hexdigest()[:16]


def asked(query: Query, labels: Labels) -> dict[str, Any]:
    """The `query` of a line."""
    return {
        "live": list(query.cards),
        "prototypes": list(query.prototypes),
        "pairs": [list(pair) for pair in query.pairs],
        "actions": [labels.vms[card.entity] for card in query.actions],
    }


class Replay:
    """The lines about one policy and fold."""

    def __init__(self, lines: Iterable[Line], entities: Mapping[str, int]) -> None:
        self.entities, self.waiting = entities, collections.defaultdict[int, list[Line]](list)
        for line in lines:
            self.waiting[line.entry["seed"]].append(line)

    def next_items(self, seed: int) -> Items | None:
        if not self.waiting[seed]:
            return None
        line = self.waiting[seed][0]
        query = line.entry["query"]
        for vm in query["actions"]:
            if self.entities.get(vm, -1) < 0:
                raise Misfit(line, f"the training data has no VM {vm[:60]!r}", "use the same --data")
        entities = tuple(self.entities[vm] for vm in query["actions"])
        return Items(
            line.entry["step"], tuple(query["prototypes"]), tuple(map(tuple, query["pairs"])), entities
        )

    def reply(self, query: Query) -> Reply | None:
        """None where the log has ended."""
        if not self.waiting[query.seed]:
            return None
        line = self.waiting[query.seed].pop(0)
        entry = line.entry
        if (entry["step"], entry["query"]["live"]) != (query.step, list(query.cards)):
            raise Misfit(line, f"the query at step {query.step} is not the one that it answers", _AS_LOGGED)
        try:
            return Reply(answers.parse(entry["answer"], query), entry["by"], str(entry.get("problem", "")))
        except answers.BadAnswer as problem:
            raise Misfit(line, str(problem), "correct its answer") from None

    def check_spent(self) -> None:
        for line in (line for lines in self.waiting.values() for line in lines):
            raise Misfit(line, "training ended before its query", "raise --query_budget to the log's")


def as_advice(lines: Iterable[Line], trace: Trace) -> tuple[tuple[Row, ...], list[str]]:
    """Turns a log into a vote of 1 or -1 on each VM that still exists, and lists the answers left over."""
    tally, known, lost = collections.Counter[str](), {vm: row for row, vm in enumerate(trace.vm_ids)}, []
    for line in lines:
        actions, left = line.entry["query"]["actions"], []
        try:
            commands = answers.commands_in(line.entry["answer"])
        except answers.BadAnswer as problem:
            raise Misfit(line, str(problem), "correct its answer") from None
        for command in commands:
            match command:
                case ActionVote(value=0) | PrototypeVote(value=0) | PairVote(value=0):
                    pass
                case ActionVote(position, value) if 0 <= position < len(actions):
                    tally[actions[position]] += value
                    left += [f"{actions[position]} = {value} (no such VM)"] * (actions[position] not in known)
                case _:
                    left.append(answers.text_of((command,)))
        lost += [f"{line.place}: {'; '.join(left)}"] * bool(left)
    # Not the sum: a log of several seeds repeats its votes, and one is strong already.
    votes = [Vote(1 if vote > 0 else -1, (known[vm],)) for vm, vote in tally.items() if vote and vm in known]
    return rows_of(votes, trace, "from a feedback log"), lost
