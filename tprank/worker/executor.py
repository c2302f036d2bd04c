"""Rank 0's side of a step: it has the ranks run the engine's batches, on its own thread or on a second one."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from tprank.batch import Batch, Outputs
from tprank.engine.executor import Executor
from tprank.engine.sampler import HostOutputs, Reducer, Results, RowNeed, draws_of
from tprank.engine.speculation.costs import StepCosts
from tprank.engine.speculation.ngram import MAX_DRAFT
from tprank.worker import messages
from tprank.worker.messages import Command
from tprank.worker.meter import Meters
from tprank.worker.worker import Worker

T = TypeVar("T")

_LAUNCH_SECONDS = 0.005  # the longest wait for a launch: enough for a CUDA graph, but not for a large eager step


class StageExecutor(Executor):
    """Rank 0 broadcasts each batch, and then computes its own shard of it like every other rank."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(self._step, Reducer(worker.kernels, worker.capacity.vocab_size))
        self._worker = worker
        self._meters: Meters = []
        self.costs: StepCosts | None = None  # to be told how long one stream's steps take, beside a draft model

    def _step(self, batch: Batch) -> Outputs:
        messages.check(batch, self._worker.capacity)
        self._meters = []
        start, outputs = time.perf_counter(), self._worker.lead(Command.STEP, batch)
        if self.costs and batch.sequences == 1 and len(batch.logit_rows) == len(batch.tokens) <= 1 + MAX_DRAFT:
            self.costs.note_target(len(batch.tokens), time.perf_counter() - start)
        return outputs

    def _on_ranks(self, action: Callable[[], T]) -> T:
        """Do something other than a step with the first stage's ranks."""
        return action()

    def run_draft(self, batch: Batch, needs: list[RowNeed]) -> Results:
        """A whole step of the draft model. Models of one family may pad their vocabularies differently."""
        assert self._worker.draft
        messages.check(batch, own := self._worker.draft.runner.capacity)
        start, width = time.perf_counter(), self._worker.capacity.vocab_size
        logits = self._on_ranks(lambda: self._worker.lead(Command.DRAFT, batch)[:])[:, : min(width, own.vocab_size)]
        if missing := width - logits.shape[1]:
            logits = np.pad(logits, ((0, 0), (0, missing)), constant_values=-np.inf)
        results = self._reducer.reduce(HostOutputs(logits, self._reducer.kernels), needs)
        if self.costs and batch.sequences == 1 and len(batch.tokens) <= 1 + MAX_DRAFT:
            self.costs.note_draft(time.perf_counter() - start)
        return results

    def tick(self) -> None:
        """Show that every rank is alive: it returns only once all have answered."""
        self._on_ranks(lambda: self._worker.signal(Command.TICK))

    def meters(self) -> Meters:
        """Every rank's meter, in rank order."""
        if not (meters := self._meters):  # a step on the other thread may clear them at any time
            meters = self._meters = self._on_ranks(self._worker.meters)
        return meters

    def stop(self) -> None:
        """Make the other ranks leave their loops."""
        self._on_ranks(lambda: self._worker.signal(Command.STOP))


class _Step(NamedTuple):
    results: Future[Results]
    launched: threading.Event  # its thread has only the device to wait for, or is done


class AsyncExecutor(StageExecutor):
    """Steps run on a thread of their own, so the next is scheduled, and the last one's text is sent, meanwhile.

    From here on that thread alone calls MPI. It holds the GIL only between two recorded steps.
    """

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._thread = ThreadPoolExecutor(1, "tprank-step", worker.device.bind_thread)
        self._steps: deque[_Step] = deque()

    def submit(self, batch: Batch, needs: list[RowNeed]) -> None:
        before = self._steps[-1].results if self._steps else None
        draws, launched = draws_of(needs), threading.Event()

        def run() -> Results:
            try:
                if before:
                    before.result()  # after a step that failed, the ranks are no longer in lockstep
                self._worker.shard.runner.on_launched = launched.set
                return self._run(batch, needs, draws)
            finally:
                launched.set()

        self._steps.append(_Step(self._thread.submit(run), launched))

    def is_done(self) -> bool:
        return self._steps[0].results.done()

    def collect(self) -> Results:
        """A GPU is idle until the next step is launched, so the caller must not take the GIL from that launch."""
        results = self._steps.popleft().results.result()
        if self._steps and self._worker.device.queues_kernels:
            self._steps[0].launched.wait(_LAUNCH_SECONDS)
        return results

    def _on_ranks(self, action: Callable[[], T]) -> T:
        for step in self._steps:
            step.results.result()
        return self._thread.submit(action).result()

    def stop(self) -> None:
        super().stop()
        self._thread.shutdown()
