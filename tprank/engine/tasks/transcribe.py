"""A window of speech: one step that tells its language and whether anybody speaks, and then a generation."""

import math
from collections.abc import Callable, Hashable

from tprank.engine.sampler import Logprobs, RowNeed, RowResult
from tprank.engine.sequence import Forks, Output, Sequence, Task


class TranscribeTask(Task):
    """Both parts read one copy of the window's keys and values, so it is encoded once."""

    def __init__(
        self,
        client: Hashable,
        start_id: int,
        no_speech_id: int,
        languages: list[int],
        generation: Callable[[int | None], Task],
    ) -> None:
        """`generation` makes the second part, given the likeliest of the `languages` if there are any."""
        super().__init__(client, 1)
        self.no_speech_prob = 0.0
        self.language_id: int | None = None
        self._no_speech_id, self._languages, self._make_generation = no_speech_id, languages, generation
        self._generation: Task | None = None
        self.sequences = (Sequence([start_id], wanted=0),)

    def take_outputs(self) -> list[Output]:
        return self._generation.take_outputs() if self._generation else []

    def can_look_ahead(self, sequence: Sequence) -> bool:
        return self._generation is not None and self._generation.can_look_ahead(sequence)

    def look_ahead(self, sequence: Sequence, placeholder: int) -> None:
        assert self._generation
        self._generation.look_ahead(sequence, placeholder)

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        if self._generation:
            return self._generation.needs(sequence, rows, draft)
        return [RowNeed(rows, Logprobs([self._no_speech_id], 0)), RowNeed(rows, None)]

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        if self._generation:
            forks = self._generation.advance(sequence, results)
            self.sequences = self._generation.sequences
            return forks
        no_speech, row = results
        self.no_speech_prob = math.exp(no_speech.tokens[0].logprob or 0)
        if self._languages:
            self.language_id = self._languages[row.values[0, self._languages].argmax()]
        self._generation = generation = self._make_generation(self.language_id)
        self.sequences, self.in_step = generation.sequences, generation.in_step
        self.prompt_length = generation.prompt_length
        sequence.computed = 0  # a prompt may come before the start token, so the child inherits only the source
        return [(sequence, self.sequences[0])]
