"""Operators' exports, on small files built to each product's layout, saved in the usual ways."""

import gzip
import json

import openpyxl
import pandas as pd
import pytest

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.inventory import read_hosts, read_inventory
from protorail_jax.telemetry.load import load, to_table
from protorail_jax.telemetry.options import DataOptions

TEN, ELEVEN = "2026-03-16T10:00:00+00:00", "2026-03-16T11:00:00+00:00"


@pytest.fixture(params=["utf-8", "utf-8-sig", "utf-16", "cp1252", "gzip"])
def write(request, tmp_path):
    def write(name, content):
        text = (content if isinstance(content, str) else json.dumps(content, indent=1)).replace("\n", "\r\n")
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        zipped = request.param == "gzip"
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if zipped else text.encode(request.param))
        return str(tmp_path / name)

    return write


def read(data, *columns, **flags):
    trace, audit = load(DataOptions(data=str(data), **({"default_vcpus": 2} | flags)))
    table = to_table(trace)
    table = table.assign(timestamp=table.timestamp.dt.hour, cpu_peak=table.cpu_peak.astype(float).round(6))
    return table[["vm_id", "timestamp", "cpu_peak", *columns]].to_numpy().tolist(), audit


V_INFO = pd.DataFrame(
    [
        ("büro", "poweredOn", "False", 2, 4096, "blue", "esx1", "vm-1"),
        ("twin", "poweredOn", "False", 4, 512, "blue", "esx1", "vm-2"),
        ("twin", "poweredOff", "False", 8, 16384, "blue", "esx2", "vm-3"),
        ("new name", "poweredOn", "False", 1, 1024, "blue", "esx2", "vm-4"),
        ("golden", "poweredOff", "True", 1, 1024, "blue", "esx2", "vm-5"),
    ],
    columns=["VM", "Powerstate", "Template", "CPUs", "Memory", "Cluster", "Host", "VM ID"],
)
V_HOST = pd.DataFrame(
    [
        ("esx1", "blue", "False", 2600, "True", 2, 32, 524288),
        ("esx2", "blue", "True", 2100, "False", 1, 8, 65536),
    ],
    columns=["Host", "Cluster", "in Maintenance Mode", "Speed", "HT Active", "# CPU", "# Cores", "# Memory"],
)
TABS = {"vCPU": V_INFO.drop(columns="Memory"), "vInfo": V_INFO, "vHost": V_HOST}
STATS = "Value,Timestamp,MetricId,Entity,EntityId\n" + "".join(
    f"50,{TEN},cpu.usage.average,{name},VirtualMachine-vm-{number}\n"
    for name, number in (("büro", 1), ("twin", 3), ("old name", 4))
)


@pytest.mark.parametrize("form", ["workbook", ",", ";"])
def test_rvtools_joins_by_vcenters_id_and_lists_the_hosts(write, tmp_path, form):
    export = tmp_path / "export"
    if form == "workbook":
        book = openpyxl.Workbook()
        for title, tab in TABS.items():
            page = book.create_sheet(title)
            for row in (list(tab), *tab.to_numpy().tolist()):
                page.append(row)
        book.save(export)
    else:
        for title, tab in TABS.items():
            grouped = tab.map(
                lambda cell: (
                    f"{cell:,}".replace(",", "," if form == "," else ".") if isinstance(cell, int) else cell
                )
            )
            write(f"export/RVTools_tab{title}.csv", grouped.to_csv(index=False, sep=form))
    stats = write("stats.csv", STATS)
    assert [
        [name, *rest]
        for name, _, _, *rest in read(stats, "vcpus", "memory_gb", "host", inventory=str(export))[0]
    ] == [
        ["büro", 2, 4, "esx1"],
        ["old name", 1, 1, "esx2"],
        ["twin", 8, 16, "esx2"],
    ]
    listed = read_inventory(export, trace=load(DataOptions(data=stats, inventory=str(export)))[0])
    assert listed.vm_id.tolist() == ["büro", "twin (VirtualMachine-vm-2)", "twin", "old name"]
    assert listed.memory_gb.astype(float).tolist() == [4, 0.5, 16, 1]
    hosts = read_hosts(export)[["host", "cluster", "cores", "memory_gb", "threads_per_core", "maintenance"]]
    assert hosts.to_numpy().tolist() == [
        ["esx1", "blue", "32", "512", "2", "no"],
        ["esx2", "blue", "8", "64", "1", "yes"],
    ]


ARIA = """"Name","Interval Breakdown","VM|CPU|Demand (MHz)|Avg","VM|CPU|Ready (%)|Max"
"a","1:00 PM 16 March 2026","500.0","0.3"
"a","2:00 PM 16 March 2026","1,000.0","0.3"
"""


def test_aria_needs_a_clock_speed_for_mhz_only(write):
    path, columns = (
        write("aria.csv", ARIA),
        ("vm_id=Name", "timestamp=Interval Breakdown", "cpu_peak=VM|CPU|Demand (MHz)|Avg"),
    )
    for flags in ({}, {"columns": columns}):
        with pytest.raises(InputError, match=r"'VM\|CPU\|Demand \(MHz\)\|Avg'.*--core_mhz"):
            read(path, timezone="UTC", **flags)
        assert read(path, timezone="UTC", core_mhz=2500, **flags)[0] == [["a", 13, 0.1], ["a", 14, 0.2]]
    assert read(write("aria.csv", ARIA.replace("Ready", "Usage")), timezone="UTC")[0][0] == ["a", 13, 0.003]


def test_separators_inside_quotes_separate_nothing(write):
    with pytest.raises(InputError, match=r"it has 'Who', 'a\|b\|c\|d'"):
        read(write("odd.csv", '"Who","a|b|c|d"\n"x","1"\n'))
    with pytest.raises(InputError, match="the separators stand inside quotes"):
        read(write("odd.csv", f'"vm_id,timestamp,cpu_peak"\n"a,{TEN},1"\n'))


@pytest.mark.parametrize("header", ["timestamp,value", "Time,cpu_used_perc", "timestamp,cpu_peak"])
def test_a_file_for_each_vm(write, tmp_path, header):
    for name, time, value in (("mon/a", TEN, 15), ("tue/a", ELEVEN, 25), ("mon/b", TEN, 45)):
        write(f"cpu/{name}.csv", f"{header}\n{time},{value}\n")
    assert read(tmp_path / "cpu", cpu_unit="percent")[0] == [
        ["a", 10, 0.15],
        ["a", 11, 0.25],
        ["b", 10, 0.45],
    ]


def test_files_with_one_unknown_column_are_not_merged(write, tmp_path):
    for name, minute, value in (("a", "01", 15), ("b", "02", 45)):
        write(f"cpu/{name}.csv", f"Time,Auslastung\n2026-03-16T10:{minute}Z,{value}%\n")
    assert read(tmp_path / "cpu")[0] == [["a/Auslastung", 10, 0.15], ["b/Auslastung", 10, 0.45]]


def result(label, values, status="Complete"):
    return {
        "Id": "m1",
        "Label": label,
        "Timestamps": [ELEVEN, TEN][: len(values)],
        "Values": values,
        "StatusCode": status,
    }


def test_cloudwatch(write, tmp_path):
    results = [
        result("i-0ab CPUUtilization", [20, 10.5]),
        result("i-0ab NetworkIn", [9e9]),
        result("web", [30]),
    ]
    write("aws/all.json", {"MetricDataResults": results, "Messages": []})
    write(
        "aws/i-0cd.json",
        {
            "Label": "CPUUtilization",
            "Datapoints": [{"Timestamp": TEN, "Average": 1, "Maximum": 40, "Unit": "Percent"}],
        },
    )
    rows, audit = read(tmp_path / "aws")
    assert rows == [["i-0ab", 10, 0.105], ["i-0ab", 11, 0.2], ["i-0cd", 10, 0.4], ["web", 11, 0.3]]
    assert not any("partial" in warning for warning in audit.warnings)
    rows, audit = read(
        write("db.json", {"MetricDataResults": [result("CPUUtilization", [5], "PartialData")]})
    )
    assert rows == [["db", 11, 0.05]] and "partial" in audit.warnings[0]


def test_a_saved_answer_of_prometheus(write):
    series = [
        {
            "metric": {"domain": "build", "instance": host},
            "values": [[1773655200.5, value], [1773658800, "NaN"]],
        }
        for host, value in (("kvm-a:9177", "0.5"), ("kvm-b:9177", "1.5"))
    ]
    answer = {"status": "success", "data": {"resultType": "matrix", "result": series}}
    flags = {"id_labels": ("domain",), "cpu_unit": "cores"}
    assert read(write("range.json", answer), **flags)[0] == [
        ["kvm-a/build", 10, 0.25],
        ["kvm-b/build", 10, 0.75],
    ]
    for change, message in (
        ({"isPartial": True}, "partial"),
        ({"status": "error", "error": "too many samples"}, "too many samples"),
        ({"data": {"resultType": "vector", "result": []}}, "query_range"),
        ({"data": {"resultType": "matrix", "result": [1]}}, "not laid out as Prometheus answers"),
    ):
        with pytest.raises(InputError, match=message):
            read(write("range.json", answer | change), **flags)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["CPUUtilization Average", "CPUUtilization Maximum"], {"db": 0.2}),
        (["AWS/EC2 CPUUtilization", "AWS/EBS VolumeReadOps"], {"db": 0.1}),
        (["i-0ab CPUUtilization", "i-0ab GPUUtilization", "i-0ab SampleCount"], {"i-0ab": 0.1}),
        (
            ["DiskServer", "NetworkGateway", "mem_cache"],
            {"DiskServer": 0.1, "NetworkGateway": 0.2, "mem_cache": 0.3},
        ),
    ],
)
def test_cloudwatch_labels_hold_what_differs_between_the_queries(tmp_path, labels, expected):
    results = [result(label, [10 * at]) | {"Id": f"m{at}"} for at, label in enumerate(labels, 1)]
    (tmp_path / "db.json").write_text(json.dumps({"MetricDataResults": results}))
    rows, audit = read(tmp_path / "db.json")
    assert {vm_id: usage for vm_id, _, usage in rows} == expected
    assert ("Dropped: no rows" in audit.lines()) == (len(labels) == len(expected))


def test_a_table_of_several_vms_is_not_the_vm_that_its_file_is_named_after(tmp_path):
    (tmp_path / "monday.csv").write_text(
        f"Server,timestamp,cpu_peak\nweb,{TEN},0.5\ndb,2026-03-16T10:01Z,0.1\n"
    )
    with pytest.raises(InputError, match=r"--columns=vm_id=NAME.*'Server' holds several names"):
        read(tmp_path)
    (tmp_path / "monday.csv").write_text(f"State,timestamp,cpu_peak\nbusy,{TEN},0.5\nidle,{ELEVEN},0.1\n")
    assert read(tmp_path)[0] == [["monday", 10, 0.5], ["monday", 11, 0.1]]


@pytest.mark.parametrize("cell", ["4096", "4.096", "4,096", "4096.000", "4096.0000", "4,096.00"])
def test_memory_in_mib_with_thousands_marks_or_decimals(tmp_path, cell):
    (tmp_path / "vms.csv").write_text(f'Name,MemoryMB\nweb,"{cell}"\n')
    assert read_inventory(tmp_path / "vms.csv").memory_gb.astype(float).tolist() == [4]


def test_too_few_id_labels_are_refused_but_a_relabelled_vm_is_one(write):
    def answer(*spans):
        series = [
            {
                "metric": {"vm": "web", "dc": dc},
                "values": [[1773655200 + 3600 * hour, "0" if 4 < hour < 8 else use] for hour in hours],
            }
            for dc, use, hours in zip(("east", "west"), ("0.2", "0.6"), spans, strict=True)
        ]
        return write("range.json", {"status": "success", "data": {"resultType": "matrix", "result": series}})

    flags = {"id_labels": ("vm",), "cpu_unit": "share"}
    with pytest.raises(InputError, match=r"differ in dc\. .*--id_labels"):
        read(answer(range(9), range(4, 12)), **flags)
    assert {row[0] for row in read(answer(range(5), range(4, 9)), **flags)[0]} == {"web"}
