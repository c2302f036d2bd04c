"""A step: schedule, run, update."""

from collections.abc import Callable
from itertools import accumulate

from tprank.batch import BLOCK_TOKENS, Batch, Capacity, Floats
from tprank.engine.batches import batch_of
from tprank.engine.encoder_cache import EncoderCache
from tprank.engine.kv_cache import BlockPool
from tprank.engine.scheduler import ScheduledChunk, Scheduler
from tprank.engine.sequence import Sequence, Task
from tprank.errors import TprankError


class Engine:
    def __init__(
        self, forward: Callable[[Batch], Floats], capacity: Capacity, prefix_cache: bool, speculation: bool
    ) -> None:
        self._forward = forward
        self.pool = BlockPool(capacity.kv_blocks, prefix_cache)
        self.scheduler = Scheduler(capacity, self.pool, speculation)
        self._encoder_cache = EncoderCache(capacity.tiles, capacity.vocab_size) if capacity.tiles else None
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
        if self._encoder_cache:
            chunks = self._encoder_cache.afford(chunks, self.scheduler.running)
        batch = batch_of(chunks, self.pool.take_copies())
        logits = self._forward(self._encoder_cache.fill(batch, chunks) if self._encoder_cache else batch)
        self._steps += 1
        self._sequences += len(chunks)
        self._computed += len(batch.tokens) + len(batch.source_tokens)

        # All positions count as computed before any task acts, because a beam may fork from any of its siblings.
        rows = [chunk.logit_rows for chunk in chunks]
        for chunk in chunks:
            self._mark_computed(chunk.sequence, chunk.length)
            if chunk.sequence.to_encode:
                self.pool.mark_encoded(chunk.sequence)

        outcomes: dict[Task, TprankError | None] = {}
        for chunk, count, end in zip(chunks, rows, accumulate(rows), strict=True):
            if count and outcomes.get(chunk.task) is None:
                outcomes[chunk.task] = self._advance(chunk, logits[end - count : end])
        for task, error in outcomes.items():
            if error or not task.sequences:
                self.remove(task)
        return outcomes

    def _mark_computed(self, sequence: Sequence, count: int) -> None:
        sequence.computed += count
        self.pool.publish(sequence, since=sequence.computed - count)

    def _advance(self, chunk: ScheduledChunk, logits: Floats) -> TprankError | None:
        task, sequence, _, draft = chunk
        before, generated = task.sequences, task.generated
        self._drafted += len(draft)
        try:
            for index, row in enumerate(logits):
                if draft and index:  # this row counts only if it was computed on the token that came
                    if sequence.tokens[sequence.computed :] != [draft[index - 1]]:
                        break
                    self._mark_computed(sequence, 1)
                    self._accepted += 1
                sequence.wanted += 1
                for parent, child in task.advance(sequence, row):
                    self.pool.share(parent, child, parent.computed)
        except TprankError as error:
            return error
        self.pool.trim(sequence)
        self._generated += task.generated - generated
        if task.sequences is not before:
            for old in set(before).difference(task.sequences):
                self.pool.release(old)
        return None

    def stats(self) -> dict[str, int]:
        return {
            "running": len(self.scheduler.running),
            "waiting": sum(map(len, self.scheduler.waiting.values())),
            "kv_tokens_used": len(self.pool.holders) * BLOCK_TOKENS,
            "kv_tokens_cached": self.pool.cached * BLOCK_TOKENS,
            "kv_tokens_total": self.pool.size * BLOCK_TOKENS,
            "steps": self._steps,
            "sequence_steps": self._sequences,
            "preemptions": self.scheduler.preemptions,
            "tokens_computed": self._computed,
            "tokens_generated": self._generated,
            "tokens_drafted": self._drafted,
            "tokens_accepted": self._accepted,
            "tiles_encoded": self._encoder_cache.encoded if self._encoder_cache else 0,
        }
