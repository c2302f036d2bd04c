"""The backend of `--kernels triton`.

Its buffers and weights are those of the torch backend, and so are its copies and elementwise operations, which round
each value once. Whatever has a sum or a transcendental function is a Triton kernel.
"""

import atexit
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import torch
from torch import Tensor

from tprank.backends.interface import CacheLayout, CacheView, Expert, KVCache, Linear, Projection, Routing
from tprank.backends.torch.backend import TorchBackend
from tprank.backends.torch.linear import TorchLinear
from tprank.backends.torch.weights import TorchWeights
from tprank.backends.triton.graphs import Graphs
from tprank.backends.triton.kv_cache import TritonCache, TritonCacheView
from tprank.backends.triton.linear import Matmul, TritonGroupedLinear, TritonLinear, TritonRouting
from tprank.backends.triton.tiles import BUCKETS, Tiles, padded_rows
from tprank.batch import Draws, Floats, Ints
from tprank.kernels.interface import Activation, Kernels, Router
from tprank.kernels.triton import rope, routing
from tprank.kernels.triton.matmul import Epilogue, Operand
from tprank.kernels.triton.norm import norm
from tprank.kernels.triton.sampling import sample
from tprank.settings import Weights
from tprank.weights.formats.interface import WeightFormat
from tprank.weights.formats.registry import FORMATS
from tprank.weights.matrix import Matrix


class TritonBackend(TorchBackend):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, weights: Weights, rounder: Kernels, tiles: Tiles
    ) -> None:
        super().__init__(device, dtype, weights, rounder)
        self.graphs: Graphs | None = None
        self._tiles = tiles

    def record_steps(self) -> None:
        self.graphs = Graphs()
        atexit.register(self.graphs.release)  # it runs before NCCL's shutdown, which was registered earlier

    def graph_rows(self, rows: int) -> int | None:
        return padded_rows(rows) if self.graphs and rows <= BUCKETS[-1] else None

    def run_graph(
        self, key: Hashable, views: Sequence[CacheView[Tensor]], rotations: Sequence[Tensor], run: Callable[[], None]
    ) -> None:
        assert self.graphs
        self.graphs.repeat(key, cast(list[TritonCacheView], views), rotations, run)

    def sample(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        if len(draws):
            out.copy_(sample(logits, self.put(draws, torch.float64)))

    def _load(self, matrices: Sequence[Matrix], form: WeightFormat) -> TorchWeights:
        """Weights take the activations' type, but for a router's of another type, which become float32."""
        name = str(self.dtype).removeprefix("torch.")
        if form.name != name and any(matrix.precise for matrix in matrices):
            name = "float32"
        return super()._load(matrices, FORMATS[name])

    def linear(
        self, matrices: Sequence[Matrix], activation: Activation = Activation.IDENTITY, *, gated: bool = False
    ) -> Linear[Tensor]:
        table = cast(TorchLinear, super().linear(matrices, activation, gated=gated))
        weights, bias, half = table.weights.values, table.bias, matrices[0].outputs
        parts = [slice(half), slice(half, None)] if gated else [slice(None)]
        first, *ups = (Operand(weights[part], None if bias is None else bias[part]) for part in parts)
        return TritonLinear(Matmul(self._tiles, first, ups[0] if ups else None, Epilogue(activation)), table)

    def grouped_linear(
        self, experts: Sequence[Expert], activation: Activation = Activation.IDENTITY, limit: float = 0.0
    ) -> TritonGroupedLinear:
        first, *ups = (Operand(weights.values, biases) for weights, biases in self._sides(experts))
        return TritonGroupedLinear(Matmul(self._tiles, first, ups[0] if ups else None, Epilogue(activation, limit)))

    def linear_by_head(self, heads: Sequence[Matrix]) -> Projection[Tensor]:
        return Matmul(self._tiles, Operand(self._stack(heads).values))

    def router(self, router: Router, k: int) -> Callable[[Tensor], Routing[Tensor]]:
        bias, scales = (self._float32(values) for values in (router.bias, router.expert_scales))

        def route(logits: Tensor) -> TritonRouting:
            weights, chosen = routing.route(logits, router, k, bias, scales)
            return TritonRouting(weights, chosen, routing.list_visits(chosen, logits.shape[1]))

        return route

    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, y: Tensor | None = None) -> None:
        routing.weighted_sum(out, x, weights, y)

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Projection[Tensor]:
        gains, offsets = self.put(weight, torch.float32), self._float32(bias)
        return lambda out, x: norm(out, x, gains, offsets, epsilon, centered)

    def rotation(self, positions: Ints, frequencies: Floats, scale: float, axes: Ints | None = None) -> Tensor:
        """[T, turned] in float32: the cosines, then the sines. It has the rows of a recorded step."""
        assert axes is None
        rotation = self.empty(padded_rows(len(positions)), 2 * len(frequencies), precise=True)
        rope.rotation(rotation, self.put(positions, torch.int32), self.constant(frequencies), scale)
        return rotation

    def cache(self, layout: CacheLayout, blocks: int, dtype: str | None = None) -> KVCache[Tensor]:
        return TritonCache(self._cache_memory(layout, blocks, dtype), layout, self._tiles, self.dtype)
