"""Which rows go into the next step.

Running tasks stand in a line, and a sequence may take blocks only from those behind it. Nobody passes the first, which
therefore always has the whole cache to draw on. Since every request fits the cache alone, every request ends.
"""

from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

from tprank.batch import Capacity
from tprank.engine.kv_cache import BlockPool
from tprank.engine.sequence import Sequence, Task
from tprank.engine.speculation.ngram import break_even

PREFILL_BESIDE_STREAMS = 96
"""Prompt tokens a step while others decode: enough for the matmuls' full speed, few enough to keep streams smooth."""


class ScheduledChunk(NamedTuple):
    """The next `length` uncomputed positions of a sequence, and after them any guesses at what follows."""

    task: Task
    sequence: Sequence
    length: int
    draft: tuple[int, ...] = ()

    @property
    def logit_rows(self) -> int:
        return max(0, self.sequence.computed + self.length - self.sequence.wanted) + len(self.draft)


class Scheduler:
    def __init__(self, capacity: Capacity, pool: BlockPool, speculation: bool) -> None:
        self.running: list[Task] = []
        self.waiting: dict[Hashable, deque[Task]] = {}
        self.preemptions = 0
        self._capacity = capacity
        self._pool = pool
        self._speculation = speculation
        self._step = 0

    def add(self, task: Task) -> None:
        self.waiting.setdefault(task.client, deque()).append(task)

    def remove(self, task: Task) -> None:
        if task in self.running:
            self.running.remove(task)
        elif task in self.waiting.get(task.client, ()):
            self.waiting[task.client].remove(task)
            if not self.waiting[task.client]:
                del self.waiting[task.client]
        for sequence in task.sequences:
            self._pool.release(sequence)

    def schedule(self) -> list[ScheduledChunk]:
        self._step += 1
        ready, cache_is_tight = self._reserve_running()
        if not cache_is_tight and self.waiting:
            ready += self._admit(ready)
        if self.waiting:
            self._make_way()
        chunks = self._spend_budget(self._encodable(ready) if self._capacity.max_source_tokens else ready)
        if self._speculation and not (cache_is_tight or self.waiting) and all(chunk.length == 1 for chunk in ready):
            return self._with_drafts(chunks)
        return chunks

    def _with_drafts(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Guesses get only rows and blocks that nothing else wants."""
        rows, least_chance = self._capacity.max_logit_rows - len(chunks), break_even(len(chunks))
        for index, chunk in enumerate(chunks if least_chance < 1 else ()):
            draft = chunk.task.draft(chunk.sequence, least_chance)[:rows]
            if draft and self._pool.extend(chunk.sequence, len(draft)):
                chunks[index] = chunk._replace(draft=tuple(draft))
                rows -= len(draft)
        return chunks

    def _reserve_running(self) -> tuple[list[ScheduledChunk], bool]:
        """The whole gap of each running sequence that has room for it, and whether any was short of room."""
        line = deque((task, sequence) for task in self.running for sequence in task.sequences)
        ready: list[ScheduledChunk] = []
        tight = False
        while line:
            task, sequence = line.popleft()
            starting = not sequence.blocks
            if not sequence.gap or (starting and not self._start(task, sequence)):
                continue
            while not self._pool.reserve(sequence):
                tight = True
                if not line:
                    if starting:
                        self._pool.release(sequence)
                    return ready, True
                _, victim = line.pop()
                self.preemptions += bool(victim.blocks)
                self._pool.release(victim)
            ready.append(_begin(task, sequence))
        return ready, tight

    def _start(self, task: Task, sequence: Sequence) -> bool:
        """Give a sequence what is computed already. False while a sibling is still working on their prompt."""
        shared = task.prompt_length - 1  # its last token is left, for its logits
        sibling = next((other for other in task.sequences if other.blocks), None)
        if sibling is None:
            self._pool.attach_prefix(sequence)
        elif sibling.computed < shared or sibling.to_encode:
            return False
        else:
            self._pool.share(sibling, sequence, shared)
        return True

    def _admit(self, ready: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Start waiting tasks, always of the client that has the fewest sequences running.

        A client with nothing running needs only room in the cache. Its further tasks wait until a step has rows to
        spare for them, which also lets them find their forerunner's prompt in the prefix cache.
        """
        load: Counter[Hashable] = Counter()
        backlog: Counter[Hashable] = Counter()
        for task in self.running:
            load[task.client] += len(task.sequences)
        for chunk in ready:
            backlog[chunk.task.client] += chunk.length + len(chunk.sequence.to_encode)
        admitted: list[ScheduledChunk] = []
        while True:
            has_rows = load.total() < self._capacity.max_logit_rows
            clients = [
                client
                for client in self.waiting
                if not load[client] or (has_rows and backlog[client] < self._capacity.max_batch_tokens)
            ]
            if not clients:
                return admitted
            client = min(clients, key=load.__getitem__)
            task = self.waiting[client][0]
            sequence = task.sequences[0]
            self._pool.attach_prefix(sequence)
            if not self._pool.reserve(sequence):
                self._pool.release(sequence)
                return admitted
            self._promote(client)
            load[client] += len(task.sequences)
            backlog[client] += sequence.gap + len(sequence.to_encode)
            admitted.append(_begin(task, sequence))

    def _promote(self, client: Hashable) -> None:
        queue = self.waiting.pop(client)  # to the back of the round
        self.running.append(queue.popleft())
        if queue:
            self.waiting[client] = queue

    def _make_way(self) -> None:
        """If the cache has no room for a client with nothing running, put it ahead of others' further tasks."""
        firsts = {task.client: task for task in reversed(self.running)}
        newcomer = next((client for client in self.waiting if client not in firsts), None)
        further = (task for task in self.running if task is not firsts[task.client])
        if newcomer is not None and any(sequence.blocks for task in further for sequence in task.sequences):
            self._promote(newcomer)
            self.running.sort(key=lambda task: task is not firsts.get(task.client, task))

    def _encodable(self, ready: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Without the sequences whose sources must wait. The first in line that doesn't fit is first next time."""
        room, fitting = self._capacity.max_source_tokens, []
        for chunk in ready:
            room -= len(chunk.sequence.to_encode)
            if room >= 0 or not chunk.sequence.to_encode:
                fitting.append(chunk)
        return fitting

    def _spend_budget(self, ready: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Cut the gaps down to one step: single tokens first, by turns if they are too many, then prompts."""
        tokens, rows = self._capacity.max_batch_tokens, self._capacity.max_logit_rows
        prompts = [chunk for chunk in ready if chunk.length > 1]
        singles = sorted((chunk for chunk in ready if chunk.length == 1), key=lambda chunk: chunk.sequence.last_step)
        room = min(tokens, rows)
        chunks = singles[: room - room // 4 if prompts else room]
        tokens -= len(chunks)
        rows -= len(chunks)
        if chunks:
            tokens = min(tokens, PREFILL_BESIDE_STREAMS)

        # Short prompts pass long ones, but half of the tokens and of the logit rows are kept for the oldest.
        kept = kept_rows = 0
        if prompts:
            kept = min(prompts[0].length, (tokens + 1) // 2)
            kept_rows = min(prompts[0]._replace(length=kept).logit_rows, (rows + 1) // 2)
        for chunk in sorted(prompts, key=lambda chunk: chunk.length):
            if chunk is prompts[0]:
                kept = kept_rows = 0
            count = min(chunk.length, tokens - kept, chunk.sequence.wanted - chunk.sequence.computed + rows - kept_rows)
            if count > 0:
                chunks.append(chunk._replace(length=count))
                tokens -= count
                rows -= chunks[-1].logit_rows
        for chunk in chunks:
            chunk.sequence.last_step = self._step
        return chunks


def _begin(task: Task, sequence: Sequence) -> ScheduledChunk:
    if task.cached_tokens is None:
        cached = task.prompt_tokens * sequence.encoded if sequence.source else sequence.computed
        task.cached_tokens = min(cached, task.prompt_tokens)
    return ScheduledChunk(task, sequence, sequence.gap)
