"""A dialogue's votes as standing advice, which carries them to another training."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from protorail_jax.core import files
from protorail_jax.core.votes import Vote
from protorail_jax.kitl import answers, standing
from protorail_jax.kitl.dialogue import ActionVote, PairVote, PrototypeVote
from protorail_jax.kitl.log import Line
from protorail_jax.kitl.replay import Misfit
from protorail_jax.telemetry.trace import Trace

FILE_NAME = "advice.csv"


def from_log(lines: Iterable[Line], trace: Trace) -> tuple[tuple[standing.Row, ...], list[str]]:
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
    return standing.rows_of(votes, trace, "from a feedback log"), lost


def save(rows: Sequence[standing.Row], folder: Path) -> Path:
    """Writes advice.csv, or advice.1.csv and so on if a different file has that name. Returns the path."""
    numbered = (f"advice.{number}.csv" for number in itertools.count(1))
    with files.draft_in(folder) as draft:
        standing.write(draft / FILE_NAME, rows)
        content = (draft / FILE_NAME).read_bytes()
        paths = (folder / name for name in itertools.chain([FILE_NAME], numbered))
        path = next(
            own for own in paths if not own.exists() or (own.is_file() and own.read_bytes() == content)
        )
        return (draft / FILE_NAME).replace(path)
