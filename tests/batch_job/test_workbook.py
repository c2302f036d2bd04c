"""A cell that its user sees as filled is never read as empty, and a sheet's cost follows its cells."""

import zipfile

import openpyxl
import pytest

from tests.batch_job.files import prompts_of, read, write_workbook
from tprank import TprankError


def edit_sheet(old, new):
    with zipfile.ZipFile("in.xlsx") as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    sheet = parts["xl/worksheets/sheet1.xml"].replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
    assert old in sheet
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        for name, text in (parts | {"xl/worksheets/sheet1.xml": sheet.replace(old, new)}).items():
            archive.writestr(name, text)


@pytest.mark.parametrize("margin", [[], [None, None]])
def test_an_error_or_an_uncalculated_formula_fails_its_row(margin):
    write_workbook("in.xlsx", sheet=[[*margin, cell] for cell in ("body", "good", "#N/A", "bad", '=A2&"!"')])
    good, error, bad, formula = prompts_of("in.xlsx", "{body}")
    assert (good, bad) == ("good", "bad")
    assert "'body' holds the error #N/A" in error
    assert "'body' holds a formula that was saved without its value" in formula


def test_such_a_cell_is_copied_where_no_model_gets_it():
    write_workbook("in.xlsx", sheet=[["prompt", "ratio"], ["a", "#DIV/0!"], ["b", 2, "=1+1"]])
    assert [row.metadata for row in read("in.xlsx")[1]] == [{"ratio": "#DIV/0!"}, {"ratio": "2", "column 3": "=1+1"}]
    assert prompts_of("in.xlsx", "{prompt}") == ["a", "b"]


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        ("><f>1+1</f><v>2</v>", "<2>"),
        (' t="str"><f>1+1</f><v></v>', "<>"),
        ("><f>1+1</f><v>0</v>", "saved without its value"),  # XlsxWriter's, in a workbook that asks to be calculated
    ],
)
def test_a_formula_has_the_value_that_was_calculated(stored, text):
    write_workbook("in.xlsx", sheet=[["id", "sum"], [1, "=1+1"]])
    edit_sheet("><f>1+1</f><v></v>", stored)
    assert text in prompts_of("in.xlsx", "<{sum}>")[0]


def test_each_cell_of_a_merged_range_has_its_value():
    rows = [
        ["Sales"],
        ["item", "body", "note"],
        ["Kettle", "good"],
        [None, "leaks", "x"],
        ["Pan", "fine"],
        [None, "ok"],
    ]
    write_workbook("in.xlsx", ["B1:D1", "B3:B4", "C5:D5"], sheet=[[None, *row] for row in rows])
    assert prompts_of("in.xlsx", "{item}|{body}|{note}") == ["Kettle|good|", "Kettle|leaks|x", "Pan|fine|fine", "|ok|"]


def test_a_far_stray_cell_is_named_before_the_sheet_is_allocated():
    write_workbook("in.xlsx", sheet=[["prompt"], ["a"]])
    book = openpyxl.load_workbook("in.xlsx")
    book.active["AB1048576"].number_format = "0.00"
    book.save("in.xlsx")
    assert prompts_of("in.xlsx", None) == ["a"]
    book.active["AB1048576"] = " "
    book.save("in.xlsx")
    with pytest.raises(TprankError, match="reaches as far as AB1048576"):
        read("in.xlsx")


def test_beside_a_codebook_the_user_is_asked_for_the_sheet():
    codebook = [["Column", "Meaning"], ["id", "Key"], ["body", "The review"]]
    write_workbook("in.xlsx", Data=[["id", "body"], [1, "good"]], Codebook=codebook)
    with pytest.raises(TprankError, match=r"several sheets .* 'Data', 'Codebook'") as error:
        read("in.xlsx", "{body}")
    assert error.value.field == "sheet"
    assert prompts_of("in.xlsx", "{body}", sheet="Data") == ["good"]
    write_workbook("in.xlsx", Data=[["id", "review"], [1, "good"]], Codebook=codebook)
    with pytest.raises(TprankError, match=r"sheet 'Codebook'.*looks like a row.*--sheet"):
        read("in.xlsx", "{body}")


def write_ods(*rows):
    """Each row is the XML of its cells."""
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    lines = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    sheet = f'<office:spreadsheet><table:table table:name="one">{lines}</table:table></office:spreadsheet>'
    with zipfile.ZipFile("in.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        body = f"<office:body>{sheet}</office:body>"
        archive.writestr("content.xml", f"<office:document-content {spaces}>{body}</office:document-content>")


def ods_cell(text, value=""):
    return f'<table:table-cell office:value-type="string" {value}><text:p>{text}</text:p></table:table-cell>'


@pytest.mark.parametrize("lost", [ods_cell("#N/A", 'office:string-value=""'), "<table:covered-table-cell/>"])
def test_in_another_format_an_empty_cell_is_not_trusted(lost):
    write_ods(ods_cell("name") + ods_cell("body"), ods_cell("ann") + ods_cell("good"), ods_cell("bob") + lost)
    assert prompts_of("in.ods", "{name}") == ["ann", "bob"]
    with pytest.raises(TprankError, match=r"line 3: a cell that the job needs reads as empty.*as \.xlsx"):
        read("in.ods", "{body}")
    write_ods(ods_cell("body"), lost, ods_cell("good"))
    with pytest.raises(TprankError, match="line 2: a cell that the job needs"):
        read("in.ods", "{body}")
