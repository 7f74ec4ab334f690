"""`collect`: a platform's hosts, VMs, rules and history, added to an estate folder. It only reads."""

import datetime
import importlib
from pathlib import Path

from protorail_jax.core import files
from protorail_jax.core.errors import InputError
from protorail_jax.core.text import counted
from protorail_jax.jobs.settings import CollectSettings, Listener
from protorail_jax.telemetry.collect import folder, records
from protorail_jax.telemetry.collect.history import UsageStore


def run(settings: CollectSettings, out: Path, listener: Listener) -> list[str]:
    """Adds to the estate in `out`, once everything has been read. Returns the lines to print."""
    options = settings.source
    try:
        client = importlib.import_module(f"protorail_jax.telemetry.collect.{options.platform}")
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed; run `pip install '.[{options.platform}]'` in ProtoRAIL's folder."
        ) from None
    with files.claimed(out), files.draft_in(out) as draft:
        earlier = folder.earlier_manifest(out)
        with client.connected(options) as platform:
            inventory = platform.inventory(listener.track("Reading the inventory"))
            if earlier and (earlier.platform, earlier.identity) != (options.platform, inventory.identity):
                raise InputError(f"{out} holds another estate, of {earlier.source}; choose another --out.")
            if not (inventory.hosts and inventory.vms):
                raise InputError(f"{options.source} shows no host or no VM; check the account's privileges.")
            hosts, vms = records.tables(inventory)
            history = UsageStore(out / folder.USAGE, vms)
            empty = {folder.HOSTS: folder.empty_columns(hosts), folder.VMS: folder.empty_columns(vms)}
            hosts, of_hosts = folder.with_own_columns(hosts, out / folder.HOSTS, "host", earlier)
            vms, of_vms = folder.with_own_columns(vms, out / folder.VMS, "unique_id", earlier)
            history.spool(platform.usage(history.ends, listener.track("Reading the history")), draft)
        manifest = folder.Manifest(options.platform, str(options.source), inventory.identity)
        if earlier is None:  # first, so that the next run knows the folder if this one dies
            folder.write_manifest(out, manifest)
        added = history.merge(draft)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        notices = (*platform.notices, *of_hosts, *of_vms)
        manifest = manifest._replace(collected=now, notices=notices, empty_columns=empty)
        folder.write_inventory(out, manifest, hosts, vms)
    for notice in notices:
        listener.warn(notice.text)
    return [
        f"Read {counted(len(hosts), 'host')} and {counted(len(vms), 'VM')}, of which "
        f"{(vms['movable'] == 'no').sum():,} cannot migrate, and {counted(added, 'new sample')}.",
        f"Wrote {out}. Run this daily to build a fine history. Next: protorail plan --estate={out}",
    ]
