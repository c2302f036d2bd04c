"""A vision tower in front of a native decoder. Its features take the places of placeholder tokens."""

from dataclasses import replace
from functools import partial

import numpy as np

from tprank.backends.interface import Buffer, KVCache
from tprank.batch import Batch, Capacity, Floats, TileCapacity
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.norm import build_norm
from tprank.models.blueprint import Blueprint
from tprank.models.runtime import decoder
from tprank.models.runtime.transformer import BidirectionalTransformer, transformer_buffers
from tprank.models.spec import DecoderSpec, VisionTowerSpec

KEPT_FEATURES = 16384
"""How many features stay for the next request with the same image."""

STEP_ROWS = 1024
"""The most rows that the tower takes in a step, unless one tile has more. Streams wait for all of them."""


def blueprint(tower: VisionTowerSpec, language: DecoderSpec, stage: range | None = None) -> Blueprint:
    """The whole model, or a pipeline stage. The first has the tower."""
    inner = decoder.blueprint(language, stage)
    assert inner.staging
    own = [tower.patches, *tower.transformer.matrices(), *(matrix for matrix, _ in tower.projector)]
    a_step = max(1, STEP_ROWS // tower.rows)

    def fit(capacity: Capacity) -> Capacity:
        slots = max(a_step, KEPT_FEATURES // tower.tokens)
        tiles = TileCapacity(tower.side, tower.tokens, tower.placeholder, slots, a_step)
        return replace(inner.fit(capacity), tiles=tiles)

    def buffers(capacity: Capacity) -> BufferRows:
        projected = BufferRows({("projected", tower.projector[0][0].outputs): a_step * tower.tokens})
        return inner.buffers(capacity) | transformer_buffers(tower.transformer, a_step * tower.rows) | projected

    if stage and stage.start:
        return inner
    return replace(
        inner,
        layers=inner.layers + len(tower.transformer.layers),
        matrices=inner.matrices + own,
        read_shares={**inner.read_shares, **dict.fromkeys(own, 0.0)},
        fit=fit,
        buffers=buffers,
        build=lambda ctx: VisionLanguage(ctx, tower, language, stage),
        staging=inner.staging._replace(cut=partial(blueprint, tower, language)),
    )


class VisionTower:
    def __init__(self, ctx: ParallelContext, spec: VisionTowerSpec, max_tiles: int) -> None:
        self._ctx, self._spec = ctx, spec
        self._patches = ColumnParallelLinear(ctx, spec.patches)
        self._positions = ctx.backend.upload(spec.positions())
        self._norm = build_norm(ctx.backend, spec.norm)
        self._transformer = BidirectionalTransformer(ctx, spec.transformer, max_tiles * spec.rows, max_tiles)
        *hidden, (last, activation) = spec.projector
        self._hidden = ColumnParallelLinear(ctx, *hidden[0]) if hidden else None
        self._last = ctx.backend.linear([last[ctx.partition(last.outputs).of(ctx.rank)]], activation)

    def encode(self, out: Buffer, tiles: Floats) -> None:
        """From tiles [N, 3 * side * side] to this rank's columns of their features, [N * tokens, columns]."""
        spec, backend, width = self._spec, self._ctx.backend, self._spec.transformer.width
        starts = np.arange(len(tiles) + 1, dtype=np.int32) * spec.rows
        residual = self._transformer.residual[: starts[-1]]
        self._patches(patches := self._ctx.gathered["output", width][: starts[-1]], backend.upload(self._cut(tiles)))
        for start in starts[:-1].tolist():
            tile = slice(start, start + spec.rows)
            backend.add(residual[tile], patches[tile], self._positions)
        self._norm(residual, residual)
        states = self._transformer.encode(starts)

        x, order = backend.empty(len(out), spec.merged * width), (starts[:-1, None] + spec.order).reshape(len(out), -1)
        for part in range(spec.merged):
            backend.take_rows(x[:, part * width : (part + 1) * width], states, order[:, part])
        if self._hidden:
            self._hidden(projected := self._ctx.gathered["projected", spec.projector[0][0].outputs][: len(x)], x)
            x = projected
        self._last(out, x)

    def _cut(self, tiles: Floats) -> Floats:
        side, patch, count = self._spec.side, self._spec.patch, len(tiles)
        grid = side // patch
        squares = tiles.reshape(count, 3, side, side)[..., : grid * patch, : grid * patch]
        patches = squares.reshape(count, 3, grid, patch, grid, patch).transpose(0, 2, 4, 1, 3, 5)
        rows = np.zeros((count, self._spec.rows, 3 * patch * patch), np.float32)
        rows[:, -grid * grid :] = patches.reshape(count, grid * grid, -1)
        return rows.reshape(count * self._spec.rows, -1)


class VisionLanguage:
    """A tower and a decoder. Each rank keeps its columns of the features, in the slots that rank 0 names."""

    def __init__(
        self, ctx: ParallelContext, tower: VisionTowerSpec, language: DecoderSpec, stage: range | None
    ) -> None:
        assert ctx.capacity.tiles
        self._ctx, self._tiles = ctx, ctx.capacity.tiles
        self._tower = VisionTower(ctx, tower, self._tiles.a_step)
        self._decoder = decoder.Decoder(ctx, language, stage)
        self.share, self.cache_layout = self._decoder.share, self._decoder.cache_layout
        self._columns = ctx.partition(language.transformer.width)
        self._features = ctx.backend.empty(self._tiles.slots * tower.tokens, self._columns.sizes[ctx.rank])

    def head(self, x: Buffer) -> Buffer:
        return self._decoder.head(x)

    def forward(self, batch: Batch, cache: KVCache) -> Buffer:
        ctx, backend, tokens = self._ctx, self._ctx.backend, self._tiles.tokens
        if len(batch.tile_slots):
            fresh = backend.empty(len(batch.tile_slots) * tokens, self._features.shape[1])
            self._tower.encode(fresh, batch.tiles.view(np.float32))
            backend.put_rows(self._features, fresh, (batch.tile_slots[:, None] * tokens + np.arange(tokens)).ravel())
        features = batch.tokens - ctx.capacity.vocab_size
        residual = self._decoder.transformer.residual[: len(batch.tokens)]
        self._decoder.embedding(residual, np.where(features < 0, batch.tokens, 0), batch.positions)
        if len(rows := np.flatnonzero(features >= 0)):
            found = ctx.gathered["output", residual.shape[1]][: len(rows)]
            backend.take_rows(found[:, self._columns.of(ctx.rank)], self._features, features[rows])
            ctx.collectives.gather(found, self._columns)
            backend.put_rows(residual, found, rows)
        return self._decoder.forward_embedded(batch, cache)
