"""From a text or a pair of texts to the sequence that a pooling model reads, with its special tokens and truncation."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from tprank.engine.sequence import Sequence, Source
from tprank.engine.tasks.pooling import PoolingSequence
from tprank.errors import InvalidRequest
from tprank.frontend.escapes import EscapedText
from tprank.frontend.pooling_template import InputTemplate
from tprank.frontend.prompts import beyond_context
from tprank.frontend.tokenizer import ModelTokenizer, blaming
from tprank.models.pooling.classifier import Classifier
from tprank.protocol.faults import quote

_NO_PAIR = "this model and its tokenizer can't encode a pair of texts"
_WHOLE_CHARS = 2**16  # up to this, a text may fit however long it is for its tokens: normalisers drop characters


@dataclass(frozen=True)
class Frame:
    """What a tokenizer puts round one text or two. A slot is a special token's id, or None for a text, and a type."""

    slots: tuple[tuple[int | None, int], ...]

    @classmethod
    def learn(cls, hf_tokenizer: Any, *texts: str) -> Self:
        """The frame of an example. That suits every kind of tokenizer, and sets no truncation on a fast one."""
        typed = "token_type_ids" in hf_tokenizer.model_input_names
        example = hf_tokenizer(*texts, return_special_tokens_mask=True, return_token_type_ids=typed)
        ids = example["input_ids"]
        kinds, owners = example.get("token_type_ids"), example.sequence_ids() if example.is_fast else None
        blank = [0] * len(ids)
        marked = zip(ids, example["special_tokens_mask"], kinds or blank, owners or blank, strict=True)
        slots: list[tuple[int | None, int]] = []
        for (special, kind, _), run in groupby(marked, lambda entry: entry[1:]):
            slots += [(token, kind) for token, *_ in run] if special else [(None, kind)]
        return cls(tuple(slots))

    @property
    def texts(self) -> int:
        return sum(token is None for token, _ in self.slots)

    @property
    def specials(self) -> int:
        return len(self.slots) - self.texts

    @property
    def opening(self) -> int:
        """The number of special tokens before the first text."""
        return [token for token, _ in self.slots].index(None)

    def fill(self, parts: list[list[int]]) -> PoolingSequence:
        text, waiting = PoolingSequence([]), iter(parts)
        for token, kind in self.slots:
            ids = next(waiting) if token is None else [token]
            text.tokens += ids
            text.types += [kind] * len(ids)
        return text


@dataclass(frozen=True)
class Framer:
    tokenizer: ModelTokenizer
    single: Frame
    pair: Frame | None  # if the tokenizer and the model can tell two texts apart
    limit: int  # in tokens, special ones included
    keeps_end: bool  # of a text that is too long, rather than its start
    template: InputTemplate | None  # which takes the place of a frame

    def frame(self, given: Any, prompt: str, truncate: bool) -> PoolingSequence:
        """The sequence of a text, of a list of two, or of a list of token ids, which are taken raw."""
        parts: Any = [given] if isinstance(given, str) else given
        kinds = set(map(type, parts)) if isinstance(parts, list) else {None}
        if not (kinds <= {int} or (kinds == {str} and (isinstance(given, str) or len(parts) == 2))):
            raise InvalidRequest(
                "a text should be a string, a list of token ids or, to classify, a pair of strings", "texts"
            )
        if not parts or "" in parts:
            raise InvalidRequest("the text is empty", "texts")
        text = self._of_ids(parts, truncate) if kinds == {int} else self._of_strings(parts, prompt, truncate)
        if not text.tokens:
            raise InvalidRequest("the text is empty", "texts")
        self.tokenizer.check(text.tokens, "texts")
        return text

    def premise_pairs(self, premise: str, hypotheses: list[str], truncate: bool) -> list[PoolingSequence]:
        """A premise beside each hypothesis. All are plain text, and only the premise may be cut."""
        if self.pair is None:
            raise InvalidRequest(_NO_PAIR, "op")
        whole, pairs = self._plain_ids(premise, "prompt"), []
        for hypothesis in hypotheses:
            ids = self._plain_ids(hypothesis, "labels")
            room = self.limit - self.pair.specials - len(ids)
            if room < 1:
                fault = f"the hypothesis {quote(hypothesis)} leaves no room in the context of {self.limit:,} tokens"
                raise InvalidRequest(fault, "labels")
            if len(whole) > room and not truncate:
                raise beyond_context("the text and a hypothesis", self.limit, "prompt")
            pairs.append(self.pair.fill([whole[-room:] if self.keeps_end else whole[:room], ids]))
        return pairs

    def _plain_ids(self, text: str, field: str) -> list[int]:
        """The ids of a text, or of enough of it to fill the context. A special token's name in it is plain text."""
        tokenizer = self.tokenizer
        with blaming(field):
            escaped = EscapedText.of(tokenizer.escapes.escape(text), tokenizer.escapes)
            ids = tokenizer.encode(tokenizer.clip(escaped, self.limit, keep_end=self.keeps_end), special=False)
        tokenizer.check(ids, field)
        return ids

    def prompt_length(self, prompt: str) -> int:
        """A prompt's length as sentence-transformers counts it: with its special tokens, but for the last."""
        if self.template and self.template.takes(1):  # it pools a template's prompt whatever the files say
            return 0
        closed = self.single.slots[-1][0] is not None
        return len(self.tokenizer.encode(prompt, special=False)) + self.single.specials - closed if prompt else 0

    def _of_ids(self, ids: list[int], truncate: bool) -> PoolingSequence:
        if len(ids) > self.limit:
            if not truncate:
                raise self._too_long(f"{len(ids):,} tokens")
            # The special token at the end that is cut stays, as it does for a string.
            edge = 0 if self.keeps_end else -1
            held = int(ids[edge] == self.single.slots[edge][0])
            head = held if self.keeps_end else self.limit - held
            ids = ids[:head] + ids[len(ids) - (self.limit - head) :]
        return PoolingSequence(ids, types=[0] * len(ids))

    def _of_strings(self, strings: list[str], prompt: str, truncate: bool) -> PoolingSequence:
        characters = sum(map(len, strings))
        if not truncate and characters > max(_WHOLE_CHARS, self.limit * self.tokenizer.longest_token):
            raise self._too_long(f"{characters:,} characters")
        with blaming("texts"):
            if self.template and self.template.takes(len(strings)):
                return self._templated(self.template, strings, prompt, truncate)
            return self._framed(strings, prompt, truncate)

    def _templated(self, template: InputTemplate, strings: list[str], prompt: str, truncate: bool) -> PoolingSequence:
        """As in sentence-transformers, what is cut is the end of the texts, and the template's own end stays."""
        strings = [self._clip(string, truncate, keep_end=False) for string in strings]
        ids = template.encode(strings, prompt)
        if len(ids) > self.limit:
            if not truncate:
                raise self._too_long(f"{len(ids):,} tokens")
            if len(template.encode([*strings[:-1], ""], prompt)) >= self.limit:
                cure = "shorten the query" if len(strings) == 2 else "raise --max-context"
                raise InvalidRequest(
                    f"the context of {self.limit:,} tokens ends before the text begins; {cure}", "texts"
                )
            ending = template.ending(len(strings), prompt)
            ids = ids[: self.limit - len(ending)] + ending
        return PoolingSequence(ids, types=[0] * len(ids))

    def _framed(self, strings: list[str], prompt: str, truncate: bool) -> PoolingSequence:
        frame = self.single if len(strings) == 1 else self.pair
        if frame is None:
            raise InvalidRequest(_NO_PAIR, "texts")
        clipped = [
            self._clip(string, truncate, keep_end=self.keeps_end) for string in (prompt + strings[0], *strings[1:])
        ]
        parts = [self.tokenizer.encode(string, special=False) for string in clipped]
        lengths = [len(part) for part in parts]
        budget = self.limit - frame.specials
        if sum(lengths) > budget:
            if not truncate or budget < len(parts):
                raise self._too_long(f"{sum(lengths) + frame.specials:,} tokens")
            kept = zip(parts, _shares(lengths, budget), strict=True)
            parts = [part[len(part) - count :] if self.keeps_end else part[:count] for part, count in kept]
        return frame.fill(parts)

    def _clip(self, string: str, truncate: bool, *, keep_end: bool) -> str:
        """A text, or with `truncate` enough of it."""
        text = self.tokenizer.clip(string, self.limit, keep_end=keep_end)
        if len(text) < len(string) and not truncate:
            raise self._too_long(f"{len(string):,} characters")
        return text

    def _too_long(self, size: str) -> InvalidRequest:
        return beyond_context(size, self.limit, "texts")


def _shares(lengths: list[int], budget: int) -> list[int]:
    """The tokens that each text keeps. As in tokenizers, the longer of a pair is cut first, and keeps an odd one."""
    if len(lengths) == 1:
        return [budget]
    shorter = min(*lengths, budget // 2)
    return [budget - shorter, shorter] if lengths[0] > lengths[1] else [shorter, budget - shorter]


def for_classifier(text: PoolingSequence, classifier: Classifier, *, is_causal: bool) -> Sequence:
    """The sequence from whose states a classifier reads this text's scores."""
    if not is_causal:
        return text
    tokens = classifier.input_ids(text.tokens)
    return Sequence(tokens, len(tokens) - 1, source=None if classifier.start_id is None else Source(tuple(text.tokens)))
