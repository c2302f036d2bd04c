"""The engine's step: schedule a batch, run it, and give each task its outputs."""

from collections.abc import Callable
from itertools import accumulate

from tprank.batch import BLOCK_TOKENS, Batch, Capacity, Floats
from tprank.engine.batches import batch_of
from tprank.engine.kv_cache import KVCacheManager
from tprank.engine.scheduler import ScheduledChunk, Scheduler
from tprank.engine.sequence import Task
from tprank.errors import TprankError


class Engine:
    def __init__(
        self, forward: Callable[[Batch], Floats], capacity: Capacity, prefix_cache: bool, speculation: bool
    ) -> None:
        self._forward = forward
        self._cache, self._groups = KVCacheManager(capacity, prefix_cache), len(capacity.cache_groups) or 1
        self.pool = self._cache.pool
        self.scheduler = Scheduler(capacity, self._cache, speculation)
        self._encoder_cache = self.scheduler.encoder_cache
        self._steps = self._sequences = self._computed = self._generated = 0
        self._drafted = self._accepted = 0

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
        self.scheduler.remove(task)

    def step(self) -> dict[Task, TprankError | None]:
        """Run one batch. Returns the tasks that got logits, each with its error if it failed."""
        chunks = self.scheduler.schedule()
        batch = batch_of(chunks, self._cache.take_copies())
        if self._encoder_cache:
            batch = self._encoder_cache.fill(batch, [chunk.sequence for chunk in chunks])
        logits = self._forward(batch)
        self._steps += 1
        self._sequences += len(chunks)
        self._computed += len(batch.tokens) + len(batch.source_tokens)

        # All positions count as computed before any task acts, because a beam may fork from any of its siblings.
        rows = [chunk.logit_rows for chunk in chunks]
        for chunk in chunks:
            self._cache.mark_computed(chunk.sequence, chunk.length)

        outcomes: dict[Task, TprankError | None] = {}
        for chunk, count, end in zip(chunks, rows, accumulate(rows), strict=True):
            if count and outcomes.get(chunk.task) is None:
                outcomes[chunk.task] = self._advance(chunk, logits[end - count : end])
            self._cache.trim(chunk.sequence)
        for task, error in outcomes.items():
            if error or not task.sequences:
                self.remove(task)
        return outcomes

    def _advance(self, chunk: ScheduledChunk, logits: Floats) -> TprankError | None:
        task, sequence, _, draft = chunk
        before, generated = task.sequences, task.generated
        self._drafted += len(draft)
        try:
            for index, row in enumerate([logits] if task.pools else logits):
                if draft and index:  # this row counts only if it was computed on the token that came
                    if sequence.tokens[sequence.computed :] != [draft[index - 1]]:
                        break
                    self._cache.mark_computed(sequence, 1)
                    self._accepted += 1
                sequence.wanted += 1
                for parent, child in task.advance(sequence, row):
                    self._cache.fork(parent, child, parent.computed)
        except TprankError as error:
            return error
        self._generated += task.generated - generated
        if task.sequences is not before:
            for old in set(before).difference(task.sequences):
                self._cache.release(old)
        return None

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
            "tokens_generated": self._generated,
            "tokens_drafted": self._drafted,
            "tokens_accepted": self._accepted,
            "tiles_encoded": self._encoder_cache.encoded if self._encoder_cache else 0,
        }
