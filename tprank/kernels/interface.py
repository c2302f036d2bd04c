"""What a set of kernels offers. The native sets and the reference kernels all have this shape.

Kernels work in place on NumPy arrays. A float32 matrix may be a slice of a wider one's columns; every other array is
contiguous. Weights and caches are float32, float16, or bfloat16 held as uint16; their sums are float32.
Quantised weights are integer codes, which meet activations that are rounded to 8 bits.
"""

from dataclasses import dataclass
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

STRETCH = 1024
"""Logits whose weights are summed together."""

LARGEST_WEIGHT = 400_000
"""The largest weight that is quantised. Beyond it a group's scale might not fit in float16."""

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
    """The activation functions, in the order of csrc/kernels.h."""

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
        self, out: Floats, x: Floats, panels: Stored, bias: Floats | None, activation: Activation, gated: bool, /
    ) -> None:
        """out [T, N] = activation(x [T, K] @ panels [P, K, 16] + bias [P * 16]); outputs past N are padding.

        Panels are float32 or float16. If `gated`, they alternate between gate and up, and the result is
        activation(gate) * up.
        """

    def matmul_bfloat16(
        self,
        out: Floats,
        x: Floats,
        pairs: Stored,
        rounds: bool,
        bias: Floats | None,
        activation: Activation,
        gated: bool,
        /,
    ) -> None:
        """`matmul` on bfloat16 weights as uint32 [P, K / 2, 16], each an even input's and the next; K is padded with 0.

        If it `rounds`, x is first rounded to bfloat16, and subnormal factors and sums count as 0.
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
        /,
    ) -> None:
        """`matmul` of x[:, order], rounded to 8 bits in groups, and the weights scale * (code - zero / ZERO_STEPS).

        K is padded to whole groups. Without `zeros`, codes are int8 [P, K / 4, 16, 4]: line l has each output's inputs
        4l to 4l + 3. With them, codes are uint8 [P, K / 8, 16, 4]: inputs 8l to 8l + 3 in the low nibbles, and the next
        four in the high ones. Scales are float16, and like the zeros [P, S, 16], one for each `span` groups.

        A row of x with a value that is not finite gives NaN.
        """

    def quantise(
        self, codes: Stored, scales: Stored, zeros: Stored | None, weights: Stored, importance: Floats, /
    ) -> bool:
        """Round weights [N, K] of a float type to codes [N, K] and scales [N, K / 32], with K padded to whole groups.

        Codes are int8, or with `zeros` [N, K / 32] uint8 below 16. An input's squared error counts `importance` [K]
        times. All sets and the reference give the same result. False if a weight is NaN or beyond LARGEST_WEIGHT.
        """

    def pack(self, panels: Stored, rows: Stored, outputs: Ints, /) -> None:
        """Write rows [N, K] as these distinct outputs of panels [P, K, 16]. Both have one type, of 1, 2 or 4 bytes."""

    def look_up(
        self,
        out: Floats,
        ids: Ints,
        panels: Stored,
        scales: Stored | None,
        zeros: Stored | None,
        span: int,
        order: Ints | None,
        first: int,
        count: int,
        /,
    ) -> None:
        """out[t] = the weights of output ids[t] - first of any matmul's panels, where that is from 0 to count - 1.

        Other rows are left as they are. Float panels have no scales, zeros or order, and a span of 1.
        """

    def scale_add(self, out: Floats, x: Floats, scale: float, y: Floats | None, /) -> None:
        """out = x * scale + y, with the product rounded. `out` may be either."""

    def exponentiate(self, weights: Floats, sums: Floats, logits: Floats, peak: float, temperature: float, /) -> None:
        """weights [V] = exp((logits - peak) / temperature), for a peak that no logit exceeds.

        Those below 1e-37 may be 0. `sums` gets the sum of each STRETCH of them.
        """

    def log_softmax(self, out: Floats, logits: Floats, /) -> bool:
        """out [V] = logits - log(sum(exp(logits))). False if a logit is NaN, or the largest is not finite."""

    def top_k(self, ids: Ints, scores: Floats, /) -> None:
        """The indices of the len(ids) largest scores [V], none of them NaN: best first, and the lower of equals."""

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

        A rotation narrower than a head turns the head's first dimensions. Row t goes to entry `slots[t] % 16` of block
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


@dataclass(frozen=True)
class Codes:
    """Quantised weights, output by output: N outputs of K inputs, where K is whole groups."""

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


def to_pairs(values: Stored) -> Stored:
    """From bfloat16 [N, K] to uint32 [N, K / 2]."""
    return np.ascontiguousarray(np.pad(values, ((0, 0), (0, 1))) if values.shape[1] % 2 else values).view(np.uint32)


def to_lines(values: Stored) -> Stored:
    """From values [N, K] to each output's four bytes of every line, as uint32 [N, lines]."""
    fours = np.ascontiguousarray(values).view(np.uint32)
    return fours if values.dtype == np.int8 else fours[:, 0::2] | fours[:, 1::2] << 4


def from_lines(lines: Stored) -> Stored:
    """From each output's bytes [N, lines, 4] to its values [N, K]."""
    values = lines if lines.dtype == np.int8 else np.concatenate([lines & 15, lines >> 4], axis=2)
    return values.reshape(len(values), values.shape[1] * values.shape[2])
