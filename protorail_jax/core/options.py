"""Frozen, self-checking option records, from which the command line builds its flags.

Modules that define options import nothing heavy, so that `--help` stays fast.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from protorail_jax.core import own_files
from protorail_jax.core.errors import InputError


def option(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    own: bool = False,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> Any:
    """A dataclass field that is also a flag of the same name. With `own`, it takes a user's part too."""
    bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    bounds = {word: bound for word, bound in bounds.items() if bound is not None}
    metadata = {"help": help, "choices": choices, "own": own, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def shared(record: type["Options"], name: str, **changes: Any) -> Any:
    """The option `name` as `record` declares it, for another record. `changes` are `default` or `help`."""
    field = record.__dataclass_fields__[name]
    default = changes.pop("default", field.default)
    return dataclasses.field(default=default, metadata={**field.metadata, **changes})


def _within(value: float, word: str, bound: float) -> bool:
    holds = {"above": value > bound, "at least": value >= bound, "below": value < bound}
    return math.isfinite(value) and holds.get(word, value <= bound)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Base of all option records: refuses a value outside its field's choices or bounds."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata.get("own") and own_files.names_a_part(value):
                object.__setattr__(self, field.name, value := own_files.part_at(value))
            if value is None or (field.metadata.get("own") and not isinstance(value, str)):
                continue
            choices, bounds = field.metadata.get("choices"), field.metadata.get("bounds", {})
            if choices and value not in choices:
                known = ", ".join(choices) + ", or FILE.py:NAME" * field.metadata["own"]
                raise InputError(f"--{field.name}={value} is unknown; use one of {known}.")
            if not all(_within(value, word, bound) for word, bound in bounds.items()):
                allowed = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items())
                raise InputError(f"--{field.name}={value} is out of range; it must be {allowed}.")

    def as_flags(self) -> dict[str, Any]:
        """Each value as JSON can hold it: a user's part goes by its name."""
        flags = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for field in dataclasses.fields(self):
            if field.metadata.get("own") and not isinstance(flags[field.name], str | None):
                flags[field.name] = own_files.reference_to(flags[field.name])
        return flags
