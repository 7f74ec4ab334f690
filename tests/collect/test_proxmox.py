"""`collect` through proxmoxer, against a stand-in that answers as the source of Proxmox VE 8 and 9 does."""

import http.server
import json
import time
import urllib.parse
from types import SimpleNamespace

import pandas as pd
import pytest
from platform_servers import PASSWORD, Relay, serving, tables_of

import protorail_jax

pytest.importorskip("proxmoxer")
pytestmark = pytest.mark.filterwarnings("ignore:Could not read")
GIB = 2**30
# Seconds a point, and points.
TIMEFRAMES = {
    8: {"day": (1800, 70), "week": (10800, 70), "month": (43200, 70)},
    9: {"day": (60, 1440), "week": (1800, 336), "month": (1800, 1440)},
}
DISK = {"scsi0": "ceph:vm-1-disk-0,size=32G", "ide2": "none,media=cdrom", "scsihw": "virtio-scsi-single"}
GUESTS = {  # name, node, settings
    "qemu/100": ("db-1", "pve1", DISK | {"net0": "virtio=BC:24:11:00:00:01,bridge=vmbr0"}),
    "qemu/101": ("db-2", "pve2", DISK | {"ide0": "local-lvm:vm-101-cloudinit,media=cdrom"}),
    "qemu/102": ("dmz", "pve1", DISK | {"net0": "virtio=BC:24:11:00:00:02,bridge=vmbr1,tag=7"}),
    "qemu/103": ("on-nfs", "pve2", {"virtio0": "nfs:103/vm-103-disk-0.qcow2,size=8G"}),
    "qemu/104": ("local", "pve1", {"scsi0": "local-lvm:vm-104-disk-0,size=8G"}),
    "qemu/105": ("gpu", "pve1", DISK | {"hostpci0": "0000:01:00,pcie=1"}),
    "qemu/106": ("licensed", "pve1", DISK),
    "qemu/107": ("homesick", "pve1", DISK),
    "qemu/108": ("lost", "pve4", DISK),
    "lxc/200": ("db-1", "pve3", {"rootfs": "ceph:vm-200-disk-0,size=8G"}),
    "qemu/9000": ("gold", "pve1", DISK | {"template": 1}),
}


def answers(version):
    nodes = ["pve1", "pve2", "pve3"]
    resources = [{"id": "node/pve4", "type": "node", "node": "pve4", "status": "offline"}]
    paths = {
        "version": {"version": f"{version}.1.4", "release": f"{version}.1"},
        "cluster/resources": resources,
        "cluster/status": [{"type": "cluster", "id": "cluster", "name": "lab", "quorate": 1, "nodes": 4}],
        "cluster/ha/status/manager_status": {"manager_status": {"node_status": {"pve3": "maintenance"}}},
        "cluster/ha/resources": [{"sid": "vm:106", "group": "licensed"}, {"sid": "vm:107", "group": "home"}],
    }
    for node in nodes:
        resources.append(
            {"id": f"node/{node}", "type": "node", "node": node, "status": "online", "maxcpu": 64}
        )
        for storage in ("ceph", "local-lvm", *["nfs"] * (node != "pve1")):
            shared = int(storage != "local-lvm")
            resources.append(
                {"type": "storage", "storage": storage, "node": node, "shared": shared, "status": "available"}
            )
        cpu = {"cpus": 64, "cores": 32, "sockets": 2, "mhz": "1197.204", "model": "Xeon"}
        paths[f"nodes/{node}/status"] = {"cpuinfo": cpu, "memory": {"total": 256 * GIB}}
        paths[f"nodes/{node}/network"] = [
            {"iface": name} for name in ("vmbr0", *["vmbr1"] * (node != "pve2"))
        ]
    for guest, (name, node, config) in GUESTS.items():
        status = "stopped" if "template" in config else "running" if node in nodes else "unknown"
        sizes = {"maxcpu": 4, "maxmem": 8 * GIB, "template": config.get("template", 0)}
        resources.append(
            {"id": guest, "type": guest.split("/")[0], "name": name, "node": node, "status": status} | sizes
        )
        paths[f"nodes/{node}/{guest}/config"] = config
    if version == 8:
        groups = [
            {"group": "licensed", "nodes": "pve1,pve2", "restricted": 1},
            {"group": "home", "nodes": "pve1:2,pve2"},
        ]
        return paths | {"cluster/ha/groups": groups}
    apart = {"type": "resource-affinity", "affinity": "negative", "resources": "vm:100,vm:101"}
    rules = [
        apart | {"rule": "apart"},
        apart | {"rule": "off", "disable": 1},
        {
            "rule": "licensed",
            "type": "node-affinity",
            "resources": "vm:106",
            "nodes": "pve1,pve2",
            "strict": 1,
        },
        {"rule": "home", "type": "node-affinity", "resources": "vm:107", "nodes": "pve1:2,pve2", "strict": 0},
    ]
    return paths | {"cluster/ha/rules": rules}


def rrd(step, count):
    """The minute that ends on the hour is at 60%, and every other at 10%. The last point is not yet known."""
    last = int(time.time()) // step * step
    sizes = {"maxcpu": 4, "maxmem": 8 * GIB, "mem": 2 * GIB}
    ends = range(last - (count - 1) * step, last + 1, step)
    points = [{"time": end, "cpu": 0.6 if end % 3600 == 0 else 0.1} | sizes for end in ends]
    return [*points, {"time": last + step}]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        known = self.path == "/api2/json/access/ticket" and form["password"] == [PASSWORD]
        self.reply(200 if known else 401, {"ticket": form["username"][0], "CSRFPreventionToken": "x"})

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path, query = url.path.removeprefix("/api2/json/"), dict(urllib.parse.parse_qsl(url.query))
        user = self.headers.get("Cookie", "").removeprefix("PVEAuthCookie=")
        if not user and self.headers["Authorization"] != f"PVEAPIToken=reader!plan={PASSWORD}":
            self.reply(401, None)
        elif path == "access/permissions":
            held = ("Sys.Audit", "Datastore.Audit", *["VM.Audit"] * (user != "guest"))
            self.reply(200, {query["path"]: dict.fromkeys(held, 1)})
        elif path.startswith("nodes/pve4"):
            self.reply(595, None)
        elif path.endswith("/rrddata") and query["cf"] == "MAX":
            self.reply(200, rrd(*TIMEFRAMES[self.server.version][query["timeframe"]]))
        else:
            found = answers(self.server.version).get(path)
            self.reply(501 if found is None else 200, found)

    def reply(self, status, data):
        body = json.dumps({"data": data}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxmox(certificate, tmp_path):
    with (
        serving(http.server.HTTPServer(("127.0.0.1", 0), Handler)) as server,
        serving(Relay(server.server_port, certificate)) as relay,
    ):
        server.version = 9
        run = {"source": f"proxmox://{relay.address}", "out": tmp_path / "estate", "ca_file": certificate}
        yield SimpleNamespace(run=run, out=run["out"], relay=relay, server=server)


@pytest.mark.parametrize("version", [8, 9])
def test_it_reads_nodes_guests_and_what_ties_them(proxmox, version):
    proxmox.server.version = version
    with pytest.warns(UserWarning, match="Could not read the settings and history .*: lost"):
        protorail_jax.collect(**proxmox.run)
    hosts, vms, usage = tables_of(proxmox.out)
    sizes = hosts.loc["pve1", ["cores", "threads_per_core", "sockets", "core_mhz", "memory_gb", "cluster"]]
    assert list(sizes) == ["32", "2", "2", "", "256", "lab"]
    assert list(hosts["state"]) == ["up", "up", "maintenance", "down"]
    assert list(vms.loc["db-1 (lxc/200)", ["unique_id", "vcpus", "memory_gb"]]) == ["lxc/200", "4", "8"]
    assert (vms.loc["gold", "role"], vms.loc["lost", "state"]) == ("template", "running")
    assert set(vms.index[vms["movable"] == "no"]) == {"local", "gpu", "homesick"}
    allowed = {
        vm: [host for host, groups in hosts["groups"].items() if group in groups.split(";")]
        for vm, group in vms["allowed_hosts"].items()
        if group
    }
    expected = {
        "dmz": ["pve1", "pve3"],
        "on-nfs": ["pve2", "pve3"],
        "local": ["pve1"],
        "licensed": ["pve1", "pve2"],
    }
    assert allowed == expected
    assert list(vms.index[vms["anti_affinity"] != ""]) == ["db-1 (qemu/100)", "db-2"] * (version == 9)

    assert set(vms.index) - set(usage["vm_id"]) == {"gold", "lost"}
    rows = usage[usage["vm_id"] == "dmz"]
    assert set(rows["mem_peak"]) == {0.25} and rows["mean_minutes"].isna().all()
    assert rows["timestamp"].diff().max() <= pd.Timedelta(hours=1) and rows["timestamp"].is_unique
    days = (pd.Timestamp.now("UTC") - rows["timestamp"]).groupby(rows["sample_minutes"]).max() / pd.Timedelta(
        days=1
    )
    assert days.to_dict() == pytest.approx(
        {5: 1, 30: 28} if version == 9 else {30: 1.46, 180: 8.75}, abs=0.13
    )
    finest = rows[rows["sample_minutes"] == days.index[0]][1:]
    by_minute = finest.groupby(finest["timestamp"].dt.minute)["cpu_peak"].mean()
    assert by_minute.iloc[-2:].to_dict() == pytest.approx(
        {50: 0.1, 55: 0.2} if version == 9 else {0: 0.1, 30: 0.6}
    )


def test_a_second_run_with_a_token_asks_only_for_the_last_day(proxmox, monkeypatch):
    protorail_jax.collect(**proxmox.run)
    before = tables_of(proxmox.out)[2]
    monkeypatch.setenv("PROTORAIL_USER", "reader!plan")
    proxmox.relay.cut(None)
    protorail_jax.collect(**proxmox.run)
    requests = proxmox.relay.requests
    assert requests.count(b"/rrddata") == requests.count(b"timeframe=day") == 9 and b"POST" not in requests
    assert len(tables_of(proxmox.out)[2]) - len(before) in (0, 9)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_estate_is_planned_though_a_node_is_down(proxmox, tmp_path):
    protorail_jax.collect(**proxmox.run)
    plan = protorail_jax.plan(estate=proxmox.out, out=tmp_path / "plan", allow="all")
    assert list(plan.hosts["state"]) == ["up", "up", "maintenance", "down"]
    assert plan.summary["data"]["step_minutes"] == 5 and "coarse_samples" not in plan.summary["unsafe"]


def test_each_failure_gives_one_error_and_leaves_the_folder(proxmox, refused, monkeypatch):
    protorail_jax.collect(**proxmox.run)
    proxmox.relay.cut(b"qemu/103/rrddata")
    refused("connection to proxmox://.* failed", **proxmox.run)
    proxmox.relay.cut(None)
    refused("certificate .* cannot be verified", **proxmox.run | {"ca_file": None})
    monkeypatch.setenv("PROTORAIL_USER", "guest")
    refused("lacks a privilege. It needs the role PVEAuditor", **proxmox.run)
    monkeypatch.setenv("PROTORAIL_PASSWORD", "wrong horse")
    for user in ("reader", "reader!plan"):
        monkeypatch.setenv("PROTORAIL_USER", user)
        refused("refuses the login", **proxmox.run)
    monkeypatch.setenv("PROTORAIL_PASSWORD", f"{PASSWORD}\n")
    refused("holds a line break", **proxmox.run)
