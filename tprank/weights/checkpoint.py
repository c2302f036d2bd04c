"""A model's tensors, by name."""

import copy
import hashlib
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from tprank.errors import StartupError
from tprank.kernels.interface import STORAGE
from tprank.weights.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    COMMON_FILES,
    OTHER_FILES,
    module_files,
    weight_files,
)
from tprank.weights.schemes import Scheme
from tprank.weights.source import ModelSource, open_source
from tprank.weights.tensors import EXPONENTS, FP8, READABLE, LoadedTensor, Tensor

QUANTISED_MARKS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
"""A quantised module has one of these tensors."""

_OLD_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}


class Checkpoint:
    """The tensors of a model, and how they are quantised if they are. Each knows its name as stored."""

    def __init__(self, source: ModelSource, scheme: Scheme | None = None, changed: Mapping[str, Tensor] = {}) -> None:
        """`changed` are the tensors that a LoRA adapter has been merged into."""
        self.source = source
        self.scheme = scheme
        self.stored = {tensor.name: tensor for tensor in source.tensors()}
        self._used: set[str] = set()  # shared with its renamed views
        self._used |= changed.keys() - self.stored.keys()  # a head that an encoder has no use for
        self.stored |= changed
        self._tensors = {rewrite(name, _OLD_NAMES): tensor for name, tensor in self.stored.items()}

    def renamed(self, rules: Mapping[str, str] | Callable[[str], str]) -> Self:
        """The same tensors under other names: each regular expression is replaced in turn."""
        view = copy.copy(self)
        rename = rules if callable(rules) else lambda name: rewrite(name, rules)
        view._tensors = {rename(name): tensor for name, tensor in self._tensors.items()}
        return view

    def names(self) -> list[str]:
        return list(self._tensors)

    def find(self, name: str) -> Tensor | None:
        """A model saved without its head lacks the first part of each name ("model.", "transformer.")."""
        bare = name.partition(".")[2]
        return self._tensors.get(name) or (self._tensors.get(bare) if "." in bare else None)

    def is_quantised(self, module: str) -> bool:
        return any(self.find(f"{module}.{part}") for part in QUANTISED_MARKS)

    def has_weight(self, module: str) -> bool:
        return bool(self.find(f"{module}.weight")) or self.is_quantised(module)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """The tensor `name`, which must be there, of a float type and of this shape."""
        return self.require(name, shape, list(STORAGE))

    def integers(self, name: str, *shape: int) -> Tensor:
        """The same for int32."""
        return self.require(name, shape, ["I32"])

    def readable(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """The same for any type, and perhaps any shape."""
        found = self.find(name)
        return self.require(name, found.shape if found and shape is None else shape or (), list(READABLE))

    def any(self, name: str) -> Tensor:
        """The same for 8-bit floats too, and any shape."""
        found = self.find(name)
        return self.require(name, found.shape if found else (), [*READABLE, FP8, *EXPONENTS[1:]])

    def pass_over(self, name: str) -> None:
        """Count the tensor `name` as used, if it is there."""
        if found := self.find(name):
            self._used.add(found.name)

    def dismiss(self, pattern: str) -> None:
        """Count as used the tensors that match this regular expression, and that are known to change no answer."""
        self._used.update(tensor.name for name, tensor in self._tensors.items() if re.search(pattern, name))

    def unused(self) -> list[Tensor]:
        """The tensors that nothing has asked for, under any name."""
        return [tensor for name, tensor in self.stored.items() if name not in self._used]

    def require(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> Tensor:
        """The tensor `name`, which must be there, of this shape and of one of these types."""
        tensor, config = self.find(name), self.source.config_name
        if tensor is None:
            raise StartupError(f"{self.source.path} lacks the tensor {name}, which {config} calls for")
        if tensor.dtype not in dtypes:
            raise StartupError(f"{name} is stored as {tensor.dtype}, where tprank reads {', '.join(dtypes)}")
        if tensor.shape != shape:
            raise StartupError(f"{name} has the shape {list(tensor.shape)}, but {config} calls for {list(shape)}")
        if tensor.size != math.prod(shape) * tensor.array_type.itemsize:
            raise StartupError(f"{tensor.path} is damaged: {name} has {tensor.size} bytes for the shape {list(shape)}")
        self._used.add(tensor.name)
        return tensor

    def fingerprint(self) -> str:
        """A digest of the config and a sample of each tensor: enough to tell a model from its fine-tunes."""
        digest = hashlib.sha256(self.source.config_contents()[0])
        for name, tensor in sorted(self.stored.items()):
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor.sample())
        return digest.hexdigest()[:12]


class BlankCheckpoint(Checkpoint):
    """Stands in for weights that are not downloaded yet: it has every required tensor, as zeros that take no memory."""

    def __init__(self, source: ModelSource, optional: Collection[str] = ()) -> None:
        """`optional` has the last parts of the names of the optional modules that it claims to have too."""
        self._optional = optional
        self.source, self.scheme, self.stored, self._tensors, self._used = source, None, {}, {}, set()
        self.sizes: dict[str, int] = {}  # the weights in each tensor that was required

    def has_weight(self, module: str) -> bool:
        return any(module.endswith(name) for name in self._optional)

    def require(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> Tensor:
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise StartupError(f"{self.source.config_name} gives {name} the impossible shape {list(shape)}")
        zeros = np.broadcast_to(np.float32(0), shape)
        self.sizes[name] = zeros.size
        return LoadedTensor(name, self.source.path, 0, zeros.nbytes, "float32", shape, zeros)


def rewrite(name: str, rules: Mapping[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


_WHOLE_BYTES = 64 * 2**20


def fingerprint(
    folder: Path, chat_template: Path | None, lora: Path | None = None, image_pixels: int | None = None
) -> str:
    """A digest of all that decides a model's answers, by which a resumed batch job knows it.

    Of large weights it reads a sample of each tensor.
    """
    checkpoint = Checkpoint(open_source(folder))
    weights = [folder / name for name in weight_files(folder)]
    weights = weights or sorted({tensor.path for tensor in checkpoint.stored.values()})  # of a GGUF model
    paths = [*(folder / name for name in COMMON_FILES), *filter(None, [chat_template])]
    paths += [folder / name for name in OTHER_FILES + module_files(folder)] + sorted(folder.glob("*.py"))
    if sum(path.stat().st_size for path in weights) <= _WHOLE_BYTES:
        paths += weights
    paths += [lora / name for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *COMMON_FILES, *OTHER_FILES)] if lora else []
    digest = hashlib.sha256(f"{checkpoint.fingerprint()}{image_pixels or ''}".encode())
    for path in filter(Path.exists, paths):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
