"""Tables of vectors, split by entry."""

import numpy as np

from tprank.batch import Floats, Ints
from tprank.layers.linear import Linear
from tprank.layers.shard import Shard
from tprank.weights.matrix import Matrix


class Embedding:
    """A table [entries, width]. It looks entries up, and scores them as an output head, so tied weights are one."""

    def __init__(self, shard: Shard, table: Matrix) -> None:
        self._shard = shard
        self._entries = shard.deal(table.outputs)
        self._mine = self._entries.of(shard.rank)
        self._stops = np.array(self._entries.bounds[1:])
        self._linear = Linear(shard, [table[self._mine]])

    def look_up(self, out: Floats, ids: Ints, *, accumulate: bool = False) -> None:
        """out[t] (+)= table[ids[t]], by the rank that holds the entry. `out` is a gathered buffer."""
        owners = self._stops.searchsorted(ids, side="right")
        rows = np.flatnonzero(owners == self._shard.rank)
        vectors = self._linear.panels.rows(ids[rows] - self._mine.start)
        out[rows] = out[rows] + vectors if accumulate else vectors
        self._shard.collectives.gather_rows(out, owners)

    def score(self, out: Floats, x: Floats) -> None:
        """out [T, entries] = x @ table.T, whole on rank 0 only. `out` is a gathered buffer."""
        self._linear(out[:, self._mine], x)
        self._shard.collectives.gather_to_first(out, self._entries)
