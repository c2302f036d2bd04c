"""The header of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package has a reader too. It makes several arrays for each token, which costs a process seconds and hundreds
of megabytes. Reading on rank 0 alone would only move that cost to where every rank waits for it, and the checks here
would still be needed: that reader trusts a file's counts and offsets. A test holds this one to the package's results.
"""

import hashlib
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tprank.errors import StartupError
from tprank.weights.files import GGUF_MAGIC
from tprank.weights.tensors import LARGEST_HEADER

_VERSIONS = (2, 3)
_MOST_DIMENSIONS = 4
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    kind: np.dtype(kind.name.lower())
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}


@dataclass(frozen=True)
class Strings:
    """An array of strings, as it is stored. Only whoever builds the tokenizer needs to decode a vocabulary."""

    count: int
    data: bytes

    def decode(self) -> list[str]:
        cursor = _Cursor(self.data)
        return [cursor.string() for _ in range(self.count)]


class Entry(NamedTuple):
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of ggml's
    offset: int
    size: int


class Header(NamedTuple):
    path: Path
    metadata: dict[str, Any]  # numbers, strings, arrays of numbers, and `Strings`
    entries: list[Entry]
    digest: bytes


def read_header(path: Path) -> Header:
    """The header, once its sizes have been checked against each other and the file's."""
    try:
        with path.open("rb") as file:
            if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
                raise StartupError(f"{path} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(path, data)
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error
    except (EOFError, struct.error) as error:
        raise StartupError(f"{path} is cut short, or its header is damaged: download it again") from error
    except ValueError as error:
        raise StartupError(f"{path} is damaged ({error}): download it again") from error


def _parse(path: Path, data: mmap.mmap) -> Header:
    cursor = _Cursor(data, len(GGUF_MAGIC))
    version, tensor_count, key_count = cursor.unpack("<IQQ")
    if version not in _VERSIONS:
        found = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
        raise StartupError(f"{path} is a GGUF file that is {found}, and tprank reads little-endian versions 2 and 3")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.string()) in metadata:
            raise ValueError(f"it has the key {key[:80]!r} twice")
        metadata[key] = cursor.value()
    entries: dict[str, Entry] = {}
    for _ in range(tensor_count):
        entry = _read_entry(path, cursor)
        if entries.setdefault(entry.name, entry) is not entry:
            raise ValueError(f"it has the tensor {entry.name} twice")
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError("its alignment is not a power of two")
    start = end = cursor.place + -cursor.place % alignment
    placed = sorted((entry._replace(offset=start + entry.offset) for entry in entries.values()), key=_offset)
    for entry in placed:
        if entry.offset != end + -end % alignment:
            raise ValueError(f"{entry.name} doesn't begin where the sizes before it end")
        end = entry.offset + entry.size
    if placed and len(data) < end:
        raise StartupError(f"{path} is cut short, at {len(data)} of {end} bytes: download it again")
    return Header(path, metadata, placed, hashlib.sha256(data[: cursor.place]).digest())


def _offset(entry: Entry) -> int:
    return entry.offset


def _read_entry(path: Path, cursor: "_Cursor") -> Entry:
    name, (dimensions,) = cursor.string(), cursor.unpack("<I")
    if not (name.isprintable() and 0 < len(name) < 256 and 0 < dimensions <= _MOST_DIMENSIONS):
        raise ValueError("its list of tensors is unreadable")
    *sizes, number, offset = cursor.unpack(f"<{dimensions}QIQ")
    if number not in GGML_QUANT_SIZES:
        raise StartupError(
            f"{path} stores {name} in type {number}, which the gguf package doesn't know: use a file of another "
            "quantisation, such as Q4_K_M"
        )
    kind = GGMLQuantizationType(number)
    block, block_bytes = GGML_QUANT_SIZES[kind]
    if sizes[0] % block or not all(sizes):
        raise ValueError(f"{name} has the shape {sizes[::-1]}, which is not rows of {kind.name} blocks")
    return Entry(name, kind, tuple(reversed(sizes)), offset, math.prod(sizes) // block * block_bytes)


class _Cursor:
    """Reads values one after another. It raises EOFError for a length that no header could have."""

    def __init__(self, data: mmap.mmap | bytes, place: int = 0) -> None:
        self._data, self.place, self._end = data, place, min(len(data), LARGEST_HEADER)

    def take(self, size: int) -> bytes:
        start, self.place = self.place, self.place + size
        if self.place > self._end:
            raise EOFError
        return self._data[start : self.place]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def string(self) -> str:
        return self.take(*_LENGTH.unpack(self.take(_LENGTH.size))).decode(errors="replace")

    def value(self) -> Any:
        kind = GGUFValueType(*self.unpack("<I"))
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            number = self._numbers(kind, 1)[0]
            # The shortest decimal of a float32 is the one that the config had, such as 1e-06.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        item, count = self.unpack("<IQ")
        return self._strings(count) if item == GGUFValueType.STRING else self._numbers(GGUFValueType(item), count)

    def _numbers(self, kind: GGUFValueType, count: int) -> Any:
        if kind not in _NUMBERS:
            raise ValueError("it has an array of arrays")
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    def _strings(self, count: int) -> Strings:
        if count * _LENGTH.size > self._end:
            raise EOFError
        data, end = self._data, self.place
        for _ in range(count):
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
            if end > self._end:
                raise EOFError
        return Strings(count, self.take(end - self.place))
