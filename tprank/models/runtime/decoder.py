"""A native decoder: input embeddings, a causal transformer and an LM head."""

from dataclasses import replace

from tprank.backends.interface import AttentionMetadata, Buffer, KVCache
from tprank.batch import Batch, Capacity
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.moe import MoESpec
from tprank.models.blueprint import Blueprint
from tprank.models.runtime.transformer import (
    InputEmbedding,
    Transformer,
    embedding_buffers,
    plan_cache,
    transformer_buffers,
)
from tprank.models.spec import DecoderSpec


def blueprint(spec: DecoderSpec) -> Blueprint:
    moes = spec.transformer.mixers(MoESpec)
    read_shares = {table: 0.0 for table in spec.embedding.tables() if table is not spec.lm_head}
    for moe in moes:
        read_shares |= dict.fromkeys([*moe.gates, *moe.ups, *moe.downs], moe.top_k / len(moe.ups))

    def buffers(capacity: Capacity) -> BufferRows:
        widths = {"logits": spec.lm_head.outputs} | ({"head input": spec.lm_head.inputs} if spec.project_out else {})
        rows, own = capacity.max_batch_tokens, BufferRows(dict.fromkeys(widths.items(), capacity.max_logit_rows))
        return embedding_buffers(spec.embedding, rows) | transformer_buffers(spec.transformer, rows) | own

    return Blueprint(
        kind="decoder",
        vocab_size=spec.lm_head.outputs,
        max_context=spec.max_context,
        stretches_to=spec.stretches_to,
        layers=len(spec.transformer.layers),
        matrices=spec.matrices(),
        read_shares=read_shares,
        replicated=frozenset(moe.router for moe in moes),
        fit=lambda capacity: replace(capacity, cache_groups=plan_cache(spec.transformer, capacity.max_context)[0]),
        buffers=buffers,
        build=lambda ctx: Decoder(ctx, spec),
    )


class Decoder:
    def __init__(self, ctx: ParallelContext, spec: DecoderSpec) -> None:
        self._ctx, self._vocab_size, self._head_width = ctx, spec.lm_head.outputs, spec.lm_head.inputs
        # The LM head takes the soft cap's tanh, and the final norm divides for it.
        body = spec.transformer.scaled(1 / spec.softcap) if spec.softcap else spec.transformer
        _, slots = plan_cache(body, ctx.capacity.max_context)
        self.transformer = Transformer(ctx, body, ctx.capacity.max_batch_tokens, slots)
        self.share, self.cache_layout = self.transformer.share, self.transformer.cache_layout
        self._project_out = ColumnParallelLinear(ctx, spec.project_out) if spec.project_out else None
        self._lm_head = VocabParallelEmbedding(ctx, spec.lm_head, spec.softcap or 0.0)
        is_tied = spec.embedding.tokens is spec.lm_head
        tokens = self._lm_head if is_tied else VocabParallelEmbedding(ctx, spec.embedding.tokens)
        self.embedding = InputEmbedding(ctx, spec.embedding, tokens)

    def forward(self, batch: Batch, cache: KVCache) -> Buffer:
        self.embedding(self.transformer.residual[: len(batch.tokens)], batch.tokens, batch.positions)
        return self.forward_embedded(batch, cache)

    def forward_embedded(self, batch: Batch, cache: KVCache) -> Buffer:
        """The logits, once the transformer's residual has been filled."""
        ctx = self._ctx
        groups = [
            AttentionMetadata.causal(batch.positions, batch.starts, batch.tables_of(group), window)
            for group, window in enumerate(ctx.capacity.cache_groups)
        ]
        source = groups[0].seeing(batch.source_tables, batch.source_lengths) if len(batch.source_lengths) else None
        x = self.transformer.run(cache, groups, batch.logit_rows, source)
        logits = ctx.gathered["logits", self._vocab_size][: len(x)]
        if not len(x):
            ctx.collectives.barrier()  # or the next step could overwrite the embeddings under a slower rank
            return logits
        if self._project_out:
            self._project_out(projected := ctx.gathered["head input", self._head_width][: len(x)], x)
            x = projected
        self._lm_head.logits(logits, x)
        return logits
