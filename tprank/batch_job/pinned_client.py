"""A batch job's client: it sends rows to one deployment, and makes the replies into the fields of their lines."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from tprank.batch_job.requests import RowRequest
from tprank.client import call_groups
from tprank.client.connection import Connection
from tprank.client.discovery import Target
from tprank.client.encoding import Request, encode
from tprank.client.results import Completion, Score
from tprank.client.routes import Outcome as Reply
from tprank.client.session import Session
from tprank.client.texts import PoolingCall, PoolingGroup
from tprank.errors import TprankError
from tprank.protocol.wire import Body


class Result(NamedTuple):
    """The answer of any task but generate."""

    fields: dict[str, Any]
    prompt_tokens: int  # for the progress; a list's first answer has those of all its texts


Outcome = Completion | Result | TprankError


class Sent(NamedTuple):
    """Rows on their way: one, or a list of texts."""

    group: call_groups.CallGroup
    rows: int

    def outcomes(self) -> list[Outcome]:
        try:
            found = self.group.future.result()
        except TprankError as error:
            return [error] * self.rows
        return _pooled(*found) if isinstance(self.group, PoolingGroup) else [found]


class PinnedClient:
    """A client of one deployment. Another that takes its name may serve other weights, so no request reaches it."""

    def __init__(self, target: Target) -> None:
        self._session = Session(target, None)
        self._deployment: object = None

    def greet(self) -> Body:
        """Settle on the deployment that is there now, and return its `info`."""
        self._deployment = self.ask("hello").result()["deployment"]
        return self.ask("info").result()

    @property
    def replicas(self) -> int:
        return len(self._session.connection().routes.replicas)

    def ask(self, op: str) -> Future[Body]:
        return self._single(encode(op, {}), dict).future

    def send(self, requests: list[RowRequest]) -> Sent:
        """Send one request, or several that have the same `pooling`."""
        first = requests[0]
        if first.pooling is None:
            return Sent(self._single(first.encoded, _CONVERTERS[first.op]), 1)
        texts = [request.text for request in requests]
        call = PoolingCall(first.op, texts, first.pooling, timeout=None, keep_errors=True, with_usage=True)
        return Sent(_PinnedTexts(self._session.connection(), call, self._deployment), len(texts))

    def close(self) -> None:
        self._session.close()

    def _single(self, request: Request, convert: Callable[[Body], Any]) -> call_groups.CallGroup:
        begin = partial(call_groups.single, request=request, convert=convert, deployment=self._deployment)
        return call_groups.CallGroup(self._session.connection(), begin)


class _PinnedTexts(PoolingGroup):
    def __init__(self, connection: Connection, call: PoolingCall, deployment: object) -> None:
        self._deployment = deployment
        super().__init__(connection, call, b"")

    def start(self, request: Request, then: Callable[[Reply], None], **options: Any) -> None:
        super().start(request, then, deployment=self._deployment, **options)


def _pooled(results: list[Any], prompt_tokens: int) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for result in results:
        if isinstance(result, TprankError):
            outcomes.append(result)
        else:
            # A float32 is exactly a double, whose digits any JSON reader turns back into the same bits.
            fields = _labelled(result) if isinstance(result, dict) else {"embedding": result.tolist()}
            outcomes.append(Result(fields, prompt_tokens))
            prompt_tokens = 0
    return outcomes


def _labelled(scores: dict[str, float]) -> dict[str, Any]:
    return {"label": max(scores, key=scores.__getitem__), "scores": scores}


def _chosen(reply: Body) -> Result:
    return Result(_labelled(reply["scores"]) | {"prompt_tokens": reply["prompt_tokens"]}, reply["prompt_tokens"])


def _scored(reply: Body) -> Result:
    score = Score.from_reply(reply)
    return Result(vars(score) | {"total": score.total}, len(score.token_ids))


_CONVERTERS: dict[str, Callable[[Body], Outcome]] = {
    "generate": Completion.from_reply,
    "choose": _chosen,
    "score": _scored,
}
