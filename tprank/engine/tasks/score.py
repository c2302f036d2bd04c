"""The log-probabilities of given tokens."""

from collections.abc import Hashable

from tprank.engine.sampler import Logprobs, RowNeed, RowResult
from tprank.engine.sequence import Forks, Output, Sequence, Task


class ScoreTask(Task):
    def __init__(self, client: Hashable, context: list[int], targets: list[int], alternatives: int = 0) -> None:
        super().__init__(client, len(context))
        self._unscored, self._alternatives = targets, alternatives
        if targets:
            self.sequences = (Sequence(context + targets[:-1], wanted=len(context) - 1),)

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        return [RowNeed(rows, Logprobs(self._unscored[: rows.stop - rows.start], self._alternatives))]

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        self._outputs.append(Output(0, results[0].tokens))
        self._unscored = self._unscored[len(results[0].tokens) :]
        if not self._unscored:
            self.sequences = ()
        return []
