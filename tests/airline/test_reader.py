"""The readers, on small files in the official layouts."""

import numpy as np
import openpyxl
import pytest

from experiments.study_jobs.airline.reader import read_panel, short_name
from protorail_jax.core.errors import InputError

TO_2020 = [
    "CARRIER",
    "1(a)",
    "1(b)",
    "2(a)",
    "2(b)",
    "2(c)",
    3,
    4,
    5,
    "6(a)",
    "6(b)",
    7,
    "8(a)",
    "8(b)",
    "8(c)",
]
FROM_2021 = [*TO_2020[:9], 6, 7]
OLD_ROW = ["Ibis Air Lines ", 1, 2, 3, None, 4, 10, 3, 200, 5, 6, 900_000, 70, 80, 90]
NEW_ROW = ["Ibis Airlines Codeshare", 1, 2, 3, 0, 5, 11, 3, 300, 800_000, 4_000_000]
TIDY = "carrier,year,quarter,boardings,voluntary,involuntary\n"
OPEN_DATA = "YEAR,QUARTER,OP_CARRIER,OP_CARRIER_NAME,TOT_DEN_BOARDING,PAX_COMP_2,TOT_BOARDING,CODE_SHARE\n"


def workbook(path, sheets, titles=("Operating Carrier Passengers Denied Confirmed Space", "")):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        for row in [*([title] for title in titles), *rows, ["1.  A footnote, with no counts."]]:
            page.append(row)
    book.save(path)
    return str(path)


def text(path, content):
    path.write_text(content, encoding="utf-8")
    return str(path)


def counts(panel):
    return np.stack([panel.boardings, panel.voluntary, panel.involuntary], axis=-1)[panel.reported].tolist()


def test_item_7_is_boardings_until_2020_and_dollars_after(tmp_path):
    workbook(tmp_path / "a.xlsx", {"Q42020": [TO_2020, OLD_ROW]})
    workbook(tmp_path / "b.xlsx", {"Q12021": [FROM_2021, NEW_ROW]})
    panel = read_panel(str(tmp_path))
    assert panel.carriers == ("Ibis",)
    assert panel.quarters.tolist() == [2020 * 4 + 3, 2021 * 4]
    assert counts(panel) == [[900_000, 200, 10], [800_000, 300, 11]]
    assert panel.findings == ()


def test_a_sheet_saved_as_csv_takes_its_quarter_from_the_title(tmp_path):
    rows = [
        "2nd Quarter Ended 6/30/2021",
        ";".join(map(str, FROM_2021)),
        "Ibis;1;0;0;0;0;1;1;1.200;800.000;$5",
    ]
    panel = read_panel(text(tmp_path / "sheet.csv", "\n".join(rows)))
    assert (panel.quarters.tolist(), counts(panel)) == ([2021 * 4 + 1], [[800_000, 1200, 1]])


def test_code_share_rows_are_dropped_and_blank_marks_kept(tmp_path):
    rows = "2016,2,IB,Ibis Inc.,1,20,5000,false\n2016,2,IB,Ibis Inc.,9,90,700,true\n2016,3,ZZ,,2,30,6000,\n"
    panel = read_panel(text(tmp_path / "open.csv", OPEN_DATA + rows + "Total,,,,12,140,11700,\n"))
    assert panel.carriers == ("Ibis", "ZZ")
    assert counts(panel) == [[5000, 20, 1], [6000, 30, 2]]
    assert "1 code-share rows" in panel.findings[0].problem


def test_the_workbook_wins_an_overlap_and_the_loser_is_reported(tmp_path):
    text(tmp_path / "a.csv", TIDY + "IBIS,2020,Q4,900000,999,10\n")
    text(tmp_path / "notes.csv", "who,what\nme,this\n")
    workbook(tmp_path / "b.xlsx", {"Q42020": [TO_2020, OLD_ROW]})
    workbook(tmp_path / "c.xlsx", {"Q32020": [TO_2020, OLD_ROW]}, titles=["Marketing Carrier Passengers"])
    panel = read_panel(str(tmp_path))
    assert counts(panel) == [[900_000, 200, 10]]
    notes, marketing, overlap = panel.findings
    assert notes.place.endswith("notes.csv")
    assert "marketing" in marketing.problem
    assert overlap.place.endswith("a.csv, line 2")
    assert "sheet 'Q42020', row 4" in overlap.problem


def test_suspect_rows_are_reported_and_left_as_they_are(tmp_path):
    boardings = {"A": [1000, 1100, 1000], "B": [2000, 2100, 90_000], "C": [3000, 3100, ""], "D": [10, 11, 12]}
    rows = [f"{name},2019,{q + 1},{n},1,0\n" for name, own in boardings.items() for q, n in enumerate(own)]
    panel = read_panel(text(tmp_path / "tidy.csv", TIDY + "".join(rows)))
    assert panel.boardings[2].tolist() == [1000, 90_000, 0, 12]
    found = {finding.place.split(", ")[-1]: finding.action for finding in panel.findings}
    assert found == {"line 4": "kept", "line 7": "kept", "line 10": "left out"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[*TO_2020[:11], "Boardings"], OLD_ROW[:12]], "row 3: unknown layout"),
        ([["Airline", "Bumped"], ["Ibis", 3]], "row 3: unknown layout"),
        ([FROM_2021, NEW_ROW, ["Kite", *NEW_ROW[1:9], 305, 0]], "row 5, column '6'.*impossible"),
        ([FROM_2021, [*NEW_ROW[:8], -1, 1000, 0]], "row 4, column '5'.*negative"),
        ([FROM_2021, [*NEW_ROW[:8], 1.5, 1000, 0]], "row 4, column '5'.*whole number"),
        ([FROM_2021, [*NEW_ROW[:8], "many", 1000, 0]], "row 4, column '5'.*not a number"),
        ([FROM_2021, [None, *NEW_ROW[1:]]], "row 4.*name the carrier"),
        ([FROM_2021, NEW_ROW, ["Ibis", *NEW_ROW[1:9], 5000, 0]], "row 5: Ibis, 2021 Q2 differs from .*row 4"),
    ],
)
def test_errors_name_the_sheet_and_the_row(tmp_path, rows, message):
    path = workbook(tmp_path / "book.xlsx", {"Q12021": [FROM_2021, NEW_ROW], "Q22021": rows})
    with pytest.raises(InputError, match=f"book.xlsx, sheet 'Q22021', {message}"):
        read_panel(path)


@pytest.mark.parametrize(("name", "title"), [("Sheet1", "Report"), ("Q12021", "2nd Quarter Ended 6/30/2021")])
def test_a_quarter_is_never_guessed(tmp_path, name, title):
    with pytest.raises(InputError, match="name it like Q12019"):
        read_panel(workbook(tmp_path / "book.xlsx", {name: [FROM_2021, NEW_ROW]}, titles=[title]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TIDY + "A,2019,5,10,1,1\n", "line 2.*not a quarter"),
        (TIDY + "A,19,1,10,1,1\n", "line 2.*not a year"),
        (TIDY, "holds no report"),
        ("vm_id,timestamp,cpu_peak\na,2026-01-01,0.5\n", "row 1: unknown layout"),
        (OPEN_DATA + "2016,2,IB,Ibis,1,20,5000,maybe\n", "line 2.*neither true nor false"),
    ],
)
def test_bad_tables_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_panel(text(tmp_path / "table.csv", content))


def test_names_lose_only_their_suffixes():
    names = ["United Air Lines Inc.", "US Airways Inc.", "AirTran Airways Corporation", "Virgin America"]
    assert list(map(short_name, names)) == ["United", "US Airways", "AirTran", "Virgin America"]


def test_the_official_files_agree_with_the_tidy_table(real_data):
    folder = real_data / "airline"
    tidy = read_panel(str(folder / "denied_boarding.csv"))
    assert (tidy.reported.sum(), len(tidy.carriers)) == (1451, 35)
    assert read_panel(str(folder)).digest() == tidy.digest()
