"""`backtest`: train, calibrate and replay held-out time, then say what won and how to deploy it."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from protorail_jax.advice.table import read_rows
from protorail_jax.advice.targets import check_targets, votes_of
from protorail_jax.baselines.simple_rules import FixedRate
from protorail_jax.core import own_files
from protorail_jax.core.errors import InputError
from protorail_jax.core.spreading import spread_over
from protorail_jax.evaluation.backtest import backtest_task, check_inputs, run_backtest, unused_scenarios
from protorail_jax.evaluation.policies import POLICIES, named_policies
from protorail_jax.evaluation.policy_wrappers import unwrapped
from protorail_jax.evaluation.protocol import folds_of
from protorail_jax.evaluation.verdict import Verdict, judge, leanest, subject_of
from protorail_jax.jobs import backtest_files
from protorail_jax.jobs.settings import BacktestSettings, Listener, TrainSettings
from protorail_jax.kitl.session import Session
from protorail_jax.learning.prototype_policy import has_prototypes, tells_kinds
from protorail_jax.policy import Policy, Task
from protorail_jax.report.backtested import CURRENT, Backtested, Conditions, Deployment
from protorail_jax.settings import BacktestOptions
from protorail_jax.telemetry.load import load
from protorail_jax.trained import checkpoint
from protorail_jax.trained.model import Model, check_deployable, model_of

WINNER = "winner"


def _policies(settings: BacktestSettings, own: Mapping[str, Policy]) -> dict[str, Policy]:
    """The user's, the named ones, and the operator's present ratio if there is one."""
    names = settings.backtest.policies
    if settings.site.placement == "planned" and names == BacktestOptions().policies:
        names += ("history", "reactive")
    policies = named_policies(names, settings.model)
    if (rate := settings.current.rate(settings.site)) is not None:
        policies[CURRENT] = FixedRate(rate)
    if taken := sorted(policies.keys() & own.keys()):
        raise InputError(f"{taken[0]!r} names a built-in policy too; give yours another name.")
    policies = {**own, **policies}
    if (kept := settings.keep.checkpoint_of) in policies:
        check_deployable(kept, policies[kept])
    elif kept not in (None, WINNER):
        raise InputError(
            f"--checkpoint_of={kept} is not in this run; use {WINNER} or one of {', '.join(policies)}."
        )
    return policies


def to_deploy(verdict: Verdict) -> str | None:
    """The winner, if it can be deployed. Else the leanest policy that can, and that kept the budget."""
    able = {name: each for name, each in verdict.standings.items() if each.deployable}
    if verdict.winner in able:
        return verdict.winner
    best = leanest(each for each in able.values() if each.kind == "rule" or each.policy == verdict.subject)
    return best.policy if best else None


def _train_command(name: str, policy: Policy, settings: BacktestSettings, in_memory: bool) -> str:
    """With every flag of this run that `train` needs to do the same."""
    records = [settings.data, settings.platform, settings.site, settings.risk, settings.advice]
    records += [settings.model] * (policy.kind == "learner")
    flags = {flag: value for record in records for flag, value in record.as_flags().items()}
    return TrainSettings.command(name, flags | ({"data": "FILE"} if in_memory else {}))


def _deployment(
    verdict: Verdict, policies: Mapping[str, Policy], settings: BacktestSettings, task: Task, in_memory: bool
) -> Deployment:
    name, leader = to_deploy(verdict), verdict.ahead or verdict.winner
    aside = ""
    if leader and leader != name:
        why = policies[leader].why_not_deployable or "without hindsight it broke the budget"
        aside = f"{leader} cannot be deployed: {why}. "
    if name is None:
        return Deployment(f"{aside}No policy that can be deployed kept the budget.")
    if name == CURRENT:
        return Deployment(f"{aside}Keep your present ratio.")
    if task.scenario_source(policies[name]) == "own":
        return Deployment(f"{aside}{name} gets this by its own scenarios, which only the back-test reads.")
    if task.scenario_source(policies[name]) == "history":
        return Deployment(
            f"{aside}{name} gets this by planning on history, which `protorail plan` does for your hosts."
        )
    if name not in (*settings.backtest.policies, *POLICIES):
        return Deployment(f"{aside}To deploy {name}, pass it to protorail_jax.train as `policy`.")
    which = name if name == verdict.winner else f"{name}, the leanest deployable policy within the budget"
    return Deployment(f"{aside}To deploy {which}:", _train_command(name, policies[name], settings, in_memory))


def run(
    settings: BacktestSettings,
    out: Path | None,
    listener: Listener,
    table: pd.DataFrame | None = None,
    own: Mapping[str, Policy] | None = None,
) -> tuple[Backtested, list[str]]:
    """Runs a back-test, and returns it with the lines to print about its files.

    Args:
        out: The folder to write; None writes nothing.
        table: Telemetry that stands in for `--data`.
        own: The user's policies by name, which join those of `--policies`.
    """
    policies, site = _policies(settings, own or {}), settings.site
    task = backtest_task(site, settings.risk, settings.backtest)
    if out:
        backtest_files.check(out, settings)
    feedback = Session(settings.expert, settings.queries, policies, out, settings.backtest.folds)
    settings = dataclasses.replace(settings, risk=feedback.seeded(settings.risk))
    rows = read_rows(settings.advice.advice, settings.data)
    trace, audit = load(settings.data, table)
    trace = trace.by_replica()
    check_inputs(trace, site, settings.risk)
    folds = folds_of(trace, settings.backtest.folds)  # refuses too little data before anything is printed
    rows += feedback.carried_over(trace, site, [fold.calibration[0] for fold in folds])
    policies = {name: feedback.attach(name, policy, trace) for name, policy in policies.items()}
    votes = votes_of(rows, trace)
    with_kinds = [name for name, policy in policies.items() if tells_kinds(unwrapped(policy, None)[0])]
    if not with_kinds:  # else the names are known only after training
        check_targets(votes, ())
    if trace.synthetic:
        listener.note("This fleet is synthetic; give your own telemetry with --data.")
    for warning in audit.warnings:
        listener.warn(warning)
    for name, policy in policies.items():
        for warning in unused_scenarios(name, policy, site):
            listener.warn(warning)

    placed = subject_of({name: policy.kind for name, policy in policies.items()}) or next(iter(policies))
    modules = [*own_files.loaded_modules(), *(type(policy).__module__ for policy in policies.values())]
    with spread_over(settings.spread.ray_address, modules) as spread:
        backtest = run_backtest(
            trace,
            policies,
            site,
            settings.risk,
            settings.backtest,
            placements_of=placed,
            track=listener.track,
            advice=votes,
            spread=spread,
        )
    for name in with_kinds[:1]:
        _, trained = unwrapped(policies[name], backtest.calibrated[name].state)
        check_targets(votes, [*trained.names[0].values()])
    lines = feedback.finish(rows)
    undeployable = [name for name, policy in policies.items() if policy.why_not_deployable]
    verdict = judge(backtest, settings.risk.risk, site.placement == "planned", undeployable)
    conditions = Conditions(site, settings.risk, settings.current, settings.expert)
    deployment = _deployment(verdict, policies, settings, task, table is not None)
    done = Backtested(conditions, trace, audit, policies, placed, backtest, verdict, deployment)
    if not out:
        return done, lines

    shown = placed if has_prototypes(policies[placed]) else None
    progress, until = listener.track("Writing the outputs"), backtest.folds[-1].test[0]
    progress(0)

    @functools.cache
    def tested(name: str) -> Model:
        calibrated = backtest.calibrated[name]
        model = model_of(name, policies[name], calibrated, trace, site, settings.risk, until, rows)
        met = model.caution.budget_met and verdict.standings[name].budget != "broken"
        caution = model.caution._replace(budget_met=met)
        return dataclasses.replace(model, caution=caution, platform=settings.platform.platform)

    chosen = settings.keep.checkpoint_of
    kept = chosen if chosen in policies else to_deploy(verdict)
    if chosen is None:
        kept = kept or shown
        if kept and (why := checkpoint.why_not_storable(tested(kept))):
            listener.warn(f"No checkpoint is written. {why}")
            kept = None
    shown_model, kept_model = (tested(name) if name else None for name in (shown, kept))
    lines += backtest_files.write(done, settings, shown_model, kept_model, out)
    progress(1)
    return done, lines
