"""experiments/headline.py: its tables by hand, and its command on a tiny synthetic fleet."""

import json
from pathlib import Path

import pandas as pd
import pytest

from protorail_jax.cli import main
from protorail_jax.experiment import Findings, Run
from protorail_jax.experiment.config import read_config
from protorail_jax.settings import RiskOptions, SiteOptions

pytestmark = pytest.mark.slow
CONFIG = Path(__file__).resolve().parents[2] / "experiments" / "headline.py"
PEAKS, FINE, PLANNED = "hourly, sticky spread, 1%", "fine, sticky spread, 1%", "fine, planned, 1%"


def test_the_tables_by_hand(tmp_path):
    # Hosts to power and to buy at a hot rate of 1%.
    needs = {
        PEAKS: {"protorail": (33, 38), "vpa": (30, 50), "krr": (32, 40)},
        FINE: {"protorail": (24, 30), "vpa": (27, 30), "krr": (28, 31)},
        PLANNED: {"protorail": (18, 18), "vpa": (20, 28), "history": (24, 24)},
    }

    def rows(more_hosts, hot, caution):
        table = pd.DataFrame(
            {
                "setting": setting,
                "policy": name,
                "hosts_mean": power + more_hosts,
                "hosts_peak": buy + more_hosts,
            }
            for setting, policies in needs.items()
            for name, (power, buy) in policies.items()
        )
        fixed = {
            "seed": 0,
            "fold": 0,
            "saved_cores": 0,
            "moved_per_day": 0,
            "severity_cores": 2,
            "risk": 0.01,
        }
        return table.assign(
            trace="t", host_hours=10_000, hot_host_hours=hot, caution=caution, pooled_floor=15, **fixed
        )

    # The rules' calibrated runs are too cautious, so they gain from hindsight.
    exact, careful = rows(0, 100, 1), rows(5, 10, 2)
    tables = {
        "results": careful.mask(exact["policy"] == "protorail", exact),
        "frontier": pd.concat([exact, careful, rows(-5, 900, 0.5)]),
        "hourly": exact.assign(hot=100, hosts=10_000),
    }
    read_config(CONFIG).report(Findings(Run(), None, tables, pd.DataFrame(), tmp_path, label="made up"))
    lost = [cell.strip() for cell in (tmp_path / "readme.md").read_text().splitlines()[4].split("|")[1:-1]]
    assert lost == [
        "t",
        PEAKS,
        "1.00%",
        "2.0",
        "15.0",
        "38.0",
        "40.0 krr",
        "+5.0%",
        "33.0",
        "30.0 vpa",
        "-10.0%",
    ]
    gains = pd.read_csv(tmp_path / "gains.csv", index_col="hosts").loc[:, "by_measuring":]
    assert list(gains.loc["to buy"]) == pytest.approx([0.25, 0.2, 0.25, 0.25])
    assert list(gains.loc["to power"]) == pytest.approx([0.1, 7 / 27, 0.1, 0.25])
    released = (
        "setting hosts_mean hosts_peak hot_rate best_rule rule_hosts fewer hot_low hot_high severity_cores"
    )
    assert list(pd.read_csv(tmp_path / "headline.csv"))[1:11] == released.split()


def test_the_study_begins_with_the_default():
    cells = read_config(CONFIG).cells
    first = cells(Run(trace="t"), None)[0]
    assert "default" in first.setting
    assert (first.job.site, first.job.risk.risk) == (SiteOptions(), RiskOptions().risk)


def test_across_traces_the_hourly_settings_are_back_tests_on_hourly_data(tmp_path):
    def run(config, out, *flags):
        small = ["--quick", "--synthetic_vms=40", "--synthetic_days=6", "--host_cores=32", "--policies=vpa"]
        words = [f"--config={config}", f"--out={tmp_path / out}", *small, *flags]
        main.main(main.parse(["protorail", "experiment", *words]))
        return pd.read_csv(tmp_path / out / "results.csv")

    (tmp_path / "traces.csv").write_text("name,data\nsynthetic,\n")
    results = run(CONFIG, "all", f"--traces={tmp_path / 'traces.csv'}").set_index("setting")
    plain = run(CONFIG.with_name("compare.py"), "plain", "--packer=spread", "--risk=0.01")
    for column in ("host_hours", "hot_host_hours", "pooled_floor"):
        assert list(results.loc[PEAKS, column]) == pytest.approx(list(plain[column]))
    assert results.loc[FINE, "pooled_floor"].max() < plain["pooled_floor"].min()
    assert json.loads((tmp_path / "all" / "config.json").read_text())["seeds"] == 2
