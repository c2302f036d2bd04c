"""Python arguments to request bodies. What can't be sent is refused here, with its field named."""

import numbers
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tprank.client import images
from tprank.errors import InvalidRequest
from tprank.protocol import limits, wire

_RESERVED = ("op", "prompt", "messages", "stream", "resume", "first_cache_tokens")
_FOR_THE_MODEL = ("generate", "score", "choose", "embed", "classify", "entities", "transcribe")
_TUPLES = "a tuple is token ids, or the (text, image) of a generation; put several prompts in a list"


@dataclass(frozen=True)
class Request:
    data: bytes
    timeout: float | None = None
    runs_model: bool = False  # and so needs a cache scope


def encode(
    op: str,
    fields: Mapping[str, Any],
    timeout: float | None = None,
    files: list[bytes] | None = None,
    features: bytes | None = None,
) -> Request:
    body = {name: _plain(value, name, 0) for name, value in fields.items() if value is not None}
    body |= {"features": features} if features else {}
    timeout = check_timeout(body.pop("timeout", timeout))
    try:
        data = wire.pack({"op": op} | body | ({"images": files} if files else {}))
    except UnicodeEncodeError:
        raise InvalidRequest("a parameter's name is not valid Unicode") from None
    if (size := len(data) - wire.image_bytes(files)) > limits.MESSAGE_BYTES:
        wire.check_size(size, max(body, key=lambda name: len(wire.pack({name: body[name]}))))
    return Request(data, timeout, runs_model=op in _FOR_THE_MODEL)


def with_images(op: str, fields: Mapping[str, Any], timeout: float | None) -> Request:
    """A request whose fields may give images, in any of the client's forms."""
    fields = images.attach(fields)
    files = fields.pop("images", None)
    return encode(op, fields, timeout, files)


def generation(source: Mapping[str, Any], params: Mapping[str, Any], timeout: float | None) -> Request:
    """A `generate` request. The client picks the seed, so that any replica can carry on with a broken one."""
    for name in _RESERVED:
        if name in params:
            raise InvalidRequest("this is not a generation parameter", name)
    seed = secrets.randbits(53) if params.get("seed") is None else params["seed"]
    return with_images("generate", {**params, **source, "seed": seed}, timeout)


def choice(given: Any, labels: Any, params: Mapping[str, Any], timeout: float | None) -> Request:
    """A `choose` request, for a prompt or a conversation."""
    for name in params.keys() & _RESERVED:
        raise InvalidRequest("this is not a parameter of choose", name)
    field = "messages" if is_conversation(given) else "prompt"
    return with_images("choose", {**params, field: given, "labels": labels}, timeout)


def is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def check_timeout(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not 0 < float(timeout) < float("inf"):
        raise InvalidRequest("the timeout should be a finite number of seconds above 0", "timeout")
    return float(timeout)


def several_prompts(given: Any, field: str = "prompt") -> list[Any] | None:
    """The items of a list of prompts; None for one prompt, which may itself be a list of ids or (text, image)."""
    if images.is_turn(given) and field == "prompt":
        return None
    return several(given, InvalidRequest(_TUPLES, field))


def several(given: Any, if_tuple: InvalidRequest) -> list[Any] | None:
    """The items of a list or an array; None for anything else, and for token ids. Any other tuple is refused."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(items, list | tuple) or (items and isinstance(_scalar(items[0]), numbers.Number)):
        return None
    if isinstance(items, tuple):
        raise if_tuple
    return items


def several_conversations(given: Any) -> list[Any] | None:
    is_list = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return list(given) if is_list else None


def _scalar(value: Any) -> Any:
    return value.tolist() if getattr(value, "ndim", None) == 0 else value


def _plain(value: Any, field: str, depth: int) -> Any:
    if value is None or isinstance(value, bool | float):
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise InvalidRequest("the value holds an integer of more than 64 bits", field)
        return value
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"the text is not valid Unicode: a lone surrogate is at character {error.start}", field
            ) from None
        return value
    if depth > limits.NESTING:
        raise InvalidRequest(f"the value is nested more than {limits.NESTING} deep", field)
    if hasattr(value, "tolist"):  # NumPy and torch
        return _plain(value.tolist(), field, depth + 1)
    if isinstance(value, Mapping):
        _check_length(len(value), limits.MAP_ITEMS, field)
        return {_key(key, field): _plain(item, field, depth + 1) for key, item in value.items()}
    if field == "prompt" and images.is_turn(value):
        raise InvalidRequest(_TUPLES, field)
    if isinstance(value, list | tuple | set | frozenset | range):
        _check_length(len(value), limits.LIST_ITEMS, field)
        return _items(value, field, depth + 1)
    if hasattr(value, "model_json_schema"):
        raise InvalidRequest("a request can't hold a pydantic model; for its schema, call model_json_schema()", field)
    raise InvalidRequest(f"a request can't hold a value of type {type(value).__name__}", field)


def _items(values: Iterable[Any], field: str, depth: int) -> list[Any]:
    return [item if type(item) is int and 0 <= item < 2**31 else _plain(item, field, depth) for item in values]


def _key(key: Any, field: str) -> str:
    plain = _plain(key, field, limits.NESTING)
    if isinstance(plain, bool) or not isinstance(plain, int | str):
        raise InvalidRequest(f"a map can't have a key of type {type(key).__name__}", field)
    return str(plain)


def _check_length(length: int, limit: int, field: str) -> None:
    if length > limit:
        raise InvalidRequest(f"the value has {length:,} items; the limit is {limit:,}", field)
