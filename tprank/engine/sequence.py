"""What the scheduler works on: sequences, and the tasks that own them."""

import hashlib
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats


@dataclass(frozen=True, eq=False)
class Tile:
    """One square input of the vision tower, whose features stand in for `tokens` tokens."""

    digest: bytes
    pixels: NDArray[np.uint8]  # [3, side, side]
    levels: Floats  # [3, 256]: the tower's input for each byte of each channel
    tokens: int

    def values(self) -> Floats:
        return np.stack([levels[channel] for levels, channel in zip(self.levels, self.pixels, strict=True)])


Placements = tuple[tuple[int, Tile], ...]
"""Tiles in order, each with the position of its first token."""


@dataclass(frozen=True)
class Source:
    """What an encoder-decoder reads. It is encoded whole, in the first step of a sequence that has no copy of it."""

    tokens: tuple[int, ...]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(b"source" + array("i", self.tokens).tobytes()).digest()


@dataclass(eq=False)
class Sequence:
    """Tokens known and tokens computed. There is no prefill or decode phase, only the gap between the two."""

    tokens: list[int]
    wanted: int  # the first position whose logits the task still needs; it needs all from there on
    computed: int = 0  # positions whose keys and values are in the cache
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # prefix-cache keys of the first whole blocks
    last_step: int = 0
    tiles: Placements = ()
    source: Source | None = None
    source_blocks: list[int] = field(default_factory=list)
    encoded: bool = False  # whether those hold the source's keys and values yet

    @property
    def to_encode(self) -> tuple[int, ...]:
        return self.source.tokens if self.source and not self.encoded else ()

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed if self.wanted < len(self.tokens) else 0

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.wanted = len(self.tokens) - 1


class Task:
    """One request inside the engine. It is done when it has no sequences left."""

    def __init__(self, client: Hashable, prompt_length: int) -> None:
        self.client = client
        self.prompt_length = prompt_length  # all of its sequences begin with the same prompt
        self.prompt_tokens = prompt_length  # what the user sent: of an encoder-decoder, the source
        self.sequences: tuple[Sequence, ...] = ()
        self.cached_tokens: int | None = None  # prefix-cache hits, known once it has started
        self.generated = 0

    def given(self, tiles: Placements = (), source: Source | None = None) -> Self:
        """This task, with these tiles in its prompt or this source before it."""
        for sequence in self.sequences:
            sequence.tiles, sequence.source = tiles, source
        if source:
            self.prompt_tokens = len(source.tokens)
        return self

    def draft(self, sequence: Sequence, least_chance: float) -> list[int]:
        """A guess at the tokens that will follow the sequence's last."""
        return []

    def advance(self, sequence: Sequence, logits: Floats) -> list[tuple[Sequence, Sequence]]:
        """Take the [vocabulary] logits of position `sequence.wanted - 1`; extend, add or remove sequences.

        Returns (parent, child) for each new sequence that continues an old one's cache.
        """
        raise NotImplementedError
