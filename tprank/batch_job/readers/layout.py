"""What the command line says of the input: templates of its text, and the columns that must therefore be there."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from tprank.batch_job.readers.cells import matching_columns, plain_name
from tprank.errors import TprankError, UsageError
from tprank.protocol.faults import quote

Quoting = Literal["double", "backslash", "none"]

_MARK = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_LITERAL_BRACES = "{{ and }} are braces that stay text"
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
                fault = f"the template has {quote(mark[0])} at character {mark.start() + 1}, which names no column"
                raise UsageError(f"{fault}; {{column}} is a cell, and {_LITERAL_BRACES}", option)
        if re.search("[\ud800-\udfff]", text):
            raise UsageError("the template is not valid UTF-8", option)

    def filler(self, columns: list[str]) -> Callable[..., str]:
        """A function of these columns' texts, which puts each in its places as it is."""
        return _MARK.sub(lambda mark: f"{{{columns.index(mark[1])}}}" if mark[1] else mark[0], self.text).format


@dataclass(frozen=True)
class InputLayout:
    """How the input's columns make a row. Without templates or recordings, a table has a `prompt` column."""

    templates: dict[str, Template] = field(default_factory=dict)  # by the field that each fills
    id_column: str | None = None
    image_column: str | None = None
    audio_column: str | None = None
    is_recordings: bool = False  # whether the input is a folder of them
    sheet: str | None = None
    has_continuations: bool = False  # whether a `continuation` column is text to score, rather than metadata
    header_lines: tuple[int, int] | None = None  # the first and the last
    column_names: list[str] | None = None
    quoting: Quoting | None = None
    parameter_columns: list[str] | None = None  # None leaves it to their names
    is_begun: bool = False  # the output has lines, whose digests show whether the columns are read as they were

    @cached_property
    def template_columns(self) -> list[str]:
        return list({name: None for template in self.templates.values() for name in template.columns})

    @cached_property
    def named(self) -> dict[str, str]:
        """The columns that options name, each with its option."""
        named = {name: template.option for template in self.templates.values() for name in template.columns}
        others = {"id_column": self.id_column, "image_column": self.image_column, "audio_column": self.audio_column}
        return named | {name: option for option, name in others.items() if name is not None and name not in named}

    @property
    def has_prompt_column(self) -> bool:
        return not (self.templates or self.audio_column or self.is_recordings)

    @cached_property
    def needed(self) -> set[str]:
        """The plain names that a table's header must have."""
        return {*map(plain_name, self.named), *(["prompt"] if self.has_prompt_column else [])}

    def folder_of(self, path: Path) -> Path:
        """The folder from which the paths in this input's rows start."""
        return path if self.is_recordings else path.parent

    def describe(self) -> dict[str, Any]:
        """The options that shape the rows, for the job's parameters."""
        texts = {"template" if name == "prompt" else name: template.text for name, template in self.templates.items()}
        return texts | {
            "id_column": self.id_column,
            "image_column": self.image_column,
            "audio_column": self.audio_column,
        }

    def is_header(self, titles: Sequence[str]) -> bool:
        return self.needed <= set(map(plain_name, titles))

    def check_header(self, place: str, columns: Sequence[str]) -> None:
        """Refuse a table that lacks a needed column, or in which a name that is used could mean two."""
        self.check_named(place, columns)
        if self.has_prompt_column:
            names = Counter(map(plain_name, columns))
            if "prompt" not in names:
                raise no_prompt(place, columns)
            for name, count in names.items():
                if name and count > 1:
                    raise _named_twice(place, name)

    def check_named(self, place: str, columns: Sequence[str]) -> None:
        for name, option in self.named.items():
            if len(found := matching_columns(name, columns)) > 1:
                raise _named_twice(place, name)
            if not found:
                advice = f"; {_LITERAL_BRACES}" if not re.fullmatch(r"[\w .-]+", name) else ""
                raise UsageError(f"{place}: no column is named {quote(name)}; {listed(columns)}{advice}", option)


def _named_twice(place: str, name: str) -> TprankError:
    return TprankError(f"{place}: two columns are named {quote(name)}; rename one")


def no_prompt(place: str, columns: Sequence[str], advice: str = "") -> TprankError:
    return TprankError(
        f"{place}: no column is named 'prompt'; {listed(columns)}; "
        f"make the prompt from them with --template '... {{column}} ...'{advice}"
    )


def listed(columns: Sequence[str]) -> str:
    names = [quote(name.strip()) for name in columns if name.strip()]
    more = f" and {len(names) - _LISTED_COLUMNS:,} more" if len(names) > _LISTED_COLUMNS else ""
    return f"there {'is' if len(names) == 1 else 'are'} {', '.join(names[:_LISTED_COLUMNS]) or 'none'}{more}"
