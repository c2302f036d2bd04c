"""From tokens and positions to a native model's first residual."""

from tprank.backends.interface import Buffer
from tprank.batch import Ints
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.norm import build_norm
from tprank.models.spec import InputEmbeddingSpec
from tprank.weights.matrix import Matrix


def embedding_buffers(spec: InputEmbeddingSpec, rows: int) -> BufferRows:
    widths = {"tokens": spec.tokens.inputs}
    if spec.project_in:
        widths["output"] = spec.project_in.outputs
    if isinstance(spec.positions, Matrix):
        widths["positions"] = spec.positions.inputs
    return BufferRows(dict.fromkeys(widths.items(), rows))


class InputEmbedding:
    """`tokens` is the spec's table, which an LM head may share."""

    def __init__(self, ctx: ParallelContext, spec: InputEmbeddingSpec, tokens: VocabParallelEmbedding) -> None:
        self._ctx, self.tokens, self._scale, self._width = ctx, tokens, spec.scale, spec.tokens.inputs
        self._norm = build_norm(ctx.backend, spec.norm) if spec.norm else None
        self._project_in = ColumnParallelLinear(ctx, spec.project_in) if spec.project_in else None
        self._learned = self._computed = None
        if isinstance(spec.positions, Matrix):
            self._learned = VocabParallelEmbedding(ctx, spec.positions)
        elif spec.positions is not None:
            self._computed = ctx.backend.upload(spec.positions)

    def __call__(self, residual: Buffer, tokens: Ints, positions: Ints) -> None:
        backend, gathered, (rows, width) = self._ctx.backend, self._ctx.gathered, residual.shape
        self.tokens.look_up(found := gathered["tokens", self._width][:rows], tokens)
        words = backend.empty(rows, self._width) if self._project_in else residual
        backend.multiply(words, found, self._scale)
        if self._norm:
            self._norm(words, words)
        if self._project_in:
            self._project_in(found := gathered["output", width][:rows], words)
            backend.copy(residual, found)
        if self._learned:
            self._learned.look_up(found := gathered["positions", width][:rows], positions)
            backend.add(residual, residual, found)
        elif self._computed is not None:
            backend.take_rows(found := backend.empty(rows, width), self._computed, positions)
            backend.add(residual, residual, found)
