"""Tokens to text, piece by piece, without ever taking anything back."""

from dataclasses import dataclass, replace
from typing import Self

from tprank.frontend.vocabulary import Vocabulary

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass
class Transcript:
    """One choice's text. What is released depends only on the tokens so far, so a replay releases the same.

    Text passes two gates. Tokens stay `_pending` while a later one could change how they decode; text stays `_held`
    while it could be the start of a stop string.
    """

    vocabulary: Vocabulary
    stops: tuple[str, ...] = ()
    continues: bool = False  # whether text precedes it, so that a leading space is kept
    _pending: tuple[int, ...] = ()
    _held: str = ""
    _released: str = ""

    def push(self, token: int) -> bool:
        if token not in self.vocabulary.visible:
            return False
        self._pending += (token,)
        fresh = self._decode_pending()
        text = self._held + fresh.rstrip(_INCOMPLETE)
        if self._cut_at_stop(text):
            return True
        # One invalid byte turns a whole run of SentencePiece's byte tokens into replacement characters.
        if not fresh.endswith(_INCOMPLETE) and token not in self.vocabulary.byte_ids:
            safe = min((_partial_match(text, stop) for stop in self.stops), default=len(text))
            self._released += text[:safe]
            self._held, self._pending, self.continues = text[safe:], (), True
        return False

    def close(self) -> None:
        text = self._held + self._decode_pending()
        if not self._cut_at_stop(text):
            self._released += text
            self._held, self._pending = "", ()

    def take(self) -> str:
        text, self._released = self._released, ""
        return text

    def fork(self) -> Self:
        return replace(self)

    def _decode_pending(self) -> str:
        decode = self.vocabulary.decode_continuation if self.continues else self.vocabulary.decode
        return decode(self._pending)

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
