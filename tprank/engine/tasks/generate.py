"""Greedy decoding and sampling: `n` independent continuations of one prompt."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol, Self

from tprank.batch import Floats
from tprank.engine.sampler import Allowed, SamplingParams, Token, next_token
from tprank.engine.sequence import Sequence, Task
from tprank.engine.speculation.ngram import NgramProposer
from tprank.errors import InvalidRequest


class Detokenizer(Protocol):
    """One choice's text, as the engine needs it."""

    def push(self, token: int) -> bool:
        """Add a token; say whether the text now holds a stop string."""

    def close(self, stop_token: int | None = None) -> None:
        """No more tokens follow: release what was held back. A stop token adds no text, but may end a stop string."""

    def take(self) -> str:
        """The text released since the last call."""

    def fork(self) -> Self: ...


class Guide(Protocol):
    """One choice's place in a grammar. Its methods raise InvalidRequest if the grammar gives up."""

    def allowed(self) -> Allowed:
        """For each token, whether it may come next. Stop tokens may once the text is complete."""

    def push(self, token: int) -> bool:
        """Add a token other than a stop token; say whether nothing can follow it."""

    def fork(self) -> Self: ...


@dataclass
class Choice:
    """One answer as it grows. `unsent` and `text` are emptied by whoever reports them."""

    index: int
    text: Detokenizer
    guide: Guide | None = None
    length: int = 0
    unsent: list[Token] = field(default_factory=list)
    finish_reason: str | None = None

    def allowed(self) -> Allowed | None:
        return self.guide.allowed() if self.guide else None

    def push(self, token: Token, params: SamplingParams) -> None:
        self.unsent.append(token)
        self.length += 1
        full = self.length >= params.max_tokens
        if token.id in params.stop_ids:
            self.finish_reason = "length" if full and params.rules.last else "stop"
        elif self.text.push(token.id) or (self.guide and self.guide.push(token.id)):
            self.finish_reason = "stop"
        elif full:
            self.finish_reason = "length"
        if self.finish_reason:
            self.text.close(token.id if token.id in params.stop_ids else None)

    def fork(self, index: int = 0) -> "Choice":
        return Choice(index, self.text.fork(), self.guide and self.guide.fork(), self.length, list(self.unsent))


class GenerateTask(Task):
    def __init__(
        self,
        client: Hashable,
        prompt: list[int],
        params: SamplingParams,
        text: Detokenizer,
        resume: list[list[int]],
        guide: Guide | None = None,
    ) -> None:
        """`resume` has the ids that each choice produced before a break. They are replayed, and not reported again."""
        super().__init__(client, len(prompt))
        self.params = params
        self.choices = [Choice(0, text, guide).fork(index) for index in range(params.n)]
        self._choice_of: dict[Sequence, Choice] = {}
        self._proposers: defaultdict[Sequence, NgramProposer] = defaultdict(NgramProposer)
        for choice in self.choices:
            earlier = resume[choice.index] if choice.index < len(resume) else []
            self._replay(choice, earlier)
            if not choice.finish_reason:
                tokens = prompt + earlier
                self._choice_of[Sequence(tokens, wanted=len(tokens) - 1)] = choice
        self.sequences = tuple(self._choice_of)

    def _replay(self, choice: Choice, ids: list[int]) -> None:
        for token in ids:
            if choice.finish_reason:
                raise InvalidRequest(f"choice {choice.index} ended after {choice.length} of these tokens", "resume")
            choice.push(Token(token), self.params)
        choice.unsent.clear()
        choice.text.take()

    def draft(self, sequence: Sequence, least_chance: float) -> list[int]:
        room = self.params.max_tokens - self._choice_of[sequence].length - 1
        return self._proposers[sequence].propose(sequence.tokens, least_chance)[:room]

    def advance(self, sequence: Sequence, logits: Floats) -> list[tuple[Sequence, Sequence]]:
        # The prompt's last logits serve every choice that has yet to start.
        siblings = []
        if len(sequence.tokens) == self.prompt_length:
            siblings = [
                other for other, choice in self._choice_of.items() if not choice.length and not other.has_started
            ]
        for member in (sequence, *siblings):
            choice = self._choice_of[member]
            token = next_token(logits, member.tokens, self.prompt_length, choice.index, self.params, choice.allowed())
            choice.push(token, self.params)
            self.generated += 1
            if choice.finish_reason:
                del self._choice_of[member]
                self.sequences = tuple(self._choice_of)
            else:
                member.append(token.id)
        return [(sequence, sibling) for sibling in siblings if sibling in self._choice_of]
