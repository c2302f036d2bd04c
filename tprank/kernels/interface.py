"""What a set of kernels offers. The native sets and the reference kernels all have this shape.

Kernels work in place on NumPy arrays. A float32 matrix may be a slice of a wider one's columns; every other array is
contiguous. Weights and caches are float32, float16, or bfloat16 held as uint16; arithmetic on them is float32.
Quantised weights are integer codes, which meet activations that are rounded to 8 bits.
"""

from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats, Ints

PANEL = 16
"""Outputs in a weight panel, and tokens in a KV page."""

GROUP = 32
"""Inputs that are quantised with one scale."""

ZERO_STEPS = 16
"""A zero point is stored as uint8, in these fractions of a code."""

Stored = NDArray[Any]

STORAGE: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
}


def panels_for(columns: int) -> int:
    return -(-columns // PANEL)


def groups_for(inputs: int) -> int:
    return -(-inputs // GROUP)


class Activation(IntEnum):
    """In the order of csrc/kernels.h."""

    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4
    QUICK_GELU = 5
    TANH = 6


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

    def matmul_quantised(
        self,
        out: Floats,
        x: Floats,
        codes: Stored,
        scales: Stored,
        zeros: Stored | None,
        span: int,
        order: Ints | None,
        bias: Floats | None,
        activation: Activation,
        gated: bool,
        accumulate: bool,
        /,
    ) -> None:
        """`matmul` of x[:, order], rounded to 8 bits in groups, and the weights scale * (code - zero / ZERO_STEPS).

        K is padded to whole groups. Without `zeros`, codes are int8 [P, K / 4, 16, 4]: line l has each output's inputs
        4l to 4l + 3. With them, codes are uint8 [P, K / 8, 16, 4]: inputs 8l to 8l + 3 in the low nibbles, and the next
        four in the high ones. Scales are float16, and like the zeros [P, S, 16], one for each `span` groups.

        A row of x with a value that is not finite gives NaN.
        """

    def quantise(
        self, codes: Stored, scales: Stored, zeros: Stored | None, weights: Floats, importance: Floats, /
    ) -> None:
        """Round finite weights [N, K], contiguous and in whole groups, to codes [N, K] and scales [N, K / 32].

        Codes are int8, or with `zeros` [N, K / 32] uint8 below 16. An input's squared error counts `importance` [K]
        times. All sets and the reference give the same result.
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

        A rotation narrower than a head turns the head's first dimensions. Row t goes to place `slots[t] % 16` of block
        `slots[t] // 16`. A value too large for a float16 cache is stored as NaN; returns whether there was one.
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
        softcap: float = 0.0,
        bias: Floats | None = None,
        shifts: Ints | None = None,
        /,
    ) -> None:
        """Attention of queries [T, heads * dim] over the blocks `tables[sequences[t]]`.

        Query head h reads KV head (h + offset) // group. Row t sees the last `window` positions up to `positions[t]`,
        or all of them if `window` is 0. Slots that no row sees may hold anything.

        The last three come together or not at all. A score s becomes softcap * tanh(s / softcap), unless that is 0;
        then bias[h, p + shifts[t]] is added to the score of position p.
        """
