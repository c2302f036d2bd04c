"""One rule finds the header of a CSV file and of a sheet: neither a title nor a row is taken for it."""

import csv
from pathlib import Path

import pytest

from tests.batch_job.files import prompts_of, read, write_workbook
from tprank.errors import UsageError


@pytest.fixture(params=["in.csv", "in.xlsx"])
def saved(request):
    """Saves the text of a CSV file as it is, or as a workbook, and gives the file's name."""

    def save(text):
        if request.param == "in.csv":
            Path("in.csv").write_text(text)
        else:
            write_workbook("in.xlsx", sheet=csv.reader(text.splitlines(keepends=True)))
        return request.param

    return save


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("Prompt, test set 3\nid,prompt\n1,hello\n", ["hello"]),
        ("Prompt,,\nid,prompt,x\na,hello,b\n", ["hello"]),
        ("Reviews, May\nid,prompt\n1,hello\n", ["hello"]),
        ("id,prompt\n1,prompt\n", ["prompt"]),
        ("prompt,topic\nhello,a\n", ["hello"]),
        ('prompt\n"Translate: delay, prompt, swift"\n', ["Translate: delay, prompt, swift"]),
        (",type,prompt\na,image,look\nb,prompt,hello\nc,image,bye\n", ["look", "hello", "bye"]),
        (",type,prompt\na,prompt,hello\nb,image,bye\n", ["hello", "bye"]),
        (",prompt\na,hello\nb,prompt\nc,bye\n", ["hello", "prompt", "bye"]),
        ("type,prompt,\nstory,one,\nprompt,two,a note\nstory,three,\n", ["one", "two", "three"]),
    ],
)
@pytest.mark.parametrize("template", [None, "{prompt}"])
def test_the_header_is_told_from_a_title_and_from_a_row(saved, text, prompts, template):
    assert prompts_of(saved(text), template) == prompts


def test_of_two_lines_that_could_be_the_header_the_user_names_one(saved):
    name = saved("Review,\nauthor,review\nann,good\n")
    with pytest.raises(UsageError, match=r"lines 1 and 2 could each be the header.*--header-lines"):
        read(name, "{review}")
    assert prompts_of(name, "{review}", header_lines=(2, 2)) == ["good"]
    assert prompts_of(name, "{review}", header_lines=(1, 1)) == ["author", "ann"]


@pytest.mark.parametrize(
    ("text", "row", "header"),
    [
        ("id,kind,body\n1,system,\n2,prompt,Hello\n3,reply,Hi\n4,prompt,Bye\n", 3, 1),
        ("sender,kind,body\nann,image,\nbob,prompt,Hello\ndi,link,x\n", 3, 1),
        ("Chat export\n\nid,kind,body\n1,prompt,Hello\n2,reply,Hi\n", 4, 3),
        ("Chat export\nsender,kind,body\nbob,prompt,Hello\ndi,link,x\n", 3, 2),
        ("sender,kind\n\nbob,prompt\n\ndi,link\n", 3, 1),
        ("id,kind\n1,system\n\n2,prompt\n3,reply\n", 4, 1),
        ("sender,kind\nann,image\n\nbob,prompt\ncy,prompt\n", 4, 1),
        ("id,kind\n1,image\n2,prompt,a note\n3,link\n", 3, 1),
        ("kind,body\nimage,a\nprompt,\nlink,b\n", 3, 1),
        ("sender,kind,body\nann,prompt,stop\nbob,prompt,Hi\n", 2, 1),
        ("key,kind,body\n1,prompt,id\n2,reply,Hi\n", 2, 1),
    ],
)
@pytest.mark.parametrize("template", [None, "{prompt}"])
def test_gaps_and_titles_do_not_make_a_row_the_header(saved, text, row, header, template):
    with pytest.raises(UsageError, match=rf"line {row} .* a row under line {header}, .*--header-lines {row}"):
        read(saved(text), template)


@pytest.mark.parametrize(
    "above",
    ["Reviews\nAll of May\n", "Reviews\nExported,2024-05-01\n", "Title,Reviews\nAuthor,Ann\n\n", ",Scores\n\n"],
)
def test_titles_and_notes_above_the_header_are_skipped(saved, above):
    assert prompts_of(saved(above + "text,label\ngood,pos\nbad,neg\n"), "{text}") == ["good", "bad"]


def test_neither_a_sentence_with_commas_nor_a_line_of_groups_is_a_header():
    Path("in.csv").write_text("Reviews\nRaw, unedited, complete\ntext,label\ngood,pos\n")
    assert prompts_of("in.csv", "{text}") == ["good"]
    Path("in.csv").write_text(",Sales,\nregion,2023,2024\nnorth,1,2\n")
    assert prompts_of("in.csv", "{region}") == ["north"]


@pytest.mark.parametrize("row", ["text,id,n/a", "id,text,n/a"])
def test_a_row_does_not_displace_a_whole_header(saved, row):
    name = saved(f"text,tag,count\nhello,a,\n{row}\nfoo,b,3\nbar,c,4\n")
    with pytest.raises(UsageError, match=r"lines 1 and 3 could each be the header"):
        read(name, "{text}")
    assert prompts_of(name, "{text}", header_lines=(1, 1)) == ["hello", row.split(",")[0], "foo", "bar"]


def test_a_row_does_not_stand_in_for_a_column_that_the_header_lacks(saved):
    name = saved("type,body\nimage,look\ntext,hello\nimage,bye\n")
    with pytest.raises(UsageError, match=r"line 3 .* looks like a row under line 1, where there are 'type', 'body'"):
        read(name, "{text}")


@pytest.mark.parametrize(
    "header",
    [
        'StartDate,Q1\nStart Date,"What could we\ndo better?"\n"{""ImportId"":""startDate""}","{""ImportId"":""Q""}"\n',
        "StartDate,Q1\nStart Date,What could we do better?\n",
        "Respondent ID,Q1\n,Open-Ended Response\n",
    ],
)
def test_a_surveys_further_headers_are_not_responses(saved, header):
    source, rows = read(saved(header + "1,Soup\n2,Nothing\n"), "{Q1}")
    assert [row.fields["prompt"] for row in rows] == ["Soup", "Nothing"]
    assert any("the header goes on to line" in note for note in source.notes)


def test_a_header_of_several_lines_or_of_none_is_described_by_options(saved):
    assert prompts_of(saved("item,mass\n,kg\npan,2\n"), "{item} {mass}", header_lines=(1, 2)) == ["pan 2"]
    name = saved("pan,2\ncup,1\n")
    with pytest.raises(UsageError, match="--column-names"):
        read(name, "{item}")
    assert prompts_of(name, "{item} {mass}", column_names=["item", "mass"]) == ["pan 2", "cup 1"]
    assert prompts_of(name, "{item}", column_names=["item", "mass"], header_lines=(1, 1)) == ["cup"]


def test_a_column_without_a_title_is_data(saved):
    source, rows = read(saved("prompt,,\ngood,,\nbad,call back,\n"))
    assert source.table.columns == ["prompt", ""]
    assert [row.metadata for row in rows] == [None, {"column 2": "call back"}]


def test_a_header_is_read_to_its_end(saved):
    titles = [f"{'a long question ' * 20}{number}" for number in range(300)]
    name = saved(",".join([*titles, "prompt"]) + "\n" + "1," * 300 + "hello\n")
    (row,) = read(name)[1]
    assert (row.fields, list(row.metadata)) == ({"prompt": "hello"}, titles)
