"""Which telemetry to read, and how."""

import dataclasses

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options, option

MAX_VCPUS = 4096
STEPS = (5, 6, 10, 12, 15, 20, 30, 60)  # minutes; each divides the hour


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """Data."""

    data: str | None = option(
        None, "Telemetry: a file, a folder, a zip or a Prometheus URL. Without it, the synthetic fleet"
    )
    inventory: str | None = option(
        None, "A table of vm_id with vcpus, memory_gb, service, cluster or host, or RVTools' export"
    )
    default_vcpus: float | None = option(
        None, "The size of VMs for which the data gives none", above=0, at_most=MAX_VCPUS
    )
    since: str | None = option(None, "Ignore rows before this time, such as 2026-03-01")
    until: str | None = option(None, "Ignore rows after this time, such as 2026-03-15T12:00")
    vm_share: float = option(1.0, "Read only this share of the VMs, drawn by id", above=0, at_most=1)
    step_minutes: int | None = option(
        None, "Keep the peak of each so many minutes, from 5 to 60. Unset is as fine as the data"
    )
    columns: tuple[str, ...] = option((), "Your names for the columns, such as vm_id=Server,cpu_peak=Load")
    cpu_unit: str | None = option(
        None,
        "The unit of usage, where the data does not say",
        choices=("share", "percent", "hundredths", "cores", "mhz"),
    )
    core_mhz: float | None = option(
        None, "The clock speed of a core, for usage in MHz", at_least=100, at_most=20_000
    )
    timezone: str | None = option(None, "The zone of times that name none, such as Europe/Berlin")
    date_order: str | None = option(None, "How to read 03/04/2026", choices=("dmy", "mdy"))
    decimal: str | None = option(
        None, "The decimal mark, where 1,234 leaves it open", choices=("point", "comma")
    )
    preset: str | None = option(
        None, "Prometheus: whose metrics to read", choices=("libvirt", "kubevirt", "cadvisor", "proxmox")
    )
    selector: str | None = option(None, 'Prometheus: label matchers for the preset, such as namespace="shop"')
    cpu_query: str | None = option(None, "Prometheus: your own PromQL for usage, one series a VM")
    vcpus_query: str | None = option(None, "Prometheus: your own PromQL for the number of vCPUs")
    id_labels: tuple[str, ...] = option((), "Prometheus: the labels that name a VM in your own queries")
    rate_minutes: int = option(
        5, "Prometheus: the window of rate(); at least four scrapes", at_least=1, at_most=60
    )
    headers_file: str | None = option(
        None, "Prometheus: a file of HTTP headers, such as Authorization, one a line"
    )
    synthetic_vms: int = option(600, "VMs of the synthetic fleet", at_least=1, at_most=1_000_000)
    synthetic_days: int = option(28, "Days of the synthetic fleet", at_least=1, at_most=731)

    @property
    def paths(self) -> tuple[str | None, ...]:
        """What is read, and so must not be overwritten."""
        return self.data, self.inventory, self.headers_file

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_minutes not in (None, *STEPS):
            steps = ", ".join(map(str, STEPS))
            raise InputError(f"--step_minutes={self.step_minutes} must divide the hour; use one of {steps}.")
