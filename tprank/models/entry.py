"""From tokens and their positions to the rows of a stream."""

from tprank.backends.interface import Array
from tprank.batch import Ints
from tprank.layers.embedding import Embedding
from tprank.layers.linear import GatheredLinear
from tprank.layers.norm import build_norm
from tprank.layers.shard import Shard
from tprank.models.spec import EntrySpec
from tprank.weights.matrix import Matrix


class Entry:
    """`tokens` is the spec's table, which a head may share. `words` is a gathered buffer, if the entry widens."""

    def __init__(self, shard: Shard, spec: EntrySpec, tokens: Embedding, words: Array | None = None) -> None:
        self._shard, self.tokens, self._words, self._scale = shard, tokens, words, spec.scale
        self._norm = build_norm(shard, spec.norm) if spec.norm else None
        self._widen = GatheredLinear(shard, spec.widen) if spec.widen else None
        self._learned = self._computed = None
        if isinstance(spec.positions, Matrix):
            self._learned = Embedding(shard, spec.positions)
        elif spec.positions is not None:
            self._columns = shard.deal(spec.positions.shape[1])
            self._computed = shard.backend.put(spec.positions[:, self._columns.of(shard.rank)].copy())

    def __call__(self, x: Array, tokens: Ints, positions: Ints) -> None:
        """`x` is a gathered buffer."""
        words = x if self._words is None else self._words[: len(x)]
        self.tokens.look_up(words, tokens, scale=self._scale, norm=self._norm)
        if self._widen:
            self._widen(x, words)
        if self._learned:
            self._learned.look_up(x, positions, accumulate=True)
        elif self._computed is not None:
            shard = self._shard
            x[:, self._columns.of(shard.rank)] += self._computed[shard.backend.put(positions)]
            shard.collectives.gather(x, self._columns)
