"""A native decoder: an entry, a causal stack and a head."""

from dataclasses import replace

from tprank.backends.attention_metadata import AttentionMetadata
from tprank.backends.interface import Array, Cache
from tprank.batch import Batch, Capacity
from tprank.layers.context import ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.linear import ColumnParallelLinear
from tprank.models.blueprint import Blueprint, Buffers, Shapes
from tprank.models.runtime.input_embedding import InputEmbedding
from tprank.models.runtime.transformer import Stack, stack_shapes
from tprank.models.spec import DecoderSpec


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
        build=lambda ctx, gathered: Decoder(ctx, spec, gathered),
    )


def _shapes(spec: DecoderSpec, capacity: Capacity) -> Shapes:
    shapes = stack_shapes(spec.stack, capacity.max_batch_tokens, capacity.max_logit_rows)
    shapes["logits"] = (capacity.max_logit_rows, spec.head.outputs)
    if spec.narrow:
        shapes["words"] = (capacity.max_batch_tokens, spec.head.inputs)
    return shapes


class Decoder:
    def __init__(self, ctx: ParallelContext, spec: DecoderSpec, gathered: Buffers) -> None:
        self._ctx = ctx
        stack = spec.stack
        if spec.softcap and stack.norm:  # the head takes the tanh, and the norm divides for it
            stack = replace(stack, norm=replace(stack.norm, scale=stack.norm.scale / spec.softcap))
        self.stack = Stack(ctx, stack, gathered)
        self.share, self.cache_layout = self.stack.share, self.stack.cache_layout
        self._narrow = ColumnParallelLinear(ctx, spec.narrow) if spec.narrow else None
        self._head = VocabParallelEmbedding(ctx, spec.head, spec.softcap or 0.0)
        tokens = self._head if spec.entry.tokens is spec.head else VocabParallelEmbedding(ctx, spec.entry.tokens)
        self.entry = InputEmbedding(ctx, spec.entry, tokens, gathered.get("words"))
        self._gathered = gathered

    def forward(self, batch: Batch, cache: Cache) -> Array:
        self.entry(self.stack.stream[: len(batch.tokens)], batch.tokens, batch.positions)
        return self.finish(batch, cache)

    def finish(self, batch: Batch, cache: Cache) -> Array:
        """From the stream that the entry filled to the logits."""
        rows = AttentionMetadata.causal(batch.positions, batch.starts, batch.block_tables)
        source = rows.seeing(batch.source_tables, batch.source_lengths) if len(batch.source_lengths) else None
        x = self.stack.run(rows, cache, batch.logit_rows, source)
        logits = self._gathered["logits"][: len(x)]
        if not len(x):
            self._ctx.collectives.barrier()  # or the next step could fill the stream under a slower rank
            return logits
        if self._narrow:
            words = self._gathered["words"][: len(x)]
            self._narrow(words, x)
            x = words
        self._head.score(logits, x)
        return logits
