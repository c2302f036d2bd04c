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
from tprank.engine.scheduler import Span
from tprank.engine.sequence import Task, Tile

STEPS_BETWEEN_TILES = 8
"""A tile takes as long as a hundred tokens. Streams that didn't ask for it get this many steps before the next."""


def pixel_bytes(tasks: Iterable[Task]) -> int:
    """What the tasks' tiles weigh. They are kept to the end, since a preempted sequence needs them again."""
    return sum(tile.pixels.nbytes for task in tasks for first in task.sequences[:1] for _, tile in first.tiles)


class Features:
    def __init__(self, capacity: TileCapacity, vocab_size: int) -> None:
        self.encoded = 0
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by digest, least recently used first
        self._used: set[bytes] = set()  # by this step
        self._fresh: list[Tile] = []  # to be encoded in this step
        self._turns: dict[Hashable, int] = {}  # `encoded` when each client last had a tile
        self._steps_since_tile = STEPS_BETWEEN_TILES

    def afford(self, spans: list[Span], running: list[Task]) -> list[Span]:
        """The spans, each cut short before the first tile that this step can't have. At least one is left."""
        self._used, self._fresh = set(), []
        self._steps_since_tile += 1
        needy = [span for span in spans if _tiles_of(span)]
        if not needy:
            return spans
        clients = {span.task.client for span in needy}
        streams = [span for span in spans if span.sequence.computed >= span.task.prompt_length]
        has_bystanders = any(not span.sequence.tiles or span.task.client not in clients for span in streams)
        resting = has_bystanders and self._steps_since_tile <= STEPS_BETWEEN_TILES

        # Clients take turns, and each one's oldest task goes first.
        places = {task: place for place, task in enumerate(running)}
        self._turns = {task.client: self._turns.get(task.client, -1) for task in running}
        needy.sort(key=lambda span: (self._turns[span.task.client], places[span.task]))
        lengths = {span.sequence: self._reach(span, 0 if resting else self._capacity.a_step) for span in needy}
        cut = (span._replace(length=lengths.get(span.sequence, span.length)) for span in spans)
        return [span for span in cut if span.length]

    def _reach(self, span: Span, most_fresh: int) -> int:
        """How many of the span's positions can be computed. Their tiles get slots."""
        for start, tile in _tiles_of(span):
            if tile.digest not in self._slots:
                if len(self._fresh) >= most_fresh or len(self._used) == self._capacity.slots:
                    return max(0, start - span.sequence.computed)
                is_full = len(self._slots) == self._capacity.slots
                self._slots[tile.digest] = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                self._fresh.append(tile)
                self.encoded += 1
                self._turns[span.task.client], self._steps_since_tile = self.encoded, 0
            self._slots.move_to_end(tile.digest)
            self._used.add(tile.digest)
        return span.length

    def fill(self, batch: Batch, spans: list[Span]) -> Batch:
        """The batch of the spans that `afford` left, with features for placeholders, and with the tiles to encode."""
        if not self._used:
            return batch
        tokens = batch.tokens.copy()
        for span, first_row in zip(spans, batch.starts.tolist(), strict=False):
            computed = span.sequence.computed
            for start, tile in _tiles_of(span):
                positions = np.arange(max(start, computed), min(start + tile.tokens, computed + span.length))
                first_id = self._vocab_size + self._slots[tile.digest] * tile.tokens
                tokens[first_row + positions - computed] = first_id + positions - start
        if not self._fresh:
            return replace(batch, tokens=tokens)
        slots = np.array([self._slots[tile.digest] for tile in self._fresh], np.int32)
        tiles = np.stack([tile.values().ravel() for tile in self._fresh]).view(np.int32)
        return replace(batch, tokens=tokens, tiles=tiles, tile_slots=slots)


def _tiles_of(span: Span) -> list[tuple[int, Tile]]:
    first = span.sequence.computed
    if first >= span.task.prompt_length:
        return []
    return [(start, tile) for start, tile in span.sequence.tiles if first - tile.tokens < start < first + span.length]
