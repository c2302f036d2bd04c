"""What a weight format offers. The kernels take panels of 16 outputs, so that a vector lane owns an output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tprank.batch import Floats, Ints
from tprank.kernels.interface import PANEL, Kernels, Stored, panels_for
from tprank.parallel.rounding import Rounding
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena

Table = tuple[Stored, Stored | None, Stored | None, int, Ints | None]
"""Panels, and the scales, zeros, span and order of integer ones."""


class Panels(ABC):
    """Weights and their bias, packed for the native kernels. Outputs that only fill up the last panel are zero."""

    @abstractmethod
    def kernel(self, kernels: Kernels, rounds: bool) -> tuple[Callable[..., None], tuple[object, ...]]:
        """The matmul that takes these panels, and its arguments from the weights to the bias.

        If it `rounds`, bfloat16 weights multiply bfloat16 activations.
        """

    @abstractmethod
    def rounding(self, rounds: bool) -> Rounding:
        """How that matmul rounds its input, if it does so in the columns' own order."""

    @abstractmethod
    def table(self) -> Table:
        """The weights as `Kernels.look_up` takes them."""


class WeightFormat(ABC):
    """A form in which weights are held. Two formats are equal if one matmul can take matrices of both.

    Matrices are read a few outputs at a time. `kernels` are for rounding, and all give the same result.
    """

    name: str

    @abstractmethod
    def nbytes(self, outputs: int, inputs: int) -> int: ...

    @abstractmethod
    def pack(self, matrices: Sequence[Matrix], arena: Arena, kernels: Kernels, *, gated: bool = False) -> Panels:
        """Read the matrices into one set of panels."""

    @abstractmethod
    def dequantise(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Floats]]:
        """The exact values that this format holds of the matrix: which outputs, and their weights."""


def arrange(matrices: Sequence[Matrix], *, gated: bool) -> tuple[list[Ints], int, Floats | None]:
    """Where each matrix's outputs go, how many panels that takes, and the bias in that order.

    They go one after another, or if `gated` a panel of each in turn.
    """
    destinations: list[Ints]
    if gated:
        outputs = np.arange(matrices[0].outputs, dtype=np.int32)
        gate = outputs + outputs // PANEL * PANEL
        destinations, count = [gate, gate + PANEL], 2 * panels_for(len(outputs))
    else:
        stops = np.cumsum([matrix.outputs for matrix in matrices])
        destinations, count = (
            list(np.split(np.arange(stops[-1], dtype=np.int32), stops[:-1])),
            panels_for(int(stops[-1])),
        )
    bias = np.zeros(count * PANEL, np.float32)
    for matrix, columns in zip(matrices, destinations, strict=True):
        bias[columns] = matrix.read_bias()
    return destinations, count, bias if any(matrix.bias for matrix in matrices) else None
