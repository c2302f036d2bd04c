"""Embedding and classification: each text goes through the model, and its final states go to the frontend."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from tprank.batch import Floats
from tprank.engine import memory
from tprank.engine.sampler import RowNeed, RowResult
from tprank.engine.sequence import EncoderInput, Forks, Output, Sequence, Task


@dataclass(eq=False)
class PoolingSequence(Sequence):
    """An encoder takes it whole. A decoder takes it like any prompt, and gives the states from `wanted` on."""

    wanted: int = 0

    @property
    def cost(self) -> int:
        return len(self.tokens)

    def encoder_inputs(self, length: int) -> list[tuple[int, EncoderInput]]:
        return [(0, self)]


class PoolingTask(Task):
    shares_prompt = False

    def __init__(self, client: Hashable, texts: Mapping[int, Sequence], width: int) -> None:
        """The states are the last `width` columns of the model's rows."""
        super().__init__(client, sum(len(text.tokens) for text in texts.values()))
        self._numbers: dict[Sequence, int] = {text: number for number, text in texts.items()}
        self._missing = {text: len(text.tokens) - text.wanted for text in self._numbers}
        self._earlier: dict[Sequence, list[Floats]] = {}
        self._width = width
        results = len(texts) * width * np.float32().itemsize
        self.memory_bytes += memory.of_sequences(len(texts)) + results
        self.sequences = tuple(self._numbers)

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        return [RowNeed(rows, None)]

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        assert results[0].values is not None
        states = results[0].values[:, -self._width :]
        self._missing[sequence] -= len(states)
        if self._missing[sequence]:
            self._earlier.setdefault(sequence, []).append(states.copy())
            return []
        done = self.sequences.index(sequence)
        self.sequences = self.sequences[:done] + self.sequences[done + 1 :]
        states = np.concatenate([*self._earlier.pop(sequence, ()), states])
        self._outputs.append(Output(self._numbers[sequence], [], states=states))
        return []
