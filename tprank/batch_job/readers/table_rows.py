"""A table's records as rows: a template filled with their cells, or else a `prompt` column and parameters."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from tprank.batch_job.readers.cells import NoValue, cell_id, cell_images, find_column, plain_name, prompt_text
from tprank.batch_job.readers.layout import InputLayout, listed
from tprank.batch_job.readers.table import Table
from tprank.batch_job.rows import Kind, Row
from tprank.errors import InvalidRequest, UsageError
from tprank.protocol.faults import quote
from tprank.protocol.requests import ALIASES, Parameters
from tprank.terminal import counted

_HOTTEST = 2  # the most that OpenAI's API takes; at more, a model writes noise
_EVERYDAY = {"temperature", "stop", "n", "seed", "timeout"}  # names that users' own data has too
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class TemplateRows:
    """Rows whose text is a template's. Only the columns that it names are read, and they are only ever text."""

    def __init__(self, table: Table, layout: InputLayout) -> None:
        self._names = layout.template_columns
        self._fills = [(field, template.filler(self._names)) for field, template in layout.templates.items()]
        self._has_images = layout.image_column is not None
        wanted = [*self._names, *filter(None, [layout.image_column]), layout.id_column or "id"]
        found = [find_column(name, table.columns) for name in wanted]
        self._has_ids = found[-1] is not None
        self.columns = [column for column in found if column is not None]
        self._empty: Counter[str] = Counter()

    def row(self, number: int, line: int, cells: Sequence[Any]) -> Row:
        row = Row(number, line, Kind.PLAIN)
        try:
            if self._has_ids:
                row.given_id = cell_id(cells[-1])
            texts = list(map(prompt_text, cells, self._names))
            if "" in texts:
                self._empty.update(name for name, text in zip(self._names, texts, strict=True) if not text)
            row.fields = {field: fill(*texts) for field, fill in self._fills}
            if self._has_images and (images := cell_images(cells[len(texts)])):
                row.fields["images"] = images
        except InvalidRequest as fault:
            row.fault = fault
        return row

    def notes(self) -> Iterator[str]:
        """Notes on the rows that were made so far."""
        for name, count in self._empty.items():
            yield f"{quote(name)} is empty in {counted(count, 'row')}"


class PromptRows:
    """Rows from a `prompt` column. Some columns set the parameters that they are named for; others are metadata."""

    def __init__(self, table: Table, layout: InputLayout) -> None:
        self._titles = table.columns
        self.columns = list(range(len(self._titles)))
        self._id = find_column(layout.id_column or "id", self._titles)
        self._images = None if layout.image_column is None else find_column(layout.image_column, self._titles)
        self._texts = {"prompt", "continuation"} if layout.has_continuations else {"prompt"}
        self._names = [
            (column, plain_name(title))
            for column, title in enumerate(self._titles)
            if column != self._images and (column != self._id or plain_name(title) in self._texts)
        ]
        self._others = [name for _, name in self._names if name not in self._texts]
        self._is_told = layout.parameter_columns is not None
        self._parameters = _parameter_columns(self._others, layout)

    def row(self, number: int, line: int, cells: Sequence[Any]) -> Row:
        row, metadata = Row(number, line, Kind.PLAIN), {}
        try:
            if self._id is not None:
                row.given_id = cell_id(cells[self._id])
            for column, name in self._names:
                cell = cells[column]
                if name in self._texts:
                    if isinstance(cell, list | dict):
                        raise InvalidRequest("the cell should be text; give messages and token ids as JSON Lines", name)
                    row.fields[name] = text if (text := prompt_text(cell, name)).strip() else ""
                elif name == "images" and name in self._parameters and not isinstance(cell, str):
                    row.fields |= {name: images} if (images := cell_images(cell)) else {}
                elif name in self._parameters:
                    text = cell if type(cell) is str else prompt_text(cell, name)
                    row.fields |= {name: _parameter(name, text)} if text.strip(" ") else {}
                elif not isinstance(cell, bytes | list | dict):
                    text = cell.shown if type(cell) is NoValue else prompt_text(cell, name)
                    if text or name:
                        metadata[self._titles[column] or f"column {column + 1}"] = text
            if self._images is not None and (images := cell_images(cells[self._images])):
                row.fields["images"] = images
        except InvalidRequest as fault:
            return Row(number, line, Kind.PLAIN, row.given_id, fault=fault)
        if not self._is_told and not 0 <= row.fields.get("temperature", 0) <= _HOTTEST:
            raise UsageError(
                f"the column 'temperature' would set the sampling, but it has {row.fields['temperature']:g} on line "
                f"{line}, which is not from 0 to {_HOTTEST}; {_choice(self._parameters)}"
            )
        row.metadata = metadata or None
        return row

    def notes(self) -> Iterator[str]:
        if self._parameters:
            yield f"these columns set request parameters: {', '.join(self._parameters)}"
        if others := [quote(name) for name in self._others if name and name not in self._parameters]:
            yield f"these columns are only copied to metadata: {', '.join(others)}"


def _parameter_columns(names: list[str], layout: InputLayout) -> list[str]:
    """Which of these columns set parameters: the given ones, or else those with such names, if that leaves no doubt."""
    named, given = [name for name in names if name in PARAMETERS], layout.parameter_columns
    if given is not None:
        for title in given:
            if plain_name(title) not in named:
                fault = f"{quote(title)} is not among the columns that have a parameter's name; {listed(named)}"
                raise UsageError(fault, "parameter_columns")
        return [name for name in named if name in map(plain_name, given)]
    telling = [name for name in named if name != "images"]
    if telling and _EVERYDAY.issuperset(telling) and len(named) < len(names) and not layout.is_begun:
        raise UsageError(f"{', '.join(map(quote, telling))} could be request parameters or your data; {_choice(named)}")
    return named


def _choice(names: list[str]) -> str:
    return f"name the columns that are parameters, as in --parameter-columns {','.join(names)}, or pass '' for none"


def _number(text: str) -> float:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text) or len(text) > 40:
        raise ValueError("is not a plain number")
    if "," in text and _GROUPED.fullmatch(text):
        raise ValueError(f"is ambiguous; write {text.replace(',', '')} or {text.replace(',', '.')}")
    return float(text.replace(",", "."))


def _whole(text: str) -> int:
    if re.fullmatch(r"[+-]?[0-9]{1,40}", text):
        return int(text)
    if _GROUPED.fullmatch(text):
        raise ValueError("is ambiguous; write the number without a separator")
    if not (value := _number(text)).is_integer() or "e" in text.lower():  # 1.23E+15 has lost its last digits
        raise ValueError("should be a whole number, in digits")
    return int(value)


def _truth(text: str) -> bool:
    if (value := (_TRUTHS | {"1": True, "0": False}).get(text.lower())) is None:
        raise ValueError("should be true or false")
    return value


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("is not valid JSON") from None


def _strings(text: str) -> Any:
    """A cell as one string, or as a JSON list of them."""
    return _json(text) if text.startswith('["') else text


def _string(text: str) -> str | None:
    """A cell as it is, unless it is a JSON string or null."""
    with suppress(ValueError):
        if isinstance(value := _json(text), str | None):
            return value
    return text


_READERS: dict[str, Callable[[str], Any]] = {"integer": _whole, "number": _number, "boolean": _truth, "string": _string}
_SPECIAL: dict[str, Callable[[str], Any]] = {
    "stop": _strings,
    "images": _strings,
    "stop_token_ids": lambda text: _json(text) if text.startswith("[") else [_whole(text)],
    "logprobs": lambda text: _TRUTHS[text.lower()] if text.lower() in _TRUTHS else _whole(text),
    "early_stopping": lambda text: "never" if text.lower() == "never" else _truth(text),
}
PARAMETERS = {*Parameters.model_fields, *ALIASES, "images"}


@cache
def _readers() -> dict[str, Callable[[str], Any]]:
    """The reader of each parameter's cells. The schema is built on first use, since most jobs have no such column."""
    by_type = {
        name: _READERS.get(schema.get("anyOf", [schema])[0].get("type"), _json)
        for name, schema in Parameters.model_json_schema()["properties"].items()
    }
    return by_type | _SPECIAL


def _parameter(name: str, cell: str) -> Any:
    """A cell as a request parameter. A spreadsheet has only text, and spells numbers as its locale does."""
    try:
        read = _readers()[ALIASES.get(name, name)]
        return read(cell if name == "stop" or read is _string else cell.strip())
    except ValueError as error:
        raise InvalidRequest(f"{quote(cell)} {error}", name) from None
