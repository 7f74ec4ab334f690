"""Every preset against a real server, whose series have peaks that are known in closed form."""

import numpy as np
import pytest
from prometheus_server import START, backfilled, counter, gauge, kubevirt_series, span

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.load import load, load_hourly, to_table
from protorail_jax.telemetry.options import DataOptions

HOURS = 30  # more than one request's worth
MINUTES = HOURS * 60
HOSTILE = 'a"} or vector(1) # \\ $match {x}\n<b>é'


def steady(value, minutes=MINUTES):
    return np.full(minutes, float(value))


def bursty():
    """One core, with four for one minute of hour 2, and three for the last ten minutes of hour 23."""
    cores = steady(1)
    cores[2 * 60 + 30] = 4
    cores[24 * 60 - 10 : 24 * 60] = 3
    return cores


def kubevirt():
    moved = START + 10 * 3600
    reset = counter("kubevirt_vmi_cpu_usage_seconds_total", {"namespace": "ops", "name": "reset"}, steady(1))
    reset.values[200:] -= reset.values[199]
    return [
        *kubevirt_series("shop", "web", bursty(), vcpus=4),
        *kubevirt_series("shop", "moved", steady(1, 610), vcpus=2),
        *kubevirt_series("shop", "moved", steady(1, 1200), vcpus=2, start=moved, node="node-2"),
        *kubevirt_series("shop", "late", steady(0.5, 120), vcpus=1, start=moved),
        *kubevirt_series("odd", HOSTILE, steady(0.25), vcpus=1),
        *kubevirt_series("buggy", "milliseconds", steady(500), vcpus=2),
        reset,
        gauge("vmi:kubevirt_vmi_vcpu:count", reset.labels, steady(8)),
    ]


def libvirt():
    for domain, cores in (("instance-01", steady(1.5)), ("off", steady(0))):
        labels = {"domain": domain, "instance": "host-1"}
        usage = counter("libvirt_domain_info_cpu_time_seconds_total", labels, cores)
        yield usage._replace(values=usage.values * cores.any())
        yield gauge("libvirt_domain_info_virtual_cpus", labels, np.r_[steady(2, 600), steady(6, 1200)])
        yield gauge("libvirt_domain_info_maximum_memory_bytes", labels, steady(2**32))
    for host in ("host-1", "host-2"):
        labels = {"domain": "instance-01", "instance": host, "project_name": "billing"}
        yield gauge("libvirt_domain_openstack_info", labels, steady(1))


def cadvisor():
    pods = {
        "api-5d-a": ("ReplicaSet", "api-5d", 0.2),
        "api-5d-b": ("ReplicaSet", "api-5d", 0.3),
        "db-0": ("StatefulSet", "db", 4),
        "report-29-x": ("Job", "report-29", 0.1),
        "alone": ("<none>", "<none>", 0.05),
        "best-effort": ("<none>", "<none>", 0.05),
    }
    for pod, (kind, owner, cores) in pods.items():
        labels = {"namespace": "shop", "pod": pod}
        for more in ({"container": "app"}, {"container": "app", "id": "twice"}, {"container": "POD"}, {}):
            yield counter(
                "container_cpu_usage_seconds_total", labels | more | {"job": "kubelet"}, steady(cores, 180)
            )
        yield gauge("kube_pod_owner", labels | {"owner_kind": kind, "owner_name": owner}, steady(1, 180))
        for resource, size in {"cpu": 0.5, "memory": 2**29}.items() if pod != "best-effort" else ():
            request = labels | {"container": "app", "resource": resource}
            yield gauge("kube_pod_container_resource_requests", request, steady(size, 180))
    for metric, child, kind, owner in (
        ("kube_replicaset_owner", {"replicaset": "api-5d"}, "Deployment", "api"),
        ("kube_job_owner", {"job_name": "report-29"}, "CronJob", "report"),
    ):
        yield gauge(
            metric, child | {"namespace": "shop", "owner_kind": kind, "owner_name": owner}, steady(1, 180)
        )


def proxmox():
    for guest, up in (("qemu/100", 1), ("qemu/101", 0), ("node/pve", 1)):
        labels = {"id": guest, "instance": "pve:9221"}
        yield gauge("pve_cpu_usage_ratio", labels, bursty() / 8 * up)
        yield gauge("pve_cpu_usage_limit", labels, steady(8))
        yield gauge("pve_memory_size_bytes", labels, steady(2**34))
        yield gauge("pve_up", labels, steady(up))
    info = {"node": "pve", "name": "web", "type": "qemu", "template": "0", "tags": "prod"}
    yield gauge("pve_guest_info", info | {"id": "qemu/100", "instance": "pve:9221"}, steady(1))


def others():
    yield gauge(
        "busy_percent", {"vm": "a", "dc": "x"}, np.r_[steady(40, 60), steady("nan", 60), steady("inf", 60)]
    )
    yield gauge("cpu_count", {"vm": "a", "dc": "x"}, steady(2, 180))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    series = [*kubevirt(), *libvirt(), *cadvisor(), *proxmox(), *others()]
    with backfilled(tmp_path_factory.mktemp("prometheus"), series) as url:
        yield url


def read(url, hours=HOURS, **flags):
    trace, audit = load(DataOptions(data=url, step_minutes=60, **(span(hours) | flags)))
    return dict(list(to_table(trace).groupby("vm_id"))), audit


def test_kubevirt_gives_true_hourly_peaks_in_the_right_hours(url):
    vms, audit = read(url, preset="kubevirt", selector='namespace="shop"')
    cores = np.ones(HOURS)
    # Five scrapes lie in a window of five minutes or six in a closed one, by the server's version.
    cores[2], cores[23], cores[24] = (
        vms["shop/web"].cpu_peak.iloc[2] * 4,
        3,
        vms["shop/web"].cpu_peak.iloc[24] * 4,
    )
    assert 1.6 - 1e-5 <= cores[2] <= 1.75 + 1e-5
    assert 2.5 - 1e-5 <= cores[24] <= 2.6 + 1e-5  # the window reaches back into the burst
    np.testing.assert_allclose(vms["shop/web"].cpu_peak, cores / 4, rtol=1e-5)
    assert vms["shop/web"].timestamp.iloc[0].timestamp() == START
    assert set(vms) == {"shop/web", "shop/moved", "shop/late"}
    assert vms["shop/web"].iloc[0][["vcpus", "memory_gb", "service"]].tolist() == [4, 8, "shop"]
    assert vms["shop/late"].timestamp.dt.hour.tolist()[:2] == [10, 11]
    assert audit.source == url
    assert "overstate the load at 5 minutes by 0%" in audit.overstated  # only one VM has bursts


def test_a_migration_or_a_counter_reset_changes_nothing(url):
    vms, _ = read(url, preset="kubevirt", selector="name=~moved|reset")
    assert set(vms["shop/moved"].vcpus) == {2}
    np.testing.assert_allclose(vms["shop/moved"].cpu_peak, np.full(HOURS, 0.5), rtol=1e-5)
    np.testing.assert_allclose(vms["ops/reset"].cpu_peak, np.full(HOURS, 1 / 8), rtol=1e-5)


def test_libvirt_follows_resizes_and_leaves_out_stopped_domains(url):
    vms, _ = read(url, preset="libvirt")
    assert list(vms) == ["instance-01"]
    vm = vms["instance-01"]
    assert vm.vcpus.tolist() == [2] * 10 + [6] * 20
    np.testing.assert_allclose(vm.cpu_peak * vm.vcpus, 1.5, rtol=1e-5)
    assert (set(vm.service), set(vm.memory_gb)) == ({"billing"}, {4})


def test_cadvisor_names_the_owner_and_takes_its_busiest_replica(url):
    hourly, audit = load_hourly(DataOptions(data=url, preset="cadvisor", selector="job=kubelet", **span(3)))
    assert dict(zip(hourly.vm_ids, hourly.measures["cpu_peak"][:, 1].tolist(), strict=True)) == pytest.approx(
        {
            "shop/CronJob/report/app": 0.2,
            "shop/Deployment/api/app": 0.6,
            "shop/Pod/alone/app": 0.1,
            "shop/StatefulSet/db/app": 8,
        }
    )
    assert (hourly.measures["vcpus"] == 0.5).all()
    assert (hourly.measures["memory_gb"] == 0.5).all()
    assert audit.dropped == {"no size": 3}
    assert any("shop/Pod/best-effort/app" in warning for warning in audit.warnings)


def test_proxmox_reads_running_guests_only(url):
    vms, _ = read(url, preset="proxmox")
    assert list(vms) == ["qemu/100"]
    cores = np.ones(HOURS)
    cores[2], cores[23] = 4, 3
    np.testing.assert_array_equal(vms["qemu/100"].cpu_peak, cores / 8)
    assert vms["qemu/100"].iloc[0][["vcpus", "memory_gb", "service", "host"]].tolist() == [
        8,
        16,
        "prod",
        "pve",
    ]


def test_five_minute_slots_hold_the_burst_in_its_place(url):
    fleet = load(DataOptions(data=url, preset="proxmox", **span(HOURS)))[0].fleet
    np.testing.assert_array_equal(fleet.fine_cpu[0], bursty().reshape(HOURS, 12, 5).max(axis=-1) / 8)


def test_own_queries_drop_nan_and_infinity_on_the_record(url):
    flags = {"cpu_query": "busy_percent # a comment", "vcpus_query": "cpu_count", "cpu_unit": "percent"}
    vms, audit = read(url, 3, id_labels=("dc", "vm"), **flags)
    assert vms["x/a"][["cpu_peak", "vcpus"]].to_numpy().tolist() == [[pytest.approx(0.4), 2]]
    assert audit.dropped == {"NaN, infinite or negative": 2}


def test_hostile_names_stay_text(url):
    vms, audit = read(url, 2, preset="kubevirt", selector="namespace=odd")
    assert list(vms) == [f"odd/{HOSTILE}"]
    quoted = HOSTILE.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    assert list(read(url, 2, preset="kubevirt", selector=f'name="{quoted}"')[0]) == list(vms)
    assert all(line.isprintable() for line in audit.lines())
    with pytest.raises(InputError, match="must be label matchers"):
        read(url, 2, preset="kubevirt", selector='name="a"} or vector(1) or x{a="b"')
    with pytest.raises(InputError, match="matches none of its series"):
        read(url, 2, preset="kubevirt", selector="name=web) or vector(1) or (\\")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"preset": "kubevirt", "selector": "namespace=buggy"}, "No VM can use that much"),
        ({"preset": "kubevirt", "selector": "namespce=shop"}, r"matches none.*'namespace', 'node'"),
        ({"preset": "libvirt", **span(2, START - 86400)}, "no metric libvirt_domain_info_cpu"),
        ({"cpu_query": "rate(", "cpu_unit": "cores"}, "parse error"),
        ({"cpu_query": "nothing", "cpu_unit": "cores"}, "no data from 2025-01-06 00:00 .* 'nothing'"),
        ({"cpu_query": "busy_percent"}, "--cpu_unit"),
        ({"cpu_query": "busy_percent", "cpu_unit": "percent"}, r"--id_labels.*\['dc', 'vm'\]"),
        ({}, "--preset"),
    ],
)
def test_a_wrong_or_empty_answer_is_explained(url, flags, message):
    with pytest.raises(InputError, match=message):
        read(url, 2, **flags)


def test_a_small_server_is_asked_in_smaller_parts_and_explains_slow_scrapes(tmp_path):
    series = kubevirt_series("shop", "web", steady(1, 24 * 30), vcpus=2, step=120)
    with backfilled(tmp_path, series, ["--query.max-samples=1000"]) as url:
        vms, _ = read(f"{url}/graph", 24, preset="kubevirt")
        np.testing.assert_allclose(vms["shop/web"].cpu_peak, np.full(24, 0.5), rtol=1e-5)
        with pytest.raises(InputError, match="--rate_minutes=1 covers at least four scrapes"):
            read(url, 2, preset="kubevirt", rate_minutes=1)
        with pytest.raises(InputError, match="It has data for --preset=kubevirt"):
            read(url, 2, preset="proxmox")
        with pytest.raises(InputError, match="does not answer as Prometheus does"):
            read(f"{url}/elsewhere", 2, preset="kubevirt")
