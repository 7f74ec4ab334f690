"""The back-test: calibrate on the past, then replay held-out time. It knows no policy by name."""

import collections
import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.memo import Memo
from protorail_jax.core.progress import Recorder
from protorail_jax.core.spreading import Spread
from protorail_jax.core.votes import Vote
from protorail_jax.evaluation import metrics, playback, protocol
from protorail_jax.evaluation.calibration import (
    Calibrated,
    Tracker,
    fit_and_calibrate,
    grid_lanes,
    task_of,
    untracked,
)
from protorail_jax.evaluation.scores import forecast_scores
from protorail_jax.planner import Tuning
from protorail_jax.policy import Policy, Task
from protorail_jax.settings import BacktestOptions, RiskOptions, SiteOptions
from protorail_jax.simulator.control import GAIN
from protorail_jax.simulator.packers import packer_of
from protorail_jax.simulator.replaying import Lane
from protorail_jax.telemetry.trace import Trace


@dataclasses.dataclass(frozen=True)
class Backtest:
    results: pd.DataFrame  # a row for each policy, seed and fold, at the calibrated caution
    frontier: pd.DataFrame  # the same with caution swept
    hourly: pd.DataFrame  # policy, seed, fold, timestamp, hosts, hot, over_cores, caution
    placements: pd.DataFrame | None  # every live VM-hour of the tests, for one policy at the first seed
    folds: list[protocol.Fold]
    calibrated: dict[str, Calibrated]  # of the last fold
    kinds: dict[str, str]  # each policy's `kind`
    more: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)  # further tables, for a study


def unused_scenarios(name: str, policy: Policy, site: SiteOptions) -> list[str]:
    """A warning if the policy has both rates and scenarios of its own, and the test reads only the rates."""
    has_both = policy.scenario_source == "own" and type(policy).rates is not Policy.rates
    if has_both and site.placement != "planned":
        return [f"{name} is tested by its rates; its `scenarios` need --placement=planned."]
    return []


def check_inputs(trace: Trace, site: SiteOptions, risk: RiskOptions) -> None:
    packer_of(site.packer)  # refuses a user's part of the wrong kind
    protocol.check_fits(trace, site)
    if risk.level == "service" and not trace.services:
        raise InputError(
            f"{trace.label} names no services, so --level=service cannot work; add a service column."
        )


def _tuning_of(text: str) -> Tuning:
    pairs = (each.split("=") for each in text.split(","))
    try:
        tuning = Tuning(**{name.strip(): float(value) for name, value in pairs})
    except (TypeError, ValueError):
        names = ", ".join(Tuning._fields)
        raise InputError(f"--tuning={text} must be NAME=NUMBER,... with names among {names}.") from None
    divisors = (tuning.half_life_hours, tuning.estimate_half_life_hours, tuning.softness, tuning.sharpness)
    odds = (tuning.shuffled + tuning.surprise, tuning.recent_weight, tuning.new_share)
    if not (np.isfinite(tuning).all() and min(tuning) >= 0 and min(divisors) > 0 and max(odds) <= 1):
        raise InputError(
            f"--tuning={text} is out of range: nothing may be negative, no half-life, softness or sharpness "
            "0, and no share or odds above 1."
        )
    return tuning


def backtest_task(site: SiteOptions, risk: RiskOptions, options: BacktestOptions) -> Task:
    """The task, with what the planner is to get."""
    if site.placement != "planned" and (options.scenarios or options.tuning):
        raise InputError("--scenarios and --tuning are read only with --placement=planned; add it.")
    tuning = _tuning_of(options.tuning) if options.tuning else None
    return dataclasses.replace(task_of(site, risk), scenarios=options.scenarios, tuning=tuning)


def _test_lanes(calibrated: Calibrated, risk: RiskOptions, options: BacktestOptions) -> Lane:
    """A lane for each seed at its calibrated caution, then the frontier's."""
    own = Lane(np.arange(risk.seeds), calibrated.caution, np.full(risk.seeds, GAIN * risk.control))
    swept = grid_lanes(calibrated.cautions, risk.seeds, GAIN * (options.frontier == "controlled"))
    return Lane(*map(np.concatenate, zip(own, swept, strict=True)))


def _placements_table(trace: Trace, hours: np.ndarray, placements: playback.Placements) -> pd.DataFrame:
    time, vm = np.nonzero(trace.fleet.live[:, hours].T)
    return pd.DataFrame(
        {
            "timestamp": pd.DatetimeIndex(trace.timestamps(hours), tz="UTC")[time],
            "vm_id": pd.array(trace.vm_ids, dtype="str").take(vm),
            "host": placements.host[0, time, vm],
            "rate": placements.rate[0, time, vm],
        }
    )


def _hourly_table(
    trace: Trace, hours: np.ndarray, played: playback.Played, risk: RiskOptions
) -> pd.DataFrame:
    seeds = risk.seeds
    series = {name: getattr(played.outcome, name) for name in ("hosts", "hot", "over_cores")}
    return pd.DataFrame(
        {
            "seed": np.repeat(risk.seed_numbers, len(hours)),
            "timestamp": pd.DatetimeIndex(np.tile(trace.timestamps(hours), seeds), tz="UTC"),
            **{
                name: values[:seeds].ravel() for name, values in {**series, "caution": played.caution}.items()
            },
        }
    )


def run_backtest(
    trace: Trace,
    policies: Mapping[str, Policy],
    site: SiteOptions,
    risk: RiskOptions,
    options: BacktestOptions,
    *,
    placements_of: str | None = None,
    spread: Spread = map,
    to_deploy: bool = True,
    track: Tracker = untracked,
    advice: tuple[Vote, ...] = (),
    recorder_of: Callable[[protocol.Fold], Recorder | None] = lambda fold: None,
) -> Backtest:
    """Compares `policies` (`options.policies` is not read) under one packer, mover and controller."""
    check_inputs(trace, site, risk)
    folds = protocol.folds_of(trace, options.folds)
    task = dataclasses.replace(backtest_task(site, risk, options), advice=advice, memo=Memo())
    results, frontiers, hourly, placements = [], [], [], []
    of_clusters: dict[str, list[pd.DataFrame]] = collections.defaultdict(list)
    for number, fold in enumerate(folds):
        recorded = dataclasses.replace(task, record=recorder_of(fold))
        calibrated = fit_and_calibrate(
            policies, trace.fleet, fold.calibration, recorded, risk.level, track, spread, to_deploy
        )
        tested = {name: fitted.tested for name, fitted in calibrated.items()}
        entries = {
            name: playback.Entry(
                policies[name],
                fitted.state,
                _test_lanes(fitted, risk, options),
                fitted.caution_range,
                kept_lanes=int(name == placements_of),
                source=fitted.source,
            )
            for name, fitted in tested.items()
        }
        floor = metrics.pooled_floor(trace.fleet, fold.test, site, risk.risk)
        replaying = dataclasses.replace(task, progress=track("Replaying the test"))
        live_vm_hours = int(trace.fleet.live[:, fold.test].sum())
        for name, played in playback.play(
            entries, trace.fleet, fold.test, replaying, risk.level, spread
        ).items():
            lanes = entries[name].lanes
            labels = {
                "policy": name,
                "seed": risk.seed + lanes.seed,
                "fold": number,
                "caution": lanes.caution,
            }
            table = pd.DataFrame(labels | metrics.summarise(played.outcome, live_vm_hours))
            scores = {}
            if site.placement == "planned":
                table["scenarios"] = tested[name].source
            if tested[name].source != "rates":
                scores = forecast_scores(policies[name], tested[name].state, trace.fleet, fold.test, task)
            results.append(
                table[: risk.seeds].assign(
                    budget_met_in_calibration=tested[name].met, pooled_floor=floor, **scores
                )
            )
            for cluster, columns in played.by_cluster.items():
                own = pd.DataFrame(labels | {"cluster": cluster} | columns)
                of_clusters["clusters"].append(own[: risk.seeds].assign(risk=risk.risk))
                of_clusters["clusters_frontier"].append(own[risk.seeds :])
            frontiers.append(table[risk.seeds :].assign(pooled_floor=floor))
            hourly.append(_hourly_table(trace, fold.test, played, risk).assign(policy=name, fold=number))
            if played.placements:
                placements.append(_placements_table(trace, fold.test, played.placements))
    return Backtest(
        results=pd.concat(results, ignore_index=True),
        frontier=pd.concat(frontiers, ignore_index=True),
        hourly=pd.concat(hourly, ignore_index=True),
        placements=pd.concat(placements, ignore_index=True) if placements else None,
        folds=folds,
        calibrated=calibrated,
        kinds={name: policy.kind for name, policy in policies.items()},
        more={name: pd.concat(tables, ignore_index=True) for name, tables in of_clusters.items()},
    )
