"""A linear layer whose checkpoint stores 4-bit codes, with a weight as scale * (code - zero).

For N outputs and S groups of inputs, `qzeros` is int32 [S, N / 8] and `scales` is [S, N]. Each method has its own
layout of the codes in `qweight`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from tprank.batch import Floats, Indices, Ints
from tprank.errors import StartupError
from tprank.kernels.interface import GROUP, ZERO_STEPS, Codes, Stored, groups_for
from tprank.kernels.tensors import widen
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.schemes import Scheme
from tprank.weights.tensors import Tensor


@dataclass(frozen=True, eq=False)
class PublishedWeight(ABC):
    """Stands in for a tensor [outputs, inputs], whose type is the method's name."""

    NIBBLE_OF_OUTPUT: ClassVar[Indices]  # where each of eight outputs lies in an int32, from its lowest nibble up

    name: str
    shape: tuple[int, int]
    scheme: Scheme
    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    span: int  # groups of 32 inputs to a scale
    order: Ints | None  # the inputs, group by group; None if they already are

    @classmethod
    def find(cls, checkpoint: Checkpoint, scheme: Scheme, name: str, outputs: int, inputs: int) -> Self:
        size = min(scheme.group_size or inputs, inputs)
        groups = -(-inputs // size)
        qweight = checkpoint.integers(f"{name}.qweight", *cls.packed_shape(outputs, inputs))
        qzeros = checkpoint.integers(f"{name}.qzeros", groups, -(-outputs // 8))
        scales = checkpoint.tensor(f"{name}.scales", groups, outputs)
        order = None
        if scheme.ordered or checkpoint.find(f"{name}.g_idx"):
            order = _order(checkpoint.integers(f"{name}.g_idx", inputs), size)
        return cls(qweight.name, (outputs, inputs), scheme, qweight, qzeros, scales, groups_for(size), order)

    @staticmethod
    @abstractmethod
    def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of `qweight`."""

    @abstractmethod
    def unpack_codes(self, outputs: range) -> Stored:
        """uint8 [outputs, inputs]."""

    def unpack_zeros(self, words: Stored) -> Stored:
        """From some columns of `qzeros` to their zero points, nibble by nibble."""
        return nibbles(words)

    @property
    def dtype(self) -> str:
        return self.scheme.method

    def locate(self, outputs: range) -> tuple[range, Indices]:
        """The words that hold these outputs, where eight share a word, and each one's place among their nibbles."""
        words = range(outputs.start // 8, -(-outputs.stop // 8))
        offsets = np.arange(outputs.start, outputs.stop) - 8 * words.start
        return words, offsets // 8 * 8 + self.NIBBLE_OF_OUTPUT[offsets % 8]

    def read_codes(self, outputs: range) -> Codes:
        """Consecutive outputs, with their inputs in `order`."""
        inputs, stored = self.shape[1], self.unpack_codes(outputs)
        values = np.zeros((len(outputs), groups_for(inputs) * GROUP), np.uint8)
        values[:, :inputs] = stored if self.order is None else stored.take(self.order, axis=1)
        scales = widen(self.scales.read_columns(outputs)).T
        if not (np.abs(scales) <= np.finfo(np.float16).max).all():
            raise StartupError(f"{self.scales.name} has values that are not finite, or too large for float16")
        words, indices = self.locate(outputs)
        zeros = self.unpack_zeros(self.qzeros.read_columns(words).view(np.uint32))[:, indices].T
        return Codes(values, scales.astype(np.float16), zeros * np.uint8(ZERO_STEPS))

    def read(self, rows: range) -> Floats:
        """Consecutive outputs, dequantised."""
        return self.read_codes(rows).weights(self.shape[1], self.span, self.order)


def nibbles(words: Stored) -> Stored:
    """From 32-bit words [rows, n] to uint8 [rows, 8 n], the lowest nibble first."""
    octets = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    return ((octets | octets << 4) & 0x0F0F).view(np.uint8)


def _order(g_idx: Tensor, size: int) -> Ints | None:
    """The inputs group by group, from each input's group; None if they are in that order already."""
    groups = g_idx.read()
    order, plain = np.argsort(groups, kind="stable"), np.arange(len(groups)) // size
    if not np.array_equal(groups[order], plain):
        raise StartupError(f"{g_idx.name} doesn't divide the inputs into groups of {size}, as config.json says it does")
    return None if np.array_equal(groups, plain) else order.astype(np.int32)
