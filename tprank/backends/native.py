"""The native backend."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tprank.backends.attention_metadata import AttentionMetadata
from tprank.backends.interface import Array, AttentionParams, CacheLayout, Projection
from tprank.batch import BLOCK_TOKENS, Floats, Ints
from tprank.kernels.interface import PANEL, STORAGE, Activation, Kernels, panels_for
from tprank.settings import Weights
from tprank.weights.forms import shared_form
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena, reserve
from tprank.weights.panels import Panels, pack
from tprank.weights.quantised import QuantisedPanels, pack_quantised

logger = logging.getLogger(__name__)


def bytes_per_token(layout: CacheLayout, dtype: str) -> int:
    return layout.layers * layout.heads * (layout.dim + panels_for(layout.dim) * PANEL) * STORAGE[dtype].itemsize


class NativeCache:
    """A block takes memory once it is written."""

    def __init__(self, kernels: Kernels, layout: CacheLayout, dtype: str, blocks: int) -> None:
        storage = STORAGE[dtype]
        pages = ((layout.dim, BLOCK_TOKENS), (BLOCK_TOKENS, panels_for(layout.dim) * PANEL))
        self._keys, self._values = (
            reserve(math.prod(shape) * storage.itemsize, huge_pages=False).view(storage).reshape(shape)
            for shape in [(layout.layers, layout.heads, blocks, *page) for page in pages]
        )
        self._layers = list(zip(self._keys, self._values, strict=True))
        self._kernels = kernels
        self._overflowed = False

    def store(self, layer: int, qkv: Floats, rotation: Floats | None, places: AttentionMetadata) -> None:
        keys, values = self._layers[layer]
        if self._kernels.rotate_and_store(qkv, rotation, places.slots, keys, values) and not self._overflowed:
            logger.warning("a key or value is too large for float16, so its logits are NaN: use --kv-dtype bfloat16")
            self._overflowed = True

    def attend(
        self, layer: int, out: Floats, queries: Floats, places: AttentionMetadata, params: AttentionParams
    ) -> None:
        keys, values = self._layers[layer]
        shifts = None
        if params.bias is not None:
            shifts = np.zeros_like(places.positions) if params.origin is None else params.origin - places.positions
        self._kernels.attend(
            *(out, queries, keys, values, places.reach, places.sequences, places.tables),
            *(params.group, params.offset, params.scale, params.window, params.softcap, params.bias, shifts),
        )

    def copy_blocks(self, copies: Ints) -> None:
        for source, destination in copies.tolist():
            self._keys[:, :, destination] = self._keys[:, :, source]
            self._values[:, :, destination] = self._values[:, :, source]


@dataclass(frozen=True)
class Visits:
    """Every visit of a row to an expert, ordered by expert."""

    rows: NDArray[np.intp]  # [T * k]
    runs: list[tuple[int, slice]]  # each visited expert, and its visits
    of_row: NDArray[np.intp]  # [T, k]: a row's visits
    weights: Floats  # [T, k]


class NativeExperts:
    def __init__(self, expanders: Sequence[Projection], contractors: Sequence[Projection]) -> None:
        self._expanders = expanders
        self._contractors = contractors

    def route(self, scores: Floats, k: int, normalise: bool) -> Visits:
        chosen = np.sort(np.argsort(-scores, axis=1, kind="stable")[:, :k], axis=1)
        with np.errstate(invalid="ignore"):  # a row that overflowed stays NaN
            odds = np.exp(scores.astype(np.float64) - scores.max(axis=1, keepdims=True))
        picked = np.take_along_axis(odds, chosen, axis=1)
        totals = (picked if normalise else odds).cumsum(axis=1)[:, -1:]  # unlike sum, always in one order
        return self.assign(chosen, (picked / totals).astype(np.float32))

    def assign(self, chosen: NDArray[np.intp], weights: Floats) -> Visits:
        k = chosen.shape[1]
        order = np.argsort(chosen.ravel(), kind="stable")
        counts = np.bincount(chosen.ravel())
        runs = [
            (expert, slice(stop - count, stop))
            for expert, (count, stop) in enumerate(zip(counts.tolist(), counts.cumsum().tolist(), strict=True))
            if count
        ]
        return Visits(order // k, runs, np.argsort(order).reshape(-1, k), weights)

    def expand(self, hidden: Floats, x: Floats, routing: Visits) -> None:
        visitors = x[routing.rows]
        for expert, visits in routing.runs:
            self._expanders[expert](hidden[visits], visitors[visits])

    def contract(self, out: Floats, hidden: Floats, routing: Visits) -> None:
        results = np.empty((len(hidden), out.shape[1]), np.float32)
        for expert, visits in routing.runs:
            self._contractors[expert](results[visits], hidden[visits])
        total = np.zeros_like(out)
        for visits_now, weights in zip(routing.of_row.T, routing.weights.T, strict=True):
            total += results[visits_now] * weights[:, None]
        out += total


class NativeLinear:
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


class NativeBackend:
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
    ) -> NativeLinear:
        form = shared_form(matrices, self._weights)
        assert form is not None
        held: Panels | QuantisedPanels
        if form in STORAGE:
            held = pack(matrices, form, self._arena, gated=gated)
        else:
            held = pack_quantised(matrices, form, self._arena, self._kernels, gated=gated)
        return NativeLinear(self._kernels, held, activation, gated, accumulate)

    def experts(
        self, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix], activation: Activation
    ) -> NativeExperts:
        expanders = [self.linear(pair, activation, gated=True) for pair in zip(gates, ups, strict=True)]
        return NativeExperts(expanders, [self.linear([down]) for down in downs])

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Projection:
        kernel = self._kernels.norm
        return lambda out, x: kernel(out, x, weight, bias, epsilon, centered)

    def rotation(self, positions: Ints, frequencies: Floats, scale: float) -> Floats:
        rotation = self.empty(len(positions), 2 * len(frequencies))
        self._kernels.rotation(rotation, positions, frequencies, scale)
        return rotation

    def locate(self, rows: AttentionMetadata) -> AttentionMetadata:
        return rows

    def cache_bytes(self, layout: CacheLayout, dtype: str) -> int:
        return bytes_per_token(layout, dtype)

    def cache(self, layout: CacheLayout, blocks: int, dtype: str | None = None) -> NativeCache:
        return NativeCache(self._kernels, layout, dtype or "float32", blocks)
