"""The options that most commands share."""

import dataclasses
from typing import Any

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options, option, shared

__all__ = ["BacktestOptions", "ModelOptions", "QueryOptions", "RiskOptions", "SiteOptions"]

KEY_VARIABLE = "PROTORAIL_LLM_KEY"
RULES = ("none", "static", "moving_average", "vpa", "krr", "koordinator", "crane", "n_sigma")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SiteOptions(Options):
    """Hosts and placement."""

    host_cores: float = option(48.0, "Cores of one host", at_least=1, at_most=1024)
    host_memory_gb: float = option(1024.0, "Memory of one host, in GiB", above=0, at_most=65536)
    hot_threshold: float = option(0.85, "A host is hot when use exceeds this share", at_least=0.01, at_most=1)
    admit_share: float = option(0.85, "A host admits reservations up to this share", at_least=0.01, at_most=1)
    placement: str = option(
        "sticky",
        "Leave VMs where they are, place all anew each period, or let the planner place and move them",
        choices=("sticky", "repack", "planned"),
    )
    packer: Any = option(
        "best_fit",
        "The fullest host that fits, the least allocated, the first, or apart from VMs that burst with it",
        choices=("best_fit", "worst_fit", "first_fit", "spread"),
        own=True,
    )
    period_hours: int = option(1, "Hours for which a rate holds", at_least=1, at_most=168)
    moves_per_day: float = option(
        0.05, "Share of live VMs that may move a day (sticky, planned)", at_least=0, at_most=24
    )
    restart_days: float = option(
        0.0,
        "A VM takes a new rate only at a restart, this many days apart; 0 is at once",
        at_least=0,
        at_most=366,
    )
    max_cluster_vms: int = option(2000, "Split a cluster that has more live VMs", at_least=2, at_most=20_000)


# How rates are used on each platform. A patch stays for a day, and none of them moves a VM by itself.
PLATFORM_TERMS: dict[str, dict[str, float]] = {
    "kubernetes": {"period_hours": 24, "moves_per_day": 0.0},
    "kubevirt": {"period_hours": 24, "moves_per_day": 0.0, "restart_days": 7.0},
    "openstack": {"period_hours": 24, "moves_per_day": 0.0},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlatformOptions(Options):
    """Platform."""

    platform: str | None = option(
        None,
        "Where the rates will be applied. Sets --period_hours=24, --moves_per_day=0 and, for kubevirt, "
        "--restart_days=7, unless you give them",
        choices=tuple(PLATFORM_TERMS),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RiskOptions(Options):
    """Risk."""

    risk: float = option(0.001, "Budget: the share of host-hours that may be hot", above=0, below=1)
    control: bool = option(True, "Keep adjusting caution from the hot host-hours seen so far")
    level: str = option("vm", "One rate for each VM, or for each service", choices=("vm", "service"))
    seeds: int = option(3, "Number of seeds, counted from --seed", at_least=1, at_most=1000)
    seed: int = option(0, "The first seed", at_least=0, at_most=2_000_000_000)

    @property
    def seed_numbers(self) -> tuple[int, ...]:
        return tuple(range(self.seed, self.seed + self.seeds))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(RiskOptions):
    """Policy and risk."""

    seeds: int = shared(
        RiskOptions, "seeds", default=1, help="The first is kept; more show how caution varies"
    )
    policy: Any = option(
        "protorail", "Any policy with a rate for each VM, such as vpa, or FILE.py:NAME", own=True
    )
    checkpoint: str | None = option(None, "An earlier model, whose kinds of workload and their names to keep")
    tensorboard: bool = option(False, "Also write the training curves for TensorBoard, to tensorboard/")

    @property
    def risk_options(self) -> RiskOptions:
        return RiskOptions(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(RiskOptions)}
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurrentOptions(Options):
    """What you run today."""

    current_ratio: float | None = option(
        None, "Your present static ratio of vCPUs to host cores, such as 4 for 4:1, to compare with", above=0
    )

    def rate(self, site: SiteOptions) -> float | None:
        """The rate that gives this ratio on the site's hosts."""
        if self.current_ratio is None:
            return None
        if not site.admit_share <= self.current_ratio <= 100 * site.admit_share:
            raise InputError(
                f"--current_ratio={self.current_ratio:g} is out of range; it must be from --admit_share "
                f"({site.admit_share:g}, which is full requests) to 100 times that."
            )
        return site.admit_share / self.current_ratio


@dataclasses.dataclass(frozen=True, kw_only=True)
class BacktestOptions(Options):
    """Back-test."""

    policies: tuple[str, ...] = option(
        ("protorail", "protorail_paper", *RULES, "oracle"),
        "Policies to compare, separated by commas; FILE.py:NAME is one of your own",
    )
    folds: int = option(1, "Test periods, counted back from the end of the data", at_least=1, at_most=52)
    frontier: str = option(
        "fixed", "Hold each swept caution, or start the controller from it", choices=("fixed", "controlled")
    )
    scenarios: Any = option(
        None,
        "What the planner gets from every policy, in place of its default. Under own, protorail's new VMs "
        "borrow the use of VMs like them",
        choices=("history", "rates", "own"),
    )
    tuning: str | None = option(None, "The planner's constants to change, such as sharpness=10,shuffled=0")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policies == ():
            raise InputError("--policies is empty; name at least one, such as protorail,vpa.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Model and training. What is left unset takes the policy's own default (docs/model.md)."""

    encoder: Any = option(
        "summary", "Trajectory encoder", choices=("summary", "lstm", "transformer"), own=True
    )
    head: Any = option(
        None,
        "A quadratic for each prototype, one for all, or no prototypes",
        choices=("mixture", "quadratic", "linear"),
        own=True,
    )
    loss: Any = option(
        None, "Imitation objective", choices=("host", "cross_entropy", "expectile", "quantile"), own=True
    )
    prototypes: int = option(6, "Prototypes at the start", at_least=1, at_most=64)
    steps: int | None = option(None, "Training steps", at_least=1, at_most=10_000_000)
    batch_size: int | None = option(None, "Samples a step", at_least=8, at_most=65536)
    learning_rate: float | None = option(None, "Peak learning rate", above=0, at_most=1)
    w1: float | None = option(None, "Weight of representativeness (Eq. 2)", at_least=0, at_most=1)
    w2: float | None = option(None, "Weight of diversity (Eq. 3)", at_least=0, at_most=1)
    w3: float | None = option(None, "Weight of interpretability (Eq. 4)", at_least=0, at_most=1)
    w4: float | None = option(None, "Weight of imitation (Eq. 6)", at_least=0, at_most=1)
    new_vm_priors: bool = option(False, "Rate VMs with under 24 hours of history too, from their service")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdviceOptions(Options):
    """Standing advice (docs/kinds.md)."""

    advice: str | None = option(
        None, "A table of target and vote: -1 makes a VM, service, pattern or kind reserve more, and 1 less"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GuardOptions(Options):
    """Guardrails."""

    pinned: tuple[str, ...] = option((), "VMs or services that keep their full request, such as db-*,billing")
    min_rate: float = option(0.01, "No VM's rate is lower", at_least=0.01, at_most=1)
    min_cores: float = option(0.0, "No VM reserves less, unless it is smaller", at_least=0)
    dead_band: float = option(
        0.1, "Keep the previous rate if the new one is within this share of it", at_least=0, below=1
    )
    max_decrease: float = option(
        0.2, "A rate falls by at most this share of the previous one in a period", above=0, at_most=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryOptions(Options):
    """Queries during training."""

    query_budget: int = option(10, "Most queries for one model", at_least=0, at_most=1000)
    query_every: int = option(10, "Least training steps between two queries", at_least=1, at_most=10_000_000)
    query_after: float = option(
        0.3, "Share of the training that passes before the first", at_least=0, below=1
    )
    query_top: int = option(3, "Most prototypes, pairs and actions in a query, each", at_least=1, at_most=20)
    prototype_threshold: float = option(
        0.55, "A prototype is uncertain from this entropy of its distances", at_least=0, at_most=1
    )
    action_threshold: float = option(0.55, "An action is uncertain from this entropy", at_least=0, at_most=1)
    overlap_threshold: float = option(
        0.6, "Two prototypes look redundant from this ratio of their radii to their distance", at_least=0
    )
    shape_threshold: float = option(
        0.2, "Or when both their shapes and their levels differ by less than this", at_least=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertOptions(Options):
    """Knowledge in the loop (docs/kitl.md)."""

    expert: Any = option(
        None, "Who answers queries during training", choices=("terminal", "web", "scripted", "llm"), own=True
    )
    feedback: str | None = option(None, "A feedback.jsonl to replay; --expert goes on where it ends")
    web_port: int = option(
        0, "The port on 127.0.0.1 for --expert=web; 0 is any free one", at_least=0, at_most=65535
    )
    llm_url: str | None = option(
        None, f"An OpenAI-compatible endpoint, such as http://localhost:8080/v1; its key is ${KEY_VARIABLE}"
    )
    llm_model: str | None = option(None, "The model to ask there")
    llm_timeout: float = option(60.0, "Seconds to wait for a reply", above=0, at_most=3600)
    llm_max_tokens: int = option(2048, "The longest reply, with any reasoning before it", at_least=1)
    llm_retries: int = option(2, "Further tries when the endpoint fails", at_least=0, at_most=10)

    @property
    def by_person(self) -> bool:
        return self.expert in ("terminal", "web")

    @property
    def who(self) -> str:
        """Who gave the answers, for a report."""
        known = {"terminal": "a person", "web": "a person", "llm": f"the language model {self.llm_model}"}
        expert = self.as_flags()["expert"] or "scripted"
        asked = (known | {"scripted": "scripted rules, not a person"}).get(expert, f"the function {expert}")
        if not self.feedback:
            return asked
        return f"the log {self.feedback}" + f", then from {asked}" * bool(self.expert)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expert == "llm" and not (self.llm_url and self.llm_model):
            raise InputError("--expert=llm has no default endpoint; give --llm_url and --llm_model.")
        if self.expert != "web" and self.web_port:
            raise InputError("--web_port is read only with --expert=web; add it.")
        if self.expert != "llm" and (self.llm_url or self.llm_model):
            raise InputError("--llm_url and --llm_model are read only with --expert=llm; add it.")
