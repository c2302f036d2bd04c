"""8-bit and 4-bit codes with a scale for each group of inputs: rounded at load, or as a checkpoint has them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tprank.batch import Floats, Ints
from tprank.errors import StartupError
from tprank.kernels.interface import GROUP, PANEL, Codes, Kernels, Stored, groups_for, to_lines
from tprank.kernels.tensors import widen
from tprank.parallel.rounding import Rounding
from tprank.weights.formats.interface import Panels, Table, WeightFormat, arrange
from tprank.weights.formats.published import PublishedWeight
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena


@dataclass(frozen=True)
class IntegerPanels(Panels):
    format: "IntegerFormat"
    codes: Stored
    scales: Stored
    zeros: Stored | None
    bias: Floats | None

    def kernel(self, kernels: Kernels, rounds: bool) -> tuple[Callable[..., None], tuple[object, ...]]:
        return kernels.matmul_quantised, (*self.table(), self.bias)

    def rounding(self, rounds: bool) -> Rounding:
        return None if self.format.order_bytes else "int8"

    def table(self) -> Table:
        return self.codes, self.scales, self.zeros, self.format.span, self.format.order


@dataclass(frozen=True)
class IntegerFormat(WeightFormat):
    name: str
    bits: int  # 4-bit codes have zero points too
    span: int = 1  # groups of 32 inputs to a scale
    order_bytes: bytes = b""  # of `order`, in a form that compares

    @property
    def order(self) -> Ints | None:
        """The inputs, group by group; None if they already are."""
        return np.frombuffer(self.order_bytes, np.int32).copy() if self.order_bytes else None

    @abstractmethod
    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]: ...

    def scales_for(self, inputs: int) -> int:
        return -(-groups_for(inputs) // self.span)

    def nbytes(self, outputs: int, inputs: int) -> int:
        codes = groups_for(inputs) * GROUP * self.bits // 8
        return outputs * (codes + self.scales_for(inputs) * (3 if self.bits == 4 else 2))

    def pack(self, matrices: Sequence[Matrix], arena: Arena, kernels: Kernels, *, gated: bool = False) -> IntegerPanels:
        inputs, (destinations, count, bias) = matrices[0].inputs, arrange(matrices, gated=gated)
        lines = arena.allocate((count, groups_for(inputs) * self.bits, PANEL), np.dtype(np.uint32))
        scales = arena.allocate((count, self.scales_for(inputs), PANEL), np.dtype(np.float16))
        zeros = arena.allocate(scales.shape, np.dtype(np.uint8)) if self.bits == 4 else None
        for matrix, columns in zip(matrices, destinations, strict=True):
            for chunk, part in self.read(matrix, kernels):
                for panels, rows in ((lines, to_lines(part.values)), (scales, part.scales), (zeros, part.zeros)):
                    if panels is not None:
                        kernels.pack(panels, np.ascontiguousarray(rows), columns[chunk])
        codes = lines.view(np.int8 if zeros is None else np.uint8).reshape(*lines.shape, 4)
        return IntegerPanels(self, codes, scales, zeros, bias)

    def dequantise(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Floats]]:
        for chunk, codes in self.read(matrix, kernels):
            yield chunk, codes.weights(matrix.inputs, self.span, self.order)


class RoundedFormat(IntegerFormat):
    """int8 or int4. Each output is rounded alone, so the ranks have no say in its codes."""

    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
        inputs, groups = matrix.inputs, groups_for(matrix.inputs)
        importance = np.zeros(groups * GROUP, np.float32)
        importance[:inputs] = (
            _importance(widen(matrix.gains.read()) + np.float32(matrix.gain_offset)) if matrix.gains else 1
        )
        for chunk, values in matrix.chunks():
            codes = Codes.empty(len(values), groups, nibbles=self.bits == 4)
            if not kernels.quantise(codes.values, codes.scales, codes.zeros, np.ascontiguousarray(values), importance):
                raise StartupError(f"{matrix.weight.name} has values that are not finite, or too large for {self.name}")
            yield chunk, codes


class PublishedFormat(IntegerFormat):
    """A checkpoint's own codes, held exactly."""

    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
        assert isinstance(matrix.weight, PublishedWeight)
        for chunk, outputs in matrix.runs():
            yield chunk, matrix.weight.read_codes(outputs)


def _importance(gains: Floats) -> Floats:
    """An input that the norm amplifies carries more of a weight's error to the output."""
    squares = np.square(gains)
    typical = np.sort(squares)[len(squares) // 2]
    return np.clip(squares / typical, 1 / 16, 16) if typical > 0 else np.ones_like(gains)
