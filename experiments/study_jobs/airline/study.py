"""The airline domain as cells of an experiment."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.evaluation.airline_options import AirlineOptions
from protorail_jax.experiment import Run, Tables
from protorail_jax.settings import RiskOptions

from . import scoring
from .domain import Domain, domain_of, emulator_of
from .panel import Panel
from .policies import AirlinePolicy, Prototypes
from .reader import read_panel

AS_GIVEN = "as given"


def load_panel(run: Run) -> Panel:
    """--data, or the synthetic panel."""
    run.read.update({"data", "decimal"})
    return read_panel(run.flags.get("data"), run.flags.get("decimal"))


def domain_for(run: Run, panel: Panel) -> Domain:
    """Refuses data and assumptions that cannot work, before any cell runs."""
    run.read.add("risk")
    risk = run.flags.get("risk", RiskOptions.risk)
    domain = domain_of(panel, run.options(AirlineOptions), risk, run.seed_numbers)
    emulator_of(panel, domain.options.test_share)
    return domain


def feasible(domain: Domain, options: AirlineOptions) -> bool:
    try:
        domain_of(domain.panel, options, domain.risk, domain.seeds)
    except InputError:
        return False
    return True


def _members(domain: Domain, prototypes: Prototypes) -> pd.DataFrame:
    """The first seed's prototype for each training report, and for each exemplar."""
    rows = [(t, e, prototypes.nearest[t, e], False) for t, e in np.argwhere(domain.split.training)]
    rows += [(*cell, slot, True) for slot, cell in prototypes.exemplars.items()]
    time, carrier, slot, is_exemplar = map(np.array, zip(*rows, strict=True))
    year, quarter = np.divmod(domain.panel.quarters[time], 4)
    columns = {"carrier": np.array(domain.panel.carriers)[carrier], "year": year, "quarter": quarter + 1}
    return pd.DataFrame({"prototype": slot, "exemplar": is_exemplar} | columns)


@dataclasses.dataclass(frozen=True)
class AirlineJob:
    """Trains and scores one policy, then again under each of the `variants` of the assumptions."""

    policy: AirlinePolicy
    options: AirlineOptions
    variants: Mapping[str, AirlineOptions]
    risk: float
    seeds: tuple[int, ...]

    def _tables(self, panel: Panel, options: AirlineOptions) -> dict[str, pd.DataFrame]:
        domain = domain_of(panel, options, self.risk, self.seeds)
        action, prototypes = self.policy(domain)
        tables = scoring.score(domain, action)
        if prototypes:
            tables["results"] = tables["results"].assign(
                prototypes=prototypes.alive, queries=prototypes.queries
            )
            tables["members"] = _members(domain, prototypes)
        return tables

    def __call__(self, panel: Panel) -> Tables:
        tables = self._tables(panel, self.options)
        results = {AS_GIVEN: tables["results"]}
        results |= {name: self._tables(panel, options)["results"] for name, options in self.variants.items()}
        sensitivity = pd.concat(results, names=["assumption", None]).reset_index("assumption")
        return tables | {"sensitivity": sensitivity.reset_index(drop=True)}
