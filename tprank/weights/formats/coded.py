"""8-bit and 4-bit codes with a scale for each group of inputs: rounded at load, or as a checkpoint has them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tprank.batch import Floats, Ints
from tprank.errors import StartupError
from tprank.kernels.codes import Codes, Coding
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import GROUP, PANEL, STORAGE, Kernels, Stored, groups_for
from tprank.parallel.rounding import Rounding
from tprank.weights.formats.interface import Arrangement, Panels, Table, WeightFormat
from tprank.weights.formats.published import PublishedWeight
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena


@dataclass(frozen=True)
class CodedPanels(Panels):
    format: "CodedFormat"
    codes: Stored
    scales: Stored
    zeros: Stored | None
    bias: Floats | None

    def kernel(self, kernels: Kernels, rounds: bool) -> tuple[Callable[..., None], tuple[object, ...]]:
        if self.format.coding is Coding.FP8:
            return kernels.matmul_float8, (self.codes, self.scales, self.format.span, self.bias)
        return kernels.matmul_quantised, (*self.table(), self.bias)

    def rounding(self, rounds: bool) -> Rounding:
        return None if self.format.coding is Coding.FP8 or self.format.order_bytes else "int8"

    def table(self) -> Table:
        return self.codes, self.scales, self.zeros, self.format.span, self.format.order


@dataclass(frozen=True)
class CodedFormat(WeightFormat):
    name: str
    coding: Coding
    span: int = 1  # groups of 32 inputs to a scale
    scale_type: np.dtype[Any] = STORAGE["float16"]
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
        codes = inputs + inputs % 2 if self.coding is Coding.FP8 else groups_for(inputs) * GROUP * self.coding.bits // 8
        return outputs * (codes + self.scales_for(inputs) * (self.scale_type.itemsize + (self.coding is Coding.INT4)))

    def pack(self, arrangement: Arrangement, arena: Arena, kernels: Kernels) -> CodedPanels:
        (places, count, inputs, bias), is_fp8 = arrangement, self.coding is Coding.FP8
        depth, item = (-(-inputs // 2), np.uint16) if is_fp8 else (groups_for(inputs) * self.coding.bits, np.uint32)
        lines = arena.allocate((count, depth, PANEL), np.dtype(item))
        scales = arena.allocate((count, self.scales_for(inputs), PANEL), self.scale_type)
        zeros = arena.allocate(scales.shape, np.dtype(np.uint8)) if self.coding is Coding.INT4 else None
        for matrix, columns in places:
            for chunk, part in self.read(matrix, kernels):
                values = np.ascontiguousarray(part.values).view(np.uint16)[:, :depth] if is_fp8 else part.lines()
                for panels, rows in ((lines, values), (scales, part.scales), (zeros, part.zeros)):
                    if panels is not None:
                        kernels.pack(panels, np.ascontiguousarray(rows), columns[chunk])
        if not is_fp8:
            lines = lines.view(np.int8 if self.coding is Coding.INT8 else np.uint8).reshape(*lines.shape, 4)
        return CodedPanels(self, lines, scales, zeros, bias)

    def dequantise(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Floats]]:
        for chunk, codes in self.read(matrix, kernels):
            yield chunk, codes.weights(matrix.inputs, self.span, self.order)


class RoundedFormat(CodedFormat):
    """int8 or int4. Each output is rounded alone, so the ranks have no say in its codes."""

    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
        inputs, groups = matrix.inputs, groups_for(matrix.inputs)
        importance = np.zeros(groups * GROUP, np.float32)
        importance[:inputs] = (
            _importance(widen(matrix.gains.read()) + np.float32(matrix.gain_offset)) if matrix.gains else 1
        )
        for chunk, values in matrix.chunks():
            codes = Codes.empty(self.coding, len(values), groups)
            if not kernels.quantise(codes.values, codes.scales, codes.zeros, np.ascontiguousarray(values), importance):
                raise StartupError(f"{matrix.weight.name} has values that are not finite, or too large for {self.name}")
            yield chunk, codes


class PublishedFormat(CodedFormat):
    """A checkpoint's own codes, held exactly."""

    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
        assert isinstance(matrix.weight, PublishedWeight)
        for chunk, outputs in matrix.runs():
            yield chunk, matrix.weight.read_codes(range(outputs.start, outputs.stop))[:: outputs.step]


def _importance(gains: Floats) -> Floats:
    """An input that the norm amplifies carries more of a weight's error to the output."""
    squares = np.square(gains)
    typical = np.sort(squares)[len(squares) // 2]
    return np.clip(squares / typical, 1 / 16, 16) if typical > 0 else np.ones_like(gains)
