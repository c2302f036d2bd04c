"""Files as people save them give the rows of clean ones, and what is ambiguous is named."""

import csv
import gzip
import io
import json
import os
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batch_job.files import opened, rows_of
from tprank import TprankError, charset
from tprank.batch_job.readers.table import InputFile
from tprank.batch_job.readers.text_file import ROW_CHARS
from tprank.batch_job.rows import Kind, Row

TABLE = 'id,prompt,top_p,Topic\na,"Café, “crème”",0.5,food\nb,"Two\nlines; ""quoted""",,misc\n'
TABLE_ROWS = [
    ("a", {"prompt": "Café, “crème”", "top_p": 0.5}, {"Topic": "food"}),
    ("b", {"prompt": 'Two\nlines; "quoted"'}, {"Topic": "misc"}),
]
OBJECTS = [{"id": "a", "prompt": "Café", "max_tokens": 3}, {"prompt": "Two\nlines", "metadata": {"k": [1]}}]
OBJECT_ROWS = [("a", {"prompt": "Café", "max_tokens": 3}, None), (2, {"prompt": "Two\nlines"}, {"k": [1]})]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
TEXT_ROWS = [(1, {"prompt": "Café, “crème”"}, None), (2, {"prompt": "  indented; too"}, None)]
CLEAN = {
    "in.csv": (TABLE, TABLE_ROWS),
    "in.jsonl": (JSON_LINES, OBJECT_ROWS),
    "in.json": (json.dumps(OBJECTS, indent=2, ensure_ascii=False), OBJECT_ROWS),
    "in.txt": ("Café, “crème”\n  indented; too\n", TEXT_ROWS),
}
SAVES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\t\n".encode(),
    "end-of-file mark": lambda text: f"{text}\x1a".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstd(text.encode()),
    "zstd of utf-16, in two frames": lambda text: zstd(text.encode("utf-16")[:9]) + zstd(text.encode("utf-16")[9:]),
}


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("input")

    def read(name, content, encoding=None, given_format=None):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with opened(folder / name, encoding=encoding, given_format=given_format) as source:
            return source, rows_of(source)

    return read


def said(rows):
    assert [row.fault for row in rows] == [None] * len(rows)
    return [(row.id, row.fields, row.metadata) for row in rows]


def table(delimiter, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(csv.reader(io.StringIO(TABLE)))
    return text.getvalue()


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", CLEAN)
def test_how_a_file_is_saved_changes_neither_its_rows_nor_its_digest(read, name, save):
    text, expected = CLEAN[name]
    source, rows = read(name, SAVES[save](text))
    assert said(rows) == expected
    assert source.digest == read(name, text)[0].digest


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", table(";").replace("0.5", "0,5")),
        ("in.csv", table("|")),
        ("in.csv", table(",", quoting=csv.QUOTE_ALL)),
        ("in.csv", "sep=:\n" + table(":")),
        ("in.csv", TABLE.replace("id,prompt,top_p", "ID,Prompt ,Top P")),
        ("in.csv", 'My prompts,,,\n"Exported, by me",,,\n,,,\n' + TABLE),
        ("in.csv", "Prompt\n\n" + TABLE),
        ("in.csv", table(",", lineterminator=",,\n") + ",,,,,\n"),
        ("in.csv", TABLE.replace("food\n", "food\n\ufeffid,prompt,top_p,Topic\n")),
        ("in.csv", f"```csv\n{TABLE}```\n"),
        (
            "in.csv",
            'id, prompt, top_p, Topic\na, "Café, “crème”", 0.5, food\nb, "Two\nlines; ""quoted""", , misc',
        ),
        ("in.tsv", table("\t")),
        ("in.txt", table("\t")),
    ],
)
def test_tables_as_spreadsheets_and_people_write_them(read, name, text):
    assert said(read(name, text)[1]) == TABLE_ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.json", json.dumps(OBJECTS)),
        ("in.json", "[" + ",\n".join(map(json.dumps, OBJECTS)) + ",\n]\n"),
        ("in.jsonl", "\n".join(json.dumps(row, indent=2) for row in OBJECTS)),
        ("in.json", f"```json\n// mine\n{json.dumps(OBJECTS, indent=1)}\n```\n"),
        ("in.jsonl", f"# mine\n{JSON_LINES}"),
        ("in.jsonl", JSON_LINES.replace("3}", '3.0, "seed": null}')),
        ("in.txt", JSON_LINES),
        ("requests", json.dumps(OBJECTS, indent=2)),
    ],
)
def test_json_as_tools_and_people_write_it(read, name, text):
    assert said(read(name, text)[1]) == OBJECT_ROWS


@pytest.mark.parametrize(("name", "pack"), [("in.csv.gz", gzip.compress), ("in.CSV.zst", zstd)])
def test_the_format_of_a_compressed_file_is_that_of_its_inner_name(read, name, pack):
    assert said(read(name, pack(b"prompt\nHello\n"))[1]) == [(1, {"prompt": "Hello"}, None)]


def test_a_file_that_unpacks_past_the_limit_is_refused(read):
    with pytest.raises(TprankError, match="unpacks to more than 256 MiB and 500 times its size"):
        read("in.txt.zst", zstd(b"\n" * 2**22) * 65)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"custom_id": "a", "url": "/v1/embeddings", "body": {}}, "openai"),
        ({"url": "/v1/completions", "body": {"prompt": "a"}}, "openai"),
        ({"custom_id": "a", "body": {"prompt": "a"}}, "openai"),
        ({"id": "a", "prompt": "a", "body": "a review"}, "json"),
        ({"prompt": "a", "url": "https://example.org", "body": {"html": ""}}, "json"),
        ({"custom_id": "a", "id": 7, "prompt": "a"}, "json"),
    ],
)
def test_only_openais_lines_are_read_as_such_and_all_keep_the_digest_that_the_first_release_gave(read, fields, kind):
    _, (row,) = read("in.jsonl", json.dumps(fields))
    assert row.kind == kind
    rest = {name: value for name, value in fields.items() if name != "custom_id"}
    assert json.loads(row.canonical()) == [1, ["openai", fields.get("custom_id", 1), rest, None]]


def test_in_a_table_of_one_column_a_comma_is_part_of_the_prompt(read):
    rows = read("in.csv", 'Prompt\nHello, you; there\n"Quoted, too"\n')[1]
    assert [row.fields["prompt"] for row in rows] == ["Hello, you; there", "Quoted, too"]


def test_cells_become_parameters_and_the_user_is_told(read):
    header = "Title\nprompt;Max Tokens;ignore_eos;stop;logit_bias;seed;notes\n"
    source, rows = read("in.csv", header + f'hi;16.0;TRUE; end;{{"5": 1}};{2**62 + 1};x\n')
    expected = {"max_tokens": 16, "ignore_eos": True, "stop": " end", "logit_bias": {"5": 1}, "seed": 2**62 + 1}
    assert said(rows) == [(1, {"prompt": "hi", **expected}, {"notes": "x"})]
    notes = "\n".join(source.notes)
    assert "header is on line 2" in notes
    assert "parameters: max_tokens, ignore_eos, stop, logit_bias, seed" in notes
    assert "metadata: 'notes'" in notes


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"Hello, world;1;extra", "3 cells and the header has 2"),
        (b"Hello;1;", "3 cells and the header has 2"),
        (b"Hello", "1 cells and the header has 2"),
        (b'"Hello" she said;1', "starts with a quote"),
        (b"Hello;1.500", "max_tokens: '1.500' is ambiguous"),
        (b"Hello;1,500", "max_tokens: '1,500' is ambiguous"),
        (b"Hello;1.2E+15", "whole number"),
        (b"Hello;#DIV/0!", "not a plain number"),
        (b"\xff\xfe;1", "not valid UTF-8"),
    ],
)
def test_a_bad_table_row_has_its_line_and_harms_no_other(read, line, message):
    start = 'prompt;max_tokens\n"one\ntwo";1\n\n'.encode("utf-8-sig")
    first, bad, last = read("in.csv", start + line + b"\nlast;2\n", "UTF-8")[1]
    assert (bad.number, bad.line) == (2, 5)
    assert message in str(bad.fault)
    assert said([first, last]) == [
        (1, {"prompt": "one\ntwo", "max_tokens": 1}, None),
        (3, {"prompt": "last", "max_tokens": 2}, None),
    ]


@pytest.mark.parametrize("first", [b'{"prompt": "cut', b'{"prompt": "a",', b"[1, 2]", b"{", b"[" * 9999 + b"]"])
def test_a_broken_first_line_is_one_bad_row(read, first):
    bad, *rest = read("in.jsonl", first + b'\n{"prompt": "b"}\n{"prompt": "c"}\n')[1]
    assert bad.fault
    assert [row.fields["prompt"] for row in rest] == ["b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "id,question\n1,Why?\n", "line 1: no column is named 'prompt'.*--format text"),
        ("in.csv", "prompt,Prompt\na,b\n", "line 1: two columns are named 'prompt'"),
        ("in.csv", 'id,prompt\n1,fine\n2,"open\n3,next\n', "line 3: a quote opens here and isn't closed"),
        ("in.txt", "prompt\nHello\n", "line 1: .*--format csv or --format text"),
        ("in.txt", "Hello\nquick, prompt, fast\n", "line 2: .*--format csv or --format text"),
        ("in.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: the row is not valid JSON"),
        ("in.json", '[\n{"prompt": "a"},\n', "never closed"),
        ("in.json", '[\n{"prompt": "a"}\n]\n[]', "line 4: there is more after"),
        (
            "in.jsonl",
            '{"title": "a", "body": "b"}',
            "no column is named 'prompt'; there are 'title', 'body'.*--template",
        ),
        ("in.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-9], "damaged or cut short"),
        ("in.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-8] + bytes(8), "damaged or cut short"),
        ("in.jsonl.zst", zstd(JSON_LINES.encode())[:-9], "damaged or cut short"),
        ("in.jsonl.gz", gzip.compress(gzip.compress(b"{}")), "compressed twice"),
        ("in.xlsx", b"PK\x03\x04rest", "can't read .* as a workbook"),
        ("in.xlsx", "Not found", "can't read .* as a workbook"),
        ("in.parquet", "version 1", "can't read .* as Parquet"),
        ("in.bin", b"\0\0\1\2" * 50, "is not text"),
        ("in.csv", "prompt\n\n", "has no rows"),
        ("in.csv", "", "has no rows"),
        ("in.json", "[]", "has no rows"),
    ],
)
def test_a_file_whose_rows_are_in_doubt_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(TprankError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("crème", "cp1252"),
        ("päivää", "cp1252"),
        ("małym", "cp1250"),
        ("Günaydın", "cp1254"),  # noqa: RUF001
        ("Привет", "cp1251"),
        ("こんにちは", "cp932"),
        ("crème", "mac_roman"),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_code_page_is_never_guessed_and_its_reading_is_shown(read, word, encoding, pack):
    content = pack(("plain\n" * 12_000 + f"Say {word} now\n").encode(encoding))
    with pytest.raises(
        TprankError, match=r"is not UTF-8, and could read .*; name its encoding with --encoding"
    ) as error:
        read("in.txt", content)
    assert f"{word!r} in {encoding}" in str(error.value)
    assert read("in.txt", pack(word.encode(encoding)), encoding)[1][0].fields == {"prompt": word}


def test_a_code_page_with_some_bytes_that_pass_for_utf8_is_not_utf8(read):
    with pytest.raises(TprankError, match="in gb18030"):
        read("in.txt", "职业\n今天天气很好\n".encode("gbk"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("é", "utf-8"),
        ("Café, with a \0 in the prompt", "utf-8"),
        ("1. 不迈上不译上", "utf-16"),
        ("Привет, мир\n", "utf-16-le"),
    ],
)
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_short_file_in_unicode_is_read_rightly(read, text, encoding, end):
    _, (row,) = read("in.txt", (text + end).encode(encoding))
    assert row.fields == {"prompt": text.strip()}


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("Café\nÉcris l'été".encode()[:-1], "utf-8"),
        ("Café\nHello".encode("utf-16")[:-1], "utf-16"),
        ("Café\n".encode() + "Café\n".encode("cp1252"), "utf-8"),
    ],
)
def test_a_damaged_file_needs_its_encoding_named_and_then_loses_only_that_row(read, content, encoding):
    with pytest.raises(TprankError, match="with --encoding"):
        read("in.txt", content)
    good, bad = read("in.txt", content, encoding)[1]
    assert good.fields == {"prompt": "Café"}
    assert f"the row is not valid {encoding}" in str(bad.fault)


def test_a_line_of_windows_1252_far_into_a_utf8_file_is_a_bad_row(read):
    *good, bad = read("in.txt", "Café\n".encode() * 20_000 + "Café\n".encode("cp1252"))[1]
    assert {row.fields["prompt"] for row in good} == {"Café"}
    assert "not valid UTF-8" in str(bad.fault)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("line", ["今天天气很好😀😀", "[{[{[{}]}]}] \x1b\x07 €€€ ±±±"])
def test_unicode_is_read_however_long_or_odd(read, encoding, line):
    for start in ("a", "ab", "abc", "abcd"):  # so that a character lies across the end of what the library sees
        rows = read("in.txt", (start + f"\n{line}" * 4000).encode(encoding), given_format="text")[1]
        assert {row.fields["prompt"] for row in rows} == {start, line}


@pytest.mark.parametrize("text", ["今天天气很好。", "😀", "я", "é好😀", "Привет\0 мир"])
@pytest.mark.parametrize("start", [0, 2**15 - 2, 2**16 - 2])
def test_utf8_without_a_break_is_known_wherever_the_sample_begins_and_ends(text, start):
    for shift in range(4):
        assert charset.encoding_of(io.BytesIO(b"a" * (start + shift) + text.encode() * 40_000)) == "UTF-8"


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("yes|no", "yes|no"),
        (" a| b", " a| b"),
        ("[12]", "[12]"),
        ("7", "7"),
        ('"a"|"b"', '"a"|"b"'),
        ('"\\\\d"', "\\d"),
    ],
)
@pytest.mark.parametrize("name", ["regex", "cache_salt"])
def test_a_text_parameter_is_its_cell_or_the_json_string_in_it(read, name, cell, value):
    (row,) = read("in.csv", f'prompt,{name}\nHi,"{cell.replace(chr(34), chr(34) * 2)}"\n')[1]
    assert row.fields == {"prompt": "Hi", name: value}


def test_very_long_cells_are_read_and_an_endless_row_is_skipped(read):
    long = "word " * 400_000
    assert read("in.csv", f'id,prompt\n1,"{long}"\n')[1][0].fields == {"prompt": long}
    assert read("in.json", json.dumps([{"prompt": long}] * 2))[1][1].fields == {"prompt": long}
    endless, last = read("in.txt", "x" * (ROW_CHARS + 10) + "\nlast\n")[1]
    assert "no request can hold" in str(endless.fault)
    assert (last.line, last.fields) == (2, {"prompt": "last"})


@pytest.mark.parametrize("name", ["in.csv", "in.json", "in.jsonl"])
def test_memory_does_not_grow_with_the_input(tmp_path, name):
    row = json.dumps({"prompt": "x" * 4000})
    contents = {"in.csv": "prompt\n" + f"{'x' * 4000}\n" * 1000, "in.json": f"[{','.join([row] * 1000)}]"}
    (tmp_path / name).write_text(contents.get(name, f"{row}\n" * 1000))
    tracemalloc.start()
    try:
        with opened(tmp_path / name) as source:
            assert source.rows == 1000
        assert tracemalloc.get_traced_memory()[1] < 2**20  # a quarter of the file
    finally:
        tracemalloc.stop()


def test_a_pipe_is_refused_and_a_change_is_noticed(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TprankError, match="not a regular file"):
        InputFile(tmp_path / "pipe")
    (tmp_path / "in.txt").write_text("one\n")
    with opened(tmp_path / "in.txt") as source:
        (tmp_path / "in.txt").write_text("another\n")
        with pytest.raises(TprankError, match="changed while"):
            rows_of(source)


PROMPTS = st.lists(st.text(' ,;\t"\nab\\{[é😀\u2028\0', max_size=9).map("<{}>".format), min_size=1, max_size=5)


@settings(max_examples=50)
@given(PROMPTS, st.sampled_from(",;\t"), st.sampled_from([None, 0, 2]))
def test_what_the_standard_library_writes_is_read_back(read, prompts, delimiter, indent):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    objects = json.dumps([{"prompt": prompt} for prompt in prompts], indent=indent, ensure_ascii=False)
    for name, content in (("in.csv", text.getvalue()), ("in.json", objects)):
        assert [row.fields["prompt"] for row in read(name, content.encode("utf-8-sig"))[1]] == prompts


JUNK = [
    b"prompt",
    b'"prompt"',
    b"sep=",
    b"\xff\xfe",
    b"\xe9",
    b"seed",
    *(bytes([byte]) for byte in b'{}[]",;:\n\r\0 1'),
]


@settings(max_examples=200)
@given(st.sampled_from(list(CLEAN)), st.lists(st.sampled_from(JUNK), max_size=20).map(b"".join))
def test_any_bytes_give_numbered_rows_or_a_message(read, name, content):
    try:
        source, rows = read(name, content)
    except TprankError:
        return
    assert [row.number for row in rows] == list(range(1, source.rows + 1))


ANY_TEXT = st.text(st.characters(), max_size=8)


@given(st.none() | st.integers() | ANY_TEXT, ANY_TEXT, st.sampled_from([None, {}, {"a": "b"}]))
def test_a_tables_row_is_digested_as_the_stored_format_says(row_id, prompt, metadata):
    row = Row(7, 9, Kind.PLAIN, row_id, {"prompt": prompt}, metadata)
    content = ["plain", 7 if row_id is None else str(row_id), {"prompt": prompt}, metadata]
    assert row.canonical() == json.dumps([7, content], sort_keys=True).encode()
