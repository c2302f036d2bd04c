"""The tensors of one file of weights, and slices of them.

Slices of safetensors files are read, not mapped: pages of a mapping would count towards a rank's memory for as long as
it stays open.
"""

import json
import math
import warnings
import zipfile
from dataclasses import dataclass, field, replace
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from tprank.errors import StartupError
from tprank.kernels.interface import STORAGE, Stored
from tprank.weights.files import is_lfs_pointer

DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
READABLE = STORAGE | {
    name: np.dtype(code)
    for name, code in {"F64": "f8", "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1", "U8": "u1", "BOOL": "?"}.items()
}
FP8, EXPONENTS = "F8_E4M3", ("U8", "F8_E8M0")
_ARRAY_TYPES = READABLE | dict.fromkeys([FP8, *EXPONENTS], np.dtype(np.uint8))  # NumPy has no 8-bit floats
LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies. `dtype` is a key of STORAGE, or the file's own name for any other type."""

    name: str
    path: Path
    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def array_type(self) -> np.dtype[Any]:
        return _ARRAY_TYPES[self.dtype]

    def read(self, rows: range | None = None) -> Stored:
        """tensor[rows], for consecutive rows; by default all of it, whatever its rank."""
        out = np.empty(self.shape if rows is None else (len(rows), *self.shape[1:]), self.array_type)
        with FileIO(self.path) as file:
            self._fill(out, file, 0 if rows is None else rows.start * math.prod(self.shape[1:]))
        return out

    def read_columns(self, columns: range) -> Stored:
        """tensor[:, columns], for consecutive columns."""
        out = np.empty((self.shape[0], len(columns)), self.array_type)
        with FileIO(self.path) as file:
            for index, row in enumerate(out):
                self._fill(row, file, index * self.shape[1] + columns.start)
        return out

    def reshaped(self, *shape: int) -> "Tensor":
        """The same values in another shape, one of whose sizes may be -1. Reads nothing."""
        return replace(self, shape=np.broadcast_to(0, self.shape).reshape(shape).shape)

    def at(self, index: int) -> "Tensor":
        """tensor[index], such as one expert of a stack. Reads nothing."""
        size = self.size // self.shape[0]
        offset = self.offset + range(self.shape[0])[index] * size
        return replace(self, name=f"{self.name}[{index}]", offset=offset, size=size, shape=self.shape[1:])

    def sample(self) -> bytes:
        """A few bytes from its middle."""
        with FileIO(self.path) as file:
            file.seek(self.offset + self.size // 2)
            return file.read(min(256, self.size // 2))

    def _fill(self, out: Stored, file: FileIO, first: int) -> None:
        file.seek(self.offset + first * out.itemsize)
        rest = out.reshape(-1).view(np.uint8).data
        while rest.nbytes:
            if not (count := file.readinto(rest)):
                raise StartupError(f"{self.path} ends inside {self.name}: download it again")
            rest = rest[count:]


@dataclass(frozen=True)
class LoadedTensor(Tensor):
    """One of a file of torch's, where its values may lie in any order."""

    values: Stored = field(compare=False, repr=False)

    def read(self, rows: range | None = None) -> Stored:
        return np.array(self.values if rows is None else self.values[rows.start : rows.stop], order="C")

    def read_columns(self, columns: range) -> Stored:
        return np.array(self.values[:, columns.start : columns.stop], order="C")

    def reshaped(self, *shape: int) -> "Tensor":
        values = self.values.reshape(shape)
        return replace(self, shape=values.shape, values=values)

    def at(self, index: int) -> "Tensor":
        values = self.values[index]
        return replace(self, name=f"{self.name}[{index}]", size=values.nbytes, shape=values.shape, values=values)

    def sample(self) -> bytes:
        return bytes(self.values.flat[self.values.size // 2 : self.values.size // 2 + 64].tobytes())


def read_tensors(path: Path) -> list[Tensor]:
    try:
        if is_lfs_pointer(path):
            raise StartupError(f"{path} is only a Git LFS pointer: run `git lfs pull` in its folder")
        return _read_header(path) if path.suffix == ".safetensors" else _load(path)
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing, but the model's index lists it: download it again") from error
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error


def _load(path: Path) -> list[Tensor]:
    """torch's restricted loader builds tensors and plain containers, and runs nothing of the file's."""
    import torch

    from tprank.kernels.tensors import as_array

    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the zip reader and the unpickler each have errors of their own
        if "Unsupported global" in str(error) or "unsupported GLOBAL" in str(error):
            raise StartupError(f"{path} holds more than weights, and loading the rest could run code") from error
        raise StartupError(f"{path} is not a file of torch weights, or is cut short: download it again") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} doesn't hold tensors by name")
    names = {dtype: name for name, dtype in READABLE.items()}
    tensors: list[Tensor] = []
    for name, value in content.items():
        if isinstance(value, torch.Tensor):
            try:
                values = as_array(value.detach())
                dtype = names[values.dtype]
            except (KeyError, TypeError):  # refused by name if the model asks for it
                values, dtype = np.empty(0), str(value.dtype)
            tensors.append(LoadedTensor(str(name), path, 0, values.nbytes, dtype, tuple(value.shape), values))
    return tensors


def _read_header(path: Path) -> list[Tensor]:
    """A file is the header's length in 8 bytes, the header in JSON, and then the tensors' bytes."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length) if length <= LARGEST_HEADER else b"")
        tensors = []
        for name, entry in header.items():
            if name != "__metadata__":
                start, stop = map(int, entry["data_offsets"])
                if not 0 <= start <= stop:
                    raise ValueError(name)
                dtype = DTYPES.get(entry["dtype"], entry["dtype"].upper())
                tensors.append(Tensor(name, path, 8 + length + start, stop - start, dtype, tuple(entry["shape"])))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"{path} is not a safetensors file, or is cut short: download it again") from error
    needed, size = max((tensor.offset + tensor.size for tensor in tensors), default=0), path.stat().st_size
    if size < needed:
        raise StartupError(f"{path} is cut short, at {size} of {needed} bytes: download it again")
    return tensors
