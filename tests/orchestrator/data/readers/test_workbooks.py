import datetime
import zipfile

import pytest
from openpyxl import Workbook

from orchestrator import InputError
from orchestrator.config.data_section import Source
from orchestrator.data.layout import Layout
from orchestrator.data.readers.formats import read_records
from orchestrator.data.readers.sources import source_paths
from orchestrator.templates.conversation import BadRow

HEADER = ["prompt", "response"]


@pytest.fixture
def book(tmp_path):
    def save(cells=None, merged=None, **sheets):
        (made := Workbook()).remove(made.active)
        for name, rows in sheets.items():
            sheet = made.create_sheet(name)
            for row in rows:
                sheet.append(row)
        for place, value in (cells or {}).items():
            sheet[place] = value
        if merged:
            sheet.merge_cells(merged)
        made.save(path := tmp_path / "rows.xlsx")
        return path

    return save


def rows_in(path, **layout):
    return [(record.line, record.value()) for record in read_records(path, Layout(**layout))]


def test_cells_are_text_and_rows_keep_the_numbers_that_excel_shows(book):
    rows = [[], [], [None, "Faults of May"], [None, *HEADER]]
    answers = {
        "two\nlines é": "two\nlines é",
        17: "17",
        0.1 + 0.2: "0.3",
        True: "TRUE",
        "007": "007",
    }
    answers |= {0.00001: "0.00001", 4111111111111111: "4111111111111111"}
    answers[datetime.date(2026, 5, 1)] = "2026-05-01"
    found = rows_in(book(notes=[["Read me"]], faults=[*rows, *([None, "q", a] for a in answers)]))
    assert [(line, row["response"]) for line, row in found] == list(enumerate(answers.values(), 5))


def test_several_sheets_of_rows_need_a_name(book):
    path = book(train=[HEADER, ["q", "a"]], test=[HEADER, ["r", "b"]])
    with pytest.raises(InputError, match=r"sheets .train., .test.*sheet: train"):
        rows_in(path)
    assert rows_in(path, sheet="test") == [(2, {"prompt": "r", "response": "b"})]
    with pytest.raises(InputError, match=r"has no sheet .tests.\. It has"):
        rows_in(path, sheet="tests")


def test_a_formulas_error_spoils_its_row_if_that_cell_is_trained_on(book):
    rows = [[*HEADER, "note"], ["q", "a", "#REF!"], ["r", "#N/A"]]
    good, bad = read_records(book(faults=rows))
    assert good.value()["response"] == "a"
    with pytest.raises(BadRow, match=r"response. is the error #N/A"):
        bad.value()


def test_a_cell_that_spans_rows_belongs_to_each(book):
    rows = [
        [],
        [None, "system", *HEADER],
        [None, "Be brief", "q", "a"],
        *[[None, None, "r", "b"]] * 2,
    ]
    found = rows_in(book(merged="B3:B4", faults=rows))
    assert [row["system"] for _, row in found] == ["Be brief", "Be brief", ""]


def test_a_stray_cell_far_away_is_refused_before_it_takes_the_memory(book):
    with pytest.raises(InputError, match="stray cells"):
        rows_in(book({"XFD1048576": "x"}, faults=[HEADER, ["q", "a"]]))


def test_other_archives_and_cut_files_are_named(book, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "rows.zip", "w") as file:
        file.writestr("rows.jsonl", "{}")
    (cut := book(faults=[HEADER])).write_bytes(cut.read_bytes()[:900])
    for path in (archive, cut):
        with pytest.raises(InputError, match=f"{path.name} cannot be read as a workbook"):
            rows_in(path)


def test_a_folder_gives_a_workbook_unless_it_holds_other_rows(book, tmp_path):
    path, source = book(faults=[HEADER, ["q", "a"]]), Source(path=tmp_path)
    (tmp_path / "notes.txt").write_text("About these rows")
    assert source_paths(source, "train") == [path]
    (copy := tmp_path / "rows.csv").write_text("prompt,response\nq,a\n")
    assert source_paths(source, "train") == [copy]
