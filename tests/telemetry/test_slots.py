"""Usage within the hour, against a plain loop."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protorail_jax.cli import main
from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import sheets, slots
from protorail_jax.telemetry.load import load, to_table
from protorail_jax.telemetry.options import STEPS, DataOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

MONDAY = pd.Timestamp("2025-01-06", tz="UTC")
SMALL = {"synthetic_vms": 40, "synthetic_days": 2}


def table(rows):
    """Times are minutes after Monday."""
    frame = pd.DataFrame(rows, columns=["vm_id", "timestamp", "cpu_peak", "vcpus"])
    return frame.assign(timestamp=MONDAY + pd.to_timedelta(frame.timestamp, unit="min"))


ROW = st.tuples(
    st.sampled_from("zab"), st.integers(-70, 200), st.floats(0, 5, width=16), st.sampled_from([3, 4])
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(ROW, min_size=1, max_size=60), st.sampled_from(STEPS[:-1]), st.booleans())
def test_a_slot_holds_its_largest_sample_or_the_one_before(rows, step, on_disk):
    with pytest.MonkeyPatch.context() as patch:
        if on_disk:
            patch.setattr(slots, "_CELLS_IN_MEMORY", 0)
            for module in (slots, sheets):
                patch.setattr(module, "BATCH_ROWS", 7)
        trace, _ = load(DataOptions(step_minutes=step, cpu_unit="cores"), table(rows))
    fleet, first_hour = trace.fleet, min(row[1] for row in rows) // 60
    expected = np.zeros((*fleet.cpu.shape, 60 // step))
    for vm, hour in np.argwhere(fleet.live):
        mine = [row for row in rows if (row[0], row[1] // 60) == (trace.vm_ids[vm], first_hour + hour)]
        sampled = sorted(row[1] % 60 // step for row in mine)
        for slot in range(60 // step):
            source = max((each for each in sampled if each <= slot), default=sampled[0])
            cores = max(row[2] for row in mine if row[1] % 60 // step == source)
            expected[vm, hour, slot] = min(1, cores / max(row[3] for row in mine))
    np.testing.assert_allclose(fleet.fine_cpu, expected, rtol=1e-6)
    np.testing.assert_array_equal(fleet.fine_cpu.max(axis=-1), fleet.cpu)
    assert fleet.fine_cpu.dtype == np.float32
    assert load(DataOptions(step_minutes=step), to_table(trace))[0].digest() == trace.digest()


@pytest.mark.parametrize("name", ["fine.parquet", "fine.csv"])
def test_the_synthetic_fleet_keeps_its_hours_and_survives_ingest(tmp_path, name):
    flags = [f"--{flag}={value}" for flag, value in SMALL.items()]
    main.main(main.parse(["protorail", "ingest", *flags, "--step_minutes=5", f"--out={tmp_path / name}"]))
    for step in (5, 12, 60):
        saved = load(DataOptions(data=str(tmp_path / name), step_minutes=step))[0]
        assert saved.digest() == load(DataOptions(**SMALL, step_minutes=step))[0].digest()
        np.testing.assert_array_equal(saved.fleet.cpu, synthetic_trace(40, 2).fleet.cpu)
    assert saved.fleet.fine_cpu is None


def test_fine_samples_are_cut_with_the_rest():
    whole = load(DataOptions(**SMALL, step_minutes=5))[0]
    part = load(DataOptions(**SMALL, step_minutes=5, vm_share=0.5, until=str(whole.timestamps(9))))[0]
    chosen = whole.fleet.select(np.flatnonzero(np.isin(whole.vm_ids, part.vm_ids))).before(10)
    assert chosen.fine_cpu.shape == (len(part.vm_ids), 10, 12)
    np.testing.assert_array_equal(part.fleet.fine_cpu, chosen.fine_cpu)


@pytest.mark.parametrize(("every", "per_hour"), [(1, 12), (5, 12), (15, 4), (60, None), (120, None)])
def test_the_finest_step_is_that_of_the_data(every, per_hour):
    frame = table([("a", minute, 0.5, 1) for minute in range(0, 600, every)])
    trace, audit = load(DataOptions(), frame)
    assert per_hour == (None if trace.fleet.fine_cpu is None else trace.fleet.fine_cpu.shape[-1])
    assert audit.overstated is None


def test_the_audit_says_how_much_peaks_that_never_meet_overstate():
    rows = [
        (vm, minute, 0.6 if minute % 60 == at else 0.2, 2)
        for vm, at in (("a", 0), ("b", 30))
        for minute in range(0, 180, 5)
    ]
    audit = load(DataOptions(step_minutes=60), table(rows))[1]
    assert "hourly peaks overstate the load at 5 minutes by 50%" in audit.overstated  # 1.2 against 0.8
    assert audit.overstated in audit.lines()
    assert "by 0%" in load(DataOptions(step_minutes=30), table(rows))[1].overstated
    assert load(DataOptions(), table(rows))[1].overstated is None
    many = [(f"{vm}{copy}", *rest) for copy in range(150) for vm, *rest in rows]
    assert "on 75 VMs" in load(DataOptions(step_minutes=60), table(many))[1].overstated


def test_the_step_must_divide_the_hour():
    with pytest.raises(InputError, match="--step_minutes=7 must divide the hour"):
        DataOptions(step_minutes=7)
