"""Flags from option records, and the values that the user gave them."""

import argparse
import dataclasses
import textwrap
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _parser_for(annotation: Any) -> Callable[[str], Any]:
    if isinstance(annotation, types.UnionType):
        return _parser_for(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) is tuple:
        item = _parser_for(typing.get_args(annotation)[0])

        def comma_list(text: str) -> tuple[Any, ...]:
            return tuple(item(part.strip()) for part in text.split(",") if part.strip())

        return comma_list
    if annotation is bool:
        return _boolean
    return str if annotation is Any else annotation


def value_of(record: type[Options], flag: str, text: str) -> Any:
    """What the flag would make of this text."""
    try:
        return _parser_for(typing.get_type_hints(record)[flag])(text)
    except (ValueError, argparse.ArgumentTypeError):
        raise InputError(f"{text!r} is no value for --{flag}; see --help.") from None


def add_flags(parser: argparse.ArgumentParser, record: type[Options]) -> None:
    """Adds a flag for each field, grouped under the first line of the record's docstring.

    A flag that is not given is None, so that its default can come from the record, --platform or a config.
    """
    group = parser.add_argument_group((record.__doc__ or "").splitlines()[0].rstrip("."))
    annotations = typing.get_type_hints(record)
    for field in dataclasses.fields(record):
        flag, default, text = f"--{field.name}", field.default, field.metadata["help"]
        if field.metadata["choices"]:
            text += f" [{'|'.join(field.metadata['choices'])}{'|FILE.py:NAME' * field.metadata['own']}]"
        if default not in (None, (), ""):
            shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
            text += f" (default: {shown})"
        text, parse = text.replace("%", "%%"), _parser_for(annotations[field.name])
        if parse is _boolean:
            group.add_argument(flag, type=parse, nargs="?", const=True, help=text, metavar="B")
            group.add_argument(
                f"--no{field.name}", dest=field.name, action="store_false", help=argparse.SUPPRESS
            )
        else:
            group.add_argument(flag, type=parse, help=text, metavar="X")


def put_first(parser: argparse.ArgumentParser, everyday: Sequence[str], example: str) -> None:
    """Opens the help with an example and these flags. The others keep their groups, further down."""
    parser.description = f"{parser.description}\n\nExample:\n{textwrap.indent(example, '  ')}"
    first = parser.add_argument_group("Everyday flags (the rest are for special cases and research)")
    groups = parser._action_groups  # argparse has no public way to move a flag or a group
    groups.insert(0, groups.pop())
    for name in everyday:
        action = parser._option_string_actions[f"--{name}"]
        next(group for group in groups if action in group._group_actions)._group_actions.remove(action)
        first._group_actions.append(action)


def given(flags: argparse.Namespace, *records: type[Options]) -> dict[str, Any]:
    """The values of those flags of the `records` that the user has set."""
    names = (field.name for record in records for field in dataclasses.fields(record))
    return {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}
