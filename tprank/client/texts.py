"""`embed` and `classify`: a list of texts travels in pieces, as a request for each would cost a tenth of the speed."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tprank.client import encoding, jobs
from tprank.client.call import Outcome
from tprank.client.connection import Connection
from tprank.client.encoding import Request
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol import wire

_PIECE_TEXTS = 16
_PIECE_LENGTH = 2048  # characters or ids: about a step's work, so that replicas share a list evenly


@dataclass(frozen=True)
class Order:
    """One call of `embed` or `classify`."""

    op: str
    given: Any
    params: Mapping[str, Any]
    timeout: float | None
    keep_errors: bool
    with_usage: bool


class TextJob(jobs.Job):
    """Paced like any list, but its window, its errors and its results count texts rather than requests."""

    def __init__(self, connection: Connection, order: Order, caller: bytes) -> None:
        for name in order.params.keys() & {"op", "texts"}:
            raise InvalidRequest(f"is not a parameter of {order.op}", name)
        several = _several(order.given, pairs=order.op == "classify")
        self._order, self._single = order, several is None
        self._keep_errors = order.keep_errors and not self._single
        self._open_texts = 0
        texts = [order.given] if several is None else several
        self._pieces = [piece for places in _cut(texts) for piece in self._encode(texts, places)]
        self._places = {id(request): places for places, request in self._pieces}
        pacer = jobs.Pacer([request for _, request in self._pieces], lambda reply: reply, self._keep_errors)
        super().__init__(connection, pacer.fill, caller)

    def _encode(self, texts: list[Any], places: range) -> Iterator[tuple[range, Request | TprankError]]:
        fields = {**self._order.params, "texts": texts[places.start : places.stop]}
        try:
            yield places, encoding.encode(self._order.op, fields, self._order.timeout)
        except InvalidRequest as error:
            if error.field != "texts":
                raise
            if len(places) > 1:
                for place in places:
                    yield from self._encode(texts, range(place, place + 1))
            elif self._keep_errors:
                yield places, error
            else:
                raise self._placed(error, places.start) from None

    @property
    def open(self) -> int:
        return self._open_texts

    def start(self, request: Request, then: Callable[[Outcome], None], **options: Any) -> None:
        self._open_texts += len(self._places[id(request)]) or 1
        super().start(request, partial(self._receive, self._places[id(request)], then), **options)

    def _receive(self, places: range, then: Callable[[Outcome], None], outcome: Outcome) -> None:
        self._open_texts -= len(places) or 1
        if isinstance(outcome, dict) and not self._keep_errors:
            for place, result in zip(places, outcome["results"], strict=True):
                if isinstance(result, dict):
                    super().settle(self._placed(wire.error_from(result), place))
                    return
        then(outcome)

    def settle(self, value: Any) -> None:
        """Takes what the pacer makes of the pieces: each one's reply or error, or the error that ended the list."""
        if not isinstance(value, TprankError):
            value = self._assemble(value)
        elif value.index is not None:
            value = self._placed(value, self._pieces[value.index][0].start)
        super().settle(value)

    def _assemble(self, outcomes: list[Outcome]) -> Any:
        results: Any = []
        for (places, _), outcome in zip(self._pieces, outcomes, strict=True):
            for offset, place in enumerate(places):
                result = outcome["results"][offset] if isinstance(outcome, dict) else wire.error_body(outcome)
                if isinstance(result, dict):
                    results.append(self._placed(wire.error_from(result), place))
                elif isinstance(outcome, dict) and "labels" in outcome:
                    results.append(dict(zip(outcome["labels"], result, strict=True)))
                else:
                    results.append(np.frombuffer(result, "<f4").astype(np.float32))
        replies = [outcome for outcome in outcomes if isinstance(outcome, dict)]
        if self._single:
            results = results[0]
        elif self._order.op == "embed" and not self._keep_errors:
            results = np.array(results, np.float32).reshape(len(results), replies[0]["dimensions"])
        return (results, sum(reply["prompt_tokens"] for reply in replies)) if self._order.with_usage else results

    def _placed(self, error: TprankError, place: int) -> TprankError:
        error.index = None if self._single else place
        return error


def _several(given: Any, *, pairs: bool) -> list[Any] | None:
    """The items of a list of texts; None for one text, which may itself be a pair or a list of ids."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(items, list | tuple):
        return None
    if items and (isinstance(items[0], numbers.Number) or getattr(items[0], "ndim", None) == 0):
        return None
    if isinstance(items, list):
        return items
    if pairs and len(items) == 2 and isinstance(items[0], str):
        return None
    raise InvalidRequest(f"a tuple is {'a pair of texts or ' * pairs}token ids; put several texts in a list", "texts")


def _cut(texts: list[Any]) -> Iterator[range]:
    """At least one piece: only the server knows how wide an empty array is."""
    start = length = 0
    for place, text in enumerate(texts):
        size = _length(text)
        if place - start == _PIECE_TEXTS or (place > start and length + size > _PIECE_LENGTH):
            yield range(start, place)
            start, length = place, 0
        length += size
    yield range(start, len(texts))


def _length(text: Any) -> int:
    if isinstance(text, list | tuple):
        return sum(len(part) if isinstance(part, str) else 1 for part in text)
    return len(text) if isinstance(text, str) or getattr(text, "ndim", False) else 1
