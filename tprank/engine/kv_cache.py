"""The KV cache's books: a manager for each cache group, on one pool of blocks, and the prefix cache."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, takewhile, zip_longest

from tprank.batch import BLOCK_TOKENS, Capacity
from tprank.engine.block_pool import BlockPool, block_digest, root_digest
from tprank.engine.sequence import FREED, BlockTable, Sequence
from tprank.engine.states import StateManager


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class FullAttentionManager:
    """The blocks of a group of layers that see all of a sequence."""

    pool: BlockPool
    group: int

    def first_block(self, position: int) -> int:
        """The first block that the token at this position can see."""
        return 0

    def reserved_tokens(self, sequence: Sequence) -> int:
        """How far a sequence needs blocks before it may run."""
        return len(sequence.tokens)

    def match_prefix(self, sequence: Sequence, most: int) -> int:
        """The count of cached blocks to go on from: `most` if that works, otherwise fewer, as a better guess."""
        needed = range(self.first_block(most * BLOCK_TOKENS), most)
        return next((index for index in needed if self._key(sequence, index) not in self.pool.by_key), most)

    def attach(self, sequence: Sequence, count: int) -> BlockTable:
        first = self.first_block(count * BLOCK_TOKENS)
        found = [self.pool.by_key[self._key(sequence, index)] for index in range(first, count)]
        return array("i", [FREED] * first + self.pool.hold(found))

    def can_fork(self, parent: Sequence, tokens: int) -> bool:
        return True

    def missing(self, sequence: Sequence) -> int:
        """How many blocks `allocate` would take."""
        table, index = sequence.tables[self.group], sequence.computed // BLOCK_TOKENS
        is_shared = index < len(table) and self.pool.holders[table[index]] > 1
        return max(0, blocks_for(self.reserved_tokens(sequence)) - len(table)) + is_shared

    def allocate(self, sequence: Sequence, guesses: int = 0) -> None:
        table, index = sequence.tables[self.group], sequence.computed // BLOCK_TOKENS
        if index < len(table):
            table[index] = self.pool.own(table[index])
        while len(table) * BLOCK_TOKENS < self.reserved_tokens(sequence) + guesses:
            table.append(self.pool.take())

    def publish(self, sequence: Sequence, index: int) -> None:
        if (block := sequence.tables[self.group][index]) != FREED:
            self.pool.publish(self._key(sequence, index), block)

    def trim(self, sequence: Sequence) -> None:
        """Give back the room of guesses that were wrong."""
        self._cut(sequence.tables[self.group], len(sequence.tokens))

    def _cut(self, table: BlockTable, tokens: int) -> None:
        while len(table) > blocks_for(tokens):
            self.pool.drop([table.pop()])

    def _key(self, sequence: Sequence, index: int) -> bytes:
        return block_digest(sequence, index) + self.group.to_bytes(2)


@dataclass(frozen=True)
class SlidingWindowManager(FullAttentionManager):
    """The blocks of a group of layers with a sliding window. They are taken a step ahead, and freed behind it."""

    window: int
    step_tokens: int

    def first_block(self, position: int) -> int:
        return max(0, position + 1 - self.window) // BLOCK_TOKENS

    def reserved_tokens(self, sequence: Sequence) -> int:
        return min(len(sequence.tokens), sequence.computed + self.step_tokens)

    def can_fork(self, parent: Sequence, tokens: int) -> bool:
        return FREED not in parent.tables[self.group][self.first_block(tokens) : blocks_for(tokens)]

    def trim(self, sequence: Sequence) -> None:
        table, fork = sequence.tables[self.group], sequence.fork_point
        self._cut(table, sequence.computed)
        first = self.first_block(sequence.computed)
        if fork is not None:
            self._free_back(table, range(blocks_for(fork), first))
            first = min(first, self.first_block(fork))
        self._free_back(table, range(first))

    def _free_back(self, table: BlockTable, indices: range) -> None:
        """Free these entries from the last backwards, as far as those that were freed before."""
        for index in takewhile(lambda index: table[index] != FREED, reversed(indices)):
            self.pool.drop([table[index]])
            table[index] = FREED


@dataclass(frozen=True)
class SourceManager:
    """The blocks of an encoder-decoder's source. Each token depends on all the others, so it is cached whole."""

    pool: BlockPool

    def attach(self, sequence: Sequence) -> None:
        keys = self._keys(sequence)
        if all(key in self.pool.by_key for key in keys):
            sequence.source_blocks, sequence.encoded = self.pool.hold([self.pool.by_key[key] for key in keys]), True

    def missing(self, sequence: Sequence) -> int:
        return blocks_for(sequence.to_encode) - len(sequence.source_blocks) if sequence.to_encode else 0

    def allocate(self, sequence: Sequence) -> None:
        sequence.source_blocks += [self.pool.take() for _ in range(self.missing(sequence))]

    def publish(self, sequence: Sequence) -> None:
        for key, block in zip(self._keys(sequence), sequence.source_blocks, strict=True):
            self.pool.publish(key, block)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        assert sequence.source
        root = root_digest(sequence)
        return [root + index.to_bytes(4) for index in range(blocks_for(sequence.source.cost))]


class KVCacheManager:
    """A sequence's blocks in all of a model's cache groups, and its recurrent states."""

    def __init__(self, capacity: Capacity, prefix_cache: bool) -> None:
        self.pool = pool = BlockPool(capacity.pool_blocks)
        self._groups = [
            SlidingWindowManager(pool, group, window, capacity.max_batch_tokens)
            if window
            else FullAttentionManager(pool, group)
            for group, window in enumerate(capacity.cache_groups)
        ]
        self._has_windows = any(capacity.cache_groups)
        self._sources = SourceManager(pool)
        self.states = StateManager(capacity.state_slots) if capacity.state_slots else None
        # A window of audio never comes again, and keeping hours of them would only fill the memory.
        self._prefix_cache = prefix_cache and bool(self._groups) and not capacity.audio

    def attach_prefix(self, sequence: Sequence) -> None:
        """Give a sequence without blocks the cached ones of the longest prefix that every group has."""
        count, snapshots = 0, []
        if self._prefix_cache:
            if sequence.source:
                self._sources.attach(sequence)
            last = sequence.wanted // BLOCK_TOKENS
            if (self._has_windows or self.states) and sequence.fork_point is not None:
                last = min(last, sequence.fork_point // BLOCK_TOKENS)
            count = _common_prefix(sequence, last, self._groups)
            if self.states:
                # Where it parts from others, and at its end: a chat's next turn may rewrite the last few tokens.
                snapshots = [count, last - 1, last]
                count = _common_prefix(sequence, count, [*self._groups, self.states])
        if self.states:
            self.states.attach(sequence, count, snapshots)
        sequence.tables = [group.attach(sequence, count) for group in self._groups]
        sequence.computed = count * BLOCK_TOKENS

    def can_fork(self, parent: Sequence, tokens: int) -> bool:
        has_state = not self.states or self.states.can_fork(parent, tokens)
        return has_state and all(group.can_fork(parent, tokens) for group in self._groups)

    def fork(self, parent: Sequence, sequence: Sequence, tokens: int) -> None:
        """Give a sequence without blocks the first `tokens` computed positions of `parent`, and its source."""
        sequence.tables = [self.pool.hold(table[: blocks_for(tokens)]) for table in parent.tables]
        sequence.computed = tokens
        sequence.scope, sequence.adapter = parent.scope, parent.adapter
        sequence.digests = parent.digests[: tokens // BLOCK_TOKENS]
        sequence.tiles, sequence.source, sequence.encoded = parent.tiles, parent.source, parent.encoded
        sequence.source_blocks = self.pool.hold(list(parent.source_blocks))
        if self.states:
            self.states.fork(parent, sequence, tokens)
        if self._has_windows:
            self.trim(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        """Make room for the sequence's next step. If there is none, change nothing and say so."""
        missing = for_source = self._sources.missing(sequence)
        for group in self._groups:
            missing += group.missing(sequence)
        if missing > self.pool.available or (
            self.states and self.states.missing(sequence) > self.states.pool.available
        ):
            return False
        if self.states:
            self.states.allocate(sequence)
        if for_source:
            self._sources.allocate(sequence)
        for group in self._groups:
            group.allocate(sequence)
        return True

    def extend(self, sequence: Sequence, guesses: int) -> bool:
        """Make room for draft tokens beyond a reserved sequence's known ones, if there is any."""
        needed = blocks_for(len(sequence.tokens) + guesses)
        if sum(needed - len(table) for table in sequence.tables) > self.pool.available:
            return False
        if self.states and not self.states.extend(sequence, guesses):
            return False
        for group in self._groups:
            group.allocate(sequence, guesses)
        return True

    def mark_computed(self, sequence: Sequence, count: int) -> None:
        """Count so many more positions, and the source, as computed. The blocks that this completes can be found."""
        first, was_encoded = sequence.computed // BLOCK_TOKENS, sequence.encoded
        sequence.computed += count
        sequence.encoded = sequence.source is not None
        self.publish(sequence, first)
        if self._prefix_cache and sequence.encoded and not was_encoded:
            self._sources.publish(sequence)

    def publish(self, sequence: Sequence, first: int) -> None:
        """Enter the computed blocks from `first` on in the prefix cache, but for one that ends with a placeholder."""
        known = min(sequence.computed, len(sequence.tokens) - sequence.is_pending)
        for index in range(first, known // BLOCK_TOKENS) if self._prefix_cache else ():
            for group in self._groups:
                group.publish(sequence, index)

    def accept(self, sequence: Sequence, accepted: int) -> None:
        """Count so many of a step's draft tokens as computed, and give back what the others had."""
        self.mark_computed(sequence, accepted)
        if self.states:
            self.states.accept(sequence, accepted)
        self.trim(sequence)

    def trim(self, sequence: Sequence) -> None:
        """Give back what a sequence no longer needs after a step."""
        for group in self._groups if sequence.tables else ():
            group.trim(sequence)

    def release(self, sequence: Sequence) -> None:
        """Give back all of a sequence's blocks, last first, so that a prefix's end is evicted before its start."""
        by_position = chain.from_iterable(zip_longest(*sequence.tables, fillvalue=FREED))
        self.pool.drop(reversed([*sequence.source_blocks, *by_position]))
        sequence.tables, sequence.source_blocks = [], []
        if self.states:
            self.states.release(sequence)
        sequence.computed, sequence.encoded = 0, False


def _common_prefix(sequence: Sequence, most: int, managers: Iterable[FullAttentionManager | StateManager]) -> int:
    """The largest count of blocks, up to `most`, from which all can go on."""
    while (matched := min(manager.match_prefix(sequence, most) for manager in managers)) < most:
        most = matched
    return most
