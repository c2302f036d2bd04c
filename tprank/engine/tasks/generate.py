"""Greedy decoding and sampling: `n` independent continuations of one prompt."""

from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol, Self

from tprank.engine import memory
from tprank.engine.sampler import Allowed, RowNeed, RowResult, Sample, SamplingParams, Token
from tprank.engine.sequence import Forks, Output, Sequence, Task
from tprank.engine.speculation.ngram import NgramProposer
from tprank.errors import InvalidRequest


class Guide(Protocol):
    """One choice's state in a grammar. Its methods raise InvalidRequest if the grammar gives up."""

    def allowed(self) -> Allowed | None:
        """The mask of tokens that may come next, or None for all. Stop tokens may once the text is complete."""

    def push(self, token: int) -> bool:
        """Add a token other than a stop token; say whether nothing can follow it."""

    def fork(self) -> Self: ...


@dataclass
class Choice:
    """One answer as it grows."""

    number: int
    guide: Guide | None = None
    length: int = 0
    finish_reason: str | None = None

    def allowed(self) -> Allowed | None:
        return self.guide.allowed() if self.guide else None

    def push(self, token: int, params: SamplingParams) -> None:
        self.length += 1
        full = self.length >= params.max_tokens
        if token in params.stop_ids:
            self.finish_reason = "length" if full and params.rules.last else "stop"
        elif self.guide and self.guide.push(token):
            self.finish_reason = "stop"
        elif full:
            self.finish_reason = "length"

    def fork(self, number: int = 0) -> "Choice":
        return Choice(number, self.guide and self.guide.fork(), self.length)

    def masks(self, draft: tuple[int, ...], params: SamplingParams) -> list[Allowed | None]:
        """The mask of its next token, and of the one after each draft token as far as it could go on with those."""
        masks, ahead = [self.allowed()], self.fork() if draft else self
        with suppress(InvalidRequest):  # raised again if the choice does get there
            for token in draft:
                if masks[-1] is not None and not masks[-1][token]:
                    break
                ahead.push(token, params)
                if ahead.finish_reason:
                    break
                masks.append(ahead.allowed())
        return masks


class GenerateTask(Task):
    def __init__(
        self,
        client: Hashable,
        prompt: list[int],
        params: SamplingParams,
        resume: list[list[int]] | None = None,
        guide: Guide | None = None,
    ) -> None:
        """A task whose first outputs are `resume`: the ids that each choice produced before a break."""
        super().__init__(client, len(prompt))
        self.params = params
        copied = len(prompt) if params.max_tokens > 1 else 0  # a choice that ends with its first token never grows
        self.memory_bytes += memory.of_sequences(params.n, copied) + memory.of_records(len(params.logit_bias))
        self.memory_bytes += memory.of_tokens(sum(map(len, resume or ())))
        self._prompt = prompt  # choices share it until they grow, so a task that is refused or waits copies nothing
        self._choices = {
            Sequence(prompt, wanted=len(prompt) - 1): Choice(0, guide).fork(number) for number in range(params.n)
        }
        self.sequences = tuple(self._choices)
        self._served: dict[Sequence, list[Sequence]] = {}  # the other choices that a sequence's row in flight starts
        self._proposers: defaultdict[Sequence, NgramProposer] = defaultdict(NgramProposer)
        for sequence, ids in zip(self.sequences, resume or (), strict=False):
            self._extend(sequence, [Token(token) for token in ids])

    def draft(self, sequence: Sequence, least_chance: float) -> list[int]:
        left = self.params.max_tokens - self._choices[sequence].length - 1
        return self._proposers[sequence].propose(sequence.tokens, least_chance)[:left]

    def next_guess(self, sequence: Sequence, draft: list[int]) -> Sample | None:
        """With the choice's own random number, so that two models which agree pick the same token."""
        choice, params = self._choices[sequence], replace(self.params, logprobs=0)
        if choice.length + len(draft) + 1 >= params.max_tokens or params.stop_ids.intersection(draft):
            return None
        tokens, length = sequence.tokens + draft, choice.length + len(draft)
        return Sample(params, tokens, self.prompt_length, length, choice.number, (), [None])

    def can_look_ahead(self, sequence: Sequence) -> bool:
        """A grammar's next mask needs the token, and choices that fork from a sequence need it to stand still."""
        return not (self._choices[sequence].guide or sequence in self._served or self.limit)

    def look_ahead(self, sequence: Sequence, placeholder: int) -> None:
        if self._choices[sequence].length + 1 < self.params.max_tokens:
            self._append(sequence, placeholder)

    def finish_choice(self, number: int) -> None:
        for sequence in [sequence for sequence, choice in self._choices.items() if choice.number == number]:
            del self._choices[sequence]
            for member in self._served.pop(sequence, ()):  # they must compute their own logits after all
                member.wanted = len(member.tokens) - 1
        self.sequences = tuple(self._choices)

    def needs(self, sequence: Sequence, rows: slice, draft: tuple[int, ...]) -> list[RowNeed]:
        needs = [RowNeed(rows, self._sample(sequence, draft))]
        if len(sequence.tokens) == self.prompt_length:  # its last logits serve every choice that has yet to start
            for other, choice in self._choices.items():
                if not (choice.length or other.is_pending or other.has_started) and other.gap:
                    needs.append(RowNeed(rows, self._sample(other, ())))
                    self._served.setdefault(sequence, []).append(other)
                    other.wanted = len(other.tokens)
        return needs

    def advance(self, sequence: Sequence, results: list[RowResult]) -> Forks:
        forks = []
        for member, result in zip([sequence, *self._served.pop(sequence, ())], results, strict=True):
            if member in self._choices:
                self._extend(member, result.tokens)
                forks += [(sequence, member)] if member is not sequence and member in self._choices else []
        return forks

    def _sample(self, sequence: Sequence, draft: tuple[int, ...]) -> Sample:
        choice, params, length = self._choices[sequence], self.params, len(sequence.tokens) - self.prompt_length
        masks = choice.masks(draft, params)
        return Sample(params, sequence.tokens, self.prompt_length, length, choice.number, draft, masks)

    def _append(self, sequence: Sequence, token: int) -> None:
        if sequence.tokens is self._prompt:
            sequence.tokens = list(self._prompt)
        sequence.append(token)

    def _extend(self, sequence: Sequence, tokens: list[Token]) -> None:
        choice = self._choices[sequence]
        before = choice.length
        for token in tokens:
            choice.push(token.id, self.params)
            if choice.finish_reason:
                self.finish_choice(choice.number)
                break
            self._append(sequence, token.id)
        self._outputs.append(Output(choice.number, tokens[: choice.length - before], choice.finish_reason))
