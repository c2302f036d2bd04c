"""The KV cache's blocks: who holds them, copy on write, and the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict

from tprank.batch import BLOCK_TOKENS
from tprank.engine.sequence import Sequence, Source


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """A block is held (by one sequence or more), idle (unheld, but still findable by its prefix) or free.

    Free blocks are reused before new ones are touched, so the workers commit memory only as it is needed.
    """

    def __init__(self, size: int, prefix_cache: bool) -> None:
        self.size = size
        self.holders: dict[int, int] = {}
        self._prefix_cache = prefix_cache
        self._untouched = 0
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    @property
    def cached(self) -> int:
        return len(self._by_digest)

    def attach_prefix(self, sequence: Sequence) -> None:
        """Give a sequence without blocks the cached ones of its longest known prefix."""
        if not self._prefix_cache:
            return
        if sequence.source:
            found = [self._by_digest.get(digest) for digest in _source_digests(sequence.source)]
            if None not in found:
                sequence.source_blocks, sequence.encoded = self._hold([b for b in found if b is not None]), True
        for index in range(sequence.wanted // BLOCK_TOKENS):
            block = self._by_digest.get(_digest(sequence, index))
            if block is None:
                break
            sequence.blocks += self._hold([block])
            sequence.computed += BLOCK_TOKENS

    def share(self, parent: Sequence, sequence: Sequence, tokens: int) -> None:
        """Give a sequence without blocks the first `tokens` computed positions of `parent`, and its source."""
        sequence.blocks = self._hold(parent.blocks[: blocks_for(tokens)])
        sequence.computed = tokens
        sequence.digests = parent.digests[: tokens // BLOCK_TOKENS]
        sequence.tiles, sequence.source, sequence.encoded = parent.tiles, parent.source, parent.encoded
        sequence.source_blocks = self._hold(parent.source_blocks)

    def reserve(self, sequence: Sequence) -> bool:
        """Make room to write all of the sequence's known tokens. If there is none, change nothing and say so."""
        index = sequence.computed // BLOCK_TOKENS
        open_block = sequence.blocks[index] if index < len(sequence.blocks) else None
        shared = open_block is not None and self.holders[open_block] > 1
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        for_source = blocks_for(len(sequence.to_encode)) - len(sequence.source_blocks) if sequence.to_encode else 0
        if missing + shared + for_source > self.available:
            return False
        sequence.source_blocks.extend(self._take() for _ in range(for_source))
        if open_block is not None:
            if shared:
                sequence.blocks[index] = self._take()
                self._copies.append((open_block, sequence.blocks[index]))
                self._drop(open_block)
            else:
                self._forget(open_block)  # a sibling may have filled and published it before it left
        sequence.blocks.extend(self._take() for _ in range(missing))
        return True

    def extend(self, sequence: Sequence, guesses: int) -> bool:
        """Make room for guesses beyond a reserved sequence's known tokens, if there is any."""
        missing = blocks_for(len(sequence.tokens) + guesses) - len(sequence.blocks)
        if missing > self.available:
            return False
        sequence.blocks.extend(self._take() for _ in range(missing))
        return True

    def trim(self, sequence: Sequence) -> None:
        """Give back the room of guesses that were wrong."""
        while len(sequence.blocks) > blocks_for(len(sequence.tokens)):
            self._drop(sequence.blocks.pop())

    def publish(self, sequence: Sequence, since: int) -> None:
        """Enter into the prefix cache the blocks that were completed by computing positions from `since` on."""
        if not self._prefix_cache:
            return
        for index in range(since // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
            self._enter(_digest(sequence, index), sequence.blocks[index])

    def mark_encoded(self, sequence: Sequence) -> None:
        assert sequence.source
        sequence.encoded = True
        if self._prefix_cache:
            for digest, block in zip(_source_digests(sequence.source), sequence.source_blocks, strict=True):
                self._enter(digest, block)

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.source_blocks + sequence.blocks):  # a prefix's end is evicted before its start
            self._drop(block)
        sequence.blocks, sequence.source_blocks = [], []
        sequence.computed, sequence.encoded = 0, False

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, destination) copies that must precede the next forward."""
        copies, self._copies = self._copies, []
        return copies

    def _hold(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._idle.pop(block, None)
            self.holders[block] = self.holders.get(block, 0) + 1
        return list(blocks)

    def _enter(self, digest: bytes, block: int) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest], self._digest_of[block] = block, digest

    def _take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            self._forget(block)
        self.holders[block] = 1
        return block

    def _drop(self, block: int) -> None:
        self.holders[block] -= 1
        if not self.holders[block]:
            del self.holders[block]
            if block in self._digest_of:
                self._idle[block] = None
            else:
                self._free.append(block)

    def _forget(self, block: int) -> None:
        if block in self._digest_of:
            del self._by_digest[self._digest_of.pop(block)]


def _digest(sequence: Sequence, index: int) -> bytes:
    """The key of a whole block. Each covers the one before it, and so the whole prefix, images and source too."""
    digests = sequence.digests
    while len(digests) <= index:
        start = len(digests) * BLOCK_TOKENS
        tokens = array("i", sequence.tokens[start : start + BLOCK_TOKENS]).tobytes()
        tokens += b"".join(tile.digest for first, tile in sequence.tiles if start <= first < start + BLOCK_TOKENS)
        before = digests[-1] if digests else sequence.source.digest if sequence.source else b""
        digests.append(hashlib.sha256(before + tokens).digest())
    return digests[index]


def _source_digests(source: Source) -> list[bytes]:
    """Every token of a source depends on all the others."""
    return [source.digest + index.to_bytes(4) for index in range(blocks_for(len(source.tokens)))]
