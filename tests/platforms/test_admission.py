"""Patches, judged by the pod as Kubernetes admits it: by a plain reference, and by a real API server."""

import copy
import json
import os
import pathlib
import random
import subprocess
from decimal import Decimal

import pandas as pd
import pytest
import yaml
from kube_apiserver import kube_apiserver

import protorail_jax as pr
from protorail_jax.platforms import patches
from protorail_jax.platforms.manifests import Manifests, Skip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ON_A_SERVER = 300 if os.environ.get("PROTORAIL_TEST_FULL") else 40


def deployment(namespace, pod):
    labels = {"app": "web"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    head = {"apiVersion": "apps/v1", "kind": "Deployment"}
    return head | {"metadata": {"name": "web", "namespace": namespace}, "spec": spec}


def limit_range(namespace, rules):
    metadata = {"name": "rules", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": {"limits": rules}}


def random_pod(rng):
    """A pod's template, and the rules of its namespace's LimitRange."""

    def amounts(cpu):
        return {"cpu": f"{cpu}m"} | ({"memory": "1Gi"} if rng.random() < 0.85 else {})

    def container(name):
        request = rng.choice([330, 500, 1000, 1100, 2000])
        sides = {"requests": amounts(request), "limits": amounts(request * rng.choice([1, 1, 2]))}
        resources = {side: each for side, each in sides.items() if rng.random() < 0.6}
        return {"name": name, "image": "i", "resources": resources}

    first = [
        container(name) | rng.choice([{}, {"restartPolicy": "Always"}]) for name in "zy"[: rng.randrange(3)]
    ]
    pod = {"initContainers": first, "containers": [container(name) for name in "ba"[: rng.randint(1, 2)]]}
    pod |= {"resources": {"requests": {"cpu": "9"}}} if rng.random() < 0.05 else {}
    options = {
        "Container": {
            "max": amounts(4000),
            "default": amounts(1000),
            "defaultRequest": amounts(rng.choice([500, 1000])),
        }
        | {"min": {"cpu": "300m"}, "maxLimitRequestRatio": {"cpu": rng.choice(["1100m", "2", "3"])}},
        "Pod": {"min": {"cpu": "900m"}, "maxLimitRequestRatio": {"cpu": "4"}},
    }
    rules = [
        {"type": kind} | {key: value for key, value in own.items() if rng.random() < 0.4}
        for kind, own in options.items()
    ]
    return pod, rules


def everyone(pod):
    return pod.get("initContainers", []) + pod["containers"]


def millicores(container):
    cpu = container["resources"].get("requests", {}).get("cpu", "0")
    return int(cpu[:-1]) if cpu.endswith("m") else 1000 * int(cpu)


def admitted(pod, rules):
    """The reference: each step of defaulting, in the server's order."""
    pod, rule = copy.deepcopy(pod), rules[0]
    limits = rule.get("max", {}) | rule.get("default", {})
    requests = rule.get("min", {}) | limits | rule.get("defaultRequest", {})
    for own in (container["resources"] for container in everyone(pod)):
        own["requests"] = requests | own.get("limits", {}) | own.get("requests", {})
        own["limits"] = limits | own.get("limits", {})
    return pod


def is_guaranteed(pod):
    sides = [container["resources"] for container in everyone(pod)]
    return all(len(own["limits"]) == 2 and own["limits"] == own["requests"] for own in sides)


def patched(pod, body):
    pod = copy.deepcopy(pod)
    entries = [entry for own in body["spec"]["template"]["spec"].values() for entry in own]
    for entry in filter(lambda entry: "resources" in entry, entries):
        own = next(each for each in everyone(pod) if each["name"] == entry["name"])["resources"]
        own["requests"] = own.get("requests", {}) | entry["resources"]["requests"]
    return pod


def test_no_patch_raises_a_request_above_its_size_or_costs_the_guaranteed_class():
    rng, target, counts = random.Random(0), patches.ObjectName("Deployment", "shop", "web"), [0, 0]
    for _ in range(3000):
        pod, rules = random_pod(rng)
        original, earlier = admitted(pod, rules), {}
        for _ in range(2):  # the second run meets the first one's patch
            before, rows = admitted(pod, rules), {}
            for container in everyone(before):
                # The data may show a dead pod's request.
                seen = Decimal(rng.choice([millicores(container) or 1000] * 4 + [4000, 100])) / 1000
                size = max(seen, earlier.get(name := container["name"], 0))
                known = size == earlier.get(name)
                rows[name] = patches.Wanted(
                    name, size, size * rng.randint(1, 100) / 100, seen, known, known, None
                )
            try:
                patch = patches.workload_patch(
                    target, rows, Manifests([deployment("shop", pod), limit_range("shop", rules)])
                )
            except Skip:
                counts[0] += is_guaranteed(before)
                break
            after = admitted(pod := patched(pod, patch.forward), rules)
            assert not is_guaranteed(before) and "resources" not in pod
            assert all(
                millicores(now) <= millicores(then)
                for now, then in zip(everyone(after), everyone(original), strict=True)
            )
            earlier = {name: rows[name].size for name, fits in patch.size_confirmed.items() if fits}
            counts[1] += bool(patch.changes)
    assert counts[0] > 100 and counts[1] > 1000


def usage(sizes):
    hours = pd.date_range("2026-03-02", periods=30, freq="h", tz="UTC")
    return pd.concat(
        pd.DataFrame({"vm_id": vm_id, "timestamp": hours, "cpu_peak": 0.05, "vcpus": size / 1000})
        for vm_id, size in sizes.items()
    )


def test_each_reason_to_leave_a_container_alone(model, tmp_path):
    def pod(**more):
        return {"containers": [{"name": "app", "resources": {"requests": {"cpu": "2"}}}], **more}

    def vpa(namespace, **spec):
        target = {"targetRef": {"kind": "Deployment", "name": "web"}}
        return {"kind": "VerticalPodAutoscaler", "metadata": {"namespace": namespace}, "spec": target | spec}

    whole, only_memory = (
        {"cpu": "2", "memory": "2Gi"},
        [{"containerName": "*", "controlledResources": ["memory"]}],
    )
    cases = {
        "defaults": ({"containers": [{"name": "app"}]}, "Guaranteed"),
        "whole": (pod(resources={"requests": {"cpu": "3"}}), "pod-level"),
        "setup": (
            pod(initContainers=[{"name": "s", "resources": {"requests": {"cpu": "4"}}}]),
            "init container's",
        ),
        "resized": (pod(), "VerticalPodAutoscaler"),
        **dict.fromkeys(("watched", "memory", "claims"), (pod(), "")),
    }
    objects = [
        *(deployment(namespace, spec) for namespace, (spec, _) in cases.items()),
        limit_range("defaults", [{"type": "Container", "default": whole, "defaultRequest": whole}]),
        limit_range("claims", [{"type": "PersistentVolumeClaim", "min": {"cpu": "2"}}]),
        vpa("resized"),
        vpa("watched", updatePolicy={"updateMode": "Off"}),
        vpa("memory", resourcePolicy={"containerPolicies": only_memory}),
    ]
    (manifests := tmp_path / "cluster.yaml").write_text(yaml.safe_dump_all(objects))
    data = usage({f"{namespace}/Deployment/web/app": 2000 for namespace in cases})
    rates = pr.recommend(
        data, model, format="kubernetes", manifests=manifests, allow="all", out=tmp_path / "cpu.yaml"
    )
    for row in rates.itertuples():
        why = cases[row.vm_id.split("/")[0]][1]
        assert why in row.skipped and bool(row.request) != bool(why), row.vm_id


def test_a_real_api_server_admits_every_patched_pod_in_its_class(model, tmp_path):
    with kube_apiserver(tmp_path) as environment:

        def kubectl(*words, items=None, check=True):
            given = items and json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
            done = subprocess.run(
                ["kubectl", *words], input=given, env=environment, text=True, capture_output=True
            )
            assert not (check and done.returncode), done.stderr
            return done.stdout

        def templates():
            found = json.loads(kubectl("get", "deployments", "-A", "-o", "json"))["items"]
            return {each["metadata"]["namespace"]: each["spec"]["template"]["spec"] for each in found}

        def pods():
            """Those that the server would admit, as it fills them in."""
            head = {"apiVersion": "v1", "kind": "Pod"}
            items = [
                head | {"metadata": {"name": "p", "namespace": own}, "spec": spec}
                for own, spec in templates().items()
            ]
            text = kubectl(
                "create",
                "-f-",
                "--dry-run=server",
                "--validate=false",
                "-o",
                "yaml",
                items=items,
                check=False,
            )
            found = (
                pod for each in yaml.load_all(text, yaml.CSafeLoader) for pod in each.get("items", [each])
            )
            return {pod["metadata"]["namespace"]: pod for pod in found}

        rng, items = random.Random(1), []
        for name in (f"n{number}" for number in range(ON_A_SERVER)):
            pod, rules = random_pod(rng)
            items.append({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
            # A paused Deployment is not waited for, and no controller would end the wait here.
            items += [limit_range(name, rules), workload := deployment(name, pod)]
            workload["spec"]["paused"] = True
        kubectl("create", "-f-", "--validate=false", items=items, check=False)
        (manifests := tmp_path / "cluster.json").write_text(
            kubectl("get", "deployments,limitranges", "-A", "-o", "json")
        )
        original, before = templates(), pods()
        sizes = {
            f"{namespace}/Deployment/web/{container['name']}": millicores(container) or 1000
            for namespace, pod in before.items()
            for container in everyone(pod["spec"])
        }
        pr.recommend(
            usage(sizes),
            model,
            format="kubernetes",
            manifests=manifests,
            allow="all",
            out=tmp_path / "cpu.yaml",
        )
        subprocess.run(["sh", tmp_path / "cpu.apply.sh"], env=environment, check=True, capture_output=True)

        after, lowered = pods(), 0
        for namespace, pod in before.items():
            assert after[namespace]["status"]["qosClass"] == pod["status"]["qosClass"]
            for now, then in zip(everyone(after[namespace]["spec"]), everyone(pod["spec"]), strict=True):
                assert now["name"] == then["name"] and millicores(now) <= millicores(then)
                lowered += millicores(now) < millicores(then)
        print(f"{len(before)} pods were admitted, and {lowered} requests lowered.")
        assert lowered > ON_A_SERVER / 4
        subprocess.run(["sh", tmp_path / "cpu.rollback.sh"], env=environment, check=True, capture_output=True)
        assert templates() == original

        job = pathlib.Path(pr.__file__).parents[1] / "operations"
        kubectl("create", "namespace", "protorail")
        assert "cronjob.batch/protorail created" in kubectl("apply", "-k", str(job))
