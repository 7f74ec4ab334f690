"""From a real Prometheus, through `train` and `recommend`, to a KubeVirt patch."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import yaml
from prometheus_server import backfilled, kubevirt_series, span

HOURS, STEP = 96, 120
LOADS = {"idle": 0.03, "light": 0.1, "medium": 0.3, "busy": 0.6}
VCPUS = 8


def fleet():
    rng, steps = np.random.default_rng(0), HOURS * 3600 // STEP
    for name, load in LOADS.items():
        for replica in "ab":
            cores = VCPUS * load * np.repeat(rng.uniform(0.8, 1, HOURS), steps // HOURS)
            yield from kubevirt_series("shop", f"{name}-{replica}", cores, VCPUS, step=STEP)


@pytest.mark.slow
def test_prometheus_to_a_kubevirt_patch(tmp_path, protorail):
    run, out = tmp_path / "run", tmp_path / "vms.yaml"
    with backfilled(tmp_path, list(fleet())) as url:
        data = {"data": url, "preset": "kubevirt", "rate_minutes": 10, **span(HOURS)}
        status, _, warnings = protorail(
            "train", **data, out=run, steps=100, host_cores=16, platform="kubernetes"
        )
        assert status == 0 and "too short to support a budget of 0.1%" in warnings
        flags = {"format": "kubevirt", "allow": "stale_data,short_history,platform_terms"}
        assert protorail("recommend", **data, checkpoint=run / "checkpoint", out=out, **flags)[0] == 0
    assert json.loads((run / "config.json").read_text())["settings"]["period_hours"] == 24
    assert (run / "prototypes.png").read_bytes().startswith(b"\x89PNG")

    requests = {}
    for patch in yaml.safe_load_all(out.read_text()):
        name, domain = patch["metadata"]["name"], patch["spec"]["template"]["spec"]["domain"]
        request = domain["resources"]["requests"]["cpu"]
        assert (patch["apiVersion"], patch["kind"]) == ("kubevirt.io/v1", "VirtualMachine")
        assert patch["metadata"] == {"name": name, "namespace": "shop"}
        assert domain == {
            "cpu": {"sockets": VCPUS, "cores": 1, "threads": 1},
            "resources": {"requests": {"cpu": request}},
        }
        requests[name] = int(re.fullmatch(r"([1-9]\d*)m", request)[1]) / 1000
    rates = pd.read_csv(tmp_path / "vms.rates.csv")
    np.testing.assert_allclose(list(requests.values()), rates["reserved_cores"], atol=0.001)
    assert len(requests) == 2 * len(LOADS)
    assert requests["idle-a"] < requests["medium-a"] < requests["busy-a"] <= VCPUS
    assert 0.8 * 2 * VCPUS * sum(LOADS.values()) < sum(requests.values()) < 0.75 * VCPUS * len(requests)


def test_train_refuses_an_unknown_policy_before_it_reads_data(tmp_path, protorail):
    status, _, error = protorail("train", data="missing.csv", policy="vap", out=tmp_path / "run")
    assert status == 2 and "protorail_paper" in error and not (tmp_path / "run").exists()
