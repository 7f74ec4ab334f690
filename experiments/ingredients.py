"""What each part of `protorail` adds: it is taken out or swapped, one at a time.

    protorail experiment --config=experiments/ingredients.py --data=bitbrains_faststorage.parquet \\
        --out=runs/ingredients

Repack, best-fit, two folds: 14 CPU-minutes for 4 seeds on that trace.
"""

import dataclasses
from typing import Any

from protorail_jax.evaluation.calibration import task_of
from protorail_jax.experiment import Cell, Experiment, Findings, Run, vm
from protorail_jax.learning.host_loss import PRICE_AT_ONE_PERCENT, HostLoss
from protorail_jax.learning.prototype_policy import OURS, PAPER, PrototypePolicy
from protorail_jax.settings import BacktestOptions, RiskOptions, SiteOptions
from protorail_jax.telemetry.trace import Trace


def cells(run: Run, trace: Trace) -> list[Cell]:
    model, risk = vm.model_options(run), run.options(RiskOptions)
    site = run.options(SiteOptions, placement="repack")

    def with_recipe(**changes: Any) -> PrototypePolicy:
        return PrototypePolicy(dataclasses.replace(OURS, **changes), model)

    def with_loss(**changes: Any) -> PrototypePolicy:
        loss = HostLoss.for_task(task_of(site, risk))
        return PrototypePolicy(OURS, model, dataclasses.replace(loss, **changes))

    variants = {
        "protorail": with_recipe(),
        "cross-entropy loss": with_recipe(loss="cross_entropy"),
        "per-VM quantile loss": with_recipe(loss="quantile"),
        "reading the hour's marks": with_recipe(reads_hour_marks=True),
        "no surprises": with_loss(surprise=0.0),
        "the price of a 1% budget": with_loss(price=PRICE_AT_ONE_PERCENT),
        "groups of 48": with_loss(group_size=48),
        "no feature noise": with_loss(feature_noise=0.0),
        "heavy prototype terms": with_recipe(w1=PAPER.w1, w2=PAPER.w2, w3=PAPER.w3),
        "no refit": with_recipe(refit_share=0.0),
        "with new-VM priors": PrototypePolicy(OURS, dataclasses.replace(model, new_vm_priors=True)),
        "no controller": with_recipe(),
    }
    return [
        vm.backtest_cell(
            run,
            name,
            variants[name],
            site=site,
            risk=dataclasses.replace(risk, control=name != "no controller"),
            options=run.options(BacktestOptions, folds=1 if run.quick else 2),
        )
        for name in variants
    ]


def report(findings: Findings) -> None:
    findings.table("ingredients", vm.summary(findings.tables), "protorail with one part changed.", vm.FORMATS)


EXPERIMENT = Experiment(
    load=vm.load_trace,
    cells=cells,
    metrics=vm.METRICS,
    report=report,
    varies=("loss", "w1", "w2", "w3", "new_vm_priors", "control"),
)
