"""Each publisher's and product's layout, on small files built to its description."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.load import load_hourly
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.tidy import to_frame


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


def read(data, *columns, **flags):
    """Rows of the id, the UTC hour, the peak and these columns."""
    hourly, audit = load_hourly(DataOptions(data=str(data), step_minutes=60, **flags))
    table = to_frame(hourly)
    table = table.assign(timestamp=table.timestamp.dt.hour, cpu_peak=table.cpu_peak.astype(float).round(6))
    return table[["vm_id", "timestamp", "cpu_peak", *columns]].to_numpy().tolist(), audit


GWA = [
    *(
        "CPU cores",
        "CPU usage [MHZ]",
        "CPU usage [%]",
        "Memory capacity provisioned [KB]",
        "Memory usage [KB]",
    ),
    *("Network received throughput [KB/s]", "Network transmitted throughput [KB/s]"),
]


def bitbrains(*rows):
    lines = [
        ["Timestamp [ms]", *GWA],
        *([seconds, cores, 9, usage, "8.388608E6", 2**21, 1, 2] for seconds, cores, usage in rows),
    ]
    return "".join(";\t".join(map(str, line)) + "\r\n" for line in lines)


def test_bitbrains_as_a_folder_or_a_zip(write, tmp_path):
    write("all/rnd/2013-7/1.csv", bitbrains((1375311600, 2, 10), (1375311900, 2, 150.5)))
    write("all/rnd/2013-8/1.csv", bitbrains((1375315200, 4, 20), (1375318800, 0, 0)))
    expected = [["1", 23, 1.505, 2, 8, 0.25, 3], ["1", 0, 0.2, 4, 8, 0.25, 3]]
    for data in (tmp_path / "all", shutil.make_archive(str(tmp_path / "rnd"), "zip", tmp_path / "all")):
        rows, audit = read(data, "vcpus", "memory_gb", "mem_peak", "net_kbps")
        assert (rows, audit.dropped) == (expected, {"0 vCPUs, so not running": 1})
    write("all/fastStorage/2013-8/1.csv", bitbrains((1375315200, 4, 30)))
    assert [row[0] for row in read(tmp_path / "all")[0]] == ["fastStorage/1", "rnd/1", "rnd/1"]


def test_materna(write):
    lines = [["Timestamp", *GWA], ["05.11.2015 13:55:00", 2, 88, "1,84", 8388608, "1048576", "0", "1,5"]]
    path = write("01.csv", "".join(";".join(f'"{cell}"' for cell in line) + "\n" for line in lines))
    assert read(path, "vcpus", "mem_peak", "net_kbps")[0] == [["01", 13, 0.0184, 2, 0.125, 1.5]]


def test_native_bitbrains_files_match_the_published_hourly_peaks(real_data):
    ours = to_frame(
        load_hourly(DataOptions(data=str(real_data / "native" / "bitbrains"), step_minutes=60))[0]
    )
    ours["vm_id"] = "fs-" + ours.vm_id.str.zfill(4)
    theirs = pd.read_parquet(real_data / "bitbrains_faststorage.parquet")
    last = ours.groupby("vm_id").timestamp.max()  # some files are cut within their last hour
    theirs = theirs[theirs.vm_id.isin(last.index)]
    ours, theirs = (
        table[table.timestamp < table.vm_id.map(last)].sort_values(["vm_id", "timestamp"])
        for table in (ours, theirs)
    )
    assert len(ours) > 2000
    for column in ("vm_id", "timestamp", "cpu_peak", "vcpus", "memory_gb"):
        np.testing.assert_array_equal(ours[column], theirs[column])


def test_azure_public_dataset(write, tmp_path):
    small, large = "a+/=" * 16, "b+/=" * 16
    sizes = write(
        "azure/vmtable.csv.gz",
        gzip.compress(
            f"{small},sub+1,dep,0,900,99.5,3.4,10.1,Delay-insensitive,1,0.75\n"
            f"{large},sub+2,dep,0,900,99.5,3.4,10.1,Unknown,>24,>64\n".encode()
        ),
    )
    # These seconds could pass for a spreadsheet's days.
    readings = f"39600,{small},1,20,5\n39900,{small},1,35.5,5\n43200,{large},1,90,5\n"
    path = write("azure/vm_cpu_readings-file-4-of-195.csv.gz", gzip.compress(readings.encode()))
    write("azure/deployments.csv", "dep,2\n")
    expected = [[small, 11, 0.355, 1, 0.75, "sub+1"], [large, 12, 0.9, 30, 70, "sub+2"]]
    assert read(path, "vcpus", "memory_gb", "service", inventory=sizes)[0] == expected
    rows, audit = read(tmp_path / "azure", "vcpus", "memory_gb", "service")
    assert rows == expected
    assert "deployments.csv" in audit.warnings[0]


def azure_metric(group, vm, metric="Percentage CPU", **values):
    resource = f"/subscriptions/s/resourceGroups/{group}/providers/Microsoft.Compute/virtualMachines/{vm}"
    points = [{"timeStamp": "2025-03-04T10:00:00Z", **values}, {"timeStamp": "2025-03-04T11:00:00+00:00"}]
    return {
        "id": f"{resource}/providers/Microsoft.Insights/metrics/{metric}",
        "name": {"value": metric},
        "timeseries": [{"metadatavalues": [], "data": points}],
        "errorCode": "Success",
    }


@pytest.mark.parametrize(
    "save",
    [
        lambda answers: json.dumps(answers).encode("utf-16"),
        lambda answers: json.dumps({"values": answers}),
        lambda answers: "\n".join(json.dumps(answer, indent=2) for answer in answers),
    ],
)
def test_azure_monitor(write, save):
    answers = [
        {
            "value": [
                azure_metric("Shop", "db", maximum=80, average=5),
                azure_metric("Shop", "db", "Disk", maximum=9e9),
            ]
        },
        {"value": [azure_metric("SHOP", "web", average=12.5)]},
        {"value": [azure_metric("test", "web", maximum=1)]},
    ]
    rows, audit = read(write("metrics.json", save(answers)), "service", default_vcpus=2)
    assert rows == [["db", 10, 0.8, "shop"], ["shop/web", 10, 0.125, "shop"], ["test/web", 10, 0.01, "test"]]
    assert audit.dropped == {"no usage value": 3}
    assert "coarse_samples" in audit.as_dict()["unsafe"]  # one VM has only hourly averages


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"error": {"message": "token expired"}}', "an error from Azure: 'token expired'"),
        ('{"value": [\n{"timeseries": 1}]}', "not laid out as Azure Monitor answers"),
        ('{"value": [\n', "line 1: this is not valid JSON"),
        ('{"other": 1}', "not Azure Monitor's answer"),
    ],
)
def test_other_json_is_explained(write, text, message):
    with pytest.raises(InputError, match=message):
        read(write("metrics.json", text))


def test_vsphere(write):
    lines = [
        ["Value", "Timestamp", "MetricId", "Unit", "Entity", "EntityId", "IntervalSecs", "Instance"],
        ["0.85", "1/17/2017 2:30:00 PM", "cpu.usage.average", "%", "web", "VirtualMachine-vm-1", 7200, ""],
        ["2.5", "1/17/2017 4:30:00 PM", "cpu.usage.average", "%", "web", "VirtualMachine-vm-1", 7200, ""],
        ["99", "1/17/2017 2:30:00 PM", "cpu.usage.average", "%", "web", "VirtualMachine-vm-1", 7200, "0"],
        [
            "2200",
            "1/17/2017 2:30:00 PM",
            "cpu.usagemhz.average",
            "MHz",
            "web",
            "VirtualMachine-vm-1",
            7200,
            "",
        ],
        ["50", "1/17/2017 2:30:00 PM", "cpu.usage.average", "%", "esx", "HostSystem-host-9", 7200, ""],
    ]
    text = "#TYPE FloatSampleImpl\n" + "".join(
        ",".join(f'"{cell}"' for cell in line) + "\n" for line in lines
    )
    path, sizes = write("stats.csv", text), write("vms.csv", '#TYPE VM\n"Name","NumCpu"\n"web","4"\n')
    with pytest.raises(InputError, match=r"line 3.*--timezone"):
        read(path, inventory=sizes)
    rows, audit = read(path, "vcpus", inventory=sizes, timezone="America/New_York")
    assert rows == [["web", 19, 0.0085, 4], ["web", 21, 0.025, 4]]
    assert sum(audit.dropped.values()) == 3
    assert "Samples are 2 h apart" in audit.warnings[0]


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        (
            '\ufeff"Time","007","web"\n2025-03-04 10:00:00,25%,\n2025-03-04 11:00:00,50%,1.5%\n',
            {"timezone": "UTC"},
        ),
        ("sep=;\nTime;007;web\n1741082400000;25;null\n1741086000000;50;1,5\n", {"cpu_unit": "percent"}),
        (
            'Time,007,"{domain=""web""}"\n1741082400,0.25,\n1741086000,0.5,0.015\nTotal,1,1',
            {"cpu_unit": "share"},
        ),
        (
            "Series;Time;Value\n007;1741082400;25\n007;1741086000;50\nweb;1741086000;1.5\n",
            {"cpu_unit": "percent"},
        ),
    ],
)
def test_grafana_wide_and_long(write, text, needs):
    path = write("panel.csv", text)
    with pytest.raises(InputError, match=f"--{next(iter(needs))}"):
        read(path, default_vcpus=1)
    assert read(path, default_vcpus=1, **needs)[0] == [
        ["007", 10, 0.25],
        ["007", 11, 0.5],
        ["web", 11, 0.015],
    ]


def test_an_unknown_long_table_needs_a_mapping_and_never_passes_for_a_wide_one(write):
    path = write("load.csv", "Server,Time,CPU percentile,Size\nweb,2025-03-04T10:00Z,0.5,2\n")
    with pytest.raises(InputError, match="--columns=vm_id=NAME,cpu_peak=NAME"):
        read(path, cpu_unit="cores", default_vcpus=1)
    columns = ("vm_id=server", "cpu_peak=CPU percentile", "vcpus=Size")
    with pytest.raises(InputError, match="has no unit; pass --cpu_unit"):
        load_hourly(DataOptions(data=path, columns=columns))
    hourly, _ = load_hourly(DataOptions(data=path, columns=columns, cpu_unit="cores"))
    assert (hourly.vm_ids, hourly.measures["cpu_peak"].tolist()) == (["web"], [[0.25]])
