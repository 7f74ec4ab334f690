"""What a config file defines, and reading one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import pandas as pd

from protorail_jax.core import own_files
from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options
from protorail_jax.evaluation.runner_options import QUICK_SEEDS, SEEDS
from protorail_jax.evaluation.significance import Pair
from protorail_jax.settings import RiskOptions

if TYPE_CHECKING:
    from protorail_jax.experiment.findings import Findings

CONFIG_MODULE = "protorail_experiment_config"

OptionsT = TypeVar("OptionsT", bound=Options)
Tables = Mapping[str, pd.DataFrame]  # by name; "results" has `seed` and the experiment's metrics


class Data(Protocol):
    """Whatever the cells work on, such as a Trace."""

    @property
    def label(self) -> str:
        """How tables and figures name it."""

    def digest(self) -> str:
        """A hash of its content."""


@dataclasses.dataclass(frozen=True)
class Run:
    """The flags of one run of a study, as a config's functions get them."""

    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # only those that were given
    quick: bool = False  # --quick: a small run that only shows that the study works
    read: set[str] = dataclasses.field(default_factory=set)  # the flags that the config has asked about
    trace: str | None = None  # the name in --traces of the data in hand

    @property
    def seeds(self) -> int:
        return self.flags.get("seeds", QUICK_SEEDS if self.quick else SEEDS)

    @property
    def seed_numbers(self) -> tuple[int, ...]:
        self.read.add("seed")
        return RiskOptions(seeds=self.seeds, seed=self.flags.get("seed", 0)).seed_numbers

    def policies(self, default: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.flags.get("policies", default)))

    def options(self, record: type[OptionsT], **own: Any) -> OptionsT:
        """Builds an options `record`. Flags that were given override the config's `own` defaults."""
        names = {field.name for field in dataclasses.fields(record)} - {"policies"}
        self.read.update(names)
        given = {"seeds": self.seeds, **self.flags}
        return record(**own | {name: value for name, value in given.items() if name in names})


@dataclasses.dataclass(frozen=True)
class Cell:
    """One saved unit of work: a policy in a setting, with all its seeds.

    The job is its own cache key, so it must hold all that it depends on except the data: use a frozen
    dataclass with `__call__`, or a `functools.partial`. If it has a method `check(data)`, that runs before
    any cell does, and may raise InputError.
    """

    policy: str  # its name in the tables
    job: Callable[[Any], Tables]  # from the study's data to tables by name, with "results" among them
    setting: str | None = None  # a label that tells apart the cells of one policy
    trace: str | None = None  # set by --traces

    @property
    def name(self) -> str:
        labels = ", ".join(label for label in (self.trace, self.setting) if label is not None)
        return f"{self.policy} ({labels})" if labels else self.policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """A study: its data, its cells and its report. A config file sets `EXPERIMENT` to one."""

    load: Callable[[Run], Data]  # reads the data
    cells: Callable[[Run, Any], Sequence[Cell]]  # lists the work to do on that data
    metrics: tuple[str, ...]  # columns of "results" to test
    report: Callable[["Findings"], None] | None = None  # writes the study's own tables and figures
    pairs: tuple[Pair, ...] | None = None  # to test; by default the first policy against each other one
    one_report: bool = False  # `report` takes all traces and swept settings at once, and not each alone
    defaults: Callable[[Run], Mapping[str, Any]] = lambda run: {}  # for flags that are not given
    varies: tuple[str, ...] = ()  # flags that the cells vary themselves, which are therefore refused


def read_config(path: Path) -> Experiment:
    """Runs the file as Python."""
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"--config={path} is not a Python file; name one such as experiments/table1.py.")
    experiment = vars(own_files.run_file(path, CONFIG_MODULE)).get("EXPERIMENT")
    if not isinstance(experiment, Experiment):
        raise InputError(f"{path} defines no experiment; end it with EXPERIMENT = Experiment(...).")
    return experiment
