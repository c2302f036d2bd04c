"""A native decoder: an entry, a causal stack and a head."""

from dataclasses import replace

from tprank.backends.interface import Array, Cache
from tprank.backends.rows import Rows
from tprank.batch import Batch, Capacity
from tprank.layers.embedding import Embedding
from tprank.layers.linear import GatheredLinear
from tprank.layers.shard import Shard
from tprank.models.blueprint import Blueprint, Buffers, Shapes
from tprank.models.entry import Entry
from tprank.models.spec import DecoderSpec
from tprank.models.stack import Stack, stack_shapes


def blueprint(spec: DecoderSpec) -> Blueprint:
    read_shares = {table: 0.0 for table in spec.entry.tables() if table is not spec.head}
    for mixture in spec.stack.mixtures:
        experts = [*mixture.gates, *mixture.ups, *mixture.downs]
        read_shares |= dict.fromkeys(experts, mixture.active / len(mixture.ups))
    return Blueprint(
        kind="decoder",
        vocab_size=spec.head.outputs,
        max_context=spec.max_context,
        stretches_to=spec.stretches_to,
        blocks=len(spec.stack.blocks),
        matrices=spec.matrices(),
        read_shares=read_shares,
        replicated=frozenset(mixture.router for mixture in spec.stack.mixtures),
        gathered=lambda capacity: _shapes(spec, capacity),
        build=lambda shard, gathered: Decoder(shard, spec, gathered),
    )


def _shapes(spec: DecoderSpec, capacity: Capacity) -> Shapes:
    shapes = stack_shapes(spec.stack, capacity.max_batch_tokens, capacity.max_logit_rows)
    shapes["logits"] = (capacity.max_logit_rows, spec.head.outputs)
    if spec.narrow:
        shapes["words"] = (capacity.max_batch_tokens, spec.head.inputs)
    return shapes


class Decoder:
    def __init__(self, shard: Shard, spec: DecoderSpec, gathered: Buffers) -> None:
        self._shard = shard
        stack = spec.stack
        if spec.softcap and stack.norm:  # the head takes the tanh, and the norm divides for it
            stack = replace(stack, norm=replace(stack.norm, scale=stack.norm.scale / spec.softcap))
        self.stack = Stack(shard, stack, gathered)
        self.share, self.cache_layout = self.stack.share, self.stack.cache_layout
        self._narrow = GatheredLinear(shard, spec.narrow) if spec.narrow else None
        self._head = Embedding(shard, spec.head, spec.softcap or 0.0)
        tokens = self._head if spec.entry.tokens is spec.head else Embedding(shard, spec.entry.tokens)
        self.entry = Entry(shard, spec.entry, tokens, gathered.get("words"))
        self._gathered = gathered

    def forward(self, batch: Batch, cache: Cache) -> Array:
        self.entry(self.stack.stream[: len(batch.tokens)], batch.tokens, batch.positions)
        return self.finish(batch, cache)

    def finish(self, batch: Batch, cache: Cache) -> Array:
        """From the stream that the entry filled to the logits."""
        rows = Rows.causal(batch.positions, batch.starts, batch.block_tables)
        source = rows.seeing(batch.source_tables, batch.source_lengths) if len(batch.source_lengths) else None
        x = self.stack.run(rows, cache, batch.logit_rows, source)
        logits = self._gathered["logits"][: len(x)]
        if not len(x):
            self._shard.collectives.barrier()  # or the next step could fill the stream under a slower rank
            return logits
        if self._narrow:
            words = self._gathered["words"][: len(x)]
            self._narrow(words, x)
            x = words
        self._head.score(logits, x)
        return logits
