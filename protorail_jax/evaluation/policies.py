"""Policies by name."""

from collections.abc import Callable, Iterable
from typing import Any

from protorail_jax.baselines import percentile
from protorail_jax.baselines.n_sigma import NSigma
from protorail_jax.baselines.oracle import Oracle
from protorail_jax.baselines.simple_rules import FromHistory, FullRequest, MovingAverage, Reactive, Static
from protorail_jax.baselines.vm_learners import LEARNERS
from protorail_jax.core import own_files
from protorail_jax.core.errors import InputError
from protorail_jax.evaluation.policy_wrappers import Damped, Pooled
from protorail_jax.kitl.vm_coach import VmCoach
from protorail_jax.learning.prototype_policy import OURS, PAPER, PrototypePolicy
from protorail_jax.policy import Policy
from protorail_jax.settings import ModelOptions

POLICIES: dict[str, Callable[[ModelOptions], Policy]] = {
    "protorail": lambda model: PrototypePolicy(OURS, model),
    "protorail_paper": lambda model: PrototypePolicy(PAPER, model),
    "protorail_kitl": lambda model: PrototypePolicy(OURS, model, coach=VmCoach()),
    "protorail_paper_kitl": lambda model: PrototypePolicy(PAPER, model, coach=VmCoach()),
    "protorail_guarded": lambda model: Damped(PrototypePolicy(OURS, model)),
    "protorail_pooled": lambda model: Pooled(PrototypePolicy(OURS, model)),
    "none": lambda _: FullRequest(),
    "static": lambda _: Static(),
    "moving_average": lambda _: MovingAverage(),
    "vpa": lambda _: percentile.VPA,
    "krr": lambda _: percentile.KRR,
    "koordinator": lambda _: percentile.KOORDINATOR,
    "crane": lambda _: percentile.CRANE,
    "n_sigma": lambda _: NSigma(),
    "history": lambda _: FromHistory(),
    "reactive": lambda _: Reactive(),
    **LEARNERS,
    "oracle": lambda _: Oracle(),
}


def policy_of(chosen: Any, model: ModelOptions, flag: str = "policies") -> Policy:
    """From a name, FILE.py:NAME, a subclass of Policy or an instance."""
    chosen = own_files.part_at(chosen) if own_files.names_a_part(chosen) else chosen
    if not isinstance(chosen, str):
        return own_files.chosen(chosen, {}, Policy, flag)
    if chosen not in POLICIES:
        raise InputError(f"--{flag} names {chosen!r}, which is unknown; choose from {', '.join(POLICIES)}.")
    return POLICIES[chosen](model)


def named_policies(names: Iterable[str], model: ModelOptions) -> dict[str, Policy]:
    return {name: policy_of(name, model) for name in names}
