"""Sends rows to the server through a sliding window and collects their outcomes, until told to stop."""

import contextlib
import math
import queue
import signal
import struct
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tprank.batch_job.resume import answers_alike
from tprank.batch_job.row_requests import AudioRequest, RowRequest
from tprank.batch_job.rows import Answer, Row, RowOutcome
from tprank.client import call_groups, encoding, texts
from tprank.client.calls import Replaced
from tprank.client.connection import Connection
from tprank.client.results import Completion, Score
from tprank.client.session import Session
from tprank.errors import InvalidRequest, Overloaded, ServerUnavailable, TprankError, Unauthorized
from tprank.protocol.wire import Body
from tprank.terminal import say

if TYPE_CHECKING:
    from tprank.batch_job.transcripts import Transcriber
    from tprank.openai_api.upstream import ServedModel

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)  # the last is Slurm's warning of the time limit

_DRAIN_SECONDS = 5.0
_POLL_SECONDS = 0.05
_PAUSES = (0.02, 2.0)
_OPEN_BYTES = 64 * 2**20
_GROUP_SIZES = (math.inf, 16, 1, 1)
"""How many rows may be open beside and including one that has seen so many losses of the server. Nobody knows which of
the open rows caused a loss, if any did, so they go on in ever smaller groups. One that outlasts this is the cause."""


class Interrupted(BaseException):
    """A signal stopped the run while no row was open."""


class StopSignals:
    """Requests to stop. The first raises Interrupted until `defer` is called; after that it only sets a deadline."""

    def __init__(self) -> None:
        self._deadline = math.inf
        self._deferred = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals. The handlers stay after the block, so that a late signal can't change the exit status."""
        for number in SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            self.defer()

    def defer(self) -> None:
        self._deferred = True

    @property
    def asked(self) -> bool:
        return self._deadline < math.inf

    @property
    def overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def raise_if_overdue(self) -> None:
        if self.overdue:
            raise Interrupted

    def _on_signal(self, _number: int, _frame: object) -> None:
        is_first = not self.asked
        self._deadline = time.monotonic() + _DRAIN_SECONDS * is_first
        if is_first and not self._deferred:
            raise Interrupted


class Pacing:
    """Decides how many rows may be open: a window's worth, or fewer while the server keeps dying."""

    def __init__(self, losses: dict[int, int], most_a_replica: float = math.inf) -> None:
        self.losses, self._most_a_replica = losses, most_a_replica
        self.paused_until = 0.0
        self._window = call_groups.Window()
        self._pause = _PAUSES[0]

    def admits(self, number: int, open_rows: Collection[int], replicas: int) -> bool:
        """Whether this row may join those that are open."""
        most = max((count for row, count in self.losses.items() if row == number or row in open_rows), default=0)
        group = _GROUP_SIZES[min(most, len(_GROUP_SIZES) - 1)]
        return len(open_rows) + 1 <= min(group, self._window.size(replicas), self._most_a_replica * max(1, replicas))

    def answered(self, number: int) -> None:
        self.losses.pop(number, None)
        self._window.widen()
        self._pause = _PAUSES[0]

    def overloaded(self, still_open: int, now: float) -> None:
        self._window.narrow(still_open)
        if not still_open:  # other clients fill the server, so no answer of ours will say when to go on
            self.paused_until = now + self._pause
            self._pause = min(2 * self._pause, _PAUSES[1])

    def lost(self, number: int) -> bool:
        """Count a loss of the server against a row. True once that row has to be the cause."""
        self.losses[number] = self.losses.get(number, 0) + 1
        return self.losses[number] >= len(_GROUP_SIZES)


class JobSession(Session):
    """A session with one deployment. Another that takes its name may serve other weights, so no request reaches it."""

    transcriber: "Transcriber | None" = None  # in a job that has recordings

    def greet(self) -> Body:
        """Settle on the deployment that is there now, and return its `info`."""
        self.deployment = self.ask("hello").result()["deployment"]
        self._info = self.ask("info").result()
        return self._info

    @cached_property
    def _model(self) -> "ServedModel":
        """What OpenAI's lines are answered with."""
        from tprank.openai_api.upstream import ServedModel

        return ServedModel(self._info)

    def follow(self) -> None:
        """Settle on the deployment that has replaced this one, or raise ServerLost if it might answer otherwise."""
        earlier, self.deployment = self._info, None
        try:
            is_alike = answers_alike(earlier, self.greet())
        except ServerUnavailable as error:
            raise ServerLost(error) from None
        if not is_alike:
            raise ServerLost(
                "it was replaced by a deployment with other weights or options, which a job never moves to"
            )
        self._info["adapters"] = earlier.get("adapters", {})  # a line's `model` keeps its meaning

    def submit(self, group: list[RowRequest]) -> Future[Any]:
        """Send one row's request, or the texts of several that have the same `pooling`. `outcomes` reads the reply."""
        first = group[0]
        if isinstance(first.message, AudioRequest):
            assert self.transcriber is not None
            return self.transcriber.submit(first.row, *first.message)
        if not isinstance(first.message, encoding.Request):
            return first.message.submit(self, self._model)
        if first.pooling is None:
            return self.send(first.message)
        return self.send(encoding.encode(first.op, first.pooling | {"texts": [each.text for each in group]}))


class ServerLost(Exception):
    """The server is gone. The rows that were open are unanswered, not failed."""


class Feeder:
    """Gives `deliver` each row's outcome once, on the calling thread. Calls `on_loss` when `pacing.losses` grew.

    All replies that have arrived are delivered at once, since the job may share its cores with the ranks.
    """

    def __init__(
        self,
        server: JobSession,
        pacing: Pacing,
        stop: StopSignals,
        build: Callable[[Row], RowRequest | Answer],
        deliver: Callable[[list[tuple[Row, RowOutcome]]], None],
        on_loss: Callable[[], None],
    ) -> None:
        self._server, self._pacing, self._stop = server, pacing, stop
        self._build, self._deliver, self._on_loss = build, deliver, on_loss
        self._ready: deque[RowRequest] = deque()
        self._open: set[int] = set()  # the rows' numbers
        self._sent: dict[Future[Any], tuple[list[RowRequest], Connection]] = {}  # by the reply that they wait for
        self._open_bytes = 0
        # Not a SimpleQueue: its `get` can block for ever when a signal's handler returns after the timeout.
        self._settled: queue.Queue[Future[Any]] = queue.Queue()
        self._orphans: list[tuple[RowRequest, TprankError]] = []

    def run(self, rows: Iterator[Row], tick: Callable[[], None]) -> None:
        """Return when every row is delivered, or after a request to stop. Raises ServerLost."""
        announced = False
        try:
            while not self._stop.overdue:
                if self._stop.asked and not announced:
                    announced = True
                    say(f"tprank: stopping; open rows have {_DRAIN_SECONDS:g} s to finish, or signal again to quit")
                if self._orphans and not self._open:
                    self._recover()
                exhausted = self._fill(rows, tick)
                if not self._open and (exhausted or self._stop.asked):
                    return
                self._settle_arrived()
                tick()
        finally:
            for reply in self._sent:
                reply.cancel()

    def _fill(self, rows: Iterator[Row], tick: Callable[[], None]) -> bool:
        """Open as many rows as may be. True if none is left."""
        while not (self._stop.asked or self._orphans) and time.monotonic() >= self._pacing.paused_until:
            if not self._ready:
                if not self._prepare(rows):
                    return True
                tick()
                continue
            if self._open_bytes > _OPEN_BYTES:
                break
            replicas = len(self._server.connection().routes.replicas)
            if not self._pacing.admits(self._ready[0].row.number, self._open, replicas):
                break
            group = self._take(rows)
            connection = self._server.connection()
            reply = self._server.submit(group)
            self._sent[reply] = group, connection
            reply.add_done_callback(self._settled.put)
        return False

    def _prepare(self, rows: Iterator[Row]) -> bool:
        """Make the next row ready, or deliver an outcome that needs no server. False if there is no next row."""
        if (row := next(rows, None)) is None:
            return False
        try:
            built: RowRequest | Answer | InvalidRequest = self._build(row)
        except InvalidRequest as fault:
            built = fault
        if isinstance(built, RowRequest):
            self._ready.append(built)
        else:
            self._deliver([(row, built)])
        return True

    def _take(self, rows: Iterator[Row]) -> list[RowRequest]:
        """Open the first ready row, and the next ones if they can share its request."""
        first = self._ready.popleft()
        group, piece = [first], texts.Piece(first.text)
        while first.pooling is not None and not self._pacing.losses:
            if not self._ready:
                self._prepare(rows)
            if not (self._ready and self._ready[0].pooling == first.pooling and piece.add(self._ready[0].text)):
                break
            group.append(self._ready.popleft())
        self._open.update(request.row.number for request in group)
        self._open_bytes += sum(request.size for request in group)
        return group

    def _settle_arrived(self) -> None:
        """Wait a little for a reply, and take all that are there."""
        finished: list[tuple[Row, RowOutcome]] = []
        try:
            with contextlib.suppress(queue.Empty):
                finished += self._settle(self._settled.get(timeout=_POLL_SECONDS))
                while True:
                    finished += self._settle(self._settled.get_nowait())
        finally:
            if finished:
                self._deliver(finished)

    def _settle(self, reply: Future[Any]) -> list[tuple[Row, RowOutcome]]:
        """The reply's rows that are finished. The others will be sent again."""
        group, connection = self._sent.pop(reply)
        finished, refused = [], []
        for request, outcome in zip(group, outcomes(group, reply), strict=True):
            self._open.remove(request.row.number)
            self._open_bytes -= request.size
            if isinstance(outcome, Unauthorized):
                raise outcome
            if isinstance(outcome, Overloaded):
                refused.append(request)
            elif isinstance(outcome, TprankError) and (isinstance(outcome, ServerUnavailable) or not connection.usable):
                self._orphans.append((request, outcome))
            else:
                self._pacing.answered(request.row.number)
                finished.append((request.row, outcome))
        if refused:
            self._ready.extendleft(reversed(refused))
            self._pacing.overloaded(len(self._open), time.monotonic())
        return finished

    def _recover(self) -> None:
        """Go on with the rows that lost their server, if it is back. A server that was told to stop blames no row."""
        if any(isinstance(error, Replaced) for _, error in self._orphans):
            self._server.follow()
            self._ready.extendleft(sorted((request for request, _ in self._orphans), key=lambda each: -each.row.number))
            self._orphans = []
            return
        probe = self._server.ask("stats")
        while not (probe.done() or self._stop.asked):
            wait([probe], _POLL_SECONDS)
        if self._stop.asked:
            probe.cancel()
            return
        orphans, self._orphans = self._orphans, []
        cause, is_gone = orphans[0][1], probe.exception() is not None
        if not is_gone and probe.result()["draining"]:
            raise ServerLost(cause)
        for request, error in sorted(orphans, key=lambda orphan: -orphan[0].row.number):
            if self._pacing.lost(request.row.number):
                fault = ServerUnavailable(f"this row keeps crashing the server, even alone: {error}")
                self._pacing.answered(request.row.number)
                self._deliver([(request.row, fault)])
            else:
                self._ready.appendleft(request)
        self._on_loss()
        if is_gone:
            raise ServerLost(cause)


def outcomes(group: list[RowRequest], reply: Future[Any]) -> list[RowOutcome]:
    """The answer or the error of each of the rows that were sent together. Waits for the reply."""
    try:
        body = reply.result()
    except TprankError as error:
        return [error] * len(group)
    match group[0].op:
        case "line" | "transcribe":
            return [body]
        case "generate":
            completion = Completion.from_reply(body)
            # Nothing in a line may depend on when its row was answered.
            fields = {name: value for name, value in vars(completion).items() if name != "cached_tokens"}
            return [Answer.generated(fields, completion.prompt_tokens, [completion])]
        case "choose":
            return [Answer(_labelled(body["scores"]) | {"prompt_tokens": body["prompt_tokens"]}, body["prompt_tokens"])]
        case "score":
            score = Score.from_reply(body)
            return [Answer(vars(score) | {"total": score.total}, len(score.token_ids))]
    return list(_pooled(body))


def _pooled(reply: Body) -> Iterator[RowOutcome]:
    prompt_tokens = reply["prompt_tokens"]
    for result in texts.results_in(reply, lambda vector: struct.unpack(f"<{len(vector) // 4}f", vector)):
        if isinstance(result, TprankError):
            yield result
        else:
            yield Answer(_pooled_fields(result), prompt_tokens)
            prompt_tokens = 0


def _pooled_fields(result: Any) -> dict[str, Any]:
    if isinstance(result, list):
        return {"entities": result}
    # A float32 is exactly a double, whose digits any JSON reader turns back into the same bits.
    return _labelled(result) if isinstance(result, dict) else {"embedding": result}


def _labelled(scores: dict[str, float]) -> dict[str, Any]:
    return {"label": max(scores, key=scores.__getitem__), "scores": scores}
