"""A batch job's client: it sends rows to one deployment, and makes the replies into the fields of their lines."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from tprank.batch_job.openai_lines import LineRequest, Reply
from tprank.batch_job.requests import AnyRequest, RowRequest
from tprank.batch_job.rows import Answer
from tprank.client.connection import Connection
from tprank.client.discovery import Target
from tprank.client.results import Completion, Score
from tprank.client.session import Session
from tprank.errors import TprankError
from tprank.openai_api.routes import run_on_lane
from tprank.openai_api.upstream import Model
from tprank.protocol.wire import Body

Outcome = Answer | TprankError


class Sent(NamedTuple):
    """Rows on their way: one, or a list of texts."""

    future: Future[Any]
    connection: Connection
    rows: int
    convert: Callable[[Any], list[Outcome]]

    def outcomes(self) -> list[Outcome]:
        try:
            return self.convert(self.future.result())
        except TprankError as error:
            return [error] * self.rows


class PinnedClient:
    """A client of one deployment. Another that takes its name may serve other weights, so no request reaches it."""

    def __init__(self, target: Target) -> None:
        self._session = Session(target, None)

    def greet(self) -> Body:
        """Settle on the deployment that is there now, and return its `info`."""
        self._session.deployment = self.ask("hello").result()["deployment"]
        self._model = Model(self.ask("info").result())
        return self._model.info

    @property
    def replicas(self) -> int:
        return len(self._session.connection().routes.replicas)

    def ask(self, op: str) -> Future[Body]:
        return self._session.ask(op)

    def send(self, requests: list[AnyRequest]) -> Sent:
        """Send one request, or several that have the same `pooling`."""
        first, session, connection = requests[0], self._session, self._session.connection()
        if isinstance(first, LineRequest):
            answer = run_on_lane("lines", first.answer(session, self._model))
            return Sent(answer, connection, 1, lambda reply: [_responded(reply)])
        if first.pooling is None:
            return Sent(session.send(first.encoded), connection, 1, lambda reply: [_CONVERTERS[first.op](reply)])
        texts = [request.text for request in requests if isinstance(request, RowRequest)]
        future = session.encode(first.op, texts, keep_errors=True, with_usage=True, params=first.pooling)
        return Sent(future, connection, len(texts), lambda found: _pooled(*found))

    def close(self) -> None:
        self._session.close()


def _pooled(results: list[Any], prompt_tokens: int) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for result in results:
        if isinstance(result, TprankError):
            outcomes.append(result)
        else:
            # A float32 is exactly a double, whose digits any JSON reader turns back into the same bits.
            fields = _labelled(result) if isinstance(result, dict) else {"embedding": result.tolist()}
            outcomes.append(Answer(fields, prompt_tokens))
            prompt_tokens = 0
    return outcomes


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


_CONVERTERS: dict[str, Callable[[Body], Answer]] = {"generate": _generated, "choose": _chosen, "score": _scored}
