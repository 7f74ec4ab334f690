"""What a command tells its user beside the result, and which of that makes an output unsafe to apply."""

import dataclasses
import typing
from collections.abc import Iterable
from typing import Literal, NamedTuple

from protorail_jax.core.errors import InputError, UnsafeError
from protorail_jax.core.options import Options, option

Cause = Literal[
    "stale_data",
    "stale_model",
    "drift",
    "unmatched_pin",
    "missing_vms",
    "blown_budget",
    "short_history",
    "coarse_samples",
    "unknown_size",
    "conflicting_inputs",
    "platform_terms",
]
CAUSES: tuple[Cause, ...] = typing.get_args(Cause)


class Notice(NamedTuple):
    """A warning. While one with a `cause` holds, the outputs for applying are withheld."""

    text: str
    cause: Cause | None = None

    def with_cause(self) -> str:
        return f"[{self.cause}] {self.text}" if self.cause else self.text


def causes_of(notices: Iterable[Notice]) -> list[Cause]:
    """The causes that the notices have, each once and in the order of CAUSES."""
    found = {notice.cause for notice in notices}
    return [cause for cause in CAUSES if cause in found]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SafetyOptions(Options):
    """Safety. While a cause holds, scripts and patches are withheld, and the exit code is 3."""

    allow: tuple[str, ...] = option((), f"Accept these causes, or all: {', '.join(CAUSES)}")
    strict: bool = option(False, "While a cause holds, write nothing at all")

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := [name for name in self.allow if name not in (*CAUSES, "all")]:
            raise InputError(f"--allow={unknown[0]} is no cause; use all, or any of {', '.join(CAUSES)}.")

    def blocking(self, notices: Iterable[Notice]) -> list[Notice]:
        """The notices with a cause that the user has not accepted."""
        return [each for each in notices if each.cause and not {each.cause, "all"} & set(self.allow)]

    def check_strict(self, notices: Iterable[Notice], output: str) -> None:
        """Under --strict, raises UnsafeError while a cause holds. `output` is such as "the plan"."""
        if self.strict and (blocking := self.blocking(notices)):
            reasons = " ".join(notice.with_cause() for notice in blocking)
            raise UnsafeError(f"--strict withholds {output}. {reasons}")


def unsafe_to_apply(blocking: Iterable[Notice]) -> str:
    """The end of a sentence on an output: its causes, and what to do about them."""
    causes = causes_of(blocking)
    return (
        f"unsafe to apply: {', '.join(causes)}. Mend what the warnings name, or accept it with "
        f"--allow={','.join(causes)}."
    )


def withheld_text(blocking: Iterable[Notice], output: str) -> str:
    """Says that `output`, such as "the scripts", was not written, and how to get it."""
    return f"Withheld {output}, as {unsafe_to_apply(blocking)}"
