"""The log-probabilities of given tokens."""

from collections.abc import Hashable

from tprank.batch import Floats
from tprank.engine.sampler import Token, describe, log_softmax
from tprank.engine.sequence import Sequence, Task


class ScoreTask(Task):
    def __init__(
        self, client: Hashable, context: list[int], targets: list[int], alternatives: int | None = None
    ) -> None:
        super().__init__(client, len(context))
        self.targets = targets
        self.alternatives = alternatives
        self.scored: list[Token] = []
        if targets:
            self.sequences = (Sequence(context + targets[:-1], wanted=len(context) - 1),)

    @property
    def logprobs(self) -> list[float | None]:
        return [token.logprob for token in self.scored]

    def advance(self, sequence: Sequence, logits: Floats) -> list[tuple[Sequence, Sequence]]:
        self.scored.append(describe(self.targets[len(self.scored)], log_softmax(logits), self.alternatives or 0))
        if len(self.scored) == len(self.targets):
            self.sequences = ()
        return []
