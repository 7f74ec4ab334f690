"""Files as people save them give the clean file's result, or a message that names the remedy."""

import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from protorail_jax.core.errors import InputError
from protorail_jax.core.files import as_text
from protorail_jax.telemetry import delimited
from protorail_jax.telemetry.inventory import read_inventory
from protorail_jax.telemetry.load import load, to_table
from protorail_jax.telemetry.options import DataOptions

HEADER = "vm_id,timestamp,cpu_peak,vcpus\n"
CLEAN = pd.DataFrame(
    {
        "vm_id": ["007", "007", "NA", "café"],
        "timestamp": pd.to_datetime(["2025-03-12 23:00", "2025-03-13 14:00"] * 2),
        "cpu_peak": [0.25, 0.125, 1.5, 0.0],
        "vcpus": [2, 2, 16, 1],
        "memory_gb": [7.5, 7.5, 1024, 1],
    }
)
TEXT = CLEAN.to_csv(index=False)
LINES = TEXT.splitlines(keepends=True)


def csv(frame=CLEAN, **style):
    return frame.to_csv(index=False, **style)


def with_times(spell):
    return csv(CLEAN.assign(timestamp=CLEAN.timestamp.map(spell)))


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(f"{name}.csv", text)
    return content.getvalue()


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for part in (CLEAN[:2], CLEAN[2:]):
        sheet = book.create_sheet()
        for row in (["CPU report"], [], list(CLEAN), *part.to_numpy().tolist()):
            sheet.append(row)
        for cell in sheet["C"][3:]:
            cell.number_format = "0%"
    book.worksheets[1]["A4"] = 7
    book.worksheets[1]["A4"].number_format = "000"
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        (tmp_path / "usage").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(DataOptions(data=str(tmp_path / "usage"), **flags))

    return read


SAME = {
    "clean": TEXT,
    "tabs": csv(sep="\t"),
    "spaces": csv(sep=" "),
    "bars": csv(sep="|"),
    "padded": TEXT.replace(",", " , "),
    "quoted and padded": csv(quoting=1).replace(",", ", "),
    "decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "thousands commas": TEXT.replace("1024.0", '"1,024"'),
    "thousands points": csv(sep=";", decimal=",").replace("1024,0", "1.024"),
    "thousands spaces": TEXT.replace("1024.0", "1\u202f024"),
    "units": TEXT.replace("1024.0", "1 TiB").replace("7.5", "7680MB"),
    "percent cells": csv(
        CLEAN.assign(cpu_peak=["25%", "12,5 %", "150%", "0"], memory_gb=["7,5", "7,5", 1024, 1])
    ),
    "percent header": csv(CLEAN.assign(cpu_peak=CLEAN.cpu_peak * 100)).replace("cpu_peak", "CPU peak (%)"),
    "header words": " VM ID ,Time,CPU Peak,vCPUs,Memory GB\n" + "".join(LINES[1:]),
    "titles": "sep=,\nCPU report\nDate,today,by,the,night,shift\n\n" + TEXT,
    "empty rows": "\n,,,,\n".join(LINES) + "\n\n",
    "trailing separators": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "repeated and unsorted": TEXT + LINES[0] + "".join(reversed(LINES[1:])),
    "total and footnote": TEXT + "Total,,187.5,21,\nSource: monitoring\n",
    "notes over lines": csv(CLEAN.assign(note='one,\n"two"')),
    "other formats' headers": csv(CLEAN.assign(Entity="x", Value=9, Metric="y")),
    "code fence": f"```csv\n{TEXT}```\n",
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    **{code: TEXT.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    **{module.__name__: module.compress(TEXT.encode()) for module in (gzip, bz2, lzma)},
    "zip": zipped(one="".join(LINES[:3]), two=LINES[0] + "".join(LINES[3:]), notes="a,b\n1,2\n"),
    "xlsx": workbook(),
    **{
        spelling: csv(date_format=spelling)
        for spelling in ("%FT%TZ", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%d-%m-%Y %T", "%d %b %Y %H:%M UTC")
    },
    "packed": csv(date_format="%Y%m%d%H%M%S"),
    "offsets": with_times(lambda time: time.tz_localize("UTC").tz_convert("Asia/Kolkata").isoformat()),
    "GMT+2": with_times(lambda time: f"{time + pd.Timedelta(hours=2):%a %b %d %Y %T} GMT+0200 (EET)"),
    "some zones": TEXT.replace("2025-03-13 14:00:00", "2025-03-13T15:00:00+01:00"),
    **{f"epoch {n}": with_times(lambda time, n=n: int(time.timestamp()) * n) for n in (1, 10**3, 10**9)},
    "epoch with thousands": with_times(lambda time: f"{int(time.timestamp()):,}"),
    "day numbers": with_times(lambda time: round(time.timestamp() / 86400 + 25569, 5)),
}


@pytest.mark.parametrize("name", SAME)
def test_the_form_of_a_file_does_not_matter(read, name):
    expected = CLEAN.assign(
        timestamp=CLEAN.timestamp.dt.tz_localize("UTC"), cpu_peak=CLEAN.cpu_peak.clip(upper=1)
    )
    assert to_table(read(SAME[name])[0]).to_numpy().tolist() == expected.to_numpy().tolist()


@pytest.mark.parametrize(
    ("row", "message", "flags", "column", "value"),
    [
        ("a,2025-03-04,45,2,1", "--cpu_unit=percent", {"cpu_unit": "percent"}, "cpu_peak", np.float32(0.45)),
        ("a,2025-03-04,4,16,1", "--cpu_unit=cores", {"cpu_unit": "cores"}, "cpu_peak", 0.25),
        ("a,03/04/2025,1,2,1", "--date_order=dmy", {"date_order": "dmy"}, "timestamp", "2025-04-03"),
        ("a,03/04/2025,1,2,1", "--date_order=mdy", {"date_order": "mdy"}, "timestamp", "2025-03-04"),
        ('a,2025-03-04,1,2,"1,250"', "--decimal=comma", {"decimal": "comma"}, "memory_gb", 1.25),
        ('a,2025-03-04,1,2,"1,250"', "--decimal=point", {"decimal": "point"}, "memory_gb", 1250),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(read, row, message, flags, column, value):
    with pytest.raises(InputError, match=f"usage, line 2, column '{column}'.*{message}"):
        read(LINES[0] + row)
    expected = pd.Timestamp(value, tz="UTC") if column == "timestamp" else value
    assert to_table(read(LINES[0] + row, **flags)[0])[column].tolist() == [expected]


def test_local_times_follow_daylight_saving(read):
    times = ["2025-03-30 01:00", "2025-03-30 03:00", "2025-10-26 02:30", "2025-10-26 03:00"]
    trace, audit = read(HEADER + "".join(f"a,{time},0.5,1\n" for time in times), timezone="Europe/Berlin")
    assert to_table(trace).timestamp.dt.hour.tolist() == [0, 1, 0, 2]
    assert any("occurs twice" in note for note in audit.notes)


GOOD = "a,2025-03-04,0.5,1\n"
BAD = {
    "is empty": "",
    "holds no rows": HEADER,
    "no column is named cpu_peak; it has 'vm_id', 'time', 'cpu'": "vm_id,time,cpu\na,2025-03-04,1\n",
    "line 3.*a second, different header": HEADER + GOOD + "vm_id,timestamp,vcpus,cpu_peak\n",
    "more than one column is named 'cpu_peak'": "vm_id,timestamp,cpu_peak,cpu_peak\na,2025-03-04,1,0\n",
    "line 4, column 'cpu_peak': '-0.1' is negative": HEADER + GOOD + "\na,2025-03-04,-0.1,1\n",
    "line 3, column 'cpu_peak': 'high' is not a number": HEADER + GOOD + "a,2025-03-04,high,1\n",
    "'inf' is too large": HEADER + "a,2025-03-04,inf,1\n",
    "'-2' is negative": HEADER + "a,2025-03-04,0.5,-2\n",
    "'9999' is not a number of vCPUs": HEADER + "a,2025-03-04,0.5,9999\n",
    "line 3, column 'timestamp': '2025-13-04' is not a time": HEADER + GOOD + "a,2025-13-04,0.5,1\n",
    "'14:00' is not a time": HEADER + "a,14:00,0.5,1\n",
    "'2025-03-04 14:00 IST' is not a time": HEADER + "a,2025-03-04 14:00 IST,0.5,1\n",
    "'03/14/2025' is not a time with --date_order=dmy": HEADER + "a,13/03/2025,1,1\na,03/14/2025,1,1\n",
    "between 1900 and 2200": HEADER + "a,9999-01-01,0.5,1\n",
    "a spreadsheet has rounded": HEADER + "a,1.74105E+12,0.5,1\n",
    "line 3: 5 cells stand under 4 headers": HEADER + GOOD + "a,2025-03-04,0,5,1\n",
    "line 2: a quote opens and never closes": HEADER + '"' + GOOD + GOOD,
    "date and time are in two columns": "vm_id,date,time,cpu_peak\na,2025-03-04,14:00,1\n",
    "vcpus is unknown": "vm_id,timestamp,cpu_peak\na,2025-03-04,1\n",
    "no column is named vm_id or cpu_peak": "host,metric,time,value\na,cpu,2025-03-04T10:00Z,5%\n",
    "holds binary data": b"\x80\x04\x95\x00\x00\x00 a pickle",
    "cannot be read .Parquet": b"PAR1 and no more",
    "cannot be read .Compressed file ended": gzip.compress((HEADER + GOOD * 99).encode())[:-12],
    "cannot be read .File is not a zip": zipped(one=TEXT)[:-30],
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_gets_one_clear_message(read, message):
    with pytest.raises(InputError, match=f"usage.*{message}"):
        read(BAD[message])


@pytest.mark.parametrize("text", ["vm_id,vcpus\na,2\n", "vm_id\na\n"])
def test_a_code_fence_around_an_inventory_is_no_vm(tmp_path, text):
    (tmp_path / "vms.csv").write_text(f"```csv\n{text}```\n")
    assert read_inventory(tmp_path / "vms.csv")["vm_id"].tolist() == ["a"]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"nowhere\.csv does not exist"):
        load(DataOptions(data=str(tmp_path / "nowhere.csv")))


def test_line_numbers_hold_across_chunks(read, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 160)
    rows = GOOD * 60 + '"two\nlines",2025-03-04,0.5,1\n\n' * 20
    assert read(HEADER + rows)[1].rows == 80
    with pytest.raises(InputError, match="line 122, column 'cpu_peak'"):
        read(HEADER + rows + "a,2025-03-04,x,1\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("chunk", range(1024, 1200, 16))
def test_a_long_file_may_show_its_encoding_late(read, monkeypatch, encoding, chunk):
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", chunk)
    text = HEADER + GOOD * 60 + '"Büro\nSüd €",2025-03-04,0.5,1\n' * 40 + GOOD * 30
    trace, audit = read(text.replace("\n", "\r\n").encode(encoding))
    assert (trace.vm_ids, audit.rows) == (("Büro\nSüd €", "a"), 130)


@pytest.mark.parametrize("name", ["Ωmega", "€-billing", "db−2", "秆旦浑番", "büro", "сервер"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_names_in_any_script_survive(name, encoding):
    text = f"{name},2026-01-01T00:00,0.5,2\n" + "web,2026-01-01T00:00,0.5,2\n" * 5
    assert as_text(text.encode(encoding), "usage.csv") == text
