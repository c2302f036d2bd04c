"""`embed` and `classify`: a list of texts travels in pieces, as a request for each would cost a tenth of the speed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tprank.client import call_groups, encoding
from tprank.client.callers import Caller
from tprank.client.connection import Connection
from tprank.client.encoding import Request
from tprank.client.routes import Outcome
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol import wire

_PIECE_TEXTS = 16
_PIECE_LENGTH = 2048  # characters or ids: about a step's work, so that replicas share a list evenly


@dataclass(frozen=True)
class PoolingCall:
    """One call of `embed` or `classify`."""

    op: str
    given: Any
    params: Mapping[str, Any]
    timeout: float | None
    keep_errors: bool
    with_usage: bool
    finish: Callable[[Any], Any] = lambda results: results  # may give a TprankError


class PoolingGroup(call_groups.CallGroup):
    """A list of texts, paced like any list. Its window, errors and results count texts rather than requests."""

    def __init__(self, connection: Connection, asked: PoolingCall, caller: Caller, deployment: object) -> None:
        for name in asked.params.keys() & {"op", "texts"}:
            raise InvalidRequest(f"is not a parameter of {asked.op}", name)
        several = _several(asked.given, pairs=asked.op == "classify")
        self._asked, self._single = asked, several is None
        self._keep_errors = asked.keep_errors and not self._single
        self._open_texts = 0
        texts = [asked.given] if several is None else several
        self._pieces = [piece for indices in _cut(texts) for piece in self._encode(texts, indices)]
        self._indices = {id(request): indices for indices, request in self._pieces}
        pacer = call_groups.Pacer([request for _, request in self._pieces], lambda reply: reply, self._keep_errors)
        super().__init__(connection, pacer.fill, caller, deployment)

    def _encode(self, texts: list[Any], indices: range) -> Iterator[tuple[range, Request | TprankError]]:
        fields = {**self._asked.params, "texts": texts[indices.start : indices.stop]}
        try:
            yield indices, encoding.encode(self._asked.op, fields, self._asked.timeout)
        except InvalidRequest as error:
            if error.field != "texts":
                raise
            if len(indices) > 1:
                for index in indices:
                    yield from self._encode(texts, range(index, index + 1))
            elif self._keep_errors:
                yield indices, error
            else:
                raise self._indexed(error, indices.start) from None

    @property
    def open(self) -> int:
        return self._open_texts

    def start(self, request: Request, then: Callable[[Outcome], None], **options: Any) -> None:
        self._open_texts += len(self._indices[id(request)]) or 1
        super().start(request, partial(self._receive, self._indices[id(request)], then), **options)

    def _receive(self, indices: range, then: Callable[[Outcome], None], outcome: Outcome) -> None:
        self._open_texts -= len(indices) or 1
        if isinstance(outcome, dict) and not self._keep_errors:
            for index, result in zip(indices, outcome["results"], strict=True):
                if isinstance(result, dict):
                    super().settle(self._indexed(wire.error_from(result), index))
                    return
        then(outcome)

    def settle(self, value: Any) -> None:
        """End the future with the pacer's outcome: each piece's reply or error, or the error that ended the list."""
        if not isinstance(value, TprankError):
            value = self._assemble(value)
        elif value.index is not None:
            value = self._indexed(value, self._pieces[value.index][0].start)
        super().settle(value)

    def _assemble(self, outcomes: list[Outcome]) -> Any:
        results: Any = []
        for (indices, _), outcome in zip(self._pieces, outcomes, strict=True):
            for offset, index in enumerate(indices):
                result = outcome["results"][offset] if isinstance(outcome, dict) else wire.error_body(outcome)
                if isinstance(result, dict):
                    results.append(self._indexed(wire.error_from(result), index))
                elif isinstance(outcome, dict) and "labels" in outcome:
                    results.append(dict(zip(outcome["labels"], result, strict=True)))
                else:
                    results.append(np.frombuffer(result, "<f4").astype(np.float32))
        replies = [outcome for outcome in outcomes if isinstance(outcome, dict)]
        if self._single:
            results = results[0]
        elif self._asked.op == "embed" and not self._keep_errors:
            results = np.array(results, np.float32).reshape(len(results), replies[0]["dimensions"])
        if isinstance(results := self._asked.finish(results), TprankError):
            return results
        return (results, sum(reply["prompt_tokens"] for reply in replies)) if self._asked.with_usage else results

    def _indexed(self, error: TprankError, index: int) -> TprankError:
        error.index = None if self._single else index
        return error


def reranking(
    query: Any, documents: Any, top_n: Any, with_usage: bool, params: Mapping[str, Any], timeout: float | None
) -> PoolingCall:
    """`classify` for the query beside each document."""
    documents = documents.tolist() if hasattr(documents, "tolist") else documents
    if not isinstance(query, str):
        raise InvalidRequest("should be a string", "query")
    if not isinstance(documents, list | tuple) or not all(isinstance(each, str) for each in documents):
        raise InvalidRequest("should be a list of strings", "documents")
    if top_n is not None and (type(top_n) is not int or top_n < 1):
        raise InvalidRequest("should be a whole number of 1 or more", "top_n")

    def ranked(results: list[dict[str, float]]) -> list[tuple[int, float]] | TprankError:
        if results and len(results[0]) > 2:
            return InvalidRequest(f"this model has {len(results[0])} labels; a reranker has one, or two", "op")
        scores = (list(result.values())[-1] for result in results)
        return sorted(enumerate(scores), key=lambda pair: -pair[1])[:top_n]

    return PoolingCall("classify", [(query, each) for each in documents], params, timeout, False, with_usage, ranked)


def _several(given: Any, *, pairs: bool) -> list[Any] | None:
    """The items of a list of texts; None for one text, which may itself be a pair or a list of ids."""
    if pairs and isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], str):
        return None
    fault = f"a tuple is {'a pair of texts or ' * pairs}token ids; put several texts in a list"
    return encoding.several(given, InvalidRequest(fault, "texts"))


def _cut(texts: list[Any]) -> Iterator[range]:
    """The pieces of a list, and at least one: only the server knows how wide an empty array is."""
    start = length = 0
    for index, text in enumerate(texts):
        size = _length(text)
        if index - start == _PIECE_TEXTS or (index > start and length + size > _PIECE_LENGTH):
            yield range(start, index)
            start, length = index, 0
        length += size
    yield range(start, len(texts))


def _length(text: Any) -> int:
    if isinstance(text, list | tuple):
        return sum(len(part) if isinstance(part, str) else 1 for part in text)
    return len(text) if isinstance(text, str) or getattr(text, "ndim", False) else 1
