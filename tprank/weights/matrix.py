"""A linear layer's weights as they lie in a checkpoint, before any are read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats
from tprank.errors import StartupError
from tprank.kernels.interface import Stored
from tprank.kernels.tensors import widen
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.formats.awq import AwqWeight
from tprank.weights.formats.gptq import GptqWeight
from tprank.weights.formats.published import PublishedWeight
from tprank.weights.tensors import Tensor

PUBLISHED: dict[str, type[PublishedWeight]] = {"awq": AwqWeight, "gptq": GptqWeight}

CHUNK_VALUES = 1 << 19
"""How many weights are read at a time, which bounds the memory that loading needs."""

PUBLISHED_CHUNK_VALUES = 1 << 23
"""The chunk of 4-bit weights. Their outputs are narrow columns, so a smaller one would mean millions of reads."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """Some outputs of a stored weight and its bias. Indexing picks outputs, and reads nothing."""

    weight: Tensor | PublishedWeight
    bias: Tensor | None
    transposed: bool  # stored as [inputs, outputs]
    picked: NDArray[np.intp]
    gains: Tensor | None = None  # the weight of the norm whose output it reads
    delicate: bool = False  # keeps 8 bits under --weights int4: an embedding, an output head or a vision tower's
    precise: bool = False  # never rounded, nor are its inputs: a router or a classifier, whose errors change a choice
    gain_offset: float = 0.0  # what the norm adds to its weight

    @classmethod
    def find(
        cls, checkpoint: Checkpoint, name: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False
    ) -> "Matrix":
        """The module `name`: its tensors are `name`.weight, or its quantised ones, and `name`.bias."""
        weight: Tensor | PublishedWeight
        if checkpoint.find(f"{name}.qweight"):
            if (scheme := checkpoint.scheme) is None:
                raise StartupError(f"{name} is quantised, but config.json has no quantization_config that says how")
            weight, transposed = PUBLISHED[scheme.method].find(checkpoint, scheme, name, outputs, inputs), False
        else:
            weight = checkpoint.tensor(f"{name}.weight", *((inputs, outputs) if transposed else (outputs, inputs)))
        return cls(weight, checkpoint.tensor(f"{name}.bias", outputs) if bias else None, transposed, np.arange(outputs))

    @classmethod
    def whole(cls, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> "Matrix":
        return cls(weight, bias, transposed, np.arange(weight.shape[transposed]))

    def __getitem__(self, outputs: slice | NDArray[np.intp]) -> "Matrix":
        return replace(self, picked=self.picked[outputs])

    @property
    def outputs(self) -> int:
        return len(self.picked)

    @property
    def inputs(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]

    def read_bias(self) -> Floats:
        return widen(self.bias.read())[self.picked] if self.bias else np.zeros(self.outputs, np.float32)

    def runs(self) -> Iterator[tuple[slice, range]]:
        """A few consecutive outputs at a time: where they are among those picked, and where in the stored weight."""
        step = max(1, (CHUNK_VALUES if isinstance(self.weight, Tensor) else PUBLISHED_CHUNK_VALUES) // self.inputs)
        gaps = np.flatnonzero(np.diff(self.picked) != 1) + 1
        for first, last in zip([0, *gaps], [*gaps, self.outputs], strict=True):
            for start in range(first, last, step):
                stop = min(last, start + step)
                yield slice(start, stop), range(self.picked[start], self.picked[stop - 1] + 1)

    def chunks(self) -> Iterator[tuple[slice, Stored]]:
        """The weights a few outputs at a time: which outputs, and their values [outputs, inputs] in a float type."""
        for chunk, stored in self.runs():
            if self.transposed and isinstance(self.weight, Tensor):
                yield chunk, self.weight.read_columns(stored).T
            else:
                yield chunk, self.weight.read(stored)

    def equals(self, other: "Matrix") -> bool:
        """Whether two whole matrices of one shape hold the same float weights."""
        if not isinstance(self.weight, Tensor) or not isinstance(other.weight, Tensor):
            return False
        pairs = zip(self.chunks(), other.chunks(), strict=True)
        return all(np.array_equal(widen(mine), widen(theirs)) for (_, mine), (_, theirs) in pairs)
