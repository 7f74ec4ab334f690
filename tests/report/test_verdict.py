"""Verdicts on hand-built tables, in which a fleet runs 1,000 hours on a constant number of hosts."""

import math

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from protorail_jax.evaluation.backtest import Backtest
from protorail_jax.evaluation.calibration import Calibrated
from protorail_jax.evaluation.verdict import judge, subject_of
from protorail_jax.report import summary, terminal, wording
from protorail_jax.report.backtested import Conditions
from protorail_jax.settings import CurrentOptions, SiteOptions

HOURS, RISK = 1000, 0.01
KINDS = {"protorail": "learner", "protorail_paper": "learner", "oracle": "bound"}


def row(policy, hosts, hot_rate, seed=0, fold=0, caution=1.0, met=True, memory_bound=0.0, severity=2.0):
    return {
        "policy": policy,
        "seed": seed,
        "fold": fold,
        "caution": caution,
        "hosts_mean": hosts,
        "hosts_peak": hosts + 2,
        "saved_cores": 0.0,
        "pooled_floor": 15.0,
        "host_hours": hosts * HOURS,
        "hot_host_hours": round(hot_rate * hosts * HOURS),
        "severity_cores": severity,
        "moved_per_day": 0.05,
        "memory_bound": memory_bound,
        "budget_met_in_calibration": met,
    }


def hours_of(result):
    """The hot host-hours all fall into the first tenth of the fold, as real ones come in runs."""
    hot = np.bincount(np.arange(result["hot_host_hours"]) % (HOURS // 10), minlength=HOURS)
    timestamp = pd.to_datetime(result["fold"] * HOURS + np.arange(HOURS), unit="h", utc=True)
    labels = {name: result[name] for name in ("policy", "seed", "fold")}
    return pd.DataFrame(labels | {"timestamp": timestamp, "hosts": result["hosts_mean"], "hot": hot})


def verdict_of(*results, curves=None, risk=RISK, undeployable=()):
    """`curves` gives frontiers as (hosts, hot rate) pairs; by default one is the calibrated point."""
    curves = curves or {}
    swept = [result for result in results if result["policy"] not in curves]
    swept += [row(name, *point, caution=at) for name in curves for at, point in enumerate(curves[name])]
    backtest = Backtest(
        results=pd.DataFrame(results),
        frontier=pd.DataFrame(swept),
        hourly=pd.concat(map(hours_of, results)),
        placements=None,
        folds=[],
        calibrated={r["policy"]: Calibrated(None, None, None, None, r["host_hours"]) for r in results},
        kinds={result["policy"]: KINDS.get(result["policy"], "rule") for result in results},
    )
    return judge(backtest, risk, undeployable=undeployable)


def said(verdict, memory_known=True, **settings):
    findings = wording.findings(verdict, Conditions(**settings), memory_known)
    return " ".join([wording.headline(verdict), *(finding.text for finding in findings)])


def test_a_win_is_measured_at_the_learners_own_hot_rate():
    vpa = [(22, 0.02), (25, 0.005), (30, 0.0)]
    verdict = verdict_of(
        row("protorail", 20, 0.005), row("vpa", 30, 0), row("oracle", 9, 0), curves={"vpa": vpa}
    )
    assert (verdict.result, verdict.winner, verdict.rival) == ("won", "protorail", "vpa")
    assert verdict.saving == pytest.approx(1 - 20 / 25)
    assert 22 < verdict.standings["vpa"].hosts_at_budget < 25
    assert "protorail wins: 20% fewer hosts" in said(verdict)
    assert "not a guarantee" in said(verdict)


def test_a_rule_wins_at_equal_risk_though_calibration_left_it_cautious():
    verdict = verdict_of(
        row("protorail", 20, 0.008), row("vpa", 30, 0), curves={"vpa": [(18, 0.008), (30, 0)]}
    )
    assert (verdict.result, verdict.winner) == ("lost", "vpa")
    assert wording.headline(verdict) == (
        "A rule wins with hindsight: vpa needs 18.0 hosts at equal risk, "
        "against 20.0 for protorail as calibrated."
    )


def test_a_rule_does_not_win_by_hindsight_that_helps_both_alike():
    curves = {name: [(2, 0), (3, 0)] for name in ("protorail", "vpa")}
    verdict = verdict_of(row("protorail", 3, 0), row("vpa", 3, 0), curves=curves)
    for standing in verdict.standings.values():
        mean, *_, equal_risk = summary.cells(verdict, standing)
        assert (mean, equal_risk) == ("3.0", "2.0")
    assert (verdict.result, verdict.winner) == ("tied", None)
    assert "As calibrated, protorail needs 50% more: 3.0 (2.0 with the same hindsight)." in said(verdict)


def test_a_rule_wins_by_keeping_the_budget_on_fewer_hosts():
    verdict = verdict_of(
        row("protorail", 25, 0), row("vpa", 20, 0.009), curves={"vpa": [(20, 0.009), (40, 0)]}
    )
    assert verdict.saving > 0
    assert (verdict.result, verdict.winner) == ("lost", "vpa")
    assert "vpa kept the budget with 20% fewer hosts than protorail (20.0 against 25.0)" in said(verdict)


@pytest.mark.parametrize(("own_point", "expected"), [((21, 0.004), 21), ((21, 0.006), 25), ((28, 0.0), 25)])
def test_a_rule_gets_the_better_of_its_frontier_and_its_own_point(own_point, expected):
    verdict = verdict_of(row("protorail", 20, 0.005), row("vpa", *own_point), curves={"vpa": [(25, 0.005)]})
    assert verdict.standings["vpa"].hosts_at_equal_risk == expected


def test_a_win_that_saves_no_host_at_the_peak_says_so():
    ours, vpa = row("protorail", 20, 0), row("vpa", 25, 0)
    assert "not to buy" not in said(verdict_of(ours, vpa))
    assert "not to buy: vpa needs 27 at the peak" in said(verdict_of(ours | {"hosts_peak": 28}, vpa))


@pytest.mark.parametrize(
    ("ours", "result"),
    [((18, 18, 20), "won"), ((15, 15, 21), "tied"), ((25, 25, 19), "tied"), ((25, 25, 20), "lost")],
)
def test_a_gain_that_one_seed_reverses_is_no_win(ours, result):
    rows = [row("protorail", hosts, 0, seed) for seed, hosts in enumerate(ours)]
    verdict = verdict_of(*rows, *(row("vpa", 20, 0, seed) for seed in range(3)))
    assert verdict.result == result
    assert f"{min(ours)}.0 to {max(ours)}.0, against 20.0." in said(verdict)
    assert ("A gain that a seed reverses" in said(verdict)) == (result == "tied")


def test_a_rule_that_cannot_be_deployed_never_wins_but_denies_the_learner_its_win():
    def judged(ours, vpa):
        return verdict_of(ours, row("n_sigma", 15, 0), row("vpa", vpa, 0), undeployable=["n_sigma"])

    verdict = judged(row("protorail", 20, 0), vpa=25)
    assert (verdict.result, verdict.winner, verdict.ahead) == ("lost", None, "n_sigma")
    assert wording.headline(verdict) == (
        "No winner: n_sigma kept the budget with 25% fewer hosts than protorail (15.0 against 20.0), "
        "but it cannot be deployed."
    )
    verdict = judged(row("protorail", 20, 0), vpa=18)
    assert verdict.winner == wording.featured(verdict).policy == "vpa"
    assert "n_sigma (not deployable): 15.0 hosts" in said(verdict)
    assert judged(row("protorail", 20, 0.05), vpa=25).winner == "vpa"


@pytest.mark.parametrize(("at_budget", "result"), [(17, "tied"), (18.2, "tied"), (19, "won")])
def test_a_lead_that_is_gone_at_the_budget_is_no_win(at_budget, result):
    curves = {"protorail": [(18, RISK), (22, 0)], "vpa": [(at_budget, RISK), (22, 0)]}
    verdict = verdict_of(row("protorail", 20, 0), row("vpa", 22, 0), curves=curves)
    assert (verdict.result, verdict.winner) == (result, "protorail" if result == "won" else None)
    level = (
        f"No clear winner: at the budget, in hindsight, protorail needs 18.0 hosts and vpa {at_budget:.1f}."
    )
    assert wording.headline(verdict).startswith(level) == (result == "tied")
    assert "As calibrated, protorail needs 9% fewer: 20.0." in said(verdict)


def test_a_learner_that_cannot_be_deployed_is_not_crowned():
    verdict = verdict_of(row("protorail", 20, 0), row("vpa", 25, 0), undeployable=["protorail"])
    assert verdict.winner is None
    assert said(verdict).startswith("No winner, since protorail cannot be deployed. It leads: 20% fewer")


def test_a_tie():
    verdict = verdict_of(row("protorail", 100, 0.005), row("vpa", 101, 0.005))
    assert (verdict.result, verdict.winner) == ("tied", None)
    assert said(verdict).startswith("A tie")


def test_a_learner_that_broke_the_budget_never_wins():
    verdict = verdict_of(row("protorail", 10, 0.05), row("vpa", 30, 0.001), row("krr", 20, 0.04))
    assert verdict.saving > 0
    assert (verdict.result, verdict.winner, verdict.best_rule) == ("broke_budget", "vpa", "vpa")
    assert wording.featured(verdict).policy == "vpa"
    assert "protorail broke the risk budget. vpa is the leanest deployable rule" in said(verdict)
    assert "Over it in the test: protorail, krr." in said(verdict)


def test_hosts_bought_with_a_little_more_risk_do_not_win():
    results = row("protorail", 20, 0.012), row("vpa", 25, 0.005)
    verdict = verdict_of(*results, curves={"vpa": [(20, 0.012), (25, 0.005)]})
    assert (verdict.standings["protorail"].budget, verdict.result) == ("near", "tied")
    verdict = verdict_of(*results, curves={"vpa": [(24, 0.012), (25, 0.005)]})
    assert verdict.result == "won"
    assert "It ran over the budget, at 1.2%" in wording.headline(verdict)


def test_when_nobody_keeps_the_budget_nobody_wins():
    verdict = verdict_of(row("protorail", 10, 0.05, met=False), row("vpa", 12, 0.04), row("oracle", 9, 0))
    assert verdict.winner is None
    assert "there is no winner" in said(verdict)
    assert "at their most cautious: protorail." in said(verdict)


@pytest.mark.parametrize(
    ("results", "result", "winner"),
    [
        ([row("vpa", 20, 0.005), row("krr", 18, 0.05), row("none", 80, 0)], "no_learner", "vpa"),
        ([row("oracle", 9, 0)], "no_learner", None),
        ([row("protorail", 20, 0), row("oracle", 9, 0)], "unopposed", None),
        ([row("protorail", 20, 0.05)], "broke_budget", None),
        ([row("protorail_paper", 20, 0), row("vpa", 15, 0.05)], "won", "protorail_paper"),
    ],
)
def test_any_subset_of_policies(results, result, winner):
    verdict = verdict_of(*results)
    assert (verdict.result, verdict.winner) == (result, winner)
    assert math.isnan(verdict.saving)
    assert "nan" not in said(verdict)


def test_the_subject_is_protorail_or_the_first_learner():
    assert subject_of({"vpa": "rule", "bc": "learner", "protorail": "learner"}) == "protorail"
    assert subject_of({"vpa": "rule", "bc": "learner", "lstm": "learner"}) == "bc"


def test_a_better_learner_is_named():
    verdict = verdict_of(row("protorail", 20, 0), row("protorail_paper", 15, 0), row("vpa", 30, 0))
    assert "protorail_paper did better: 15.0 hosts" in said(verdict)


def test_seeds_and_folds_are_pooled_by_host_hours():
    verdict = verdict_of(
        row("vpa", 10, 0.04, severity=1.0),
        row("vpa", 30, 0.0, fold=1, severity=0.0),
        row("vpa", 10, 0.02, seed=1, severity=4.0),
        row("vpa", 50, 0.0, seed=1, fold=1, severity=0.0),
    )
    vpa = verdict.standings["vpa"]
    assert (vpa.hosts_mean, vpa.hosts_peak, vpa.to_buy, vpa.hot_rate) == (25, 27, 52, 600 / 100_000)
    assert vpa.severity_cores == (400 * 1 + 200 * 4) / 600
    assert vpa.interval[0] < vpa.hot_rate < vpa.interval[1]
    assert verdict.frontier["hot_rate"].tolist() == [vpa.hot_rate]


def test_seeds_add_no_data():
    verdict = verdict_of(*(row("protorail", 20, 0, seed=seed) for seed in range(10)), risk=0.0002)
    assert verdict.expected_hot == pytest.approx(4)
    assert "Too little to support a budget of 0.02%" in said(verdict)
    assert "about 0.05% or more" in said(verdict)
    assert "Too little" not in said(verdict_of(row("protorail", 20, 0)))


def test_memory_and_placement():
    by_cpu, by_memory = (verdict_of(row("protorail", 20, 0, memory_bound=share)) for share in (0.01, 0.8))
    assert "CPU is the limit" in said(by_cpu)
    assert "It is the limit" in said(by_memory)
    assert "unknown and took no room" in said(by_cpu, memory_known=False)
    assert "no operator could run" in said(by_cpu, site=SiteOptions(placement="repack"))
    assert "no operator could run" not in said(by_cpu)


def test_the_yardsticks_are_named_with_their_ratios():
    rules = (
        row("none", 80, 0),
        row("static", 40, 0, caution=2),
        row("current_ratio", 16, 0.2),
        row("vpa", 25, 0),
    )
    text = said(verdict_of(row("protorail", 20, 0), *rules), current=CurrentOptions(current_ratio=4))
    assert "Full requests: 80.0 hosts, 0% hot; protorail needs 75% fewer." in text
    assert "A fixed ratio of 1.7:1, chosen in hindsight: 40.0 hosts" in text  # 0.85 / (2 × 0.25)
    assert "Your ratio of 4:1: 16.0 hosts, 20% hot (over budget); protorail needs 25% more." in text
    assert "The best rule within budget, vpa: 25.0 hosts" in text


def test_the_table_of_a_large_fleet_fits_80_columns():
    verdict = verdict_of(row("protorail", 2400, 0.000123), row("protorail_paper_kitl", 2100, 0.05))
    console = Console(width=80, record=True)
    console.print(terminal.policy_table(verdict))
    *_, ours, other, _, floor = console.export_text().splitlines()
    assert ours.split()[:4] == ["protorail", "2,400.0", "2,402", "0.0123%"]
    assert other.split()[:3] == ["protorail_paper", "2,100.0", "2,102"] and floor.split()[-1] == "15.0"
    assert "…" not in ours + other


def test_the_saving_over_a_static_ratio_is_against_the_ratio_that_is_named():
    """The controller drove the calibrated run to 80 hosts, nearly full requests."""
    curves = {"static": [(10, 0.5), (20, 0.1), (30, RISK), (50, 0)]}
    text = said(verdict_of(row("protorail", 20, RISK), row("static", 80, RISK, caution=1.8), curves=curves))
    assert (
        "a fixed ratio of 1.7:1, chosen in hindsight: 30.0 hosts, 1% hot; protorail needs 33% fewer." in text
    )
    assert "in hindsight: 22.0 with protorail and 32.0 with static. The pooled floor is 15.0" in text
