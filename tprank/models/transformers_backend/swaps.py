"""Sharded stand-ins for the work of transformers' modules. Each returns its whole result in memory of its own."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from tprank.backends.interface import Buffer
from tprank.kernels.interface import Activation
from tprank.layers.context import ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.moe import Experts, alike, require_fusable
from tprank.models.transformers_backend.buffers import from_torch, to_torch
from tprank.parallel.partition import Partition
from tprank.weights.matrix import Matrix


class Gatherer:
    """Gathers any shape through two buffers in turn: while one is written, a slower rank may still read the other."""

    def __init__(self, ctx: ParallelContext, buffers: list[Buffer]) -> None:
        flat = [to_torch(buffer).view(-1) for buffer in buffers]
        self.ctx, self._buffers, self._size = ctx, cycle(flat), len(flat[0])

    def buffer(self, rows: int, width: int) -> Buffer:
        return from_torch(self.ctx.backend, next(self._buffers)[: rows * width].view(rows, width))

    def own_copy(self, buffer: Buffer) -> Tensor:
        return to_torch(buffer).to(torch.float32, copy=True)

    def __call__(self, mine: Buffer, columns: Partition) -> Tensor:
        width, pieces = columns.bounds[-1], []
        for start in range(0, len(mine), self._size // width):
            part = mine[start : start + self._size // width]
            buffer = self.buffer(len(part), width)
            self.ctx.backend.copy(buffer[:, columns.of(self.ctx.rank)], part)
            self.ctx.collectives.gather(buffer, columns)
            pieces.append(self.own_copy(buffer))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def linear(gather: Gatherer, matrix: Matrix) -> Callable[[Tensor], Tensor]:
    ctx, columns = gather.ctx, gather.ctx.partition(matrix.outputs)
    project, width = ctx.backend.linear([matrix[columns.of(ctx.rank)]]), columns.sizes[ctx.rank]

    def forward(x: Tensor) -> Tensor:
        shape, rows = (*x.shape[:-1], columns.bounds[-1]), x.flatten(0, -2) if x.ndim > 1 else x[None]
        if not len(rows):  # an expert that nobody chose
            return x.new_empty(shape)
        mine = ctx.backend.empty(len(rows), width)
        project(mine, from_torch(ctx.backend, rows))
        return gather(mine, columns).view(shape)

    return forward


def look_up(gather: Gatherer, table: VocabParallelEmbedding, width: int) -> Callable[[Tensor], Tensor]:
    def forward(ids: Tensor) -> Tensor:
        buffer = gather.buffer(ids.numel(), width)
        table.look_up(buffer, ids.flatten().int().cpu().numpy())
        return gather.own_copy(buffer).view(*ids.shape, width)

    return forward


def moe(gather: Gatherer, matrices: Experts, activation: Activation) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    ctx, backend, (gates, ups, downs) = gather.ctx, gather.ctx.backend, matrices
    inner, outer = ctx.partition(ups[0].outputs), ctx.partition(downs[0].outputs)
    require_fusable(ctx, matrices)
    gate_up = backend.grouped_linear(alike([gates, ups], inner.of(ctx.rank)), activation)
    down = backend.grouped_linear(alike([downs], outer.of(ctx.rank)))

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = backend.assign(from_torch(backend, top_k_index), from_torch(backend, top_k_weights), len(ups))
        hidden, results = (backend.empty(top_k_index.numel(), side.sizes[ctx.rank]) for side in (inner, outer))
        gate_up(hidden, from_torch(backend, hidden_states), routing)
        down(results, from_torch(backend, gather(hidden, inner)), routing)
        backend.weighted_sum(out := backend.empty(len(hidden_states), outer.sizes[ctx.rank]), results, routing.weights)
        return gather(out, outer)

    return forward


def install(module: nn.Module, base: type[nn.Module], forward: Callable[..., Tensor], device: torch.device) -> None:
    """Put `forward` in place of `base`'s, beneath what a subclass adds to it, such as an embedding's scale.

    The weights become NaN that takes no memory: code may ask for their type, but the proof fails if it reads them.
    """
    swapped: Any = type(base.__name__, (base,), {"forward": staticmethod(forward)})
    module.__class__ = swapped if type(module) is base else type(type(module).__name__, (type(module), swapped), {})
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(torch.tensor(torch.nan, device=device).expand(parameter.shape), False))
