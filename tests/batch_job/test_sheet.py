"""--table FILE.xlsx keeps types, and text as text. What a sheet can't hold is refused, and never cut."""

import tracemalloc
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import product
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook

from tests.batch_job.files import as_lines, opened, prompts_of, write_parquet, write_rows, write_workbook
from tprank.batch_job import sheet

TEXTS = [
    *("=1+1", "{=A1}", "+cmd|' /c x'!a1", "@sum(a1)", "'quoted", "007", "1e5", "2024-03-01", "TRUE", "#N/A"),
    *("  both ends ", "\ttab", "two\nlines\n", "cr\r\nlf", "nul\0 bell\a", "\ufffe", "é😀", "<r>&amp;</r>"),
    *("_x0041_", "_x005F_", "_x000D__x000D_\r", "https://example.org/a", "mailto:a@b"),
]


def cells_of(path):
    return CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()


def test_text_stays_text(mocked):
    write_parquet("in.parquet", {"q": ["a"] * len(TEXTS), "=note": TEXTS})
    assert mocked("in.parquet", "out", "--template", "{q}", "--table", "t.xlsx").status == 0
    header, *rows = cells_of("t.xlsx")
    assert header == ["q", "=note", "text", "finish_reason", "error"]
    assert rows == [["a", text, "A", "stop", ""] for text in TEXTS]
    assert prompts_of("t.xlsx", "{=note}") == prompts_of("in.parquet", "{=note}")
    assert {cell.data_type for cell in openpyxl.load_workbook("t.xlsx").active["B"]} == {"s"}
    with zipfile.ZipFile("t.xlsx") as archive:
        assert b"hyperlink" not in archive.read("xl/worksheets/sheet1.xml")


def test_text_that_looks_like_an_escape_is_kept_or_else_refused(tmp_path):
    def is_taken(text):
        try:
            return sheet.checked_row(["text"], [text], "row 1") == [text]
        except sheet.Misfit:
            return False

    texts = ["".join(parts) for parts in product(["_", "x0041", "_x005F", "\r", "\ufffe"], repeat=5)]
    taken = list(filter(is_taken, texts))
    with Path("t.xlsx").open("wb") as file:
        sheet.write(file, tmp_path / "t.xlsx", ["text"], zip(taken))
    assert [text for (text,) in cells_of("t.xlsx")[1:]] == taken
    assert len(taken) > len(texts) // 2


def test_a_value_keeps_its_type_unless_a_sheet_would_alter_it(mocked):
    kept = {
        "prompt": ["a", "b"],
        "whole": [-5, 10**15 - 1],
        "real": [0.1 + 0.2, 1e-300],
        "truth": [True, False],
        "day": [date(1900, 3, 1), date(2024, 2, 29)],
        "at": [datetime(2024, 3, 1, 9, 30, 1, 250000), datetime(1969, 12, 31, 23)],
        "clock": [time(0, 0, 1), time(23, 59)],
        "span": [timedelta(hours=30), timedelta(seconds=1)],
    }
    changed = {
        "long": ([10**15, -(2**63)], [str(10**15), str(-(2**63))]),
        "odd": ([float("nan"), float("-inf")], ["", "-inf"]),
        "price": ([Decimal("1.50"), Decimal("12345678901234.56")], [1.5, "12345678901234.56"]),
        "old": ([date(1850, 1, 2), None], ["1850-01-02", ""]),
        "zoned": ([datetime(2024, 3, 1, tzinfo=UTC), None], ["2024-03-01 00:00:00+00:00", ""]),
        "back": ([timedelta(days=-1), None], ["-1 day, 0:00:00", ""]),
        "nested": ([[{"k": "é"}], []], ['[{"k": "é"}]', "[]"]),
    }
    write_parquet("in.parquet", kept | {name: given for name, (given, _) in changed.items()})
    assert mocked("in.parquet", "out", "--table", "t.xlsx").status == 0
    expected = as_lines(kept | {name: written for name, (_, written) in changed.items()})
    assert [line[:-3] for line in cells_of("t.xlsx")] == expected
    assert [cell.data_type for cell in openpyxl.load_workbook("t.xlsx").active[2][:5]] == list("snnbd")


def test_a_workbooks_cells_come_back_each_in_its_own_type(mocked):
    given = {"prompt": ["a", "b", "c"], "age": [31, "n/a", 2.5], "when": [date(2024, 3, 1), None, "007"]}
    write_workbook("in.xlsx", data=as_lines(given))
    assert mocked("in.xlsx", "out", "--table", "t.xlsx").status == 0
    with opened("t.xlsx") as source:
        assert [cells for _, cells, _ in source.table.records(range(3))] == as_lines(given)[1:]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"prompt": "a"}] * 4, [], "more than the 3 rows"),
        ([{"prompt": "a", "b": 1, "c": 1}], [], "has 6 columns, and a sheet holds 5"),
        ([{"prompt": "a"}, {"prompt": "😀" * 2**14}], [], "'prompt' has 32,768 characters in line 2 of in.jsonl"),
        ([{"prompt": "a_x0041_x0042_"}], [], "'prompt' has '_x0041_x0042_' in line 1 of in.jsonl"),
        ([{"prompt": "a"}], ["--task", "embed"], "can't hold an embedding"),
    ],
)
def test_what_is_known_not_to_fit_is_refused_before_a_server_is_sought(command, monkeypatch, rows, options, cause):
    monkeypatch.setattr(sheet, "ROWS", 3)
    monkeypatch.setattr(sheet, "COLUMNS", 5)
    write_rows("in.jsonl", rows)
    run = command("in.jsonl", "out", "--template", "{prompt}", "--table", "t.xlsx", "--model", "absent", *options)
    assert (run.status, cause in run.log) == (2, True), run.log
    assert not Path("out").exists()


def test_an_answer_that_is_too_long_loses_nothing(mocked, command):
    Path("t.xlsx").write_text("the old one")
    write_parquet("in.parquet", {"prompt": ["a" * 32767, "ß" * 2**14]})  # the capital of ß is SS
    run = mocked("in.parquet", "out", "--table", "t.xlsx")
    assert (run.status, "'text' has 32,768 characters in row 2" in run.log) == (1, True)
    assert "run the same command with --table t.parquet" in run.log
    assert (Path("t.xlsx").read_text(), list(Path().glob(".*"))) == ("the old one", [])
    assert command("in.parquet", "out", "--table", "t.parquet").status == 0  # with no server
    assert pq.read_table("t.parquet")["text"].to_pylist() == ["A" * 32767, "S" * 32768]


def test_memory_is_flat(tmp_path):
    rows = ([f"{number} {'x' * 20_000}"] for number in range(500))
    tracemalloc.start()
    try:
        with Path("t.xlsx").open("wb") as file:
            sheet.write(file, tmp_path / "t.xlsx", ["text"], rows)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert len(cells_of("t.xlsx")) == 501
