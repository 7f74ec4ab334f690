"""Which platform to read, and how to reach it."""

import dataclasses
import re

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options, option, shared
from protorail_jax.telemetry.options import DataOptions

_FORMS = "vsphere://HOST, proxmox://HOST or openstack://CLOUD"
_SOURCE = re.compile(r"(vsphere|proxmox|openstack)://((?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?)(/sdk)?/?")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    """Platform. The account comes from PROTORAIL_USER and PROTORAIL_PASSWORD."""

    source: str | None = option(None, f"What to read: {_FORMS}")
    ca_file: str | None = option(None, "The certificate of your private authority, as PEM")
    insecure: bool = option(False, "Do not check the platform's certificate")
    data: str | None = option(None, "OpenStack: the URL of the Prometheus that scrapes libvirt's exporter")
    headers_file: str | None = shared(DataOptions, "headers_file")

    def __post_init__(self) -> None:
        super().__post_init__()
        # The value is not repeated in these messages, since it may hold a password.
        if "@" in (self.source or ""):
            raise InputError("--source must name no account; set PROTORAIL_USER and PROTORAIL_PASSWORD.")
        if not _SOURCE.fullmatch(self.source or ""):
            raise InputError(f"--source must be {_FORMS}.")
        if self.insecure and self.ca_file:
            raise InputError("--insecure would pass over --ca_file; give one of them.")
        if (self.data or self.headers_file) and self.platform != "openstack":
            raise InputError(f"--data and --headers_file are for OpenStack; {self.platform} has its history.")

    @property
    def platform(self) -> str:
        return str(self.source).partition(":")[0]

    @property
    def address(self) -> str:
        """HOST, HOST:PORT or a cloud's name."""
        return str(self.source).split("/")[2]
