"""From tokens and their positions to the rows of a stream."""

from tprank.backends.interface import Array
from tprank.batch import Ints
from tprank.layers.context import ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.norm import build_norm
from tprank.models.spec import InputEmbeddingSpec
from tprank.weights.matrix import Matrix


class InputEmbedding:
    """`tokens` is the spec's table, which a head may share. `words` is a gathered buffer, if the entry widens."""

    def __init__(
        self, ctx: ParallelContext, spec: InputEmbeddingSpec, tokens: VocabParallelEmbedding, words: Array | None = None
    ) -> None:
        self._ctx, self.tokens, self._words, self._scale = ctx, tokens, words, spec.scale
        self._norm = build_norm(ctx, spec.norm) if spec.norm else None
        self._widen = ColumnParallelLinear(ctx, spec.widen) if spec.widen else None
        self._learned = self._computed = None
        if isinstance(spec.positions, Matrix):
            self._learned = VocabParallelEmbedding(ctx, spec.positions)
        elif spec.positions is not None:
            self._columns = ctx.partition(spec.positions.shape[1])
            self._computed = ctx.backend.put(spec.positions[:, self._columns.of(ctx.rank)].copy())

    def __call__(self, x: Array, tokens: Ints, positions: Ints) -> None:
        """`x` is a gathered buffer."""
        words = x if self._words is None else self._words[: len(x)]
        self.tokens.look_up(words, tokens, scale=self._scale, norm=self._norm)
        if self._widen:
            self._widen(x, words)
        if self._learned:
            self._learned.look_up(x, positions, accumulate=True)
        elif self._computed is not None:
            ctx = self._ctx
            x[:, self._columns.of(ctx.rank)] += self._computed[ctx.backend.put(positions)]
            ctx.collectives.gather(x, self._columns)
