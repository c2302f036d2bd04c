"""The engine's step: `submit` schedules a batch, and `collect` turns its results into outputs for the frontend."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple, Protocol

from tprank.batch import BLOCK_TOKENS, Batch, Capacity, Floats
from tprank.engine.batches import batch_of
from tprank.engine.kv_cache import KVCacheManager
from tprank.engine.sampler import Results, RowNeed, RowResult, reduce_rows
from tprank.engine.scheduler import ScheduledChunk, Scheduler
from tprank.engine.sequence import Output, Sequence, Task
from tprank.engine.speculation.draft_model import DraftModel, DraftProposer
from tprank.errors import TprankError


class Executor(Protocol):
    """Runs one batch at a time, and reduces its rows where they are computed."""

    def submit(self, batch: Batch, needs: list[RowNeed]) -> None: ...

    def collect(self) -> Results: ...


class LocalExecutor:
    """An executor for a model that runs in this process alone."""

    def __init__(self, forward: Callable[[Batch], Floats]) -> None:
        self._forward = forward

    def submit(self, batch: Batch, needs: list[RowNeed]) -> None:
        self._results = reduce_rows(self._forward(batch), needs)

    def collect(self) -> Results:
        return self._results


class TaskUpdate(NamedTuple):
    """What a step did for one task. If it is done or has an error, the engine has forgotten the task."""

    outputs: list[Output]
    cached_tokens: int = 0
    done: bool = False
    error: TprankError | None = None


class Engine:
    def __init__(
        self,
        executor: Executor,
        capacity: Capacity,
        prefix_cache: bool,
        speculation: bool,
        draft: DraftModel | None = None,
    ) -> None:
        self._executor = executor
        self._cache, self._groups = KVCacheManager(capacity, prefix_cache), len(capacity.cache_groups) or 1
        self.pool = self._cache.pool
        self.scheduler = Scheduler(capacity, self._cache, speculation)
        self._encoder_cache = self.scheduler.encoder_cache
        self._proposer = DraftProposer(draft, capacity, self._cache) if draft else None
        self._submitted: list[tuple[ScheduledChunk, int]] = []  # each with the number of its needs
        self._dropped: set[Sequence] = set()  # since the last `submit`
        self._errors: dict[Task, TprankError] = {}
        self._steps = self._sequences = self._computed = self._drafted = self._accepted = 0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def running(self) -> list[Task]:
        return self.scheduler.running

    def add(self, task: Task) -> None:
        self.scheduler.add(task)

    def remove(self, task: Task) -> None:
        """Forget a task, whether it is waiting, running or gone already."""
        self._dropped.update(task.sequences)
        self.scheduler.remove(task)

    def finish_choice(self, task: Task, number: int) -> None:
        """End one of a task's choices, in whose text the frontend has found a stop string."""
        before = task.sequences
        task.finish_choice(number)
        self._release(before, task)
        if not task.sequences:
            self.remove(task)

    def submit(self) -> None:
        """Start a step. Until it is collected, tasks may still be added, removed and finished."""
        chunks = self.scheduler.schedule()
        if self._proposer and self.scheduler.may_draft:
            chunks = self._proposer.with_drafts(chunks)
        batch = batch_of(chunks, self._cache.take_copies())
        if self._encoder_cache:
            batch = self._encoder_cache.fill(batch, [chunk.sequence for chunk in chunks])
        self._submitted, self._dropped, self._errors = [], set(), {}
        needs: list[RowNeed] = []
        end = 0
        for chunk in chunks:
            rows, before = slice(end, end := end + chunk.logit_rows), len(needs)
            try:
                needs += chunk.task.needs(chunk.sequence, rows, chunk.draft) if rows.start < end else ()
            except TprankError as error:
                self._errors.setdefault(chunk.task, error)
            self._submitted.append((chunk, len(needs) - before))
            self._drafted += len(chunk.draft)
        self._executor.submit(batch, needs)
        self._steps += 1
        self._sequences += len(chunks)
        self._computed += len(batch.tokens) + len(batch.source_tokens)

    def collect(self) -> dict[Task, TaskUpdate]:
        """Wait for the submitted step. Returns an update for each task that had rows in it."""
        results = iter(self._executor.collect())
        chunks = [(chunk, list(islice(results, count))) for chunk, count in self._submitted]
        chunks = [(chunk, own) for chunk, own in chunks if chunk.sequence not in self._dropped]
        # All positions count as computed before any task acts, because a beam may fork from any of its siblings.
        for chunk, _ in chunks:
            self._cache.mark_computed(chunk.sequence, chunk.length)
        for chunk, own in chunks:
            if own and chunk.task not in self._errors:
                try:
                    self._advance(chunk, [_unwrapped(result) for result in own])
                except TprankError as error:
                    self._errors[chunk.task] = error
            self._cache.trim(chunk.sequence)
        updates = {}
        for task in dict.fromkeys(chunk.task for chunk, own in chunks if own or chunk.task in self._errors):
            failure = self._errors.get(task)
            outputs = [] if failure else task.take_outputs()
            updates[task] = TaskUpdate(outputs, task.cached_tokens or 0, not task.sequences, failure)
            if failure or not task.sequences:
                self.remove(task)
        return updates

    def _advance(self, chunk: ScheduledChunk, results: list[RowResult]) -> None:
        task, sequence, _, draft = chunk
        before, sequence.wanted = task.sequences, sequence.computed
        for parent, child in task.advance(sequence, results):
            self._cache.fork(parent, child, parent.computed)
        if draft:  # each token but the last was guessed, so the row after it holds its keys and values
            self._cache.mark_computed(sequence, accepted := len(results[0].tokens) - 1)
            self._accepted += accepted
        self._release(before, task)

    def _release(self, before: tuple[Sequence, ...], task: Task) -> None:
        for sequence in () if task.sequences is before else set(before).difference(task.sequences):
            self._dropped.add(sequence)
            self._cache.release(sequence)

    def stats(self) -> dict[str, int]:
        return {
            "running": len(self.scheduler.running),
            "waiting": sum(map(len, self.scheduler.waiting.values())),
            "kv_tokens_used": len(self.pool.holders) * BLOCK_TOKENS // self._groups,
            "kv_tokens_cached": len(self.pool.by_key) * BLOCK_TOKENS // self._groups,
            "kv_tokens_total": self.pool.size * BLOCK_TOKENS // self._groups,
            "steps": self._steps,
            "sequence_steps": self._sequences,
            "preemptions": self.scheduler.preemptions,
            "tokens_computed": self._computed,
            "tokens_drafted": self._drafted,
            "tokens_accepted": self._accepted,
            "draft_steps": self._proposer.steps if self._proposer else 0,
            "tiles_encoded": self._encoder_cache.encoded if self._encoder_cache else 0,
        }


def _unwrapped(result: RowResult | TprankError) -> RowResult:
    if isinstance(result, TprankError):
        raise result
    return result
