"""Tokens to text, piece by piece, without ever taking anything back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from tprank.engine.sampler import Allowed
from tprank.engine.tasks.generate import Guide
from tprank.frontend.chat.layout import CALLS, CONTENT, REASONING
from tprank.frontend.chat.splitter import Role, Splitter
from tprank.frontend.tokenizer import ModelTokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4
_TIDIED = " n'vr"  # transformers drops the space before punctuation, n't, 've and the like; those begin with these
_SEARCHED_RUN = 64  # in a longer run of byte tokens, stop strings are looked for only at its end


@dataclass
class Detokenizer:
    """One choice's text. What is released depends only on the tokens so far, so a replay releases the same.

    Text passes two gates. Tokens stay `_pending` while a later one could change how they decode; text stays `_held`
    while it could be the start of a stop string.

    Stop strings are looked for in the text that the user gets. One that holds a special token's name is also looked for
    in what the model wrote, which is that text with the `_skipped` names put back.
    """

    tokenizer: ModelTokenizer
    stops: tuple[str, ...] = ()
    continues: bool = False  # whether text precedes it, so that a leading space is kept
    verbatim: bool = False  # whether to leave spaces that the tokenizer would tidy away
    kept: frozenset[int] = frozenset()  # the special tokens that the text shows
    masked: tuple[str, ...] = ()  # names of kept tokens that the user doesn't get, so no stop string lies in them
    lookahead: "ThinkingLookahead | None" = None
    _pending: tuple[int, ...] = ()
    _skip: int = 0  # characters of the pending tokens that have passed already
    _held: str = ""
    _released: str = ""
    _passed: int = 0  # characters that have been released in all
    _skipped: tuple[tuple[int, str], ...] = ()  # names that a stop string holds, by their places from `_held` on

    @property
    def length(self) -> int:
        """The length of the text so far, released or not, up to its last whole character."""
        return self._passed + len(self._unreleased().rstrip(_INCOMPLETE) if self._pending else self._held)

    def shows(self, token: int) -> bool:
        return token in self.tokenizer.visible or token in self.kept

    def push(self, token: int) -> bool:
        """Add a token; say whether the text now holds a stop string."""
        if self.lookahead:
            self.lookahead.push(token)
        if not self.shows(token):
            return self._note_skipped(token) and self._cut_at_stop(self._unreleased())
        self._pending += (token,)
        is_open = token in self.tokenizer.open_ids
        if is_open and len(self._pending) > _SEARCHED_RUN:
            return False
        if not (self.tokenizer.piecewise or self.stops):
            return False
        fresh = self._decode_pending()
        text = self._held + self._tidy(fresh.removesuffix(_INCOMPLETE))
        if self._cut_at_stop(text):
            return True
        if self.tokenizer.piecewise and not is_open and not self._may_lose_a_space(fresh):
            safe = min(self._starts(text, _partial_match), default=len(text))
            if self.lookahead and not self.lookahead.has_begun:
                safe = min(safe, self._answer_start(text))
            elif self.lookahead and self._answer_start(text) <= safe:
                self.lookahead = None  # all that is left is of the answer
            self._release(text[:safe])
            self._skipped = tuple((offset - safe, name) for offset, name in self._skipped if offset >= safe)
            self._held, self._skip, self.continues = text[safe:], 0, True
            self._pending = self._pending[-_CHARACTER_BYTES:] if fresh.endswith(_INCOMPLETE) else ()
            self._skip = len(self._decode_pending()) - 1 if self._pending else 0
        return False

    def close(self, stop_token: int | None = None) -> None:
        """No more tokens follow: release what was held back. A stop token adds no text, but may end a stop string."""
        if self.lookahead:
            self.lookahead.close()
        if stop_token is not None and stop_token not in self.tokenizer.visible:
            self._note_skipped(stop_token)
        if not self._cut_at_stop(text := self._unreleased()):
            self._end(text)

    def take(self) -> str:
        """The text released since the last call."""
        text, self._released = self._released, ""
        return text

    def fork(self) -> Self:
        return replace(self, lookahead=self.lookahead and self.lookahead.fork())

    def showing(self, markers: frozenset[int]) -> Self:
        """The same text with these special tokens in it, which ends at the same stop strings."""
        names = (self.tokenizer.names[token] for token in markers - self.kept) if self.stops else ()
        masked = tuple(name for name in names if not any(name in stop for stop in self.stops))
        return replace(self.fork(), kept=self.kept | markers, masked=masked)

    def _unreleased(self) -> str:
        return self._held + self._tidy(self._decode_pending())

    def _decode_pending(self) -> str:
        decode = self.tokenizer.decode_continuation if self.continues else self.tokenizer.decode
        return decode(self._pending)[self._skip :]

    def _tidy(self, text: str) -> str:
        return self.tokenizer.tidy(text) if self.tokenizer.tidy and not self.verbatim else text

    def _may_lose_a_space(self, text: str) -> bool:
        return bool(self.tokenizer.tidy) and not self.verbatim and " " in text[len(text.rstrip(_TIDIED)) :]

    def _note_skipped(self, token: int) -> bool:
        """Whether a stop string holds the token's name. Only then is its place kept."""
        name = self.tokenizer.names.get(token)
        if not name or not any(name in stop for stop in self.stops):
            return False
        most = max(map(len, self.stops))  # more names than that are in no match
        self._skipped = (*self._skipped[-most:], (len(self._unreleased()), name))
        return True

    def _cut_at_stop(self, text: str) -> bool:
        if starts := self._starts(text, str.find):
            self._end(text[: min(starts)])
        return bool(starts)

    def _release(self, text: str) -> None:
        self._released += text
        self._passed += len(text)

    def _end(self, text: str) -> None:
        self._release(text)
        self._held, self._pending, self._skipped = "", (), ()

    def _answer_start(self, text: str) -> int:
        """The place in the unreleased `text` before which nothing is of the answer."""
        assert self.lookahead
        whole = text.rstrip(_INCOMPLETE) if self._pending else text
        return max(0, len(whole) - self.lookahead.tail)

    def _starts(self, text: str, find: Callable[[str, str], int]) -> list[int]:
        """The places in `text` at which `find` has the stop strings begin."""
        for name in self.masked:
            text = text.replace(name, "\0" * len(name))
        waiting = self.lookahead.stops if self.lookahead else ()
        starts = [start for stop in self.stops if stop not in waiting and (start := find(text, stop)) >= 0]
        if self.lookahead and self.lookahead.has_begun:
            first = self._answer_start(text)
            starts += [first + start for stop in waiting if (start := find(text[first:], stop)) >= 0]
        if not self._skipped:
            return starts
        written, offsets = text, list(range(len(text)))
        for offset, name in reversed(self._skipped):
            written = written[:offset] + name + written[offset:]
            offsets[offset:offset] = [min(offset, len(text))] * len(name)
        naming = (stop for stop in self.stops if any(name in stop for _, name in self._skipped))
        return starts + [offsets[start] for stop in naming if (start := find(written, stop)) >= 0]


@dataclass(frozen=True)
class StopStringGuide:
    """Stop strings as a grammar around any other, for beam search, where they decide which beams go on."""

    text: Detokenizer
    grammar: Guide | None

    def allowed(self) -> Allowed | None:
        return self.grammar.allowed() if self.grammar else None

    def push(self, token: int) -> bool:
        return self.text.push(token) or bool(self.grammar and self.grammar.push(token))

    def fork(self) -> Self:
        return type(self)(self.text.fork(), self.grammar and self.grammar.fork())


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; -1 if there is none."""
    start = max(0, len(text) - len(stop))
    while (start := text.find(stop[0], start)) >= 0 and not stop.startswith(text[start:]):
        start += 1
    return start


@dataclass
class ThinkingLookahead:
    """Finds where a model's thinking ends and its answer begins, for the `stops` that apply only from there on.

    It reads each token before the text does, with the markers that the text may lack.
    """

    stops: frozenset[str]
    _text: Detokenizer  # with no stop strings
    _splitter: Splitter
    has_begun: bool = False
    _start: int | None = None  # of the answer, or of white space that will be its start unless thinking follows
    _has_thought: bool = False

    @property
    def tail(self) -> int:
        """How many of the text's last characters are of the answer or, until that has begun, may turn out to be."""
        return self._text.length - (max(self._splitter.position, 0) if self._start is None else self._start)

    def push(self, token: int) -> None:
        self._text.push(token)
        self._read(is_last=False)

    def close(self) -> None:
        self._text.close()
        self._read(is_last=True)

    def fork(self) -> Self:
        return replace(self, _text=self._text.fork(), _splitter=self._splitter.fork())

    def _read(self, is_last: bool) -> None:
        written = self._text.take()
        for region, role, start, text in () if self.has_begun else self._splitter.push(written, is_last=is_last):
            if region == REASONING:
                self._start, self._has_thought = None, True
            elif region == CALLS or (region == CONTENT and role is Role.TEXT):
                kept = text.lstrip() if self._has_thought else text
                if self._start is None and kept:
                    self._start = start + len(text) - len(kept)
                if kept.strip():
                    self.has_begun = True
                    return
        self.has_begun |= is_last and self._start is not None
