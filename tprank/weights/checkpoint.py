"""Slices of the tensors in safetensors files.

Slices are read, not mapped: pages of a mapping would count towards a rank's memory for as long as it stays open.
"""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path

import numpy as np

from tprank.errors import StartupError
from tprank.kernels.interface import STORAGE, Stored
from tprank.weights.files import CONFIG, weight_files
from tprank.weights.schemes import Scheme

DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
READABLE = STORAGE | {
    name: np.dtype(code)
    for name, code in {"F64": "f8", "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1", "U8": "u1", "BOOL": "?"}.items()
}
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

    def read(self, rows: range | None = None) -> Stored:
        """tensor[rows], for consecutive rows; by default all of it, whatever its rank."""
        out = np.empty(self.shape if rows is None else (len(rows), *self.shape[1:]), READABLE[self.dtype])
        with FileIO(self.path) as file:
            self._fill(out, file, 0 if rows is None else rows.start * math.prod(self.shape[1:]))
        return out

    def read_columns(self, columns: range) -> Stored:
        """tensor[:, columns], for consecutive columns."""
        out = np.empty((self.shape[0], len(columns)), READABLE[self.dtype])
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

    def _fill(self, out: Stored, file: FileIO, first: int) -> None:
        file.seek(self.offset + first * out.itemsize)
        rest = out.reshape(-1).view(np.uint8).data
        while rest.nbytes:
            if not (count := file.readinto(rest)):
                raise StartupError(f"{self.path} ends inside {self.name}: download it again")
            rest = rest[count:]


class Checkpoint:
    """The tensors of a model's folder, by name, and how they are quantised if they are."""

    def __init__(self, folder: Path, scheme: Scheme | None = None) -> None:
        self.folder = folder
        self.scheme = scheme
        self._tensors = {tensor.name: tensor for name in weight_files(folder) for tensor in _read_header(folder / name)}

    def names(self) -> list[str]:
        """Every tensor's name, as it is stored."""
        return list(self._tensors)

    def find(self, name: str) -> Tensor | None:
        """A model saved without its head lacks the first part of each name ("model.", "transformer.")."""
        bare = name.partition(".")[2]
        return self._tensors.get(name) or (self._tensors.get(bare) if "." in bare else None)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """The tensor `name`, which must be there, of a float type and of this shape."""
        return self._require(name, shape, list(STORAGE))

    def integers(self, name: str, *shape: int) -> Tensor:
        """The same for int32."""
        return self._require(name, shape, ["I32"])

    def _require(self, name: str, shape: tuple[int, ...], dtypes: list[str]) -> Tensor:
        tensor = self.find(name)
        if tensor is None:
            raise StartupError(f"{self.folder} lacks the tensor {name}, which its {CONFIG} calls for")
        if tensor.dtype not in dtypes:
            raise StartupError(f"{name} is stored as {tensor.dtype}, where tprank reads {', '.join(dtypes)}")
        if tensor.shape != shape:
            raise StartupError(f"{name} has the shape {list(tensor.shape)}, but {CONFIG} calls for {list(shape)}")
        if tensor.size != math.prod(shape) * READABLE[tensor.dtype].itemsize:
            raise StartupError(f"{tensor.path} is damaged: {name} has {tensor.size} bytes for the shape {list(shape)}")
        return tensor

    def fingerprint(self) -> str:
        """A digest of the config and a sample of each tensor: enough to tell a model from its fine-tunes."""
        digest = hashlib.sha256((self.folder / CONFIG).read_bytes())
        for name, tensor in sorted(self._tensors.items()):
            with FileIO(tensor.path) as file:
                file.seek(tensor.offset + tensor.size // 2)
                digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + file.read(min(256, tensor.size // 2)))
        return digest.hexdigest()[:12]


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
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing: tprank reads weights from safetensors files only") from error
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"{path} is not a safetensors file, or is cut short: download it again") from error
    needed, size = max((tensor.offset + tensor.size for tensor in tensors), default=0), path.stat().st_size
    if size < needed:
        raise StartupError(f"{path} is cut short, at {size} of {needed} bytes: download it again")
    return tensors
