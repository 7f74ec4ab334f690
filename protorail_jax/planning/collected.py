"""`--estate`: the folder of `protorail collect`, as the inputs of a plan."""

import dataclasses
from pathlib import Path

import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice
from protorail_jax.core.text import listed
from protorail_jax.planning.estate import Estate
from protorail_jax.planning.options import PlanOptions
from protorail_jax.telemetry.collect import folder
from protorail_jax.telemetry.collect.history import DAY_FILES
from protorail_jax.telemetry.collect.records import HISTORY_SECONDS
from protorail_jax.telemetry.options import DataOptions


def as_inputs(data: DataOptions, options: PlanOptions) -> tuple[DataOptions, PlanOptions, folder.Manifest]:
    """With the flags that the estate stands for. The user's own --data or --hosts comes first."""
    root = Path(str(options.estate)).expanduser()
    if (manifest := folder.read_manifest(root)).collected is None:
        raise InputError(f"The first `protorail collect` into {root} did not finish; run it again.")
    if data.inventory:
        raise InputError(f"--estate lists the VMs; leave out --inventory, and edit {root / folder.VMS}.")
    if options.format not in (None, manifest.platform):
        raise InputError(f"--format={options.format} does not fit {root}, which is of {manifest.platform}.")
    if data.data is None and (days := sorted((root / folder.USAGE).glob(DAY_FILES))):
        since = pd.Timestamp(days[-1].stem) - pd.Timedelta(seconds=HISTORY_SECONDS)
        data = dataclasses.replace(data, data=str(root / folder.USAGE), since=data.since or f"{since.date()}")
    hosts = options.hosts or str(root / folder.HOSTS)
    stopped = "reserve" if manifest.platform == "openstack" else options.stopped  # Nova keeps their room
    options = dataclasses.replace(options, hosts=hosts, stopped=stopped, format=manifest.platform)
    return dataclasses.replace(data, inventory=str(root / folder.VMS)), options, manifest


def with_bound_vms_noted(estate: Estate) -> tuple[Estate, list[Notice]]:
    """A VM that can run on its own host only, as with a local disk, is lost with that host in any plan.

    So it does not keep the other hosts from being freed. Room to restore it elsewhere is still kept.
    """
    vms = estate.vms
    only_own = [own == (host,) for own, host in zip(vms["allowed_hosts"], vms["host"], strict=True)]
    bound = ~vms["movable"] & pd.Series(only_own, vms.index)
    names = listed(vms.index[bound & ~vms["stopped"] & (vms["role"] == "")])
    text = f"No other host can run {names}. Each stays where it is, and does not restart if its host fails."
    unbound = vms.assign(allowed_hosts=vms["allowed_hosts"].where(~bound, None))
    return dataclasses.replace(estate, vms=unbound), [Notice(text)] * bool(names)
