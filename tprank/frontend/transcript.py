"""Tokens to text, piece by piece, without ever taking anything back."""

from dataclasses import dataclass
from typing import Self

from tprank.frontend.vocabulary import Vocabulary

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4
_TIDIED = " n'vr"  # transformers drops the space before punctuation, n't, 've and the like; those begin with these
_SEARCHED_RUN = 64  # in a longer run of byte tokens, stop strings are looked for only at its end


@dataclass
class Transcript:
    """One choice's text. What is released depends only on the tokens so far, so a replay releases the same.

    Text passes two gates. Tokens stay `_pending` while a later one could change how they decode; text stays `_held`
    while it could be the start of a stop string.
    """

    vocabulary: Vocabulary
    stops: tuple[str, ...] = ()
    continues: bool = False  # whether text precedes it, so that a leading space is kept
    verbatim: bool = False  # whether to leave spaces that the tokenizer would tidy away
    _pending: tuple[int, ...] = ()
    _skip: int = 0  # characters of the pending tokens that have passed already
    _held: str = ""
    _released: str = ""

    def push(self, token: int) -> bool:
        if token not in self.vocabulary.visible:
            return False
        self._pending += (token,)
        is_open = token in self.vocabulary.open_ids
        if is_open and len(self._pending) > _SEARCHED_RUN:
            return False
        if not (self.vocabulary.piecewise or self.stops):
            return False
        fresh = self._decode_pending()
        text = self._held + self._tidy(fresh.removesuffix(_INCOMPLETE))
        if self._cut_at_stop(text):
            return True
        if self.vocabulary.piecewise and not is_open and not self._may_lose_a_space(fresh):
            safe = min((_partial_match(text, stop) for stop in self.stops), default=len(text))
            self._released += text[:safe]
            self._held, self._skip, self.continues = text[safe:], 0, True
            self._pending = self._pending[-_CHARACTER_BYTES:] if fresh.endswith(_INCOMPLETE) else ()
            self._skip = len(self._decode_pending()) - 1 if self._pending else 0
        return False

    def close(self) -> None:
        text = self._held + self._tidy(self._decode_pending())
        if not self._cut_at_stop(text):
            self._released += text
            self._held, self._pending = "", ()

    def take(self) -> str:
        text, self._released = self._released, ""
        return text

    def fork(self) -> Self:
        return type(self)(**vars(self))

    def _decode_pending(self) -> str:
        decode = self.vocabulary.decode_continuation if self.continues else self.vocabulary.decode
        return decode(self._pending)[self._skip :]

    def _tidy(self, text: str) -> str:
        return self.vocabulary.tidy(text) if self.vocabulary.tidy and not self.verbatim else text

    def _may_lose_a_space(self, text: str) -> bool:
        return bool(self.vocabulary.tidy) and not self.verbatim and " " in text[len(text.rstrip(_TIDIED)) :]

    def _cut_at_stop(self, text: str) -> bool:
        starts = [start for stop in self.stops if (start := text.find(stop)) >= 0]
        if starts:
            self._released += text[: min(starts)]
            self._held, self._pending = "", ()
        return bool(starts)


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; the text's length if there is none."""
    start = max(0, len(text) - len(stop))
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
