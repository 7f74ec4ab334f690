"""What a cell's results depend on: its job, and the code that runs it."""

import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.sources import package_digest, sha


class _Fields(dict):
    """A dataclass's description, which knows the fields that are at their defaults."""

    unset: frozenset[str] = frozenset()


def describe(value: Any, modules: set[str]) -> Any:
    """`value` as JSON that changes when it does. Adds the modules that define it to `modules`."""

    def named(thing: Any) -> str:
        modules.add(thing.__module__)
        return f"{thing.__module__}.{thing.__qualname__}"

    def each(fields: Mapping[Any, Any]) -> dict[str, Any]:
        return {str(name): describe(field, modules) for name, field in fields.items()}

    match value:
        case float() if not np.isfinite(value):
            return str(value)
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray() | np.generic() | jax.Array():
            return f"{value.dtype}{list(value.shape)} {sha(repr(value.tolist()).encode())}"
        case pd.DataFrame() | pd.Series():
            return sha(value.to_csv().encode())
        case Mapping():
            return each(value)
        case tuple() | list():
            return [describe(item, modules) for item in value]
        case set() | frozenset():
            return sorted((describe(item, modules) for item in value), key=repr)
        case functools.partial():
            return each({"call": value.func, "arguments": value.args, "keywords": value.keywords})
        case types.MethodType():
            return each({"call": value.__func__, "of": value.__self__})
        case types.FunctionType():
            held = [cell.cell_contents for cell in value.__closure__ or () if cell.cell_contents is not value]
            held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            line = f":{value.__code__.co_firstlineno}" if "<" in value.__qualname__ else ""
            return {"call": named(value) + line, "holds": describe(held, modules)}
        case type():
            return named(value)
        case types.ModuleType():
            return value.__name__
    if hasattr(value, "__wrapped__"):
        return describe(inspect.unwrap(value), modules)
    modules.update(base.__module__ for base in type(value).__mro__)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        described = _Fields({"class": named(type(value))} | each(fields))
        described.unset = frozenset(
            field.name for field in dataclasses.fields(value) if described[field.name] == _default(field)
        )
        return described
    if hasattr(value, "__dict__") and not isinstance(value, enum.Enum):
        return {"class": named(type(value))} | each(vars(value))
    if " at 0x" in repr(value):
        raise InputError(
            f"A cell's job holds a {type(value).__name__}, which cannot be a key; use plain values."
        )
    return repr(value)


def _default(field: dataclasses.Field) -> Any:
    return (
        field.default if isinstance(field.default, bool | int | float | str | None) else dataclasses.MISSING
    )


_RENAMED = {"Spoilt": "WithBadLabels", "_AdversarialPolicy": "PrototypePolicy", "PlainTrainer": "Trainer"}
_CODE_CHANGES = dict.fromkeys(["Trainer", "Recipe"], frozenset(["head", "rule"]))  # the package sets them
_DROPPED = {"class", "kinds", "gate_weighs"}  # the last two became the prototype rule


def is_same_job(saved: Any, now: Any) -> bool:
    """Whether an earlier release's description means today's. Names have moved, and fields were added."""
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) == len(now) and all(map(is_same_job, saved, now))
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return saved == now
    if str(saved.get("class")).endswith("vm_learners.Cloning"):
        saved = saved["twin"] | {"options": saved["twin"]["options"] | {"head": "linear"}}
    if saved.get("head") == "quadratic" and now.get("head", "") is None:  # the flag's default before 0.3.0
        saved = saved | {"head": None}
    names = [str(each.get("class")).rpartition(".")[2] for each in (saved, now)]
    if isinstance(saved.get("call"), str) and isinstance(now.get("call"), str):
        same_name = saved["call"].rpartition(".")[2] == now["call"].rpartition(".")[2]
        return same_name and is_same_job(saved["holds"], now["holds"])
    added = now.keys() - saved.keys() - _CODE_CHANGES.get(names[1], frozenset())
    return (
        _RENAMED.get(names[0], names[0]) == names[1]
        and added <= getattr(now, "unset", frozenset())
        and all(name in now and is_same_job(saved[name], now[name]) for name in saved.keys() - _DROPPED)
    )


def code_digest(modules: list[types.ModuleType]) -> str:
    sources = [sha(Path(str(module.__file__)).read_bytes()) for module in modules]
    return sha(repr([package_digest(), sources]).encode())
