"""The files for each platform. Scripts run against stand-ins that log their arguments."""

import copy
import json
import math
import subprocess

import pandas as pd
import pytest
import yaml

import protorail_jax as pr
from protorail_jax.settings import SiteOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HOSTILE = (
    "a'; touch hacked; '",
    "$(touch hacked)",
    "x\ntouch hacked\nkind: Secret",
    "--all",
    "`touch hacked`",
)
STAND_IN = """#!/bin/sh
printf '%s\\036' "$@" >>calls; printf '\\035' >>calls
case "$*" in
  "resource provider list"*) echo uuid-1 ;;
  "resource provider inventory show"*) printf '%s\\n' 4.0 $LIVE ;;
  "rollout status"*) exit "${STALLS:-0}" ;;
esac
"""


def run_script(script, *arguments, **variables):
    """The exit status and the calls made. PATH holds only the stand-ins and harmless programs."""
    folder = script.parent
    (folder / "bin").mkdir(exist_ok=True)
    for name, text in {"kubectl": STAND_IN, "openstack": STAND_IN, "date": "#!/bin/sh\necho now"}.items():
        (folder / "bin" / name).write_text(text)
        (folder / "bin" / name).chmod(0o755)
    (folder / "calls").write_text("")
    environment = {"PATH": str(folder / "bin"), **variables}
    done = subprocess.run(["/bin/sh", script, *arguments], cwd=folder, env=environment, capture_output=True)
    assert b"not found" not in done.stderr  # what a name that ran as a command would give
    return done.returncode, [
        call.split("\x1e")[:-1] for call in (folder / "calls").read_text().split("\x1d")[:-1]
    ]


def merged(target, patch):
    """RFC 7386, with lists of containers merged by name as a strategic merge does."""
    if isinstance(patch, list):
        patches = {item["name"]: item for item in patch}
        assert patches.keys() <= {item["name"] for item in target}
        return [merged(item, patches.get(item["name"], {})) for item in target]
    if not isinstance(patch, dict):
        return patch
    changed = (target or {}) | {key: merged((target or {}).get(key), value) for key, value in patch.items()}
    return {key: value for key, value in changed.items() if value not in (None, {})}


def applied(objects, script):
    status, calls = run_script(script)
    assert status == 0
    patches = {call[2]: json.loads(call[-1]) for call in calls if call[0] == "patch"}
    return {name: merged(item, patches.get(name, {})) for name, item in objects.items()}


def emit(table, model, tmp_path, form, names, objects=None, **options):
    """Recommends for the first known VMs, under these names. Their sizes are 8, 12, 4, 8, ..."""
    ids = dict(zip((f"vm-{number:02}" for number in range(1, 19)), names, strict=False))
    if objects:
        options["manifests"] = tmp_path / "cluster.yaml"
        options["manifests"].write_text(yaml.safe_dump({"kind": "List", "items": list(objects.values())}))
    out = tmp_path / "rates.yaml"
    rates = pr.recommend(table.replace({"vm_id": ids}), model, format=form, out=out, allow="all", **options)
    return rates.set_index("vm_id"), out.read_text()


def millicores(cores):
    return f"{math.ceil(round(cores * 1000, 6))}m"


def item(kind, name, **spec):
    return {"kind": kind, "metadata": {"name": name, "namespace": "shop"}, "spec": spec}


def vm(name, spec=(), **domain):
    return item("VirtualMachine", name, template={"spec": {"domain": domain}}, **dict(spec))


def workload(kind, name, **resources):
    pod = {
        "spec": {
            "containers": [{"name": key, "image": "i", "resources": own} for key, own in resources.items()]
        }
    }
    return item(
        kind,
        name,
        **({"jobTemplate": {"spec": {"template": pod}}} if kind == "CronJob" else {"template": pod}),
    )


def test_kubevirt_patches_keep_the_guests_vcpus_and_can_be_undone(table, model, tmp_path):
    vms = [
        vm("stated", cpu={"cores": 4, "threads": 2}),
        vm("implied", resources={"requests": {"cpu": "12"}}),
        vm("dedicated", cpu={"cores": 4, "dedicatedCpuPlacement": True}),
        vm("typed", {"instancetype": {"name": "u1.large"}}, machine={"type": "q35"}),
        vm("resized", cpu={"cores": 2}),
    ]
    objects = {each["metadata"]["name"]: each for each in vms}
    rates, text = emit(table, model, tmp_path, "kubevirt", [f"shop/{name}" for name in objects], objects)
    assert [patch["metadata"]["name"] for patch in yaml.safe_load_all(text)] == ["implied", "stated"]
    for why in ("dedicated or guaranteed", "instancetype", "not that in the data", "no such VirtualMachine"):
        assert why in text

    after = applied(objects, tmp_path / "rates.apply.sh")
    for name, topology in (
        ("stated", {"cores": 4, "threads": 2}),
        ("implied", {"sockets": 12, "cores": 1, "threads": 1}),
    ):
        request = {"requests": {"cpu": millicores(rates["reserved_cores"][f"shop/{name}"])}}
        assert after[name]["spec"]["template"]["spec"]["domain"] == {"cpu": topology, "resources": request}
    assert applied(after, tmp_path / "rates.rollback.sh") == objects


def test_kubevirt_lists_the_running_vms_that_wait_for_a_restart(table, model, tmp_path):
    marked = {"conditions": [{"type": "RestartRequired", "status": "True"}]}
    objects = {
        "runs": vm("runs", cpu={"cores": 8}),
        "stopped": vm("stopped", cpu={"cores": 12}) | {"status": {"printableStatus": "Stopped"}},
        "waits": vm("waits", cpu={"cores": 1}) | {"status": marked},
    }
    rates, _ = emit(table, model, tmp_path, "kubevirt", list(objects), objects)
    assert list(rates.index[rates["request"] != ""]) == ["runs", "stopped"]
    expected = [["shop", "runs", "this patch"], ["shop", "waits", "an earlier change"]]
    assert pd.read_csv(tmp_path / "rates.restarts.csv").to_numpy().tolist() == expected


def test_workloads_roll_one_at_a_time_and_a_stalled_one_stops_the_rest(table, model, tmp_path):
    kinds = {"a": ("Deployment", 8), "b": ("StatefulSet", 12), "c": ("CronJob", 4)}
    objects = {
        name: workload(kind, name, app={"requests": {"cpu": cpu}}) for name, (kind, cpu) in kinds.items()
    }
    names = [f"shop/{kind}/{name}/app" for name, (kind, _) in kinds.items()]
    emit(table, model, tmp_path, "kubernetes", names, objects)
    status, calls = run_script(script := tmp_path / "rates.apply.sh", "--context=east")
    assert status == 0 and [call[0] for call in calls] == ["patch", "patch", "rollout", "patch", "rollout"]
    assert calls[2][3:] == ["deployment", "a", "--namespace=shop", "--context=east"]
    status, calls = run_script(script, STALLS="1")
    assert status == 1 and [call[0] for call in calls] == ["patch", "patch", "rollout"]
    status, calls = run_script(tmp_path / "rates.rollback.sh", STALLS="1")
    assert status == 1 and len(calls) == 5


def test_workloads_that_go_down_for_the_patch_are_named(table, model, tmp_path):
    kinds = {"a": ("Deployment", 8), "b": ("StatefulSet", 12), "c": ("StatefulSet", 4)}
    objects = {
        name: workload(kind, name, app={"requests": {"cpu": cpu}}) for name, (kind, cpu) in kinds.items()
    }
    objects["a"]["spec"] |= {"replicas": 3, "strategy": {"type": "Recreate"}}
    objects["b"]["spec"]["replicas"], objects["c"]["spec"]["replicas"] = 2, 1
    names = [f"shop/{kind}/{name}/app" for name, (kind, _) in kinds.items()]
    with pytest.warns(match="takes 2 workloads down .*: shop/a, shop/c"):
        emit(table, model, tmp_path, "kubernetes", names, objects)


def test_a_retry_after_a_partial_apply_changes_no_file(table, model, tmp_path):
    sizes = {"a": "8", "b": "12"}  # b was smaller for its first days
    objects = {
        name: workload("Deployment", name, app={"requests": {"cpu": cpu}}) for name, cpu in sizes.items()
    }
    emit(table, model, tmp_path, "kubernetes", list(objects), objects)
    first = {path: path.read_text() for path in tmp_path.glob("rates.*")}
    objects["a"] = applied(objects, tmp_path / "rates.apply.sh")["a"]
    emit(table, model, tmp_path, "kubernetes", list(objects), objects, previous=tmp_path / "rates.rates.csv")
    assert len(first) == 4
    for path, text in first.items():
        assert path.read_text() == text


def test_a_dead_pods_request_is_not_taken_for_the_size_then_or_later(table, model, tmp_path):
    objects = {"web": workload("Deployment", "web", app={"requests": {"cpu": "500m"}})}
    day_before = table[table["timestamp"] <= table["timestamp"].max() - pd.Timedelta(days=1)]
    first, _ = emit(day_before, model, tmp_path, "kubernetes", ["web"], objects)
    assert first.loc["web", "request"] == "" and "not that in the data" in first.loc["web", "skipped"]
    table = table.assign(vcpus=table["vcpus"].mask(table["vm_id"] == "vm-01", 0.5))
    second, _ = emit(
        table, model, tmp_path, "kubernetes", ["web"], objects, previous=tmp_path / "rates.rates.csv"
    )
    assert second.loc["web", "vcpus"] == 0.5 and 0 < int(second.loc["web", "request"][:-1]) < 500


def test_kubernetes_patches_change_requests_only_and_skip_what_is_unsafe(table, model, tmp_path):
    burstable = {"requests": {"cpu": "8"}, "limits": {"cpu": "16", "memory": "1Gi"}}
    guaranteed = {"requests": {"cpu": "8000m", "memory": "1024Mi"}, "limits": {"cpu": 8, "memory": "1Gi"}}
    scaled = {"kind": "Deployment", "name": "scaled"}
    objects = {
        "api": workload("Deployment", "api", app=burstable, proxy={"limits": {"cpu": "12"}}, log=burstable),
        "night": workload("CronJob", "night", app={"requests": {"cpu": "4"}}),
        "db": workload("StatefulSet", "db", app=guaranteed),
        "scaled": workload("Deployment", "scaled", app=burstable),
        "hpa": item("HorizontalPodAutoscaler", "hpa", scaleTargetRef=scaled),
        "range": item(
            "LimitRange", "range", limits=[{"type": "Container", "maxLimitRequestRatio": {"cpu": "3"}}]
        ),
    }
    names = ["Deployment/api/app", "Deployment/api/proxy", "CronJob/night/app", "StatefulSet/db/app"]
    names = [f"shop/{name}" for name in (*names, "Deployment/scaled/app", "Pod/alone/app")]
    rates, text = emit(table, model, tmp_path, "kubernetes", names, objects)
    assert [patch["kind"] for patch in yaml.safe_load_all(text)] == ["CronJob", "Deployment"]
    assert "autoscaler" in text and "Guaranteed" in text and "limits" not in text

    expected = copy.deepcopy(objects)
    app, proxy, _ = expected["api"]["spec"]["template"]["spec"]["containers"]
    app["resources"] = burstable | {"requests": {"cpu": "5334m"}}  # a third of its limit
    proxy["resources"]["requests"] = {"cpu": millicores(max(4, rates["reserved_cores"][names[1]]))}
    (job,) = expected["night"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    job["resources"]["requests"]["cpu"] = millicores(rates["reserved_cores"][names[2]])
    after = applied(objects, tmp_path / "rates.apply.sh")
    assert after == expected
    assert applied(after, tmp_path / "rates.rollback.sh") == objects


def test_a_lowered_request_does_not_shrink_the_next_recommendation(table, model, tmp_path):
    first, _ = emit(table, model, tmp_path, "kubernetes", [])
    table = table.assign(timestamp=table["timestamp"] + pd.Timedelta(days=7))
    lowered = table.assign(vcpus=table["vcpus"] / 2, cpu_peak=table["cpu_peak"] * 2).query("vm_id != 'vm-19'")
    table = pd.concat([lowered.query("vm_id != 'vm-02'"), table.query("vm_id in ('vm-02', 'vm-19')")])
    options = {"previous": tmp_path / "rates.rates.csv", "cpu_unit": "share", "dead_band": 0}
    second, _ = emit(table, model, tmp_path, "kubernetes", [], **options)
    pd.testing.assert_series_equal(second["vcpus"], first["vcpus"])
    pd.testing.assert_series_equal(
        second["reserved_cores"].drop("vm-02"), first["reserved_cores"].drop("vm-02"), rtol=0.05
    )


@pytest.mark.parametrize("form", ["kubernetes", "kubevirt"])
def test_unchecked_patches_need_consent_and_names_stay_text(table, model, tmp_path, form):
    _, text = emit(table, model, tmp_path, form, [*HOSTILE, "1e3", "y", "east/a/web", "west/a/web"])
    patched = [patch["metadata"]["name"] for patch in yaml.safe_load_all(text)]
    assert patched == ["1e3", "vm-00", *(f"vm-{number}" for number in range(10, 19)), "y"]
    assert 'name: "1e3"' in text and 'name: "y"' in text and "Not checked" in text
    script = tmp_path / "rates.apply.sh"
    assert run_script(script) == (2, [])
    assert all(
        call[:: len(call) - 1] == ["patch", "--dry-run=server"]
        for call in run_script(script, "--dry-run=server")[1]
    )
    assert [call[2] for call in run_script(script, UNCHECKED="ok")[1] if call[0] == "patch"] == patched
    assert [
        call[2] for call in run_script(tmp_path / "rates.rollback.sh")[1] if call[0] == "patch"
    ] == patched


@pytest.mark.parametrize(
    ("content", "finding"), [("a: [", "neither YAML nor JSON"), ("a: 1", "no Kubernetes object")]
)
def test_bad_manifests_leave_the_last_files(table, model, tmp_path, content, finding):
    (tmp_path / "cluster.yaml").write_text(content)
    with pytest.raises(pr.InputError, match=finding):
        emit(table, model, tmp_path, "kubevirt", [], manifests=tmp_path / "cluster.yaml")
    assert [path.name for path in tmp_path.iterdir()] == ["cluster.yaml"]


def ratios_set(calls):
    changes = [call for call in calls if call[:4] == ["resource", "provider", "inventory", "set"]]
    assert all("--amend" in call for call in changes)
    return [float(call[6].removeprefix("VCPU:allocation_ratio=")) for call in changes]


def test_an_openstack_host_admits_what_the_backtest_would(table, model, tmp_path):
    hosts = sorted(name for name in HOSTILE if name.isprintable())
    inventory = pd.DataFrame({"vm_id": table["vm_id"].unique(), "host": hosts * 5})
    inventory.to_csv(tmp_path / "inventory.csv", index=False)
    script = tmp_path / "ratios.sh"
    rates = pr.recommend(
        table, model, format="openstack", out=script, allow="all", inventory=tmp_path / "inventory.csv"
    )
    totals = rates.merge(inventory).groupby("host")[["vcpus", "reserved_cores"]].sum()

    assert all(call[-1] == "--dry-run" for call in run_script(script, "--dry-run")[1][2::3])
    assert not list(tmp_path.glob("*rollback*"))
    status, calls = run_script(script)
    assert status == 0 and [call[3] for call in calls[::3]] == [f"--name={host}" for host in hosts]
    room_in_placement = 48 * pd.Series(ratios_set(calls), hosts) - totals["vcpus"]
    assert (0.85 * 48 - totals["reserved_cores"] - room_in_placement).between(0, 0.48).all()
    (rollback,) = tmp_path.glob("ratios.rollback-*.sh")
    assert ratios_set(run_script(rollback)[1]) == [4.0] * len(hosts)


def test_openstack_hosts_have_their_own_size_and_keep_every_allocation(model, tmp_path):
    hours = pd.date_range("2026-03-02", periods=168, freq="h", tz="UTC")
    vms = {"calm": (8, 0.1), "ended": (8, 0.1), "large": (40, 0.9), "bursts": (32, 0.02)}
    table = pd.concat(
        pd.DataFrame({"vm_id": name, "timestamp": hours, "cpu_peak": peak, "vcpus": vcpus})
        for name, (vcpus, peak) in vms.items()
    )
    table.loc[(table["vm_id"] == "bursts") & (table["timestamp"] < hours[56]), "cpu_peak"] = 0.95
    (inventory := tmp_path / "vms.csv").write_text(
        "vm_id,vcpus,host,status\ncalm,8,a,ACTIVE\nended,8,a,SHUTOFF\nsilent,16,a,ACTIVE\n"
        "large,40,b,ACTIVE\nbursts,32,c,ACTIVE\noff,16,d,SHUTOFF\n"
    )
    (hosts := tmp_path / "hosts.csv").write_text(
        "host,cores,threads_per_core,reserved_cores\na,32,2,4\nb,32,,\nc,32,1,0\nnew,32,,\n"
    )
    script = tmp_path / "ratios.sh"
    rates = pr.recommend(
        table, model, format="openstack", out=script, allow="all", inventory=inventory, hosts=hosts
    )
    free = 0.85 * 60 - 8 - 16 - rates.set_index("vm_id")["reserved_cores"]["calm"]
    assert f"32 vCPUs; {free:.1f} cores are free" in script.read_text() and "ran hot" in script.read_text()
    assert "No ratio for 1 host of --hosts without a VM in --inventory, such as 'new'" in script.read_text()
    # b is over-reserved and c was hot, so their capacity is just what is allocated.
    planned = [math.floor((32 + free) / 60 * 100) / 100, 1.26, 1.01, 0.85]
    assert ratios_set(run_script(script)[1]) == planned
    for host, live in enumerate(["4 64 32", "0 32 40", "0 32 32", "0 48 16"]):  # reserved, total, used
        assert ratios_set(run_script(script, LIVE=live)[1])[host] == planned[host]
    assert ratios_set(run_script(script, LIVE="2 22 90")[1]) == [4.51] * 4


def test_one_openstack_ratio_is_calibrated_by_itself_and_needs_an_aggregate(table, variant, tmp_path):
    model, script = variant(site=SiteOptions(placement="repack", host_cores=16)), tmp_path / "ratios.sh"
    rates = pr.recommend(table.assign(cluster=HOSTILE[2]), model, format="openstack", out=script, allow="all")
    status, calls = run_script(script)
    assert status != 0 and not calls
    status, calls = run_script(script, AGGREGATE="uuid-9")
    assert status == 0 and calls[0][3] == "--member-of=uuid-9"
    (ratio,) = ratios_set(calls)
    assert 0.85 <= ratio < 0.8 * 0.85 * rates["vcpus"].sum() / rates["reserved_cores"].sum()
