"""AWQ and GPTQ: 4-bit codes in `qweight`, with a weight as scale * (code - zero).

For N outputs and S groups of inputs, `qzeros` is int32 [S, N / 8] and `scales` is [S, N].
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from tprank.batch import Indices
from tprank.kernels.interface import Stored
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.formats.published import PublishedWeight, activation_order, nibbles
from tprank.weights.schemes import Scheme
from tprank.weights.tensors import Tensor

_SYMMETRIC_ZERO = 8


@dataclass(frozen=True, eq=False)
class ByInputWeight(PublishedWeight):
    """Every tensor has a row for some inputs, so an output is a column."""

    NIBBLE_OF_OUTPUT: ClassVar[Indices]  # where each of eight outputs lies in an int32, from its lowest nibble up

    qzeros: Tensor
    scheme: Scheme

    @classmethod
    def find(cls, checkpoint: Checkpoint, scheme: Scheme, name: str, outputs: int, inputs: int) -> Self:
        (grid,) = scheme.grids
        size = min(grid.inputs or inputs, inputs)
        groups = -(-inputs // size)
        qweight = checkpoint.integers(f"{name}.qweight", *cls.packed_shape(outputs, inputs))
        qzeros = checkpoint.integers(f"{name}.qzeros", groups, -(-outputs // 8))
        scales = checkpoint.tensor(f"{name}.scales", groups, outputs)
        order = None
        if scheme.ordered or checkpoint.find(f"{name}.g_idx"):
            order = activation_order(checkpoint.integers(f"{name}.g_idx", inputs), size)
        plain = qweight.name.removesuffix("qweight") + "weight"
        return cls(plain, scheme.method, (outputs, inputs), grid, qweight, scales, order, qzeros, scheme)

    @staticmethod
    @abstractmethod
    def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of `qweight`."""

    def unpack_scales(self, outputs: range) -> Stored:
        return self.scales.read_columns(outputs).T

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether every zero point is 8. Writers store that as 7 or as 8, whichever layout their config names.

        The config alone doesn't tell, since `sym` is true by default.
        """
        if not self.scheme.claims_symmetry:
            return False
        stored = nibbles(self.qzeros.read())[:, : self.shape[0]]
        return bool((stored == _SYMMETRIC_ZERO).all() or (stored == _SYMMETRIC_ZERO - 1).all())

    def unpack_zeros(self, outputs: range) -> Stored:
        if self.is_symmetric:
            return np.full((len(outputs), self.qzeros.shape[0]), _SYMMETRIC_ZERO, np.uint8)
        columns, indices = self.locate(outputs)
        words, less_one = self.qzeros.read_columns(columns).view(np.uint32), self.scheme.zeros_less_one
        zeros = nibbles(words + np.uint32(0x11111111 * (less_one == "word"))) + np.uint8(less_one == "nibble")
        return zeros[:, indices].T & 15

    def locate(self, outputs: range) -> tuple[range, Indices]:
        """The words that hold these outputs, where eight share a word, and each one's place among their nibbles."""
        words = range(outputs.start // 8, -(-outputs.stop // 8))
        offsets = np.arange(outputs.start, outputs.stop) - 8 * words.start
        return words, offsets // 8 * 8 + self.NIBBLE_OF_OUTPUT[offsets % 8]


class AwqWeight(ByInputWeight):
    """AWQ's GEMM layout: `qweight` is int32 [inputs, outputs / 8], and a word has its even outputs first."""

    NIBBLE_OF_OUTPUT = np.array([0, 4, 1, 5, 2, 6, 3, 7])

    @staticmethod
    def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
        return inputs, -(-outputs // 8)

    def unpack_codes(self, outputs: range) -> Stored:
        words, indices = self.locate(outputs)
        columns = np.ascontiguousarray(self.codes.read_columns(words).T).view(np.uint32)
        codes = np.stack([(columns >> 4 * nibble).astype(np.uint8) & 15 for nibble in range(8)], axis=1)
        return codes.reshape(-1, self.shape[1])[indices]


class GptqWeight(ByInputWeight):
    """GPTQ's layouts: `qweight` is int32 [inputs / 8, outputs], and a word is filled from its lowest nibble up."""

    NIBBLE_OF_OUTPUT = np.arange(8)

    @staticmethod
    def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
        return -(-inputs // 8), outputs

    def unpack_codes(self, outputs: range) -> Stored:
        return nibbles(self.codes.read_columns(outputs).T)[:, : self.shape[1]]
