"""The backend of the native kernels: NumPy arrays of float32, and weights packed in panels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from tprank.backends import host_cache
from tprank.backends.host_experts import HostExperts
from tprank.backends.interface import Array, CacheLayout, Projection
from tprank.backends.rows import Rows
from tprank.batch import Floats, Ints
from tprank.kernels.interface import STORAGE, Activation, Kernels
from tprank.settings import Weights
from tprank.weights.forms import shared_form
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena
from tprank.weights.panels import Panels, pack
from tprank.weights.quantised import QuantisedPanels, pack_quantised


class HostLinear:
    def __init__(
        self, kernels: Kernels, held: Panels | QuantisedPanels, activation: Activation, gated: bool, accumulate: bool
    ) -> None:
        self._matmul: Callable[..., None]
        weights: tuple[object, ...]
        if isinstance(held, Panels):
            self._matmul, weights = kernels.matmul, (held.weights,)
        else:
            self._matmul = kernels.matmul_quantised
            weights = (held.codes, held.scales, held.zeros, held.span, held.order)
        self._arguments = (*weights, held.bias, activation, gated, accumulate)
        self._held = held

    def __call__(self, out: Floats, x: Floats) -> None:
        self._matmul(out, x, *self._arguments)

    def rows(self, outputs: Ints) -> Floats:
        return self._held.rows(outputs)


class HostBackend:
    """interface.py documents its methods."""

    device = torch.device("cpu")

    def __init__(self, kernels: Kernels, weights: Weights) -> None:
        self._kernels = kernels
        self._weights = weights
        self._arena = Arena()

    @property
    def weight_bytes(self) -> int:
        return self._arena.used

    def empty(self, rows: int, columns: int) -> Floats:
        return np.empty((rows, columns), np.float32)

    def put(self, values: Array) -> Array:
        return values

    def fetch(self, array: Floats) -> Floats:
        return array

    def adopt(self, tensor: torch.Tensor) -> Array:
        return tensor.contiguous().numpy()

    def linear(
        self,
        matrices: Sequence[Matrix],
        activation: Activation = Activation.IDENTITY,
        *,
        gated: bool = False,
        accumulate: bool = False,
    ) -> HostLinear:
        form = shared_form(matrices, self._weights)
        assert form is not None
        held: Panels | QuantisedPanels
        if form in STORAGE:
            held = pack(matrices, form, self._arena, gated=gated)
        else:
            held = pack_quantised(matrices, form, self._arena, self._kernels, gated=gated)
        return HostLinear(self._kernels, held, activation, gated, accumulate)

    def experts(
        self, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix], activation: Activation
    ) -> HostExperts:
        expanders = [self.linear(pair, activation, gated=True) for pair in zip(gates, ups, strict=True)]
        return HostExperts(expanders, [self.linear([down]) for down in downs])

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Projection:
        kernel = self._kernels.norm
        return lambda out, x: kernel(out, x, weight, bias, epsilon, centered)

    def rotation(self, positions: Ints, frequencies: Floats, scale: float) -> Floats:
        rotation = self.empty(len(positions), 2 * len(frequencies))
        self._kernels.rotation(rotation, positions, frequencies, scale)
        return rotation

    def locate(self, rows: Rows) -> Rows:
        return rows

    def cache_bytes(self, layout: CacheLayout, dtype: str) -> int:
        return host_cache.bytes_per_token(layout, dtype)

    def cache(self, layout: CacheLayout, blocks: int, dtype: str | None = None) -> host_cache.HostCache:
        return host_cache.HostCache(self._kernels, layout, dtype or "float32", blocks)
