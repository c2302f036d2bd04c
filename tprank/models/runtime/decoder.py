"""A native decoder: input embeddings, a causal transformer and an LM head."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tprank.backends.interface import AttentionMetadata, Buffer, Caches, StateMetadata
from tprank.batch import Batch, Capacity
from tprank.layers.context import LOGITS, BufferRows, ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.per_layer_embedding import PerLayerEmbedding
from tprank.models.blueprint import Blueprint, Staging, weights_read
from tprank.models.runtime.input_embedding import InputEmbedding, embedding_buffers
from tprank.models.runtime.transformer import (
    Rows,
    Transformer,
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
    read_shares = {table: 0.0 for table in spec.tables() if table is not spec.lm_head or not spec.has_lm_head}
    read_shares |= body.read_shares
    a_layer = weights_read(body.matrices(), read_shares) / len(body.layers)

    def buffers(capacity: Capacity) -> BufferRows:
        widths = {LOGITS: spec.lm_head.outputs} | ({"head input": spec.lm_head.inputs} if spec.project_out else {})
        rows, own = capacity.max_batch_tokens, BufferRows(dict.fromkeys(widths.items(), capacity.max_logit_rows))
        ends = embedding_buffers(spec.embedding, rows) | (own if spec.has_lm_head else BufferRows())
        ends |= spec.per_layer.buffers(rows) if spec.per_layer else BufferRows()
        return transformer_buffers(body, rows) | (ends if is_first else BufferRows())

    def fit(capacity: Capacity) -> Capacity:
        slots = MOST_STATES_A_SEQUENCE * capacity.max_logit_rows if any(each.recurrent for each in whole.layers) else 0
        windows = tuple(window for window, _ in plan_cache(whole, capacity.max_context).groups)
        return replace(capacity, cache_groups=windows, state_slots=slots)

    return Blueprint(
        kind="decoder",
        vocab_size=spec.lm_head.outputs,
        max_context=spec.max_context,
        stretches_to=spec.stretches_to,
        layers=len(body.layers),
        matrices=replace(spec, transformer=body).matrices() if is_first else body.matrices(),
        read_shares=read_shares,
        replicated=frozenset(body.replicated),
        fit=fit,
        buffers=buffers,
        build=lambda ctx: Decoder(ctx, spec, stage) if is_first else DecoderLayers(ctx, spec, stage),
        staging=Staging(
            layers=len(whole.layers),
            head=weights_read([spec.lm_head], read_shares) / a_layer,
            joined=whole.joined_layers,
            width=whole.width + whole.input_width,
            cut=partial(blueprint, spec),
        ),
        attentions=frozenset(attention.kind for attention in whole.attentions),
        is_sparse=whole.is_sparse,
        mtp=spec.mtp if spec.has_lm_head else None,
        has_lm_head=spec.has_lm_head,
        pools=spec.pools,
        adaptable=body.adaptable(),
        lm_head=spec.lm_head if spec.has_lm_head else None,
    )


class DecoderLayers:
    """A decoder's transformer, or one pipeline stage of it."""

    def __init__(self, ctx: ParallelContext, spec: DecoderSpec, stage: range | None) -> None:
        # The LM head takes the soft cap's tanh, and the final norm divides for it.
        whole = spec.transformer.scaled(1 / spec.softcap) if spec.softcap else spec.transformer
        layers = stage or range(len(whole.layers))
        self._ctx, self._is_last = ctx, layers.stop == len(whole.layers)
        plan = plan_cache(whole, ctx.capacity.max_context, layers)
        self.transformer = Transformer(ctx, whole.cut(layers), ctx.capacity.max_batch_tokens, plan)
        self.share, self.cache_layouts = self.transformer.share, self.transformer.cache_layouts
        self._taken_inputs, self._handed_inputs = whole.inputs_from(layers.start), whole.inputs_from(layers.stop)

    def forward(self, batch: Batch, caches: Caches) -> Buffer:
        backend, rows = self._ctx.backend, len(batch.tokens)
        residual, inputs = self.transformer.residual[:rows], self.transformer.inputs[:rows, self._taken_inputs]
        hidden, width = backend.upload(batch.hidden.view(np.float32), precise=True), residual.shape[1]
        backend.copy(residual, hidden[:, :width])
        backend.copy(inputs, hidden[:, width : width + inputs.shape[1]])
        return self.forward_embedded(batch, caches)

    def forward_embedded(self, batch: Batch, caches: Caches) -> Buffer:
        """From the transformer's residual: every row's for the next stage, or from the last those that want logits."""
        x = self._run(batch, caches)
        self._ctx.collectives.barrier()  # or the next step could overwrite a buffer under a slower rank
        inputs = self.transformer.inputs[: len(x), self._handed_inputs]
        return self._side_by_side(x, inputs) if inputs.shape[1] else x

    def _run(self, batch: Batch, caches: Caches) -> Buffer:
        wanted = batch.logit_rows if self._is_last else np.arange(len(batch.tokens), dtype=np.int32)
        return self.transformer.run(caches, self._ctx.backend.stage(lambda: self._rows(batch)), wanted)

    def _rows(self, batch: Batch) -> Rows:
        groups = [
            AttentionMetadata.causal(batch.positions, batch.starts, batch.tables_of(group), window)
            for group, window in enumerate(self._ctx.capacity.cache_groups)
        ]
        source = groups[0].seeing(batch.source_tables, batch.source_lengths) if len(batch.source_lengths) else None
        states = StateMetadata(batch.positions, batch.state_slots, batch.state_saves)
        return Rows(groups, source, states, batch.rope_positions if batch.rope_positions.size else None)

    def _side_by_side(self, left: Buffer, right: Buffer) -> Buffer:
        backend, split = self._ctx.backend, left.shape[1]
        both = backend.empty(len(left), split + right.shape[1], precise=True)
        if self._ctx.rank == 0:  # only its result is read
            backend.copy(both[:, :split], left)
            backend.copy(both[:, split:], right)
        return both


class Decoder(DecoderLayers):
    """With the embeddings and the LM head, which are often one table: a whole decoder, or a pipeline's first stage."""

    def __init__(self, ctx: ParallelContext, spec: DecoderSpec, stage: range | None = None) -> None:
        super().__init__(ctx, spec, stage)
        self._vocab_size, self._head_width = spec.lm_head.outputs, spec.lm_head.inputs
        self._writes, self._pools, self._softcap = spec.has_lm_head, spec.pools, spec.softcap
        self._project_out = ColumnParallelLinear(ctx, spec.project_out) if spec.project_out else None
        self._lm_head = VocabParallelEmbedding(ctx, spec.lm_head, spec.softcap or 0.0)
        is_tied = spec.embedding.tokens is spec.lm_head
        tokens = self._lm_head if is_tied else VocabParallelEmbedding(ctx, spec.embedding.tokens)
        self.embedding = InputEmbedding(ctx, spec.embedding, tokens)
        self._per_layer = PerLayerEmbedding(ctx, spec.per_layer) if spec.per_layer else None
        self.keep_states: Callable[[Buffer, Caches, AttentionMetadata], None] | None = None  # is given every row's

    def forward(self, batch: Batch, caches: Caches) -> Buffer:
        self.embedding(residual := self.transformer.residual[: len(batch.tokens)], batch.tokens, batch.positions)
        if self._per_layer:
            self._per_layer(self.transformer.inputs[: len(residual)], batch.tokens, residual)
        return self.forward_embedded(batch, caches)

    def forward_embedded(self, batch: Batch, caches: Caches) -> Buffer:
        """Returns logits, or on a pipeline's first stage the hidden states for the next."""
        return self.head(self._run(batch, caches)) if self._is_last else super().forward_embedded(batch, caches)

    def _run(self, batch: Batch, caches: Caches) -> Buffer:
        if not (self.keep_states and self._is_last):
            return super()._run(batch, caches)
        rows = self._ctx.backend.stage(lambda: self._rows(batch))
        return self._wanted(self.transformer.run(caches, rows), batch, caches, rows)

    def head_of_all_rows(self, states: Buffer, batch: Batch, caches: Caches) -> Buffer:
        """`head`, on a first stage that keeps states, and so gets every row's back from the last."""
        self._ctx.backend.copy(own := self.transformer.residual[: len(states)], states)
        return self.head(self._wanted(own, batch, caches, self._rows(batch)))

    def _wanted(self, states: Buffer, batch: Batch, caches: Caches, rows: Rows) -> Buffer:
        """Keep every row's final state, and move those that want logits to the front."""
        assert self.keep_states
        ctx, wanted = self._ctx, batch.logit_rows
        self.keep_states(states, caches, rows.groups[0])
        ctx.adapters.keep(wanted)
        ctx.backend.take_rows(states[: len(wanted)], states, wanted)
        return states[: len(wanted)]

    def head(self, x: Buffer) -> Buffer:
        """The logits if the model writes, and after them the final states if it pools."""
        ctx = self._ctx
        if not (len(x) and self._writes):
            ctx.collectives.barrier()  # or the next step could overwrite the embeddings under a slower rank
            if self._writes:
                return ctx.gathered[LOGITS, self._vocab_size][:0]
        logits = self._logits(x) if self._writes else x[:, :0]
        if not self._pools:
            return logits
        ctx.backend.multiply(states := ctx.backend.empty(*x.shape), x, self._softcap or 1.0)
        return self._side_by_side(logits, states)

    def _logits(self, x: Buffer) -> Buffer:
        if self._project_out:
            self._project_out(projected := self._ctx.gathered["head input", self._head_width][: len(x)], x)
            x = projected
        self._lm_head.logits(logits := self._ctx.gathered[LOGITS, self._vocab_size][: len(x)], x)
        return logits
