"""Running an experiment: compute the cells that are missing, then test and report all of them."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from protorail_jax.core import files, own_files
from protorail_jax.core.errors import InputError
from protorail_jax.core.text import counted, printable
from protorail_jax.evaluation import significance
from protorail_jax.evaluation.curves import COLUMNS
from protorail_jax.evaluation.runner_options import RunnerOptions
from protorail_jax.experiment import comparisons, own_flags, training, vm, work
from protorail_jax.experiment.config import Cell, Data, Experiment, Run, Tables, read_config
from protorail_jax.experiment.findings import Findings
from protorail_jax.experiment.store import FORMAT_VERSION, Computed, Keyed, Store, keyed
from protorail_jax.experiment.variants import Variant
from protorail_jax.report import curves
from protorail_jax.report.config import write_config

_PLAIN = Variant(None, None, {})


@contextlib.contextmanager
def _blaming(config: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        raise own_files.error_in(config, error) from error


def _chosen(cells: Sequence[Cell], run: Run, config: Path) -> list[Cell]:
    """The cells that --policies leaves."""
    offered = list(dict.fromkeys(cell.policy for cell in cells))
    wanted = run.policies(offered)
    if unknown := [name for name in wanted if name not in offered]:
        raise InputError(
            f"{config} has no policy {unknown[0]!r}; give --policies some of {', '.join(offered)}."
        )
    if not wanted:
        raise InputError(f"{config} has no cell to run; check its `cells` and --policies.")
    if twice := [
        name for name, count in collections.Counter(cell.name for cell in cells).items() if count > 1
    ]:
        raise InputError(f"{config} has two cells named {twice[0]}; give each its own policy or setting.")
    return [cell for cell in cells if cell.policy in wanted]


def _joined(done: Sequence[tuple[Variant, Cell, Computed]]) -> Tables:
    parts = collections.defaultdict(list)
    for variant, cell, computed in done:
        labels = {
            name: label
            for name in ("trace", "policy", "setting")
            if (label := getattr(variant.labelled(cell), name)) is not None
        }
        for name, table in computed.tables.items():
            if name == training.CHECKPOINTS:
                continue
            columns = [*labels, *(column for column in table if column not in labels)]
            labelled = table.assign(**labels)[columns]
            if variant.swept and cell.setting is None and "setting" in table:  # the job's own settings
                labelled["setting"] = table["setting"].astype(str) + f", {variant.swept}"
            parts[name].append(labelled)
    joined = {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}
    return comparisons.with_equal_risk(joined) if joined else {}


class _Part(NamedTuple):
    """A variant, made ready."""

    variant: Variant
    run: Run
    data: Data
    cells: list[Cell]  # as the config gave them
    items: list[Keyed]  # with the variant's labels

    def finished(self, saved: Mapping[str, Computed]) -> list[tuple[Cell, Computed]]:
        pairs = zip(self.cells, (item.cell.name for item in self.items), strict=True)
        return [(cell, saved[name]) for cell, name in pairs if name in saved]


def _prepared(config: Path, experiment: Experiment, run: Run, variants: Sequence[Variant]) -> list[_Part]:
    """Loads and checks everything before any cell runs. Variants that read the same data share it."""
    parts, loaded = [], dict[str, Data]()
    for variant in variants:
        given = Run({**run.flags, **variant.flags}, run.quick, trace=variant.trace)
        if fixed := [flag for flag in experiment.varies if flag in given.flags]:
            raise InputError(f"{config} varies --{fixed[0]} itself; leave it out, or use compare.py.")
        with _blaming(config), own_flags.set_to(given.flags):
            own = dataclasses.replace(given, flags={**experiment.defaults(given), **given.flags})
            data = experiment.load(own)
            data = loaded.setdefault(repr((data.label, digest := data.digest())), data)
            cells = _chosen(list(experiment.cells(own, data)), own, config)
            for cell in cells:
                if hasattr(cell.job, "check"):
                    cell.job.check(data)
            bound = [dataclasses.replace(cell, job=own_flags.bound(cell.job)) for cell in cells]
            items = [keyed(variant.labelled(cell), digest) for cell in bound]
            parts.append(_Part(variant, own, data, cells, items))
        if unread := sorted(set(given.flags) - own.read - {"seeds", "policies", *own_flags.defined()}):
            raise InputError(f"--{unread[0]} has no effect on {config}; leave it out.")
    return parts


@dataclasses.dataclass(frozen=True)
class _Study:
    config: Path
    experiment: Experiment
    parts: list[_Part]
    store: Store
    say: Callable[[str], None]

    @property
    def items(self) -> list[Keyed]:
        return [item for part in self.parts for item in part.items]

    @property
    def label(self) -> str:
        return ", ".join(dict.fromkeys(part.data.label for part in self.parts))

    def _finished(self, missing: list[Keyed], options: RunnerOptions) -> work.Finished:
        for digest, data in {part.items[0].data: part.data for part in self.parts}.items():
            own = [item for item in missing if item.data == digest]
            if options.ray_address and own:
                from protorail_jax.experiment.ray_cluster import compute_on_ray

                yield from compute_on_ray(own, data, self.experiment.metrics, options.ray_address)
            else:
                yield from work.compute_here(own, data, self.experiment.metrics)

    def compute(self, options: RunnerOptions) -> dict[str, work.Failure]:
        index, count = options.shard_numbers
        own = self.items[index::count]
        missing = [item for item in own if self.store.load(item) is None]
        self.say(f"Cells: {len(own)}, of which {len(own) - len(missing)} are saved already.")
        # A rule is the same job at every learning rate, so equal jobs are computed once.
        alike = collections.defaultdict(list)
        for item in missing:
            alike[item.cell.policy, item.key].append(item)
        failures, done = {}, itertools.count(1)
        for first, outcome in self._finished([items[0] for items in alike.values()], options):
            for item in alike[first.cell.policy, first.key]:
                if isinstance(outcome, work.Failure):
                    failures[item.cell.name], state = outcome, f"FAILED. {outcome.error}"
                else:
                    self.store.save(item, outcome)
                    state = f"{outcome.cpu_seconds:.1f} s of CPU"
                self.say(printable(f"[{next(done)}/{len(missing)}] {item.cell.name}: {state}"))
        return failures

    def write_record(self, saved: Mapping[str, Computed], failures: dict[str, work.Failure]) -> None:
        first = self.parts[0]
        cells = [
            {
                "policy": item.cell.policy,
                "setting": item.cell.setting,
                "trace": item.cell.trace,
                "job": item.job,
            }
            | ({"cpu_seconds": saved[item.cell.name].cpu_seconds} if item.cell.name in saved else {})
            | (failures[item.cell.name]._asdict() if item.cell.name in failures else {})
            | {"data_sha256": item.data}
            for item in self.items
        ]
        record = {
            "format_version": FORMAT_VERSION,
            "experiment": self.config.stem,
            "quick": first.run.quick,
            "seeds": first.run.seeds,
            "seed": first.run.flags.get("seed", 0),
            "ignore_code_changes": self.store.ignore_code_changes,
            "failed": list(failures),
            "cells": cells,
        }
        write_config(self.store.out, first.data, record)

    def _own_report(
        self, part: _Part, tables: Tables, tested: pd.DataFrame, out: Path, label: str | None
    ) -> None:
        if self.experiment.report:
            with _blaming(self.config), own_flags.set_to(part.run.flags):
                self.experiment.report(Findings(part.run, part.data, tables, tested, out, self.say, label))

    def write_training(self, saved: Mapping[str, Computed], tensorboard: bool) -> None:
        out, first, by_cell, kept = self.store.out, self.parts[0], {}, 0
        for cell in (item.cell for item in self.items if item.cell.name in saved):
            tables = saved[cell.name].tables
            if set(COLUMNS) <= set(tables.get(training.CURVES, ())):  # a config may have curves of its own
                by_cell[cell.name] = tables[training.CURVES]
                if tensorboard:
                    curves.write_events(by_cell[cell.name], out / "tensorboard" / training.folder_of(cell))
            if (zipped := tables.get(training.CHECKPOINTS)) is not None:
                training.write_checkpoints(zipped, out / "checkpoints" / training.folder_of(cell))
                kept += len(zipped)
        if by_cell:
            findings = Findings(first.run, first.data, {}, pd.DataFrame(), out, self.say, self.label)
            findings.figure(training.CURVES, curves.cells_figure(by_cell))
        if first.run.flags.get("keep_checkpoints"):
            self.say(f"Kept {counted(kept, 'checkpoint')} in {out / 'checkpoints'}")

    def report(self, saved: Mapping[str, Computed]) -> None:
        tables = _joined([(part.variant, *each) for part in self.parts for each in part.finished(saved)])
        swept = [part.variant.swept for part in self.parts if part.variant.swept]
        metrics, pairs, out = self.experiment.metrics, self.experiment.pairs, self.store.out
        tested = comparisons.all_tests(tables, metrics, pairs, swept)
        for name, table in {**tables, **tested}.items():
            files.write_csv(out / f"{name}.csv", table)
        if self.experiment.one_report or self.parts[0].variant.folder(out) == out:
            self._own_report(self.parts[0], tables, tested["significance"], out, self.label)
        else:  # the config knows neither traces nor sweeps, and would pool them
            for part in self.parts:
                if own := _joined([(_PLAIN, *each) for each in part.finished(saved)]):
                    of_own = comparisons.all_tests(own, metrics, pairs)["significance"]
                    self._own_report(part, own, of_own, part.variant.folder(out), None)
        self.say(
            "Seeds measure only the luck of training and of simulation. "
            + (
                "significance_workloads.csv has the tests over traces, weeks or clusters."
                if "significance_workloads" in tested
                else "To test whether the result holds on other data, add --folds or --traces."
            )
        )
        family = tested["significance"]
        if warning := significance.too_few_seeds(
            family[family["trace"] == self.parts[0].variant.trace] if "trace" in family else family
        ):
            self.say(f"Warning: {warning}")
        self.say(f"Wrote {out}")


def run_experiment(
    config: Path,
    out: Path,
    run: Run,
    options: RunnerOptions,
    say: Callable[[str], None] = print,
    variants: Sequence[Variant] = (),
    experiment: Experiment | None = None,  # what `config` defines, if it has been read
) -> list[str]:
    """Returns the names of the cells that failed. The others are saved and reported all the same."""
    experiment, store = experiment or read_config(config), Store(out, options.ignore_code_changes)
    store.check(config.stem)
    if options.tensorboard:
        curves.check_tensorboard()
    study = _Study(config, experiment, _prepared(config, experiment, run, variants or [_PLAIN]), store, say)
    store.claim(config.stem)
    say(printable(f"Experiment {config.stem} on {study.label}, {counted(study.parts[0].run.seeds, 'seed')}."))
    for warning in vm.warnings_of([cell for part in study.parts for cell in part.cells]):
        say(printable(f"Warning: {warning}"))
    failures = study.compute(options)
    saved = {item.cell.name: computed for item in study.items if (computed := store.load(item))}
    if options.shard and (missing := len(study.items) - len(saved)):
        say(f"Cells still missing: {missing}. The shard that ends last writes the tables.")
        return list(failures)
    study.write_record(saved, failures)
    with files.locked(out), store.dropping_stale_tables():  # shards may end together
        if saved:
            study.write_training(saved, options.tensorboard)
            study.report(saved)
    return list(failures)
