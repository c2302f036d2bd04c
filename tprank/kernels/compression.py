"""The reference for bfloat16 weights in 12 bits, whose layout csrc/compressed.h describes."""

import numpy as np

from tprank.batch import Ints
from tprank.kernels.interface import PANEL, CompressedPairs, Stored

_SIGN, _KEPT_SIZE, _MANTISSA_BITS, _BINADES = 0x8000, 0x7FF, 7, 16
_SPARE_BITS = 11  # the first of the four in each of a block's lines that hold a part of its fourth line


def compress(pairs: Stored, entries: Ints, exceptions: Ints, /) -> bool:
    panels, lines, _ = pairs.shape
    weights = pairs.view(np.uint16).reshape(panels, lines * 2 * PANEL).astype(np.int32)
    sizes = weights & ~_SIGN
    offsets = np.maximum(0, (sizes.max(1, initial=0) >> _MANTISSA_BITS) - _BINADES + 1) << _MANTISSA_BITS
    owners, positions = np.nonzero(sizes < offsets[:, None])
    if len(owners) > len(exceptions):
        return False
    entries[:, 0], entries[:, 1] = [*offsets, 0], np.searchsorted(owners, np.arange(panels + 1))
    exceptions[: len(owners)] = np.column_stack([positions, weights[owners, positions]])
    kept = (weights & _SIGN | weights - offsets[:, None] & _KEPT_SIZE).reshape(panels, lines // 4, 4, 2 * PANEL)
    fourth = kept[:, :, 3:] & _KEPT_SIZE | kept[:, :, 3:] >> 15 << 11
    blocks = kept[:, :, :3] | (fourth >> np.array([[0], [4], [8]]) & 15) << _SPARE_BITS
    pairs.view(np.uint16).reshape(-1)[: blocks.size] = blocks.ravel()
    return True


def expand(pairs: CompressedPairs, some: slice | Ints) -> Stored:
    """These panels as plain pairs."""
    own, stops = pairs.entries[:-1][some], pairs.entries[1:, 1][some]
    lines = pairs.blocks.shape[1] // 3 * 4
    blocks = pairs.blocks[some].view(np.uint16).reshape(len(own), lines // 4, 3, 2 * PANEL).astype(np.int32)
    fourth = ((blocks >> _SPARE_BITS & 15) << np.array([[0], [4], [8]])).sum(2, keepdims=True)
    kept = np.concatenate([blocks & (_SIGN | _KEPT_SIZE), fourth & _KEPT_SIZE | fourth >> 11 << 15], axis=2)
    weights = (kept.reshape(len(own), lines * 2 * PANEL) + own[:, :1]).astype(np.uint16)
    for panel, first, stop in zip(weights, own[:, 1], stops, strict=True):
        positions, bits = pairs.exceptions[first:stop].T
        panel[positions] = bits
    return weights.view(np.uint32).reshape(len(own), lines, PANEL)
