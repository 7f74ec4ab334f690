"""Does a learned joint forecaster need fewer hosts to power than history, and how far off is the oracle?

    protorail experiment --config=experiments/forecast.py --traces=experiments/all_traces.csv \\
        --out=runs/forecast

Under the planner at a budget of 1%, with three budgets of moves, two folds and 2 seeds.
Cost: 32 CPU-minutes for one seed.
"""

import dataclasses
from typing import Any

from study_jobs.forecaster import Shifted

from protorail_jax.experiment import Cell, Experiment, Findings, Run, comparisons, vm
from protorail_jax.settings import SiteOptions
from protorail_jax.telemetry.trace import Trace

MOVES_PER_DAY = (0.05, 0.25, 1.0)
PAIRS = (("learned", "history"), ("oracle", "history"))
SCORED = ("hosts_at_risk", "pinball_cores")


def defaults(run: Run) -> dict[str, Any]:
    return {"step_minutes": 5, "seeds": 2, "risk": 0.01, "folds": 1 if run.quick else 2}


def cells(run: Run, trace: Trace) -> list[Cell]:
    site, learned = run.options(SiteOptions), Shifted(steps=vm.QUICK_STEPS) if run.quick else Shifted()
    return [
        vm.backtest_cell(
            run,
            name,
            policy,
            setting=f"{moves:.0%} moved a day",
            site=dataclasses.replace(site, placement="planned", moves_per_day=moves),
        )
        for moves in MOVES_PER_DAY
        for name, policy in (("history", None), ("learned", learned), ("oracle", None))
    ]


def report(findings: Findings) -> None:
    caption = "Calibrated on the past; the last two columns are at equal risk, in hindsight."
    findings.table("forecast", vm.summary(findings.tables), caption, vm.FORMATS)
    if len(changes := comparisons.over_units(findings.tables, SCORED, PAIRS)):
        formats = dict.fromkeys(("change", "interval_low", "interval_high"), "+z.1%")
        caption = "The change against history, with a 95% interval and a test over each unit."
        findings.table("changes", changes.drop(columns=["versus", "effect_size"]), caption, formats)


EXPERIMENT = Experiment(
    load=vm.load_trace,
    cells=cells,
    metrics=vm.METRICS,
    pairs=PAIRS,
    report=report,
    one_report=True,
    defaults=defaults,
    varies=("placement", "moves_per_day", "scenarios"),
)
