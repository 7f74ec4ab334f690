"""The options of `recommend`."""

import dataclasses
from typing import Any

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options, option, shared
from protorail_jax.settings import RiskOptions, SiteOptions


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
    risk: float | None = shared(RiskOptions, "risk", default=None, help="Recalibrate to this budget")
    level: str | None = shared(RiskOptions, "level", default=None, help="Recalibrate for this level of rates")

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
        (field.name, field.type, shared(SiteOptions, field.name, default=None))
        for field in dataclasses.fields(SiteOptions)
    ],
    bases=(Options,),
    namespace={"__doc__": "Hosts and placement. Unset is as in the checkpoint; a change recalibrates."},
    frozen=True,
    kw_only=True,
)
