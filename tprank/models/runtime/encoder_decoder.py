"""A native encoder-decoder. A source is encoded once, into keys and values that lie in the decoder's paged cache."""

from dataclasses import replace

import numpy as np

from tprank.backends.interface import AttentionMetadata, Buffer, Caches, KVCache
from tprank.batch import BLOCK_TOKENS, Batch, Capacity, Ints
from tprank.layers.attention import CrossAttention, CrossAttentionSpec
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.models.blueprint import Blueprint
from tprank.models.runtime import decoder
from tprank.models.runtime.audio_embedding import AudioEmbedding, audio_buffers, audio_capacity
from tprank.models.runtime.input_embedding import InputEmbedding, embedding_buffers
from tprank.models.runtime.transformer import (
    BidirectionalTransformer,
    transformer_buffers,
)
from tprank.models.spec import AudioEmbeddingSpec, EncoderDecoderSpec


def blueprint(spec: EncoderDecoderSpec) -> Blueprint:
    inner = decoder.blueprint(spec.decoder)
    encoder = [*spec.embedding.tables(), *spec.transformer.matrices()]
    own = [matrix for matrix in encoder if matrix not in inner.matrices]
    crosses = spec.decoder.transformer.mixers(CrossAttentionSpec)
    once = [matrix for cross in crosses for matrix in (cross.key, cross.value)]

    def fit(capacity: Capacity) -> Capacity:
        audio = audio_capacity(spec.embedding) if isinstance(spec.embedding, AudioEmbeddingSpec) else None
        longest = audio.positions if audio else capacity.max_context
        return replace(inner.fit(capacity), max_source_tokens=max(longest, capacity.max_batch_tokens), audio=audio)

    def buffers(capacity: Capacity) -> BufferRows:
        rows = capacity.max_source_tokens
        if isinstance(spec.embedding, AudioEmbeddingSpec):
            embedding = audio_buffers(spec.embedding, rows)
        else:
            embedding = embedding_buffers(spec.embedding, rows)
        return inner.buffers(capacity) | embedding | transformer_buffers(spec.transformer, rows)

    return replace(
        inner,
        kind="encoder-decoder",
        layers=inner.layers + len(spec.transformer.layers),
        matrices=inner.matrices + own,
        read_shares={**inner.read_shares, **dict.fromkeys(own + once, 0.0)},
        fit=fit,
        buffers=buffers,
        build=lambda ctx: EncoderDecoder(ctx, spec),
        staging=None,
        adaptable=[*inner.adaptable, *spec.transformer.adaptable()],
    )


class EncoderDecoder:
    def __init__(self, ctx: ParallelContext, spec: EncoderDecoderSpec) -> None:
        rows, most_sources = ctx.capacity.max_source_tokens, ctx.capacity.max_batch_tokens
        self._encoder = BidirectionalTransformer(ctx, spec.transformer, rows, most_sources)
        self._decoder = decoder.Decoder(ctx, spec.decoder)
        self._embedding: InputEmbedding | AudioEmbedding
        if isinstance(spec.embedding, AudioEmbeddingSpec):
            self._embedding = AudioEmbedding(ctx, spec.embedding, rows)
        else:
            is_tied = spec.embedding.tokens is spec.decoder.embedding.tokens
            tokens = self._decoder.embedding.tokens if is_tied else VocabParallelEmbedding(ctx, spec.embedding.tokens)
            self._embedding = InputEmbedding(ctx, spec.embedding, tokens)
        self._audio = ctx.capacity.audio
        mixers = (branch.mixer for layer in self._decoder.transformer.layers for branch in layer.branches)
        self._cross_attentions = [mixer for mixer in mixers if isinstance(mixer, CrossAttention)]
        self._adapters = ctx.adapters
        self.share, self.cache_layouts = self._decoder.share, self._decoder.cache_layouts

    def forward(self, batch: Batch, caches: Caches) -> Buffer:
        if len(batch.encoder_shapes):
            shapes = batch.encoder_shapes
            lengths = np.full(len(shapes), self._audio.positions, np.int32) if self._audio else shapes[:, -1]
            self._adapters.select(_adapters_of_sources(batch, lengths))
            self._encode(batch, lengths, caches.kv[0])
            self._adapters.select(batch.adapters)
        return self._decoder.forward(batch, caches)

    def _encode(self, batch: Batch, lengths: Ints, cache: KVCache) -> None:
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        rows = replace(AttentionMetadata.bidirectional(starts), slot_mapping=batch.encoder_slots)  # only to store by
        self._embedding(self._encoder.residual[: len(rows)], batch.encoder_values, rows.positions)
        states, view = self._encoder.encode(starts), cache.view(rows)
        for attention in self._cross_attentions:
            attention.store_source(states, view)


def _adapters_of_sources(batch: Batch, lengths: Ints) -> Ints:
    """The adapter of each row that is encoded: that of a sequence which holds the block where its source begins."""
    if not len(batch.adapters):
        return batch.adapters
    first_blocks = batch.encoder_slots[lengths.cumsum() - lengths] // BLOCK_TOKENS
    sequences = (first_blocks[:, None] == batch.source_tables[:, 0]).argmax(1)
    return np.repeat(batch.adapters[batch.starts[sequences]], lengths)
