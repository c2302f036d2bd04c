"""One rank's shard of a model with its KV cache: from a batch to logits."""

from dataclasses import replace
from typing import Any, Self, cast

from tprank.backends.interface import Backend, Buffer, Caches
from tprank.batch import SPARE_STATES, Batch, Capacity, Floats, Outputs
from tprank.layers.context import LOGITS, ParallelContext
from tprank.models.blueprint import Blueprint, FirstStage
from tprank.parallel.interface import Alone
from tprank.settings import Weights

LOGIT_ROWS = 128
"""The sequences that a step can take, unless half of its tokens are more. Each needs a row of logits."""

MOST_LOGITS = 2**26
"""The logits for which a step takes further sequences: 256 MB of a host's shared memory."""


def capacity_of(blueprint: Blueprint, max_context: int, rows: int, image_pixels: int | None = None) -> Capacity:
    """What the model can take in steps of so many rows, with no cache yet."""
    logit_rows = min(rows, max(LOGIT_ROWS, min(rows // 2, MOST_LOGITS // blueprint.vocab_size)))
    return blueprint.fit(Capacity(blueprint.vocab_size, max_context, 0, rows, logit_rows, image_pixels=image_pixels))


class ModelRunner:
    """Making one loads the weights. The cache comes after, since its size depends on the memory that they leave."""

    def __init__(self, blueprint: Blueprint, ctx: ParallelContext) -> None:
        self.model, self.capacity, self._ctx = blueprint.build(ctx), ctx.capacity, ctx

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
            (name, width): backend.empty(count, width, precise=name == LOGITS)
            for (name, width), count in blueprint.buffers(capacity).items()
        }
        runner = cls(blueprint, ParallelContext(0, (1.0,), backend, Alone(), buffers, weights, capacity))
        runner.allocate_cache(kv_blocks, kv_dtype)
        return runner

    def kv_bytes_per_token(self, dtype: str) -> int:
        in_a_block = sum(self._ctx.backend.cache_bytes(layout, dtype) for layout in self.model.cache_layouts.kv)
        return in_a_block * len(self.capacity.cache_groups)

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state."""
        return state.nbytes if (state := self.model.cache_layouts.state) else 0

    def allocate_cache(self, kv_blocks: int, dtype: str | None, most_states: int | None = None) -> None:
        """No more states are of use than there are blocks, since each sequence and each snapshot has one of those."""
        backend, (kv, state) = self._ctx.backend, self.model.cache_layouts
        slots = min(self.capacity.state_slots, kv_blocks + SPARE_STATES, most_states or self.capacity.state_slots)
        self.capacity = replace(
            self.capacity, kv_blocks=kv_blocks if self.capacity.cache_groups else 0, state_slots=slots
        )
        pages = [backend.cache(layout, self.capacity.pool_blocks, dtype) for layout in kv]
        self._caches = Caches(pages, backend.states(state, slots) if state else None)

    def forward(self, batch: Batch) -> Buffer:
        for cache in self._caches.kv:
            cache.copy_blocks(batch.copies)
        if self._caches.states:
            self._caches.states.copy_slots(batch.state_copies)
        return self.model.forward(batch, self._caches)

    def run(self, batch: Batch) -> Outputs:
        """The logits, valid until the next call. Only rank 0 gets them: the others just wait as long."""
        return self._outputs(self.forward(batch))

    def run_head(self, hidden: Floats) -> Outputs:
        """The same on a pipeline's first stage, from the rows that its last stage's `run` gave."""
        return self._outputs(cast(FirstStage, self.model).head(self._ctx.backend.upload(hidden)))

    def _outputs(self, rows: Buffer) -> Outputs:
        return self._ctx.backend.outputs(rows[:1, :1] if self._ctx.rank else rows)
