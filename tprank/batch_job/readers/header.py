"""Finds the header among the top lines of a CSV file or a sheet.

The header is the first line that has the columns which the job needs. A title may have their names too, and so may a
row, so a later line with them is weighed by three signs of a header. Two make it the header, and with one the user is
asked.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from tprank.batch_job.readers.cells import plain_name
from tprank.batch_job.readers.layout import InputLayout, listed, no_prompt
from tprank.batch_job.readers.table_rows import PARAMETERS
from tprank.errors import TprankError, UsageError

HEADER_WITHIN = 100
"""How many lines at a table's top are looked at, not counting blank ones."""

_FIGURE = re.compile(r"[-+.,:/ ]*[0-9][-+.,:/ 0-9]*")


def is_padded(titles: Sequence[str]) -> bool:
    """Whether the author puts spaces after the delimiters, which then aren't part of a cell."""
    later = [title for title in titles[1:] if title]
    return bool(later) and all(title.startswith(" ") for title in later)


class TopLine(NamedTuple):
    """A line that isn't blank. `end` is after `number` if a quoted cell has line breaks."""

    number: int
    end: int
    cells: list[str]

    @property
    def width(self) -> int:
        """How many cells are filled. The first always counts, since pandas and R give their index no title."""
        return 1 + sum(bool(cell.strip()) for cell in self.cells[1:])

    @property
    def figures(self) -> set[int]:
        """The columns that hold a number, a date or a time."""
        return {column for column, cell in enumerate(self.cells) if _FIGURE.fullmatch(cell)}

    def cell(self, column: int) -> str:
        return self.cells[column].strip() if column < len(self.cells) else ""


@dataclass(frozen=True)
class Header:
    """A table's column titles, as they are written on `line`. Its rows follow the line `end`."""

    line: int
    end: int
    titles: list[str]
    notes: list[str]


def find_header(place: str, top: Sequence[TopLine], layout: InputLayout) -> Header | None:
    """The header, or None if no line has the columns. With --header-lines, `top` starts at the first of those."""
    if layout.column_names is not None:
        return Header(1, layout.header_lines[1] if layout.header_lines else 0, layout.column_names, [])
    found = [index for index, line in enumerate(top) if layout.is_header(line.cells)]
    if not found or (layout.header_lines and top[found[0]].number != layout.header_lines[0]):
        return None
    index = found[0] if layout.header_lines else _choose(place, top, found, layout)
    line = top[index]
    notes = [f"the header is on line {line.number}; the text above it is skipped"] if index else []
    end = max(line.end, layout.header_lines[1]) if layout.header_lines else line.end
    for below in top[index + 1 : index + 3]:
        if below.end > end and _is_survey_heading(line, below):
            end = below.end
    if end > line.end:
        notes.append(f"the header goes on to line {end}, and the rows start after it")
    return Header(line.number, end, line.cells, notes)


def _choose(place: str, top: Sequence[TopLine], found: list[int], layout: InputLayout) -> int:
    """Which of the lines that have the needed names is the header."""
    first = top[found[0]]
    if upper := _other_header(top[: found[0]], first, top[found[0] + 1 :], layout):
        raise UsageError(
            f"{place}: line {first.number} has the columns' names, but looks like a row under line {upper.number}, "
            f"where {listed(upper.cells)}; name one of those, or pass --header-lines {first.number}"
        )
    for index in found[1:]:
        signs = _signs(first, top[found[0] + 1 : index], top[index], top[index + 1 :], layout)
        if signs > 1:
            return index
        if signs:
            raise UsageError(
                f"{place}: lines {first.number} and {top[index].number} could each be the header; "
                "pass the right one's number as --header-lines"
            )
    return found[0]


def _other_header(
    above: Sequence[TopLine], line: TopLine, below: Sequence[TopLine], layout: InputLayout
) -> TopLine | None:
    """The line above of which `line`, though it has the needed names, could be a row. None if there are only titles."""
    if not above or max(each.width for each in (line, *below[:1])) < 2:
        return None
    named = [column for column, cell in enumerate(line.cells) if plain_name(cell) in layout.needed]
    has_rows_figures = any(line.figures & each.figures for each in (above[-1], *below[:1]))
    repeats = any(each.cells != line.cells and all(each.cell(at) == line.cell(at) for at in named) for each in below)
    is_like_rows = has_rows_figures or repeats
    if _known_names(line, layout) > 1 and not is_like_rows:
        return None
    is_set_apart = line.number - above[-1].end > (below[0].number - line.end if below else 1)

    def could_head(upper: TopLine) -> bool:
        if is_like_rows:
            return upper.width >= line.width or all(map(upper.cell, named))
        is_sentence = is_padded(upper.cells) and not is_padded(line.cells)
        is_dated = any(line.cell(column) for column in upper.figures - line.figures)
        return upper.width >= line.width and not (is_set_apart or is_sentence or is_dated)

    return max((each for each in above if each.width > 1 and could_head(each)), key=attrgetter("width"), default=None)


def _signs(
    first: TopLine, between: Sequence[TopLine], later: TopLine, below: Sequence[TopLine], layout: InputLayout
) -> int:
    """How many signs there are that `later` is the header, and `first` only a title."""
    if later.figures or later.cells == first.cells:
        return 0
    is_widest_yet = all(line.width < later.width for line in (first, *between) if not line.figures or line is first)
    starts_wider_rows = is_widest_yet and 2 * sum(line.width > first.width for line in below) > len(below)
    has_more_known_names = _known_names(later, layout) > _known_names(first, layout)
    columns = set().union(*(line.figures for line in below)).difference(*(line.figures for line in between))
    topped = [at for at in columns if later.cell(at) and all(_FIGURE.fullmatch(line.cell(at) or "0") for line in below)]
    if first.width >= later.width and {plain_name(first.cell(at)) for at in topped} - {"", *layout.needed}:
        return 1  # `first` has a title for those figures too, so `later` may be a row that says "n/a" there
    return starts_wider_rows + has_more_known_names + bool(topped)


def _known_names(line: TopLine, layout: InputLayout) -> int:
    """How many of a line's cells name a column that the job would use."""
    known = {"id", *layout.needed, *(() if layout.templates else PARAMETERS)}
    return len(known.intersection(map(plain_name, line.cells)))


def _is_survey_heading(header: TopLine, line: TopLine) -> bool:
    """Whether a line is one of those that Qualtrics and SurveyMonkey put between the header and the responses."""
    if header.cell(0).lower() in ("respondent id", "respondent_id"):
        return not line.cell(0) and any(cell in ("Response", "Open-Ended Response") for cell in line.cells)
    return line.cell(0).startswith('{"ImportId":') or (header.cell(0), line.cell(0)) == ("StartDate", "Start Date")


def no_header(
    path: str, top: Sequence[tuple[str, Sequence[str]]], layout: InputLayout, advice: str = ""
) -> TprankError:
    """The error for a table none of whose `top` lines is the header. It gives the likeliest, and its place."""
    if not top:
        return TprankError(f"{path} has no rows")

    def likeness(line: tuple[str, Sequence[str]]) -> tuple[int, bool]:
        names = set(map(plain_name, line[1])) - {""}
        return len(layout.needed & names), len(names) > 1

    place, titles = top[0] if layout.header_lines else max(top, key=likeness)
    advice += "; a table without a header takes its names from --column-names"
    try:
        layout.check_named(f"{path}, {place}", titles)
    except UsageError as error:
        return UsageError(error.message + advice, error.field)
    return no_prompt(f"{path}, {place}", titles, advice)
