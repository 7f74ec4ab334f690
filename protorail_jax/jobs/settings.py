"""Each job's settings. They import nothing heavy, so that `--help` and a mistyped flag come at once."""

import dataclasses
import difflib
import os
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import SafetyOptions
from protorail_jax.core.options import Options, option
from protorail_jax.core.progress import Tracker, untracked
from protorail_jax.planning.options import PlanOptions, WhatIfOptions
from protorail_jax.rates.options import CautionOptions, OutputOptions, PartOptions, SiteChanges
from protorail_jax.settings import (
    PLATFORM_TERMS,
    AdviceOptions,
    BacktestOptions,
    CurrentOptions,
    ExpertOptions,
    GuardOptions,
    ModelOptions,
    PlatformOptions,
    QueryOptions,
    RiskOptions,
    SiteOptions,
    TrainOptions,
)
from protorail_jax.telemetry.collect.options import SourceOptions
from protorail_jax.telemetry.options import DataOptions


class Listener(NamedTuple):
    """Where a job's words go while it runs. The command line prints them, and the API raises warnings."""

    warn: Callable[[str], None]
    track: Tracker = untracked
    note: Callable[[str], None] = lambda text: None


def _typed(value: Any, default: Any) -> Any:
    if isinstance(default, tuple):
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        items = [items] if isinstance(items, os.PathLike) else items
        return tuple(filter(None, items or ()))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobSettings:
    """Each field is a record of options, whose fields are the job's flags."""

    @classmethod
    def records(cls) -> dict[str, type[Options]]:
        return {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[misc]

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {
            each.name: each.default for kind in cls.records().values() for each in dataclasses.fields(kind)
        }

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        """The settings for these `flags`, each passed to the record that declares it."""
        defaults = cls.defaults()
        for name in flags.keys() - defaults.keys():
            hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, defaults, 1))
            raise InputError(f"{name} is not an option of this function.{hint}")
        if SiteOptions in cls.records().values():  # otherwise the terms are the model's
            flags = {**PLATFORM_TERMS.get(flags.get("platform") or "", {}), **flags}

        def record(kind: type[Options]) -> Options:
            own = [field.name for field in dataclasses.fields(kind) if field.name in flags]
            return kind(**{name: _typed(flags[name], defaults[name]) for name in own})

        return cls(**{name: record(kind) for name, kind in cls.records().items()})

    def as_flags(self) -> dict[str, Any]:
        return {flag: value for record in vars(self).values() for flag, value in record.as_flags().items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CollectSettings(JobSettings):
    source: SourceOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class IngestSettings(JobSettings):
    data: DataOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeepOptions(Options):
    """Checkpoint."""

    checkpoint_of: str | None = option(
        None,
        "Whose checkpoint to write: winner, or a policy's name. Unset is the winner that can be deployed",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpreadOptions(Options):
    """Several machines."""

    ray_address: str | None = option(
        None, "Spread the fleet's clusters over this Ray cluster: HOST:PORT or auto"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BacktestSettings(JobSettings):
    data: DataOptions
    platform: PlatformOptions
    site: SiteOptions
    risk: RiskOptions
    current: CurrentOptions
    backtest: BacktestOptions
    keep: KeepOptions
    spread: SpreadOptions
    model: ModelOptions
    advice: AdviceOptions
    expert: ExpertOptions
    queries: QueryOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings(JobSettings):
    data: DataOptions
    platform: PlatformOptions
    site: SiteOptions
    own: TrainOptions
    model: ModelOptions
    advice: AdviceOptions
    expert: ExpertOptions
    queries: QueryOptions

    @classmethod
    def command(cls, policy: str, flags: Mapping[str, Any]) -> str:
        """The `train` command with these flags, less those that it would have anyway."""
        implied = cls.defaults() | PLATFORM_TERMS.get(flags.get("platform") or "", {})
        words = [
            f"--{flag}={','.join(value) if isinstance(value, tuple) else value}"
            for flag, value in flags.items()
            if value != implied[flag] and flag != "seeds"
        ]
        return shlex.join(["protorail", "train", f"--policy={policy}", *words, "--out=runs/model"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecommendSettings(JobSettings):
    data: DataOptions
    output: OutputOptions
    safety: SafetyOptions
    guards: GuardOptions
    caution: CautionOptions
    platform: PlatformOptions
    site: SiteChanges
    current: CurrentOptions
    parts: PartOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings(JobSettings):
    data: DataOptions
    plan: PlanOptions
    safety: SafetyOptions
    what_if: WhatIfOptions
    spread: SpreadOptions
    advice: AdviceOptions
    parts: PartOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(JobSettings):
    parts: PartOptions
