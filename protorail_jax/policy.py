"""The one interface that every policy has, learned or not."""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array, Numeric, Tree, namespace
from protorail_jax.core.devices import Effort
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.core.history import History, Present, group_sums, map_history
from protorail_jax.core.memo import Memo
from protorail_jax.core.progress import Progress, Recorder, silent
from protorail_jax.core.votes import Vote
from protorail_jax.settings import SiteOptions

__all__ = [
    "Fleet",
    "Forecast",
    "History",
    "Policy",
    "Present",
    "Recent",
    "Scenarios",
    "Task",
    "has_history",
    "is_warm",
    "scaled",
]

# What the planner gets: one scenario from the rates, those of history, or those of `Policy.scenarios`.
ScenarioSource = Literal["rates", "history", "own"]

MIN_RATE = 0.01
WARM_HOURS = 24


class Covariance(NamedTuple):
    """Of the VMs' use, for policies that admit by host: factors · factorsᵀ + diag(own)."""

    factors: Array  # [T, V, R] cores
    own: Array  # [T, V] cores²


class Forecast(NamedTuple):
    """A policy's rates as a function of caution: rate = clip(base + caution × margin, floor, 1).

    A rate is the share of a VM's vCPUs to reserve. With a covariance, a host also holds back `caution` ×
    `sigmas` standard deviations of its VMs' summed use.
    """

    base: Numeric  # broadcasts to [S, T, V], or to [V] for one decision
    margin: Numeric  # the same
    floor: Numeric = MIN_RATE  # broadcasts to [T, V]; no caution lowers a rate past it
    covariance: Covariance | None = None
    sigmas: float = 0.0

    def rate(self, caution: Numeric, floor_from: Numeric = np.inf) -> Array:
        """The rates at this caution.

        Multiplying an idle VM's rate never covers a burst. So a caution above `floor_from` also raises a
        floor under all rates, which reaches 1 at ten times `floor_from`.
        """
        xp = namespace(self.base, self.margin, self.floor, caution, floor_from)
        rate = xp.clip(xp.asarray(self.base) + caution * xp.asarray(self.margin), self.floor, 1)
        raised = xp.clip((caution > floor_from) * MIN_RATE * (caution / floor_from) ** 2, 0, 1)
        return xp.maximum(rate, raised.astype(rate.dtype))


class Beliefs(NamedTuple):
    """What a policy tells the planner of each VM, beyond history. Fields broadcast to [S, T, V] or [V]."""

    surprise: Numeric = 1.0  # a factor on the odds that the VM uses more than it ever has
    peers: Numeric = -1  # a group label below V, or -1; a new VM is taken to behave like its group
    extra: Numeric = 0.0  # a share of its vCPUs that advice adds to its use in every scenario


class Scenarios(NamedTuple):
    """What V VMs may use together in an hour: W hours of N slots, each slot of which is one scenario."""

    cores: Array  # [V, W, N] in use; 0 for a VM that is not live now
    age: Array  # [W] hours; infinite for an hour without data
    top: Array | None = None  # [V] cores in a burst beyond its history; None for a `single_scenario`
    surprise: Numeric = 1.0  # as in Beliefs
    weight: Numeric = 1.0  # [W] how likely each hour is, apart from its age; of any scale

    def weights(self, half_life_hours: Numeric) -> Array:
        """[W] weights of the hours, which halve with every `half_life_hours` of age and sum to 1."""
        xp = namespace(self.age, self.weight)
        age = xp.where(self.weight > 0, self.age, np.inf)
        weight = self.weight * 0.5 ** ((age - age.min()) / half_life_hours)
        return weight / weight.sum()


class Recent(NamedTuple):
    """What `Policy.scenarios` knows of a cluster at one hour. W is whole days, up to three weeks."""

    cpu: Array  # [V, W, N] use as a share of the vCPUs, oldest first, ending the hour before
    live: Array  # [V, W] bool, the hours for which each VM has data
    vcpus: Array  # [V] each VM's size now; 0 if it is not live
    service: Array  # [V] -1 for none
    hour_of_week: Array  # [] of the hour to decide; Monday 00:00 UTC is 0
    beliefs: Beliefs = Beliefs()  # [V] from `Policy.beliefs`


@dataclasses.dataclass(frozen=True)
class Task:
    """The conditions that a policy is fitted for: the hosts, the risk budget and the seeds."""

    site: SiteOptions = dataclasses.field(default_factory=SiteOptions)
    risk: float = 0.001  # the share of host-hours that may be hot
    seeds: tuple[int, ...] = (0,)
    progress: Progress = silent
    record: Recorder | None = None  # of training curves
    advice: tuple[Vote, ...] = ()  # votes on VMs or on kinds of workload
    heeds_down_votes: bool = True  # False in calibration, which would offset them by lowering other rates
    # For a policy that takes feedback: the past and its calibration hours, on which answers are validated.
    held_out: Fleet | None = dataclasses.field(default=None, compare=False)
    memo: Memo | None = dataclasses.field(default=None, compare=False, repr=False)  # learners share features
    scenarios: ScenarioSource | None = None  # what the planner gets, in place of each policy's own choice
    tuning: Any = None  # a `planner.Tuning`, in place of the planner's own constants

    def scenario_source(self, policy: "Policy") -> ScenarioSource:
        """What places this policy's VMs. Without the planner, that is always its rates."""
        return (self.scenarios or policy.scenario_source) if self.site.placement == "planned" else "rates"


class Policy:
    """Decides each VM's rate: the share of its vCPUs to reserve.

    A subclass defines `rates`, or `scenarios` for the planner, and `fit` too if it learns. Calibration then
    chooses its caution; caution 1 is the policy as shipped or as trained.
    """

    kind: ClassVar[Literal["rule", "learner", "bound"]] = "rule"

    @property
    def caution_range(self) -> tuple[float, float]:
        """The least and the most caution that calibration may choose."""
        return 0.5, 4.0

    @property
    def history_hours(self) -> int:
        """W, the length of the history that `rates` gets."""
        return HOURS_PER_WEEK

    @property
    def interactive(self) -> bool:
        """Whether `fit` may talk to a person, and so must have the terminal to itself."""
        return False

    @property
    def plans_on_history(self) -> bool:
        """Whether the planner takes scenarios from history and `beliefs`, and not one from the rates."""
        return False

    @property
    def scenario_source(self) -> ScenarioSource:
        """What the planner gets, unless --scenarios says otherwise. Defining `scenarios` is enough."""
        if type(self).scenarios is not Policy.scenarios:
            return "own"
        return "history" if self.plans_on_history else "rates"

    @property
    def why_not_deployable(self) -> str | None:
        if type(self).rates is Policy.rates or type(self).forecast is not Policy.forecast:
            return "`recommend` and `export` need a policy that decides by the method `rates`"
        return None

    @property
    def _effort(self) -> Effort:
        """How hard XLA optimises `rates`."""
        return "full"

    def fit(self, past: Fleet, task: Task) -> Any:
        """Learns from `past`, for all of the task's seeds. Returns the state that `forecast` takes."""
        return None

    def refit(self, state: Any, past: Fleet, task: Task) -> Any:
        """Catches up with a longer `past`, once calibration has used its last hours."""
        return state

    def parameters(self, state: Any) -> Tree:
        """What `rates` needs of the state: None, or nested dicts of arrays with a leading seed axis."""
        return state

    def rates(self, parameters: Tree, history: History, present: Present) -> Forecast:
        """The [V] rates for one seed, hour and cluster. It must be pure, since it runs under `jit`."""
        raise InputError(
            f"{type(self).__name__} defines no `rates`. Its `scenarios` need --placement=planned."
        )

    def scenarios(self, parameters: Tree, history: Scenarios, recent: Recent) -> Scenarios:
        """Joint scenarios for the planner, for one seed, hour and cluster. It must be pure, as `rates` is.

        Args:
            parameters: One seed's, from `parameters`.
            history: The scenarios that history alone gives, to weigh anew, change or replace.
            recent: The usage that those were built from. Its N is lower for moves than for the risk.
        """
        return history

    def hours_ahead(self, site: SiteOptions) -> int:
        """For a bound only: `scenarios` gets so many hours to come, in whole days, in place of the past."""
        return 0

    def forecast(self, state: Any, fleet: Fleet, hours: np.ndarray, task: Task) -> Forecast:
        """The [S, T, V] rates at the [T] ascending `hours`.

        The rate for hour t may read sizes and `live` up to t, but usage only before t. `fleet` is one
        cluster: it can hold other VMs than the policy was fitted on.
        """
        return self._rates_over(self.parameters(state), fleet, hours, task.memo)

    @property
    def _hour_by_hour(self) -> bool:
        """Whether `forecast` gives an hour the same rates, whichever other hours it is asked for."""
        return type(self).forecast is Policy.forecast

    def _rates_over(self, parameters: Tree, fleet: Fleet, hours: np.ndarray, memo: Memo | None) -> Forecast:
        return rates_over(self, parameters, fleet, hours)

    def beliefs(self, state: Any, fleet: Fleet, hours: np.ndarray, task: Task) -> Beliefs:
        """What the policy adds to history's scenarios at the [T] `hours`. It may read what `forecast` may."""
        return Beliefs()


@dataclasses.dataclass(frozen=True)
class _EverySeed:
    """Equal policies give equal functions, and so share their compiled code."""

    policy: Policy

    def __call__(self, parameters: Tree, history: History, present: Present) -> list[Array]:
        def one_seed(own: Tree) -> list[Array]:
            parts = [jnp.asarray(part, jnp.float32) for part in self.policy.rates(own, history, present)[:3]]
            for part in parts:
                chex.assert_is_broadcastable(part.shape, present.vcpus.shape)
            return [jnp.broadcast_to(part, present.vcpus.shape) for part in parts]

        return jax.vmap(one_seed, axis_size=None if jax.tree.leaves(parameters) else 1)(parameters)


def rates_over(
    policy: Policy, parameters: Tree, fleet: Fleet, hours: np.ndarray, effort: Effort | None = None
) -> Forecast:
    """[S, T, V] `policy.rates` at each of the hours, for `parameters` with a seed axis; else [T, V]."""
    base, margin, floor = map_history(
        _EverySeed(policy), parameters, fleet, hours, policy.history_hours, effort or policy._effort
    )
    if not jax.tree.leaves(parameters):
        return Forecast(base[:, 0], margin[:, 0], floor[:, 0])
    return Forecast(base.swapaxes(0, 1), margin.swapaxes(0, 1), floor[:, 0])


def _enough(hours_seen: Array, hours_in_window: Array) -> Array:
    return (hours_seen >= WARM_HOURS) & (hours_in_window > 0)


def has_history(history: History, present: Present) -> Array:
    """[V]: the VM has a day of history, some of it inside the window."""
    return _enough(present.hours_seen, history.live.sum(axis=0, dtype=np.float32))  # floats are faster


def is_warm(fleet: Fleet, hours: np.ndarray, window: int) -> np.ndarray:
    """[T, V] `has_history` at each of the hours."""
    fleet, hours = fleet._replace(fine_cpu=None).without_gaps(hours)
    seen = fleet.hours_seen(hours)
    return np.asarray(_enough(seen, seen - fleet.hours_seen(np.maximum(hours - window, 0))))


def scaled(rate: Numeric, known: Numeric) -> Forecast:
    """Caution multiplies `rate`; a VM that is not `known` keeps its full request."""
    where = namespace(rate, known).where
    return Forecast(where(known, np.float32(0), np.float32(1)), where(known, rate, np.float32(0)))


@jax.jit
def _service_means(base: Array, margin: Array, vcpus: Array, service: Array) -> list[Array]:
    base, margin, weight = jnp.broadcast_arrays(base, margin, vcpus * (base < 1) * (service >= 0))
    total = jnp.maximum(group_sums(weight, service), 1e-6)
    return [jnp.where(weight > 0, group_sums(own * weight, service) / total, own) for own in (base, margin)]


def pool_by_service(forecast: Forecast, vcpus: Array, service: Array) -> Forecast:
    """One rate for each service: its VMs' mean by [..., V] vCPUs. VMs held at their full request stay so."""
    base, margin = _service_means(forecast.base, forecast.margin, vcpus, service)
    return forecast._replace(base=base, margin=margin)
