"""The log-probabilities of given tokens."""

from collections.abc import Hashable

from tprank.engine import memory
from tprank.engine.sampler import Logprobs, RowNeed, RowResult
from tprank.engine.sequence import Forks, Output, Sequence, Task


class ScoreTask(Task):
    def __init__(self, client: Hashable, context: list[int], targets: list[int], alternatives: int = 0) -> None:
        super().__init__(client, len(context))
        self._unasked, self._unscored, self._alternatives = targets, len(targets), alternatives
        self.memory_bytes += memory.of_sequences(1) + memory.of_tokens(len(targets))
        self.memory_bytes += memory.of_records(len(targets) * (1 + alternatives))
        if targets:
            self.sequences = (Sequence(context + targets[:-1], wanted=len(context) - 1),)

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        count = rows.stop - rows.start
        targets, self._unasked = self._unasked[:count], self._unasked[count:]
        return [RowNeed(rows, Logprobs(targets, self._alternatives))]

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        self._outputs.append(Output(0, results[0].tokens))
        self._unscored -= len(results[0].tokens)
        if not self._unscored:
            self.sequences = ()
        return []
