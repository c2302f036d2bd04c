"""Images in the engine: which tiles' features the ranks hold, and which tiles a step encodes.

A tile is one square input of the vision tower. Its features stand in for a run of the prompt's placeholder tokens, and
are needed only in the steps that compute those positions. So no sequence holds a slot from one step to the next: what
was evicted meanwhile is encoded again, and preemption, beams and cancelling need no care here.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from tprank.batch import Batch, TileCapacity
from tprank.engine.scheduler import ScheduledChunk
from tprank.engine.sequence import Task, Tile

STEPS_BETWEEN_TILES = 8
"""A tile takes as long as a hundred tokens. Streams that didn't ask for it get this many steps before the next."""


def pixel_bytes(tasks: Iterable[Task]) -> int:
    """What the tasks' tiles weigh. They are kept to the end, since a preempted sequence needs them again."""
    return sum(tile.pixels.nbytes for task in tasks for first in task.sequences[:1] for _, tile in first.tiles)


class EncoderCache:
    def __init__(self, capacity: TileCapacity, vocab_size: int) -> None:
        self.encoded = 0
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by digest, least recently used first
        self._used: set[bytes] = set()  # by this step
        self._fresh: list[Tile] = []  # to be encoded in this step
        self._turns: dict[Hashable, int] = {}  # `encoded` when each client last had a tile
        self._steps_since_tile = STEPS_BETWEEN_TILES

    def afford(self, chunks: list[ScheduledChunk], running: list[Task]) -> list[ScheduledChunk]:
        """The spans, each cut short before the first tile that this step can't have. At least one is left."""
        self._used, self._fresh = set(), []
        self._steps_since_tile += 1
        needy = [chunk for chunk in chunks if _tiles_of(chunk)]
        if not needy:
            return chunks
        clients = {chunk.task.client for chunk in needy}
        streams = [chunk for chunk in chunks if chunk.sequence.computed >= chunk.task.prompt_length]
        has_bystanders = any(not chunk.sequence.tiles or chunk.task.client not in clients for chunk in streams)
        resting = has_bystanders and self._steps_since_tile <= STEPS_BETWEEN_TILES

        # Clients take turns, and each one's oldest task goes first.
        places = {task: place for place, task in enumerate(running)}
        self._turns = {task.client: self._turns.get(task.client, -1) for task in running}
        needy.sort(key=lambda chunk: (self._turns[chunk.task.client], places[chunk.task]))
        lengths = {chunk.sequence: self._reach(chunk, 0 if resting else self._capacity.a_step) for chunk in needy}
        cut = (chunk._replace(length=lengths.get(chunk.sequence, chunk.length)) for chunk in chunks)
        return [chunk for chunk in cut if chunk.length]

    def _reach(self, chunk: ScheduledChunk, most_fresh: int) -> int:
        """How many of the span's positions can be computed. Their tiles get slots."""
        for start, tile in _tiles_of(chunk):
            if tile.digest not in self._slots:
                if len(self._fresh) >= most_fresh or len(self._used) == self._capacity.slots:
                    return max(0, start - chunk.sequence.computed)
                is_full = len(self._slots) == self._capacity.slots
                self._slots[tile.digest] = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                self._fresh.append(tile)
                self.encoded += 1
                self._turns[chunk.task.client], self._steps_since_tile = self.encoded, 0
            self._slots.move_to_end(tile.digest)
            self._used.add(tile.digest)
        return chunk.length

    def fill(self, batch: Batch, chunks: list[ScheduledChunk]) -> Batch:
        """The batch of the spans that `afford` left, with features for placeholders, and with the tiles to encode."""
        if not self._used:
            return batch
        tokens = batch.tokens.copy()
        for chunk, first_row in zip(chunks, batch.starts.tolist(), strict=False):
            computed = chunk.sequence.computed
            for start, tile in _tiles_of(chunk):
                positions = np.arange(max(start, computed), min(start + tile.tokens, computed + chunk.length))
                first_id = self._vocab_size + self._slots[tile.digest] * tile.tokens
                tokens[first_row + positions - computed] = first_id + positions - start
        if not self._fresh:
            return replace(batch, tokens=tokens)
        slots = np.array([self._slots[tile.digest] for tile in self._fresh], np.int32)
        tiles = np.stack([tile.values().ravel() for tile in self._fresh]).view(np.int32)
        return replace(batch, tokens=tokens, tiles=tiles, tile_slots=slots)


def _tiles_of(chunk: ScheduledChunk) -> list[tuple[int, Tile]]:
    first = chunk.sequence.computed
    if first >= chunk.task.prompt_length:
        return []
    return [(start, tile) for start, tile in chunk.sequence.tiles if first - tile.tokens < start < first + chunk.length]
