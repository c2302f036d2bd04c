"""Quantised weights output by output, and the order of their bytes in the kernels' lines."""

from dataclasses import dataclass

import numpy as np

from tprank.batch import Floats, Ints
from tprank.kernels.interface import GROUP, ZERO_STEPS, Stored


@dataclass(frozen=True)
class Codes:
    """N outputs of K inputs, where K is whole groups."""

    values: Stored  # [N, K]: int8, or uint8 below 16
    scales: Stored  # [N, S]: float16
    zeros: Stored | None  # [N, S]: uint8, in ZERO_STEPS to a code; only 4-bit codes have them

    @classmethod
    def empty(cls, outputs: int, groups: int, *, nibbles: bool) -> "Codes":
        values = np.empty((outputs, groups * GROUP), np.uint8 if nibbles else np.int8)
        zeros = np.empty((outputs, groups), np.uint8) if nibbles else None
        return cls(values, np.empty((outputs, groups), np.float16), zeros)

    def weights(self, inputs: int | None = None, span: int = 1, order: Ints | None = None) -> Floats:
        """The exact values of the first `inputs`, if a scale serves `span` groups and the codes lie in `order`."""
        outputs, padded = self.values.shape
        groups = self.values.reshape(outputs, padded // GROUP, GROUP).astype(np.float32)
        owners = np.arange(padded // GROUP) // span
        if self.zeros is not None:
            groups -= self.zeros[:, owners, None] / np.float32(ZERO_STEPS)
        groups *= self.scales[:, owners, None].astype(np.float32)
        weights = groups.reshape(outputs, padded)[:, :inputs]
        return weights if order is None else weights.take(np.argsort(order), axis=1)


def to_lines(values: Stored) -> Stored:
    """From values [N, K] to each output's four bytes of every line, as uint32 [N, lines]."""
    fours = np.ascontiguousarray(values).view(np.uint32)
    return fours if values.dtype == np.int8 else fours[:, 0::2] | fours[:, 1::2] << 4


def from_lines(lines: Stored) -> Stored:
    """From each output's bytes [N, lines, 4] to its values [N, K]."""
    values = lines if lines.dtype == np.int8 else np.concatenate([lines & 15, lines >> 4], axis=2)
    return values.reshape(len(values), values.shape[1] * values.shape[2])
