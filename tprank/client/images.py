"""A request's images as files' bytes. The client reads them all, so that a server never opens a path or a URL."""

import base64
import hashlib
import io
import os
import re
import stat
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from tprank.errors import InvalidRequest
from tprank.protocol import limits, wire

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_URL_PIECE = re.compile(r".{1,65536}[^%]*", re.DOTALL)  # unquoting takes 50 bytes for each escape
_SOURCE_KEYS = ("image", "url", "path", "base64")  # those of transformers' image parts
_NO_SOURCE = object()
_CHANNELS = ((), (3,), (4,))

_latest_png = (b"", b"")
"""The digest and file of the last image compressed, since a list of prompts often has one image in all of them."""


def is_turn(prompt: Any) -> bool:
    """Whether a prompt is `(text, image, ...)`."""
    return isinstance(prompt, tuple) and len(prompt) > 1 and isinstance(prompt[0], str)


def attach(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A generation's fields as they travel: all files under `images`, in order, and bare parts in their places."""
    fields = dict(fields)
    sources = [(source, "images", f"item {index}: ") for index, source in enumerate(_several(fields.pop("images", [])))]
    if is_turn(fields.get("prompt")):
        if sources:
            raise InvalidRequest("the prompt is a (text, image) tuple, which names its own images", "images")
        text, *rest = fields.pop("prompt")
        given = [source for item in rest for source in _several(item)]
        parts = [*({"type": "image"} for _ in given), {"type": "text", "text": text}]
        fields["messages"] = [{"role": "user", "content": parts}]
        sources = [
            (source, "prompt", f"image {index} of the (text, image) tuple: ") for index, source in enumerate(given)
        ]
    elif isinstance(fields.get("messages"), list | tuple):
        fields["messages"], lifted = _lift(fields["messages"])
        spare = iter(sources)
        sources = []
        for source, where in lifted:
            found = next(spare, None) if source is _NO_SOURCE else (source, "messages", where)
            if found is None:
                raise InvalidRequest(
                    f"{where}an image part has no image, and `images` has none left for it", "messages"
                )
            sources.append(found)
        sources += spare
    if len(sources) > limits.IMAGES:
        raise InvalidRequest(f"there are {len(sources):,} images; the limit is {limits.IMAGES}", "images")
    files: list[bytes] = []
    for source, field, where in sources:
        try:
            files.append(read(source))
        except ValueError as error:
            raise InvalidRequest(f"{where}{error}", field) from None
        wire.image_bytes(files)
    return fields | {"images": files} if files else fields


def _several(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _lift(messages: Any) -> tuple[list[Any], list[tuple[Any, str]]]:
    """The messages with bare image parts, and each part's source and label. Other faults are the server's."""
    lifted, parts = [], []
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            content = []
            for part in message["content"]:
                if isinstance(part, Mapping) and part.get("type") in ("image", "image_url"):
                    parts.append((_source(part, index), f"item {index}: "))
                    part = {"type": "image"}
                content.append(part)
            message = {**message, "content": content}
        lifted.append(message)
    return lifted, parts


def _source(part: Mapping[str, Any], index: int) -> Any:
    if part["type"] == "image":
        key = next((key for key in _SOURCE_KEYS if part.get(key) is not None), None)
        if key == "base64" and isinstance(part[key], str) and not _is_data_url(part[key]):
            return "data:;base64," + part[key]
        return _NO_SOURCE if key is None else part[key]
    url = part.get("image_url")
    url = url.get("url") if isinstance(url, Mapping) else url
    # Never a path: these parts often come from a program's own users, who must not get to read its files.
    if not isinstance(url, str) or not _is_data_url(url):
        raise InvalidRequest(
            f"item {index}: an image_url part needs a data URL (data:image/png;base64,...); tprank fetches nothing",
            "messages",
        )
    return url


def read(source: Any) -> bytes:
    """The file of a PIL image, an array of bytes, a path, a file's content or a data URL. Raises ValueError."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and _is_data_url(source):
        return _from_data_url(source)
    if isinstance(source, str) and _URL.match(source):
        raise ValueError("tprank fetches no URL; download the image, and pass its path or its bytes")
    if isinstance(source, str | os.PathLike):
        return _from_path(os.fsdecode(source))
    return _from_pixels(source)


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _from_data_url(url: str) -> bytes:
    header, comma, data = url.partition(",")
    if not comma:
        raise ValueError("the data URL has no comma before its data")
    try:
        content = b"".join(unquote_to_bytes(piece[0]) for piece in _URL_PIECE.finditer(data))
        if not header.lower().endswith(";base64"):
            return content
        content = content.translate(None, string.whitespace.encode()).rstrip(b"=")
        return base64.b64decode(content + b"=" * (-len(content) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ValueError("the data URL is not valid base64") from None


def _from_path(name: str) -> bytes:
    shown = repr(name if len(name) <= 200 else name[:40] + "...")
    try:
        path = Path(name).expanduser()
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= limits.IMAGE_BYTES:
            return path.read_bytes()
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"can't read {shown}: {getattr(error, 'strerror', None) or 'it is no path'}") from None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{shown} is not a file")
    raise ValueError(f"{shown} has {status.st_size:,} bytes; the limit is {limits.IMAGE_BYTES:,}")


def _from_pixels(source: Any) -> bytes:
    global _latest_png
    from PIL import Image

    from tprank.protocol import pixels

    if hasattr(source, "__array_interface__") and not isinstance(source, Image.Image):
        if str(getattr(source, "dtype", "")) != "uint8" or len(source.shape) < 2 or source.shape[2:] not in _CHANNELS:
            raise ValueError("an array should be uint8, of shape [height, width] or [height, width, 3 or 4]")
        source = Image.fromarray(source)
    if not isinstance(source, Image.Image):
        raise ValueError(f"an image should be a PIL image, a path, bytes or a data URL, not {type(source).__name__}")
    image = pixels.flatten(source)
    content = image.tobytes()
    digest = hashlib.sha256(repr(image.size).encode() + content).digest()
    latest = _latest_png
    if latest[0] != digest:
        file = io.BytesIO()
        # A fresh image has no metadata, by which the server would turn it a second time.
        Image.frombytes("RGB", image.size, content).save(file, "PNG", compress_level=1)
        _latest_png = latest = digest, file.getvalue()
    return latest[1]
