"""`collect` as a whole command against VMware's simulator: the first run, and a later one."""

import os
import tempfile
from pathlib import Path
from unittest import mock

from experiments.benchmarks.commands import timed_command
from experiments.benchmarks.timing import Row
from tests.platform_servers import PASSWORD, Relay, built_simulator, certificate_in, serving, simulator

CLUSTER_VMS, CLUSTER_HOSTS = 500, 20


def _two_runs(folder: Path, clusters: int, vms: int) -> list[Row]:
    sizes = [f"-clusters={clusters}", f"-vms={vms}", f"-hosts={CLUSTER_HOSTS}", "-alone=0"]
    certificate, out, rows = certificate_in(folder), folder / f"estate-{clusters}", []
    with (
        simulator(built_simulator(folder), *sizes) as address,
        serving(Relay(int(address.split(":")[1]), certificate, to_tls=True)) as relay,
        mock.patch.dict(os.environ, PROTORAIL_USER="reader", PROTORAIL_PASSWORD=PASSWORD),
    ):
        flags = [f"--source=vsphere://{relay.address}", f"--ca_file={certificate}", f"--out={out}"]
        for run in ("first", "later"):
            relay.cut(None)
            row = timed_command(f"collect, {clusters * vms:,} VMs, {run} run", "collect", *flags)
            megabytes = sum(path.stat().st_size for path in out.rglob("*")) / 1e6
            rows.append(row | {"calls": relay.requests.count(b"POST /sdk"), "folder_mb": megabytes})
            for day in sorted((out / "usage").iterdir())[-2:]:
                day.unlink()
    return rows


def measure(quick: bool) -> list[Row]:
    """The second run finds yesterday's and today's samples missing."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = [(1, 20)] if quick else [(1, CLUSTER_VMS), (10, CLUSTER_VMS)]
        return [row for clusters, vms in sizes for row in _two_runs(Path(folder), clusters, vms)]
