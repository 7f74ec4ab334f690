"""Does `protorail` need fewer hosts than the best rule, at the hot rate that it achieves?

    protorail experiment --config=experiments/headline.py --traces=experiments/traces.csv --out=runs/headline

Six settings on each trace, two folds, 2 seeds. `readme.md` sets it against the rules. `gains.md` parts
the saving among measuring load finely, planning and learning. The policy `plan` is that command's own search,
and its rows are in `policies.md`. Cost: 56 CPU-minutes and 4.2 GB.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from study_jobs.plan_search import PlanSearch

from protorail_jax.core.progress import Tracker, untracked
from protorail_jax.evaluation import equal_risk, metrics
from protorail_jax.evaluation.backtest import Backtest
from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.settings import BacktestOptions, RiskOptions, SiteOptions
from protorail_jax.telemetry.trace import Trace

POLICIES = ("protorail", "vpa", "krr", "koordinator", "crane", "n_sigma", "static")
NO_RIVALS = ["protorail", "oracle", "plan"]  # whatever else --policies names is one


class HourlyJob(vm.BacktestJob):
    def tables(self, done: Backtest) -> Tables:
        by_hour = done.hourly.groupby("timestamp")[["hosts", "hot"]].mean()
        return {**super().tables(done), "hourly": by_hour.reset_index()}


class OnPeaks(HourlyJob):
    def backtest(self, trace: Trace, track: Tracker = untracked) -> Backtest:
        return super().backtest(dataclasses.replace(trace, fleet=trace.fleet._replace(fine_cpu=None)), track)


class Setting(NamedTuple):
    placement: str
    packer: str
    risk: float
    job: type[HourlyJob] = HourlyJob
    policies: tuple[str, ...] = POLICIES


# Each of these changes one thing from the one before.
PEAKS, FINE, PLANNED = "hourly, sticky spread, 1%", "fine, sticky spread, 1%", "fine, planned, 1%"
SETTINGS = {
    "fine, sticky best-fit, 0.1% (default)": Setting("sticky", "best_fit", 0.001),
    "hourly, repack best-fit, 1%": Setting("repack", "best_fit", 0.01, OnPeaks),
    PEAKS: Setting("sticky", "spread", 0.01, OnPeaks),
    FINE: Setting("sticky", "spread", 0.01),
    PLANNED: Setting(
        "planned", "best_fit", 0.01, policies=(*POLICIES, "history", "reactive", "oracle", "plan")
    ),
    "fine, planned, 0.1%": Setting("planned", "best_fit", 0.001, policies=("protorail", "history", "plan")),
}
FORMATS = (
    vm.FORMATS
    | dict.fromkeys(("rule_hosts", "hosts_peak_at_risk"), ".2f")
    | dict.fromkeys(("rule_hosts_peak", "severity_cores", "pooled_floor"), ".1f")
    | dict.fromkeys(("fewer", "fewer_to_buy"), ".1%")
    | dict.fromkeys(("hot_low", "hot_high"), ".3%")
)


def defaults(run: Run) -> dict[str, Any]:
    return {"step_minutes": 5, "seeds": 2}


def cells(run: Run, trace: Trace) -> list[Cell]:
    options, made = run.options(BacktestOptions, folds=1 if run.quick else 2), []
    for label, own in SETTINGS.items():
        site = dataclasses.replace(run.options(SiteOptions), placement=own.placement, packer=own.packer)
        risk = dataclasses.replace(run.options(RiskOptions), risk=own.risk)
        for name in run.policies(own.policies):
            if name != "plan":
                given: dict[str, Any] = {"site": site, "risk": risk, "options": options, "job": own.job}
                made.append(vm.backtest_cell(run, name, setting=label, **given))
            elif name in own.policies:
                made.append(Cell(name, PlanSearch(site, risk, options.folds), label))
    return made


def parts(tables: Tables, *by: str) -> Iterator[tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]]:
    """The labels, results and frontier of each trace and value of `by`."""
    labels = [label for label in ("trace", *by) if label in tables["results"]]
    frontiers = tables["frontier"].groupby(labels)
    for key, results in tables["results"].groupby(labels, sort=False):
        yield dict(zip(labels, key, strict=True)), results, frontiers.get_group(key)


def best_rule(
    results: pd.DataFrame, swept: pd.DataFrame, risk: float, hosts: str
) -> tuple[str | None, float]:
    """A rule gets the better of its hindsight frontier and its own calibrated run, as in `backtest`."""
    needs = equal_risk.hosts_by_policy(results[~results["policy"].isin(NO_RIVALS)], swept, risk, hosts)
    reached = [(name, need) for name, need in needs.items() if np.isfinite(need)]
    return min(reached, key=lambda pair: pair[1], default=(None, np.nan))


def against_the_rules(tables: Tables, *by: str) -> pd.DataFrame:
    rows = []
    for labels, results, swept in parts(tables, *by):
        own = results[results["policy"] == "protorail"]
        if own.empty or results["policy"].isin(NO_RIVALS).all():
            continue
        power, buy, hot_rate = own["hosts_mean"].mean(), own["hosts_peak"].mean(), equal_risk.hot_rate(own)
        rule, hosts = best_rule(results, swept, hot_rate, "hosts_mean")
        row = labels | {"hosts_mean": power, "hosts_peak": buy, "hot_rate": hot_rate}
        row |= {"best_rule": rule, "rule_hosts": hosts, "fewer": 1 - power / hosts}
        if "fold" not in by:
            hours = tables["hourly"].merge(pd.DataFrame([labels | {"policy": "protorail"}]))
            low, high = metrics.hot_rate_interval(hours["hot"].to_numpy(), hours["hosts"].to_numpy())
            row |= {"hot_low": low, "hot_high": high, "severity_cores": equal_risk.pooled_severity(own)}
        rule, hosts = best_rule(results, swept, hot_rate, "hosts_peak")
        row |= {"best_rule_to_buy": rule, "rule_hosts_peak": hosts, "fewer_to_buy": 1 - buy / hosts}
        rows.append(row | {"pooled_floor": own["pooled_floor"].mean()})
    return pd.DataFrame(rows)


def every_policy(tables: Tables) -> pd.DataFrame:
    more = [
        {
            "hosts_peak_at_risk": at_the_budget(results, swept, "hosts_peak")[labels["policy"]],
            "severity_cores": equal_risk.pooled_severity(results),
            "pooled_floor": results["pooled_floor"].mean(),
        }
        for labels, results, swept in parts(tables, "setting", "policy")
    ]
    return vm.summary(tables).join(pd.DataFrame(more))


def at_the_budget(results: pd.DataFrame, swept: pd.DataFrame, hosts: str) -> pd.Series:
    return pd.Series(equal_risk.hosts_by_policy(results, swept, results["risk"].iloc[0], hosts))


def write_readme(findings: Findings, headline: pd.DataFrame) -> None:
    def rival(hosts: str, name: str) -> list[str | None]:
        pairs = zip(headline[hosts], headline[name], strict=True)
        return [f"{count:.1f} {rule}" if np.isfinite(count) else None for count, rule in pairs]

    columns = {
        "Trace": (headline["trace"], ""),
        "Load, placement, budget": (headline["setting"], ""),
        "Hot": (headline["hot_rate"], ".2%"),
        "Cores over": (headline["severity_cores"], ".1f"),
        "Pooled floor": (headline["pooled_floor"], ".1f"),
        "To buy": (headline["hosts_peak"], ".1f"),
        "Best rule to buy": (rival("rule_hosts_peak", "best_rule_to_buy"), ""),
        "Saved to buy": (headline["fewer_to_buy"], "+z.1%"),
        "To power": (headline["hosts_mean"], ".1f"),
        "Best rule to power": (rival("rule_hosts", "best_rule"), ""),
        "Saved to power": (headline["fewer"], "+z.1%"),
    }
    caption = (
        "Hosts with protorail, which has no hindsight, and with the best rule at the same hot rate, tuned in "
        "hindsight. A negative saving is a loss. Planned at 0.1%, the only rule is history."
    )
    values, formats = ({name: column[part] for name, column in columns.items()} for part in (0, 1))
    findings.table("readme", pd.DataFrame(values), caption, formats)


def gains(tables: Tables) -> pd.DataFrame:
    rows = []
    for measure, hosts in (("to buy", "hosts_peak"), ("to power", "hosts_mean")):
        needs: dict[str, dict[str, pd.Series]] = {}
        for labels, results, swept in parts(tables, "setting"):
            needs.setdefault(labels["trace"], {})[labels["setting"]] = at_the_budget(results, swept, hosts)
        for trace, own in needs.items():
            if not {PEAKS, FINE, PLANNED} <= set(own):
                continue
            peaks, fine, planned = (
                own[step].drop(NO_RIVALS, errors="ignore").min() for step in (PEAKS, FINE, PLANNED)
            )
            history, ours = own[PLANNED].reindex(["history", "protorail"])
            rows.append(
                {"hosts": measure, "trace": trace, "hourly": peaks, "fine": fine, "planned": planned}
                | {"history": history, "protorail": ours}
                | {"by_measuring": 1 - fine / peaks, "by_planning": 1 - planned / fine}
                | {"by_learning": 1 - ours / planned, "over_history": 1 - ours / history}
            )
    return pd.DataFrame(rows)


def report(findings: Findings) -> None:
    findings.table(
        "policies", every_policy(findings.tables), "Every policy, calibrated on the past.", FORMATS
    )
    headline = against_the_rules(findings.tables, "setting")
    if headline.empty:
        return
    caption = "protorail calibrated on the past, against the best rule at the same hot rate"
    findings.table("headline", headline, f"{caption}.", FORMATS)
    by_fold = against_the_rules(findings.tables, "setting", "fold")
    findings.table("by_fold", by_fold, f"{caption}, fold by fold.", FORMATS)
    if "trace" not in headline:
        return
    write_readme(findings, headline)
    if len(table := gains(findings.tables)):
        caption = (
            "Hosts at a hot rate of 1%, all in hindsight: the best rule on hourly peaks, on fine samples, "
            "and under the planner; then history and protorail under it. Each gain is over the step before."
        )
        formats = dict.fromkeys(table.columns[2:7], ".1f") | dict.fromkeys(table.columns[7:], "+z.1%")
        findings.table("gains", table, caption, formats)


EXPERIMENT = Experiment(
    load=vm.load_trace,
    cells=cells,
    metrics=vm.METRICS,
    report=report,
    one_report=True,
    defaults=defaults,
    varies=("placement", "packer", "risk"),
)
