"""Airline overbooking: the right half of Table 1, and Figure 5b (docs/airline.md).

    protorail experiment --config=experiments/airline.py --data=denied_boarding.csv --out=runs/airline

It needs about 4 minutes of CPU (--quick: 2). Without --data, the panel is synthetic.
"""

import dataclasses

from study_jobs.airline import report, study
from study_jobs.airline.panel import Panel
from study_jobs.airline.policies import airline_policies

from protorail_jax.evaluation.airline_options import AirlineOptions
from protorail_jax.experiment import Cell, Experiment, Findings, Run, vm
from protorail_jax.settings import QueryOptions

BASELINES = ("grid_search", "moving_average", "ddpg", "bc", "gail", "dagger", "lstm", "marl")
PAPER, WITH_FEEDBACK = "protorail_paper", "protorail_paper_kitl"
# Of Eq. 8: the best of 0.1, 0.01 and 0.001 (with w2 a tenth of that) on the calibration quarters.
WEIGHTS = {"w1": 0.001, "w2": 0.0001, "w3": 0.001}
PAIRS = (
    *((ours, baseline) for ours in (WITH_FEEDBACK, PAPER) for baseline in BASELINES),
    (WITH_FEEDBACK, PAPER),
    ("protorail_paper_expectile", "bc_expectile"),
)


def variants(run: Run, panel: Panel) -> dict[str, AirlineOptions]:
    """The sensitivity check: half and 1.5 times the no-shows, then the other readings of the reports."""
    domain = study.domain_for(run, panel)
    show_rates = [round(1 - factor * (1 - domain.options.show_rate), 6) for factor in (0.5, 1.5)]
    changes: list[dict] = [{"show_rate": rate} for rate in show_rates if 0.5 <= rate < 1]
    if not run.quick:
        changes += [
            {"passenger_effect": 1.0},
            {"passenger_effect": 0.0, "imitate": "carrier"},
            {"world": "reported"},
        ]
    named = {
        " ".join(f"{flag}={value}" for flag, value in change.items()): dataclasses.replace(
            domain.options, **change
        )
        for change in changes
    }
    return {
        name: options
        for name, options in named.items()
        if options != domain.options and study.feasible(domain, options)
    }


def cells(run: Run, panel: Panel) -> list[Cell]:
    domain, varied = study.domain_for(run, panel), variants(run, panel)
    policies = airline_policies(vm.model_options(run, **WEIGHTS), run.options(QueryOptions))
    return [
        Cell(name, study.AirlineJob(policy, domain.options, varied, domain.risk, domain.seeds))
        for name, policy in policies.items()
    ]


def write_report(findings: Findings) -> None:
    domain = study.domain_for(findings.run, findings.data)
    report.data_and_assumptions(findings, domain)
    report.emulator_errors(findings, domain)
    report.table1(findings, domain)
    report.sensitivity(findings)
    for policy in (PAPER, WITH_FEEDBACK):
        report.prototypes(findings, domain, policy)


EXPERIMENT = Experiment(
    load=study.load_panel,
    cells=cells,
    metrics=("cost", "profit", "profit_at_risk"),
    report=write_report,
    pairs=PAIRS,
)
