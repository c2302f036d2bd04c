"""Which rows go into the next step.

Running tasks stand in a line, and a sequence may take blocks only from those behind it. Nobody passes the first, which
therefore always has the whole cache to draw on. Since every request fits the cache alone, every request ends.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from itertools import chain, count, takewhile, zip_longest
from operator import attrgetter
from typing import NamedTuple

from tprank.batch import Capacity
from tprank.engine.encoder_cache import EncoderCache
from tprank.engine.kv_cache import KVCacheManager
from tprank.engine.sequence import Sequence, Task, Tile
from tprank.engine.speculation.ngram import break_even

STEPS_BETWEEN_TILES = 8
"""A tile takes as long as a hundred tokens. Streams that didn't ask for it get this many steps before the next."""


def steps_in_flight(capacity: Capacity) -> int:
    """One for each stage. One more covers rank 0's own work, or in a pipeline a prompt's time on the links."""
    return capacity.stages + (capacity.stages > 1 or capacity.async_scheduling)


def prompt_tokens_a_step(backlog: int, most: int, stages: int) -> int:
    """A pipeline fills and drains in the time of a few steps, so a prompt should make many more of them."""
    return most if stages == 1 else min(most, max(-(-most // 4), backlog // (8 * stages)))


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
    def __init__(self, capacity: Capacity, cache: KVCacheManager, speculation: bool) -> None:
        self.running: list[Task] = []
        self.waiting: dict[Hashable, deque[Task]] = {}
        self.preemptions = 0
        self.may_draft = False  # whether the step that was scheduled last has rows and blocks to spare
        self.encoder_cache = EncoderCache(capacity.tiles, capacity.vocab_size) if capacity.tiles else None
        self._capacity = capacity
        self._cache = cache
        self._speculation = speculation
        self._step = 0
        self._encoder_step = -STEPS_BETWEEN_TILES  # the last that encoded anything
        self._encoder_turns: dict[Hashable, int] = {}  # when each client last had an input encoded
        self._encoder_clock = count()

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
            self._cache.release(sequence)

    def schedule(self, in_flight: list[int], *, is_ahead: bool = False) -> list[ScheduledChunk]:
        """The next step, given how many sequences await each one that is in a pipeline.

        If it `is_ahead` of the last step's results, its tokens may be placeholders, and no draft can follow those.
        It is empty only if a step is in flight.
        """
        if not self._capacity.cache_groups:
            return self._schedule_whole()
        ready, cache_is_tight = self._reserve_running()
        if not cache_is_tight and self.waiting:
            ready += self._admit(ready)
        if self.waiting:
            self._make_way()
        only_decodes = all(chunk.length == 1 for chunk in ready)
        if not ready or (only_decodes and len(in_flight) >= self._capacity.stages):
            return []
        self._step += 1
        if self._capacity.encoder_budget:
            ready = self._encodable(ready, is_pipelining=bool(in_flight))
        chunks = self._spend_budget(ready, sum(in_flight))
        self.may_draft = self._speculation and only_decodes and not (cache_is_tight or self.waiting or is_ahead)
        return self._with_drafts(chunks) if self.may_draft else chunks

    def _schedule_whole(self) -> list[ScheduledChunk]:
        """A step of a model that is only an encoder. It has no cache to admit tasks to, and no second budget."""
        tasks: dict[Hashable, list[Task]] = {}
        for task in chain(self.running, *self.waiting.values()):
            tasks.setdefault(task.client, []).append(task)
        lines = {
            client: (ScheduledChunk(task, each, each.gap) for task in own for each in task.sequences if each.gap)
            for client, own in tasks.items()
        }
        chunks = list(takewhile(attrgetter("length"), self._spend_encoder_budget(lines, self._capacity.encoder_budget)))
        for task in dict.fromkeys(chunk.task for chunk in chunks):
            if task not in self.running:
                self._promote(task.client)
        return chunks

    def _with_drafts(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Draft tokens get only rows and blocks that nothing else wants."""
        rows, least_chance = self._capacity.max_logit_rows - len(chunks), break_even(len(chunks))
        for index, chunk in enumerate(chunks if least_chance < 1 else ()):
            draft = chunk.task.draft(chunk.sequence, least_chance)[:rows]
            if draft and self._cache.extend(chunk.sequence, len(draft)):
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
            starting = not sequence.has_started
            if not sequence.gap or (starting and not self._start(task, sequence)):
                continue
            while not self._cache.reserve(sequence):
                tight = True
                if not line:
                    if starting:
                        self._cache.release(sequence)
                    return ready, True
                _, victim = line.pop()
                self.preemptions += victim.has_started
                self._cache.release(victim)
            ready.append(_begin(task, sequence))
        return ready, tight

    def _start(self, task: Task, sequence: Sequence) -> bool:
        """Give a sequence what is computed already. False while a sibling is still working on their prompt."""
        shared = task.prompt_length - 1  # its last token is left, for its logits
        siblings = task.sequences if task.shares_prompt else ()
        sibling = next((other for other in siblings if other.has_started), None)
        if sibling and (sibling.computed < shared or sibling.to_encode):
            return False
        if sibling and self._cache.can_fork(sibling, shared):
            self._cache.fork(sibling, sequence, shared)
        else:
            self._cache.attach_prefix(sequence)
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
            backlog[chunk.task.client] += chunk.length + chunk.sequence.to_encode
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
            self._cache.attach_prefix(sequence)
            if not self._cache.reserve(sequence):
                self._cache.release(sequence)
                return admitted
            self._promote(client)
            load[client] += len(task.sequences)
            backlog[client] += sequence.gap + sequence.to_encode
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
        if newcomer is not None and any(sequence.has_started for task in further for sequence in task.sequences):
            self._promote(newcomer)
            self.running.sort(key=lambda task: task is not firsts.get(task.client, task))

    def _encodable(self, ready: list[ScheduledChunk], *, is_pipelining: bool) -> list[ScheduledChunk]:
        """The gaps, each cut short before the first encoder input that this step can't have.

        At least one is left, unless other steps are in flight.
        """
        needy: dict[Hashable, list[ScheduledChunk]] = {}
        for chunk in ready:
            if chunk.sequence.encoder_inputs(chunk.length):
                within_reach = chunk._replace(length=min(chunk.length, self._capacity.max_batch_tokens))
                needy.setdefault(chunk.task.client, []).append(within_reach)
        if not needy:
            return ready
        budget = self._capacity.encoder_budget
        if self._capacity.tiles and self._step - self._encoder_step <= STEPS_BETWEEN_TILES:
            going = [(chunk.task, chunk.sequence) for chunk in ready]
            if is_pipelining:
                going += [(task, each) for task in self.running for each in task.sequences if not each.gap]
            streams = ((task, sequence) for task, sequence in going if sequence.computed >= task.prompt_length)
            if any(not sequence.tiles or task.client not in needy for task, sequence in streams):
                budget = 0
        lines = {client: iter(line) for client, line in needy.items()}
        cut = {chunk.sequence: chunk for chunk in self._spend_encoder_budget(lines, budget)}
        return [found for chunk in ready if (found := cut.get(chunk.sequence, chunk)).length]

    def _spend_encoder_budget(
        self, lines: Mapping[Hashable, Iterator[ScheduledChunk]], budget: int
    ) -> Iterator[ScheduledChunk]:
        """Each chunk, cut short before its first encoder input that doesn't fit. Clients take turns, a chunk each.

        No input passes one that doesn't fit, whose client keeps its turn, so small inputs can't starve large ones.
        One that is larger than the whole budget goes alone.
        """
        left = budget
        turns = self._encoder_turns = {client: self._encoder_turns.get(client, -1) for client in lines}
        rounds = zip_longest(*(lines[client] for client in sorted(lines, key=turns.__getitem__)))
        for chunk in filter(None, chain.from_iterable(rounds)):
            for start, item in chunk.sequence.encoder_inputs(chunk.length):
                cache, scope = self.encoder_cache, chunk.sequence.scope
                if cache and isinstance(item, Tile) and cache.use(item, scope):
                    continue
                fits = item.cost <= left or 0 < left == budget
                if not fits or (cache and isinstance(item, Tile) and not cache.add(item, scope)):
                    chunk, left = chunk._replace(length=max(0, start - chunk.sequence.computed)), 0
                    break
                left -= item.cost
                turns[chunk.task.client], self._encoder_step = next(self._encoder_clock), self._step
            yield chunk

    def _spend_budget(self, ready: list[ScheduledChunk], awaiting: int) -> list[ScheduledChunk]:
        """Cut the gaps down to one step: single tokens first, by turns if they are too many, then prompts."""
        tokens, rows = self._capacity.max_batch_tokens, self._capacity.max_logit_rows
        prompts = [chunk for chunk in ready if chunk.length > 1]
        singles = sorted((chunk for chunk in ready if chunk.length == 1), key=lambda chunk: chunk.sequence.last_step)
        most = min(tokens, rows)
        chunks = self._share_of_a_stage(singles, awaiting)[: most - most // 4 if prompts else most]
        backlog = sum(chunk.length for chunk in prompts)
        tokens = min(tokens - len(chunks), prompt_tokens_a_step(backlog, tokens, self._capacity.stages))
        rows -= len(chunks)
        if (chunks or awaiting) and any(task.is_streamed for task in self.running):
            tokens = min(tokens, self._capacity.prefill_beside_streams or tokens)

        # Short prompts pass long ones, but half of the tokens and of the logit rows are kept for the oldest.
        kept = kept_rows = 0
        if prompts:
            kept = min(prompts[0].length, (tokens + 1) // 2)
            kept_rows = min(prompts[0]._replace(length=kept).logit_rows, (rows + 1) // 2)
        for chunk in sorted(prompts, key=lambda chunk: chunk.length):
            if chunk is prompts[0]:
                kept = kept_rows = 0
            length = min(
                chunk.length, tokens - kept, chunk.sequence.wanted - chunk.sequence.computed + rows - kept_rows
            )
            if length > 0:
                chunks.append(chunk._replace(length=length))
                tokens -= length
                rows -= chunks[-1].logit_rows
        for chunk in chunks:
            chunk.sequence.last_step = self._step
        return chunks

    def _share_of_a_stage(self, singles: list[ScheduledChunk], awaiting: int) -> list[ScheduledChunk]:
        """So many that the streams make one step for each stage. Beams wait for each other, so they stay together."""
        count = -(-(len(singles) + awaiting) // self._capacity.stages)
        while count < len(singles) and singles[count].task is singles[count - 1].task and singles[count].task.in_step:
            count += 1
        return singles[:count]


def _begin(task: Task, sequence: Sequence) -> ScheduledChunk:
    if task.cached_tokens is None:
        cached = task.prompt_tokens * sequence.encoded if sequence.source else sequence.computed
        task.cached_tokens = min(cached, task.prompt_tokens)
    return ScheduledChunk(task, sequence, sequence.gap)
