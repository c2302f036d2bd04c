"""A title that mentions a prompt is not the header."""

from contextlib import closing

import pytest

from tprank.batch_job.csv_table import find_header
from tprank.batch_job.layout import Layout
from tprank.batch_job.rows import InputFile
from tprank.batch_job.text_file import TextFile
from tprank.errors import TprankError


def header_line(tmp_path, text):
    (tmp_path / "in.csv").write_text(text)
    with closing(InputFile(tmp_path / "in.csv")) as file:
        return find_header(TextFile(file), Layout()).line


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("Prompt, test set 3\nid,prompt\n1,hello\n", 2),
        ("Prompt;;\nid;prompt;x\n1;hello;2\n", 2),
        ("id,prompt\n1,prompt\n", 1),
        ("prompt,topic\nhello,a\n", 1),
        ('prompt\n"Translate: delay, prompt, swift"\n', 1),
    ],
)
def test_the_header_is_told_from_a_title(tmp_path, text, line):
    assert header_line(tmp_path, text) == line


def test_two_lines_that_could_be_the_header_are_refused(tmp_path):
    with pytest.raises(TprankError, match="lines 1 and 2"):
        header_line(tmp_path, "prompt\nTranslate: delay, prompt, swift\n")
