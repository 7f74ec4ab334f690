"""The verdict in plain sentences, the same in the terminal and on the page."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from protorail_jax.baselines.simple_rules import Static
from protorail_jax.core.text import percent
from protorail_jax.evaluation import frontier
from protorail_jax.evaluation.verdict import Standing, Verdict, leanest
from protorail_jax.report.backtested import CURRENT, Conditions

MEMORY_LIMITS, MEMORY_MATTERS = 0.5, 0.1  # shares of the host-hours that are fuller in memory than in CPU


class Finding(NamedTuple):
    topic: str
    text: str
    warns: bool = False


def interval(standing: Standing) -> str:
    """The hot rate's 95% interval, such as 0.02-0.11%."""
    low, high = standing.interval
    return f"{percent(low if low >= high / 100 else 0, 2)[:-1]}-{percent(high, 2)}"


def hosts(count: float) -> str:
    return "-" if math.isnan(count) else f"{count:,.1f}"


def difference(own: float, other: float) -> str:
    """`own` hosts, measured against `other`."""
    change = own / other - 1
    return "as many" if abs(change) < 0.005 else f"{abs(change):.0%} {'fewer' if change < 0 else 'more'}"


def featured(verdict: Verdict) -> Standing:
    """The policy to size the fleet by: the winner, else the subject."""
    fallback = min(verdict.standings.values(), key=lambda other: (other.kind == "bound", other.hot_rate))
    return verdict.standings[verdict.winner or verdict.subject or fallback.policy]


def _fixed_ratio(verdict: Verdict, settings: Conditions) -> tuple[str, Standing]:
    """The ratio that keeps the budget when held fixed. The controlled run can drift far from it."""
    static, swept = verdict.standings["static"], verdict.frontier[verdict.frontier["policy"] == "static"]
    shares = frontier.shares_at(swept["caution"].to_numpy(), swept["hot_rate"].to_numpy(), verdict.risk)
    caution, mean, most = shares @ swept[["caution", "hosts_mean", "to_buy"]].to_numpy()
    if math.isnan(mean):
        return "the static ratio, as the controller moved it", static
    ratio = settings.site.admit_share / min(Static.rate * caution, 1)
    hot_rate = min(verdict.risk, swept["hot_rate"].max())
    to_buy = math.ceil(round(most, 6))
    fixed = dataclasses.replace(static, hosts_mean=mean, to_buy=to_buy, hot_rate=hot_rate, budget="kept")
    return f"a fixed ratio of {ratio:.1f}:1, chosen in hindsight", fixed


def yardsticks(verdict: Verdict, settings: Conditions) -> list[tuple[str, Standing]]:
    """What the featured policy is measured against, each with its description."""
    labels = {"none": "full requests", CURRENT: f"your ratio of {settings.current.current_ratio or 0:g}:1"}
    standings = dict(verdict.standings)
    if "static" in standings:
        labels["static"], standings["static"] = _fixed_ratio(verdict, settings)
    if verdict.best_rule:
        labels[verdict.best_rule] = (
            f"the best rule within budget, {labels.get(verdict.best_rule, verdict.best_rule)}"
        )
    if verdict.subject:
        labels.setdefault(verdict.subject, verdict.subject)
    shown = [standings[name] for name in labels if name in standings and name != featured(verdict).policy]
    shown.sort(key=lambda standing: standing.hosts_mean)
    return [(labels[other.policy] + _if_undeployable(other), other) for other in shown]


def _if_undeployable(standing: Standing) -> str:
    return "" if standing.deployable else " (not deployable)"


def measure(verdict: Verdict) -> str:
    """What the verdict counts."""
    return "peak hosts" if verdict.by_peak else "hosts"


def _loss(verdict: Verdict, own: Standing) -> str:
    rule, noun = verdict.standings[verdict.winner or verdict.ahead or ""], measure(verdict)
    if rule.beats(own):
        start, lead = (
            "A rule wins",
            (
                f"{rule.policy} kept the budget with {difference(rule.hosts, own.hosts)} {noun} "
                f"than {own.policy} ({hosts(rule.hosts)} against {hosts(own.hosts)})"
            ),
        )
    else:
        start, lead = (
            "A rule wins with hindsight",
            (
                f"{rule.policy} needs {hosts(rule.hosts_at_equal_risk)} {noun} at equal risk, "
                f"against {hosts(own.hosts)} for {own.policy} as calibrated{_own_hindsight(own)}"
            ),
        )
    return f"{start}: {lead}." if verdict.winner else f"No winner: {lead}, but it cannot be deployed."


def _win(verdict: Verdict, own: Standing) -> str:
    lead = f"no rule reached its hot rate of {percent(own.hot_rate)}"
    if rival := verdict.standings.get(verdict.rival or ""):
        lead = (
            f"{verdict.saving:.0%} fewer {measure(verdict)} than {rival.policy}, the best rule at equal risk "
            f"({hosts(own.hosts)} against {hosts(rival.hosts_at_equal_risk)})"
        )
    start = (
        f"{own.policy} wins"
        if verdict.winner
        else f"No winner, since {own.policy} cannot be deployed. It leads"
    )
    return f"{start}: {lead}."


def headline(verdict: Verdict) -> str:
    """Who won, and by how much, in one sentence."""
    own, subject, noun = featured(verdict), verdict.subject, measure(verdict)
    if verdict.result in ("broke_budget", "no_learner"):
        start = f"{subject} broke the risk budget" if subject else "No learner was run"
        if verdict.winner:
            leanest_rule = f"{own.policy} is the leanest deployable rule that kept the budget"
            return f"{start}. {leanest_rule}, with {hosts(own.hosts)} {noun}."
        return f"{start}, and no deployable rule in this run kept the budget: there is no winner."
    if verdict.result == "lost":
        return _loss(verdict, verdict.standings[subject or ""])
    aside = f" It ran over the budget, at {percent(own.hot_rate)}." if own.budget == "near" else ""
    if verdict.result == "won":
        return _win(verdict, own) + aside
    aside += "" if own.deployable else " It cannot be deployed."
    if verdict.result == "unopposed":
        return f"{subject} needs {hosts(own.hosts)} {noun}; no rule was run to compare it with.{aside}"
    if verdict.level:
        ours, theirs = (
            each.least_at_budget(verdict.by_peak) for each in (own, verdict.standings[verdict.level])
        )
        return (
            f"No clear winner: at the budget, in hindsight, {subject} needs {hosts(ours)} {noun} and "
            f"{verdict.level} {hosts(theirs)}. {subject} leads as calibrated.{aside}"
        )
    return f"A tie: at equal risk, neither {subject} nor the best rule clearly needs fewer {noun}.{aside}"


def _own_hindsight(own: Standing) -> str:
    """The table's `equal risk` gives the subject hindsight too, which the verdict does not."""
    same = hosts(own.hosts_at_equal_risk) == hosts(own.hosts)
    return "" if same else f" ({hosts(own.hosts_at_equal_risk)} with the same hindsight)"


def _peak(verdict: Verdict) -> Iterator[Finding]:
    own = featured(verdict)
    reached = [each for each in verdict.standings.values() if not math.isnan(each.peak_at_budget)]
    rules = [each for each in reached if each.kind == "rule" and each is not own]
    shown = [own] * (own in reached) + sorted(rules, key=lambda each: each.peak_at_budget)[:1]
    needs = " and ".join(f"{hosts(each.peak_at_budget)} with {each.policy}" for each in shown)
    floor = f"The pooled floor is {hosts(verdict.floor)}: the fleet's summed use on one large host."
    yield Finding("Peak", f"The mean peak at the budget, in hindsight: {needs}. {floor}" if needs else floor)


def _hosts(verdict: Verdict, settings: Conditions) -> Iterator[Finding]:
    own = featured(verdict)
    text = f"{own.policy} powers {hosts(own.hosts_mean)} on average, and needs {own.to_buy:,} to buy."
    yield Finding("Hosts", text)
    for label, other in yardsticks(verdict, settings):
        text = (
            f"{label[0].upper() + label[1:] if ' ' in label else label}: {hosts(other.hosts_mean)} hosts, "
            f"{percent(other.hot_rate)} hot{'' if other.budget == 'kept' else ' (over budget)'}; "
            f"{own.policy} needs {difference(own.hosts_mean, other.hosts_mean)}."
        )
        yield Finding("Hosts", text)
    yield from _peak(verdict)
    best = verdict.standings.get(verdict.best_rule or "")
    if best and not verdict.by_peak and verdict.result == "won" and best.to_buy <= own.to_buy:
        text = f"The gain is in hosts to power, not to buy: {best.policy} needs {best.to_buy:,} at the peak."
        yield Finding("Peak", text, warns=True)


def _risk(verdict: Verdict) -> Finding:
    own = verdict.standings[verdict.subject] if verdict.subject else featured(verdict)
    against = {"kept": "within", "near": "over", "broken": "which breaks"}[own.budget]
    text = (
        f"With {own.policy}, {percent(own.hot_rate)} of host-hours were hot (95% interval {interval(own)}), "
        f"{against} the budget of {percent(verdict.risk)}."
    )
    if own.budget == "near":
        text += " Chance could explain that."
    if own.hot_rate:
        text += f" A hot host was {own.severity_cores:.1f} cores over the line on average."
    return Finding("Risk", f"{text} This is a measurement, not a guarantee.", warns=own.budget != "kept")


def _span(counts: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(map(hosts, (counts.min(), counts.max()))))


def _seeds(own: Standing, rival: Standing) -> Finding:
    ours, theirs = own.by_seed, rival.by_seed_at_equal_risk
    if len(ours) == 1:
        return Finding("Seeds", "One seed cannot show whether a gain holds. Raise --seeds.", warns=True)
    fewer, more = int((ours < theirs).sum()), int((ours > theirs).sum())
    text = (
        f"{own.policy} needs fewer than that rule in {fewer} of {len(ours)} seeds, and more in {more}: "
        f"{_span(ours)}, against {_span(theirs)}."
    )
    return Finding("Seeds", text + " A gain that a seed reverses is no win." * bool(fewer and more))


def _equal_risk(verdict: Verdict) -> Iterator[Finding]:
    if not verdict.subject:
        return
    own, noun = verdict.standings[verdict.subject], measure(verdict)
    if verdict.rival:
        rival = verdict.standings[verdict.rival]
        needed = rival.hosts_at_equal_risk
        text = (
            f"At {own.policy}'s hot rate of {percent(own.hot_rate)}, the leanest rule is {verdict.rival}"
            f"{_if_undeployable(rival)} with {hosts(needed)} {noun}, its caution chosen in hindsight. "
            f"As calibrated, {own.policy} needs {difference(own.hosts, needed)}: "
            f"{hosts(own.hosts)}{_own_hindsight(own)}."
        )
        yield Finding("Equal risk", text)
        yield _seeds(own, rival)
    best = leanest(other for other in verdict.standings.values() if other.kind == "learner")
    if best and best is not own and (own.budget == "broken" or best.beats(own)):
        text = f"{best.policy} did better: {hosts(best.hosts)} {noun}, within the budget."
        yield Finding("Learners", text)


def _names(standings: Iterable[Standing]) -> str:
    return ", ".join(standing.policy for standing in standings)


def _budget(verdict: Verdict) -> Iterator[Finding]:
    standings = verdict.standings.values()
    if unmet := _names(s for s in standings if not s.met_in_calibration and s.policy != CURRENT):
        text = f"No caution met it in calibration, so these started at their most cautious: {unmet}."
        yield Finding("Budget", text, warns=True)
    if over := _names(s for s in standings if s.budget != "kept"):
        yield Finding("Budget", f"Over it in the test: {over}.")
    if verdict.too_short:
        supported = verdict.risk * frontier.LEAST_EXPECTED / max(verdict.expected_hot, 1e-9)
        remedy = f"; it supports a risk of about {percent(supported, 2)} or more" if supported < 1 else ""
        text = (
            f"Too little to support a budget of {percent(verdict.risk)}, which allows only "
            f"{verdict.expected_hot:.2g} hot host-hours in a replay{remedy}. More seeds add no data. "
            f"Calibration's margin for doubt costs {verdict.margin_cost:.0%} more hosts; a longer history or "
            "more VMs would lower it."
        )
        yield Finding("Data", text, warns=True)


def memory(verdict: Verdict, memory_known: bool) -> Finding:
    """Whether memory is the limit, for the featured policy."""
    share = featured(verdict).memory_bound
    fuller = f"hosts were fuller in memory than in reserved CPU in {share:.0%} of host-hours"
    if not memory_known:
        return Finding("Memory", "It is unknown and took no room, so you may need more hosts.", warns=True)
    if share >= MEMORY_LIMITS:
        return Finding("Memory", f"It is the limit: {fuller}. Lower CPU rates free few hosts.", warns=True)
    limit = "CPU is the main limit, but" if share >= MEMORY_MATTERS else "CPU is the limit, not memory:"
    return Finding("Memory", f"{limit} {fuller}.")


def findings(verdict: Verdict, settings: Conditions, memory_known: bool) -> list[Finding]:
    """What follows the headline."""
    found = [*_hosts(verdict, settings), _risk(verdict), *_equal_risk(verdict), *_budget(verdict)]
    found.append(memory(verdict, memory_known))
    if settings.site.placement == "repack":
        text = "repack places every VM anew each period, which no operator could run. Plan with sticky."
        found.append(Finding("Placement", text, warns=True))
    return found
