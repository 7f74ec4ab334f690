"""The same tuning budget for each of the paper's learners: three values of one setting.

    protorail experiment --config=experiments/tuning.py --data=bitbrains_faststorage.parquet \\
        --placement=repack --seeds=2 --out=runs/tuning

Cost: 5 CPU-minutes on that trace. It never reads the last two weeks.
"""

import dataclasses
from typing import Any

from study_jobs.validation import ValidationJob

from protorail_jax.baselines.vm_learners import Interactive
from protorail_jax.evaluation.policies import policy_of
from protorail_jax.experiment import Cell, Experiment, Findings, Run, vm
from protorail_jax.policy import Policy
from protorail_jax.telemetry.trace import Trace

GRIDS = {
    "protorail_paper": ("learning_rate", (0.003, 0.01, 0.03)),
    "protorail_ail": ("learning_rate", (0.001, 0.003, 0.01)),
    "bc": ("learning_rate", (0.003, 0.01, 0.03)),
    "gail": ("learning_rate", (0.001, 0.003, 0.01)),
    "dagger": ("learning_rate", (0.003, 0.01, 0.03)),
    "ddpg": ("price", (3.0, 10.0, 30.0)),
    "lstm": ("learning_rate", (0.003, 0.01, 0.03)),
    "marl": ("learning_rate", (0.001, 0.003, 0.01)),
}
RISKS = {"hosts at 0.1%": 0.001, "hosts at 1%": 0.01}


def candidate(run: Run, name: str, knob: str, value: Any) -> Policy:
    policy = vm.named_policy(run, name)
    if isinstance(policy, Interactive):
        return dataclasses.replace(policy, learner=dataclasses.replace(policy.learner, **{knob: value}))
    return policy_of(name, dataclasses.replace(vm.model_options(run), **{knob: value}))


def cells(run: Run, trace: Trace) -> list[Cell]:
    return [
        vm.backtest_cell(
            run,
            name,
            candidate(run, name, knob, value),
            setting=f"{knob} {value:g}",
            job=ValidationJob,
        )
        for name, (knob, values) in GRIDS.items()
        for value in values
    ]


def report(findings: Findings) -> None:
    swept, labels = findings.tables["frontier"], ["policy", "setting"]
    table = vm.pooled(vm.as_trained(swept), labels)[[*labels, "hosts_mean", "hot_rate"]]
    for column, risk in RISKS.items():
        at_risk = vm.summary({"results": findings.results.assign(risk=risk), "frontier": swept})
        table[column] = at_risk["hosts_at_risk"]
    score = table[list(RISKS)].fillna(2 * table[list(RISKS)].max(axis=None)).mean(axis=1)
    table["best"] = (score == score.groupby(table["policy"]).transform("min")).map({True: "best", False: ""})
    caption = (
        "Validation time: as trained, then at equal risk. The best value has the least mean of the last "
        "two, in which a hot rate that was not reached counts as twice the most hosts."
    )
    findings.table("tuning", table, caption, vm.FORMATS | dict.fromkeys(RISKS, ".2f"))


EXPERIMENT = Experiment(
    load=vm.load_trace, cells=cells, metrics=("hosts_mean",), report=report, varies=("learning_rate",)
)
