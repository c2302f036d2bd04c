"""Attention over the paged cache, split by heads."""

from dataclasses import dataclass

from tprank.backends.interface import Array, AttentionParams, Cache, Places
from tprank.layers.context import ParallelContext
from tprank.layers.linear import ColumnParallelLinear, side_by_side
from tprank.layers.norm import NormSpec, build_norm
from tprank.layers.rotary import PositionBias, Rope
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
    rope: Rope | None = None
    bias: PositionBias | None = None
    softcap: float | None = None  # of the scores

    def matrices(self) -> list[Matrix]:
        return [self.query, self.key, self.value, self.output]


class _Heads:
    """This rank's heads of one layer. `heads` is the gathered buffer in which all ranks' results meet."""

    def __init__(self, ctx: ParallelContext, spec: AttentionSpec, layer: int, heads: Array) -> None:
        dim = spec.head_dim
        self.share = share = HeadShare.partition(
            spec.query.outputs // dim, spec.key.outputs // dim, ctx.rank, ctx.ranks
        )
        self._columns = ctx.partition(spec.query.outputs, unit=dim)
        self._mine = self._columns.of(ctx.rank)
        self._kv = slice(share.kv_heads.start * dim, share.kv_heads.stop * dim)
        self._queries = slice(0, len(share.heads) * dim)
        self._sight = _sight(ctx, spec, share)
        self._layer = layer
        self._heads = heads
        self._gather = ctx.collectives.gather

    def attend(self, qkv: Array, places: Places, cache: Cache) -> Array:
        """Every head's attention, for the queries at the start of `qkv`."""
        heads = self._heads[: len(qkv)]
        cache.attend(self._layer, heads[:, self._mine], qkv[:, self._queries], places, self._sight)
        self._gather(heads, self._columns)
        return heads


class Attention(_Heads):
    """Self-attention in three steps, because every row must reach the cache but not every row needs an output."""

    def __init__(
        self, ctx: ParallelContext, spec: AttentionSpec, layer: int, heads: Array, *, accumulate: bool
    ) -> None:
        super().__init__(ctx, spec, layer, heads)
        self._qkv = side_by_side(ctx, [spec.query[self._mine], spec.key[self._kv], spec.value[self._kv]])
        self.output = ColumnParallelLinear(ctx, spec.output, accumulate=accumulate)
        self.rope = spec.rope

        kv_width = self._kv.stop - self._kv.start
        keys = slice(self._queries.stop, self._queries.stop + kv_width)
        self.qkv_width = keys.stop + kv_width
        norms = zip(spec.head_norms or (), (self._queries, keys), strict=False)
        self._head_norms = [(build_norm(ctx, norm), columns) for norm, columns in norms]

    def store(self, qkv: Array, x: Array, places: Places, rotation: Array | None, cache: Cache) -> None:
        """Project x to this rank's heads in `qkv`, and put the keys and values in the cache."""
        self._qkv(qkv, x)
        for norm, columns in self._head_norms:
            norm(qkv[:, columns], qkv[:, columns])
        cache.store(self._layer, qkv, rotation, places)


class CrossAttention(_Heads):
    """Attention to a source, whose keys and values are computed once."""

    def __init__(self, ctx: ParallelContext, spec: AttentionSpec, layer: int, heads: Array) -> None:
        super().__init__(ctx, spec, layer, heads)
        self._query = ctx.backend.linear([spec.query[self._mine]])
        self.output = ColumnParallelLinear(ctx, spec.output, accumulate=True)
        self._key_and_value = side_by_side(ctx, [spec.key[self._kv], spec.value[self._kv]])
        self._empty = ctx.backend.empty

    def store(self, source: Array, places: Places, cache: Cache) -> None:
        kv = self._empty(len(source), 2 * (self._kv.stop - self._kv.start))
        self._key_and_value(kv, source)
        cache.store(self._layer, kv, None, places)

    def ask(self, qkv: Array, x: Array) -> None:
        """Project x to the queries at the start of `qkv`."""
        self._query(qkv[:, self._queries], x)


def _sight(ctx: ParallelContext, spec: AttentionSpec, share: HeadShare) -> AttentionParams:
    table, origin, bias, context = None, None, spec.bias, ctx.capacity.max_context
    if bias:
        mine = slice(share.heads.start, share.heads.stop)
        table = ctx.constant(bias, lambda: ctx.backend.put(bias.table(context)[mine].copy()))
        origin = context - 1 if bias.relative else None
    offset = share.heads.start % share.group
    return AttentionParams(share.group, offset, spec.scale, spec.window or 0, spec.softcap or 0.0, table, origin)
