"""The decoder stack of every native family: pre-norm blocks over one residual stream.

The stream is a gathered buffer that ranks update in place. That is safe because a gather lies between each norm, in
which every rank reads all of it, and the next layer that adds to it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tprank.batch import Batch, Floats
from tprank.layers.attention import Attention, Rows
from tprank.layers.cache import KvCache
from tprank.layers.embedding import Embedding
from tprank.layers.mlp import Mlp
from tprank.layers.norm import Norm
from tprank.layers.shard import Shard
from tprank.models.spec import BlockSpec, DecoderSpec, Rope


class Block:
    def __init__(self, shard: Shard, spec: BlockSpec, layer: int) -> None:
        self.attention_norm = Norm(shard, spec.attention_norm)
        self.attention = Attention(shard, spec.attention, layer)
        self.mlp_norm = Norm(shard, spec.mlp_norm)
        self.mlp = Mlp(shard, spec.mlp)


def gathered_shapes(spec: DecoderSpec, max_rows: int, max_logit_rows: int) -> list[tuple[int, int]]:
    """The gathered buffers that a Decoder takes: the stream, its rows that want logits, heads, hidden and logits."""
    width, block = spec.embedding.inputs, spec.blocks[0]
    return [
        (max_rows, width),
        (max_logit_rows, width),
        (max_rows, block.attention.query.outputs),
        (max_rows, block.mlp.up.outputs),
        (max_logit_rows, spec.head.outputs),
    ]


class Decoder:
    def __init__(
        self, shard: Shard, spec: DecoderSpec, gathered: Sequence[Floats], progress: Callable[[int, int], None]
    ) -> None:
        self._shard = shard
        self.blocks: list[Block] = []
        for layer, block in enumerate(spec.blocks):
            self.blocks.append(Block(shard, block, layer))
            progress(layer + 1, len(spec.blocks))
        self._norm = Norm(shard, spec.norm)
        self._head = Embedding(shard, spec.head)
        self._embedding = self._head if spec.embedding is spec.head else Embedding(shard, spec.embedding)
        self._positions = spec.positions if isinstance(spec.positions, Rope) else Embedding(shard, spec.positions)

        self._stream, self._wanted, self._heads, self._hidden, self._logits = gathered
        self._normed = np.empty_like(self._stream)
        self._qkv = np.empty((len(self._stream), self.blocks[0].attention.qkv_width), np.float32)
        self._own_columns = shard.deal(spec.embedding.inputs).of(shard.rank)

    def forward(self, batch: Batch, cache: KvCache) -> Floats:
        """The logits [L, vocabulary] of `batch.logit_rows`: whole on rank 0 only, and valid until the next call."""
        count, wanted = len(batch.tokens), batch.logit_rows
        x, normed, qkv = self._stream[:count], self._normed[:count], self._qkv[:count]
        heads, hidden, logits = self._heads[:count], self._hidden[:count], self._logits[: len(wanted)]
        rows = Rows.of(batch)
        rotation = self._embed(x, batch)

        for block in self.blocks:
            block.attention_norm(normed, x)
            block.attention.store(qkv, normed, rows, rotation, cache)
            if block is self.blocks[-1] and len(wanted) < count:
                # The cache is complete, so only the rows that want logits go on.
                if not len(wanted):
                    self._shard.collectives.barrier()  # or the next step could overwrite x under a slower rank
                    return logits
                self._wanted[: len(wanted), self._own_columns] = x[wanted, self._own_columns]
                x, normed, heads, hidden = (whole[: len(wanted)] for whole in (self._wanted, normed, heads, hidden))
                qkv, rows = qkv[wanted], rows[wanted]
            block.attention.attend(x, qkv, rows, cache, heads)
            block.mlp_norm(normed, x)
            block.mlp(x, normed, hidden)

        self._norm(normed, x)
        self._head.score(logits, normed)
        return logits

    def _embed(self, x: Floats, batch: Batch) -> Floats | None:
        """Start the stream. Returns the rows' rotation, if positions are rotary."""
        self._embedding.look_up(x, batch.tokens)
        if isinstance(self._positions, Embedding):
            self._positions.look_up(x, batch.positions, accumulate=True)
            return None
        rope = self._positions
        rotation = np.empty((len(x), 2 * len(rope.frequencies)), np.float32)
        self._shard.kernels.rotation(rotation, batch.positions, rope.frequencies, rope.scale)
        return rotation
