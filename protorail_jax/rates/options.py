"""The options of `train` and `recommend`."""

import dataclasses
import operator
from typing import Any

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options, option
from protorail_jax.settings import RiskOptions, SiteOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(RiskOptions):
    """Policy and risk."""

    seeds: int = option(
        1, "The first is kept; more seeds show how much the calibration varies", at_least=1, at_most=1000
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
class PartOptions(Options):
    """Your own parts."""

    parts: tuple[Any, ...] = option(
        (), "The Python files that define the checkpoint's own parts, if it has any"
    )


FORMATS = ("csv", "json", "kubernetes", "kubevirt", "openstack")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    """Output."""

    format: str = option(
        "csv", "What to write. csv follows an --out of .json, .parquet or .xlsx", choices=FORMATS
    )
    previous: str | None = option(None, "The rates in force: the CSV or JSON of the last run")
    manifests: str | None = option(
        None, "kubernetes, kubevirt: the output of `kubectl get -o yaml`, to check the patches against"
    )
    hosts: str | None = option(
        None, "openstack: a table of host with its cores, for hosts of different sizes"
    )
    metrics: str | None = option(
        None, "Also write this run's gauges to this file, in Prometheus' text format"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.manifests and self.format not in ("kubernetes", "kubevirt"):
            raise InputError("--manifests is for --format=kubernetes and --format=kubevirt; add one of them.")
        if self.hosts and self.format != "openstack":
            raise InputError("--hosts is for --format=openstack; add that.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CautionOptions(Options):
    """Caution. What is left unset is as in the checkpoint."""

    hot_host_hours: float | None = option(None, "Hot host-hours that you saw since --previous", at_least=0)
    host_hours: float | None = option(None, "Host-hours in use since --previous", above=0)
    host_metrics: str | None = option(None, "A Prometheus with node_exporter, to count hot host-hours from")
    host_selector: str | None = option(None, 'Label matchers for the hosts to count, such as job="compute"')
    host_query: str | None = option(None, "Or your own PromQL for the share in use, one series a host")
    recalibrate: bool = option(False, "Calibrate again on the last week of --data, without training")
    risk: float | None = option(None, "Recalibrate to this share of hot host-hours", above=0, below=1)
    level: str | None = option(None, "Recalibrate for this level of rates", choices=("vm", "service"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.host_metrics and self.host_hours:
            raise InputError("--host_metrics counts what --host_hours gives; leave one of them out.")
        if (self.host_selector or self.host_query) and not self.host_metrics:
            raise InputError("--host_selector and --host_query are for --host_metrics; add its URL.")
        if self.host_selector and self.host_query:
            raise InputError("--host_selector narrows the built-in query; put the matchers in --host_query.")
        if (self.hot_host_hours is None) != (self.host_hours is None):
            raise InputError("--hot_host_hours and --host_hours go together; give both.")
        if (self.hot_host_hours or 0) > (self.host_hours or 0):
            raise InputError("--hot_host_hours is more than --host_hours, of which it is a part; check both.")


# The flags of SiteOptions without their defaults, so that one flagfile serves `train` and `recommend`.
SiteChanges: Any = dataclasses.make_dataclass(
    "SiteChanges",
    [
        (
            field.name,
            Any if field.type is Any else operator.or_(field.type, None),
            dataclasses.field(default=None, metadata=field.metadata),
        )
        for field in dataclasses.fields(SiteOptions)
    ],
    bases=(Options,),
    namespace={"__doc__": "Hosts and placement. Unset is as in the checkpoint; a change recalibrates."},
    frozen=True,
    kw_only=True,
)
