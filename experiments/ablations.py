"""What each part adds: prototypes, loss terms and their weights, the objective, the encoder, and the level.

    protorail experiment --config=experiments/ablations.py --data=bitbrains_faststorage.parquet \\
        --placement=repack --out=runs/ablations

Cost: 7 CPU-minutes and 2.2 GB on that trace, and several times that for the two sequence encoders.
The level is compared only on data that names services. `--policies` takes the names of the variants.
"""

import dataclasses
import itertools
import time
from typing import Any, NamedTuple

import pandas as pd
from study_jobs import plots
from study_jobs.validation import ValidationJob

from protorail_jax.core import files
from protorail_jax.core.progress import Progress, silent
from protorail_jax.evaluation.policies import named_policies
from protorail_jax.evaluation.significance import significance
from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.settings import RiskOptions
from protorail_jax.telemetry.trace import Trace

PAPER, OURS = "protorail_paper", "protorail"


class Variant(NamedTuple):
    policy: str
    changes: dict[str, Any]  # to ModelOptions, or the level
    versus: str | None = None  # the variant that it is tested against


# The paper's claims are ablated on its own recipe, and our choices on ours.
VARIANTS = {
    PAPER: Variant(PAPER, {}),
    **{f"paper_k{count}": Variant(PAPER, {"prototypes": count}, PAPER) for count in (1, 3, 12)},
    **{f"paper_no_{term}": Variant(PAPER, {term: 0.0}, PAPER) for term in ("w1", "w2", "w3")},
    "protorail_ail": Variant("protorail_ail", {}, PAPER),
    "bc": Variant("bc", {}, PAPER),
    "paper_expectile": Variant(PAPER, {"loss": "expectile"}, PAPER),
    "bc_expectile": Variant("bc", {"loss": "expectile"}, "paper_expectile"),
    OURS: Variant(OURS, {}, PAPER),
    f"{OURS}_quadratic": Variant(OURS, {"head": "quadratic"}, OURS),
    f"{OURS}_k1": Variant(OURS, {"prototypes": 1}, OURS),
    f"{OURS}_untrained_kinds": Variant(OURS, {"w1": 0.0, "w2": 0.0, "w3": 0.0}, OURS),
    "bc_host": Variant("bc", {"loss": "host"}, OURS),
    **{f"{OURS}_{name}": Variant(OURS, {"encoder": name}, OURS) for name in ("lstm", "transformer")},
    f"{OURS}_by_service": Variant(OURS, {"level": "service"}, OURS),
}
PAIRS = tuple((name, variant.versus) for name, variant in VARIANTS.items() if variant.versus)

# Only the ratios of w1 to w4 matter. The grid has the recipe's own, its corners, and weak imitation.
GRID = [
    {},
    *({"w1": w1, "w2": w2, "w3": w3} for w1, w2, w3 in itertools.product((0.01, 1.0), repeat=3)),
    {"w4": 0.1},
]
TEST, VALIDATION = "test", "validation"
PANELS = {
    "hot_rate_as_trained": "As trained: hot rate",
    "hosts_at_risk": "Hosts at the budget",
    "hosts_at_10x_risk": "Hosts at 10 × the budget",
}
FORMATS = vm.FORMATS | {"hot_rate_as_trained": ".2%", "hosts_as_trained": ".2f", "cpu_seconds": ".0f"}


class Timed(vm.BacktestJob):
    """Also gives the CPU time of the fit. The refit runs beside calibration, so it cannot be timed."""

    def __call__(self, trace: Trace) -> Tables:
        begun: list[tuple[str, float]] = []

        def note(description: str) -> Progress:
            begun.append((description, time.process_time()))
            return silent

        tables = self.tables(self.backtest(trace, note))
        pieces = itertools.pairwise(begun)
        seconds = sum(end - start for (work, start), (_, end) in pieces if work.startswith("Train"))
        return {**tables, "timing": pd.DataFrame({"cpu_seconds": [seconds]})}


def cell(run: Run, name: str, variant: Variant, setting: str) -> Cell:
    changes, risk = dict(variant.changes), run.options(RiskOptions)
    risk = dataclasses.replace(risk, level=changes.pop("level", risk.level))
    (policy,) = named_policies(
        [variant.policy], dataclasses.replace(vm.model_options(run), **changes)
    ).values()
    job = Timed if setting == TEST else ValidationJob
    return vm.backtest_cell(run, name, policy, setting=setting, risk=risk, job=job)


def cells(run: Run, trace: Trace) -> list[Cell]:
    possible = {name: v for name, v in VARIANTS.items() if trace.services or "level" not in v.changes}
    grid = {
        "_".join(["grid", *(f"{term}={weight:g}" for term, weight in weights.items())]): Variant(
            PAPER, weights
        )
        for weights in GRID
    }
    return [
        cell(run, name, variant, setting)
        for setting, variants in ((TEST, possible), (VALIDATION, grid))
        for name, variant in variants.items()
    ]


def report(findings: Findings) -> None:
    swept, conditions = findings.tables["frontier"], vm.conditions(findings.run)
    trained = vm.pooled(vm.as_trained(swept), ["setting", "policy"])
    table = vm.summary(findings.tables).drop(columns=["hosts_peak", "saved_cores", "moved_per_day"])
    table = table.assign(hosts_as_trained=trained["hosts_mean"], hot_rate_as_trained=trained["hot_rate"])
    for setting, name, title in (
        (TEST, "ablations", "Ablations"),
        (VALIDATION, "weights", "Weights, on validation time"),
    ):
        rows = table[table["setting"] == setting].drop(columns="setting")
        if len(rows):
            findings.table(
                name, rows, f"{title}: calibrated, in hindsight, and as trained. {conditions}", FORMATS
            )
            findings.figure(name, plots.bars(rows, PANELS, FORMATS, title))

    files.write_csv(
        findings.out / "significance_equal_risk.csv", significance(findings.results, ["hosts_at_risk"], PAIRS)
    )
    if "timing" in findings.tables:
        caption = (
            "CPU time to train all seeds, with features, validation and compilation, but without the refit. "
            "It varies from run to run."
        )
        findings.table("training_cost", findings.tables["timing"].drop(columns="setting"), caption, FORMATS)


EXPERIMENT = Experiment(
    load=vm.load_trace,
    cells=cells,
    metrics=vm.METRICS,
    pairs=PAIRS,
    report=report,
    varies=("prototypes", "w1", "w2", "w3", "w4", "loss", "encoder", "head", "level"),
)
