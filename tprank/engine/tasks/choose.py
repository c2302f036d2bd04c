"""The log-probabilities of several answers to one prompt, which is computed once."""

from collections.abc import Hashable

from tprank.engine import memory
from tprank.engine.sampler import Logprobs, RowNeed, RowResult, Token
from tprank.engine.sequence import Forks, Output, Sequence, Task


class ChooseTask(Task):
    """An answer's output has its own tokens, and then each of the tokens that could end it."""

    def __init__(self, client: Hashable, prompt: list[int], answers: list[list[int]], endings: list[int]) -> None:
        super().__init__(client, len(prompt))
        self._answers, self._endings = answers, endings
        scored = sum(len(answer) + len(endings) for answer in answers)
        self.memory_bytes += memory.of_sequences(len(answers), len(prompt)) + memory.of_records(scored)
        self._prompt = Sequence(prompt, wanted=len(prompt) - 1)
        self._scored: dict[Sequence, tuple[int, list[Token]]] = {}
        self.sequences = (self._prompt,)

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        needs = []
        for position, row in enumerate(range(rows.start, rows.stop), sequence.wanted):
            if sequence is self._prompt:
                targets = [answer[0] for answer in self._answers]
            else:
                targets = sequence.tokens[position + 1 : position + 2] or self._endings
            needs += [RowNeed(slice(row, row + 1), Logprobs([target], 0)) for target in targets]
        return needs

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        tokens, forks = [result.tokens[0] for result in results], []
        if sequence is self._prompt:
            for number, (answer, first) in enumerate(zip(self._answers, tokens, strict=True)):
                child = Sequence(sequence.tokens + answer, wanted=self.prompt_length)
                self._scored[child] = number, [first]
                forks.append((sequence, child))
        else:
            number, scored = self._scored[sequence]
            scored += tokens
            if len(scored) == len(self._answers[number]) + len(self._endings):
                self._outputs.append(Output(*self._scored.pop(sequence)))
        self.sequences = tuple(self._scored)
        return forks
