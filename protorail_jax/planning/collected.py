"""`--estate`: the folder of `protorail collect`, as the inputs of a plan."""

import dataclasses
from pathlib import Path

import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice
from protorail_jax.core.text import counted, listed
from protorail_jax.planning.estate import Estate
from protorail_jax.planning.options import PlanOptions
from protorail_jax.telemetry.collect import folder
from protorail_jax.telemetry.collect.history import DAY_FILES
from protorail_jax.telemetry.collect.records import HISTORY_SECONDS
from protorail_jax.telemetry.freshness import STALE_HOURS
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.trace import Trace


def as_inputs(data: DataOptions, options: PlanOptions) -> tuple[DataOptions, PlanOptions, folder.Manifest]:
    """With the flags that the estate stands for. The user's own --data or --hosts comes first."""
    root = Path(str(options.estate)).expanduser()
    if (manifest := folder.read_manifest(root)).collected is None:
        raise InputError(f"The first `protorail collect` into {root} did not finish; run it again.")
    if data.inventory:
        raise InputError(
            f"--estate lists the VMs; leave out --inventory, and add your columns to {root / folder.VMS}."
        )
    if options.format not in (None, manifest.platform):
        raise InputError(f"--format={options.format} does not fit {root}, which is of {manifest.platform}.")
    if data.data is None and (days := sorted((root / folder.USAGE).glob(DAY_FILES))):
        since = pd.Timestamp(days[-1].stem) - pd.Timedelta(seconds=HISTORY_SECONDS)
        data = dataclasses.replace(data, data=str(root / folder.USAGE), since=data.since or f"{since.date()}")
    hosts = options.hosts or str(root / folder.HOSTS)
    stopped = "reserve" if manifest.platform == "openstack" else options.stopped  # Nova keeps their room
    options = dataclasses.replace(options, hosts=hosts, stopped=stopped, format=manifest.platform)
    return dataclasses.replace(data, inventory=str(root / folder.VMS)), options, manifest


def is_current(manifest: folder.Manifest, trace: Trace) -> bool:
    """Whether the VMs were listed in the telemetry's last hour or later."""
    last_hour = trace.timestamps(trace.fleet.live.shape[1] - 1)
    return bool(pd.Timestamp(str(manifest.collected)).to_datetime64() >= last_hour)


def staleness(manifest: folder.Manifest) -> list[Notice]:
    age = pd.Timestamp.now("UTC") - pd.to_datetime(str(manifest.collected), utc=True)
    text = f"The hosts and VMs were collected {counted(age.days, 'day')} ago. Run `protorail collect` again."
    return [Notice(text, "stale_data")] * (age > pd.Timedelta(hours=STALE_HOURS))


def with_bound_vms_noted(estate: Estate) -> tuple[Estate, list[Notice]]:
    """A VM that can run on its own host only, as with a local disk, is lost with that host in any plan.

    So it does not keep the other hosts from being freed. Room to restore it elsewhere is still kept.
    An unmovable VM on a host that is out of service is `left_behind`, with those that affinity ties to it.
    """
    vms = estate.vms
    only_own = [own == (host,) for own, host in zip(vms["allowed_hosts"], vms["host"], strict=True)]
    bound = ~vms["movable"] & pd.Series(only_own, vms.index)
    is_out = vms["host"].isin(estate.hosts.index[estate.hosts["state"] != "up"]) & (vms["role"] != "agent")
    left = is_out & ~vms["movable"]
    ties = {name for names in vms["affinity"][left] for name in names}
    left |= is_out & ~vms["affinity"].map(ties.isdisjoint).astype(bool)
    notices = []
    if names := listed(vms.index[bound & ~left & ~vms["stopped"] & (vms["role"] == "")]):
        text = "Each stays where it is, and does not restart if its host fails."
        notices.append(Notice(f"No other host can run {names}. {text}"))
    if names := listed(vms.index[left]):
        hosts = listed(vms["host"][left].unique())
        notices.append(Notice(f"Out of service, but not emptied: {hosts}. No script can move {names}."))
    vms = vms.assign(allowed_hosts=vms["allowed_hosts"].where(~bound, None), left_behind=left)
    return dataclasses.replace(estate, vms=vms), notices
