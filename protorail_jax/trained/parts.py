"""What a model is made of, as JSON, and back. A user's part comes back only from what the user passes in."""

import dataclasses
import inspect
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from protorail_jax.baselines.dagger import Dagger
from protorail_jax.baselines.ddpg import Ddpg
from protorail_jax.baselines.grid_search import GridSearch
from protorail_jax.baselines.marl import Marl
from protorail_jax.baselines.percentile import Percentile, PercentileOfUse
from protorail_jax.baselines.simple_rules import (
    FixedRate,
    FromHistory,
    FullRequest,
    MovingAverage,
    Reactive,
    Static,
)
from protorail_jax.baselines.vm_learners import Interactive, OneRate
from protorail_jax.core import own_files
from protorail_jax.evaluation.policy_wrappers import Damped, Pooled
from protorail_jax.learning import Adversarial, CrossEntropy, Expectile, HostLoss, PrototypePolicy, Quantile
from protorail_jax.learning.prototype_policy import Recipe
from protorail_jax.learning.prototype_rules import FixedKinds, FreePrototypes, LearnedKinds, UsageGates
from protorail_jax.model import (
    LinearHead,
    LstmEncoder,
    MixtureHead,
    QuadraticHead,
    SummaryEncoder,
    TransformerEncoder,
)
from protorail_jax.settings import GuardOptions, ModelOptions
from protorail_jax.simulator.packers import PACKERS, Packer

# Checkpoints hold these names and their fields' names, so renaming one needs a migration.
_BUILT_IN: dict[str, Any] = {
    own_files.name_of(part): part
    for part in (
        *(PrototypePolicy, Recipe, ModelOptions, Damped, Pooled, GuardOptions),
        *(SummaryEncoder, LstmEncoder, TransformerEncoder, QuadraticHead, LinearHead),
        *(FreePrototypes, LearnedKinds, FixedKinds, UsageGates, MixtureHead),
        *(HostLoss, CrossEntropy, Expectile, Quantile, Adversarial),
        *(Percentile, PercentileOfUse, MovingAverage, Static, FixedRate, FullRequest, FromHistory, Reactive),
        *(Interactive, OneRate, Dagger, Ddpg, Marl, GridSearch),
        *(Packer, *(packer.cost for packer in PACKERS.values())),
    )
}


class MissingPartError(Exception):
    """Holds the name of a user's part that was not passed in."""


def describe(value: Any) -> Any:
    """A part as JSON: its name, whether it is built in, and its fields."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    is_definition = inspect.isclass(value) or inspect.isroutine(value)
    name = own_files.name_of(value)
    ours = _BUILT_IN.get(name) is (value if is_definition else type(value))
    if is_definition:
        return {"built_in" if ours else "own": name}
    value = value.as_stored if isinstance(value, PrototypePolicy) else value
    fields = {
        field.name: describe(held)
        for field in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ())
        # "parent" and "name" are linen's. A user's defaults may be anything, so they stay in the user's code.
        if field.init and field.name not in ("parent", "name")
        if (held := getattr(value, field.name)) is not field.default or ours
    }
    return {"built_in" if ours else "own": name, "fields": fields}


def own_names(description: Any) -> list[str]:
    """Of the user's parts in a description."""
    if not isinstance(description, dict):
        return []
    within = [name for held in description.get("fields", {}).values() for name in own_names(held)]
    return list(dict.fromkeys(filter(None, [description.get("own"), *within])))


def offered(parts: Iterable[Any]) -> list[Any]:
    """The classes, functions and instances among `parts`, in which a file stands for all that it defines."""
    found: list[Any] = []
    for part in parts:
        if own_files.names_a_part(part):
            found.append(own_files.part_at(part))
        elif isinstance(part, str | os.PathLike):
            found += [
                each for each in own_files.parts_in(os.fspath(part)).values() if not inspect.ismodule(each)
            ]
        else:
            found.append(part)
    return found


def rebuild(description: Any, own: list[Any]) -> Any:
    """Undoes `describe`. It imports nothing: names are looked up among the built-in parts and in `own`."""
    if isinstance(description, list):
        return tuple(rebuild(item, own) for item in description)
    if not isinstance(description, dict):
        return description
    if "float" in description:
        return float(description["float"])
    name = description.get("own") or description["built_in"]
    named = [part for part in own if own_files.name_of(part) == name]
    for part in named:
        if describe(part) == description:
            return part
    if "built_in" in description:
        definition = _BUILT_IN[name]
    elif named:
        definition = named[0] if inspect.isclass(named[0]) else type(named[0])
    else:
        raise MissingPartError(name)
    if "fields" not in description:
        return definition
    return definition(**{field: rebuild(held, own) for field, held in description["fields"].items()})
