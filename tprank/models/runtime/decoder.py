"""A native decoder: input embeddings, a causal transformer and an LM head."""

from dataclasses import replace
from functools import partial

import numpy as np

from tprank.backends.interface import AttentionMetadata, Buffer, KVCache, StateMetadata
from tprank.batch import Batch, Capacity
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.moe import MoESpec
from tprank.models.blueprint import Blueprint, Staging, weights_read
from tprank.models.runtime.transformer import (
    InputEmbedding,
    Transformer,
    embedding_buffers,
    plan_cache,
    transformer_buffers,
)
from tprank.models.spec import DecoderSpec

MOST_STATES_A_SEQUENCE = 4
"""Slots for each sequence of a step, if memory allows: its own state, and snapshots for the prefix cache."""


def blueprint(spec: DecoderSpec, stage: range | None = None) -> Blueprint:
    """The whole decoder, or the pipeline stage that has these of its layers."""
    whole = spec.transformer
    body, is_first = (whole.cut(stage), stage.start == 0) if stage else (whole, True)
    moes = body.mixers(MoESpec)
    read_shares = {table: 0.0 for table in spec.embedding.tables() if table is not spec.lm_head}
    for moe in moes:
        read_shares |= dict.fromkeys(moe.routed, moe.top_k / len(moe.experts.ups))
    a_layer = weights_read(body.matrices(), read_shares) / len(body.layers)

    def buffers(capacity: Capacity) -> BufferRows:
        widths = {"logits": spec.lm_head.outputs} | ({"head input": spec.lm_head.inputs} if spec.project_out else {})
        rows, own = capacity.max_batch_tokens, BufferRows(dict.fromkeys(widths.items(), capacity.max_logit_rows))
        ends = embedding_buffers(spec.embedding, rows) | own if is_first else BufferRows()
        return transformer_buffers(body, rows) | ends

    def fit(capacity: Capacity) -> Capacity:
        slots = MOST_STATES_A_SEQUENCE * capacity.max_logit_rows if any(each.recurrent for each in whole.layers) else 0
        return replace(capacity, cache_groups=plan_cache(whole, capacity.max_context)[0], state_slots=slots)

    return Blueprint(
        kind="decoder",
        vocab_size=spec.lm_head.outputs,
        max_context=spec.max_context,
        stretches_to=spec.stretches_to,
        layers=len(body.layers),
        matrices=replace(spec, transformer=body).matrices() if is_first else body.matrices(),
        read_shares=read_shares,
        replicated=frozenset(matrix for moe in moes for matrix in moe.replicated),
        fit=fit,
        buffers=buffers,
        build=lambda ctx: Decoder(ctx, spec, stage) if is_first else DecoderLayers(ctx, spec, stage),
        staging=Staging(
            len(whole.layers), weights_read([spec.lm_head], {}) / a_layer, whole.width, partial(blueprint, spec)
        ),
    )


class DecoderLayers:
    """A decoder's transformer, or one pipeline stage of it."""

    def __init__(self, ctx: ParallelContext, spec: DecoderSpec, stage: range | None) -> None:
        # The LM head takes the soft cap's tanh, and the final norm divides for it.
        whole = spec.transformer.scaled(1 / spec.softcap) if spec.softcap else spec.transformer
        layers = stage or range(len(whole.layers))
        self._ctx, self._is_last = ctx, layers.stop == len(whole.layers)
        _, slots = plan_cache(whole, ctx.capacity.max_context, layers)
        self.transformer = Transformer(ctx, whole.cut(layers), ctx.capacity.max_batch_tokens, slots)
        self.share, self.cache_layout = self.transformer.share, self.transformer.cache_layout

    def forward(self, batch: Batch, cache: KVCache) -> Buffer:
        backend = self._ctx.backend
        backend.copy(self.transformer.residual[: len(batch.tokens)], backend.upload(batch.hidden.view(np.float32)))
        return self.forward_embedded(batch, cache)

    def forward_embedded(self, batch: Batch, cache: KVCache) -> Buffer:
        """From the transformer's residual: every row's for the next stage, or from the last those that want logits."""
        x = self._run(batch, cache)
        self._ctx.collectives.barrier()  # or the next step could overwrite a buffer under a slower rank
        return x

    def _run(self, batch: Batch, cache: KVCache) -> Buffer:
        groups = [
            AttentionMetadata.causal(batch.positions, batch.starts, batch.tables_of(group), window)
            for group, window in enumerate(self._ctx.capacity.cache_groups)
        ]
        source = groups[0].seeing(batch.source_tables, batch.source_lengths) if len(batch.source_lengths) else None
        wanted = batch.logit_rows if self._is_last else np.arange(len(batch.tokens), dtype=np.int32)
        states = StateMetadata(batch.positions, batch.state_slots, batch.state_saves)
        return self.transformer.run(cache, groups, wanted, source, states)


class Decoder(DecoderLayers):
    """With the embeddings and the LM head, which are often one table: a whole decoder, or a pipeline's first stage."""

    def __init__(self, ctx: ParallelContext, spec: DecoderSpec, stage: range | None = None) -> None:
        super().__init__(ctx, spec, stage)
        self._vocab_size, self._head_width = spec.lm_head.outputs, spec.lm_head.inputs
        self._project_out = ColumnParallelLinear(ctx, spec.project_out) if spec.project_out else None
        self._lm_head = VocabParallelEmbedding(ctx, spec.lm_head, spec.softcap or 0.0)
        is_tied = spec.embedding.tokens is spec.lm_head
        tokens = self._lm_head if is_tied else VocabParallelEmbedding(ctx, spec.embedding.tokens)
        self.embedding = InputEmbedding(ctx, spec.embedding, tokens)

    def forward(self, batch: Batch, cache: KVCache) -> Buffer:
        self.embedding(self.transformer.residual[: len(batch.tokens)], batch.tokens, batch.positions)
        return self.forward_embedded(batch, cache)

    def forward_embedded(self, batch: Batch, cache: KVCache) -> Buffer:
        """The logits; of a first stage, the rows for the next."""
        return self.head(self._run(batch, cache)) if self._is_last else super().forward_embedded(batch, cache)

    def head(self, x: Buffer) -> Buffer:
        ctx = self._ctx
        logits = ctx.gathered["logits", self._vocab_size][: len(x)]
        if not len(x):
            ctx.collectives.barrier()  # or the next step could overwrite the embeddings under a slower rank
            return logits
        if self._project_out:
            self._project_out(projected := ctx.gathered["head input", self._head_width][: len(x)], x)
            x = projected
        self._lm_head.logits(logits, x)
        return logits
