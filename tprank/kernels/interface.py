"""What a set of kernels offers. The native sets and the torch twins all have this shape.

Kernels work in place on NumPy arrays. A float32 matrix may be a slice of a wider one's columns; every other array is
contiguous. Weights and caches are float32, float16, or bfloat16 held as uint16; arithmetic is always float32.
"""

from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats, Ints

PANEL = 16
"""Outputs in a weight panel, and tokens in a KV page."""

Stored = NDArray[Any]

STORAGE: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
}


def panels_for(columns: int) -> int:
    return -(-columns // PANEL)


class Activation(IntEnum):
    """In the order of csrc/kernels.h."""

    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4


class Kernels(Protocol):
    """T is the number of rows. A cache is keys [heads, blocks, dim, 16] and values [heads, blocks, 16, padded dim]."""

    def matmul(
        self,
        out: Floats,
        x: Floats,
        panels: Stored,
        bias: Floats | None,
        activation: Activation,
        gated: bool,
        accumulate: bool,
        /,
    ) -> None:
        """out [T, N] = activation(x [T, K] @ panels [P, K, 16] + bias [P * 16]); outputs past N are padding.

        If `gated`, panels alternate between gate and up, and the result is activation(gate) * up. If `accumulate`, the
        result is added to `out`.
        """

    def norm(
        self, out: Floats, x: Floats, weight: Floats, bias: Floats | None, epsilon: float, centered: bool, /
    ) -> None:
        """RMS norm, or layer norm if `centered`, of each run of len(weight) columns. `out` may be `x`."""

    def rotation(self, out: Floats, positions: Ints, frequencies: Floats, scale: float, /) -> None:
        """out [T, dim] = scale * (cosines, then sines) of positions [T] times frequencies [dim / 2]."""

    def rotate_and_store(
        self, qkv: Floats, rotation: Floats | None, slots: Ints, keys: Stored, values: Stored, /
    ) -> bool:
        """Rotate the query and key heads of qkv [T, (query + key + value heads) * dim], and cache keys and values.

        Row t goes to place `slots[t] % 16` of block `slots[t] // 16`. A value too large for a float16 cache is stored
        as NaN; returns whether there was one.
        """

    def attend(
        self,
        out: Floats,
        queries: Floats,
        keys: Stored,
        values: Stored,
        positions: Ints,
        sequences: Ints,
        tables: Ints,
        group: int,
        offset: int,
        scale: float,
        window: int,
        /,
    ) -> None:
        """Causal attention of queries [T, heads * dim] over the blocks `tables[sequences[t]]`.

        Query head h reads KV head (h + offset) // group. Row t sees the last `window` positions up to `positions[t]`,
        or all of them if `window` is 0. Slots that no row sees may hold anything.
        """
