"""--table has the input as it was, beside the results, and is written whole or not at all."""

import csv
import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.batch_job.files import as_lines, lines, write_csv, write_parquet, write_rows, write_workbook
from tprank.batch_job import result_table
from tprank.batch_job.feeder import StopSignals


def csv_lines(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_parquet_keeps_its_types_order_and_names(mocked, monkeypatch):
    monkeypatch.setattr(result_table, "_CHUNK_ROWS", 2)
    given = pa.table(
        {
            "Text": ["a", "b", None, "d", "e"],
            "tprank_text": pa.array(range(5), pa.int8()),
            "kind": pa.array("xyxyx").dictionary_encode(),
            "at": pa.array(range(5), pa.timestamp("ns", "Europe/Paris")),
            "price": [Decimal("1.50")] * 5,
            "nested": [[{"k": b"\xff"}], None, [], [None], []],
            "nothing": pa.nulls(5),
        }
    ).replace_schema_metadata({"owner": "me"})
    write_parquet("in.parquet", given, row_group_size=3)
    assert mocked("in.parquet", "out", "--template", "{Text}", "--table", "table.parquet").status == 3
    table, given = pq.read_table("table.parquet"), pq.read_table("in.parquet")
    assert table.select(given.column_names).schema.equals(given.schema, check_metadata=True)
    assert table.select(given.column_names).cast(
        plain := given.schema.set(2, pa.field("kind", pa.string()))
    ) == given.cast(plain)
    assert table.drop_columns(given.column_names).to_pydict() == {
        "tprank_tprank_text": ["A", "B", None, "D", "E"],
        "finish_reason": ["stop", "stop", None, "stop", "stop"],
        "error": [None, None, "prompt: the prompt is empty", None, None],
    }


def test_a_chain_of_jobs_has_one_column_for_all_of_their_errors(mocked):
    write_parquet("0.parquet", {"a": ["", "x", "x"], "b": ["x", "", "x"], "c": ["x"] * 3, "error": ["the user's"] * 3})
    for number, (column, status) in enumerate({"a": 3, "b": 3, "c": 0}.items()):
        job = (f"{number}.parquet", f"{number}.out", "--template", f"{{{column}}}")
        assert mocked(*job, "--table", f"{number + 1}.parquet").status == status
    assert mocked(*job, "--table", "3.csv").status == 0
    table, empty = pq.read_table("3.parquet").to_pydict(), "prompt: the prompt is empty"
    assert [name for name in table if "error" in name] == ["error", "tprank_error"]
    assert (table["error"], table["tprank_error"]) == (["the user's"] * 3, [empty, empty, None])
    assert [line[-1] for line in csv_lines("3.csv")] == ["tprank_error", empty, empty, ""]


def test_a_column_without_a_stated_type_gets_one_that_holds_all_its_cells(mocked, monkeypatch):
    monkeypatch.setattr(result_table, "_CHUNK_ROWS", 1)
    sheet = {"q": ["a", "b"], "n": [1, None], "x": [1, 2.5], "on": [date(2024, 3, 1)] * 2, "mixed": [1, "n/a"]}
    sheet |= {"at": [datetime(2024, 3, 1), datetime(2024, 3, 1, 9)], "zip": ["007", "010"], "ok": [True, False]}
    write_workbook("in.xlsx", sheet=[["Title"], *as_lines(sheet), []])
    objects = {"q": ["a", "b"], "tags": [[], ["x"]], "about": [{"a": 1}, {"b": "c"}], "odd": [[1], ["x"]]}
    objects |= {"none": [{}, {}], "huge": [2**64, 1], "wide": [2**53 + 1, 0.5], "broken": ["\ud800", "é"]}
    write_rows("in.jsonl", [dict(zip(objects, cells, strict=True)) for cells in as_lines(objects)[1:]])
    as_text = {"odd": ["[1]", '["x"]'], "none": ["{}", "{}"], "huge": [str(2**64), "1"], "broken": ["?", "é"]}
    as_text |= {"wide": [str(2**53 + 1), "0.5"], "about": [{"a": 1, "b": None}, {"a": None, "b": "c"}]}
    for name, expected in {"in.xlsx": sheet | {"mixed": ["1", "n/a"]}, "in.jsonl": objects | as_text}.items():
        assert mocked(name, f"{name}.out", "--template", "{q}", "--table", "table.parquet").status == 0
        table = pq.read_table("table.parquet").select(list(expected))
        assert (table.to_pydict(), table.schema.types) == (expected, pa.table(expected).schema.types)


def test_in_csv_no_text_is_a_formula_and_numbers_stay_numbers(mocked):
    risky = ["=1+1", "+cmd|' /c x'!a1", "-2+3", "@sum(a1)", " =1", "\t1"]
    harmless = ["-5", "+1.5e3", "-0,5", "007", 'a, "b"\n=c', "é"]
    write_csv("in.csv", [["", "q", "=name", "=name"], *(["0", text, "", ""] for text in risky + harmless)])
    assert mocked("in.csv", "out", "--template", "{q}", "--table", "table.csv").status == 0
    header, *rows = csv_lines("table.csv")
    assert header == ["column 1", "q", "'=name", "'=name 4", "text", "finish_reason", "error"]
    expected = [f"'{text}" for text in risky] + harmless
    assert rows == [["0", text, "", "", text.upper(), "stop", ""] for text in expected]


def test_a_schemas_fields_become_columns(mocked):
    answers = ['{"N": 1, "X": 2, "TAGS": ["A"], "Q": "NEW"}', '{"N": 2, "X": 3, "TAGS": [], "OTHER": 1}', '{"N": 3, "X']
    write_parquet("in.parquet", {"Q": answers})
    fields = {"N": {"type": "integer"}, "X": {"type": "number"}, "TAGS": {"type": "array"}, "Q": True}
    fields["UNUSED"] = {"type": ["boolean", "null"]}
    Path("schema.json").write_text(json.dumps({"$ref": "#/$defs/A", "$defs": {"A": {"properties": fields}}}), "utf-16")
    run = mocked("in.parquet", "out", "--template", "{Q}", "--json-schema", "schema.json", "--table", "table.parquet")
    expected = {"Q": answers, "N": [1, 2, None], "X": [2.0, 3.0, None], "TAGS": [["A"], [], None]}
    expected |= {"tprank_Q": ["NEW", None, None], "UNUSED": pa.nulls(3, pa.bool_()), "text": answers}
    assert (run.status, "'tprank_Q'" in run.log) == (0, True)
    assert pq.read_table("table.parquet").drop_columns(["finish_reason", "error"]) == pa.table(expected)


def test_requests_and_faulty_rows_have_their_places(mocked):
    line = {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "b"}}
    write_rows("in.jsonl", [{"prompt": "a", "n": 1}, b"{", line])
    assert mocked("in.jsonl", "out", "--table", "table.parquet").status == 3
    table = pq.read_table("table.parquet").to_pydict()
    assert (table["prompt"], table["text"], table["choices"]) == (
        ["a", None, None],
        ["A", None, "B"],
        [["A"], None, ["B"]],
    )
    assert "not valid JSON" in table["error"][1]


def test_joined_shards_a_resumed_job_and_a_retry_give_the_table_of_one_run(mocked, command, state_dir):
    texts = [f"row {number}" for number in range(50)]
    write_parquet("in.parquet", {"q": texts})
    job = ("--template", "{q}")
    mocked("in.parquet", "whole", *job, "--table", "whole.csv")
    assert csv_lines("whole.csv")[1:] == [[text, text.upper(), "stop", ""] for text in texts]
    for index in range(2):
        mocked("in.parquet", f"part{index}", *job, "--shard", f"{index}/2")
    Path("joined").write_bytes(Path("part1").read_bytes() + Path("part0").read_bytes())
    assert command("in.parquet", "joined", *job, "--table", "joined.csv").status == 0  # with no server at all
    Path("resumed").write_bytes(b"".join(lines("whole")[::2])[:-9])
    mocked("in.parquet", "resumed", *job, "--table", "resumed.csv")
    write_parquet("gap.parquet", {"q": ["", *texts[1:]]})
    assert mocked("gap.parquet", "retried", *job, "--table", "retried.csv").status == 3
    assert mocked("in.parquet", "retried", *job, "--table", "retried.csv", "--retry-errors").status == 0
    for name in ("joined.csv", "resumed.csv", "retried.csv"):
        assert Path(name).read_bytes() == Path("whole.csv").read_bytes()


def test_an_unfinished_job_or_table_leaves_the_old_table_and_asks_for_another_run(mocked, monkeypatch):
    Path("table.parquet").write_text("the old one")
    Path("in.txt").write_text("one\n")
    mocked("in.txt", "out")
    with monkeypatch.context() as patch:
        patch.setattr(StopSignals, "overdue", True)
        run = mocked("in.txt", "out", "--table", "table.parquet")
    assert (run.status, "stopped before table.parquet was written" in run.log) == (75, True)
    Path("in.txt").write_text("one\ndrain\n")
    assert mocked("in.txt", "other", "--table", "table.parquet").status == 75
    assert Path("table.parquet").read_text() == "the old one"
    assert not list(Path().glob(".*"))


def test_an_output_that_is_named_like_a_table_gets_a_pointer(mocked):
    Path("in.txt").write_text("one\n")
    run = mocked("in.txt", "answers.csv")
    assert (run.status, "for a table, add --table" in run.log) == (0, True)
