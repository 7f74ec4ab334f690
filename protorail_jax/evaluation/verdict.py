"""Who won a back-test, as data. A learner wins only if it beats the rules even given their hindsight."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pandas as pd

from protorail_jax.evaluation import equal_risk, metrics
from protorail_jax.evaluation.backtest import Backtest
from protorail_jax.evaluation.frontier import LEAST_EXPECTED

TIE = 0.02  # host counts within this share of each other are a tie
MOST_NEAR = 2.0  # times the budget; a hot rate above it breaks the budget, however wide its interval

Result = Literal["won", "tied", "lost", "broke_budget", "unopposed", "no_learner"]


@dataclasses.dataclass(frozen=True)
class Standing:
    """One policy, pooled over seeds and folds. Hosts are NaN where no setting reached the hot rate."""

    policy: str
    kind: str
    caution: float  # as calibrated, at the start of a test
    hosts_mean: float
    hosts_peak: float  # the fullest hour of all folds, averaged over seeds
    hot_rate: float
    interval: tuple[float, float]  # 95%, of the hot rate
    # "near" is over the budget, but at most twice it and with the budget inside the interval.
    budget: Literal["kept", "near", "broken"]
    met_in_calibration: bool  # in every seed and fold
    host_hours: float  # of one seed
    severity_cores: float  # over the line, in a hot host-hour
    moved_per_day: float
    memory_bound: float  # share of host-hours
    hosts_at_budget: float  # in hindsight
    peak_at_budget: float  # the same for hosts to buy, as a mean over seeds and folds
    hosts: float  # as calibrated, in the verdict's measure
    hosts_at_equal_risk: float  # in that measure, at the subject's hot rate


@dataclasses.dataclass(frozen=True)
class Verdict:
    risk: float
    by_peak: bool  # it is about hosts to buy, and not hosts to power
    floor: float  # the pooled floor, as a mean over folds
    standings: dict[str, Standing]
    frontier: pd.DataFrame  # a row for each policy and caution, pooled
    subject: str | None  # the learner that is judged
    result: Result  # for the subject
    winner: str | None  # None for a tie, or when no winner can be named
    best_rule: str | None  # as calibrated: the fewest hosts among the rules that kept the budget
    rival: str | None  # the rule with the fewest hosts at the subject's hot rate
    saving: float  # the share of the rival's hosts that the subject does without, at equal risk; may be NaN
    expected_hot: float  # hot host-hours that the budget allows one seed, in the test or calibration if fewer
    margin_cost: float = 0.0  # the share of hosts that calibration added for its doubt, to the subject

    @property
    def too_short(self) -> bool:
        """Seeds replay the same hours, so they add no data."""
        return self.expected_hot < LEAST_EXPECTED


def subject_of(kinds: Mapping[str, str]) -> str | None:
    """`protorail`, else the first learner."""
    learners = [name for name, kind in kinds.items() if kind == "learner"]
    return "protorail" if "protorail" in learners else next(iter(learners), None)


def pooled_frontier(swept: pd.DataFrame) -> pd.DataFrame:
    by = ["policy", "caution"]
    severity = [equal_risk.pooled_severity(rows) for _, rows in swept.groupby(by, sort=False)]
    return equal_risk.pooled(swept, by).assign(severity_cores=severity)


def mean_by_hour(hourly: pd.DataFrame, policy: str) -> pd.DataFrame:
    """hosts and hot by timestamp, averaged over seeds."""
    return hourly[hourly["policy"] == policy].groupby("timestamp")[["hosts", "hot"]].mean()


def leanest(standings: Iterable[Standing]) -> Standing | None:
    """Of those that kept the budget, the one with the fewest hosts."""
    kept = [standing for standing in standings if standing.budget == "kept"]
    return min(kept, key=lambda standing: standing.hosts, default=None)


def _standing(
    backtest: Backtest, name: str, risk: float, measure: str, hosts_at_equal_risk: float
) -> Standing:
    rows, swept = (table[table["policy"] == name] for table in (backtest.results, backtest.frontier))
    hours = mean_by_hour(backtest.hourly, name)
    interval = metrics.hot_rate_interval(hours["hot"].to_numpy(), hours["hosts"].to_numpy())
    hosts, hot_rate = float(rows["hosts_mean"].mean()), equal_risk.hot_rate(rows)
    near = interval[0] <= risk and hot_rate <= MOST_NEAR * risk
    return Standing(
        policy=name,
        kind=backtest.kinds[name],
        caution=float(rows["caution"].mean()),
        hosts_mean=hosts,
        hosts_peak=float(rows.groupby("seed")["hosts_peak"].max().mean()),
        hot_rate=hot_rate,
        interval=interval,
        budget="kept" if hot_rate <= risk else "near" if near else "broken",
        met_in_calibration=bool(rows["budget_met_in_calibration"].all()),
        host_hours=float(hours["hosts"].sum()),
        severity_cores=equal_risk.pooled_severity(rows),
        moved_per_day=float(rows["moved_per_day"].mean()),
        memory_bound=float(np.average(rows["memory_bound"], weights=rows["host_hours"])),
        hosts_at_budget=equal_risk.in_hindsight(swept, risk),
        peak_at_budget=equal_risk.in_hindsight(swept, risk, "hosts_peak"),
        hosts=float(rows[measure].mean()),
        hosts_at_equal_risk=hosts_at_equal_risk,
    )


def _decide(own: Standing | None, rules: list[Standing], rival: Standing | None) -> tuple[Result, str | None]:
    """To win, the subject must beat each rule at equal risk, and each that kept the budget as it stands."""
    best = leanest(rules)
    if own is None or own.budget == "broken":
        return "broke_budget" if own else "no_learner", best.policy if best else None
    if not rules:
        return "unopposed", None
    to_beat = [(best.hosts, best.policy)] if best else []
    to_beat += [(rival.hosts_at_equal_risk, rival.policy)] if rival else []
    hosts, rule = min(to_beat, default=(math.inf, ""))
    if own.hosts < hosts * (1 - TIE):
        return "won", own.policy
    # Users act on a rule's win, so it must hold like for like: both with hindsight, or both without.
    if rival and rival.hosts_at_equal_risk < own.hosts_at_equal_risk * (1 - TIE):
        return "lost", rule
    return ("lost", best.policy) if best and best.hosts < own.hosts * (1 - TIE) else ("tied", None)


def judge(backtest: Backtest, risk: float, subject: str | None = None, by_peak: bool = False) -> Verdict:
    """Judges `subject`, by default `subject_of` the policies, against every rule of the back-test."""
    subject = subject or subject_of(backtest.kinds)
    results, measure = backtest.results, "hosts_peak" if by_peak else "hosts_mean"
    own_risk = equal_risk.hot_rate(results[results["policy"] == subject]) if subject else math.nan
    needs = equal_risk.hosts_by_policy(results, backtest.frontier, own_risk, measure)
    standings = {name: _standing(backtest, name, risk, measure, needs[name]) for name in backtest.kinds}
    own = standings[subject] if subject else None
    rules = [standing for standing in standings.values() if standing.kind == "rule" and standing is not own]
    reached = [rule for rule in rules if not math.isnan(rule.hosts_at_equal_risk)]
    rival, best = min(reached, key=lambda rule: rule.hosts_at_equal_risk, default=None), leanest(rules)
    result, winner = _decide(own, rules, rival)
    measured = own or best or next(iter(standings.values()))
    return Verdict(
        risk=risk,
        by_peak=by_peak,
        floor=float(results["pooled_floor"].mean()),
        standings=standings,
        frontier=pooled_frontier(backtest.frontier),
        subject=subject,
        result=result,
        winner=winner,
        best_rule=best.policy if best else None,
        rival=rival.policy if rival else None,
        saving=1 - own.hosts / rival.hosts_at_equal_risk if own and rival else math.nan,
        expected_hot=risk * min(measured.host_hours, backtest.calibrated[measured.policy].host_hours),
        margin_cost=float(np.mean(backtest.calibrated[measured.policy].margin_cost)),
    )
