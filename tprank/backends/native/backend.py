"""The native kernels behind the backend's interface."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tprank.backends.interface import Backend, CacheLayout, Expert, Projection, S, StateLayout, T
from tprank.backends.native.kv_cache import NativeCache, head_record
from tprank.backends.native.linear import NativeGroupedLinear, NativeLinear, NativeRouting
from tprank.backends.native.micro_batches import MicroBatcher
from tprank.backends.native.recorder import Recorder
from tprank.backends.native.states import NativeStates
from tprank.batch import BLOCK_TOKENS, Batch, Draws, Floats, Indices, Ints
from tprank.kernels.interface import PANEL, Activation, Kernels, Router
from tprank.kernels.lora import LayerAdapters, pack_lora
from tprank.parallel.alignment import LINE_FLOATS, aligned
from tprank.settings import Weights
from tprank.weights.formats.interface import WeightFormat, arrange
from tprank.weights.formats.registry import common_format
from tprank.weights.matrix import Matrix
from tprank.weights.memory import Arena

logger = logging.getLogger(__name__)


class NativeBackend(Backend[Floats]):
    """`activations` is what bfloat16 and FP8 weights multiply: "float32" or "bfloat16".

    An encoder's passing keys and values are bfloat16 if `kv_dtype` is, and otherwise float32.
    """

    panel = PANEL
    interleaves_gates = True

    def __init__(self, kernels: Kernels, weights: Weights, activations: str = "float32", kv_dtype: str = "") -> None:
        self.weight_bytes = 0
        self.recorder: Recorder | None = None
        self.micro_batcher: MicroBatcher | None = None
        self._kernels, self._weights, self._arena = kernels, weights, Arena()
        self._rounds = activations == "bfloat16"
        self._passing_dtype = "bfloat16" if kv_dtype == "bfloat16" else "float32"
        self._has_overflowed = False

    def empty(self, rows: int, columns: int, *, precise: bool = False) -> Floats:
        if self.recorder:
            self.recorder.hold(4 * rows * columns)
        return aligned(np.empty(rows * columns + LINE_FLOATS, np.float32))[: rows * columns].reshape(rows, columns)

    def upload(self, values: Floats, *, precise: bool = False) -> Floats:
        return values

    def download(self, x: Floats) -> Floats:
        return x

    def run_step(self, key: Hashable, batch: Batch, step: Callable[[Batch], T]) -> T:
        return self.recorder.run(key, batch, step, self._note_overflow) if self.recorder else step(batch)

    def run_texts(self, starts: Ints, forward: Callable[[], T]) -> T:
        return self.micro_batcher.run(starts, forward) if self.micro_batcher else forward()

    def stage(self, make: Callable[[], S]) -> S:
        return self.recorder.stage(make) if self.recorder else make()

    @property
    def replay_seconds(self) -> float:
        return self.recorder.seconds if self.recorder else 0.0

    def _note_overflow(self) -> None:
        if not self._has_overflowed:
            logger.warning("a key or value is too large for float16, so its logits are NaN: use --kv-dtype bfloat16")
        self._has_overflowed = True

    def _in_numpy(self) -> None:
        """Every operation that computes outside the kernels says so."""
        if self.recorder:
            self.recorder.abandon()
        if self.micro_batcher:
            self.micro_batcher.abandon()

    def copy(self, out: Floats, x: Floats) -> None:
        self._kernels.scale_add(out, x, 1.0, None)

    def add(self, out: Floats, x: Floats, y: Floats) -> None:
        self._kernels.scale_add(out, x, 1.0, y)

    def multiply(self, out: Floats, x: Floats, factor: float) -> None:
        self._kernels.scale_add(out, x, factor, None)

    def gate(self, out: Floats, x: Floats, gates: Floats, activation: Activation = Activation.IDENTITY) -> None:
        self._kernels.gate(out, x, gates, activation)

    def divide(self, out: Floats, x: Floats, row: Floats) -> None:
        self._in_numpy()
        np.divide(x, row, out)

    def take_rows(self, out: Floats, x: Floats, rows: Indices) -> None:
        self._kernels.take_rows(out, x, self.stage(lambda: np.ascontiguousarray(rows, np.int32)))

    def put_rows(self, out: Floats, x: Floats, rows: Indices) -> None:
        self._in_numpy()
        out[rows] = x

    def linear(
        self, matrices: Sequence[Matrix], activation: Activation = Activation.IDENTITY, *, gated: bool = False
    ) -> NativeLinear:
        return self._load([matrices], activation, gated)

    def _load(self, layers: Sequence[Sequence[Matrix]], activation: Activation, gated: bool) -> NativeLinear:
        """Linear layers of one format, in one stack of panels."""
        weight_format = common_format(layers[0], self._weights)
        assert weight_format is not None
        panels = weight_format.pack(arrange(*layers, gated=gated), self._arena, self._kernels)
        self.weight_bytes = self._arena.used
        rounds = self._rounds and not any(matrix.precise for matrix in layers[0])
        return NativeLinear(self._kernels, panels, rounds, activation, gated)

    def grouped_linear(
        self, experts: Sequence[Expert], activation: Activation = Activation.IDENTITY, limit: float = 0.0
    ) -> NativeGroupedLinear:
        by_format: defaultdict[WeightFormat | None, list[int]] = defaultdict(list)
        for index, expert in enumerate(experts):
            by_format[common_format(expert.matrices, self._weights)].append(index)
        stacks, gated = [], len(experts[0].matrices) == 2
        for members in by_format.values():
            columns = np.zeros((len(experts), 2), np.int32)
            for index in members:
                matrices, first = experts[index]
                columns[index] = first, first + matrices[0].outputs
            stacks.append((self._load([experts[index].matrices for index in members], activation, gated), columns))
        return NativeGroupedLinear(stacks, limit)

    def linear_by_head(self, heads: Sequence[Matrix]) -> Projection[Floats]:
        linear = self.grouped_linear([Expert([matrix]) for matrix in heads])
        return lambda out, x: linear.visit(out, x, np.arange(len(x), dtype=np.int32) % len(heads))

    def lora(self, adapters: LayerAdapters, widths: Sequence[int], rounds: bool) -> Callable[..., None]:
        lines, ranks = pack_lora(adapters, "bfloat16" if rounds else "float32")
        held, kernel = (self._arena.copy(lines), ranks, np.array(widths, np.int32)), self._kernels.add_lora
        self.weight_bytes = self._arena.used
        return lambda out, x, *rest: kernel(out, x, *held, *rest)

    def router(self, router: Router, k: int) -> Callable[[Floats], NativeRouting]:
        def route(logits: Floats) -> NativeRouting:
            weights, chosen = self.empty(len(logits), k), np.empty((len(logits), k), np.int32)
            self._kernels.route(weights, chosen, logits, *router)
            return NativeRouting(weights, chosen.reshape(-1))

        return route

    def assign(self, chosen: Floats, weights: Floats, experts: int) -> NativeRouting:
        return NativeRouting(weights, chosen.astype(np.int32).reshape(-1))

    def weighted_sum(self, out: Floats, x: Floats, weights: Floats, y: Floats | None = None) -> None:
        self._kernels.weighted_sum(out, x, weights, y)

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Projection[Floats]:
        kernel = self._kernels.norm
        return lambda out, x: kernel(out, x, weight, bias, epsilon, centered)

    def rotation(self, positions: Ints, frequencies: Floats, scale: float, axes: Ints | None = None) -> Floats:
        return self.stage(lambda: self._rotation(positions, frequencies, scale, axes))

    def _rotation(self, positions: Ints, frequencies: Floats, scale: float, axes: Ints | None = None) -> Floats:
        if axes is not None:
            each_axis = [self._rotation(along, frequencies, scale) for along in positions]
            rotation: Floats = np.choose(np.tile(axes, 2), each_axis)
            return rotation
        rotation = self.empty(len(positions), 2 * len(frequencies))
        self._kernels.rotation(rotation, positions, frequencies, scale)
        return rotation

    def sample(self, out: Floats, logits: Floats, draws: Draws) -> None:
        self._kernels.sample(out[0], logits, draws)

    def cache_bytes(self, layout: CacheLayout, dtype: str) -> int:
        return layout.layers * layout.heads * head_record(layout, dtype).itemsize // BLOCK_TOKENS

    def cache(self, layout: CacheLayout, blocks: int, dtype: str | None = None) -> NativeCache:
        return NativeCache(self._kernels, layout, dtype or self._passing_dtype, blocks, self.stage, self._note_overflow)

    def states(self, layout: StateLayout, slots: int) -> NativeStates:
        return NativeStates(self._kernels, layout, slots)
