"""float32, float16 and bfloat16 weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tprank.batch import Floats
from tprank.errors import StartupError
from tprank.kernels.codes import to_pairs
from tprank.kernels.dtypes import convert, widen
from tprank.kernels.interface import PANEL, STORAGE, CompressedPairs, Kernels, Stored, Table
from tprank.parallel.rounding import Rounding
from tprank.weights.formats.interface import Arrangement, Panels, WeightFormat
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena

_WEIGHTS_AN_EXCEPTION = 128
"""With more exceptions, such as a pruned matrix's zeros, compression would save little memory and cost time."""

_SLAB_BYTES = 8 << 20


def compressed(
    panels: int, lines: int, fill: Callable[[Stored, int], None], arena: Arena, kernels: Kernels
) -> Stored | CompressedPairs:
    """Pairs of bfloat16 in 12 bits a weight, if they suit that, and otherwise as they are.

    `fill` writes the panels from a first one on into an array of zeros. Only a few are ever held in 16 bits as well.
    """
    if panels and lines % 4 == 0:
        blocks = arena.allocate((panels, lines // 4 * 3, PANEL), np.dtype(np.uint32))
        entries = np.zeros((panels + 1, 2), np.int32)
        room = np.empty((2 * panels * lines * PANEL // _WEIGHTS_AN_EXCEPTION, 2), np.int32)
        step = max(1, _SLAB_BYTES // (4 * lines * PANEL))
        for first in range(0, panels, step):
            stop, used = min(panels, first + step), entries[first, 1]
            fill(slab := np.zeros((stop - first, lines, PANEL), np.uint32), first)
            if not kernels.compress(slab, entries[first : stop + 1], room[used:]):
                break
            entries[first : stop + 1, 1] += used
            blocks[first:stop] = slab.reshape(-1)[: blocks[first:stop].size].reshape(stop - first, -1, PANEL)
        else:
            return CompressedPairs(blocks, arena.copy(entries), arena.copy(room[: entries[-1, 1]]))
        arena.free(blocks)
    fill(pairs := arena.allocate((panels, lines, PANEL), np.dtype(np.uint32)), 0)
    return pairs


def _is_widened(matrix: Matrix) -> bool:
    """Whether it is stored as float32 but has only float16 values, as OpenAI's Whisper checkpoints do."""
    chunks = (values for _, values in matrix.chunks())
    return matrix.weight.dtype == "float32" and all(np.array_equal(convert(own, "float16"), own) for own in chunks)


@dataclass(frozen=True)
class FloatPanels(Panels):
    weights: Stored | CompressedPairs  # [panels, inputs, 16]; bfloat16 is in pairs, as uint32 [panels, inputs / 2, 16]
    bias: Floats | None

    @property
    def _is_bfloat16(self) -> bool:
        return isinstance(self.weights, CompressedPairs) or self.weights.dtype == np.uint32

    def kernel(self, kernels: Kernels, rounds: bool) -> tuple[Callable[..., None], tuple[object, ...]]:
        if self._is_bfloat16:
            return kernels.matmul_bfloat16, (self.weights, rounds, self.bias)
        return kernels.matmul, (self.weights, self.bias)

    def rounding(self, rounds: bool) -> Rounding:
        return "bfloat16" if rounds and self._is_bfloat16 else None

    def table(self) -> Table:
        return self.weights


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    name: str

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs * STORAGE[self.name].itemsize

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        is_compressed = self.name == "bfloat16" and inputs % 8 == 0
        return outputs * inputs * 3 // 2 if is_compressed else self.nbytes(outputs, inputs)

    def read(self, matrix: Matrix) -> Iterator[tuple[slice, Stored]]:
        for chunk, values in matrix.chunks():
            if values.dtype == STORAGE[self.name]:
                yield chunk, values
                continue
            converted = convert(values, self.name)
            if self.name == "float16" and np.isinf(converted).any():
                raise StartupError(
                    f"{matrix.weight.name} has values too large for float16: use --weights bfloat16 or float32"
                )
            yield chunk, converted

    def pack(self, arrangement: Arrangement, arena: Arena, kernels: Kernels) -> Panels:
        places, count, inputs, bias = arrangement
        if self.name == "float32" and all(_is_widened(matrix) for matrix, _ in places):
            return FloatFormat("float16").pack(arrangement, arena, kernels)  # the same sums from half of the bytes
        paired = self.name == "bfloat16"
        as_lines: Callable[[Stored], Stored] = to_pairs if paired else np.ascontiguousarray
        spans = [(matrix, columns, int(columns[0]), int(columns[-1])) for matrix, columns in places if len(columns)]

        def fill(panels: Stored, first: int) -> None:
            start, stop = first * PANEL, (first + len(panels)) * PANEL
            for matrix, columns, lowest, highest in spans:
                if lowest < stop and highest >= start:
                    own = slice(*np.searchsorted(columns, [start, stop]).tolist())
                    for chunk, values in self.read(matrix[own]):
                        kernels.pack(panels, as_lines(values), columns[own][chunk] - start)

        if paired:
            return FloatPanels(compressed(count, -(-inputs // 2), fill, arena, kernels), bias)
        fill(weights := arena.allocate((count, inputs, PANEL), STORAGE[self.name]), 0)
        return FloatPanels(weights, bias)

    def dequantise(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Floats]]:
        return ((chunk, widen(values)) for chunk, values in self.read(matrix))
