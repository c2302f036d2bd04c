"""Panels of 8-bit or 4-bit codes: rounded from floats as they are read, or taken as a checkpoint has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tprank.batch import Floats, Ints
from tprank.errors import StartupError
from tprank.kernels.codes import Codes, from_lines, to_lines
from tprank.kernels.interface import GROUP, PANEL, Kernels, Stored, groups_for
from tprank.kernels.tensors import widen
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena
from tprank.weights.panels import arrange
from tprank.weights.published import PublishedWeight

LARGEST_WEIGHT = 400_000
"""Beyond it a group's scale might not fit in float16."""


@dataclass(frozen=True)
class QuantisedPanels:
    """The weights that `Kernels.matmul_quantised` takes, and their bias."""

    codes: Stored
    scales: Stored
    zeros: Stored | None
    span: int
    order: Ints | None
    bias: Floats | None
    inputs: int

    def rows(self, outputs: Ints) -> Floats:
        """The weights of these outputs, [outputs, inputs]: an embedding's lookup."""
        where = outputs // PANEL, slice(None), outputs % PANEL
        zeros = None if self.zeros is None else self.zeros[where]
        weights = Codes(from_lines(self.codes[where]), self.scales[where], zeros).weights(self.span)[:, : self.inputs]
        return weights if self.order is None else weights[:, np.argsort(self.order)]


def pack_quantised(
    matrices: Sequence[Matrix], form: str, arena: Arena, kernels: Kernels, *, gated: bool = False
) -> QuantisedPanels:
    """As `pack` does, in the one form that all of `matrices` have: int8, int4, or the checkpoint's own."""
    first, nibbles = matrices[0], form != "int8"
    published = published_in(first, form)
    span, order = (published.span, published.order) if published else (1, None)
    places, count, bias = arrange(matrices, gated=gated)
    groups = groups_for(first.inputs)
    lines = arena.allocate((count, groups * (4 if nibbles else 8), PANEL), np.dtype(np.uint32))
    scales = arena.allocate((count, -(-groups // span), PANEL), np.dtype(np.float16))
    zeros = arena.allocate(scales.shape, np.dtype(np.uint8)) if nibbles else None
    for matrix, place in zip(matrices, places, strict=True):
        for chunk, part in codes_of(matrix, form, kernels):
            where = place[chunk] // PANEL, slice(None), place[chunk] % PANEL
            lines[where], scales[where] = to_lines(part.values), part.scales
            if zeros is not None:
                zeros[where] = part.zeros
    codes = lines.view(np.uint8 if nibbles else np.int8).reshape(*lines.shape, 4)
    return QuantisedPanels(codes, scales, zeros, span, order, bias, first.inputs)


def published_in(matrix: Matrix, form: str) -> PublishedWeight | None:
    """The checkpoint's own codes, if `form` keeps them."""
    return matrix.weight if isinstance(matrix.weight, PublishedWeight) and form == matrix.weight.dtype else None


def codes_of(matrix: Matrix, form: str, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
    if published := published_in(matrix, form):
        return ((chunk, published.read_codes(outputs)) for chunk, outputs in matrix.runs())
    return rounded(matrix, form, kernels)


def rounded(matrix: Matrix, form: str, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
    """The matrix as int8 or int4, a few outputs at a time. Each output is rounded alone, so ranks have no say."""
    inputs, groups = matrix.inputs, groups_for(matrix.inputs)
    importance = np.zeros(groups * GROUP, np.float32)
    importance[:inputs] = (
        _importance(widen(matrix.gains.read()) + np.float32(matrix.gain_offset)) if matrix.gains else 1
    )
    for chunk, values in matrix.chunks():
        weights = np.zeros((len(values), groups * GROUP), np.float32)
        weights[:, :inputs] = widen(values)
        if not -LARGEST_WEIGHT <= weights.min() <= weights.max() <= LARGEST_WEIGHT:
            raise StartupError(f"{matrix.weight.name} has values that are not finite, or too large for {form}")
        codes = Codes.empty(len(weights), groups, nibbles=form == "int4")
        kernels.quantise(codes.values, codes.scales, codes.zeros, weights, importance)
        yield chunk, codes


def _importance(gains: Floats) -> Floats:
    """An input that the norm amplifies carries more of a weight's error to the output."""
    squares = np.square(gains)
    typical = np.sort(squares)[len(squares) // 2]
    return np.clip(squares / typical, 1 / 16, 16) if typical > 0 else np.ones_like(gains)
