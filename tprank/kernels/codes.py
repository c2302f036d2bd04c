"""Quantised weights as arrays: their exact values, and the kernels' layouts of them."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from tprank.batch import Floats, Ints
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import GROUP, ZERO_STEPS, Stored


class Coding(Enum):
    INT8 = "int8"  # signed
    INT4 = "int4"  # unsigned, with zero points
    FP8 = "fp8"  # E4M3
    FP4 = "mxfp4"  # E2M1, with scales in E8M0

    @property
    def bits(self) -> int:
        return 8 if self in (Coding.INT8, Coding.FP8) else 4


def _floats(exponent_bits: int, mantissa_bits: int) -> Floats:
    """The value of each code of a small float type that has no infinities."""
    exponents, mantissas = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = ((exponents > 0) + mantissas / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


FLOAT_VALUES = {Coding.FP8: _floats(4, 3), Coding.FP4: _floats(2, 1)}


def scale_values(scales: Stored) -> Floats:
    """Scales of any type as float32. uint8 is E8M0, whose least value is subnormal and counts as 0."""
    return (scales.astype(np.uint32) << 23).view(np.float32) if scales.dtype == np.uint8 else widen(scales)


@dataclass(frozen=True)
class Codes:
    """Quantised weights, output by output: N outputs of K inputs, where K is whole groups."""

    coding: Coding
    values: Stored  # [N, K]: a byte each, which is int8 or uint8
    scales: Stored  # [N, S]
    zeros: Stored | None = None  # [N, S]: uint8, in ZERO_STEPS to a code

    @classmethod
    def empty(cls, coding: Coding, outputs: int, groups: int) -> "Codes":
        """Arrays for `Kernels.quantise` to fill."""
        nibbles = coding is Coding.INT4
        values = np.empty((outputs, groups * GROUP), np.uint8 if nibbles else np.int8)
        zeros = np.empty((outputs, groups), np.uint8) if nibbles else None
        return cls(coding, values, np.empty((outputs, groups), np.float16), zeros)

    @classmethod
    def from_lines(cls, lines: Stored, scales: Stored, zeros: Stored | None) -> "Codes":
        """Unpacks each output's bytes [N, lines, 4] of the panels that `Kernels.matmul_quantised` takes."""
        coding = Coding.INT8 if lines.dtype == np.int8 else Coding.FP4 if zeros is None else Coding.INT4
        values = lines if coding is Coding.INT8 else np.concatenate([lines & 15, lines >> 4], axis=2)
        return cls(coding, values.reshape(len(values), values.shape[1] * values.shape[2]), scales, zeros)

    def lines(self) -> Stored:
        """Each output's four bytes of every line, as uint32 [N, lines]."""
        fours = np.ascontiguousarray(self.values).view(np.uint32)
        return fours if self.coding.bits == 8 else fours[:, 0::2] | fours[:, 1::2] << 4

    def __getitem__(self, outputs: slice) -> "Codes":
        zeros = None if self.zeros is None else self.zeros[outputs]
        return Codes(self.coding, self.values[outputs], self.scales[outputs], zeros)

    def weights(self, inputs: int | None = None, span: int = 1, order: Ints | None = None) -> Floats:
        """The values of the first `inputs`, if a scale serves `span` groups and the codes lie in `order`."""
        outputs, padded = self.values.shape
        table = FLOAT_VALUES.get(self.coding)
        values = self.values.astype(np.float32) if table is None else table[self.values]
        groups, owners = values.reshape(outputs, padded // GROUP, GROUP), np.arange(padded // GROUP) // span
        if self.zeros is not None:
            groups -= self.zeros[:, owners, None] / np.float32(ZERO_STEPS)
        groups *= scale_values(self.scales)[:, owners, None]
        weights = groups.reshape(outputs, padded)[:, :inputs]
        return weights if order is None else weights.take(np.argsort(order), axis=1)


def to_pairs(values: Stored) -> Stored:
    """Packs bfloat16 [N, K] into uint32 [N, K / 2]."""
    return np.ascontiguousarray(np.pad(values, ((0, 0), (0, 1))) if values.shape[1] % 2 else values).view(np.uint32)
