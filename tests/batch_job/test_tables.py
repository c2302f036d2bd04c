"""A table gives the same rows in every format, a cell is only ever text, and a faulty file gets one clear line."""

import struct
import zipfile
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from time import process_time

import pyarrow as pa
import pytest

from tests.batch_job.files import (
    as_lines,
    opened,
    prompts_of,
    read,
    records,
    rows_of,
    write_csv,
    write_parquet,
    write_rows,
    write_workbook,
)
from tprank import TprankError
from tprank.errors import UsageError

REVIEWS = {
    "Review ID": [7, 8, 9],
    "title": ["Café {body} {0} {{", None, "Two\r\nlines"],
    "stars": [5.0, None, 2.5],
    "day": [datetime(2024, 3, 1), datetime(2024, 3, 2, 14, 30), None],
    "temperature": ["hot", "cold", "mild"],
}
AS_TYPED = [
    list(REVIEWS),
    ["7", "Café {body} {0} {{", "5", "2024-03-01", "hot"],
    ["8", "", "", "2024-03-02 14:30:00", "cold"],
    ["9", "Two\r\nlines", "2.5", "", "mild"],
]
TEMPLATE = "{{{title}}} {stars}|{day}|{stars}"
PROMPTS = ["{Café {body} {0} {{} 5|2024-03-01|5", "{} |2024-03-02 14:30:00|", "{Two\nlines} 2.5||2.5"]
TITLE = [["Reviews"], ["Exported", "by me"], []]
SAVES = {
    "in.parquet": lambda path: write_parquet(path, REVIEWS, row_group_size=2),
    "in.xlsx": lambda path: write_workbook(path, reviews=as_lines(REVIEWS)),
    "titled.xlsx": lambda path: write_workbook(
        path,
        notes=[["About this file"]],
        empty=[],
        hidden=as_lines(REVIEWS)[:2],
        reviews=[[], *([None, *line] for line in [*TITLE, *as_lines(REVIEWS)]), [None, " "]],
    ),
    "in.csv": lambda path: write_csv(path, AS_TYPED),
    "excel.csv": lambda path: write_csv(path, [*TITLE, *AS_TYPED, [""] * 5], "utf-8-sig", delimiter=";"),
    "unicode.txt": lambda path: write_csv(path, AS_TYPED, "utf-16", delimiter="\t"),
    "in.jsonl": lambda path: write_rows(
        path,
        [
            {"Review ID": 7.0, "title": "Café {body} {0} {{", "stars": 5.0, "day": "2024-03-01", "body": {}},
            {"Review ID": 8, "stars": float("nan"), "day": "2024-03-02 14:30:00", "custom_id": "a", "body": {}},
            {"Review ID": 9, "title": "Two\r\nlines", "stars": 2.5, "day": None},
        ],
    ),
}


@pytest.mark.parametrize("name", SAVES)
def test_every_format_gives_the_same_rows_and_digest(name):
    SAVES[name](name)
    source, rows = read(name, TEMPLATE, id_column="review_id")
    assert [(str(row.id), row.fields, row.metadata) for row in rows] == [
        (row_id, {"prompt": prompt}, None) for row_id, prompt in zip("789", PROMPTS, strict=True)
    ]
    assert "'title' is empty in 1 row" in source.notes
    write_csv("clean.csv", AS_TYPED)
    assert source.digest == read("clean.csv", TEMPLATE, id_column="review_id")[0].digest


@pytest.mark.parametrize("name", [name for name in SAVES if name != "unicode.txt"])
def test_a_missing_column_is_refused_with_those_that_there_are(name):
    SAVES[name](name)
    with pytest.raises(UsageError, match=r"no column is named 'text'; there are 'Review ID', 'title', 'stars', 'day'"):
        read(name, "{title} {text}")


def test_without_a_template_parquet_and_workbooks_are_read_as_csv_is():
    columns = {"id": [1, 2], "Prompt": ["a", "b"], "max_tokens": [3.0, None], "top_p": [0.125, 1], "topic": [None, 4]}
    write_parquet("in.parquet", columns | {"photo": [b"\xff", b"\xfe"]})
    write_workbook("in.xlsx", sheet=as_lines(columns))
    for name in ("in.parquet", "in.xlsx"):
        assert [(row.id, row.fields, row.metadata) for row in read(name)[1]] == [
            (1, {"prompt": "a", "max_tokens": 3, "top_p": 0.125}, {"topic": ""}),
            (2, {"prompt": "b", "top_p": 1.0}, {"topic": "4"}),
        ]


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.nulls(1), ""),
        (pa.array([float("nan")]), ""),
        (pa.array([2**63 + 1], pa.uint64()), "9223372036854775809"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([1e15]), "1000000000000000"),
        (pa.array([Decimal("12.50")]), "12.50"),
        (pa.array([False]), "false"),
        (pa.array([date(2024, 3, 1)]), "2024-03-01"),
        (pa.array([time(9, 5)]), "09:05:00"),
        (pa.array([86_400_000_000_001], pa.timestamp("ns")), "1970-01-02"),
        (pa.array([datetime(2024, 3, 1, tzinfo=UTC)]), "2024-03-01 00:00:00+00:00"),
        (pa.array(["a"]).dictionary_encode(), "a"),
        (pa.array(["é".encode()]), "é"),
        (pa.array([[{"k": "é", "on": date(2024, 3, 1)}, None]]), '[{"k": "é", "on": "2024-03-01"}, null]'),
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), '{"k": 1}'),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_a_cell_comes_out_as_a_person_would_write_it(column, text):
    write_parquet("in.parquet", {"a.b": column, "a": [{"b": "nested"}]})
    assert prompts_of("in.parquet", "<{a.b}>") == [f"<{text}>"]


def test_a_cell_that_cannot_be_text_fails_only_its_row():
    write_parquet("in.parquet", {"a": [b"\xff", b"fine"], "prompt": [[1], None]})
    bad, good = read("in.parquet", "{a}")[1]
    assert ("'a' holds bytes that are not UTF-8" in str(bad.fault), good.fields) == (True, {"prompt": "fine"})
    assert "should be text" in str(read("in.parquet")[1][0].fault)


def test_plain_text_is_a_column_named_prompt():
    Path("in.txt").write_text("one\n\n{two}\n")
    assert prompts_of("in.txt", "Say {prompt}!") == ["Say one!", "Say {two}!"]


def test_a_folder_is_one_table_with_its_partitions_as_columns():
    write_parquet("in/year=2024/lang=en%2FGB/b.parquet", {"text": ["c"], "n": [2.5], "late": ["x"]})
    write_parquet("in/year=2023/lang=fr/a.parquet", {"n": [1, 2], "text": ["a", "b"]})
    write_parquet("in/_temporary/c.parquet", {"text": ["unfinished"]})
    Path("in/README.md").write_text("Reviews")
    assert prompts_of("in", "{text} {n} {year} {lang} {late}") == ["a 1 2023 fr ", "b 2 2023 fr ", "c 2.5 2024 en/GB x"]
    write_parquet("in/other.parquet", {"text": [1]})
    with pytest.raises(TprankError, match="don't make one table"):
        read("in", "{text}")


def test_a_sheet_is_chosen_only_where_one_fits():
    write_workbook(
        "in.xlsx", May=[["Review"], ["Year", 2024], ["n", "review"], [1, "a"]], June=[["review"], ["b"], ["review"]]
    )
    with pytest.raises(UsageError, match=r"several sheets .* 'May', 'June'"):
        read("in.xlsx", "{review}")
    with pytest.raises(UsageError, match="no sheet 'July'; there are 'May', 'June'"):
        read("in.xlsx", "{review}", sheet="July")
    assert prompts_of("in.xlsx", "{review}", sheet="may") == ["a"]
    assert prompts_of("in.xlsx", "{review}", sheet="June") == ["b", "review"]


def test_a_csv_title_that_is_also_a_columns_name_is_not_taken_for_the_header():
    write_csv("in.csv", [["Review"], ["May 2024"], ["id", "review"], ["1", "a"]])
    assert prompts_of("in.csv", "{review}") == ["a"]


@pytest.mark.parametrize(
    ("text", "message"), [("", "has no rows"), ("{'a': 1}\n", "line 1: the row is not valid JSON")]
)
def test_json_without_any_column_is_refused_with_the_cause(text, message):
    Path("in.jsonl").write_text(text)
    with pytest.raises(TprankError, match=message):
        read("in.jsonl", "{a}")


def test_a_name_that_could_mean_two_columns_is_refused():
    write_csv("in.csv", [["Text", "text", "n", "n"], ["a", "b", "1", "2"]])
    assert prompts_of("in.csv", "{text}{Text}") == ["ba"]
    for name in ("TEXT", "n"):
        with pytest.raises(TprankError, match=f"two columns are named '{name}'"):
            read("in.csv", f"{{{name}}}")


@pytest.mark.parametrize("name", ["in.parquet", "in.xlsx"])
def test_a_damaged_file_gives_the_right_rows_or_one_message(name):
    if name == "in.xlsx":
        SAVES[name](name)
    else:
        write_parquet(name, REVIEWS, write_page_checksum=True)
    whole, refused = Path(name).read_bytes(), 0
    places = range(0, len(whole), len(whole) // 40)
    for content in [*(whole[:cut] for cut in places), *(whole[:at] + b"\xff" * 8 + whole[at + 8 :] for at in places)]:
        Path(name).write_bytes(content)
        try:
            found = prompts_of(name, TEMPLATE)
        except TprankError:
            refused += 1
        else:
            assert found == PROMPTS
    assert refused > len(places)


def test_files_that_unpack_past_their_limits_are_refused():
    write_parquet(
        "in.parquet",
        {"a": pa.chunked_array([pa.array(["x" * 2**22])] * 65)},
        compression="zstd",
        use_dictionary=False,
        row_group_size=1,
    )
    with pytest.raises(TprankError, match="unpacks to more than 256 MiB and 500 times its size"):
        read("in.parquet", "{a}")
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "x")
    content = bytearray(Path("in.xlsx").read_bytes())
    struct.pack_into("<I", content, content.index(b"PK\1\2") + 24, 2**30 + 1)  # the directory's size of the part
    Path("in.xlsx").write_bytes(content)
    with pytest.raises(TprankError, match="unpacks to more than 1 GiB"):
        read("in.xlsx", "{a}")


def test_a_parquet_file_that_is_replaced_is_noticed():
    write_parquet("in.parquet", {"prompt": ["a"]})
    with opened("in.parquet") as source:
        write_parquet("in.parquet", {"prompt": ["another"]})
        with pytest.raises(TprankError, match="changed while"):
            rows_of(source)


def test_repeated_ids_are_counted_as_their_seeds_see_them():
    write_rows("in.jsonl", [{"key": key, "prompt": "a"} for key in (7, "7", "a", "a", "a", 1.0, None)])
    assert read("in.jsonl", id_column="key")[0].repeated_ids == 4


@pytest.mark.parametrize("above", [[["Meta", "", "Title", ""]], [["Title", "Reviews of 2024"], ["Author", "Me"]]])
def test_a_cover_or_a_line_of_groups_is_not_the_header(above):
    table = [*above, ["key", "day", "title", "Stars\n(1 to 5)"], [1, "x", "a", 5], [2, "y", "title", 4]]
    write_csv("in.csv", table)
    write_workbook("in.xlsx", sheet=table)
    assert prompts_of("in.csv", "{title}") == prompts_of("in.xlsx", "{title}") == ["a", "title"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("in.json", '{"id": {"0": 1, "1": 2}, "body": {"0": "good", "1": "bad"}}', 'orient="records"'),
        ("in.tsv", 'id\tbody\n1\t"Best ever\n2\tfine\n3\tit is 12"\n', "line 2: a quote opens here"),
    ],
)
def test_rows_that_would_be_read_as_one_are_refused(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(TprankError, match=message):
        read(name, "{body}")


def test_empty_cells_wide_decimals_odd_keys_and_numbered_files():
    write_csv("in.csv", [["body"], ["a"], [""], ["b"]])
    assert prompts_of("in.csv", "{body}") == ["a", "", "b"]
    write_workbook("in.xlsx", sheet=[["body"], [1.1 * 3]])
    assert prompts_of("in.xlsx", "{body}") == ["3.3"]
    days = pa.array([[(date(2024, 3, 1), float("nan"))]], pa.map_(pa.date32(), pa.float64()))
    for part in (10, 2):
        write_parquet(f"in/part.{part}.parquet", {"a": pa.array([Decimal(part)], pa.decimal128(38, 18)), "b": days})
    assert prompts_of("in", "{a} {b}") == ['2 {"2024-03-01": null}', '10 {"2024-03-01": null}']


@pytest.mark.parametrize("heat", ["21.5", "-3"])
def test_a_column_of_weather_is_not_the_sampling_temperature(heat):
    write_csv("in.csv", [["prompt", "Temperature"], ["Oslo", "1.5"], ["Rome", heat]])
    with pytest.raises(UsageError, match=rf"has {heat} on line 3.*--parameter-columns"):
        read("in.csv")
    assert [row.fields for row in read("in.csv", "{prompt}")[1]] == [{"prompt": "Oslo"}, {"prompt": "Rome"}]
    assert read("in.csv", parameter_columns=[])[1][1].metadata == {"Temperature": heat}
    assert read("in.csv", parameter_columns=["temperature"])[1][1].fields["temperature"] == float(heat)


@pytest.mark.parametrize("name", ["temperature", "stop", "n", "seed", "timeout"])
def test_an_everyday_name_is_a_parameter_only_where_nothing_says_otherwise(name):
    def fields(*others):
        write_csv("in.csv", [["id", "prompt", name, *others], ["a", "Hi", "1", *"1" * len(others)]])
        return read("in.csv")[1][0].fields

    assert name in fields()
    assert name in fields("max_tokens", "city")
    for others in (["city"], ["images", "city"]):
        with pytest.raises(UsageError, match=f"'{name}' could be .* --parameter-columns {name}"):
            fields(*others)


def test_an_option_says_exactly_which_columns_are_parameters(mocked):
    write_csv("in.csv", [["prompt", "Seed", "stop", "city"], ["Hi", "3", "Main Street", "Oslo"]])
    run = mocked("in.csv", "out")
    assert (run.status, "--parameter-columns seed,stop" in run.log, Path("out").exists()) == (2, True, False)
    for bad in (["city"], ["top_p"], ["seed", "--template", "{prompt}"]):
        run = mocked("in.csv", "out", "--parameter-columns", *bad)
        assert (run.status, "--parameter-columns" in run.log) == (2, True)
    assert mocked("in.csv", "out", "--parameter-columns", "Seed").status == 0
    assert mocked("in.csv", "data", "--parameter-columns", "").status == 0
    (chosen,), (data,) = records("out"), records("data")
    assert (chosen["seed"], chosen["metadata"]) == (3, {"stop": "Main Street", "city": "Oslo"})
    assert (data["seed"] != 3, data["metadata"]) == (True, {"Seed": "3"} | chosen["metadata"])
    assert mocked("in.csv", "out", "--parameter-columns", "").status == 1


def test_pictures_inside_parquet_are_images_and_part_of_the_digest():
    def rows(content, column, **options):
        cells = [{"bytes": content, "path": "a.png"}, {"bytes": None, "path": "b.png"}, None]
        write_parquet("in.parquet", {"prompt": ["a", "b", "c"], column: cells})
        source, found = read("in.parquet", **options)
        return source.digest, [row.fields.get("images") for row in found]

    digest, images = rows(b"\x89one", "image", template="{prompt}", image_column="image")
    assert images == [[b"\x89one"], ["b.png"], None]
    assert rows(b"\x89one", "images") == (digest, images)
    assert rows(b"\x89two", "images")[0] != digest


def test_the_time_to_read_parquet_follows_its_columns():
    def seconds(columns):
        write_parquet("in.parquet", {"prompt": ["a"]} | {f"c{number}": [1] for number in range(columns)})
        start = process_time()
        assert len(read("in.parquet")[1][0].metadata) == columns
        return process_time() - start

    assert seconds(3000) < 30 * seconds(300)
