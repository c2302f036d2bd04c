"""A table's cells as request parameters. A spreadsheet has only text, and spells numbers as its locale does."""

import json
import re
from collections.abc import Callable
from typing import Any

from tprank.errors import InvalidRequest
from tprank.protocol.requests import Parameters, quote

_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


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
    """One string, or a JSON list of them."""
    return _json(text) if text.startswith('["') else text


_READERS: dict[str, Callable[[str], Any]] = {"integer": _whole, "number": _number, "boolean": _truth}
_SPECIAL: dict[str, Callable[[str], Any]] = {
    "stop": _strings,
    "stop_token_ids": lambda text: _json(text) if text.startswith("[") else [_whole(text)],
    "logprobs": lambda text: _TRUTHS[text.lower()] if text.lower() in _TRUTHS else _whole(text),
    "early_stopping": lambda text: "never" if text.lower() == "never" else _truth(text),
}
PARAMETERS: dict[str, Callable[[str], Any]] = {
    name: _SPECIAL.get(name) or _READERS.get(schema.get("anyOf", [schema])[0].get("type"), _json)
    for name, schema in Parameters.model_json_schema()["properties"].items()
} | {"max_new_tokens": _whole, "min_new_tokens": _whole, "images": _strings}


def parameter(name: str, cell: str) -> Any:
    try:
        return PARAMETERS[name](cell if name == "stop" else cell.strip())
    except ValueError as error:
        raise InvalidRequest(f"{quote(cell)} {error}", name) from None
