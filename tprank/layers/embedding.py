"""Tables of vectors, split by entry."""

import numpy as np

from tprank.backends.interface import Array, Projection
from tprank.batch import Ints
from tprank.kernels.interface import Activation
from tprank.layers.context import ParallelContext
from tprank.weights.matrix import Matrix


class VocabParallelEmbedding:
    """A table [entries, width]. It looks entries up, and scores them as an output head, so tied weights are one.

    With a `softcap`, scores are softcap * tanh(x @ table.T).
    """

    def __init__(self, ctx: ParallelContext, table: Matrix, softcap: float = 0.0) -> None:
        self._ctx = ctx
        self._entries = ctx.partition(table.outputs)
        self._mine = self._entries.of(ctx.rank)
        self._stops = np.array(self._entries.bounds[1:])
        self._linear = ctx.backend.linear([table[self._mine]], Activation.TANH if softcap else Activation.IDENTITY)
        self._softcap = softcap

    def look_up(
        self, out: Array, ids: Ints, *, scale: float = 1.0, norm: Projection | None = None, accumulate: bool = False
    ) -> None:
        """out[t] (+)= norm(scale * table[ids[t]]), by the rank that holds the entry. `out` is a gathered buffer."""
        owners = self._stops.searchsorted(ids, side="right")
        mine = np.flatnonzero(owners == self._ctx.rank)
        vectors = self._linear.rows(ids[mine] - self._mine.start)
        if scale != 1:
            vectors *= scale
        if norm:
            norm(vectors, vectors)
        rows = self._ctx.backend.put(mine)
        out[rows] = out[rows] + vectors if accumulate else vectors
        self._ctx.collectives.gather_rows(out, owners)

    def score(self, out: Array, x: Array) -> None:
        """out [T, entries] = x @ table.T, whole on rank 0 only. `out` is a gathered buffer."""
        mine = out[:, self._mine]
        self._linear(mine, x)
        if self._softcap:
            mine *= self._softcap
        self._ctx.collectives.gather_to_first(out, self._entries)
