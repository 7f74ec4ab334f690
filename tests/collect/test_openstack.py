"""`collect` through openstacksdk, against the real Keystone, the real Nova API and a real Prometheus."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from platform_servers import PASSWORD, Relay, serving, tables_of
from prometheus_server import backfilled, counter, gauge

import protorail_jax

pytestmark = pytest.mark.slow
pytest.importorskip("openstack")
SERVERS = {  # name, host, state, extra specs
    f"00000000-0000-4000-8000-00000000000{number}": server
    for number, server in enumerate(
        [
            ("db", "cmp1", "active", {}),
            ("db", "cmp2", "active", {}),
            ("twin-1", "cmp1", "active", {}),
            ("twin-2", "cmp1", "stopped", {}),
            ("pinned", "cmp2", "active", {"hw:cpu_policy": "dedicated"}),
            ("gpu", "cmp2", "active", {"resources:VGPU": "1"}),
            ("far", "cmp5", "paused", {}),
            ("shelved", None, "shelved_offloaded", {}),
        ]
    )
}
UUIDS = list(SERVERS)
CLOUD = {
    "hosts": {"cmp1": {}, "cmp2": {}, "cmp3": {"disabled": True}, "cmp4": {"forced_down": True}, "cmp5": {}},
    "aggregates": {"ssd": ({}, ["cmp1", "cmp2"]), "far": ({"availability_zone": "az2"}, ["cmp5"])},
    "servers": SERVERS,
    "groups": {"apart": ("anti-affinity", UUIDS[:2]), "twins": ("affinity", UUIDS[2:4])},
}


@pytest.fixture(scope="module")
def services(certificate, tmp_path_factory):
    """The relays before Keystone and Nova."""
    if not all(Path("/usr/lib/python3/dist-packages", name).is_dir() for name in ("keystone", "nova")):
        pytest.skip("needs OpenStack (Debian: apt-get install python3-keystone python3-nova)")
    folder, here = tmp_path_factory.mktemp("openstack"), Path(__file__).parent
    (folder / "cloud.json").write_text(json.dumps(CLOUD))
    shutil.copy(certificate, folder)
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        relays = [stack.enter_context(serving(Relay(each.getsockname()[1], certificate))) for each in sockets]
        urls, processes = [f"https://{relays[0].address}/v3", f"https://{relays[1].address}/v2.1"], {}
        for name, listening in zip(("keystone", "nova"), sockets, strict=True):
            command = [
                "/usr/bin/python3",
                "-E",
                here / "openstack_service.py",
                name,
                folder,
                str(listening.fileno()),
            ]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = subprocess.Popen(
                [*command, *urls], pass_fds=[listening.fileno()], stdout=subprocess.PIPE, stderr=log
            )
            processes[name] = stack.enter_context(process)
            stack.callback(process.kill)
        for name, process in processes.items():
            assert b"ready\n" in process.stdout, (folder / f"{name}.log").read_text()[-3000:]
        yield relays


@pytest.fixture
def cloud(services, certificate, tmp_path, monkeypatch):
    keystone = {"auth_url": f"https://{services[0].address}/v3"}
    login = {"project_name": "admin", "user_domain_id": "default", "project_domain_id": "default"}
    credential = {"application_credential_id": "protorail", "application_credential_secret": PASSWORD}
    clouds = {
        "lab": {"auth": keystone | login, "region_name": "east"},
        "read-only": {"auth": keystone | credential, "auth_type": "v3applicationcredential"},
    }
    (tmp_path / "clouds.yaml").write_text(json.dumps({"clouds": clouds}))
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(tmp_path / "clouds.yaml"))
    run = {"source": "openstack://lab", "out": tmp_path / "estate", "ca_file": certificate}
    services[1].cut(None)
    return SimpleNamespace(run=run, out=run["out"], nova=services[1])


def test_it_reads_the_cloud_in_pages_with_a_credential_that_only_reads(cloud, tmp_path, monkeypatch):
    monkeypatch.delenv("PROTORAIL_USER")
    monkeypatch.delenv("PROTORAIL_PASSWORD")
    start, minutes = (int(time.time()) // 3600 - 3) * 3600, np.ones(180)
    series = []
    for number, cores in ((1, 1.0), (2, 2.0)):
        labels = {"domain": f"instance-{number:08x}", "instance": f"cmp{number}:9177"}
        series.append(counter("libvirt_domain_info_cpu_time_seconds_total", labels, cores * minutes, start))
        series.append(gauge("libvirt_domain_info_virtual_cpus", labels, 4 * minutes, start))
    with backfilled(tmp_path, series) as url:
        for _ in range(2):
            with pytest.warns(UserWarning, match="Prometheus lacks: 'gpu', 'pinned', 'twin-1'"):
                protorail_jax.collect(**cloud.run | {"source": "openstack://read-only"}, data=url)
    hosts, vms, usage = tables_of(cloud.out)
    assert list(hosts.loc["cmp1", ["cores", "threads_per_core", "sockets", "memory_gb"]]) == [
        "16",
        "2",
        "2",
        "256",
    ]
    assert list(hosts["state"]) == ["up", "up", "quarantine", "down", "up"]
    assert list(hosts["zone"]) == [*["nova"] * 4, "az2"]
    first, second = (f"db ({uuid})" for uuid in UUIDS[:2])
    assert list(vms.index) == [first, second, "far", "gpu", "pinned", "twin-1", "twin-2"]
    assert list(vms["state"]) == ["running", "running", "paused", "running", "running", "running", "stopped"]
    assert list(vms["movable"]) == ["yes"] * 3 + ["no"] * 4 and vms.loc["pinned", "reserved_cores"] == "4"
    assert list(vms["anti_affinity"].str[:5]) == ["apart"] * 2 + [""] * 5
    assert list(hosts.index[hosts["groups"] == vms.loc[first, "allowed_hosts"]]) == ["cmp1", "cmp2"]
    shares = usage.groupby("vm_id", observed=True)["cpu_peak"]
    assert shares.median().to_dict() == pytest.approx({first: 0.25, second: 0.5})
    assert set(shares.size()) <= {36, 48}  # the hour may have turned
    assert set(re.findall(rb"(\w+) /\S* HTTP", cloud.nova.requests)) == {b"GET"}


def test_each_failure_gives_one_error_and_leaves_the_folder(cloud, refused, monkeypatch):
    with pytest.warns(UserWarning, match="name your Prometheus in --data"):
        protorail_jax.collect(**cloud.run | {"ca_file": None, "insecure": True})
    cloud.nova.cut(f"marker={UUIDS[2]}".encode())
    refused("connection to openstack://lab failed", **cloud.run)
    cloud.nova.cut(None)
    refused("certificate .* cannot be verified", **cloud.run | {"ca_file": None})
    refused("is not set up", **cloud.run | {"source": "openstack://other"})
    monkeypatch.setenv("PROTORAIL_USER", "guest")
    refused("lacks a privilege", **cloud.run)
    monkeypatch.setenv("PROTORAIL_PASSWORD", "wrong horse")
    refused("refuses the login", **cloud.run)
