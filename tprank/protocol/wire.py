"""Frames and bodies. A message is [VERSION, request id, msgpack map]; docs/reference/protocol.md is the reference."""

import re
from collections.abc import Sized
from typing import Any, TypeVar

import msgpack

from tprank.errors import InvalidRequest, Overloaded, RequestTimeout, ServerUnavailable, TprankError, Unauthorized
from tprank.protocol import limits

VERSION = b"tprank/1"

_CALLER = b"caller:"
_SCOPE = re.compile(rb"(caller:[^:]*:)?scope:([^:]+):")

Body = dict[str, Any]
Container = TypeVar("Container", bound=Sized)

_ERRORS = {
    kind.__name__: kind for kind in (InvalidRequest, Overloaded, RequestTimeout, ServerUnavailable, Unauthorized)
}


def request_id(caller: bytes, scope: bytes, number: int) -> bytes:
    """The id of a connection's request. A server schedules each `caller` apart, and caches for each `scope` apart."""
    turns = b"%b%b:" % (_CALLER, caller) if caller else b""
    cache = b"scope:%b:" % scope if scope else b""
    return b"%b%b%d" % (turns, cache, number)


def caller_of(request_id: bytes) -> bytes:
    return request_id.removeprefix(_CALLER).partition(b":")[0] if request_id.startswith(_CALLER) else b""


def split_scope(request_id: bytes) -> tuple[bytes, bytes]:
    """An id's cache scope, which is a secret and may be empty, and the id without it."""
    found = _SCOPE.match(request_id)
    if found is None:
        return b"", request_id
    return found[2], (found[1] or b"") + request_id[found.end() :]


def pack(body: Body) -> bytes:
    return msgpack.packb(body)


def unpack_reply(data: bytes) -> Body:
    try:
        body = msgpack.unpackb(data)
    except (ValueError, msgpack.UnpackException):
        body = None
    if not isinstance(body, dict):
        return error_body(TprankError("the server's reply is not a msgpack map"))
    return body


def check_size(size: int, field: str | None = None) -> None:
    if size > limits.MESSAGE_BYTES:
        raise InvalidRequest(f"the request has {size:,} bytes; the limit is {limits.MESSAGE_BYTES:,}", field)


def image_bytes(images: object) -> int:
    """The size of a body's image files, which have a limit of their own."""
    size = sum(len(file) for file in images if isinstance(file, bytes)) if isinstance(images, list) else 0
    if size > limits.IMAGE_BYTES:
        raise InvalidRequest(f"the files have {size:,} bytes; the limit is {limits.IMAGE_BYTES:,}", "images")
    return size


def may_hold_images(data: bytes) -> bool:
    """Whether a packed body may have the key `images`: each of msgpack's spellings of it ends in one of these."""
    return b"\xa6images" in data or b"\x06images" in data


def unpack_request(data: bytes) -> Body:
    """Decode untrusted bytes in time and memory linear in their length."""
    if len(data) > limits.MESSAGE_BYTES and not may_hold_images(data):
        check_size(len(data))
    values = 0

    def count(container: Container) -> Container:
        nonlocal values
        values += len(container) + limits.CONTAINER_COST
        if values > limits.MESSAGE_VALUES:
            raise InvalidRequest(f"the request holds more than {limits.MESSAGE_VALUES:,} values")
        return container

    try:
        # Skipping allocates nothing, and proves that the lengths which the headers claim are really there.
        skipper = msgpack.Unpacker(max_buffer_size=len(data) + 1)
        skipper.feed(data)
        skipper.skip()
        body = msgpack.unpackb(
            data,
            list_hook=count,
            object_hook=count,
            max_array_len=limits.LIST_ITEMS,
            max_map_len=limits.MAP_ITEMS,
            max_ext_len=0,
        )
    except UnicodeDecodeError:
        raise InvalidRequest("the request holds a string that is not valid UTF-8") from None
    except (ValueError, OverflowError, msgpack.UnpackException):
        raise InvalidRequest(
            "the body is not one msgpack value with string keys, no extension types, "
            f"lists of at most {limits.LIST_ITEMS:,} items and maps of at most {limits.MAP_ITEMS:,}"
        ) from None
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a msgpack map")
    check_size(len(data) - image_bytes(body.get("images")))
    return body


def error_body(error: TprankError) -> Body:
    return {"type": "error", "error": type(error).__name__, "message": error.message, "field": error.field}


def error_from(body: Body) -> TprankError:
    """The error in a reply. A kind that this release doesn't know becomes the base class."""
    return _ERRORS.get(str(body.get("error")), TprankError)(str(body.get("message")), body.get("field"))
