"""A text encoder: embeddings and a bidirectional stack. What becomes of its states is rank 0's affair (readout.py)."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tprank.backends.interface import Array, Cache, CacheLayout
from tprank.batch import Batch, Capacity, Ints
from tprank.layers.context import ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.models.blueprint import Blueprint, Buffers
from tprank.models.runtime.input_embedding import InputEmbedding
from tprank.models.runtime.transformer import EncoderStack, stack_shapes
from tprank.models.spec import InputEmbeddingSpec, StackSpec
from tprank.weights.matrix import Matrix


@dataclass(frozen=True)
class EncoderSpec:
    entry: InputEmbeddingSpec
    types: Matrix | None  # a table, added to the entry's rows by token type
    stack: StackSpec
    max_context: int
    padding_id: int | None = None  # if positions count on from this id and skip its tokens, as RoBERTa's do


def blueprint(spec: EncoderSpec) -> Blueprint:
    tables = [*spec.entry.tables(), *filter(None, [spec.types])]
    return Blueprint(
        "encoder",
        spec.entry.tokens.outputs,
        spec.max_context,
        len(spec.stack.blocks),
        [*tables, *spec.stack.matrices()],
        gathered=lambda capacity: stack_shapes(spec.stack, capacity.max_batch_tokens),
        build=partial(Encoder, spec),
        fit=_fit,
        read_shares=dict.fromkeys(tables, 0.0),
    )


def _fit(capacity: Capacity) -> Capacity:
    """A text can't be chunked, so the longest must fit a step."""
    return replace(capacity, max_batch_tokens=max(capacity.max_batch_tokens, capacity.max_context))


class Encoder:
    cache_layout = CacheLayout(0, 0, 0)

    def __init__(self, spec: EncoderSpec, ctx: ParallelContext, gathered: Buffers) -> None:
        self._ctx, self._padding_id = ctx, spec.padding_id
        self._entry = InputEmbedding(ctx, spec.entry, VocabParallelEmbedding(ctx, spec.entry.tokens))
        self._types = VocabParallelEmbedding(ctx, spec.types) if spec.types else None
        self._stack = EncoderStack(ctx, spec.stack, gathered, ctx.capacity.max_batch_tokens)
        self.share = self._stack.share

    def forward(self, batch: Batch, cache: Cache) -> Array:
        """The final state of every row [T, width], valid until the next call."""
        x = self._stack.stream[: len(batch.tokens)]
        self._entry(x, batch.tokens, self._positions(batch))
        if self._types:
            types = batch.token_types if len(batch.token_types) else np.zeros_like(batch.tokens)
            self._types.look_up(x, types, accumulate=True)
        states = self._stack.run(batch.starts)
        self._ctx.collectives.barrier()  # or the next step could overwrite the stream under a slower rank
        return states

    def _positions(self, batch: Batch) -> Ints:
        if self._padding_id is None:
            return batch.positions
        counts = batch.tokens != self._padding_id
        total = counts.cumsum(dtype=np.int32)
        before = np.repeat((total - counts)[batch.starts[:-1]], np.diff(batch.starts))
        positions: Ints = (total - before) * counts + self._padding_id
        return positions
