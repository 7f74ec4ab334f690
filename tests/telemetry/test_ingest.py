"""The `ingest` command."""

import json

import pandas as pd
import pytest

from protorail_jax.cli import main
from protorail_jax.telemetry.load import load
from protorail_jax.telemetry.options import DataOptions

NAMES = ["=cmd()|x", 'a,"b"\nc', "\x1b[2J[bold]", "007"]


def ingest(*flags):
    main.main(main.parse(["protorail", "ingest", *flags]))


@pytest.fixture
def source(tmp_path):
    times = pd.date_range("2025-03-04", periods=24, freq="5min")
    rows = [(name, time, tick / 12, name) for name in NAMES for tick, time in enumerate(times)]
    pd.DataFrame(rows, columns=["vm_id", "timestamp", "cpu_peak", "service"]).to_parquet(
        tmp_path / "raw.parquet"
    )
    return tmp_path / "raw.parquet"


@pytest.mark.parametrize("name", ["tidy.parquet", "tidy.csv"])
def test_the_saved_table_is_unclipped_and_loads_to_the_same_trace(source, name, capsys):
    out, audit = source.with_name(name), source.with_name("audit.json")
    ingest(f"--data={source}", f"--out={out}", f"--audit={audit}", "--default_vcpus=2")
    saved = pd.read_csv(out) if out.suffix == ".csv" else pd.read_parquet(out)
    assert saved.cpu_peak.tolist() == pytest.approx([tick / 12 for tick in range(24)] * 4)
    assert out.suffix != ".csv" or "'=cmd()|x" in set(saved.vm_id) & set(saved.service)
    trace = load(DataOptions(data=str(out)))[0]
    assert trace.digest() == load(DataOptions(data=str(source), default_vcpus=2))[0].digest()
    assert set(trace.vm_ids) == set(NAMES)
    printed = capsys.readouterr().out
    assert "96 rows, a sample every 5 min, to 8 hourly peaks" in printed
    assert "\x1b" not in printed
    assert json.loads(audit.read_text())["vm_hours_over_100"] == 4


def test_the_synthetic_fleet_is_still_called_synthetic_once_saved(tmp_path):
    ingest(f"--out={tmp_path / 'fleet.parquet'}", "--synthetic_vms=5", "--synthetic_days=2")
    assert load(DataOptions(data=str(tmp_path / "fleet.parquet")))[0].label == "synthetic fleet"


@pytest.mark.parametrize(
    ("out", "message"),
    [("raw.parquet", "would be lost"), ("old.txt", "must end in"), ("old.csv", "--default_vcpus")],
)
def test_a_failure_exits_2_and_loses_nothing(source, out, message, capsys):
    source.with_name("old.csv").write_text("kept")
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    with pytest.raises(SystemExit, match="2"):
        ingest(f"--data={source}", f"--out={source.with_name(out)}")
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in source.parent.iterdir()} == before
