"""Embedding and classification: each text goes through the model whole, and its final states go to the frontend."""

from collections.abc import Hashable
from dataclasses import dataclass

from tprank.engine.sampler import RowNeed, RowResult
from tprank.engine.sequence import EncoderInput, Forks, Output, Sequence, Task


@dataclass(eq=False)
class PoolingSequence(Sequence):
    wanted: int = 0

    @property
    def cost(self) -> int:
        return len(self.tokens)

    def encoder_inputs(self, length: int) -> list[tuple[int, EncoderInput]]:
        return [(0, self)]


class PoolingTask(Task):
    def __init__(self, client: Hashable, texts: dict[int, PoolingSequence]) -> None:
        super().__init__(client, sum(len(text.tokens) for text in texts.values()))
        self._numbers: dict[Sequence, int] = {text: number for number, text in texts.items()}
        self.sequences = tuple(self._numbers)

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        return [RowNeed(rows, None)]

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        assert sequence is self.sequences[0]
        self.sequences = self.sequences[1:]
        self._outputs.append(Output(self._numbers[sequence], [], states=results[0].values))
        return []
