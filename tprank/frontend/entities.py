"""Named entities: a text is split into words and overlapping windows, and a word gets the label of its first token."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import regex  # type: ignore[import-untyped]

from tprank.batch import Floats, Ints
from tprank.engine.sequence import Output
from tprank.engine.tasks.pooling import PoolingSequence, PoolingTask
from tprank.errors import InvalidRequest, TprankError
from tprank.frontend.framing import Framer
from tprank.frontend.replies import Reply
from tprank.frontend.tokenizer import blaming
from tprank.frontend.tokenizer_backends import Located, RustBackend
from tprank.models.pooling.tagger import Tagger, spans
from tprank.protocol import limits
from tprank.protocol.wire import Body, error_body

_GRAPHEME = r"(?=\S)\X"
_UNSPACED = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=Complex_Context}"  # the last: Thai, Khmer…
_GRAPHEMES = regex.compile(_GRAPHEME)
_WORDS = regex.compile(rf"(?:(?=[\p{{L}}\p{{N}}])(?![{_UNSPACED}])\X)+|{_GRAPHEME}")
"""A run of letters and digits, or one grapheme: a punctuation mark, an emoji, or one of a script without spaces."""


class Word(NamedTuple):
    token: int  # the place of its first
    start: int  # in characters
    end: int


def words_of(text: str, tokens: Located, *, is_wordpiece: bool) -> list[Word]:
    """A text's words, none of which divides a token or a grapheme.

    WordPiece knows its words. Other tokenizers' pre-tokens won't do: SentencePiece's "Paris," is one, and so is a whole
    Chinese sentence, while byte-level BPE ends one at every combining mark.
    """
    units = [match.span() for match in (_GRAPHEMES if is_wordpiece else _WORDS).finditer(text)]
    starts, ends = [start for start, _ in units], [end for _, end in units]
    words: list[Word] = []
    follows_blank = False
    for place, (start, end) in enumerate(tokens.offsets):
        first, last = bisect_right(ends, start), bisect_left(starts, end) - 1
        shares_pre_token = place > 0 and tokens.pre_tokens[place] == tokens.pre_tokens[place - 1]
        if first > last:
            follows_blank = True
            continue
        if words and (starts[first] < words[-1].end or (is_wordpiece and shares_pre_token)):
            words[-1] = words[-1]._replace(end=ends[last])
        else:
            # A space that is a token of its own is the word's first, and had its label in training.
            words.append(Word(place - (follows_blank and shares_pre_token), starts[first], ends[last]))
        follows_blank = False
    return words


def windows_of(length: int, size: int, firsts: list[int]) -> Iterator[range]:
    """Windows of at most `size` tokens that overlap by half. Their edges move back to `firsts` that are near.

    A smaller overlap is cheaper, but then words are labelled near a window's end, where a model that was trained on
    sentences is at its worst: bert-base-NER splits names in two there.
    """

    def at_word(place: int) -> int:
        before = bisect_right(firsts, place)
        return firsts[before - 1] if before and place - firsts[before - 1] <= size // 8 else place

    start = 0
    while start + size < length:
        end = at_word(start + size)
        yield range(start, end)
        start = at_word(end - size // 2)
    yield range(start, length)


@dataclass
class TaggedText:
    """A text's words, whose labels and probabilities are filled in window by window."""

    text: str
    words: Ints  # [words, 3], each a `Word`
    labels: Ints
    scores: Floats


class Window(NamedTuple):
    sequence: PoolingSequence
    text: TaggedText
    words: slice  # those that it decides: in an overlap, the half that is nearer its own middle
    rows: Ints  # of their first tokens


@dataclass(frozen=True)
class EntityFinder:
    """Makes the tasks of `entities` requests."""

    tagger: Tagger
    framer: Framer
    width: int
    locate: Callable[[str], Located]
    is_wordpiece: bool

    @classmethod
    def of(cls, tagger: Tagger, framer: Framer, width: int) -> Self | None:
        """None if the tokenizer is written in Python, and so can't say where its tokens lie."""
        backend = framer.tokenizer.backend
        if not isinstance(backend, RustBackend):
            return None
        return cls(tagger, framer, width, backend.locator(framer.tokenizer.escapes), backend.is_wordpiece)

    def process(self, client: Hashable, texts: list[Any]) -> "EntitiesReply":
        outcomes: list[TaggedText | TprankError] = []
        windows: list[Window] = []
        for given in texts:
            try:
                text, own = self._split(given)
            except InvalidRequest as error:
                outcomes.append(error.with_traceback(None))
            else:
                outcomes.append(text)
                windows += own
        return EntitiesReply(client, self.tagger, self.width, outcomes, windows)

    def _split(self, given: Any) -> tuple[TaggedText, list[Window]]:
        if not isinstance(given, str):
            raise InvalidRequest("a text should be a string, since entities are found among its characters", "texts")
        if len(given) > limits.ENTITY_CHARS:
            raise InvalidRequest(
                f"the text has {len(given):,} characters; the limit is {limits.ENTITY_CHARS:,}, so split it", "texts"
            )
        with blaming("texts"):
            tokens = self.locate(given)
        self.framer.tokenizer.check(tokens.ids, "texts")
        words = np.array(words_of(given, tokens, is_wordpiece=self.is_wordpiece), np.int32).reshape(-1, 3)
        text = TaggedText(given, words, np.zeros(len(words), np.int32), np.zeros(len(words), np.float32))
        frame, firsts = self.framer.single, words[:, 0].tolist()
        ranges = list(windows_of(len(tokens.ids), self.framer.limit - frame.specials, firsts))
        handovers = [bisect_left(firsts, (later.start + earlier.stop) // 2) for earlier, later in pairwise(ranges)]
        windows = []
        for places, (first, end) in zip(ranges, pairwise([0, *handovers, len(words)]), strict=True):
            if first < end:
                sequence = frame.fill([tokens.ids[places.start : places.stop]])
                rows = words[first:end, 0] - places.start + frame.opening
                windows.append(Window(sequence, text, slice(first, end), rows))
        return text, windows


class EntitiesReply(Reply):
    def __init__(
        self, client: Hashable, tagger: Tagger, width: int, texts: list[TaggedText | TprankError], windows: list[Window]
    ) -> None:
        super().__init__(PoolingTask(client, dict(enumerate(window.sequence for window in windows)), width))
        self._tagger, self._texts, self._windows = tagger, texts, windows

    def result(self, earlier: list[Body]) -> Body:
        results = [error_body(text) if isinstance(text, TprankError) else self._entities(text) for text in self._texts]
        labels = self._tagger.entity_labels
        return {"type": "result", "results": results, "prompt_tokens": self.task.prompt_tokens, "entity_labels": labels}

    def _add(self, output: Output) -> None:
        assert output.states is not None
        _, text, words, rows = self._windows[output.number]
        with np.errstate(all="ignore"):
            probabilities = self._tagger(output.states[rows])
        text.labels[words], text.scores[words] = probabilities.argmax(1), probabilities.max(1)

    def _entities(self, tagged: TaggedText) -> list[Body] | Body:
        if not np.isfinite(tagged.scores).all():
            return error_body(TprankError("the model's output for this text is not finite"))
        entities, scores = [], tagged.scores.tolist()
        for label, words in spans([self._tagger.tags[label] for label in tagged.labels.tolist()]):
            start, end = int(tagged.words[words[0], 1]), int(tagged.words[words[-1], 2])
            text, score = tagged.text[start:end], fmean(scores[words.start : words.stop])
            entities.append({"label": label, "text": text, "start": start, "end": end, "score": score})
        return entities
