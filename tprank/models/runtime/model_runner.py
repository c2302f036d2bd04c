"""One rank's shard of a model with its KV cache: from a batch to tokens."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from tprank.backends.device import CPU, Budgets
from tprank.backends.interface import Backend, Buffer, Caches
from tprank.batch import SPARE_STATES, Batch, Capacity, Draw, Floats, Outputs
from tprank.layers.context import PRECISE, BufferRows, ParallelContext
from tprank.layers.lora import Adapters
from tprank.layers.sampler import Sampler, sampler_buffers
from tprank.models.blueprint import Blueprint, FirstStage
from tprank.models.runtime.mtp import WithMtpHead
from tprank.parallel.interface import Alone
from tprank.settings import Weights


def capacity_of(
    blueprint: Blueprint, max_context: int, rows: int, image_pixels: int | None = None, budgets: Budgets = CPU.budgets
) -> Capacity:
    """What the model can take in steps of so many rows, with no cache yet."""
    logit_rows = min(rows, max(budgets.sequences, min(rows // 2, budgets.logits // blueprint.vocab_size)))
    capacity = Capacity(blueprint.vocab_size, max_context, 0, rows, logit_rows, image_pixels=image_pixels)
    return blueprint.fit(replace(capacity, prefill_beside_streams=budgets.prefill_beside_streams))


def gathered_buffers(blueprint: Blueprint, capacity: Capacity) -> BufferRows:
    return blueprint.buffers(capacity) | sampler_buffers(capacity)


@dataclass(slots=True)
class _Outputs:
    backend: Backend[Any]
    rows: Buffer
    tokens: list[int]

    def __getitem__(self, rows: slice, /) -> Floats:
        return self.backend.download(self.rows[rows])

    def draw(self, logits: Floats, draw: Draw) -> int:
        token, draws = self.backend.empty(1, 1, precise=True), np.array([draw._replace(row=0)], np.float64)
        self.backend.sample(token, self.backend.upload(logits[None], precise=True), draws)
        return int(self.backend.download(token).item())


class ModelRunner:
    """Making one loads the weights. The cache comes after, since its size depends on the memory that they leave."""

    def __init__(self, blueprint: Blueprint, ctx: ParallelContext) -> None:
        self._adapters = Adapters(blueprint.lora, ctx.backend)
        ctx = replace(ctx, adapters=self._adapters)
        self.model, self.capacity, self.backend, self._rank = blueprint.build(ctx), ctx.capacity, ctx.backend, ctx.rank
        self._is_native = blueprint.path == "native"
        self._sampler = Sampler(ctx, is_gathered=self._is_native and not blueprint.pools)
        self._target: ModelRunner | None = None  # of an MTP head
        self.on_launched: Callable[[], None] = lambda: None  # when all of a step's kernels are queued on the device

    @classmethod
    def alone(
        cls,
        blueprint: Blueprint,
        backend: Backend[Any],
        weights: Weights,
        kv_blocks: int,
        rows: int = 256,
        kv_dtype: str | None = None,
    ) -> Self:
        """A whole model in this process, with no MPI."""
        capacity = capacity_of(blueprint, blueprint.max_context, rows)
        buffers = {
            (name, width): backend.empty(count, width, precise=name in PRECISE)
            for (name, width), count in gathered_buffers(blueprint, capacity).items()
        }
        runner = cls(blueprint, ParallelContext(0, (1.0,), backend, Alone(), buffers, weights, capacity))
        runner.allocate_cache(kv_blocks, kv_dtype)
        return runner

    def of_mtp_head(self) -> Self:
        """A runner of the model's multi-token prediction head. Allocate its cache after this one's."""
        assert isinstance(self.model, WithMtpHead)
        runner = copy.copy(self)
        runner.model, runner._target = self.model.head, self
        runner.capacity = replace(self.capacity, cache_groups=(0,), tiles=None, state_slots=0)
        return runner

    def kv_bytes_per_token(self, dtype: str) -> int:
        in_a_block = sum(self.backend.cache_bytes(layout, dtype) for layout in self.model.cache_layouts.kv)
        return in_a_block * len(self.capacity.cache_groups)

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state."""
        return state.nbytes if (state := self.model.cache_layouts.state) else 0

    def allocate_cache(self, kv_blocks: int, dtype: str | None, most_states: int | None = None) -> None:
        """No more states are of use than there are blocks, since each sequence and each snapshot has one of those."""
        backend, (kv, state) = self.backend, self.model.cache_layouts
        slots = min(self.capacity.state_slots, kv_blocks + SPARE_STATES, most_states or self.capacity.state_slots)
        self.capacity = replace(
            self.capacity, kv_blocks=kv_blocks if self.capacity.cache_groups else 0, state_slots=slots
        )
        pages = [backend.cache(layout, self.capacity.pool_blocks, dtype) for layout in kv]
        pages += self._target.caches.kv[-1:] if self._target else []
        self.caches: Caches = Caches(pages, backend.states(state, slots) if state else None)

    def step(self, batch: Batch) -> Outputs:
        """Run a batch, and sample its draws. Only rank 0 gets the outputs: the others just wait as long."""
        for cache in self.caches.kv[: -1 if self._finishes_states else None]:
            cache.copy_blocks(batch.copies)
        if self.caches.states:
            self.caches.states.copy_slots(batch.state_copies)
        with ExitStack() as stack:
            for cache in self.caches.kv:
                stack.enter_context(cache.in_use(batch.block_tables))
            if self._is_regular(batch):
                return self._outputs(*self.backend.run_step(self.caches, batch, self.forward))
            return self._outputs(*self.forward(batch))

    def run(self, batch: Batch) -> Floats:
        """All rows of a step's outputs, on the host."""
        return self.step(batch)[:]

    def forward(self, batch: Batch) -> tuple[Buffer, Buffer]:
        """The model's rows, and the tokens that are drawn from them."""
        self._adapters.select(batch.adapters)
        rows = self.model.forward(batch, self.caches)
        return rows, self._sampler(rows, batch.draws)

    def finish_step(self, batch: Batch) -> Outputs:
        """On a pipeline's first stage: the LM head and the draws, from the rows that the last stage sent back."""
        self._adapters.select(batch.adapters)
        hidden = self.backend.upload(batch.hidden.view(np.float32))
        if isinstance(self.model, WithMtpHead):
            self.caches.kv[-1].copy_blocks(batch.copies)
            rows = self.model.decoder.head_of_all_rows(hidden, batch, self.caches)
        else:
            rows = cast(FirstStage, self.model).head(hidden)
        return self._outputs(rows, self._sampler(rows, batch.draws))

    @property
    def _finishes_states(self) -> bool:
        """Whether `finish_step` writes the cache of final states. Its blocks must then be copied in that order too."""
        return isinstance(self.model, WithMtpHead) and self.capacity.stages > 1

    def _is_regular(self, batch: Batch) -> bool:
        """Whether the step's operations follow from the batch's shapes alone. Those of an encoder's inputs don't."""
        if not (self._is_native and self.capacity.cache_groups) or len(batch.encoder_shapes):
            return False
        return not self.capacity.tiles or batch.tokens.max() < self.capacity.vocab_size

    def _outputs(self, rows: Buffer, tokens: Buffer) -> Outputs:
        self.on_launched()
        self.backend.synchronise()
        drawn = self.backend.download(tokens)[0].tolist() if self._rank == 0 and tokens.shape[1] else []
        return _Outputs(self.backend, rows, list(map(int, drawn)))
