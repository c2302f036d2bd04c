"""What a set of kernels offers. The native sets and the reference kernels all have this shape.

Kernels work in place on NumPy arrays. A float32 matrix may be a slice of a wider one's columns; every other array is
contiguous. Weights and caches are float32, float16, or bfloat16 held as uint16; their sums are float32.
Integer and FP4 codes meet activations that are rounded to 8 bits; FP8 codes meet them as they are.
"""

from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Draws, Floats, Ints

PANEL = 16
"""Outputs in a weight panel, and tokens in a KV page."""

GROUP = 32
"""Inputs whose codes lie together, and the fewest that have a float scale."""

BLOCK = 64
"""Inputs that are rotated together, under `--weights int8` and `int4`."""

WIDE_SPAN = 4
WIDE_GROUP = WIDE_SPAN * GROUP
"""The groups, and the inputs, that have one scale in rotated weights and in the activations that they meet."""

LEAST_PEAK, LARGEST_ROTATED_PEAK = 2.0**-100, 2.0**120
"""The bounds on the peak of a group of activations, as csrc/activations.h has them."""

ZERO_STEPS = 16
"""A zero point is stored as uint8, in these fractions of a code."""

MAX_EXPERTS = 4096
"""The most that a router chooses among."""

MAX_SELECTED = 65536
"""The most positions that a row of sparse attention sees."""

Stored = NDArray[Any]

STORAGE: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
}


def panels_for(columns: int) -> int:
    return -(-columns // PANEL)


def groups_for(inputs: int, *, rotated: bool = False) -> int:
    return -(-inputs // BLOCK) * (BLOCK // GROUP) if rotated else -(-inputs // GROUP)


class Activation(IntEnum):
    """The activation functions, in the order of csrc/kernels.h."""

    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4
    QUICK_GELU = 5
    TANH = 6
    SIGMOID = 7
    RELU_SQUARED = 8


class ExpertRouting(NamedTuple):
    """What makes a matmul a grouped one: each row of x visits k experts, and `out` has a row for each visit.

    The panels and their bias are those of one expert after another's. A visit writes only its expert's columns.
    """

    chosen: Ints  # [T * k]: each visit's expert
    columns: Ints  # [experts, 2]: where the outputs that the panels hold of an expert begin and end
    limit: float = 0.0  # if not 0, a gated result is activation(min(gate, limit)) * (clip(up, -limit, limit) + 1)


class CompressedPairs(NamedTuple):
    """bfloat16 pairs [P, K / 2, 16] in 12 bits a weight, with nothing lost. csrc/compressed.h gives the layout."""

    blocks: Stored  # uint32 [P, 3 * K / 8, 16]
    entries: Ints  # [P + 1, 2]: each panel's offset of exponents, and its first exception
    exceptions: Ints  # [E, 2]: a position among its panel's weights, and the weight's bits


class ScaledPages(NamedTuple):
    """The keys or the values of an int8 cache. A token's vector in one head is its codes times one scale."""

    codes: Stored  # int8, in the shape that floats would have
    scales: Floats  # [heads, blocks, 16]: a vector's largest magnitude over 127, or NaN if that is not finite

    def copy(self) -> "ScaledPages":
        return ScaledPages(self.codes.copy(), self.scales.copy())


Pages = Stored | ScaledPages


class QuantisedPanels(NamedTuple):
    """Codes of 4, 5, 6 or 8 bits, in G groups of inputs. csrc/codes.h gives their layout.

        weight = scale * sub_scale * (code - zero / ZERO_STEPS) + minimum * sub_minimum

    8-bit codes are signed, and have only scales. Narrower ones are unsigned, and without zeros or minima their zero is
    the middle of their range. 4-bit codes with uint8 scales are E2M1 floats, and the scales E8M0.

    `rotated` weights are those of `Kernels.quantise`: 8-bit codes, or 4-bit ones whose grids give them 8-bit values.
    """

    codes: Stored  # uint32 [P, G, bits, 16]
    scales: Stored  # [P, G / span, 16], of a float type
    span: int = 1
    zeros: Stored | None = None  # uint8, of the scales' shape
    minima: Stored | None = None  # of the scales' shape and type
    sub_scales: Stored | None = None  # int8 [P, G, 16]; beside 6-bit codes [P, 2 * G, 16]
    sub_minima: Stored | None = None  # int8 [P, G, 16]
    grids: Stored | None = None  # int16 [P, G, 16]
    order: Ints | None = None  # [K]: the column of x that each input reads
    rotated: bool = False


Table = Stored | CompressedPairs | QuantisedPanels
"""Panels of any kind but FP8."""


class Router(NamedTuple):
    """How a row's experts and their weights follow from its logits."""

    bias: Floats | None = None  # [experts]: added to the scores for the choice, and not for the weights
    sigmoid: bool = False  # a score is its logit's sigmoid; otherwise the logits' softmax
    normalise: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # of the weights
    groups: int = 1  # of consecutive experts. A group counts as the sum of its two best
    top_groups: int = 1  # from which experts are chosen
    expert_scales: Floats | None = None  # [experts]: a further scale of each one's weight


class Kernels(Protocol):
    """T is the number of rows. A cache is keys [heads, blocks, dim, 16] and values [heads, blocks, 16, padded dim].

    Its pages may lie apart. A latent cache has no keys: its values serve as both, are floats, and its dim
    is whole panels.
    """

    def matmul(
        self,
        out: Floats,
        x: Floats,
        panels: Stored,
        bias: Floats | None,
        activation: Activation,
        gated: bool,
        visits: ExpertRouting | None = None,
        /,
    ) -> None:
        """out [T, N] = activation(x [T, K] @ panels [P, K, 16] + bias [P * 16]); outputs past N are padding.

        Panels are float32 or float16. If `gated`, they alternate between gate and up, and the result is
        activation(gate) * up.
        """

    def matmul_bfloat16(
        self,
        out: Floats,
        x: Floats,
        pairs: Stored | CompressedPairs,
        rounds: bool,
        bias: Floats | None,
        activation: Activation,
        gated: bool,
        visits: ExpertRouting | None = None,
        /,
    ) -> None:
        """`matmul` on bfloat16 weights as uint32 [P, K / 2, 16], each an even input's and the next; K is padded with 0.

        If it `rounds`, x is first rounded to bfloat16, and subnormal factors and sums count as 0.
        """

    def matmul_float8(
        self,
        out: Floats,
        x: Floats,
        pairs: Stored,
        scales: Floats,
        span: int,
        rounds: bool,
        bias: Floats | None,
        activation: Activation,
        gated: bool,
        visits: ExpertRouting | None = None,
        /,
    ) -> None:
        """`matmul_bfloat16` on pairs of E4M3 codes as uint16 [P, K / 2, 16], none of them NaN.

        Scales are [P, S, 16], one for each `span` groups.
        """

    def matmul_quantised(
        self,
        out: Floats,
        x: Floats,
        panels: QuantisedPanels,
        bias: Floats | None,
        activation: Activation,
        gated: bool,
        visits: ExpertRouting | None = None,
        /,
    ) -> None:
        """`matmul` of x rounded to 8 bits, with a scale for each group; or rotated, with one for each wide group.

        A row of x with a value that is not finite gives NaN.
        """

    def quantise(self, codes: Stored, scales: Stored, grids: Stored | None, weights: Stored, /) -> bool:
        """Rotate weights [N, K] of a float type, and round them into the arrays of `Codes.empty`.

        All sets and the reference give the same result. False if a weight is not finite.
        """

    def hadamard(self, out: Floats, x: Floats, transposed: bool, /) -> None:
        """out = each block of x [T, whole blocks] times `ROTATION`, or times its transpose. `out` may be `x`."""

    def pack(self, panels: Stored, rows: Stored, outputs: Ints, /) -> None:
        """Write rows [N, K] as these distinct outputs of panels [P, K, 16]. Both have one type, of 1, 2 or 4 bytes."""

    def compress(self, pairs: Stored, entries: Ints, exceptions: Ints, /) -> bool:
        """Turn the first three quarters of pairs [P, K / 2, 16] into `CompressedPairs.blocks`, and fill in the rest.

        K is a multiple of 8. False, with the pairs as they were, if `exceptions` has too little room.
        """

    def look_up(self, out: Floats, ids: Ints, panels: Table, first: int, count: int, /) -> None:
        """out[t] = the weights of output ids[t] - first, where that is from 0 to count - 1. Other rows are left."""

    def scale_add(self, out: Floats, x: Floats, scale: float, y: Floats | None, /) -> None:
        """out = x * scale + y, with the product rounded. `out` may be either."""

    def take_rows(self, out: Floats, x: Floats, rows: Ints, /) -> None:
        """out = x[rows]. If the rows ascend, `out` may be the first rows of `x`."""

    def gate(self, out: Floats, x: Floats, gates: Floats, activation: Activation, /) -> None:
        """out = x * activation(gates). `out` may be either."""

    def convolve(
        self,
        out: Floats,
        x: Floats,
        weights: Floats,
        bias: Floats | None,
        activation: Activation,
        states: Floats,
        positions: Ints,
        slots: Ints,
        saves: Ints,
        /,
    ) -> None:
        """Each column of x [T, C] through its own causal filter, weights [taps, C], oldest first. `out` may be `x`.

        A state, of states [slots, taps - 1, C], is the inputs before. Row t moves on state `slots[t]`, from zeros if
        `positions[t]` is 0, and then copies it to `saves[t]` unless that is -1. A state's rows are next to each other.
        """

    def scan(
        self,
        out: Floats,
        queries: Floats,
        keys: Floats,
        values: Floats,
        steps: Floats,
        betas: Floats | None,
        constants: Floats,
        group: int,
        offset: int,
        states: Floats,
        positions: Ints,
        slots: Ints,
        saves: Ints,
        /,
    ) -> None:
        """The recurrence of Mamba2, or with `betas` of a gated delta net, on states [slots, heads, key dim, value dim].

        Rows and states go together as in `convolve`. Head h reads the query and key (h + offset) // group. With its
        constants [heads, 5], which are the rate, the step's bias, least and most, and the skip:

            step = clip(softplus(steps[t, h] + bias), least, most)
            state *= exp(-rate * step)
            state += outer(key, step * value), or outer(key, sigmoid(betas[t, h]) * (value - key @ state))
            out = query @ state + skip * value

        `out` may be `values`.
        """

    def route(
        self,
        weights: Floats,
        chosen: Ints,
        logits: Floats,
        bias: Floats | None,
        sigmoid: bool,
        normalise: bool,
        scale: float,
        groups: int,
        top_groups: int,
        expert_scales: Floats | None,
        /,
    ) -> None:
        """The k experts of each row of logits [T, experts], ascending, and their weights [T, k]; see `Router`.

        Of equal scores the first wins. A NaN among a row's logits makes its weights NaN.
        """

    def add_lora(
        self,
        out: Floats,
        x: Floats,
        lines: Stored,
        ranks: Ints,
        widths: Ints,
        chosen: Ints | None,
        sums: Floats = ...,
        activation: Activation = ...,
        /,
    ) -> None:
        """out += B @ A @ x, for each row with the adapter `chosen` [T], or without that with the first.

        out has parts of these `widths`, and `ranks` [adapters, parts] are even. An adapter's lines are the panels of
        its parts' A, stacked, and then those of each part's B. A line has two inputs of a panel: as bfloat16 pairs in
        uint32 [L, 16], or the even one's weights and then the odd one's in float32 [L, 32].

        With `sums`, the parts are a gate and an up, each as wide as out. They are added to the sums' panels, which
        alternate between the two, and out = activation(gate) * up.
        """

    def weighted_sum(self, out: Floats, x: Floats, weights: Floats, y: Floats | None, /) -> None:
        """out = y + each row's k rows of x [T * k, N] times its weights [T, k], in order. `out` may be either."""

    def sample(self, tokens: Floats, logits: Floats, draws: Draws, /) -> None:
        """tokens [D] = the token that each draw takes from its row of logits [T, V]; see `Draw`.

        It is -1 if one of the row's logits is NaN, or the largest is not finite. Of equal logits, greedy takes the
        first, and top-k and top-p keep all or none.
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
        self, qkv: Floats, rotation: Floats | None, slots: Ints, keys: Pages | None, values: Pages, /
    ) -> bool:
        """Rotate the query and key heads of qkv [T, (query + key + value heads) * dim], and cache keys and values.

        A rotation narrower than a head turns the head's first dimensions. Row t goes to entry `slots[t] % 16` of block
        `slots[t] // 16`. A value too large for a float16 cache is stored as NaN; returns whether there was one.
        For a latent cache qkv has no value heads, and for a cache without heads it has only queries.
        """

    def attend(
        self,
        out: Floats,
        queries: Floats,
        keys: Pages | None,
        values: Pages,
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
        sinks: Floats | None = None,
        first: int = 0,
        /,
    ) -> None:
        """Attention of queries [T, heads * dim] over the blocks `tables[sequences[t]]`.

        Query head h reads KV head (h + offset) // group. Row t sees the last `window` positions up to `positions[t]`,
        or all of them if `window` is 0. Slots that no row sees may hold anything.

        The last five come together or not at all. A score s becomes softcap * tanh(s / softcap), unless that is 0;
        then bias[h, p + shifts[t]] is added to the score of position p. `sinks[h]` is the score of one more position,
        whose value is 0. A row sees no position before `first`, unless that is its own.
        """

    def select_positions(
        self,
        selection: Floats,
        queries: Floats,
        keys: Stored,
        positions: Ints,
        sequences: Ints,
        tables: Ints,
        first: int,
        weights: Floats,
        /,
    ) -> None:
        """selection [T, k] = the k best of the positions that `attend` would let each row see, ascending.

        The keys are a latent cache of one head. A position's score is the sum of weights[t, h] * relu(query . key) over
        the heads. NaN is the best, and of equals the earliest. A row with k or fewer gets the k from its first.
        """

    def attend_selected(
        self,
        out: Floats,
        selection: Floats,
        queries: Floats,
        latents: Stored,
        positions: Ints,
        sequences: Ints,
        tables: Ints,
        first: int,
        scale: float,
        keys: Stored,
        values: Stored,
        /,
    ) -> None:
        """`attend` on a latent cache of one head, in which a row with more than k positions sees its selection [T, k].

        The keys and values are scratch memory: a cache of one head, with k slots of the latents' type and size.
        """
