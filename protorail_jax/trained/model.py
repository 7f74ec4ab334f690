"""A trained and calibrated model of one seed: all that a checkpoint holds."""

import dataclasses
import functools
import hashlib
from typing import NamedTuple

import jax
import numpy as np

from protorail_jax.advice.table import Row
from protorail_jax.advice.targets import rows_of
from protorail_jax.core.arrays import Tree
from protorail_jax.core.errors import InputError
from protorail_jax.core.text import percent
from protorail_jax.core.votes import Vote
from protorail_jax.evaluation import frontier
from protorail_jax.evaluation.calibration import Calibrated, task_of
from protorail_jax.evaluation.policy_wrappers import unwrapped
from protorail_jax.learning.exemplars import Prototype, prototypes_of
from protorail_jax.learning.inference import of_seed
from protorail_jax.learning.prototype_policy import Trained, has_prototypes
from protorail_jax.policy import Forecast, Policy, Task
from protorail_jax.settings import RiskOptions, SiteOptions
from protorail_jax.telemetry.trace import Trace
from protorail_jax.trained import drift


class Caution(NamedTuple):
    """The caution that calibration chose, its range, and how well the data supports it."""

    value: float
    least: float
    most: float
    budget_met: bool  # on the calibration hours
    host_hours: float  # that the calibration rests on
    margin_cost: float | None = None  # the share of hosts that it added for doubt; older formats added none
    never_hot: bool = False  # even the least caution kept the budget


class Origin(NamedTuple):
    """The data that the model was trained and calibrated on."""

    source: str
    synthetic: bool
    until: str  # the first hour that it has not seen
    step_minutes: int = 60  # of the samples, which its rates must be given too

    @property
    def end(self) -> np.datetime64:
        return np.datetime64(self.until.removesuffix("Z"), "s")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained and calibrated policy: what `train` returns, and `recommend` and `export` take."""

    name: str  # of the policy
    policy: Policy
    parameters: Tree  # as `policy.rates` takes them
    caution: Caution
    site: SiteOptions
    risk: RiskOptions
    prototypes: tuple[Prototype, ...]  # none for a policy without them
    reference: drift.Reference
    origin: Origin
    advice: tuple[Row, ...] = ()
    # `advice` on the VMs of the data in hand, once `advised_on` has seen it.
    votes: tuple[Vote, ...] = ()
    platform: str | None = None  # if one was named, `site` holds its terms or the user's word on them

    def __repr__(self) -> str:
        return f"<Model {self.id}: {self.name} on {self.origin.source!r} at risk {self.risk.risk:g}>"

    @functools.cached_property
    def id(self) -> str:
        """Tells models apart: by weights, or a rule's name, and by the caution that they start from."""
        leaves = [leaf.tobytes() for leaf in jax.tree.leaves(self.parameters)] or [self.name.encode()]
        return (
            "m" + hashlib.sha256(b"".join(leaves) + np.float64(self.caution.value).tobytes()).hexdigest()[:11]
        )

    @property
    def task(self) -> Task:
        return Task(self.site, self.risk.risk, advice=self.votes)

    @property
    def floor_from(self) -> float:
        """For `Forecast.rate`."""
        return frontier.floor_from(self.policy, self.site)

    @property
    def as_only_seed(self) -> Tree:
        """The parameters with a leading seed axis."""
        return jax.tree.map(lambda leaf: leaf[None], self.parameters)

    def caveats(self) -> list[str]:
        """Why the calibration may not deliver the budget."""
        risk, caution, caveats = self.risk.risk, self.caution, []
        if not caution.budget_met:
            caveats.append(
                f"The budget of {percent(risk)} was not met in calibration even at the most caution, or was "
                "broken in the back-test that wrote this model. Raise --risk, lower --admit_share, or train "
                "on newer data."
            )
        elif caution.value > self.floor_from and caution.host_hours:
            floor = float(Forecast(0.0, 0.0).rate(caution.value, self.floor_from))
            caveats.append(
                f"No multiple of the rates of {self.name} kept the budget in calibration, so every VM "
                f"reserves at least {floor:.0%} of its request. `backtest` may show a leaner policy."
            )
        elif caution.never_hot or caution.value <= caution.least:
            caveats.append(
                "Even the least caution kept the budget in calibration, so those hours do not show where "
                "risk begins. That happens when memory fills the hosts. Check with `backtest` before you "
                "use a rate."
            )
        if not caution.host_hours:
            caveats.append(
                "No VM had a rate in calibration, so every VM keeps its full request. Give a longer history: "
                "a VM needs a day of it, and with --restart_days a restart after that."
            )
        elif risk * caution.host_hours < frontier.LEAST_EXPECTED:
            consequence = (
                "The real risk may be several times the budget."
                if caution.margin_cost is None
                else f"So the caution is higher, at a cost of {caution.margin_cost:.0%} more hosts. A longer "
                "history (up to three weeks), more VMs or a larger --risk would lower it."
            )
            caveats.append(
                f"The data is too short to support a budget of {percent(risk)}: calibration rests on "
                f"{caution.host_hours:,.0f} host-hours, and {frontier.LEAST_EXPECTED / risk:,.0f} are "
                f"needed. {consequence}"
            )
        return caveats


def hour_text(trace: Trace, hour: int) -> str:
    return f"{trace.timestamps(hour)}Z"


def end_of(trace: Trace) -> np.datetime64:
    """Where the data ends, and the next period starts."""
    return (trace.start + np.timedelta64(trace.fleet.live.shape[1], "h")).astype("datetime64[s]")


def caution_of(calibrated: Calibrated, index: int = 0) -> Caution:
    """Of the seed at `index`."""
    value, met = float(calibrated.caution[index]), bool(calibrated.met[index])
    cost, never_hot = (
        np.broadcast_to(each, calibrated.caution.shape)[index].item()
        for each in (calibrated.margin_cost, calibrated.never_hot)
    )
    return Caution(value, *calibrated.caution_range, met, float(calibrated.host_hours), cost, never_hot)


def check_deployable(name: str, policy: Policy) -> None:
    """Refuses a `policy` that cannot be made a Model. `name` is for the message."""
    if reason := policy.why_not_deployable:
        raise InputError(f"{name} cannot be deployed: {reason}. Choose a policy such as protorail or vpa.")


def model_of(
    name: str,
    policy: Policy,
    calibrated: Calibrated,
    trace: Trace,
    site: SiteOptions,
    risk: RiskOptions,
    until: int | None = None,
    advice: tuple[Row, ...] = (),
    index: int = 0,  # among the seeds
) -> Model:
    """One seed of a calibrated policy. It has seen the trace's hours before `until`, by default all."""
    until = trace.fleet.live.shape[1] if until is None else int(until)
    seen = dataclasses.replace(trace, fleet=trace.fleet.before(until))
    parameters = jax.tree.map(np.asarray, of_seed(policy.parameters(calibrated.state), index))
    prototypes: tuple[Prototype, ...] = ()
    if has_prototypes(policy):
        prototypes = prototypes_of(
            policy, parameters, calibrated.state.names[index], seen, task_of(site, risk)
        )
    state = unwrapped(policy, calibrated.state)[1]
    if isinstance(state, Trained) and state.advice:
        advice += rows_of(state.advice[index], trace, "from the dialogue")
    return Model(
        name=name,
        policy=policy,
        parameters=parameters,
        caution=caution_of(calibrated, index),
        site=site,
        risk=dataclasses.replace(risk, seeds=1, seed=risk.seed + index),
        prototypes=prototypes,
        reference=drift.reference_of(seen.fleet),
        origin=Origin(trace.label, trace.synthetic, hour_text(trace, until), 60 // trace.fleet.slots_an_hour),
        advice=advice,
    )
