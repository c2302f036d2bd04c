"""From log-mel features to a speech model's first residual: two convolutions, each as one matmul."""

import numpy as np

from tprank.backends.interface import Buffer
from tprank.batch import AudioCapacity, Ints
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import Activation
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.linear import ColumnParallelLinear
from tprank.models.spec import AudioEmbeddingSpec


def audio_capacity(spec: AudioEmbeddingSpec) -> AudioCapacity:
    return AudioCapacity(mels=spec.first.inputs // 3, frames=2 * spec.positions.shape[0])


def audio_buffers(spec: AudioEmbeddingSpec, rows: int) -> BufferRows:
    return BufferRows({("convolved", spec.first.outputs): 2 * rows})


class AudioEmbedding:
    def __init__(self, ctx: ParallelContext, spec: AudioEmbeddingSpec, rows: int) -> None:
        self._ctx, self._window, width = ctx, audio_capacity(spec), spec.first.outputs
        self._first = ColumnParallelLinear(ctx, spec.first, Activation.GELU)
        self._second = ColumnParallelLinear(ctx, spec.second, Activation.GELU)
        self._positions = ctx.backend.upload(widen(spec.positions.read()))
        self._zeros = ctx.backend.upload(np.zeros((1, width), np.float32))
        self._neighbours = ctx.backend.empty(rows, 3 * width)

    def __call__(self, residual: Buffer, values: Ints, positions: Ints) -> None:
        """`values` are the bits of whole windows' features, and `positions` has each row's place in its window."""
        backend, gathered, (rows, width) = self._ctx.backend, self._ctx.gathered, residual.shape
        features = values.view(np.float32).reshape(-1, self._window.frames, self._window.mels)
        padded = np.pad(features, [(0, 0), (1, 1), (0, 0)])
        frames = np.concatenate([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], axis=2).reshape(2 * rows, -1)
        self._first(convolved := gathered["convolved", width][: 2 * rows], backend.upload(frames))

        neighbours, centres = self._neighbours[:rows], 2 * np.arange(rows, dtype=np.int32)
        for part, taken in enumerate([np.maximum(centres - 1, 0), centres, centres + 1]):
            backend.take_rows(neighbours[:, part * width : (part + 1) * width], convolved, taken)
        firsts = np.flatnonzero(positions == 0).tolist()
        for first in firsts:
            backend.copy(neighbours[first : first + 1, :width], self._zeros)
        self._second(output := gathered["output", width][:rows], neighbours)
        for first in firsts:
            window = slice(first, first + len(self._positions))
            backend.add(residual[window], output[window], self._positions)
