"""What keeps a run safe when nobody reads its output."""

import dataclasses
import gzip
import json

import numpy as np
import pandas as pd
import pytest

import protorail_jax as pr
from protorail_jax.evaluation.restarts import at_restarts
from protorail_jax.rates import inputs
from protorail_jax.settings import SiteOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HOUR = pd.Timedelta(hours=1)


def before(table, hours):
    return table[table["timestamp"] <= table["timestamp"].max() - hours * HOUR]


@pytest.mark.parametrize(("period", "quantile"), [(1, 0.25), (24, 0.5)])
def test_no_rate_is_under_sustained_use_and_a_vm_at_its_cap_is_named(period, quantile, table, variant):
    model = variant(site=SiteOptions(period_hours=period))
    reckless = dataclasses.replace(model, caution=model.caution._replace(value=0.01, least=0.01))
    table = table.assign(cpu_peak=table["cpu_peak"].mask(table["vm_id"] == "vm-05", 0.98))
    table.loc[(table["vm_id"] == "vm-07") & (table["timestamp"] == table["timestamp"].max()), "vcpus"] = 6
    with pytest.warns(match="Possibly starved .* 1 VM .*'vm-05'"):
        rates = pr.recommend(table, reckless).set_index("vm_id")
    day = table.drop(before(table, 24).index).assign(cores=lambda rows: rows["cpu_peak"] * rows["vcpus"])
    held = day.groupby("vm_id")["cores"].agg(np.quantile, quantile + 1e-6, method="inverted_cdf")
    ordinary = rates.drop(["vm-00", "vm-05"])
    np.testing.assert_allclose(ordinary["reserved_cores"], held[ordinary.index], atol=1e-4)
    assert set(ordinary["guardrail"]) == {"sustained_use"}
    assert tuple(rates.loc["vm-05", ["rate", "guardrail"]]) == (1, "at_cap")


def test_a_retry_changes_nothing_and_an_early_run_takes_part_of_a_step(table, variant, tmp_path):
    model, out = variant(site=SiteOptions(period_hours=24)), tmp_path / "rates.csv"
    pr.recommend(before(table, 36), model, min_rate=0.9, out=out)
    day = pr.recommend(before(table, 12), model, previous=out, out=out).set_index("vm_id")["rate"]
    written = out.read_bytes()
    pr.recommend(before(table, 12), model, previous=out, out=out)
    assert out.read_bytes() == written and day["vm-01"] == 0.72
    later = pr.recommend(table, model, previous=out).set_index("vm_id")["rate"]
    assert later["vm-01"] == pytest.approx(0.72 * 0.8**0.5, abs=1e-6)


@pytest.mark.parametrize("name", ["rates.csv", "rates.json"])
def test_a_previous_file_is_refused_wherever_it_is_cut(name, table, model, tmp_path):
    pr.recommend(table, model, out=(path := tmp_path / name))
    whole = path.read_bytes().rstrip()
    last_line = whole.rindex(b"\n", 0, -5)
    for size in (*range(last_line, len(whole), 17), last_line + 1, len(whole) - 1, len(whole) // 3):
        path.write_bytes(whole[:size])
        with pytest.raises(pr.InputError, match="cut short"):
            inputs.previous_of(str(path))


def test_a_stray_row_is_named_and_costs_no_vm_its_rate(table, model):
    stray = table[-1:].assign(timestamp=pd.Timestamp("2025-03-20T03:10Z"), vm_id="vm-04")
    with pytest.warns(match="'vm-04' has a row at 2025-03-20T03:00Z"):
        rates = pr.recommend(pd.concat([table, stray]), model)
    pd.testing.assert_frame_equal(rates, pr.recommend(table, model))


@pytest.mark.parametrize("later", [(1, 200), range(200, 224)])
def test_several_stray_rows_cost_no_vm_its_rate(later, table, model):
    last = table["timestamp"].max()
    rows = [table[-1:].assign(timestamp=last + hours * HOUR, vm_id="vm-04") for hours in later]
    with pytest.warns(match="Stray rows: .*'vm-04'"):
        rates = pr.recommend(pd.concat([table, *rows]), model)
    assert rates["vm_id"].tolist() == pr.recommend(table, model)["vm_id"].tolist()


def gauges(path):
    lines = (line.rsplit(" ", 1) for line in path.read_text().splitlines() if not line.startswith("#"))
    return {name.removeprefix("protorail_"): float(value) for name, value in lines}


@pytest.mark.parametrize(
    "cause", [None, "stale_data", "stale_model", "drift", "unmatched_pin", "missing_vms", "blown_budget"]
)
def test_strict_withholds_everything_but_the_metrics(cause, fresh, recent, model, protorail, tmp_path):
    data = {
        "stale_data": before(fresh, 3),
        "drift": fresh.assign(cpu_peak=fresh["cpu_peak"] / 2),
        "missing_vms": fresh[fresh["vm_id"] > "vm-02"].query("vm_id != 'vm-08'"),
    }
    data.get(cause, fresh).to_parquet(tmp_path / "fleet.parquet")
    used = model if cause == "stale_model" else recent
    pr.save_checkpoint(used, tmp_path / "checkpoint")
    pr.recommend(before(fresh, 24), used, out=tmp_path / "previous.csv")
    flags = {
        **{name: tmp_path / file for name, file in [("data", "fleet.parquet"), ("previous", "previous.csv")]},
        **{"checkpoint": tmp_path, "out": tmp_path / "out" / "cpu.yaml", "metrics": tmp_path / "run.prom"},
        **{"format": "kubevirt", "pinned": "dbb" if cause == "unmatched_pin" else "db", "host_hours": 720},
        "allow": "platform_terms",
        "hot_host_hours": 600 if cause == "blown_budget" else 2,
    }
    status, _, error = protorail("recommend", strict=True, **flags)
    raised = {name for name, value in gauges(flags["metrics"]).items() if name.startswith("unsafe") and value}
    raised.remove('unsafe{cause="platform_terms"}')
    assert (status, (tmp_path / "out").exists()) == ((3, False) if cause else (0, True))
    assert raised == ({f'unsafe{{cause="{cause}"}}'} if cause else set())
    assert gauges(flags["metrics"])["withheld"] == bool(cause)
    if cause == "blown_budget":
        assert "83.3%, against a budget of 0.1%" in error
        status, _, error = protorail("recommend", **flags)
        assert status == 3 and "warning: Blown budget" in error


def test_a_name_gets_the_form_that_it_promises(table, model, tmp_path):
    readers = {
        "r.json": lambda path: pd.DataFrame(json.loads(path.read_text())["vms"]),
        "r.parquet": pd.read_parquet,
        "r.XLSX": pd.read_excel,
        "r.csv.gz": lambda path: pd.read_csv(gzip.open(path)),  # noqa: SIM115
    }
    table = table.replace({"vm_id": {"vm-01": "=1+1"}})
    for name, read in readers.items():
        rates = pr.recommend(table, model, out=tmp_path / name).set_index("vm_id")["rate"]
        assert read(tmp_path / name)["rate"].tolist() == rates.tolist()
        assert inputs.previous_of(str(tmp_path / name)).rate.to_dict() == rates.to_dict()
    with pytest.warns(match="cpu.yaml holds csv output"):
        pr.recommend(table, model, out=tmp_path / "cpu.yaml")
    for name, form in [("r.csv.zst", "csv"), ("r.json.gz", "csv"), ("r.parquet", "kubernetes")]:
        with pytest.raises(pr.InputError, match="cannot hold"):
            pr.recommend(table, model, format=form, out=tmp_path / name)


class Clock(pr.Policy):
    """A rate that tells when it was decided."""

    def forecast(self, state, fleet, hours, task):
        return pr.Forecast(0.0, hours[:, None] / 1000)


def test_in_the_backtest_a_vm_can_keep_its_rate_until_it_restarts(trace):
    hours, task = np.arange(96, 192), pr.Task(SiteOptions(restart_days=2))
    rates = at_restarts(
        lambda span: Clock().forecast(None, trace.fleet, span, task), trace.fleet, hours, task.site
    )
    decided = np.rint(1000 * rates.margin)
    steady = decided[:, trace.fleet.live.all(axis=1)]
    age = hours[:, None] - steady
    assert (age.min(), age.max()) == (0, 47) and set(np.diff(steady, axis=0).ravel()) == {0, 48}
    assert len(set(steady[0])) == steady.shape[1]  # they take turns
    assert decided[-10, 0] == 182  # vm-00 starts then
