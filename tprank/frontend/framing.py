"""A text or a pair as an encoder reads it: between special tokens, with token types, and within the context."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from tprank.engine.encoders import Text
from tprank.errors import InvalidRequest
from tprank.frontend.vocabulary import Vocabulary

_WHOLE_CHARS = 2**16  # up to this, a text may fit however long it is for its tokens: normalisers drop characters


@dataclass(frozen=True)
class Frame:
    """What a tokenizer puts round one text or two. A slot is a special token's id, or None for a text, and a type."""

    slots: tuple[tuple[int | None, int], ...]

    @classmethod
    def learn(cls, tokenizer: Any, *texts: str) -> Self:
        """From an example, which serves every kind of tokenizer and leaves a fast one free of truncation settings."""
        typed = "token_type_ids" in tokenizer.model_input_names
        example = tokenizer(*texts, return_special_tokens_mask=True, return_token_type_ids=typed)
        ids = example["input_ids"]
        marked = zip(ids, example["special_tokens_mask"], example.get("token_type_ids") or [0] * len(ids), strict=True)
        slots: list[tuple[int | None, int]] = []
        for (special, kind), run in groupby(marked, lambda entry: entry[1:]):
            slots += [(token, kind) for token, _, _ in run] if special else [(None, kind)]
        return cls(tuple(slots))

    @property
    def texts(self) -> int:
        return sum(token is None for token, _ in self.slots)

    @property
    def specials(self) -> int:
        return len(self.slots) - self.texts

    def fill(self, parts: list[list[int]]) -> Text:
        text, waiting = Text([]), iter(parts)
        for token, kind in self.slots:
            ids = next(waiting) if token is None else [token]
            text.tokens += ids
            text.types += [kind] * len(ids)
        return text


@dataclass(frozen=True)
class Framer:
    vocabulary: Vocabulary
    single: Frame
    pair: Frame | None  # if the tokenizer and the model can tell two texts apart
    limit: int  # in tokens, special ones included
    keeps_end: bool  # of a text that is too long, rather than its start

    def frame(self, given: Any, prompt: str, truncate: bool) -> Text:
        """`given` is a text, a list of two, or a list of token ids, which are taken raw."""
        parts: Any = [given] if isinstance(given, str) else given
        kinds = set(map(type, parts)) if isinstance(parts, list) else {None}
        if not (kinds <= {int} or (kinds == {str} and (isinstance(given, str) or len(parts) == 2))):
            raise InvalidRequest("should be a string, a list of token ids or, to classify, a pair of strings", "texts")
        if not parts or "" in parts:
            raise InvalidRequest("is empty", "texts")
        text = self._of_ids(parts, truncate) if kinds == {int} else self._of_strings(parts, prompt, truncate)
        if not text.tokens:
            raise InvalidRequest("is empty", "texts")
        self.vocabulary.check(text.tokens, "texts")
        return text

    def prompt_length(self, prompt: str) -> int:
        """As sentence-transformers counts it: with the special tokens before it, but not the last one after it."""
        closed = self.single.slots[-1][0] is not None
        return len(self.vocabulary.encode(prompt, special=False)) + self.single.specials - closed if prompt else 0

    def _of_ids(self, ids: list[int], truncate: bool) -> Text:
        if len(ids) > self.limit:
            if not truncate:
                raise self._too_long(f"{len(ids):,} tokens")
            # The special token at the end that is cut stays, as it does for a string.
            edge = 0 if self.keeps_end else -1
            held = int(ids[edge] == self.single.slots[edge][0])
            head = held if self.keeps_end else self.limit - held
            ids = ids[:head] + ids[len(ids) - (self.limit - head) :]
        return Text(ids, types=[0] * len(ids))

    def _of_strings(self, strings: list[str], prompt: str, truncate: bool) -> Text:
        frame = self.single if len(strings) == 1 else self.pair
        if frame is None:
            raise InvalidRequest("is a pair, for which this model and its tokenizer have no form", "texts")
        characters = sum(map(len, strings))
        if not truncate and characters > max(_WHOLE_CHARS, self.limit * self.vocabulary.longest_token):
            raise self._too_long(f"{characters:,} characters")
        try:
            parts = [self._split(string, truncate) for string in (prompt + strings[0], *strings[1:])]
        except ValueError as error:
            raise InvalidRequest(str(error), "texts") from None
        lengths = [len(part) for part in parts]
        room = self.limit - frame.specials
        if sum(lengths) > room:
            if not truncate or room < len(parts):
                raise self._too_long(f"{sum(lengths) + frame.specials:,} tokens")
            kept = zip(parts, _shares(lengths, room), strict=True)
            parts = [part[len(part) - count :] if self.keeps_end else part[:count] for part, count in kept]
        return frame.fill(parts)

    def _split(self, string: str, truncate: bool) -> list[int]:
        """The tokens of a text, or with `truncate` of enough of it."""
        text = self.vocabulary.clip(string, self.limit, keep_end=self.keeps_end)
        if len(text) < len(string) and not truncate:
            raise self._too_long(f"{len(string):,} characters")
        return self.vocabulary.encode(text, special=False)

    def _too_long(self, size: str) -> InvalidRequest:
        return InvalidRequest(
            f"{size} don't fit the context of {self.limit:,} tokens; shorten it, or pass truncate", "texts"
        )


def _shares(lengths: list[int], room: int) -> list[int]:
    """Of a pair the longer text is cut first, and keeps the odd token if both are cut, as in the tokenizers library."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
