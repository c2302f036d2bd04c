"""A whole model in this process, with no MPI: for the adapter's proof, for `tprank verify`, and to try a backend."""

from dataclasses import replace

from tprank.backends.interface import Array, Backend
from tprank.batch import Batch, Capacity, Floats
from tprank.layers.context import ParallelContext
from tprank.models.blueprint import Blueprint
from tprank.parallel.interface import Alone
from tprank.settings import Weights


class ModelRunner:
    def __init__(
        self,
        blueprint: Blueprint,
        backend: Backend,
        weights: Weights,
        kv_blocks: int,
        rows: int = 256,
        kv_dtype: str | None = None,
    ) -> None:
        capacity = blueprint.fit(Capacity(blueprint.vocab_size, blueprint.max_context, 0, rows, min(rows, 128)))
        buffers = {name: backend.empty(*shape) for name, shape in blueprint.gathered(capacity).items()}
        self._backend = backend
        self._model = blueprint.build(ParallelContext(0, 1, backend, Alone(), weights, capacity), buffers)
        self._cache = backend.cache(self._model.cache_layout, kv_blocks, kv_dtype)
        self.capacity = replace(capacity, kv_blocks=kv_blocks)

    def forward(self, batch: Batch) -> Array:
        self._cache.copy_blocks(batch.copies)
        return self._model.forward(batch, self._cache)

    def run(self, batch: Batch) -> Floats:
        """As `Worker.run`."""
        return self._backend.fetch(self.forward(batch))
