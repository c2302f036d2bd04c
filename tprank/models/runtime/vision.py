"""A vision tower in front of a native decoder. Its features take the places of placeholder tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tprank.backends.interface import Array, Cache
from tprank.batch import Batch, Capacity, Floats, TileCapacity
from tprank.kernels.interface import Activation
from tprank.layers.context import ParallelContext
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.norm import NormSpec, build_norm
from tprank.models.blueprint import Blueprint, Buffers, Shapes, named, of_part
from tprank.models.runtime import decoder
from tprank.models.runtime.transformer import EncoderStack, stack_shapes
from tprank.models.spec import DecoderSpec, StackSpec
from tprank.weights.matrix import Matrix

KEPT_FEATURES = 16384
"""How many features stay for the next request with the same image."""

STEP_ROWS = 1024
"""Of the tower, unless one tile has more. Streams wait for all of them."""


@dataclass(frozen=True, eq=False)
class TowerSpec:
    """features = projector(stack(norm(patches(pixels) + positions))[order]), with each `merged` rows side by side."""

    side: int  # of a tile, in pixels
    patch: int
    patches: Matrix  # [width, 3 * patch * patch]
    positions: Callable[[], Floats]  # [rows, width]; a class token is a first row whose patch is all zeros
    rows: int
    norm: NormSpec | None
    stack: StackSpec
    order: list[int]
    merged: int
    projector: list[tuple[Matrix, Activation]]
    placeholder: int

    @property
    def tokens(self) -> int:
        return len(self.order) // self.merged


def blueprint(tower: TowerSpec, language: DecoderSpec) -> Blueprint:
    inner = decoder.blueprint(language)
    own = [tower.patches, *tower.stack.matrices(), *(matrix for matrix, _ in tower.projector)]
    a_step = max(1, STEP_ROWS // tower.rows)

    def fit(capacity: Capacity) -> Capacity:
        slots = max(a_step, KEPT_FEATURES // tower.tokens)
        return replace(capacity, tiles=TileCapacity(tower.side, tower.tokens, tower.placeholder, slots, a_step))

    def gathered(capacity: Capacity) -> Shapes:
        shapes = stack_shapes(tower.stack, a_step * tower.rows) | {"patches": (a_step * tower.rows, tower.stack.width)}
        shapes["projected"] = (a_step * tower.tokens, tower.projector[0][0].outputs)
        return inner.gathered(capacity) | named("tower", shapes)

    return replace(
        inner,
        blocks=inner.blocks + len(tower.stack.blocks),
        matrices=inner.matrices + own,
        read_shares={**inner.read_shares, **dict.fromkeys(own, 0.0)},
        fit=fit,
        gathered=gathered,
        build=lambda ctx, buffers: VisionLanguage(ctx, tower, language, buffers),
    )


class Tower:
    def __init__(self, ctx: ParallelContext, spec: TowerSpec, gathered: Buffers) -> None:
        self._ctx, self._spec, self._gathered = ctx, spec, gathered
        self._patches = ColumnParallelLinear(ctx, spec.patches)
        self._positions = ctx.backend.put(spec.positions())
        self._norm = build_norm(ctx, spec.norm)
        self._stack = EncoderStack(ctx, spec.stack, gathered, len(gathered["stream"]) // spec.rows)
        self._columns = ctx.partition(spec.stack.width)
        *hidden, (last, activation) = spec.projector
        self._hidden = ColumnParallelLinear(ctx, *hidden[0]) if hidden else None
        self._last = ctx.backend.linear([last[ctx.partition(last.outputs).of(ctx.rank)]], activation)

    def encode(self, out: Array, tiles: Floats) -> None:
        """From tiles [N, 3 * side * side] to this rank's columns of their features, [N * tokens, columns]."""
        spec, backend, count = self._spec, self._ctx.backend, len(tiles)
        embedded, stream = self._gathered["patches"][: count * spec.rows], self._stack.stream[: count * spec.rows]
        self._patches(embedded, backend.put(self._cut(tiles)))
        x = (embedded.reshape(count, spec.rows, -1) + self._positions).reshape(embedded.shape)
        self._norm(x, x)
        mine = self._columns.of(self._ctx.rank)
        stream[:, mine] = x[:, mine]
        self._ctx.collectives.gather(stream, self._columns)

        starts = np.arange(count + 1, dtype=np.int32) * spec.rows
        x = self._stack.run(starts)[backend.put((starts[:-1, None] + spec.order).ravel())].reshape(len(out), -1)
        if self._hidden:
            projected = self._gathered["projected"][: len(x)]
            self._hidden(projected, x)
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
    """Each rank keeps its columns of the features in the slots that rank 0 names."""

    def __init__(self, ctx: ParallelContext, tower: TowerSpec, language: DecoderSpec, gathered: Buffers) -> None:
        assert ctx.capacity.tiles
        self._ctx, self._tiles = ctx, ctx.capacity.tiles
        self._tower = Tower(ctx, tower, of_part("tower", gathered))
        self._decoder = decoder.Decoder(ctx, language, gathered)
        self.share, self.cache_layout = self._decoder.share, self._decoder.cache_layout
        self._columns = ctx.partition(language.stack.width)
        self._features = ctx.backend.empty(self._tiles.slots * tower.tokens, self._columns.sizes[ctx.rank])

    def forward(self, batch: Batch, cache: Cache) -> Array:
        ctx, tokens = self._ctx, self._tiles.tokens
        if len(batch.tile_slots):
            fresh = ctx.backend.empty(len(batch.tile_slots) * tokens, self._features.shape[1])
            self._tower.encode(fresh, batch.tiles.view(np.float32))
            self._features[ctx.backend.put((batch.tile_slots[:, None] * tokens + np.arange(tokens)).ravel())] = fresh
        features = batch.tokens - ctx.capacity.vocab_size
        x = self._decoder.stack.stream[: len(batch.tokens)]
        self._decoder.entry(x, np.where(features < 0, batch.tokens, 0), batch.positions)
        if len(rows := np.flatnonzero(features >= 0)):
            mine = self._columns.of(ctx.rank)
            x[ctx.backend.put(rows), mine] = self._features[ctx.backend.put(features[rows])]
            ctx.collectives.gather(x, self._columns)
        return self._decoder.finish(batch, cache)
