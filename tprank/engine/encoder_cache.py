"""The encoder cache: which images' features the ranks hold, tile by tile.

A tile is one input of the vision tower. Its features stand in for a run of the prompt's placeholder tokens, and
are needed only in the steps that compute those positions. So no sequence holds a slot from one step to the next: what
was evicted meanwhile is encoded again, and preemption, beams and cancelling need no care here.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tprank.batch import Batch, Ints, TileCapacity
from tprank.engine.sequence import Placements, Sequence, Task, Tile


def pixel_bytes(tasks: Iterable[Task]) -> int:
    """What the tasks' tiles weigh. They are kept to the end, since a preempted sequence needs them again."""
    return sum(tile.pixels.nbytes for task in tasks for first in task.sequences[:1] for _, tile in first.tiles)


_Key = tuple[bytes, bytes]  # a cache scope, and a tile's digest


class EncoderCache:
    def __init__(self, capacity: TileCapacity, vocab_size: int) -> None:
        self.encoded = 0
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._slots: OrderedDict[_Key, Ints] = OrderedDict()  # of each tile's features, least recently used first
        self._free = np.arange(capacity.kept * capacity.tokens, dtype=np.int32)
        self._used: dict[_Key, int] = {}  # by the next batch: each tile's cost
        self._fresh: dict[_Key, Tile] = {}  # to be encoded in the next batch

    def use(self, tile: Tile, scope: bytes = b"") -> bool:
        """Whether the tile has slots in this scope, which it then keeps for the next batch."""
        key = scope, tile.digest
        if has_slots := key in self._slots:
            self._slots.move_to_end(key)
            self._used[key] = tile.cost
        return has_slots

    def add(self, tile: Tile, scope: bytes = b"") -> bool:
        """Have the next batch encode a new tile, unless that batch leaves too few slots."""
        if sum(self._used.values()) + tile.cost > self._capacity.kept:
            return False
        while len(self._free) < tile.tokens:
            self._free = np.concatenate([self._free, self._slots.popitem(last=False)[1]])
        key = scope, tile.digest
        self._slots[key], self._free = self._free[: tile.tokens].copy(), self._free[tile.tokens :]
        self._fresh[key] = tile
        self.encoded += 1
        return self.use(tile, scope)

    def fill(self, batch: Batch, sequences: list[Sequence]) -> Batch:
        """The batch of these sequences, with features in place of placeholders, and with the tiles to encode."""
        if self._capacity.mrope and any(sequence.tiles for sequence in sequences):
            each = zip(sequences, np.split(batch.positions, batch.starts[1:-1]), strict=True)
            along = [mrope_positions(positions, sequence.tiles, self._capacity.side) for sequence, positions in each]
            batch = replace(batch, rope_positions=np.concatenate(along, axis=1))
        if not self._used:
            return batch
        fresh, self._used, self._fresh = self._fresh, {}, {}
        tokens, starts = batch.tokens.copy(), batch.starts.tolist()
        for sequence, first_row, end_row in zip(sequences, starts, starts[1:], strict=False):
            computed, length = sequence.computed, end_row - first_row
            for start, tile in sequence.tiles_within(length):
                positions = np.arange(max(start, computed), min(start + tile.tokens, computed + length))
                slots = self._slots[sequence.scope, tile.digest]
                tokens[first_row + positions - computed] = self._vocab_size + slots[positions - start]
        inputs = [(tile.values(), self._slots[key]) for key, tile in fresh.items()]
        return replace(batch, tokens=tokens).with_encoder_inputs(inputs)


def mrope_positions(positions: Ints, tiles: Placements, side: int) -> Ints:
    """[3, T]: each position's time, row and column. An image moves later ones on by its longer side."""
    along, saved = np.tile(positions, (3, 1)), 0
    for start, tile in tiles:
        rows, columns = (size // side for size in tile.pixels.shape[1:])
        inside = (positions >= start) & (positions < start + tile.tokens)
        row, column = np.divmod(positions[inside] - start, columns)
        along[:, inside] = start - saved + np.stack([0 * row, row, column])
        along[:, positions >= start + tile.tokens] -= tile.tokens - max(rows, columns)
        saved += tile.tokens - max(rows, columns)
    return along
