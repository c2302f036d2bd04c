"""Self-attention and cross-attention over the paged KV cache, split among the ranks by heads."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

from tprank.backends.interface import AttentionKind, AttentionParams, Buffer, CacheLayout, CacheView, Projection
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import Activation
from tprank.layers.context import BufferRows, CacheSlot, ForwardPass, Mixer, MixerSpec, ParallelContext
from tprank.layers.indexer import IndexerSpec
from tprank.layers.linear import ColumnParallelLinear, fused_linear
from tprank.layers.norm import NormSpec, build_norm
from tprank.layers.rotary import PositionBias, QueryScale, Rope
from tprank.parallel.partition import HeadShare
from tprank.weights.matrix import Matrix
from tprank.weights.tensors import Tensor


class HeadShape(NamedTuple):
    """A layer's heads, as its cache sees them."""

    heads: int
    kv_heads: int
    dim: int
    latent: bool = False

    def share(self, ctx: ParallelContext) -> HeadShare:
        return HeadShare.of(self.heads, self.kv_heads, ctx.rank, ctx.shares)

    def layout(self, ctx: ParallelContext, layers: int) -> CacheLayout:
        share = self.share(ctx)
        return CacheLayout(layers, len(share.kv_heads), self.dim, self.latent, min(share.group, len(share.heads)))


class SelfAttentionSpec(MixerSpec):
    """A mixer that keeps something of each token in the KV cache."""

    output: Matrix
    window: int | None
    rope: Rope | None
    kv_layer: int | None = None  # an earlier layer, whose keys and values it reads in place of its own
    query_scale: QueryScale | None = None
    selected: int = 0  # how many positions a row attends to, if the attention is sparse
    indexer: IndexerSpec | None = None  # which selects them; without one, an earlier layer's has

    @property
    @abstractmethod
    def shape(self) -> HeadShape: ...

    @property
    def kind(self) -> AttentionKind:
        return AttentionKind(self.shape.dim, self.shape.latent)


@dataclass(frozen=True)
class _HeadsSpec(MixerSpec):
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    head_dim: int
    scale: float

    def matrices(self) -> list[Matrix]:
        return [self.query, self.key, self.value, self.output]

    def buffers(self, rows: int) -> BufferRows:
        return BufferRows({("heads", self.query.outputs): rows})

    @property
    def shape(self) -> HeadShape:
        return HeadShape(self.query.outputs // self.head_dim, self.key.outputs // self.head_dim, self.head_dim)


@dataclass(frozen=True)
class AttentionSpec(_HeadsSpec, SelfAttentionSpec):
    window: int | None = None  # how many positions a token sees, itself included
    qk_norms: tuple[NormSpec, NormSpec] | None = None  # of each head, or as wide as all queries and all keys
    rope: Rope | None = None
    bias: PositionBias | None = None
    softcap: float | None = None  # of the scores
    sinks: Tensor | None = None  # [heads]: the score of one more position, whose value is 0
    gate: Matrix | None = None  # its sigmoid multiplies the heads' results
    value_norm: NormSpec | None = None  # of each head
    keys_are_values: bool = False  # before their norms and the rope
    query_scale: QueryScale | None = None
    kv_layer: int | None = None

    @property
    def kind(self) -> AttentionKind:
        is_relative = self.bias is not None and self.bias.relative
        return AttentionKind(self.head_dim, False, bool(self.softcap), bool(self.bias), is_relative, bool(self.sinks))

    @property
    def norms_span_heads(self) -> bool:
        return self.qk_norms is not None and self.qk_norms[0].weight.shape != (self.head_dim,)

    def matrices(self) -> list[Matrix]:
        kv = [] if self.kv_layer is not None else [self.key] if self.keys_are_values else [self.key, self.value]
        return [self.query, *kv, self.output, *filter(None, [self.gate])]

    def buffers(self, rows: int) -> BufferRows:
        whole = {("queries", self.query.outputs): rows, ("keys", self.key.outputs): rows}
        return super().buffers(rows) | BufferRows(whole if self.norms_span_heads else {})

    def build(self, ctx: ParallelContext, rows: int, slot: CacheSlot) -> "Attention":
        return Attention(ctx, self, rows, slot)

    def to_source(self) -> "CrossAttentionSpec":
        """Cross-attention with the same weights."""
        return CrossAttentionSpec(self.query, self.key, self.value, self.output, self.head_dim, self.scale)


@dataclass(frozen=True)
class CrossAttentionSpec(_HeadsSpec):
    """Attention to an encoder's output, with the heads that the layer's self-attention has."""

    def build(self, ctx: ParallelContext, rows: int, slot: CacheSlot) -> "CrossAttention":
        return CrossAttention(ctx, self, rows, slot)


class _Heads(Mixer):
    """This rank's heads of one layer."""

    _output: ColumnParallelLinear

    def __init__(self, ctx: ParallelContext, spec: _HeadsSpec, slot: CacheSlot) -> None:
        dim, share = spec.head_dim, spec.shape.share(ctx)
        self._columns = ctx.partition(spec.query.outputs, unit=dim)
        self._mine = self._columns.of(ctx.rank)
        self._kv = slice(share.kv_heads.start * dim, share.kv_heads.stop * dim)
        self._query_width, self._kv_width = len(share.heads) * dim, len(share.kv_heads) * dim
        self._params = AttentionParams[Buffer](share.group, share.heads.start % share.group, spec.scale)
        self._group, self._layer, self._backend = slot.group, slot.layer, ctx.backend
        self._heads, self._gather = ctx.gathered["heads", spec.query.outputs], ctx.collectives.gather

    def _attend(self, out: Buffer, queries: Buffer, cache: CacheView, gates: Buffer | None = None) -> None:
        heads = self._heads[: len(queries)]
        cache.attend(self._layer, mine := heads[:, self._mine], queries, self._params)
        if gates is not None:
            self._backend.gate(mine, mine, gates)
        self._gather(heads, self._columns, self._output.rounding)
        self._output(out, heads)


class Attention(_Heads):
    def __init__(self, ctx: ParallelContext, spec: AttentionSpec, rows: int, slot: CacheSlot) -> None:
        super().__init__(ctx, spec, slot)
        self._has_own_kv = spec.kv_layer is None
        make = self._gathering_projection if spec.norms_span_heads else self._projection
        self._project = make(ctx, spec, rows)
        self._gate = fused_linear(ctx, [spec.gate[self._mine]], Activation.SIGMOID) if spec.gate else None
        self._gates = ctx.scratch("attention gates", rows, self._query_width if spec.gate else 0)
        self._output = ColumnParallelLinear(ctx, spec.output)
        self._qkv = ctx.scratch("qkv", rows, self._query_width + 2 * self._kv_width)
        self._rope, self._query_scale = spec.rope, spec.query_scale
        self._params = replace(self._params, window=spec.window or 0, softcap=spec.softcap or 0.0)
        heads, context = spec.shape.share(ctx).heads, ctx.capacity.max_context
        if spec.sinks:
            sinks = ctx.backend.upload(widen(spec.sinks.read())[None, heads.start : heads.stop])
            self._params = replace(self._params, sinks=sinks)
        if bias := spec.bias:
            table = ctx.cached(bias, lambda: ctx.backend.upload(bias.table(context)[heads.start : heads.stop].copy()))
            self._params = replace(self._params, bias=table, origin=context - 1 if bias.relative else None)

    def __call__(self, out: Buffer, x: Buffer, step: ForwardPass) -> None:
        self.store(x, step)
        gates = None
        if self._gate:
            self._gate(gates := self._gates[: len(x)], x)
        self._attend(out, self._qkv[: len(x), : self._query_width], step.caches[self._group], gates)

    def store(self, x: Buffer, step: ForwardPass) -> None:
        qkv, cache = self._qkv[: len(x)], step.caches[self._group]
        self._project(qkv, x)
        if self._query_scale:
            queries = qkv[:, : self._query_width]
            self._backend.weighted_sum(queries, queries, step.rotations[self._query_scale])
        rotation = step.rotations[self._rope] if self._rope else None
        if self._has_own_kv:
            cache.store(self._layer, qkv, rotation)
        elif rotation is not None:
            cache.rotate(qkv[:, : self._query_width], rotation)

    @property
    def _qk_columns(self) -> tuple[slice, slice]:
        return slice(0, self._query_width), slice(self._query_width, self._query_width + self._kv_width)

    def _projection(self, ctx: ParallelContext, spec: AttentionSpec, rows: int) -> Projection:
        """The projection of x to this rank's queries, keys and values, side by side."""
        matrices = [spec.query[self._mine]]
        if self._has_own_kv:
            matrices += [spec.key[self._kv]] if spec.keys_are_values else [spec.key[self._kv], spec.value[self._kv]]
        linear, projected = fused_linear(ctx, matrices), slice(0, sum(matrix.outputs for matrix in matrices))
        queries, keys = self._qk_columns
        values = slice(keys.stop, None)
        query_norm, key_norm = spec.qk_norms or (None, None)
        steps = [(query_norm, queries, queries)]
        if self._has_own_kv:
            steps += [(spec.value_norm, values, keys if spec.keys_are_values else values), (key_norm, keys, keys)]
        norms = [(build_norm(ctx.backend, norm), out, x) for norm, out, x in steps if norm or out != x]
        if not norms and self._has_own_kv:
            return linear

        def project(qkv: Buffer, x: Buffer) -> None:
            linear(qkv[:, projected], x)
            for norm, written, read in norms:
                norm(qkv[:, written], qkv[:, read])

        return project

    def _gathering_projection(self, ctx: ParallelContext, spec: AttentionSpec, rows: int) -> Projection:
        """The same, where a norm needs the heads of every rank."""
        assert spec.qk_norms

        def normed(name: str, matrix: Matrix, norm_spec: NormSpec, mine: slice) -> Projection:
            linear, norm = ColumnParallelLinear(ctx, matrix), build_norm(ctx.backend, norm_spec)
            gathered, scratch = ctx.gathered[name, matrix.outputs], ctx.scratch(name, rows, matrix.outputs)

            def project(out: Buffer, x: Buffer) -> None:
                linear(gathered[: len(x)], x)
                norm(scratch[: len(x)], gathered[: len(x)])
                ctx.backend.copy(out, scratch[: len(x), mine])

            return project

        query = normed("queries", spec.query, spec.qk_norms[0], self._mine)
        key = normed("keys", spec.key, spec.qk_norms[1], self._kv)
        value, (queries, keys) = fused_linear(ctx, [spec.value[self._kv]]), self._qk_columns

        def project(qkv: Buffer, x: Buffer) -> None:
            query(qkv[:, queries], x)
            key(qkv[:, keys], x)
            value(qkv[:, keys.stop :], x)

        return project


class CrossAttention(_Heads):
    """Attention to a source, whose keys and values are computed once."""

    def __init__(self, ctx: ParallelContext, spec: CrossAttentionSpec, rows: int, slot: CacheSlot) -> None:
        super().__init__(ctx, spec, slot)
        self._query = fused_linear(ctx, [spec.query[self._mine]])
        self._output = ColumnParallelLinear(ctx, spec.output)
        self._key_and_value = fused_linear(ctx, [spec.key[self._kv], spec.value[self._kv]])
        self._queries = ctx.scratch("cross queries", rows, self._query_width)

    def __call__(self, out: Buffer, x: Buffer, step: ForwardPass) -> None:
        assert step.source
        queries = self._queries[: len(x)]
        self._query(queries, x)
        self._attend(out, queries, step.source)

    def store_source(self, source: Buffer, cache: CacheView) -> None:
        kv = self._backend.empty(len(source), 2 * self._kv_width)
        self._key_and_value(kv, source)
        cache.store(self._layer, kv, None)
