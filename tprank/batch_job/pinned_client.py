"""A batch job's client: it sends rows to one deployment, and makes the replies into answers."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tprank.batch_job.openai_lines import LineRequest, Reply
from tprank.batch_job.requests import RowRequest
from tprank.batch_job.rows import Answer
from tprank.client.connection import Connection
from tprank.client.discovery import Target
from tprank.client.results import Completion, Score
from tprank.client.session import Session
from tprank.errors import TprankError
from tprank.openai_api.routes import run_on_lane
from tprank.openai_api.upstream import Model
from tprank.protocol.wire import Body


class PinnedClient:
    """A client of one deployment. Another that takes its name may serve other weights, so no request reaches it."""

    def __init__(self, target: Target) -> None:
        self._session = Session(target, None)

    def greet(self) -> Body:
        """Settle on the deployment that is there now, and return its `info`."""
        self._session.deployment = self.ask("hello").result()["deployment"]
        self._model = Model(self.ask("info").result())
        return self._model.info

    def connection(self) -> Connection:
        return self._session.connection()

    def ask(self, op: str) -> Future[Body]:
        return self._session.ask(op)

    def send(self, requests: list[RowRequest]) -> Future[Any]:
        """Send one request, or several that have the same `pooling`. `outcomes` reads the reply."""
        first = requests[0]
        if isinstance(first.message, LineRequest):
            return run_on_lane("lines", first.message.answer(self._session, self._model))
        if first.pooling is None:
            return self._session.send(first.message)
        texts = [request.text for request in requests]
        return self._session.encode(first.op, texts, keep_errors=True, with_usage=True, params=first.pooling)

    def close(self) -> None:
        self._session.close()


def outcomes(requests: list[RowRequest], reply: Future[Any]) -> list[Answer | TprankError]:
    """The answer or the error of each of the requests that were sent together. Waits for the reply."""
    first = requests[0]
    try:
        if first.pooling is None:
            return [_CONVERTERS[first.op](reply.result())]
        return _pooled(*reply.result())
    except TprankError as error:
        return [error] * len(requests)


def _pooled(results: list[Any], prompt_tokens: int) -> list[Answer | TprankError]:
    found: list[Answer | TprankError] = []
    for result in results:
        if isinstance(result, TprankError):
            found.append(result)
        else:
            # A float32 is exactly a double, whose digits any JSON reader turns back into the same bits.
            fields = _labelled(result) if isinstance(result, dict) else {"embedding": result.tolist()}
            found.append(Answer(fields, prompt_tokens))
            prompt_tokens = 0
    return found


def _labelled(scores: dict[str, float]) -> dict[str, Any]:
    return {"label": max(scores, key=scores.__getitem__), "scores": scores}


def _chosen(reply: Body) -> Answer:
    return Answer(_labelled(reply["scores"]) | {"prompt_tokens": reply["prompt_tokens"]}, reply["prompt_tokens"])


def _scored(reply: Body) -> Answer:
    score = Score.from_reply(reply)
    return Answer(vars(score) | {"total": score.total}, len(score.token_ids))


def _generated(reply: Body) -> Answer:
    """Nothing in a line depends on when its row was answered, so `cached_tokens` is left out."""
    completion = Completion.from_reply(reply)
    fields = {name: value for name, value in vars(completion).items() if name != "cached_tokens"}
    return _counted(fields, completion.prompt_tokens, [completion])


def _responded(reply: Reply) -> Answer:
    return _counted(reply.body, reply.prompt_tokens, reply.completions)


def _counted(fields: dict[str, Any], prompt_tokens: int, completions: list[Completion]) -> Answer:
    new_tokens = sum(completion.completion_tokens for completion in completions)
    is_cut_short = any(choice.finish_reason == "length" for completion in completions for choice in completion.choices)
    return Answer(fields, prompt_tokens, new_tokens, is_cut_short)


_CONVERTERS: dict[str, Callable[[Any], Answer]] = {
    "generate": _generated,
    "choose": _chosen,
    "score": _scored,
    "line": _responded,
}
