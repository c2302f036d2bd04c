"""A text encoder: embeddings and a bidirectional stack. What becomes of its states is rank 0's affair (readout.py)."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tprank.backends.interface import Array, Cache, CacheLayout
from tprank.batch import Batch, Capacity, Ints
from tprank.layers.embedding import Embedding
from tprank.layers.shard import Shard
from tprank.models.blueprint import Blueprint, Buffers
from tprank.models.entry import Entry
from tprank.models.spec import EntrySpec, StackSpec
from tprank.models.stack import EncoderStack, stack_shapes
from tprank.weights.matrix import Matrix


@dataclass(frozen=True)
class EncoderSpec:
    entry: EntrySpec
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

    def __init__(self, spec: EncoderSpec, shard: Shard, gathered: Buffers) -> None:
        self._shard, self._padding_id = shard, spec.padding_id
        self._entry = Entry(shard, spec.entry, Embedding(shard, spec.entry.tokens))
        self._types = Embedding(shard, spec.types) if spec.types else None
        self._stack = EncoderStack(shard, spec.stack, gathered, shard.capacity.max_batch_tokens)
        self.share = self._stack.share

    def forward(self, batch: Batch, cache: Cache) -> Array:
        """The final state of every row [T, width], valid until the next call."""
        x = self._stack.stream[: len(batch.tokens)]
        self._entry(x, batch.tokens, self._positions(batch))
        if self._types:
            types = batch.token_types if len(batch.token_types) else np.zeros_like(batch.tokens)
            self._types.look_up(x, types, accumulate=True)
        states = self._stack.run(batch.starts)
        self._shard.collectives.barrier()  # or the next step could overwrite the stream under a slower rank
        return states

    def _positions(self, batch: Batch) -> Ints:
        if self._padding_id is None:
            return batch.positions
        counts = batch.tokens != self._padding_id
        total = counts.cumsum(dtype=np.int32)
        before = np.repeat((total - counts)[batch.starts[:-1]], np.diff(batch.starts))
        positions: Ints = (total - before) * counts + self._padding_id
        return positions
