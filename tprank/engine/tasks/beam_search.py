"""Beam search, with transformers' scores and stopping rules."""

from collections.abc import Hashable
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from tprank.batch import Floats
from tprank.engine.sampler import SamplingParams, Token, all_banned, describe, largest, log_softmax, penalise
from tprank.engine.sequence import Sequence, Task
from tprank.engine.tasks.generate import Choice, Detokenizer, Guide


@dataclass
class Beam:
    choice: Choice
    score: float  # the sum of its tokens' penalised log-probabilities, added in float32 as in transformers
    candidates: list[tuple[float, int]] | None = None  # its likeliest next tokens' scores and ids, once it has logits
    described: dict[int, Token] | None = None  # those tokens with their log-probabilities, if wanted


class BeamSearchTask(Task):
    """Beams are ordinary sequences and may get their logits in different steps; the search moves on with the last."""

    def __init__(
        self, client: Hashable, prompt: list[int], params: SamplingParams, text: Detokenizer, guide: Guide | None = None
    ) -> None:
        super().__init__(client, len(prompt))
        self.params = params
        self.choices: list[Choice] = []  # filled at the end, best first
        self._beams = {self._sequence(list(prompt)): Beam(Choice(0, text, guide), 0.0)}
        self._finished: list[Beam] = []
        self._guided = guide is not None
        self.sequences = tuple(self._beams)

    def advance(self, sequence: Sequence, logits: Floats) -> list[tuple[Sequence, Sequence]]:
        beam, alternatives = self._beams[sequence], self.params.logprobs
        logprobs = log_softmax(logits)
        scores = penalise(logprobs, sequence.tokens, self.prompt_length, self.params, beam.choice.allowed())
        if self.params.rules.renormalise and scores.max() > -np.inf:
            scores = log_softmax(scores)
        # Twice as many that go on as there are beams leave room for stop strings among them.
        ids = largest(scores, 2 * self.params.num_beams + len(self.params.stop_ids))
        sums = scores[ids] + np.float32(beam.score)
        beam.candidates = [pair for pair in zip(sums.tolist(), ids.tolist(), strict=True) if pair[0] > -np.inf]
        if alternatives is not None:
            top = describe(0, logprobs, alternatives).alternatives
            beam.described = {token: Token(token, float(logprobs[token]), top) for _, token in beam.candidates}
        if any(other.candidates is None for other in self._beams.values()):
            return []
        return self._select(length=beam.choice.length + 1)

    def _select(self, length: int) -> list[tuple[Sequence, Sequence]]:
        width = self.params.num_beams
        ranked = sorted(
            [(*candidate, parent) for parent, beam in self._beams.items() for candidate in beam.candidates or ()],
            key=itemgetter(0),
            reverse=True,
        )
        survivors: list[tuple[Sequence, Beam]] = []
        for place, (score, token, parent) in enumerate(ranked):
            if len(survivors) == width or (place >= width and length == self.params.max_tokens):
                break
            if place >= width and token in self.params.stop_ids:
                continue
            choice, described = self._beams[parent].choice.fork(), self._beams[parent].described
            choice.push(described[token] if described else Token(token), self.params)
            if not choice.finish_reason:
                survivors.append((parent, Beam(choice, score)))
            elif place < width:
                self._finished.append(Beam(choice, self._normalised(score, length)))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[:width]

        if not survivors or self._cannot_improve(survivors[0][1].score, length):
            self._conclude()
            return []
        self._beams, forks = {}, []
        for parent, beam in survivors:
            child = self._sequence([*parent.tokens, beam.choice.unsent[-1].id])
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
        if len(self._finished) < (1 if self._guided else self.params.n):  # a grammar may have fewer texts than `n`
            raise all_banned(self._guided)
        self.choices = [beam.choice for beam in self._finished[: self.params.n]]
        for index, choice in enumerate(self.choices):
            choice.index = index
            self.generated += choice.length
        self.sequences = ()
