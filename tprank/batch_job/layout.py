"""What the command line says of the input: templates of its text, and the columns that must therefore be there."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tprank.batch_job.cells import matching_columns, plain_name
from tprank.batch_job.rows import UsageError
from tprank.errors import TprankError
from tprank.protocol.requests import quote

HEADER_WITHIN = 100
"""The lines at a table's top among which its header is sought."""

_MARK = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_LITERAL_BRACES = "{{ and }} are braces that stay text"
_FIGURE = re.compile(r"[-+.,:/ 0-9]+")
_LISTED_COLUMNS = 40


class Template:
    """Text with `{column}` for a cell. All that is between the braces is the name, so nothing in it is evaluated."""

    def __init__(self, text: str, option: str) -> None:
        self.text, self.option = text, option
        self.columns: list[str] = []
        for mark in _MARK.finditer(text):
            if mark[1] and mark[1].strip():
                self.columns.append(mark[1])
            elif mark[0] not in ("{{", "}}"):
                fault = f"has {quote(mark[0])} at character {mark.start() + 1}, which names no column"
                raise UsageError(f"{fault}; {{column}} is a cell, and {_LITERAL_BRACES}", option)
        if re.search("[\ud800-\udfff]", text):
            raise UsageError("is not valid UTF-8", option)

    def filler(self, columns: list[str]) -> Callable[..., str]:
        """A function of these columns' texts, which puts each in its places as it is."""
        return _MARK.sub(lambda mark: f"{{{columns.index(mark[1])}}}" if mark[1] else mark[0], self.text).format


@dataclass(frozen=True)
class Layout:
    """How the input's columns make a row. Without templates, a table has a `prompt` column."""

    templates: dict[str, Template] = field(default_factory=dict)  # by the field that each fills
    id_column: str | None = None
    image_column: str | None = None
    sheet: str | None = None
    has_continuations: bool = False  # whether a `continuation` column is text to score, rather than metadata

    @cached_property
    def template_columns(self) -> list[str]:
        return list({name: None for template in self.templates.values() for name in template.columns})

    @cached_property
    def named(self) -> dict[str, str]:
        """The columns that options name, each with its option."""
        named = {name: template.option for template in self.templates.values() for name in template.columns}
        others = {"id_column": self.id_column, "image_column": self.image_column}
        return named | {name: option for option, name in others.items() if name is not None and name not in named}

    @cached_property
    def needed(self) -> set[str]:
        """The plain names that a table's header must have."""
        return {*map(plain_name, self.named), *([] if self.templates else ["prompt"])}

    def describe(self) -> dict[str, Any]:
        """The options that shape the rows, for the job's parameters."""
        texts = {"template" if name == "prompt" else name: template.text for name, template in self.templates.items()}
        return texts | {"id_column": self.id_column, "image_column": self.image_column}

    def is_header(self, titles: Sequence[str]) -> bool:
        return self.needed <= set(map(plain_name, titles))

    def likeliest(self, candidates: Sequence[Sequence[str]]) -> int:
        """Which of several lines with the needed names is the header, and not a title above it or a row below."""

        def likeness(number: int) -> tuple[bool, int, int]:
            filled = [title.strip() for title in candidates[number] if title.strip()]
            is_a_row = number > 0 and any(_FIGURE.fullmatch(title) for title in filled)
            return not is_a_row, len(filled), len(self.named.keys() & filled)

        return max(range(len(candidates)), key=likeness)

    def check_header(self, place: str, columns: Sequence[str]) -> None:
        """Refuse a table that lacks a needed column, or in which a name that is used could mean two."""
        self.check_named(place, columns)
        if not self.templates:
            names = list(map(plain_name, columns))
            if "prompt" not in names:
                raise no_prompt(place, columns)
            for name in names:
                if name and names.count(name) > 1:
                    raise TprankError(f"{place}: two columns are named {quote(name)}; rename one")

    def check_named(self, place: str, columns: Sequence[str]) -> None:
        for name, option in self.named.items():
            if len(found := matching_columns(name, columns)) > 1:
                raise TprankError(f"{place}: two columns are named {quote(name)}; rename one")
            if not found:
                advice = f"; {_LITERAL_BRACES}" if not re.fullmatch(r"[\w .-]+", name) else ""
                raise UsageError(f"{place}: no column is named {quote(name)}; {listed(columns)}{advice}", option)

    def no_header(self, path: Path, top: Sequence[tuple[str, Sequence[str]]], advice: str = "") -> TprankError:
        """The error for a table none of whose `top` lines is the header. It gives the likeliest, and its place."""
        if not top:
            return TprankError(f"{path} has no rows")

        def likeness(line: tuple[str, Sequence[str]]) -> tuple[int, bool]:
            names = set(map(plain_name, line[1])) - {""}
            return len(self.needed & names), len(names) > 1

        place, titles = max(top, key=likeness)
        try:
            self.check_named(f"{path}, {place}", titles)
        except TprankError as error:
            return error
        return no_prompt(f"{path}, {place}", titles, advice)


def no_prompt(place: str, columns: Sequence[str], advice: str = "") -> TprankError:
    return TprankError(
        f"{place}: no column is named 'prompt'; {listed(columns)}; "
        f"make the prompt from them with --template '... {{column}} ...'{advice}"
    )


def listed(columns: Sequence[str]) -> str:
    names = [quote(name.strip()) for name in columns if name.strip()]
    more = f" and {len(names) - _LISTED_COLUMNS:,} more" if len(names) > _LISTED_COLUMNS else ""
    return f"there {'is' if len(names) == 1 else 'are'} {', '.join(names[:_LISTED_COLUMNS]) or 'none'}{more}"
