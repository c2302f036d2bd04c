"""A native encoder-decoder. A source is encoded once, into keys and values that lie in the decoder's paged cache."""

from dataclasses import replace

import numpy as np

from tprank.backends.attention_metadata import AttentionMetadata
from tprank.backends.interface import Array, Cache
from tprank.batch import Batch, Capacity
from tprank.layers.context import ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.models.blueprint import Blueprint, Buffers, Shapes, named, of_part
from tprank.models.runtime import decoder
from tprank.models.runtime.input_embedding import InputEmbedding
from tprank.models.runtime.transformer import EncoderStack, stack_shapes
from tprank.models.spec import EncoderDecoderSpec


def blueprint(spec: EncoderDecoderSpec) -> Blueprint:
    inner = decoder.blueprint(spec.decoder)
    own = [matrix for matrix in (*spec.entry.tables(), *spec.stack.matrices()) if matrix not in inner.matrices]
    once = [
        matrix for block in spec.decoder.stack.blocks if block.cross for matrix in (block.cross.key, block.cross.value)
    ]

    def gathered(capacity: Capacity) -> Shapes:
        return inner.gathered(capacity) | named("source", stack_shapes(spec.stack, capacity.max_source_tokens))

    return replace(
        inner,
        kind="encoder-decoder",
        blocks=inner.blocks + len(spec.stack.blocks),
        matrices=inner.matrices + own,
        read_shares={**inner.read_shares, **dict.fromkeys(own + once, 0.0)},
        fit=lambda capacity: replace(capacity, max_source_tokens=max(capacity.max_context, capacity.max_batch_tokens)),
        gathered=gathered,
        build=lambda ctx, buffers: EncoderDecoder(ctx, spec, buffers),
    )


class EncoderDecoder:
    def __init__(self, ctx: ParallelContext, spec: EncoderDecoderSpec, gathered: Buffers) -> None:
        self._backend = ctx.backend
        self._encoder = EncoderStack(ctx, spec.stack, of_part("source", gathered), ctx.capacity.max_batch_tokens)
        self._decoder = decoder.Decoder(ctx, spec.decoder, gathered)
        shares_tokens = spec.entry.tokens is spec.decoder.entry.tokens
        tokens = self._decoder.entry.tokens if shares_tokens else VocabParallelEmbedding(ctx, spec.entry.tokens)
        self._entry = InputEmbedding(ctx, spec.entry, tokens)
        self.share, self.cache_layout = self._decoder.share, self._decoder.cache_layout

    def forward(self, batch: Batch, cache: Cache) -> Array:
        if len(batch.source_tokens):
            self._encode(batch, cache)
        return self._decoder.forward(batch, cache)

    def _encode(self, batch: Batch, cache: Cache) -> None:
        starts = np.unique(batch.source_starts)
        rows = AttentionMetadata.whole(starts, batch.source_tables[np.diff(batch.source_starts) > 0])
        self._entry(self._encoder.stream[: len(rows)], batch.source_tokens, rows.positions)
        states, places = self._encoder.run(starts), self._backend.locate(rows)
        for block in self._decoder.stack.blocks:
            assert block.cross
            block.cross.store(states, places, cache)
