"""Table 1 of the paper, with the operators' rules, `protorail` and the oracle: as trained, and at equal risk.

    protorail experiment --config=experiments/table1.py --data=bitbrains_faststorage.parquet \\
        --placement=repack --out=runs/table1

Cost: 8 CPU-minutes and 2 GB on that trace, and 6 minutes on the synthetic fleet.
"""

from study_jobs import plots

from protorail_jax.core import files
from protorail_jax.evaluation.significance import significance
from protorail_jax.experiment import Cell, Experiment, Findings, Run, vm
from protorail_jax.telemetry.trace import Trace

BASELINES = ("grid_search", "moving_average", "ddpg", "bc", "gail", "dagger", "lstm", "marl")
PAPERS_OWN = ("protorail_paper", "protorail_paper_kitl", "protorail_ail")
RULES = ("static", "vpa", "krr", "koordinator", "crane", "n_sigma")
POLICIES = (*BASELINES, *PAPERS_OWN, "none", *RULES, "protorail", "oracle")

# 25 pairs: the most for which ten seeds can still reach 0.05 after Holm's correction.
PAIRS = (
    *(("protorail_paper", baseline) for baseline in BASELINES),
    ("protorail_paper_kitl", "protorail_paper"),
    ("protorail_ail", "protorail_paper"),
    *(("protorail", rival) for rival in (*BASELINES, "protorail_paper", *RULES)),
)
PANELS = {
    "hot_rate": "As trained: hot rate",
    "saved_cores": "As trained: saved cores",
    "hosts_at_risk": "Hosts at the budget, in hindsight",
}


def cells(run: Run, trace: Trace) -> list[Cell]:
    return [vm.backtest_cell(run, name) for name in run.policies(POLICIES)]


def report(findings: Findings) -> None:
    swept, conditions = findings.tables["frontier"], vm.conditions(findings.run)
    trained, calibrated = vm.pooled(vm.as_trained(swept), ["policy"]), vm.summary(findings.tables)
    findings.table("as_trained", trained, f"As trained or shipped, the paper's way. {conditions}", vm.FORMATS)
    caption = f"Calibrated on the past; the last two columns are at equal risk, in hindsight. {conditions}"
    findings.table("equal_risk", calibrated, caption, vm.FORMATS)

    for name, tested in (
        ("as_trained", significance(vm.as_trained(swept), ("hot_rate", "saved_cores"), PAIRS)),
        ("equal_risk", significance(findings.results, ("hosts_at_risk",), PAIRS)),
    ):
        files.write_csv(findings.out / f"significance_{name}.csv", tested)

    both = trained.assign(hosts_at_risk=calibrated["hosts_at_risk"])
    findings.figure("table1", plots.bars(both, PANELS, vm.FORMATS, "Table 1"))


EXPERIMENT = Experiment(load=vm.load_trace, cells=cells, metrics=vm.METRICS, pairs=PAIRS, report=report)
