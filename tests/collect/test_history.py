"""Which sample the estate keeps when runs overlap."""

import pandas as pd
import pytest

from protorail_jax.telemetry.collect.history import UsageStore

VMS = pd.DataFrame([{"vm_id": "web", "unique_id": "vm-1", "host": "a", "vcpus": 2, "memory_gb": 4}])
VMS["creation_mark"] = ""
COARSE = [(0, 120, 0.1)]  # the first minute, the length in minutes, and the usage
FINE = [(60, 30, 0.2), (90, 30, 0.3), (90, 5, 0.4), (95, 5, 0.5)]


@pytest.mark.parametrize("runs", [(COARSE, FINE), (FINE, COARSE), (COARSE + FINE, FINE, COARSE)])
def test_the_finer_sample_wins_in_any_order(tmp_path, runs):
    for number, run in enumerate(runs):
        samples = pd.DataFrame(run, columns=["minute", "sample_minutes", "cpu_peak"])
        history, draft = UsageStore(tmp_path / "usage", VMS), tmp_path / str(number)
        draft.mkdir()
        history.spool([samples.assign(unique_id="vm-1", seconds=60 * samples["minute"])], draft)
        history.merge(draft)
    rows = pd.read_parquet(tmp_path / "usage")
    assert list(rows["timestamp"].dt.strftime("%H:%M")) == ["00:00", "01:00", "01:30", "01:35"]
    assert list(rows["cpu_peak"]) == pytest.approx([0.1, 0.2, 0.4, 0.5])
    assert UsageStore(tmp_path / "usage", VMS).ends == {"vm-1": 100 * 60}
