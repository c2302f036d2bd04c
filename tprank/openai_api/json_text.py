"""JSON of any size, read and written in short stretches: one call of the json module holds the GIL until it ends."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tprank.openai_api.errors import ApiError

MOST_OBJECTS = 2**20
"""A body's strings, lists and maps. Each takes some 60 bytes of memory, though it can be written in two."""

_SCAN_BYTES = 2**16
_SMALL_VALUES = 8192
_CHARACTERS_A_VALUE = 32

_encode = json.JSONEncoder(separators=(",", ":"), default=np.ndarray.tolist).encode


def load(data: bytes) -> Any:
    """An untrusted body's value."""
    if len(data) > MOST_OBJECTS and _count_objects(data) > MOST_OBJECTS:
        raise ApiError(400, f"the body has more than the limit of {MOST_OBJECTS:,} strings, lists and maps")
    try:
        # Other threads get their turn only in Python code, which these hooks are.
        return json.loads(
            data.decode("utf-8-sig"), parse_int=lambda text: int(text), parse_float=lambda text: float(text)
        )
    except (ValueError, RecursionError):
        raise ApiError(400, "the body is not valid JSON") from None


def _count_objects(data: bytes) -> int:
    """The strings, lists and maps in a JSON text, without making them."""
    quotes = containers = 0
    escape = b""  # a backslash that ended the last stretch
    for start in range(0, len(data), _SCAN_BYTES):
        text = (escape + data[start : start + _SCAN_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        unquoted = b"".join(parts[quotes % 2 :: 2])
        containers += unquoted.count(b"[") + unquoted.count(b"{")
        quotes += len(parts) - 1
    return quotes // 2 + containers


def pieces(value: Any) -> Iterator[str]:
    """The text of a value that may hold NumPy vectors, in ASCII."""
    if not isinstance(value, dict | list) or _is_small(value):
        yield _encode(value)
    elif isinstance(value, dict):
        for index, (name, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_encode(name)}:"
            yield from pieces(item)
        yield "}"
    else:
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from pieces(item)
        yield "]"


def _is_small(value: dict[str, Any] | list[Any]) -> bool:
    budget, unseen = _SMALL_VALUES, [value]
    while unseen:
        container = unseen.pop()
        budget -= len(container)
        if budget < 0:
            return False
        for item in container.values() if isinstance(container, dict) else container:
            if isinstance(item, (dict, list)):
                unseen.append(item)
            elif isinstance(item, str):
                budget -= len(item) // _CHARACTERS_A_VALUE
            elif isinstance(item, np.ndarray):
                budget -= item.size
    return budget >= 0
