"""Who won a back-test, as data. A learner wins only if it beats the rules even given their hindsight."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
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
    deployable: bool
    caution: float  # as calibrated, at the start of a test
    hosts_mean: float
    hosts_peak: float  # in the fullest hour, as a mean over seeds and folds
    to_buy: int  # in the fullest hour of any seed and fold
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
    peak_at_budget: float  # the same for `hosts_peak`
    by_seed: np.ndarray  # hosts as calibrated, in the verdict's measure
    by_seed_at_equal_risk: np.ndarray  # in that measure, at the subject's hot rate

    @property
    def hosts(self) -> float:
        return float(self.by_seed.mean())

    @property
    def hosts_at_equal_risk(self) -> float:
        return float(self.by_seed_at_equal_risk.mean())

    def least_at_budget(self, by_peak: bool) -> float:
        """The fewest hosts that kept the budget, in hindsight or as calibrated."""
        swept = self.peak_at_budget if by_peak else self.hosts_at_budget
        return float(np.fmin(swept, self.hosts if self.budget == "kept" else math.nan))

    def beats(self, other: "Standing") -> bool:
        """As calibrated, and within the budget."""
        return self.budget == "kept" and _clearly_fewer(self.by_seed, other.by_seed)


@dataclasses.dataclass(frozen=True)
class Verdict:
    risk: float
    by_peak: bool  # its measure is `hosts_peak`, and not `hosts_mean`
    floor: float  # the pooled floor, as a mean over folds
    standings: dict[str, Standing]
    frontier: pd.DataFrame  # a row for each policy and caution, pooled
    subject: str | None  # the learner that is judged
    result: Result  # for the subject
    winner: str | None  # None for a tie, or when no winner can be named
    ahead: str | None  # the leanest rule that beat the subject, or a subject that won, deployable or not
    level: str | None  # the rule that denies the subject a win, by needing about as few hosts at the budget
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
    to_buy = swept.groupby(by, sort=False)["hosts_peak"].max().to_numpy()
    return equal_risk.pooled(swept, by).assign(severity_cores=severity, to_buy=to_buy)


def mean_by_hour(hourly: pd.DataFrame, policy: str) -> pd.DataFrame:
    """hosts and hot by timestamp, averaged over seeds."""
    return hourly[hourly["policy"] == policy].groupby("timestamp")[["hosts", "hot"]].mean()


def leanest(standings: Iterable[Standing]) -> Standing | None:
    """Of those that kept the budget, the one with the fewest hosts."""
    kept = [standing for standing in standings if standing.budget == "kept"]
    return min(kept, key=lambda standing: standing.hosts, default=None)


def _clearly_fewer(hosts: np.ndarray, others: np.ndarray) -> bool:
    """By more than a tie on average, and no seed has it the other way."""
    return bool(hosts.mean() < others.mean() * (1 - TIE) and (hosts <= others).all())


def _standing(
    backtest: Backtest, name: str, deployable: bool, risk: float, measure: str, subjects_risk: float
) -> Standing:
    rows, swept = (table[table["policy"] == name] for table in (backtest.results, backtest.frontier))
    hours = mean_by_hour(backtest.hourly, name)
    interval = metrics.hot_rate_interval(hours["hot"].to_numpy(), hours["hosts"].to_numpy())
    hosts, hot_rate = float(rows["hosts_mean"].mean()), equal_risk.hot_rate(rows)
    near = interval[0] <= risk and hot_rate <= MOST_NEAR * risk
    at_equal_risk = equal_risk.hosts_at_risk(rows, swept, subjects_risk, measure)
    return Standing(
        policy=name,
        kind=backtest.kinds[name],
        deployable=deployable,
        caution=float(rows["caution"].mean()),
        hosts_mean=hosts,
        hosts_peak=float(rows["hosts_peak"].mean()),
        to_buy=int(rows["hosts_peak"].max()),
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
        by_seed=rows.groupby("seed")[measure].mean().to_numpy(),
        by_seed_at_equal_risk=at_equal_risk.groupby(rows["seed"]).mean().to_numpy(),
    )


def _rules_ahead(own: Standing, rules: list[Standing]) -> list[Standing]:
    """The leanest first. Users act on a rule's win, so it must hold like for like."""
    leads = [(rule.hosts, rule) for rule in rules if rule.beats(own)]
    leads += [
        (rule.hosts_at_equal_risk, rule)
        for rule in rules
        if _clearly_fewer(rule.by_seed_at_equal_risk, own.by_seed_at_equal_risk)
    ]
    return [rule for _, rule in sorted(leads, key=lambda lead: lead[0])]


def _level_at_budget(own: Standing, rules: list[Standing], by_peak: bool) -> Standing | None:
    """A lead at a hot rate far below the budget often rests on a few hours, and may be gone at the budget."""
    most = own.least_at_budget(by_peak) / (1 - TIE)
    level = [rule for rule in rules if rule.least_at_budget(by_peak) <= most]
    return min(level, key=lambda rule: rule.least_at_budget(by_peak), default=None)


def _decide(own: Standing | None, rules: list[Standing]) -> tuple[Result, Standing | None, Standing | None]:
    """The result, the winner and who is ahead. Only what can be deployed is a winner."""
    if own is None or own.budget == "broken":
        return "broke_budget" if own else "no_learner", leanest(r for r in rules if r.deployable), None
    if not rules:
        return "unopposed", None, None
    to_beat = [rule.by_seed for rule in rules if rule.budget == "kept"]
    to_beat += [rule.by_seed_at_equal_risk for rule in rules if not math.isnan(rule.hosts_at_equal_risk)]
    if all(_clearly_fewer(own.by_seed, hosts) for hosts in to_beat):
        return "won", own if own.deployable else None, own
    if ahead := _rules_ahead(own, rules):
        return (
            "lost",
            next((rule for rule in ahead if rule.deployable and rule.budget != "broken"), None),
            ahead[0],
        )
    return "tied", None, None


def judge(
    backtest: Backtest, risk: float, by_peak: bool = False, undeployable: Collection[str] = ()
) -> Verdict:
    """Judges the `subject_of` the policies against every rule of the back-test."""
    subject = subject_of(backtest.kinds)
    results, measure = backtest.results, "hosts_peak" if by_peak else "hosts_mean"
    own_risk = equal_risk.hot_rate(results[results["policy"] == subject]) if subject else math.nan
    standings = {
        name: _standing(backtest, name, name not in undeployable, risk, measure, own_risk)
        for name in backtest.kinds
    }
    own = standings[subject] if subject else None
    rules = [standing for standing in standings.values() if standing.kind == "rule" and standing is not own]
    reached = [rule for rule in rules if not math.isnan(rule.hosts_at_equal_risk)]
    rival, best = min(reached, key=lambda rule: rule.hosts_at_equal_risk, default=None), leanest(rules)
    result, winner, ahead = _decide(own, rules)
    level = _level_at_budget(own, rules, by_peak) if own and result == "won" else None
    if level:
        result, winner, ahead = "tied", None, None
    measured = own or best or next(iter(standings.values()))
    return Verdict(
        risk=risk,
        by_peak=by_peak,
        floor=float(results["pooled_floor"].mean()),
        standings=standings,
        frontier=pooled_frontier(backtest.frontier),
        subject=subject,
        result=result,
        winner=winner.policy if winner else None,
        ahead=ahead.policy if ahead else None,
        level=level.policy if level else None,
        best_rule=best.policy if best else None,
        rival=rival.policy if rival else None,
        saving=1 - own.hosts / rival.hosts_at_equal_risk if own and rival else math.nan,
        expected_hot=risk * min(measured.host_hours, backtest.calibrated[measured.policy].host_hours),
        margin_cost=float(np.mean(backtest.calibrated[measured.policy].margin_cost)),
    )
