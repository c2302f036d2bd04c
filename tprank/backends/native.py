"""The backend of the native kernels: NumPy arrays of float32, and weights packed in panels."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from tprank.backends.interface import (
    AttentionMetadata,
    AttentionParams,
    Backend,
    CacheLayout,
    CacheView,
    Experts,
    KVCache,
    Linear,
    Projection,
    Routing,
)
from tprank.batch import BLOCK_TOKENS, Floats, Indices, Ints
from tprank.kernels.interface import PANEL, STORAGE, Activation, Kernels, panels_for
from tprank.settings import Weights
from tprank.weights.formats.interface import Panels
from tprank.weights.formats.registry import common_format
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena, reserve

if TYPE_CHECKING:
    from tprank.kernels._native import Program

logger = logging.getLogger(__name__)

MOST_RECORDINGS = 16


class NativeLinear(Linear[Floats]):
    def __init__(self, kernels: Kernels, panels: Panels, rounds: bool, activation: Activation, gated: bool) -> None:
        self._matmul, weights = panels.kernel(kernels, rounds)
        self._arguments = (*weights, activation, gated)
        self.rounding = panels.rounding(rounds)
        self._look_up, self._table = kernels.look_up, panels.table()

    def __call__(self, out: Floats, x: Floats) -> None:
        self._matmul(out, x, *self._arguments)

    def look_up(self, out: Floats, ids: Ints, entries: slice) -> None:
        self._look_up(out, ids, *self._table, entries.start, entries.stop - entries.start)


class NativeCache(KVCache[Floats]):
    """One rank's part of the paged KV cache. A block takes memory once it is written."""

    def __init__(self, kernels: Kernels, layout: CacheLayout, dtype: str, blocks: int) -> None:
        storage = STORAGE[dtype]
        pages = ((layout.dim, BLOCK_TOKENS), (BLOCK_TOKENS, panels_for(layout.dim) * PANEL))
        self._keys, self._values = (
            reserve(math.prod(shape) * storage.itemsize, huge_pages=False).view(storage).reshape(shape)
            for shape in [(layout.layers, layout.heads, blocks, *page) for page in pages]
        )
        self.layers = list(zip(self._keys, self._values, strict=True))
        self.kernels = kernels
        self._has_overflowed = False

    def note_overflow(self) -> None:
        if not self._has_overflowed:
            logger.warning("a key or value is too large for float16, so its logits are NaN: use --kv-dtype bfloat16")
        self._has_overflowed = True

    def view(self, metadata: AttentionMetadata) -> "NativeCacheView":
        return NativeCacheView(self, metadata)

    def copy_blocks(self, copies: Ints) -> None:
        for source, destination in copies.tolist():
            self._keys[:, :, destination] = self._keys[:, :, source]
            self._values[:, :, destination] = self._values[:, :, source]


@dataclass
class NativeCacheView(CacheView[Floats]):
    cache: NativeCache
    metadata: AttentionMetadata
    _shifts: dict[int | None, Ints] = field(default_factory=dict)  # of the rows' biases, by origin

    def detach(self) -> None:
        """Take copies of the metadata's arrays, which `move_to` may then overwrite."""
        positions, reach, sequences, slots, tables = (array.copy() for array in self.metadata.arrays)
        self.metadata = AttentionMetadata(positions, reach, sequences, slots, tables, self.metadata.window)

    def move_to(self, metadata: AttentionMetadata) -> None:
        """Show other rows, in the very arrays that kernels were given before."""
        for mine, new in zip(self.metadata.arrays, metadata.arrays, strict=True):
            mine[:] = new
        for origin, shifts in self._shifts.items():
            shifts[:] = self._shifts_from(origin)

    def store(self, layer: int, qkv: Floats, rotation: Floats | None) -> None:
        if self.cache.kernels.rotate_and_store(qkv, rotation, self.metadata.slot_mapping, *self.cache.layers[layer]):
            self.cache.note_overflow()

    def _shifts_from(self, origin: int | None) -> Ints:
        return np.zeros_like(self.metadata.positions) if origin is None else origin - self.metadata.positions

    def attend(self, layer: int, out: Floats, queries: Floats, params: AttentionParams[Floats]) -> None:
        rows, shifts = self.metadata, None
        if params.bias is not None:
            shifts = self._shifts.setdefault(params.origin, self._shifts_from(params.origin))
        self.cache.kernels.attend(
            *(out, queries, *self.cache.layers[layer], rows.reach, rows.sequences, rows.block_tables),
            *(params.group, params.offset, params.scale, params.window, params.softcap, params.bias, shifts),
        )


class Recorder:
    """Records a forward's kernel calls and barriers once for each shape, and replays them in C.

    `on_progress` gets the seconds waited at barriers, every few milliseconds. Only ranks that gather by the native
    barrier can use a recorder.
    """

    def __init__(self, on_progress: Callable[[float], None]) -> None:
        from tprank.kernels import _native

        self._native, self._on_progress = _native, on_progress
        self._recordings: dict[Hashable, tuple[Program, list[NativeCacheView], Sequence[Floats]]] = {}

    def abandon(self) -> None:
        """Drop the recording under way, since NumPy has computed something that it would lack."""
        self._native.stop_recording()

    def repeat(
        self, key: Hashable, views: list[NativeCacheView], rotations: Sequence[Floats], run: Callable[[], None]
    ) -> None:
        key = key, *((len(view.metadata), view.metadata.block_tables.shape) for view in views)
        if key in self._recordings:
            self._replay(*self._recordings[key], views, rotations)
            return
        for view in views:
            view.detach()
        self._native.start_recording()
        try:
            run()
        finally:
            program = self._native.stop_recording()
        if program is not None:
            self._recordings[key] = program, views, rotations
            if len(self._recordings) > MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]

    def _replay(
        self,
        program: "Program",
        own_views: list[NativeCacheView],
        own_rotations: Sequence[Floats],
        views: list[NativeCacheView],
        rotations: Sequence[Floats],
    ) -> None:
        for own, view in zip(own_views, views, strict=True):
            own.move_to(view.metadata)
        for recorded, rotation in zip(own_rotations, rotations, strict=True):
            recorded[:] = rotation
        left: int | None = 0
        while left is not None:
            left, waited, overflowed = self._native.replay(program, left)
            self._on_progress(waited)
            if overflowed:
                views[0].cache.note_overflow()


@dataclass
class NativeExperts(Experts[Floats]):
    in_numpy: Callable[[], None]
    gate_ups: Sequence[NativeLinear]
    downs: Sequence[NativeLinear]

    def __post_init__(self) -> None:
        roundings = {down.rounding for down in self.downs}
        self.rounding = roundings.pop() if len(roundings) == 1 else None

    def route(self, scores: Floats, k: int, normalise: bool) -> "NativeRouting":
        chosen = np.sort(np.argsort(-scores, axis=1, kind="stable")[:, :k], axis=1)
        with np.errstate(invalid="ignore"):  # a row that overflowed stays NaN
            odds = np.exp(scores.astype(np.float64) - scores.max(axis=1, keepdims=True))
        picked = np.take_along_axis(odds, chosen, axis=1)
        totals = (picked if normalise else odds).cumsum(axis=1)[:, -1:]  # unlike sum, always in one order
        return NativeRouting(self, chosen, (picked / totals).astype(np.float32))

    def assign(self, chosen: Floats, weights: Floats) -> "NativeRouting":
        return NativeRouting(self, chosen.astype(np.intp, copy=False), weights)


class NativeRouting(Routing[Floats]):
    """Each expert multiplies the rows that chose it. A row's experts are added in one order, whatever the batch."""

    def __init__(self, experts: NativeExperts, chosen: Indices, weights: Floats) -> None:
        experts.in_numpy()
        k = chosen.shape[1]
        order, counts = np.argsort(chosen.ravel(), kind="stable"), np.bincount(chosen.ravel())
        self._experts, self._weights = experts, weights
        self._rows = order // k  # [T * k]: the row of each visit, ordered by expert
        self._visits = np.argsort(order).reshape(-1, k)  # [T, k]: the visits of each row
        self._runs = [
            (expert, slice(stop - count, stop))
            for expert, (count, stop) in enumerate(zip(counts.tolist(), counts.cumsum().tolist(), strict=True))
            if count
        ]

    def gate_up(self, hidden: Floats, x: Floats) -> None:
        visitors = x[self._rows]
        for expert, visits in self._runs:
            self._experts.gate_ups[expert](hidden[visits], visitors[visits])

    def down(self, out: Floats, hidden: Floats) -> None:
        results = np.empty((len(hidden), out.shape[1]), np.float32)
        for expert, visits in self._runs:
            self._experts.downs[expert](results[visits], hidden[visits])
        out.fill(0)
        for nth_visits, weights in zip(self._visits.T, self._weights.T, strict=True):
            out += results[nth_visits] * weights[:, None]


class NativeBackend(Backend[Floats]):
    """`activations` is what bfloat16 weights multiply: "float32" or "bfloat16"."""

    device = torch.device("cpu")

    def __init__(self, kernels: Kernels, weights: Weights, activations: str = "float32") -> None:
        self.weight_bytes = 0
        self.recorder: Recorder | None = None
        self._kernels, self._weights, self._arena = kernels, weights, Arena()
        self._rounds = activations == "bfloat16"

    def empty(self, rows: int, columns: int) -> Floats:
        return np.empty((rows, columns), np.float32)

    def upload(self, values: Floats) -> Floats:
        return values

    def download(self, x: Floats) -> Floats:
        return x

    def from_torch(self, tensor: torch.Tensor) -> Floats:
        return tensor.contiguous().numpy()

    def to_torch(self, x: Floats) -> torch.Tensor:
        return torch.from_numpy(x)

    def repeat(
        self, key: Hashable, views: Sequence[CacheView[Floats]], rotations: Sequence[Floats], run: Callable[[], None]
    ) -> None:
        if self.recorder:
            self.recorder.repeat(key, cast(list[NativeCacheView], views), rotations, run)
        else:
            run()

    def _in_numpy(self) -> None:
        """Every operation that computes outside the kernels says so."""
        if self.recorder:
            self.recorder.abandon()

    def copy(self, out: Floats, x: Floats) -> None:
        self._kernels.scale_add(out, x, 1.0, None)

    def add(self, out: Floats, x: Floats, y: Floats) -> None:
        self._kernels.scale_add(out, x, 1.0, y)

    def multiply(self, out: Floats, x: Floats, y: Floats | float) -> None:
        if isinstance(y, np.ndarray):
            self._in_numpy()
            np.multiply(x, y, out)
        else:
            self._kernels.scale_add(out, x, y, None)

    def divide(self, out: Floats, x: Floats, row: Floats) -> None:
        self._in_numpy()
        np.divide(x, row, out)

    def take_rows(self, out: Floats, x: Floats, rows: Indices) -> None:
        self._in_numpy()
        out[:] = x[rows]

    def put_rows(self, out: Floats, x: Floats, rows: Indices) -> None:
        self._in_numpy()
        out[rows] = x

    def linear(
        self, matrices: Sequence[Matrix], activation: Activation = Activation.IDENTITY, *, gated: bool = False
    ) -> NativeLinear:
        weight_format = common_format(matrices, self._weights)
        assert weight_format is not None
        panels = weight_format.pack(matrices, self._arena, self._kernels, gated=gated)
        self.weight_bytes = self._arena.used
        rounds = self._rounds and not any(matrix.precise for matrix in matrices)
        return NativeLinear(self._kernels, panels, rounds, activation, gated)

    def experts(
        self, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix], activation: Activation
    ) -> NativeExperts:
        gate_ups = [self.linear(pair, activation, gated=True) for pair in zip(gates, ups, strict=True)]
        return NativeExperts(self._in_numpy, gate_ups, [self.linear([down]) for down in downs])

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Projection[Floats]:
        kernel = self._kernels.norm
        return lambda out, x: kernel(out, x, weight, bias, epsilon, centered)

    def rotation(self, positions: Ints, frequencies: Floats, scale: float) -> Floats:
        rotation = self.empty(len(positions), 2 * len(frequencies))
        self._kernels.rotation(rotation, positions, frequencies, scale)
        return rotation

    def cache_bytes(self, layout: CacheLayout, dtype: str) -> int:
        return layout.layers * layout.heads * (layout.dim + panels_for(layout.dim) * PANEL) * STORAGE[dtype].itemsize

    def cache(self, layout: CacheLayout, blocks: int, dtype: str | None = None) -> NativeCache:
        return NativeCache(self._kernels, layout, dtype or "float32", blocks)
