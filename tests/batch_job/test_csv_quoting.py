"""Each way of writing a quote inside a cell gives the cell's own text, or a message with the option that does."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.batch_job.files import prompts_of, write_csv
from tprank import TprankError
from tprank.errors import UsageError


def write_as_spark(texts):
    def cell(text):
        escaped = text.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if set(text) & set('",\n') else text

    Path("in.csv").write_text("id,text\n" + "".join(f"{number},{cell(text)}\n" for number, text in enumerate(texts)))


@pytest.mark.parametrize(
    "texts",
    [
        ['They said "soon" twice.', "Late, and cold."],
        ['A sign read "closed"', "Plain.", '", it began'],
        ['Two\n"lines"', r"\\server\share", "Ends, in a \\"],
    ],
)
def test_backslash_escapes_are_found(texts):
    write_as_spark(texts)
    assert prompts_of("in.csv", "{text}") == texts


def test_a_standard_file_keeps_its_backslashes():
    texts = [r'{"a": "x\"y"}', "C:\\a, b\\", "last"]
    write_csv("in.csv", [["id", "text"], *enumerate(texts)])
    assert prompts_of("in.csv", "{text}") == texts


def test_a_file_that_is_well_formed_both_ways_is_not_guessed():
    Path("in.csv").write_text('id,text\n1,"a\\"\n2,b"\n')
    with pytest.raises(TprankError, match=r"line 2: .*--quoting backslash or --quoting double"):
        prompts_of("in.csv", "{text}")
    assert prompts_of("in.csv", "{text}", quoting="double") == ["a\\", 'b"']
    assert prompts_of("in.csv", "{text}", quoting="backslash") == ['a"\n2,b']


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('a",\\\n', max_size=5).map("x{}".format), min_size=1, max_size=3))
def test_any_texts_are_read_back_from_either_kind_of_file(texts):
    write_as_spark(texts)
    assert prompts_of("in.csv", "{text}", quoting="backslash") == texts
    write_csv("in.csv", [["id", "text"], *enumerate(texts)])
    with contextlib.suppress(UsageError) if "\\" in "".join(texts) else contextlib.nullcontext():
        assert prompts_of("in.csv", "{text}") == texts
    assert prompts_of("in.csv", "{text}", quoting="double") == texts


@pytest.mark.parametrize("template", [None, "{prompt}"])
def test_tabs_without_quoting_are_named_as_the_cause(template):
    Path("in.tsv").write_text('id\tprompt\n1\t"Best ever\n2\tit is 12"\n')
    with pytest.raises(TprankError, match="--quoting none"):
        prompts_of("in.tsv", template)
    assert prompts_of("in.tsv", template, quoting="none") == ['"Best ever', 'it is 12"']


@pytest.mark.parametrize("delimiter", " \t,")
def test_rs_write_table_has_no_title_for_the_rows_names(delimiter):
    Path("in.txt").write_text('"text"|"n"\n"1"|"a \\"b\\" c"|5\n"4"|"d"|6\n'.replace("|", delimiter))
    assert prompts_of("in.txt", "{text} {n}") == ['a "b" c 5', "d 6"]


def test_a_stray_delimiter_does_not_cut_a_cell_under_a_padded_header():
    Path("in.csv").write_text("id,text,\n1,good\n2,Late, and cold\n")
    good, bad = prompts_of("in.csv", "{text}")
    assert (good, "3 cells and the header has 2" in bad) == ("good", True)
