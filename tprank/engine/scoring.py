"""The log-probabilities of given tokens."""

from collections.abc import Hashable

from tprank.batch import Floats
from tprank.engine.sampling import log_softmax
from tprank.engine.sequence import Sequence, Task


class Scoring(Task):
    def __init__(self, client: Hashable, context: list[int], targets: list[int]) -> None:
        super().__init__(client, len(context))
        self.targets = targets
        self.logprobs: list[float] = []
        if targets:
            self.sequences = (Sequence(context + targets[:-1], wanted=len(context) - 1),)

    def advance(self, sequence: Sequence, logits: Floats) -> list[tuple[Sequence, Sequence]]:
        self.logprobs.append(float(log_softmax(logits)[self.targets[len(self.logprobs)]]))
        if len(self.logprobs) == len(self.targets):
            self.sequences = ()
        return []
