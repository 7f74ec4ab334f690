"""The tidy table to a Trace, against a plain pandas reference."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry import grid, sheets
from protorail_jax.telemetry.inventory import read_inventory
from protorail_jax.telemetry.load import load, to_table
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

MONDAY = pd.Timestamp("2025-01-06", tz="UTC")


def table(*rows, columns=("vm_id", "timestamp", "cpu_peak", "vcpus")):
    """Times are hours after Monday."""
    frame = pd.DataFrame(rows, columns=list(columns))
    return frame.assign(timestamp=MONDAY + pd.to_timedelta(frame.timestamp, unit="h"))


def read(frame, **flags):
    return load(DataOptions(**flags), frame)


ROW = st.tuples(
    st.sampled_from(["007", "7", "NA", "é", "a b", "z"]),
    st.integers(-300, 900).map(lambda ticks: ticks / 12),
    st.floats(0, 2, width=32),
    st.sampled_from([0.5, 1, 8]),
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(ROW, min_size=1, max_size=40), st.sampled_from([1, 3, 100]))
def test_rows_in_any_order_and_batches_become_hourly_peaks(rows, batch_rows):
    frame = table(*rows)
    frame["timestamp"] = frame.timestamp.dt.round("s")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sheets, "BATCH_ROWS", batch_rows)
        trace, audit = read(frame, step_minutes=60)
    expected = frame.assign(timestamp=frame.timestamp.dt.floor("h"), cpu_peak=frame.cpu_peak.clip(upper=1))
    expected = expected.groupby(["vm_id", "timestamp"], as_index=False).max()
    assert to_table(trace).to_numpy().tolist() == expected.to_numpy().tolist()
    assert (audit.rows, audit.vm_hours) == (len(frame), len(expected))
    assert not trace.fleet.cpu[~trace.fleet.live].any()
    assert not trace.fleet.vcpus[~trace.fleet.live].any()


def test_the_audit_counts_gaps_resizes_and_every_dropped_row():
    trace, audit = read(
        table(
            *[("steady", hour, 0.5, 2) for hour in range(30) if hour != 20],
            *[("gappy", hour, 1.5, 1 + (hour > 3)) for hour in (2, 3, 6, 21)],
            ("gappy", 4, None, 2),
            ("gappy", 5, 0.0, 0),
            ("gappy", None, 0.1, 2),
            (None, 7, 0.1, 2),
        )
    )
    assert trace.vm_ids == ("gappy", "steady")
    assert np.flatnonzero(trace.fleet.live[0]).tolist() == [2, 3, 6, 21]
    assert (trace.start, trace.fleet.first_hour_of_week) == (np.datetime64("2025-01-06T00"), 0)
    assert (audit.empty_hours, audit.missing_vm_hours, audit.vms_with_gaps) == (1, 20 - 4 - 1, 1)
    assert (audit.resized_vms, audit.short_vms, audit.vm_hours_over_100, audit.step_seconds) == (
        1,
        1,
        4,
        3600,
    )
    assert audit.mean_peak == pytest.approx((29 * 0.5 + 4) / 33)
    assert sorted(audit.dropped.values()) == [1, 1, 1, 1]
    assert audit.first_dropped["no usage value"] == "the table, row 34"
    assert any("3 of 36 rows could not be used" in warning for warning in audit.warnings)
    assert any("Memory is unknown" in warning for warning in audit.warnings)
    assert set(audit.warnings) < set(audit.lines())
    assert json.loads(json.dumps(audit.as_dict(), allow_nan=False))["vms"] == 2


def test_a_vm_keeps_its_latest_labels():
    rows = [("a", 5, 0.1, 1, "new", None), ("a", 0, 0.1, 1, "old", None), ("a", 9, 0.1, 1, "", None)]
    columns = ("vm_id", "timestamp", "cpu_peak", "vcpus", "service", "cluster")
    trace, _ = read(table(*rows, ("b", 0, 0.1, 1, None, "east"), columns=columns))
    assert (trace.services, trace.fleet.service.tolist()) == (("new",), [0, -1])
    assert (trace.clusters, trace.fleet.cluster.tolist()) == (("(none)", "east"), [0, 1])


def test_sizes_come_from_other_hours_then_the_inventory_then_the_default(tmp_path):
    inventory = tmp_path / "vms.csv"
    inventory.write_text(
        "My VMs\nName;NumCpu;MemoryGB;Service;Pinned VM\nown;64;1,5;db;yes\n007;3;512 MiB;;\n"
    )
    own = [("own", hour, 1, size) for hour, size in enumerate([None, 2, None, 4, None])]
    frame = table(*own, ("007", 0, 1.5, None), ("other", 0, 1, None))
    trace, audit = read(frame, inventory=str(inventory), default_vcpus=5, cpu_unit="cores")
    assert trace.fleet.vcpus.tolist() == [[3, 0, 0, 0, 0], [5, 0, 0, 0, 0], [2, 2, 2, 4, 4]]
    assert trace.fleet.cpu[:, 0].tolist() == pytest.approx([0.5, 0.2, 0.5])
    assert trace.fleet.memory_gb[:, 0].tolist() == [0.5, 0, 1.5]
    assert (trace.services, trace.fleet.service.tolist()) == (("db",), [-1, -1, 0])
    assert "does not list 1 of 3 VMs, such as 'other'" in audit.warnings[0]
    listed = read_inventory(inventory)
    assert listed[["vm_id", "vcpus", "pinned_vm"]].to_numpy().tolist() == [
        ["own", "64", "yes"],
        ["007", "3", ""],
    ]
    with pytest.raises(InputError, match=r"1 of 3 VMs, such as 'other'.*--default_vcpus"):
        read(frame, inventory=str(inventory))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vm_id,vcpus\na,1\na,2\n", "lists 'a' twice"),
        ("server,vcpus\na,1\n", "no column is named vm_id"),
        ("vm_id,vcpus\na,many\n", "line 2, column 'vcpus': 'many' is not a number"),
        ("vm_id,vcpus\n", "lists no VM"),
    ],
)
def test_a_bad_inventory_is_explained(tmp_path, text, message):
    (tmp_path / "vms.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(table(("a", 0, 0.5, 1)), inventory=str(tmp_path / "vms.csv"))


@pytest.mark.parametrize(
    "recast",
    [
        lambda frame: frame.astype(object),
        lambda frame: frame.astype(str),
        lambda frame: frame.astype({"vm_id": "category", "vcpus": "Int8"}),
        lambda frame: frame.astype({"vm_id": float}),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.set_index(["vm_id", "timestamp"]),
        lambda frame: frame.assign(timestamp=frame.timestamp.dt.tz_convert("Asia/Kolkata")),
        lambda frame: frame.assign(timestamp=frame.timestamp.dt.tz_localize(None)),
        lambda frame: frame.assign(service=None, memory_gb=None, cluster=np.nan, note=[[1], [2], [3]]),
    ],
)
def test_the_types_of_a_frame_or_a_parquet_file_do_not_matter(recast, tmp_path):
    frame = table((1, 0, 0.25, 2), (1, 1, 0.5, 2), (20, 1, 0.75, 4))
    recast(frame).to_parquet(tmp_path / "fleet.parquet")
    assert read(recast(frame))[0].digest() == read(frame)[0].digest()
    assert load(DataOptions(data=str(tmp_path / "fleet.parquet")))[0].digest() == read(frame)[0].digest()


def test_the_synthetic_fleet_survives_the_table_and_is_cut_like_any_data():
    small = {"synthetic_vms": 40, "synthetic_days": 3}
    trace, audit = load(DataOptions(**small))
    assert trace.synthetic and audit.synthetic
    assert trace.digest() == synthetic_trace(40, 3).digest() == read(to_table(trace))[0].digest()
    part = {"since": str(trace.timestamps(5)), "until": str(trace.timestamps(30)), "vm_share": 0.5}
    cut, audit = load(DataOptions(**small, **part))
    assert cut.digest() == read(to_table(trace), **part)[0].digest()
    assert cut.fleet.cpu.shape[1] == 26 and 10 < len(cut.vm_ids) < 30
    assert audit.rows + sum(audit.dropped.values()) == trace.fleet.live.sum()


def test_a_stray_timestamp_is_refused_before_the_rest_is_read(monkeypatch):
    monkeypatch.setattr(sheets, "BATCH_ROWS", 2)
    frame = table(("a", 0, 0.5, 1), ("b", -400_000, 0.5, 1), ("c", 0, -1, 1))
    with pytest.raises(InputError, match=r"from 1979-05-21 08:00 \(VM 'b'\).*--since"):
        read(frame)
    assert read(frame[:2], since="2025-01-01")[0].vm_ids == ("a",)


def test_too_many_vm_hours_are_refused(monkeypatch):
    monkeypatch.setattr(grid, "MAX_VM_HOURS", 199)
    with pytest.raises(InputError, match=r"2 VMs over 100 hours.*--vm_share"):
        read(table(("a", 0, 0.5, 1), ("b", 99, 0.5, 1)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"until": "soon"}, "--until=soon is not a clear time"),
        ({"until": "2024"}, "--until=2024 is not a clear time"),
        ({"until": "2020-01-01"}, r"every row was dropped \(1: after --until\)"),
        ({"since": "2025-02-01", "until": "2025-01-01"}, "is after --until"),
        ({"timezone": "Mars/Olympus"}, "--timezone=Mars/Olympus is unknown"),
        ({"columns": ("cpu",)}, "must be OURS=YOURS"),
        ({"columns": ("cpu_peak=load",)}, "--columns names 'load'"),
    ],
)
def test_a_bad_flag_is_explained(flags, message):
    with pytest.raises(InputError, match=message):
        read(table(("a", 0, 0.5, 1)), **flags)


def test_the_real_trace_loads_as_pandas_reads_it(real_data):
    path = real_data / "bitbrains_faststorage.parquet"
    trace, audit = load(DataOptions(data=str(path)))
    expected = pd.read_parquet(path).sort_values(["vm_id", "timestamp"])
    np.testing.assert_array_equal(trace.fleet.cpu[trace.fleet.live], expected.cpu_peak.clip(upper=1))
    np.testing.assert_array_equal(trace.fleet.vcpus[trace.fleet.live], expected.vcpus)
    assert audit.highest_peak == expected.cpu_peak.max() > 1
