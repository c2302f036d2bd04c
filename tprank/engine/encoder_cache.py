"""The encoder cache: which images' features the ranks hold, tile by tile.

A tile is one square input of the vision tower. Its features stand in for a run of the prompt's placeholder tokens, and
are needed only in the steps that compute those positions. So no sequence holds a slot from one step to the next: what
was evicted meanwhile is encoded again, and preemption, beams and cancelling need no care here.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tprank.batch import Batch, TileCapacity
from tprank.engine.sequence import Sequence, Task, Tile


def pixel_bytes(tasks: Iterable[Task]) -> int:
    """What the tasks' tiles weigh. They are kept to the end, since a preempted sequence needs them again."""
    return sum(tile.pixels.nbytes for task in tasks for first in task.sequences[:1] for _, tile in first.tiles)


class EncoderCache:
    def __init__(self, capacity: TileCapacity, vocab_size: int) -> None:
        self.encoded = 0
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by digest, least recently used first
        self._used: set[bytes] = set()  # by the next batch
        self._fresh: list[Tile] = []  # to be encoded in the next batch

    def use(self, tile: Tile) -> bool:
        """Whether the tile has a slot, which it then keeps for the next batch."""
        if has_slot := tile.digest in self._slots:
            self._slots.move_to_end(tile.digest)
            self._used.add(tile.digest)
        return has_slot

    def add(self, tile: Tile) -> bool:
        """Have the next batch encode a new tile, unless that batch uses every slot."""
        if len(self._used) == self._capacity.slots:
            return False
        is_full = len(self._slots) == self._capacity.slots
        self._slots[tile.digest] = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
        self._fresh.append(tile)
        self.encoded += 1
        return self.use(tile)

    def fill(self, batch: Batch, sequences: list[Sequence]) -> Batch:
        """The batch of these sequences, with features in place of placeholders, and with the tiles to encode."""
        if not self._used:
            return batch
        fresh, self._used, self._fresh = self._fresh, set(), []
        tokens, starts = batch.tokens.copy(), batch.starts.tolist()
        for sequence, first_row, end_row in zip(sequences, starts, starts[1:], strict=False):
            computed, length = sequence.computed, end_row - first_row
            for start, tile in sequence.tiles_within(length):
                positions = np.arange(max(start, computed), min(start + tile.tokens, computed + length))
                first_id = self._vocab_size + self._slots[tile.digest] * tile.tokens
                tokens[first_row + positions - computed] = first_id + positions - start
        if not fresh:
            return replace(batch, tokens=tokens)
        slots = np.array([self._slots[tile.digest] for tile in fresh], np.int32)
        tiles = np.stack([tile.values().ravel() for tile in fresh]).view(np.int32)
        return replace(batch, tokens=tokens, tiles=tiles, tile_slots=slots)
