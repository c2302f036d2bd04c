"""The engine of an encoder. Nothing outlives a step, so it has no cache: it only packs whole texts into steps."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Batch, Capacity, Floats
from tprank.engine.sequence import Sequence, Task
from tprank.errors import TprankError

Result = NDArray[Any] | TprankError


@dataclass(eq=False)
class PoolingSequence(Sequence):
    wanted: int = 0
    types: list[int] = field(default_factory=list)  # which text of a pair each token belongs to
    prompt_length: int = 0  # the first tokens, which are those of a prompt put before the text


class PoolingTask(Task):
    """A request's texts. `read(states, prompt_length)` makes a result of each; a refused one has its error already."""

    sequences: tuple[PoolingSequence, ...]

    def __init__(
        self,
        client: Hashable,
        texts: list[PoolingSequence | TprankError],
        read: Callable[[Floats, int], NDArray[Any]],
        about: dict[str, Any],
    ) -> None:
        accepted = tuple(text for text in texts if isinstance(text, PoolingSequence))
        super().__init__(client, sum(len(text.tokens) for text in accepted))
        self.sequences = accepted
        self.about = about  # what its reply says of all results
        self._texts, self._read = texts, read
        self._results: dict[PoolingSequence, Result] = {}

    @property
    def results(self) -> list[Result]:
        return [self._results[text] if isinstance(text, PoolingSequence) else text for text in self._texts]

    @property
    def begun(self) -> bool:
        return bool(self._results)

    def take(self, states: Floats) -> None:
        """The final states [tokens, width] of its first open text."""
        text, self.sequences = self.sequences[0], self.sequences[1:]
        with np.errstate(all="ignore"):
            result = self._read(states, text.prompt_length)
        finite = np.isfinite(states.sum()) and np.isfinite(result).all()
        self._results[text] = result if finite else TprankError("the model's output for this text is not finite")


class EncoderEngine:
    """Clients take turns, a text each, so a long list delays another client's text by a step or so."""

    def __init__(self, forward: Callable[[Batch], Floats], capacity: Capacity) -> None:
        """`forward` gives every row's final state. The longest text must fit one step."""
        self._forward = forward
        self._budget = capacity.max_batch_tokens
        self._queues: dict[Hashable, dict[PoolingTask, None]] = {}  # whose turn is next comes first
        self._steps = self._texts = self._computed = 0

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    @property
    def running(self) -> list[Task]:
        return [task for queue in self._queues.values() for task in queue]

    def add(self, task: Task) -> None:
        assert isinstance(task, PoolingTask)
        self._queues.setdefault(task.client, {})[task] = None

    def remove(self, task: Task) -> None:
        """Forget a task, whether it is waiting, running or gone already."""
        if isinstance(task, PoolingTask) and task in (queue := self._queues.get(task.client, {})):
            del queue[task]
            if not queue:
                del self._queues[task.client]

    def step(self) -> dict[Task, TprankError | None]:
        """Run one batch. Returns the tasks that it finished; a text's error is among its task's results."""
        chosen = self._schedule()
        batch = batch_of([text for _, text in chosen])
        states = self._forward(batch)
        self._steps += 1
        self._texts += len(chosen)
        self._computed += len(batch.tokens)
        finished: dict[Task, TprankError | None] = {}
        for (task, text), start in zip(chosen, batch.starts.tolist(), strict=False):
            task.take(states[start : start + len(text.tokens)])
            if not task.sequences:
                self.remove(task)
                finished[task] = None
        return finished

    def _schedule(self) -> list[tuple[PoolingTask, PoolingSequence]]:
        """Ends at the first text that doesn't fit. Its client keeps the turn, so short texts can't starve long ones."""
        lines = {
            client: ((task, text) for task in queue for text in task.sequences)
            for client, queue in self._queues.items()
        }
        chosen: list[tuple[PoolingTask, PoolingSequence]] = []
        room = self._budget
        while lines:
            for client, line in list(lines.items()):
                entry = next(line, None)
                if entry is None:
                    del lines[client]
                    continue
                room -= len(entry[1].tokens)
                if room < 0:
                    return chosen
                chosen.append(entry)
                self._queues[client] = self._queues.pop(client)
        return chosen

    def stats(self) -> dict[str, int]:
        tasks = [task for queue in self._queues.values() for task in queue]
        running = sum(task.begun for task in tasks)
        return dict.fromkeys(_UNUSED_STATS, 0) | {
            "running": running,
            "waiting": len(tasks) - running,
            "steps": self._steps,
            "sequence_steps": self._texts,
            "tokens_computed": self._computed,
        }


_UNUSED_STATS = (
    "kv_tokens_used",
    "kv_tokens_cached",
    "kv_tokens_total",
    "preemptions",
    "tokens_generated",
    "tokens_drafted",
    "tokens_accepted",
    "tiles_encoded",
)


def batch_of(texts: list[PoolingSequence]) -> Batch:
    lengths = [len(text.tokens) for text in texts]
    return Batch(
        tokens=np.fromiter(chain.from_iterable(text.tokens for text in texts), np.int32),
        positions=np.fromiter(chain.from_iterable(map(range, lengths)), np.int32),
        starts=np.array([0, *accumulate(lengths)], np.int32),
        block_tables=np.zeros((len(texts), 0), np.int32),
        copies=np.zeros((0, 2), np.int32),
        logit_rows=np.zeros(0, np.int32),
        token_types=np.fromiter(chain.from_iterable(text.types for text in texts), np.int32),
    )
