"""`embed`, `classify` and `entities`. A list travels in pieces: a request a text would cost a tenth of the speed."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from tprank.client import call_groups, encoding
from tprank.client.encoding import Request
from tprank.client.results import Entity
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol import wire
from tprank.protocol.wire import Body

_PIECE_TEXTS = 16
_PIECE_LENGTH = 2048  # characters or ids: about a step's work, so that replicas share a list evenly


def pooling(
    op: str,
    given: Any,
    params: Mapping[str, Any],
    timeout: float | None,
    keep_errors: bool,
    with_usage: bool,
    arrange: Callable[[Any], Any] = lambda results: results,
) -> call_groups.Begin:
    """A call on texts. `arrange` makes its value of the results, and may give an error."""
    for name in params.keys() & {"op", "texts"}:
        raise InvalidRequest(f"this is not a parameter of {op}", name)
    texts = _several(given, pairs=op == "classify")
    replies: list[Body] = []

    def encode(piece: list[Any]) -> Request:
        return encoding.encode(op, {**params, "texts": piece}, timeout)

    def read(reply: Body) -> list[Any]:
        replies.append(reply)
        return results_in(reply)

    def finish(results: Any) -> Any:
        if texts is None:
            results = results[0]
        elif op == "embed" and not keep_errors:
            import numpy as np

            results = np.array(results, np.float32).reshape(len(results), replies[0]["dimensions"])
        value = arrange(results)
        if isinstance(value, TprankError) or not with_usage:
            return value
        return value, sum(reply["prompt_tokens"] for reply in replies)

    if texts is None:
        return partial(call_groups.single, request=encode([given]), convert=lambda reply: finish(read(reply)))
    pacer = call_groups.Pacer(len(texts), read, keep_errors, finish)
    pieces = deque(_cut(texts))
    while pieces:
        indices = pieces.popleft()
        try:
            pacer.add(indices, encode(texts[indices.start : indices.stop]))
        except InvalidRequest as error:
            if error.field != "texts":
                raise
            if len(indices) == 1:
                pacer.refuse(indices.start, error)
            else:  # each text goes alone, so that only the bad ones fail
                pieces.extendleft(range(index, index + 1) for index in reversed(indices))
    return pacer.fill


def _as_array(vector: bytes) -> Any:
    import numpy as np  # a batch job starts sooner without it

    return np.frombuffer(vector, "<f4").astype(np.float32)


def results_in(reply: Body, read_vector: Callable[[bytes], Any] = _as_array) -> list[Any]:
    """Each text's embedding, its scores by label, its entities, or its error."""

    def result(sent: Any) -> Any:
        if isinstance(sent, dict):
            return wire.error_from(sent)
        if "entity_labels" in reply:
            return [Entity(**entity) for entity in sent]
        if "labels" in reply:
            return dict(zip(reply["labels"], sent, strict=True))
        return read_vector(sent)

    return list(map(result, reply["results"]))


def reranking(
    query: Any, documents: Any, top_n: Any, with_usage: bool, params: Mapping[str, Any], timeout: float | None
) -> call_groups.Begin:
    """`classify` for the query beside each document."""
    documents = documents.tolist() if hasattr(documents, "tolist") else documents
    if not isinstance(query, str):
        raise InvalidRequest("the query should be a string", "query")
    if not isinstance(documents, list | tuple) or not all(isinstance(each, str) for each in documents):
        raise InvalidRequest("the documents should be a list of strings", "documents")
    if top_n is not None and (type(top_n) is not int or top_n < 1):
        raise InvalidRequest("the value should be a whole number of 1 or more", "top_n")

    def ranked(results: list[dict[str, float]]) -> list[tuple[int, float]] | TprankError:
        if results and len(results[0]) > 2:
            return InvalidRequest(f"this model has {len(results[0])} labels; a reranker has one, or two", "op")
        scores = (list(result.values())[-1] for result in results)
        return sorted(enumerate(scores), key=lambda pair: -pair[1])[:top_n]

    return pooling("classify", [(query, each) for each in documents], params, timeout, False, with_usage, ranked)


def _several(given: Any, *, pairs: bool) -> list[Any] | None:
    """The items of a list of texts; None for one text, which may itself be a pair or a list of ids."""
    if pairs and isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], str):
        return None
    fault = f"a tuple is {'a pair of texts or ' * pairs}token ids; put several texts in a list"
    return encoding.several(given, InvalidRequest(fault, "texts"))


class Piece:
    """Counts the texts that travel in one request, from its first."""

    def __init__(self, first: Any) -> None:
        self._texts, self._length = 1, _length(first)

    def add(self, text: Any) -> bool:
        """Count a further text. False if it doesn't fit, and so begins the next piece."""
        self._texts += 1
        self._length += _length(text)
        return self._texts <= _PIECE_TEXTS and self._length <= _PIECE_LENGTH


def _cut(texts: list[Any]) -> Iterator[range]:
    """The pieces of a list, and at least one: only the server knows how wide an empty array is."""
    start, piece = 0, Piece(texts[0] if texts else "")
    for index in range(1, len(texts)):
        if not piece.add(texts[index]):
            yield range(start, index)
            start, piece = index, Piece(texts[index])
    yield range(start, len(texts))


def _length(text: Any) -> int:
    if isinstance(text, list | tuple):
        return sum(len(part) if isinstance(part, str) else 1 for part in text)
    return len(text) if isinstance(text, str) or getattr(text, "ndim", False) else 1
