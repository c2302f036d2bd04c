"""A linear layer's weights as they lie in a checkpoint, before any are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats
from tprank.errors import StartupError
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import Stored
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.formats.awq_gptq import AwqWeight, ByInputWeight, GptqWeight
from tprank.weights.formats.published import PublishedWeight
from tprank.weights.formats.scaled import ScaledWeight
from tprank.weights.schemes import Scheme
from tprank.weights.tensors import Tensor
from tprank.weights.views import Transposed, View

CHUNK_VALUES = 1 << 19
"""How many weights are read at a time, which bounds the memory that loading needs."""

BY_INPUT_CHUNK_VALUES, LEAST_COLUMNS = 1 << 23, 512
"""Where outputs are a file's columns, small chunks would mean millions of reads."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Some consecutive rows of a weight, for a matrix that is their transpose."""

    whole: Tensor | PublishedWeight
    rows: range

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def dtype(self) -> str:
        return self.whole.dtype if isinstance(self.whole, Tensor) else "float32"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.whole.shape[1]

    def read(self, rows: range) -> Stored:
        return self.whole.read(self.rows[rows.start : rows.stop])

    def read_columns(self, columns: range) -> Stored:
        return self.whole.read(self.rows)[:, columns.start : columns.stop]


@dataclass(frozen=True, eq=False)
class Matrix:
    """Some outputs of a stored weight and its bias. Indexing picks outputs, and reads nothing."""

    weight: Tensor | PublishedWeight | Rows
    bias: Tensor | None
    transposed: bool  # stored as [inputs, outputs]
    picked: NDArray[np.intp]
    min_bits: int = 4  # 8 keeps an embedding, an LM head or another sensitive matrix from --weights int4
    precise: bool = False  # never rounded, nor are its inputs: a router or a classifier, whose errors change a choice

    @classmethod
    def find(
        cls, checkpoint: Checkpoint, name: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False
    ) -> "Matrix":
        """The module `name`: its tensors are `name`.weight, or its quantised ones, and `name`.bias."""
        weight: Tensor | PublishedWeight
        if checkpoint.is_quantised(name):
            scheme = _scheme(checkpoint, name)
            by_input = {"awq": AwqWeight.find, "gptq": GptqWeight.find}
            find = by_input.get(scheme.method, ScaledWeight.find)
            if transposed and scheme.method not in by_input:
                raise StartupError(f"{name} is a Conv1D, which tprank reads quantised only by AWQ or GPTQ")
            weight, transposed = find(checkpoint, scheme, name, outputs, inputs), False
        else:
            weight = checkpoint.tensor(f"{name}.weight", *((inputs, outputs) if transposed else (outputs, inputs)))
        return cls.whole(weight, checkpoint.tensor(f"{name}.bias", outputs) if bias else None, transposed)

    @classmethod
    def find_stack(
        cls,
        checkpoint: Checkpoint,
        name: str,
        count: int,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> list["Matrix"]:
        """Experts that lie in the one tensor `name`, with their biases in `name`_bias."""
        weights: Sequence[Tensor | PublishedWeight]
        if any(checkpoint.find(f"{name}_{part}") for part in ("blocks", "scale_inv", "scale")):
            scheme = _scheme(checkpoint, name)
            weights = ScaledWeight.find_stack(checkpoint, scheme, name, count, (outputs, inputs), transposed)
            transposed = False
        else:
            stack = checkpoint.tensor(name, count, *((inputs, outputs) if transposed else (outputs, inputs)))
            weights = [stack.at(index) for index in range(count)]
        biases = checkpoint.tensor(f"{name}_bias", count, outputs) if bias else None
        return [cls.whole(weights[index], biases and biases.at(index), transposed) for index in range(count)]

    @classmethod
    def whole(
        cls, weight: Tensor | PublishedWeight | Rows, bias: Tensor | None = None, transposed: bool = False
    ) -> "Matrix":
        return cls(weight, bias, transposed, _all_of(weight.shape[transposed]))

    def transpose(self) -> "Matrix":
        """The transpose of consecutive outputs, with no bias. Codes are dequantised, as their scales go by input."""
        assert not self.transposed
        assert not isinstance(self.weight, Rows)
        return Matrix.whole(Rows(self.weight, range(self.picked[0], self.picked[-1] + 1)), transposed=True)

    def __getitem__(self, outputs: slice | NDArray[np.intp]) -> "Matrix":
        weight, picked = self.weight, self.picked[outputs]
        if isinstance(weight, View) and not self.transposed:
            weight = weight.narrowed(picked)
        return replace(self, weight=weight, picked=picked)

    @property
    def blocks(self) -> View | None:
        """Its weights as [outputs, inputs], if each output is stored as ggml's blocks."""
        turned = self.weight.stored if isinstance(self.weight, Transposed) else None
        weight = turned if self.transposed else self.weight
        return weight if isinstance(weight, View) and weight.block_type else None

    @property
    def outputs(self) -> int:
        return len(self.picked)

    @property
    def inputs(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]

    def read_bias(self) -> Floats:
        return widen(self.bias.read())[self.picked] if self.bias else np.zeros(self.outputs, np.float32)

    def runs(self) -> Iterator[tuple[slice, range]]:
        """A few outputs at a time, consecutive or every other one: where among those picked, and where stored."""
        step = max(
            1, (BY_INPUT_CHUNK_VALUES if isinstance(self.weight, ByInputWeight) else CHUNK_VALUES) // self.inputs
        )
        step, gaps, start = max(step, LEAST_COLUMNS * self.transposed), np.diff(self.picked), 0
        while start < self.outputs:
            stride = 2 if gaps[start : start + 1].tolist() == [2] else 1
            stop = start + 1 + int(np.append(gaps[start : start + step - 1] != stride, True).argmax())
            yield slice(start, stop), range(self.picked[start], self.picked[stop - 1] + 1, stride)
            start = stop

    def chunks(self) -> Iterator[tuple[slice, Stored]]:
        """The weights a few outputs at a time: which outputs, and their values [outputs, inputs] in a float type."""
        for chunk, stored in self.runs():
            covered = range(stored.start, stored.stop)
            if self.transposed and not isinstance(self.weight, PublishedWeight):
                yield chunk, self.weight.read_columns(covered).T[:: stored.step]
            else:
                yield chunk, self.weight.read(covered)[:: stored.step]

    def equals(self, other: "Matrix") -> bool:
        """Whether two whole matrices of one shape hold the same float weights."""
        if not isinstance(self.weight, Tensor) or not isinstance(other.weight, Tensor):
            return False
        pairs = zip(self.chunks(), other.chunks(), strict=True)
        return all(np.array_equal(widen(mine), widen(theirs)) for (_, mine), (_, theirs) in pairs)


@cache
def _all_of(outputs: int) -> NDArray[np.intp]:
    """One array for all matrices of a size: a large mixture has tens of thousands."""
    picked = np.arange(outputs)
    picked.flags.writeable = False
    return picked


def _scheme(checkpoint: Checkpoint, name: str) -> Scheme:
    if checkpoint.scheme is None:
        raise StartupError(f"{name} is quantised, but config.json has no quantization_config that says how")
    return checkpoint.scheme
