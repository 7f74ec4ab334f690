"""What `plan` says on the first day: from an inventory alone, and from history of mixed resolution."""

import numpy as np
import pandas as pd
import pytest

import protorail_jax

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HOSTS = pd.DataFrame({"host": ["a", "b", "c"], "cores": 8, "memory_gb": 64})


def test_an_inventory_alone_gives_allocation_rules_and_failover_and_frees_nothing(tmp_path):
    vms = pd.DataFrame(
        [("db-1", "a", 40, "db", "on"), ("<db-2>", "a", 8, "db", "on"), ("web", "b", 30, "", "on"),
         ("app", "c", 30, "", "on"), ("old", "c", 60, "", "off")],
        columns=["vm_id", "host", "memory_gb", "anti_affinity", "state"],
    ).assign(vcpus=4)  # fmt: skip
    plan = protorail_jax.plan(inventory=vms, hosts=HOSTS, out=tmp_path, allow="all")
    assert list(plan.hosts["memory_before"]) == [48 / 64, 30 / 64, 30 / 64]
    assert list(plan.hosts["vcpus_per_core"]) == [1, 0.5, 0.5] and set(plan.hosts["keep"]) == {"yes"}
    assert (
        plan.moves.empty and plan.summary["unsafe"] == ["short_history"] and not list(tmp_path.glob("*.sh"))
    )
    (cluster,) = plan.summary["clusters"]
    assert cluster["broken_rules"] == [
        "Anti-affinity 'db' keeps '<db-2>', 'db-1' apart, but they share a host."
    ]
    assert not cluster["failover_before"]["fits"]  # 40 GiB fit into no 34
    page = (tmp_path / "report.html").read_text()
    assert "no room for &#39;db-1&#39;" in page and "protorail collect" in page and "<db-2>" not in page
    smaller = vms.assign(memory_gb=[34, 8, 30, 30, 60])
    assert protorail_jax.plan(inventory=smaller, hosts=HOSTS).summary["clusters"][0]["failover_before"][
        "fits"
    ]


def history(*parts):
    """One VM of 8 vCPUs at 40%, up to now. Each part is its days and its minutes a sample, oldest first."""
    end, tables = pd.Timestamp.now("UTC").floor("h"), []
    for days, minutes in reversed(parts):
        start = end - pd.Timedelta(days=days)
        times = pd.date_range(start, end, freq=f"{min(minutes, 60)}min", inclusive="left")
        tables.append(pd.DataFrame({"timestamp": times, "mean_minutes": minutes if minutes > 15 else np.nan}))
        end = start
    return pd.concat(tables).assign(vm_id="web", cpu_peak=0.4, vcpus=8, memory_gb=8, host="a")


@pytest.mark.parametrize(
    ("parts", "peak", "unsafe"),
    [
        ([(12, 30), (1, 5)], 0.4 * 1.15, ["coarse_samples"]),
        ([(6, 120), (6, 30), (1, 5)], 0.4 * 1.3, ["coarse_samples"]),
        ([(6, 30), (7, 5)], 0.4 * 1.15, []),
        ([(8, 5)], 0.4, []),
    ],
)
def test_long_means_count_higher_and_are_a_cause_until_a_week_is_fine(parts, peak, unsafe):
    plan = protorail_jax.plan(history(*parts), hosts=HOSTS)
    assert plan.hosts["peak_before"][0] == pytest.approx(peak, abs=1e-4)
    assert plan.summary["unsafe"] == unsafe and plan.summary["data"]["step_minutes"] == 5


def test_advice_on_kinds_serves_a_plan_too(tmp_path):
    web = history((8, 5))
    usage = pd.concat([web, web.assign(vm_id="quiet", cpu_peak=0.01, host="b")])

    def planned(rows):
        (tmp_path / "advice.csv").write_text(f"target,vote\n{rows}\n")
        plan = protorail_jax.plan(usage, hosts=HOSTS, advice=tmp_path / "advice.csv")
        return list(plan.hosts["peak_before"][:2]), plan.summary["unsafe"]

    assert planned("idle,1\nmy batch jobs,1") == (pytest.approx([0.4, 0.01]), [])
    assert planned("idle,-1") == (pytest.approx([0.4, 0.01 + 1 - np.exp(-1)], abs=1e-4), [])
    assert planned("wbe,-1")[1] == ["unmatched_pin"]
