"""Sharded stand-ins for the work of transformers' modules. Each returns its whole result in memory of its own."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from tprank.backends.interface import Array
from tprank.kernels.interface import Activation
from tprank.layers.context import ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.models.builder import Experts
from tprank.parallel.partition import Partition
from tprank.weights.matrix import Matrix


class Gatherer:
    """Gathers any shape through two buffers in turn: while one is written, a slower rank may still read the other."""

    def __init__(self, ctx: ParallelContext, buffers: list[Array]) -> None:
        self.ctx = ctx
        self._buffers, self._size = cycle(buffer.reshape(-1) for buffer in buffers), len(buffers[0].reshape(-1))

    def buffer(self, rows: int, width: int) -> Array:
        return next(self._buffers)[: rows * width].reshape(rows, width)

    def __call__(self, mine: Array, columns: Partition) -> Tensor:
        width, pieces = columns.bounds[-1], []
        for start in range(0, len(mine), self._size // width):
            part = mine[start : start + self._size // width]
            buffer = self.buffer(len(part), width)
            buffer[:, columns.of(self.ctx.rank)] = part
            self.ctx.collectives.gather(buffer, columns)
            pieces.append(own_copy(buffer))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def own_copy(array: Array) -> Tensor:
    return torch.as_tensor(array).to(torch.float32, copy=True)


def linear(gather: Gatherer, matrix: Matrix) -> Callable[[Tensor], Tensor]:
    ctx, columns = gather.ctx, gather.ctx.partition(matrix.outputs)
    project, width = ctx.backend.linear([matrix[columns.of(ctx.rank)]]), columns.sizes[ctx.rank]

    def forward(x: Tensor) -> Tensor:
        shape, rows = (*x.shape[:-1], columns.bounds[-1]), x.flatten(0, -2) if x.ndim > 1 else x[None]
        if not len(rows):  # an expert that nobody chose
            return x.new_empty(shape)
        mine = ctx.backend.empty(len(rows), width)
        project(mine, ctx.backend.adopt(rows))
        return gather(mine, columns).view(shape)

    return forward


def look_up(gather: Gatherer, table: VocabParallelEmbedding, width: int) -> Callable[[Tensor], Tensor]:
    def forward(ids: Tensor) -> Tensor:
        buffer = gather.buffer(ids.numel(), width)
        table.look_up(buffer, ids.flatten().int().cpu().numpy())
        return own_copy(buffer).view(*ids.shape, width)

    return forward


def mixture(gather: Gatherer, matrices: Experts, activation: Activation) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    ctx, backend, (gates, ups, downs) = gather.ctx, gather.ctx.backend, matrices
    inner, outer = ctx.partition(ups[0].outputs), ctx.partition(downs[0].outputs)
    sides = zip((gates, ups, downs), (inner, inner, outer), strict=True)
    gates, ups, downs = ([matrix[columns.of(ctx.rank)] for matrix in side] for side, columns in sides)
    experts = backend.experts(gates, ups, downs, activation)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = experts.assign(backend.adopt(top_k_index), backend.adopt(top_k_weights))
        hidden = backend.empty(top_k_index.numel(), inner.sizes[ctx.rank])
        experts.expand(hidden, backend.adopt(hidden_states), routing)
        out = backend.adopt(hidden_states.new_zeros(len(hidden_states), outer.sizes[ctx.rank]))
        experts.contract(out, backend.adopt(gather(hidden, inner)), routing)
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
