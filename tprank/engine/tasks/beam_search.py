"""Beam search, with transformers' scores and stopping rules."""

from collections.abc import Hashable
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from tprank.engine import memory
from tprank.engine.sampler import Candidates, RowNeed, RowResult, SamplingParams, Token, all_banned
from tprank.engine.sequence import Forks, Output, Sequence, Task
from tprank.engine.tasks.generate import Choice, Guide


@dataclass
class Beam:
    choice: Choice
    tokens: list[Token]
    score: float  # the sum of its tokens' penalised log-probabilities, added in float32 as in transformers
    candidates: list[tuple[float, Token]] | None = None  # its likeliest next tokens, scored, once it has logits


class BeamSearchTask(Task):
    """Beams are ordinary sequences and may get their logits in different steps; the search moves on with the last."""

    in_step = True

    def __init__(self, client: Hashable, prompt: list[int], params: SamplingParams, guide: Guide | None = None) -> None:
        super().__init__(client, len(prompt))
        self.params = params
        # Each step's beams are made while the last step's are still there, and alternatives are kept to the end.
        alternatives = params.num_beams * params.max_tokens * (params.logprobs or 0)
        self.memory_bytes += memory.of_sequences(2 * params.num_beams, len(prompt))
        self.memory_bytes += memory.of_records(alternatives + len(params.logit_bias))
        self._beams = {self._sequence(list(prompt)): Beam(Choice(0, guide), [], 0.0)}
        self._finished: list[Beam] = []
        self._masked = False
        self.sequences = tuple(self._beams)

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        mask = self._beams[sequence].choice.allowed()
        self._masked = mask is not None
        return [RowNeed(rows, Candidates(self.params, sequence.tokens, self.prompt_length, mask))]

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        beam, (tokens, scores) = self._beams[sequence], results[0]
        sums = scores + np.float32(beam.score)
        beam.candidates = [pair for pair in zip(sums.tolist(), tokens, strict=True) if pair[0] > -np.inf]
        if any(other.candidates is None for other in self._beams.values()):
            return []
        return self._select(length=beam.choice.length + 1)

    def _select(self, length: int) -> Forks:
        width = self.params.num_beams
        ranked = sorted(
            [(*candidate, parent) for parent, beam in self._beams.items() for candidate in beam.candidates or ()],
            key=itemgetter(0),
            reverse=True,
        )
        survivors: list[tuple[Sequence, Beam]] = []
        for position, (score, token, parent) in enumerate(ranked):
            if len(survivors) == width or (position >= width and length == self.params.max_tokens):
                break
            if position >= width and token.id in self.params.stop_ids:
                continue
            choice, tokens = self._beams[parent].choice.fork(), [*self._beams[parent].tokens, token]
            choice.push(token.id, self.params)
            if not choice.finish_reason:
                survivors.append((parent, Beam(choice, tokens, score)))
            elif position < width:
                self._finished.append(Beam(choice, tokens, self._normalised(score, length)))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[:width]

        if not survivors or self._cannot_improve(survivors[0][1].score, length):
            self._conclude()
            return []
        self._beams, forks = {}, []
        for parent, beam in survivors:
            child = self._sequence([*parent.tokens, beam.tokens[-1].id])
            self._beams[child] = beam
            forks.append((parent, child))
        self.sequences = tuple(self._beams)
        return forks

    def _sequence(self, tokens: list[int]) -> Sequence:
        """Beams fit the cache only if they share their prompt, also when they start again after preemption."""
        return Sequence(tokens, wanted=len(tokens) - 1, fork_point=self.prompt_length - 1)

    def _normalised(self, score: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.float32(score) / np.float32(length**self.params.length_penalty))

    def _cannot_improve(self, best_running: float, length: int) -> bool:
        params = self.params
        if len(self._finished) < params.num_beams:
            return False
        if params.early_stopping is True:
            return True
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = params.max_tokens
        return self._normalised(best_running, length) <= self._finished[-1].score

    def _conclude(self) -> None:
        if len(self._finished) < (1 if self._masked else self.params.n):  # a grammar may have fewer texts than `n`
            raise all_banned(self._masked)
        best = enumerate(self._finished[: self.params.n])
        self._outputs = [Output(number, beam.tokens, beam.choice.finish_reason) for number, beam in best]
        self.sequences = ()
