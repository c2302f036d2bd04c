"""A text encoder: input embeddings and a bidirectional transformer. Rank 0 pools its states."""

from dataclasses import replace

import numpy as np

from tprank.backends.interface import Buffer, CacheLayouts, Caches
from tprank.batch import Batch, Capacity, Ints
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.models.blueprint import Blueprint
from tprank.models.runtime.input_embedding import InputEmbedding, embedding_buffers
from tprank.models.runtime.transformer import (
    BidirectionalTransformer,
    transformer_buffers,
)
from tprank.models.spec import EncoderSpec


def blueprint(spec: EncoderSpec) -> Blueprint:
    tables = [*spec.embedding.tables(), *filter(None, [spec.types])]

    def buffers(capacity: Capacity) -> BufferRows:
        rows = capacity.max_batch_tokens
        return embedding_buffers(spec.embedding, rows) | transformer_buffers(spec.transformer, rows)

    return Blueprint(
        kind="encoder",
        vocab_size=spec.embedding.tokens.outputs,
        max_context=spec.max_context,
        layers=len(spec.transformer.layers),
        matrices=[*tables, *spec.transformer.matrices()],
        read_shares=dict.fromkeys(tables, 0.0),
        fit=_fit,
        buffers=buffers,
        build=lambda ctx: Encoder(ctx, spec),
        has_lm_head=False,
        pools=True,
        adaptable=spec.transformer.adaptable(),
    )


def _fit(capacity: Capacity) -> Capacity:
    """A text can't be chunked, so the longest must fit a step. Every row has an output, and nothing is cached."""
    packed, rows = capacity.max_batch_tokens, max(capacity.max_batch_tokens, capacity.max_context)
    return replace(capacity, max_batch_tokens=rows, max_logit_rows=rows, cache_groups=(), packed_tokens=packed)


class Encoder:
    cache_layouts = CacheLayouts()

    def __init__(self, ctx: ParallelContext, spec: EncoderSpec) -> None:
        self._ctx, self._padding_id, rows = ctx, spec.padding_id, ctx.capacity.max_batch_tokens
        self._embedding = InputEmbedding(ctx, spec.embedding, VocabParallelEmbedding(ctx, spec.embedding.tokens))
        self._types = VocabParallelEmbedding(ctx, spec.types) if spec.types else None
        self._transformer = BidirectionalTransformer(ctx, spec.transformer, rows, rows)
        self.share = self._transformer.share

    def forward(self, batch: Batch, caches: Caches) -> Buffer:
        """The final state of every row [T, width], valid until the next call."""
        return self._ctx.backend.run_texts(batch.starts, lambda: self._encode(batch))

    def _encode(self, batch: Batch) -> Buffer:
        residual = self._transformer.residual[: len(batch.tokens)]
        self._embedding(residual, batch.tokens, self._positions(batch))
        if self._types:
            types = batch.token_types if len(batch.token_types) else np.zeros_like(batch.tokens)
            self._types.look_up(found := self._ctx.gathered["output", residual.shape[1]][: len(types)], types)
            self._ctx.backend.add(residual, residual, found)
        return self._transformer.encode(batch.starts)

    def _positions(self, batch: Batch) -> Ints:
        if self._padding_id is None:
            return batch.positions
        counts = batch.tokens != self._padding_id
        total = counts.cumsum(dtype=np.int32)
        before = np.repeat((total - counts)[batch.starts[:-1]], np.diff(batch.starts))
        positions: Ints = (total - before) * counts + self._padding_id
        return positions
