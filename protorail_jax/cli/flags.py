"""Flags from option records, and option records from parsed flags."""

import argparse
import dataclasses
import textwrap
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options
from protorail_jax.jobs.settings import JobSettings
from protorail_jax.settings import PLATFORM_TERMS

OptionsT = TypeVar("OptionsT", bound=Options)
SettingsT = TypeVar("SettingsT", bound=JobSettings)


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
    return str if annotation is Any else annotation


def value_of(record: type[Options], flag: str, text: str) -> Any:
    """What the flag would make of this text."""
    annotation = typing.get_type_hints(record)[flag]
    try:
        return _boolean(text) if annotation is bool else _parser_for(annotation)(text)
    except (ValueError, argparse.ArgumentTypeError):
        raise InputError(f"{text!r} is no value for --{flag}; see --help.") from None


def add_flags(parser: argparse.ArgumentParser, record: type[Options]) -> None:
    """Adds a flag for each field, grouped under the first line of the record's docstring."""
    group = parser.add_argument_group((record.__doc__ or "").splitlines()[0].rstrip("."))
    annotations = typing.get_type_hints(record)
    for field in dataclasses.fields(record):
        flag, default, text = f"--{field.name}", field.default, field.metadata["help"]
        if field.metadata["choices"]:
            text += f" [{'|'.join(field.metadata['choices'])}{'|FILE.py:NAME' * field.metadata['own']}]"
        if default not in (None, (), ""):
            shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
            text += f" (default: {shown})"
        text = text.replace("%", "%%")
        if annotations[field.name] is bool:
            group.add_argument(
                flag, type=_boolean, nargs="?", const=True, default=default, help=text, metavar="B"
            )
            group.add_argument(
                f"--no{field.name}", dest=field.name, action="store_false", help=argparse.SUPPRESS
            )
        else:
            parse = _parser_for(annotations[field.name])
            group.add_argument(flag, type=parse, default=default, help=text, metavar="X")


def add_out_flag(parser: argparse.ArgumentParser, help: str, default: str | None = None) -> None:
    """`--out`, required unless it has a default."""
    text = f"{help} (default: {default})" if default else help
    parser.add_argument("--out", type=Path, default=default, required=default is None, help=text)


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


def from_flags(flags: argparse.Namespace, record: type[OptionsT]) -> OptionsT:
    return record(**{field.name: getattr(flags, field.name) for field in dataclasses.fields(record)})


def add_settings(parser: argparse.ArgumentParser, settings: type[JobSettings]) -> None:
    for record in settings.records().values():
        add_flags(parser, record)
    # Unset, so that --platform replaces their defaults but not a value that was given.
    terms = {flag for own in PLATFORM_TERMS.values() for flag in own}
    parser.set_defaults(**dict.fromkeys(terms & settings.defaults().keys()))


def settings_from(flags: argparse.Namespace, settings: type[SettingsT]) -> SettingsT:
    values = {name: getattr(flags, name) for name in settings.defaults()}
    return settings.of({name: value for name, value in values.items() if value is not None})
