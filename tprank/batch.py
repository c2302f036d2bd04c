"""One step's work: the data-only boundary between the engine on rank 0 and the worker on every rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16
"""Tokens in one block of the KV cache."""

SPARE_STATES = 1
"""The recurrent states that a beam search needs beyond one for each beam: that at its prompt's end."""

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Indices = NDArray[np.intp] | Ints
Draws = NDArray[np.float64]
"""[D, 6]: the fields of each `Draw`."""


@dataclass(frozen=True)
class TileCapacity:
    """A vision-language model's tiles. Each is a square or a grid of them, and a square gives `tokens` features."""

    side: int  # of a square, in pixels
    tokens: int
    placeholder: int  # the token whose places in a prompt the features take
    kept: int  # how many squares' features the ranks can hold
    a_step: int  # the most squares to encode in one batch
    squares: int = 1  # the most in a tile
    mrope: bool = False  # a feature's rotary positions are its row and column


@dataclass(frozen=True)
class AudioCapacity:
    """A speech model's source, which is always one window of log-mel features."""

    mels: int
    frames: int

    @property
    def positions(self) -> int:
        """The rows that the encoder makes of a window."""
        return self.frames // 2


@dataclass(frozen=True)
class Capacity:
    """What the workers can take. The engine builds no batch beyond it."""

    vocab_size: int
    max_context: int
    kv_blocks: int  # for each cache group
    max_batch_tokens: int
    max_logit_rows: int
    max_source_tokens: int = 0  # that a step can encode; 0 unless the model is an encoder-decoder
    tiles: TileCapacity | None = None
    audio: AudioCapacity | None = None
    cache_groups: tuple[int, ...] = (0,)  # the sliding window of each group of layers, or 0 for full attention
    stages: int = 1
    image_pixels: int | None = None  # the most to which an image may be scaled, if the user has said
    state_slots: int = 0  # for recurrent states; 0 unless the model has such layers
    packed_tokens: int = 0  # up to which an encoder's texts share a step; 0 unless the model is only an encoder
    prefill_beside_streams: int = 0  # the most prompt tokens in a step while others stream; 0 for no limit of its own
    adapters: int = 0  # how many LoRA adapters requests can choose from
    async_scheduling: bool = False  # a step may be submitted before the last one's tokens are known

    @property
    def encoder_budget(self) -> int:
        """The cost of the encoder inputs that may share a step: squares, or the tokens of sources or of texts."""
        if self.tiles:
            return self.tiles.a_step
        return self.max_source_tokens if self.cache_groups else self.packed_tokens

    @property
    def pool_blocks(self) -> int:
        """All groups take their blocks from one pool, so what a window frees is there for any other."""
        return self.kv_blocks * len(self.cache_groups)


_NOTHING = np.empty(0, np.int32)


def nothing() -> Ints:
    return _NOTHING


@dataclass(frozen=True)
class Batch:
    """T rows of S sequences. It is self-contained, so workers keep no request state.

    A sequence's rows have consecutive positions. Every earlier position is in the cache already, and position p lives
    in block `tables_of(group)[sequence, p // BLOCK_TOKENS]`, unless the group's window has passed it. Sequences may
    share blocks that they only read.

    Every field is an array of one or two dimensions, with items of four bytes; those that a model has no use for
    are empty.
    """

    tokens: Ints = field(default_factory=nothing)  # [T]
    positions: Ints = field(default_factory=nothing)  # [T]
    starts: Ints = field(default_factory=nothing)  # [S + 1]: sequence i owns rows starts[i]:starts[i + 1]
    block_tables: Ints = field(default_factory=nothing)  # [groups * S, width], padded with zeros
    copies: Ints = field(default_factory=nothing)  # [C, 2]: (source, destination) blocks, copied first, in order
    logit_rows: Ints = field(default_factory=nothing)  # [L], ascending: the rows that need logits, if any

    # An encoder-decoder's sequences. A source's keys and values lie in blocks of the same cache as the sequence's own.
    source_tables: Ints = field(default_factory=nothing)  # [S, width], padded with zeros
    source_lengths: Ints = field(default_factory=nothing)  # [S]

    # Encoder inputs, encoded whole before the forward: sources' tokens, or the bits of float32 pixels or log-mels.
    # A source's rows go to slots of the KV cache. A tile's go to features' slots; token `vocab_size + i` is slot i.
    encoder_values: Ints = field(default_factory=nothing)  # each input's in turn
    encoder_shapes: Ints = field(default_factory=nothing)  # [N, 3]: channels, height and width; or 1, frames and mels
    encoder_slots: Ints = field(default_factory=nothing)  # one for each row that the encoder gives
    rope_positions: Ints = field(default_factory=nothing)  # [3, T]: time, row and column, under M-RoPE

    # An encoder's texts are whole, and use no cache.
    token_types: Ints = field(default_factory=nothing)  # [T]: which text of a pair a token belongs to

    # A model with recurrent layers. A sequence's state is that before its first row here, unless that is position 0.
    state_slots: Ints = field(default_factory=nothing)  # [T]: the state that the row moves on
    state_saves: Ints = field(default_factory=nothing)  # [T]: where a copy of it then goes, or -1
    state_copies: Ints = field(default_factory=nothing)  # [C, 2]: like `copies`

    # LoRA adapters by request. The array is empty if no row has one.
    adapters: Ints = field(default_factory=nothing)  # [T]: the row's adapter, counted from 1, or 0 for none

    # The tokens that the ranks are to sample from those logits.
    draws: Ints = field(default_factory=nothing)  # [D, 12], with D <= L: the bits of `Draws`

    # What a pipeline's later stages get from the one before.
    hidden: Ints = field(default_factory=nothing)  # [T, columns]: the float32 residual, then later layers' inputs

    @property
    def arrays(self) -> Iterable[Ints]:
        return vars(self).values()

    @property
    def sequences(self) -> int:
        return len(self.starts) - 1

    @property
    def encoder_inputs(self) -> list[Ints]:
        """Each one's values, in its shape."""
        pieces = np.split(self.encoder_values, self.encoder_shapes.prod(1).cumsum()[:-1])
        return [values.reshape(shape) for values, shape in zip(pieces, self.encoder_shapes.tolist(), strict=True)]

    def with_encoder_inputs(self, inputs: Sequence[tuple[Ints | Floats, Ints]]) -> Self:
        """This batch with these inputs, each as its values and its slots."""
        if not inputs:
            return replace(self, encoder_values=nothing(), encoder_shapes=nothing(), encoder_slots=nothing())
        return replace(
            self,
            encoder_values=np.concatenate([values.ravel().view(np.int32) for values, _ in inputs]),
            encoder_shapes=np.array([values.shape for values, _ in inputs], np.int32),
            encoder_slots=np.concatenate([slots for _, slots in inputs]),
        )

    def tables_of(self, group: int) -> Ints:
        return self.block_tables[group * self.sequences : (group + 1) * self.sequences]


class Draw(NamedTuple):
    """How one row of logits becomes a token."""

    row: int  # among the logits
    temperature: float  # 0 takes the likeliest
    top_k: int
    top_p: float
    min_p: float
    uniform: float  # the random number, in [0, 1)


class Outputs(Protocol):
    """A step's result on rank 0. Its rows stay where they were computed, and are valid until the next step."""

    @property
    def tokens(self) -> list[int]:
        """The token of each of the batch's draws; -1 if its logits are not finite."""

    def __getitem__(self, rows: slice, /) -> Floats:
        """Some of the rows on the host. There is one for each of the batch's `logit_rows`."""

    def draw(self, logits: Floats, draw: Draw) -> int:
        """One more token, from these logits [V], by the kernel that drew the others."""
