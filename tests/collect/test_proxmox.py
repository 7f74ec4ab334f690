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
        self.reply(
            self.server.login_status if known else 401,
            {"ticket": form["username"][0], "CSRFPreventionToken": "x"},
        )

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
        elif self.server.failing == (path, query.get("timeframe")):
            self.reply(500, None)
        elif path.endswith("/rrddata") and query["cf"] == "MAX":
            self.reply(200, rrd(*TIMEFRAMES[self.server.version][query["timeframe"]]))
        else:
            found = (answers(self.server.version) | self.server.changed).get(path)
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
def short_history(monkeypatch):
    """Each day is a file to write, so four weeks take much longer."""
    monkeypatch.setattr("protorail_jax.telemetry.collect.proxmox.HISTORY_SECONDS", 3 * 86400)


@pytest.fixture
def proxmox(certificate, tmp_path):
    with (
        serving(http.server.HTTPServer(("127.0.0.1", 0), Handler)) as server,
        serving(Relay(server.server_port, certificate)) as relay,
    ):
        server.version, server.login_status, server.failing, server.changed = 9, 200, None, {}
        run = {"source": f"proxmox://{relay.address}", "out": tmp_path / "estate", "ca_file": certificate}
        yield SimpleNamespace(run=run, out=run["out"], relay=relay, server=server)


@pytest.mark.parametrize("version", [8, 9])
def test_it_reads_nodes_guests_and_what_ties_them(proxmox, version):
    proxmox.server.version = version
    with pytest.warns(UserWarning, match="Could not read the settings and history .*: 'lost'"):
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


@pytest.mark.usefixtures("short_history")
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


@pytest.mark.usefixtures("short_history")
def test_each_failure_gives_one_error_and_leaves_the_folder(proxmox, refused, monkeypatch):
    protorail_jax.collect(**proxmox.run)
    proxmox.relay.cut(b"qemu/103/rrddata")
    refused("connection to proxmox://.* failed", **proxmox.run)
    proxmox.relay.cut(None)
    refused("certificate .* cannot be verified", **proxmox.run | {"ca_file": None})
    proxmox.server.login_status = 502
    refused(r"connection to proxmox://.* failed \(HTTP 502", **proxmox.run)
    proxmox.server.login_status = 200
    monkeypatch.setenv("PROTORAIL_USER", "guest")
    refused("lacks a privilege. It needs the role PVEAuditor", **proxmox.run)
    monkeypatch.setenv("PROTORAIL_PASSWORD", "wrong horse")
    for user in ("reader", "reader!plan"):
        monkeypatch.setenv("PROTORAIL_USER", user)
        refused("refuses the login", **proxmox.run)
    monkeypatch.setenv("PROTORAIL_PASSWORD", f"{PASSWORD}\n")
    refused("holds a line break", **proxmox.run)
    monkeypatch.setenv("PROTORAIL_PASSWORD", "horse€")
    refused("holds a character that no token has", **proxmox.run)


def configure(proxmox, guest, **settings):
    _, node, config = GUESTS[guest]
    proxmox.server.changed[f"nodes/{node}/{guest}/config"] = config | settings


@pytest.mark.usefixtures("short_history")
def test_ports_and_the_cpu_of_the_host_tie_a_guest(proxmox):
    status = answers(9)["nodes/pve2/status"]
    proxmox.server.changed["nodes/pve2/status"] = status | {"cpuinfo": status["cpuinfo"] | {"model": "EPYC"}}
    configure(proxmox, "qemu/100", cpu="host,flags=+aes", serial0="socket")
    configure(proxmox, "qemu/101", cpu="cputype=max")
    configure(proxmox, "qemu/102", serial1="/dev/ttyS0")
    configure(proxmox, "qemu/103", parallel0="/dev/parport0")
    configure(proxmox, "qemu/106", cpu="x86-64-v2-AES")
    protorail_jax.collect(**proxmox.run)
    hosts, vms, _ = tables_of(proxmox.out)
    vms = vms.set_index("unique_id").loc[[f"qemu/{number}" for number in (100, 101, 102, 103, 106)]]
    assert list(vms["tied_by"]) == ["", "no other host can run it", *["a device of its host"] * 2, ""]
    in_group = hosts["groups"].str.contains(vms.loc["qemu/100", "allowed_hosts"])
    assert list(hosts.index[in_group]) == ["pve1", "pve3"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("short_history")
def test_a_reused_vmid_starts_a_new_history(proxmox, tmp_path):
    configure(proxmox, "qemu/102", smbios1="uuid=old", meta="ctime=1")
    configure(proxmox, "lxc/200", net0="name=eth0,hwaddr=AA:01")
    protorail_jax.collect(**proxmox.run)
    for day in sorted((proxmox.out / "usage").iterdir())[-2:]:  # so that the last run is over a day ago
        day.unlink()
    _, vms, before = tables_of(proxmox.out)
    vms.assign(pinned=pd.Series("yes", ["dmz", "db-2"])).to_csv(proxmox.out / "vms.csv")
    created = int(time.time()) - 3600
    configure(proxmox, "qemu/102", smbios1="uuid=new", meta=f"creation-qemu=9.0,ctime={created}")
    configure(proxmox, "lxc/200", net0="name=eth0,hwaddr=AA:02")
    protorail_jax.collect(**proxmox.run)
    proxmox.server.failing = "nodes/pve1/qemu/102/config", None  # a mark that cannot be read is no new one
    protorail_jax.collect(**proxmox.run)

    _, vms, usage = tables_of(proxmox.out)
    assert list(vms.loc["dmz", ["unique_id", "pinned"]]) == ["qemu/102", ""]
    assert vms.loc["db-2", "pinned"] == "yes"
    times = dict(list(usage.groupby("unique_id", observed=True)["timestamp"]))
    assert len(times["qemu/102@old"]) == (before["vm_id"] == "dmz").sum()
    assert set(usage["unique_id"][usage["vm_id"] == "dmz"]) == {"qemu/102@new"}
    assert 0 <= times["qemu/102@new"].min().timestamp() - created < 300
    assert times["lxc/200@aa:01"].max() < times["lxc/200@aa:02"].min()
    plan = protorail_jax.plan(estate=proxmox.out, allow="all")
    assert set(plan.placement["vm_id"]) <= set(vms.index)


@pytest.mark.parametrize("timeframe", ["week", "month"])
@pytest.mark.slow
def test_a_history_that_fails_in_part_is_read_whole_by_the_next_run(proxmox, timeframe):
    proxmox.server.failing = "nodes/pve1/qemu/102/rrddata", timeframe
    with pytest.warns(UserWarning, match="Could not read the history of these guests: 'dmz'"):
        protorail_jax.collect(**proxmox.run)
    assert "dmz" not in set(tables_of(proxmox.out)[2]["vm_id"])
    proxmox.server.failing = None
    protorail_jax.collect(**proxmox.run)
    times = tables_of(proxmox.out)[2].query("vm_id == 'dmz'")["timestamp"]
    assert times.max() - times.min() > pd.Timedelta(days=27.9)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("short_history")
def test_the_users_values_survive_and_the_platforms_old_rules_do_not(proxmox):
    def collected(version):  # only version 9 has a rule that keeps guests apart
        proxmox.server.version = version
        protorail_jax.collect(**proxmox.run)
        return tables_of(proxmox.out)[:2]

    hosts, vms = collected(9)
    own = {"core_mhz": "2600", "note": ["-5", "+1,5", "-5+A1", "=A1"], "=1+1": "x"}
    own |= {"speed": "1.5", "reserved_memory_gb": "8", "maintenance": ["", "", "yes", ""]}
    hosts.assign(**own).to_csv(proxmox.out / "hosts.csv")
    vms.assign(affinity="mine", pinned=pd.Series("yes", ["dmz"])).to_csv(proxmox.out / "vms.csv")
    for _ in range(2):
        hosts, vms = collected(8)
        assert set(hosts["core_mhz"]) == {"2600"} and set(hosts["'=1+1"]) == {"x"}
        assert list(hosts["note"]) == ["-5", "+1,5", "'-5+A1", "'=A1"]
        assert set(vms["affinity"]) == {"mine"} and set(vms["anti_affinity"]) == {""}
    vms.assign(affinity="", anti_affinity=["mine"] + [""] * 10).to_csv(proxmox.out / "vms.csv")
    plan = protorail_jax.plan(estate=proxmox.out, allow="all")
    assert vms.loc["dmz", "pinned"] == "yes" and "dmz" not in set(plan.moves["vm_id"])
    assert plan.hosts["state"].iloc[2] == "maintenance"
    with pytest.warns(UserWarning, match="now fills the column anti_affinity of vms.csv"):
        assert set(collected(9)[1]["anti_affinity"]) == {"", "apart"}
