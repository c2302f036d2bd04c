"""What the scheduler works on: sequences, and the tasks that own them."""

import hashlib
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats, Ints
from tprank.engine import memory
from tprank.engine.sampler import RowNeed, RowResult, Sample, Token
from tprank.errors import TprankError

FREED = -1
"""A block table's entry for a block that a sliding window has passed."""

BlockTable: TypeAlias = "array[int]"
"""Of 32-bit integers, so that a batch takes it with one copy."""


def pending_token(result: int) -> int:
    """A placeholder for the token that the step in flight is sampling, by its place among that step's results."""
    return -1 - result


pending_result = pending_token
"""The inverse."""


class EncoderInput(Protocol):
    """What goes through an encoder whole, in one step: an image's tile, a source, or a text to pool."""

    @property
    def cost(self) -> int:
        """The input's share of a step's encoder budget."""


@dataclass(frozen=True, eq=False)
class Tile:
    """One input of the vision tower, whose features stand in for `tokens` tokens."""

    digest: bytes
    pixels: NDArray[np.uint8]  # [3, height, width]
    levels: Floats  # [3, 256]: the tower's input for each byte of each channel
    tokens: int
    cost: int = 1  # its squares

    def values(self) -> Floats:
        return np.stack([levels[channel] for levels, channel in zip(self.levels, self.pixels, strict=True)])


Placements = tuple[tuple[int, Tile], ...]
"""Tiles in order, each with the position of its first token."""


@dataclass(frozen=True)
class Source:
    """What an encoder-decoder reads. It is encoded whole, in the first step of a sequence that has no copy of it."""

    tokens: tuple[int, ...]

    @property
    def cost(self) -> int:
        return len(self.tokens)

    def values(self) -> Ints:
        return np.array([[self.tokens]], np.int32)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(b"source" + array("i", self.tokens).tobytes()).digest()


@dataclass(frozen=True, eq=False)
class Audio:
    """The source of a speech model: a window of log-mel features [frames, mels], which become `cost` rows."""

    features: Floats
    cost: int

    def values(self) -> Floats:
        return self.features[None]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(b"audio" + self.features.tobytes()).digest()


@dataclass
class States:
    """The slots of a sequence's recurrent states."""

    current: int | None = None  # after its computed positions
    fork: int | None = None  # at its fork point, once it has come so far
    guessed: list[int] = field(default_factory=list)  # after each draft token
    snapshots: tuple[int, ...] = ()  # positions whose states the prefix cache is to get


@dataclass(eq=False)
class Sequence:
    """Tokens known and tokens computed. There is no prefill or decode phase, only the gap between the two."""

    tokens: list[int]
    wanted: int  # the first position whose logits the task still needs; it needs all from there on
    computed: int = 0  # positions whose keys and values are in the cache
    tables: list[BlockTable] = field(default_factory=list)  # the block table of each cache group
    fork_point: int | None = (
        None  # a position from which siblings must be able to start, even behind a window or a state
    )
    states: States = field(default_factory=States)
    scope: bytes = b""  # it shares what is cached only with sequences of the same scope
    adapter: int = 0  # its LoRA adapter, counted from 1, or 0 for none
    digests: list[bytes] = field(default_factory=list)  # prefix-cache keys of the first whole blocks
    last_step: int = 0
    types: list[int] = field(default_factory=list)  # for an encoder: which text of a pair each token belongs to
    tiles: Placements = ()
    source: Source | Audio | None = None
    source_blocks: list[int] = field(default_factory=list)
    encoded: bool = False  # whether those hold the source's keys and values yet
    dropped: bool = False  # by its task, so that a step in flight has no more to tell it

    @property
    def blocks(self) -> list[int]:
        """The blocks that it holds, but for its source's."""
        return [block for table in self.tables for block in table if block != FREED]

    @property
    def has_started(self) -> bool:
        return any(self.tables)

    def encoder_inputs(self, length: int) -> list[tuple[int, EncoderInput]]:
        """What its next `length` positions need of an encoder, each with the first position that needs it."""
        if self.source:
            return [] if self.encoded else [(0, self.source)]
        return list(self.tiles_within(length))

    def tiles_within(self, length: int) -> list[tuple[int, Tile]]:
        first = self.computed
        return [(start, tile) for start, tile in self.tiles if first - tile.tokens < start < first + length]

    @property
    def to_encode(self) -> int:
        """The rows of its source, if that is yet to be encoded."""
        return self.source.cost if self.source and not self.encoded else 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed if self.wanted < len(self.tokens) else 0

    @property
    def is_pending(self) -> bool:
        """Whether its last token is a placeholder. No other ever is."""
        return self.tokens[-1] < 0

    def append(self, token: int) -> None:
        """Add a token, or give the placeholder its value."""
        if self.is_pending:
            self.tokens[-1] = token
        else:
            self.tokens.append(token)
            self.wanted = len(self.tokens) - 1


class Output(NamedTuple):
    """What a step added to one of a task's answers: a choice, a scored continuation or a text to pool."""

    number: int  # of the choice or the text
    tokens: list[Token]
    finish_reason: str | None = None
    states: Floats | None = None  # [tokens, width]


Forks = list[tuple[Sequence, Sequence]]
"""(parent, child) for each new sequence that continues an old one's cache."""


class Limit(NamedTuple):
    """The longest sequence that fits the cache, for a task that was accepted for a larger one."""

    length: int
    error: TprankError


class Task:
    """One request inside the engine. It is done when it has no sequences left."""

    shares_prompt = True  # whether its sequences begin alike
    in_step = False  # whether none of its sequences can go on until all have their logits
    is_streamed = False  # whether somebody sees the time between two of its tokens

    def __init__(self, client: Hashable, prompt_length: int) -> None:
        self.client = client
        self.prompt_length = prompt_length
        self.prompt_tokens = prompt_length  # what the user sent: of an encoder-decoder, the source
        self.sequences: tuple[Sequence, ...] = ()
        self.cached_tokens: int | None = None  # prefix-cache hits, known once it has started
        self.limit: Limit | None = None
        self.memory_bytes = memory.of_tokens(prompt_length)  # an estimate of the most that it will take on rank 0
        self._outputs: list[Output] = []

    def given(self, tiles: Placements = (), source: Source | Audio | None = None) -> Self:
        """This task, with these tiles in its prompt or this source before it."""
        for sequence in self.sequences:
            sequence.tiles, sequence.source = tiles, source
        if source:
            self.prompt_tokens = source.cost
            self.memory_bytes += memory.of_tokens(source.cost)
        return self

    def set_scope(self, scope: bytes, adapter: int = 0) -> None:
        """Give the task its adapter, and confine it to its scope's cached blocks, sources, states and features."""
        for sequence in self.sequences:
            sequence.scope, sequence.adapter = scope, adapter

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def draft(self, sequence: Sequence, least_chance: float) -> list[int]:
        """Draft tokens: a guess at those that will follow the sequence's last."""
        return []

    def next_guess(self, sequence: Sequence, draft: list[int]) -> Sample | None:
        """How to sample a draft model for the token after these draft tokens, if the task has a use for one."""
        return None

    def can_look_ahead(self, sequence: Sequence) -> bool:
        """Whether another step may be scheduled while the sequence awaits the results of one."""
        return not self.in_step

    def look_ahead(self, sequence: Sequence, placeholder: int) -> None:
        """Let the sequence go on with a placeholder for the token that it awaits, if it may go on after that."""

    def finish_choice(self, number: int) -> None:
        """Drop the sequence of a choice whose text has reached a stop string, if it still has one."""

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        """What the task needs of a step's `rows`, which are the sequence's from position `sequence.wanted` on.

        With several steps in flight, it may be asked again before it has the results.
        """
        raise NotImplementedError

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        """Take the results of those needs: add outputs, and extend, add or remove sequences."""
        raise NotImplementedError
