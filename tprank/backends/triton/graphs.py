"""A step's layers, recorded once as a CUDA graph and replayed in one launch."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tprank.backends.triton.kv_cache import TritonCacheView


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    steps: list[Tensor]  # what it reads of each view
    rotations: Sequence[Tensor]


class Graphs:
    """The recordings of one backend. They share a pool for their temporaries, since one runs at a time."""

    def __init__(self) -> None:
        self.replays = 0
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def repeat(
        self, key: Hashable, views: Sequence[TritonCacheView], rotations: Sequence[Tensor], run: Callable[[], None]
    ) -> None:
        """The key is the same on every rank: NCCL requires that all ranks capture a collective, or none."""
        key = key, *(view.table_room for view in views)
        if recording := self._recordings.get(key):
            for view, step in zip(views, recording.steps, strict=True):
                view.copy_to(step)
            for rotation, recorded in zip(rotations, recording.rotations, strict=True):
                recorded.copy_(rotation)
            recording.graph.replay()
            self.replays += 1
            return
        steps = [view.step for view in views]
        run()  # the step itself, which also compiles its kernels: a capture computes nothing
        self._recordings[key] = _Recording(self._capture(run), steps, rotations)

    def release(self) -> None:
        """NCCL can't shut down while a graph holds one of its collectives."""
        torch.cuda.synchronize()
        self._recordings.clear()

    def _capture(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties torch's caches."""
        graph = torch.cuda.CUDAGraph()
        with _without_garbage_collection(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog thread goes on
            try:
                run()
            finally:
                graph.capture_end()
        return graph


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector might destroy some older graph, which would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
