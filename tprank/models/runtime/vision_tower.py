"""A vision tower: from tiles' pixels to their features."""

from functools import partial
from itertools import accumulate

import numpy as np

from tprank.backends.interface import Buffer
from tprank.batch import Floats, Ints
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.norm import build_norm
from tprank.models.runtime.transformer import BidirectionalTransformer, transformer_buffers
from tprank.models.spec import ProjectorSpec, VisionTowerSpec


def tower_buffers(spec: VisionTowerSpec, squares: int) -> BufferRows:
    hidden = [(f"projected {number}", each.layers[0][0].outputs) for number, each in enumerate(spec.projectors)]
    return transformer_buffers(spec.transformer, squares * spec.rows) | BufferRows(
        dict.fromkeys(hidden, squares * spec.tokens)
    )


class Projector:
    def __init__(self, ctx: ParallelContext, spec: ProjectorSpec, number: int) -> None:
        *hidden, (last, activation) = spec.layers
        self._backend, self._norm = ctx.backend, build_norm(ctx.backend, spec.norm)
        self._hidden = ColumnParallelLinear(ctx, *hidden[0]) if hidden else None
        self._projected = ctx.gathered[f"projected {number}", spec.layers[0][0].outputs]
        self._last = ctx.backend.linear([last[ctx.partition(last.outputs).of(ctx.rank)]], activation)

    def __call__(self, out: Buffer, order: Ints, states: Buffer) -> None:
        """This rank's columns of the features. Each is of the states that a row of `order` names."""
        width = states.shape[1]
        x = self._backend.empty(len(out), order.shape[1] * width)
        for part, rows in enumerate(order.T):
            self._backend.take_rows(x[:, part * width : (part + 1) * width], states, rows)
        self._norm(x, x)
        if self._hidden:
            self._hidden(projected := self._projected[: len(x)], x)
            x = projected
        self._last(out, x)


class VisionTower:
    def __init__(self, ctx: ParallelContext, spec: VisionTowerSpec, squares: int) -> None:
        self._ctx, self._spec = ctx, spec
        self._patches = ColumnParallelLinear(ctx, spec.patches)
        self._norm = build_norm(ctx.backend, spec.norm)
        self._transformer = BidirectionalTransformer(ctx, spec.transformer, squares * spec.rows, squares)
        self._projectors = [Projector(ctx, each, number) for number, each in enumerate(spec.projectors)]
        spec.positions(*[spec.side // spec.patch] * 2)  # reads their table, while the checkpoint is sure to be there

    def encode(self, outs: list[Buffer], tiles: list[Floats]) -> None:
        """From tiles [3, height, width] to this rank's columns of their features, through each projector."""
        spec, backend = self._spec, self._ctx.backend
        grids = [(tile.shape[1] // spec.patch, tile.shape[2] // spec.patch) for tile in tiles]
        positions = [spec.positions(*grid) for grid in grids]
        starts = np.array([0, *accumulate(map(len, positions))], np.int32)
        pixels = np.concatenate([self._cut(tile, len(own)) for tile, own in zip(tiles, positions, strict=True)])
        residual = self._transformer.residual[: starts[-1]]
        self._patches(patches := self._ctx.gathered["output", residual.shape[1]][: starts[-1]], backend.upload(pixels))
        backend.add(residual, patches, backend.upload(np.concatenate(positions)))
        self._norm(residual, residual)

        orders = [start + spec.order(*grid) for start, grid in zip(starts[:-1], grids, strict=True)]
        order = np.concatenate(orders).reshape(-1, spec.merged)
        last, *taps = (partial(project, out, order) for project, out in zip(self._projectors, outs, strict=True))
        along = None
        if spec.takes_any_size:
            along = np.concatenate([np.indices(grid, np.int32).reshape(2, -1) for grid in grids], axis=1)
        last(self._transformer.encode(starts, along, dict(zip(spec.deepstack, taps, strict=True))))

    def _cut(self, tile: Floats, rows: int) -> Floats:
        patch, inputs = self._spec.patch, self._spec.patches.inputs
        down, across = tile.shape[1] // patch, tile.shape[2] // patch
        patches = tile[:, : down * patch, : across * patch].reshape(3, 1, down, patch, across, patch)
        frames = patches.transpose(2, 4, 0, 1, 3, 5).repeat(inputs // (3 * patch * patch), axis=3)
        return np.pad(frames.reshape(-1, inputs), [(rows - down * across, 0), (0, 0)])
