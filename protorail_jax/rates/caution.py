"""Keeping a model's caution current: by a replay of recent data, or from the hot hosts that were seen."""

import dataclasses

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.core.notices import Notice
from protorail_jax.evaluation import protocol
from protorail_jax.evaluation.backtest import check_inputs
from protorail_jax.evaluation.calibration import Tracker, fit_and_calibrate
from protorail_jax.evaluation.policy_wrappers import Fitted
from protorail_jax.policy import Policy
from protorail_jax.rates import hot_hosts
from protorail_jax.rates.inputs import Previous
from protorail_jax.rates.options import CautionOptions
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.control import GAIN, Control, next_caution
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained.model import Caution, Model, caution_of


def calibrated_on(trace: Trace, model: Model, policy: Policy, track: Tracker) -> Caution:
    """The caution that keeps the budget on the trace's last hours. `policy` takes the model's parameters."""
    check_inputs(trace, model.site, model.risk)
    policies, hours = {model.name: Fitted(policy, model.parameters)}, protocol.final_calibration(trace)
    calibrated = fit_and_calibrate(policies, trace.fleet, hours, model.task, model.risk.level, track)
    return caution_of(calibrated[model.name])


def recalibrated(
    model: Model, trace: Trace, site: SiteOptions, options: CautionOptions, track: Tracker
) -> Model:
    """The model itself, unless the site or the options ask for a calibration that it does not have."""
    risk = dataclasses.replace(
        model.risk, risk=options.risk or model.risk.risk, level=options.level or model.risk.level
    )
    if (site, risk) == (model.site, model.risk) and not options.recalibrate:
        return model
    model = dataclasses.replace(model, site=site, risk=risk)
    return dataclasses.replace(model, caution=calibrated_on(trace, model, model.policy, track))


def seen_since(
    previous: Previous | None, start: np.datetime64, model: Model, options: CautionOptions, data: DataOptions
) -> hot_hosts.HotHours | None:
    """The hot host-hours between `previous` and `start`. None for a first run or a retry."""
    hours = previous.hours_until(start) if previous else None
    if options.host_metrics and previous and previous.start is not None and hours:
        return hot_hosts.count(options, data, previous.start, start, model.site.hot_threshold)
    if options.host_metrics and previous and hours is None:
        raise InputError("--host_metrics counts from the valid_from of --previous, which has none.")
    if options.host_hours is None or options.hot_host_hours is None:
        return None
    if previous is None:
        raise InputError("--hot_host_hours counts from the last run; give that run's rates as --previous.")
    if _continues(model, previous) and not hours:
        raise InputError(
            "--data ends no later than it did for --previous, so --hot_host_hours would count twice; "
            "leave it out, or give newer data."
        )
    return hot_hosts.HotHours(options.hot_host_hours, options.host_hours)


def _continues(model: Model, previous: Previous | None) -> bool:
    return previous is not None and previous.model == model.id and previous.caution is not None


def warnings_of(seen: hot_hosts.HotHours | None, model: Model, previous: Previous | None) -> list[Notice]:
    """Notices on the hot hours `seen`. A blown budget is no cause once the model is calibrated anew."""
    if seen is None:
        return []
    blown = seen.hot > hot_hosts.most_hot(seen.host_hours, model.risk.risk)
    text = f"Blown budget: {seen.against(model.risk.risk)}"
    if _continues(model, previous):
        return [Notice(f"{text} Look at those hosts, and run `train` again.", "blown_budget")] * blown
    return [Notice(text)] * blown + [
        Notice("--previous is of another calibration, so hot host-hours do not move the caution.")
    ]


def in_force(
    model: Model, previous: Previous | None, start: np.datetime64, seen: hot_hosts.HotHours | None
) -> float:
    """The caution for the period from `start`: that of `previous`, moved by the hot hours `seen` since.

    After a new calibration it is the model's own, since that has replayed those hours itself.
    """
    if previous is None or previous.caution is None or not _continues(model, previous):
        return model.caution.value
    caution = np.clip(previous.caution, model.caution.least, model.caution.most)
    if seen and (hours := previous.hours_until(start)):
        control = Control(model.risk.risk, model.caution.least, model.caution.most)
        for _ in range(min(hours, 52 * HOURS_PER_WEEK)):
            caution = next_caution(caution, seen.hot / hours, seen.host_hours / hours, GAIN, control)
    return float(np.clip(float(caution), model.caution.least, model.caution.most))  # float32 may fall outside
