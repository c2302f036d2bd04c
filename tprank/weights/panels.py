"""The kernels' weight format: panels of 16 outputs, [panels, inputs, 16], so that a vector lane owns an output."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tprank.batch import Floats, Ints
from tprank.errors import StartupError
from tprank.kernels.interface import PANEL, STORAGE, Stored, panels_for
from tprank.kernels.tensors import as_array, as_tensor, widen
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena


@dataclass(frozen=True)
class Panels:
    """Packed weights and their bias. Outputs that only fill up the last panel are zero."""

    weights: Stored
    bias: Floats | None

    def rows(self, outputs: Ints) -> Floats:
        """The weights of these outputs, [outputs, inputs]: an embedding's lookup."""
        return widen(self.weights[outputs // PANEL, :, outputs % PANEL])


def pack(matrices: Sequence[Matrix], dtype: str, arena: Arena, *, gated: bool = False) -> Panels:
    """Read `matrices` into one set of panels of a float type."""
    places, count, bias = arrange(matrices, gated=gated)
    weights = arena.allocate((count, matrices[0].inputs, PANEL), STORAGE[dtype])
    for matrix, place in zip(matrices, places, strict=True):
        for chunk, values in matrix.chunks():
            weights[place[chunk] // PANEL, :, place[chunk] % PANEL] = convert(values, dtype, matrix.weight.name)
    return Panels(weights, bias)


def arrange(matrices: Sequence[Matrix], *, gated: bool) -> tuple[list[NDArray[np.intp]], int, Floats | None]:
    """Where each matrix's outputs go, how many panels that takes, and the bias in that order.

    They go one after another, or if `gated` a panel of each in turn.
    """
    places: list[NDArray[np.intp]]
    if gated:
        outputs = np.arange(matrices[0].outputs)
        gate = outputs + outputs // PANEL * PANEL
        places, count = [gate, gate + PANEL], 2 * panels_for(len(outputs))
    else:
        stops = np.cumsum([matrix.outputs for matrix in matrices])
        places, count = np.split(np.arange(stops[-1]), stops[:-1]), panels_for(int(stops[-1]))
    bias = np.zeros(count * PANEL, np.float32)
    for matrix, place in zip(matrices, places, strict=True):
        bias[place] = matrix.read_bias()
    return places, count, bias if any(matrix.bias for matrix in matrices) else None


def convert(values: Stored, dtype: str, name: str) -> Stored:
    if values.dtype == STORAGE[dtype]:
        return values
    converted = as_tensor(values).to(getattr(torch, dtype))
    if dtype == "float16" and converted.isinf().any():
        raise StartupError(f"{name} has values too large for float16: use --weights bfloat16 or float32")
    return as_array(converted)
