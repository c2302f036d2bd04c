"""Causal self-attention over the paged cache, split by heads."""

from dataclasses import dataclass

import numpy as np

from tprank.batch import BLOCK_TOKENS, Batch, Floats, Ints
from tprank.layers.cache import KvCache
from tprank.layers.linear import GatheredLinear, side_by_side
from tprank.layers.norm import Norm, NormSpec
from tprank.layers.shard import Shard
from tprank.parallel.partition import HeadShare
from tprank.weights.matrix import Matrix


@dataclass(frozen=True)
class AttentionSpec:
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    head_dim: int
    scale: float
    window: int | None = None  # how many positions a token sees, itself included
    head_norms: tuple[NormSpec, NormSpec] | None = None  # of each query head and each key head


@dataclass(frozen=True)
class Rows:
    """Where in its sequence and in the cache each row of a step is."""

    positions: Ints  # [T]
    sequences: Ints  # [T]: indices into `tables`
    slots: Ints  # [T]
    tables: Ints  # [S, blocks]

    @classmethod
    def of(cls, batch: Batch) -> "Rows":
        sequences = np.repeat(np.arange(len(batch.starts) - 1, dtype=np.int32), np.diff(batch.starts))
        blocks, places = np.divmod(batch.positions, BLOCK_TOKENS)
        slots = batch.block_tables[sequences, blocks] * BLOCK_TOKENS + places
        return cls(batch.positions, sequences, slots, batch.block_tables)

    def __getitem__(self, rows: Ints) -> "Rows":
        return Rows(self.positions[rows], self.sequences[rows], self.slots[rows], self.tables)


class Attention:
    """In two halves, because every row must reach the cache but not every row needs an output."""

    def __init__(self, shard: Shard, spec: AttentionSpec, layer: int) -> None:
        dim = spec.head_dim
        self.share = share = HeadShare.deal(spec.query.outputs // dim, spec.key.outputs // dim, shard.rank, shard.ranks)
        self._columns = shard.deal(spec.query.outputs, unit=dim)
        self._mine = self._columns.of(shard.rank)
        kv = slice(share.kv_heads.start * dim, share.kv_heads.stop * dim)
        self._qkv = side_by_side(shard, [spec.query[self._mine], spec.key[kv], spec.value[kv]])
        self._output = GatheredLinear(shard, spec.output, accumulate=True)

        self._queries = slice(0, len(share.heads) * dim)
        keys = slice(self._queries.stop, self._queries.stop + len(share.kv_heads) * dim)
        self.qkv_width = keys.stop + len(share.kv_heads) * dim
        norms = zip(spec.head_norms or (), (self._queries, keys), strict=False)
        self._head_norms = [(Norm(shard, norm), columns) for norm, columns in norms]
        self._geometry = (share.group, share.heads.start % share.group, spec.scale, spec.window or 0)
        self._layer = layer
        self._kernels = shard.kernels
        self._gather = shard.collectives.gather

    def store(self, qkv: Floats, x: Floats, rows: Rows, rotation: Floats | None, cache: KvCache) -> None:
        """Project x to this rank's heads in `qkv`, and put the keys and values in the cache."""
        self._qkv(qkv, x)
        for norm, columns in self._head_norms:
            norm(qkv[:, columns], qkv[:, columns])
        keys, values = cache.layers[self._layer]
        if self._kernels.rotate_and_store(qkv, rotation, rows.slots, keys, values):
            cache.report_overflow()

    def attend(self, residual: Floats, qkv: Floats, rows: Rows, cache: KvCache, heads: Floats) -> None:
        """residual += the attention of rows that were stored. `residual` and `heads` are gathered buffers."""
        keys, values = cache.layers[self._layer]
        out, queries = heads[:, self._mine], qkv[:, self._queries]
        self._kernels.attend(out, queries, keys, values, rows.positions, rows.sequences, rows.tables, *self._geometry)
        self._gather(heads, self._columns)
        self._output(residual, heads)
