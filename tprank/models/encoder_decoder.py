"""A native encoder-decoder. A source is encoded once, into keys and values that lie in the decoder's paged cache."""

from dataclasses import replace

import numpy as np

from tprank.backends.interface import Array, Cache
from tprank.backends.rows import Rows
from tprank.batch import Batch, Capacity
from tprank.layers.embedding import Embedding
from tprank.layers.shard import Shard
from tprank.models import decoder
from tprank.models.blueprint import Blueprint, Buffers, Shapes, named, of_part
from tprank.models.entry import Entry
from tprank.models.spec import EncoderDecoderSpec
from tprank.models.stack import EncoderStack, stack_shapes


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
        build=lambda shard, buffers: EncoderDecoder(shard, spec, buffers),
    )


class EncoderDecoder:
    def __init__(self, shard: Shard, spec: EncoderDecoderSpec, gathered: Buffers) -> None:
        self._backend = shard.backend
        self._encoder = EncoderStack(shard, spec.stack, of_part("source", gathered), shard.capacity.max_batch_tokens)
        self._decoder = decoder.Decoder(shard, spec.decoder, gathered)
        shares_tokens = spec.entry.tokens is spec.decoder.entry.tokens
        tokens = self._decoder.entry.tokens if shares_tokens else Embedding(shard, spec.entry.tokens)
        self._entry = Entry(shard, spec.entry, tokens)
        self.share, self.cache_layout = self._decoder.share, self._decoder.cache_layout

    def forward(self, batch: Batch, cache: Cache) -> Array:
        if len(batch.source_tokens):
            self._encode(batch, cache)
        return self._decoder.forward(batch, cache)

    def _encode(self, batch: Batch, cache: Cache) -> None:
        starts = np.unique(batch.source_starts)
        rows = Rows.whole(starts, batch.source_tables[np.diff(batch.source_starts) > 0])
        self._entry(self._encoder.stream[: len(rows)], batch.source_tokens, rows.positions)
        states, places = self._encoder.run(starts), self._backend.locate(rows)
        for block in self._decoder.stack.blocks:
            assert block.cross
            block.cross.store(states, places, cache)
