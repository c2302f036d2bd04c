"""Codes of 4 to 8 bits with their scales: rounded at load, or as a checkpoint has them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tprank.batch import Floats, Ints
from tprank.errors import StartupError
from tprank.kernels.codes import COARSE_FACTORS, Codes, Coding, Factor
from tprank.kernels.interface import GROUP, PANEL, STORAGE, Kernels, QuantisedPanels, groups_for
from tprank.parallel.rounding import Rounding
from tprank.weights.formats.interface import Arrangement, Panels, WeightFormat
from tprank.weights.formats.published import PublishedWeight
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena

_FACTOR_TYPES = {"zeros": np.uint8, "sub_scales": np.int8, "sub_minima": np.int8, "grids": np.int16}


@dataclass(frozen=True)
class CodedPanels(Panels):
    weights: QuantisedPanels  # FP8 codes are in pairs, as `Kernels.matmul_float8` takes them
    bias: Floats | None

    @property
    def _is_float8(self) -> bool:
        return bool(self.weights.codes.dtype == np.uint16)

    def kernel(self, kernels: Kernels, rounds: bool) -> tuple[Callable[..., None], tuple[object, ...]]:
        if self._is_float8:
            weights = self.weights
            return kernels.matmul_float8, (weights.codes, weights.scales, weights.span, rounds, self.bias)
        return kernels.matmul_quantised, (self.weights, self.bias)

    def rounding(self, rounds: bool) -> Rounding:
        if self._is_float8:
            return "bfloat16" if rounds else None
        if self.weights.order is not None:
            return None
        return "rotated" if self.weights.rotated else "int8"

    def table(self) -> QuantisedPanels:
        return self.weights


@dataclass(frozen=True)
class CodedFormat(WeightFormat):
    rotated: ClassVar[bool] = False

    name: str
    coding: Coding
    span: int = 1  # groups of 32 inputs to a scale
    scale_type: np.dtype[Any] = STORAGE["float16"]
    order_bytes: bytes = b""  # of `order`, in a form that compares
    factors: tuple[Factor, ...] = ()  # what it has beside the scales

    @property
    def order(self) -> Ints | None:
        """The inputs, group by group; None if they already are."""
        return np.frombuffer(self.order_bytes, np.int32).copy() if self.order_bytes else None

    @abstractmethod
    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]: ...

    def groups(self, inputs: int) -> int:
        return groups_for(inputs, rotated=self.rotated)

    def factor_shapes(self, inputs: int) -> dict[Factor, tuple[int, np.dtype[Any]]]:
        """How many items of each array beside the codes an output has, and their type."""
        groups = self.groups(inputs)
        coarse, fine = -(-groups // self.span), groups * GROUP // self.coding.run
        names: tuple[Factor, ...] = ("scales", *self.factors)
        return {
            name: (coarse if name in COARSE_FACTORS else fine, np.dtype(_FACTOR_TYPES.get(name, self.scale_type)))
            for name in names
        }

    def nbytes(self, outputs: int, inputs: int) -> int:
        """torch holds a code of 5 or 6 bits in a byte."""
        spare_bits = 8 - self.coding.bits if self.coding.bits > 4 else 0
        return self.packed_bytes(outputs, inputs) + outputs * self.groups(inputs) * GROUP * spare_bits // 8

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        is_fp8 = self.coding is Coding.FP8
        codes = inputs + inputs % 2 if is_fp8 else self.groups(inputs) * GROUP * self.coding.bits // 8
        return outputs * (codes + sum(count * dtype.itemsize for count, dtype in self.factor_shapes(inputs).values()))

    def allocate(self, arena: Arena, panels: int, inputs: int) -> QuantisedPanels:
        """Panels of zeros."""
        if self.coding is Coding.FP8:
            codes = arena.allocate((panels, -(-inputs // 2), PANEL), np.dtype(np.uint16))
        else:
            codes = arena.allocate((panels, self.groups(inputs), self.coding.bits, PANEL), np.dtype(np.uint32))
        shapes = self.factor_shapes(inputs).items()
        factors = {str(name): arena.allocate((panels, count, PANEL), dtype) for name, (count, dtype) in shapes}
        return QuantisedPanels(codes, span=self.span, order=self.order, rotated=self.rotated, **factors)

    def pack(self, arrangement: Arrangement, arena: Arena, kernels: Kernels) -> CodedPanels:
        places, count, inputs, bias = arrangement
        panels = self.allocate(arena, count, inputs)
        depth = math.prod(panels.codes.shape[1:-1])
        for matrix, columns in places:
            for chunk, part in self.read(matrix, kernels):
                rows = part.lines().view(panels.codes.dtype)[:, :depth]
                kernels.pack(panels.codes.reshape(count, depth, PANEL), np.ascontiguousarray(rows), columns[chunk])
                for name, rows in part.factors.items():
                    kernels.pack(getattr(panels, name), np.ascontiguousarray(rows), columns[chunk])
        return CodedPanels(panels, bias)

    def dequantise(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Floats]]:
        for chunk, codes in self.read(matrix, kernels):
            yield chunk, codes.weights(matrix.inputs, self.span, self.order)


class RoundedFormat(CodedFormat):
    """int8 or int4. Each output is rotated and rounded alone, so the ranks have no say in its codes."""

    rotated = True

    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
        for chunk, values in matrix.chunks():
            codes = Codes.empty(self.coding, len(values), matrix.inputs)
            if not kernels.quantise(codes.values, codes.scales, codes.grids, np.ascontiguousarray(values)):
                raise StartupError(f"{matrix.weight.name} has values that are not finite")
            yield chunk, codes


class PublishedFormat(CodedFormat):
    """A checkpoint's own codes, held exactly."""

    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
        assert isinstance(matrix.weight, PublishedWeight)
        for chunk, outputs in matrix.runs():
            yield chunk, matrix.weight.read_codes(range(outputs.start, outputs.stop))[:: outputs.step]
