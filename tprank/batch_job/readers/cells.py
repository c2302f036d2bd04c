"""A table's cells as text, ids and images, and its columns by the names that users type."""

import base64
import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from tprank.client.encoding import encode
from tprank.errors import InvalidRequest
from tprank.protocol.faults import quote


@dataclass(frozen=True, slots=True)
class NoValue:
    """A workbook's cell that isn't empty, but has no value. It can be copied as `shown`, but no model gets it."""

    shown: str
    cause: str

    def __str__(self) -> str:
        return self.shown


def plain_name(title: str) -> str:
    """A column's name without what people vary: `Max Tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", title).strip().strip('"').lower())


def matching_columns(name: str, columns: Sequence[str]) -> list[int]:
    """The columns that have just this name, or failing that, those with the same plain name."""
    exact = [column for column, title in enumerate(columns) if title == name]
    return exact or [column for column, title in enumerate(columns) if plain_name(title) == plain_name(name)]


def find_column(name: str, columns: Sequence[str]) -> int | None:
    return next(iter(matching_columns(name, columns)), None)


def whole(cell: Any) -> Any:
    """A whole float as an int. A workbook has only floats, and pandas makes 16 into 16.0 once a column has a gap."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 2**53 else cell


def cell_text(cell: Any) -> str:
    """A cell as a person would write it. A nested one is JSON, and bytes that aren't UTF-8 are base64."""
    match cell:
        case str():
            return cell
        case None:
            return ""
        case bool():
            return str(cell).lower()
        case float():
            return "" if math.isnan(cell) else str(whole(cell))
        case Decimal():
            text = f"{cell:f}"  # a price keeps its cents, but no one writes all of a wide type's zeros
            return re.sub(r"\.0+$|(?<=[0-9])0{3,}$", "", text) if "." in text else text
        case datetime() if cell.tzinfo is None and cell.time() == time():
            return str(cell.date())
        case list() | dict():
            return json.dumps(_for_json(cell), ensure_ascii=False, default=cell_text)
        case bytes():
            with contextlib.suppress(UnicodeDecodeError):
                return cell.decode()
            return base64.b64encode(cell).decode()
    return str(cell)


def _for_json(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {cell_text(key): _for_json(item) for key, item in cell.items()}
    if isinstance(cell, list):
        return list(map(_for_json, cell))
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def prompt_text(cell: Any, column: str) -> str:
    """A cell as a model gets it. Line ends become LF, as a CSV file's do, so that the format changes no answer."""
    if type(cell) is NoValue:
        raise InvalidRequest(f"the cell of {quote(column)} holds {cell.cause}")
    if type(cell) is bytes:
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            raise InvalidRequest(f"the cell of {quote(column)} holds bytes that are not UTF-8 text") from None
    text = cell if type(cell) is str else cell_text(cell)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def cell_id(cell: Any) -> str | int | None:
    """A cell as a row's id: a whole number, else text. None if it is empty."""
    if type(cell) is NoValue:
        raise InvalidRequest(f"the id's cell holds {cell.cause}")
    if type(number := whole(cell)) is int:
        return number
    if not (text := cell_text(cell).strip()).isascii():
        encode("", {"id": text})  # a seed is derived from its UTF-8
    return text or None


def cell_images(cell: Any) -> list[str | bytes]:
    """The images in a cell, each as a path or a file's content: one, or a list, which a CSV file has as JSON."""
    if type(cell) is NoValue:
        raise InvalidRequest(f"the cell holds {cell.cause}", "images")
    if isinstance(cell, str) and re.match(r'\s*\[\s*["\]]', cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise InvalidRequest(f"{quote(cell)} is not valid JSON", "images") from None
    return list(filter(None, map(_image, cell if isinstance(cell, list) else [cell])))


def _image(item: Any) -> str | bytes | None:
    match item:
        case str():
            return item.strip()
        case bytes() | None:
            return item
        case {"bytes": bytes() | None as content, "path": str() | None as path}:  # a Hugging Face dataset's Image
            return content or path
    raise InvalidRequest("the cell should be an image file's path or content, or a list of those", "images")
