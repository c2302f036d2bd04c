"""Rank 0's loop: serve the socket, run a step, report. One thread does all three, so steps can never overlap."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from tprank.engine.encoders import EncoderEngine
from tprank.engine.engine import Engine
from tprank.engine.tiles import pixel_bytes
from tprank.errors import InvalidRequest, Overloaded, RequestTimeout, ServerUnavailable, TprankError
from tprank.frontend import replies, tokenizer
from tprank.frontend.diagnosis import speed_report
from tprank.frontend.grammar import GrammarCompiler, Guide
from tprank.frontend.intake import Intake
from tprank.frontend.ledger import Ledger, Ticket
from tprank.frontend.preparer import Preparer
from tprank.frontend.tally import Outcome, Tally
from tprank.frontend.texts import TextIntake
from tprank.protocol import requests, wire
from tprank.protocol.keys import ServerKeys, check_admin
from tprank.protocol.listener import Envelope, Listener
from tprank.settings import Settings

log = logging.getLogger(__name__)

_INLINE_BYTES = 8192
_HUGE_BYTES = 2**18
_PIXEL_BYTES = 2**29  # images wait while the open requests' tiles take this much: a small file has large ones
_SOCKET_SECONDS = 0.005  # between two steps, or a quarter of the last step if that is more
_HOUSEKEEPING_SECONDS = 0.25
_PROGRESS_SECONDS = 1.0  # how often a request that doesn't stream hears of its tokens, so that it can be resumed
_TICK_SECONDS = 1.0

STREAM_SECONDS = 0.03
"""The least time between a stream's replies. Each wakes several threads, which take a core from a rank."""

_ForModel = requests.Generate | requests.Score | requests.Texts


class Lane(Enum):
    """A thread that prepares requests of one kind, so that slow ones hold up only their like."""

    LARGE = auto()
    HUGE = auto()
    GRAMMAR = auto()
    SLOW_GRAMMAR = auto()
    IMAGES = auto()


class Handover(NamedTuple):
    """The rest of a request's preparation, for another thread. It holds the body, which is smaller than its values."""

    lane: Lane
    prepare: "Callable[[], Prepared]"


Prepared = tuple[requests.Message, replies.Work | wire.Body | None] | Handover


@dataclass(frozen=True)
class Host:
    """What the service needs of the rank that runs it."""

    hello: wire.Body
    info: wire.Body
    keys: ServerKeys | None
    tick: Callable[[], None]  # shows the other ranks that an idle rank 0 is alive
    meters: Callable[[], list[dict[str, float]]]
    should_stop: Callable[[], bool]
    on_drain: Callable[[], None]


class Service:
    def __init__(
        self,
        listener: Listener,
        intake: Intake | TextIntake,
        engine: Engine | EncoderEngine,
        settings: Settings,
        host: Host,
    ) -> None:
        self._listener = listener
        self._intake = intake
        self._engine = engine
        self._host = host
        self._drain_timeout = settings.drain_timeout
        self._ledger = Ledger(settings.max_requests)
        self._preparers = {lane: Preparer[Prepared]() for lane in Lane}
        self._drain_deadline: float | None = None
        self._tally = Tally(settings.log_requests)
        self._started = time.monotonic()

    def run(self) -> None:
        """Serve until drained."""
        step_seconds = housekept = ticked = 0.0
        while not self._drained():
            if not self._engine.busy:
                self._listener.wait(
                    0.002 if any(each.busy for each in self._preparers.values()) else _HOUSEKEEPING_SECONDS
                )
            self._serve_socket(max(_SOCKET_SECONDS, step_seconds / 4))
            now = time.monotonic()
            if now - housekept >= _HOUSEKEEPING_SECONDS:
                self._housekeep(now)
                housekept = now
            if self._engine.busy:
                self._step()
                ticked = time.monotonic()
                step_seconds = ticked - now
            elif now - ticked >= _TICK_SECONDS:
                self._host.tick()
                ticked = now
        for ticket in self._ledger:
            self._fail(ticket, ServerUnavailable("the server was stopped before this request was done"))
        self._listener.flush()
        for preparer in self._preparers.values():
            preparer.close()

    def _drained(self) -> bool:
        if self._host.should_stop():
            self._drain()
        if self._drain_deadline is None:
            return False
        return not (self._ledger or self._listener.has_backlog) or time.monotonic() > self._drain_deadline

    def _drain(self) -> None:
        if self._drain_deadline is None:
            self._drain_deadline = time.monotonic() + self._drain_timeout
            self._host.on_drain()

    def _serve_socket(self, seconds: float) -> None:
        for envelope in self._listener.receive(seconds):
            self._accept(envelope)
        for lane, preparer in self._preparers.items():
            pause = lane is Lane.IMAGES and preparer.busy and pixel_bytes(self._ledger.by_task) > _PIXEL_BYTES
            for ticket, future in preparer.collect(pause):
                if ticket in self._ledger:
                    self._dispatch(ticket, future.result)
        for peer in self._listener.flush():
            for ticket in list(self._ledger.of(peer).values()):
                self._close(ticket, "cancelled")
        for peer in self._listener.congested():
            for ticket in list(self._ledger.of(peer).values()):
                self._fail(ticket, Overloaded("this client doesn't read its replies"))

    def _accept(self, envelope: Envelope) -> None:
        peer, request_id, body = envelope
        ticket = Ticket(peer, request_id, len(body), arrived=time.monotonic())
        if earlier := self._ledger.of(peer).get(request_id):
            if _is_cancel(body):
                self._close(earlier, "cancelled")
            else:
                self._fail(earlier, InvalidRequest("this request id was used again while it was open"))
        else:
            self._dispatch(ticket, lambda: self._prepare(ticket, body, None))

    def _admit(self, ticket: Ticket) -> None:
        if self._drain_deadline is not None:
            raise ServerUnavailable("the server is stopping, and takes no new requests")
        self._ledger.open(ticket)

    def _prepare(self, ticket: Ticket, body: bytes, lane: Lane | None, guide: Guide | None = None) -> Prepared:
        """The slow part of a request, as far as it is for this lane. In a lane, it changes nothing.

        No lane is the service's own thread. `guide` is the request's grammar, once that has been compiled.
        """
        if lane is None and len(body) > _INLINE_BYTES:
            return self._hand_over(ticket, body, self._lane_by_size(body))
        request, intake = requests.decode(body), self._intake
        if isinstance(request, requests.Generate) and isinstance(intake, Intake):
            if request.has_grammar and guide is None:
                return Handover(Lane.GRAMMAR, partial(self._compile, ticket, body, intake.grammars, Lane.GRAMMAR))
            if request.images and lane is not Lane.IMAGES:
                return self._hand_over(ticket, body, Lane.IMAGES, guide)
            if request.resume and lane is None:
                return self._hand_over(ticket, body, Lane.LARGE)
            if guide:
                return request, intake.generation(ticket.client, request, guide)
        if isinstance(request, _ForModel):
            if lane is None:
                self._admit(ticket)
            return request, intake.task(ticket.client, request)
        if isinstance(request, requests.Tokenize | requests.Detokenize):
            return request, tokenizer.answer(self._intake.vocabulary, request)
        return request, None

    def _compile(self, ticket: Ticket, body: bytes, grammars: GrammarCompiler, lane: Lane) -> Handover:
        request = requests.decode(body)
        assert isinstance(request, requests.Generate)
        if lane is Lane.GRAMMAR and not grammars.is_quick(request):
            return Handover(Lane.SLOW_GRAMMAR, partial(self._compile, ticket, body, grammars, Lane.SLOW_GRAMMAR))
        return self._hand_over(ticket, body, self._lane_by_size(body), grammars.compile(request))

    def _hand_over(self, ticket: Ticket, body: bytes, lane: Lane, guide: Guide | None = None) -> Handover:
        return Handover(lane, partial(self._prepare, ticket, body, lane, guide))

    def _lane_by_size(self, body: bytes) -> Lane:
        if self._intake.images and wire.may_hold_images(body):
            return Lane.IMAGES
        return Lane.HUGE if len(body) > _HUGE_BYTES else Lane.LARGE

    def _dispatch(self, ticket: Ticket, prepare: Callable[[], Prepared]) -> None:
        try:
            outcome = prepare()
            if isinstance(outcome, Handover):
                if ticket not in self._ledger:
                    self._admit(ticket)
                self._preparers[outcome.lane].add(ticket, outcome.prepare)
                return
            request, prepared = outcome
            if isinstance(prepared, replies.Work):
                self._begin(ticket, request, prepared)
            elif isinstance(request, requests.Cancel):
                self._ledger.close(ticket)
            else:
                self._ledger.close(ticket)
                self._send(ticket, {"type": "result"} | (prepared or self._answer(ticket, request)))
        except TprankError as error:
            self._fail(ticket, error)
        except BaseException as error:  # nothing was broadcast yet; a panic in a Rust library is no Exception
            log.exception("request %s could not be prepared", ticket.name)
            fault = f"the server failed on this request ({type(error).__name__}); see {ticket.name} in its log"
            self._fail(ticket, TprankError(fault))

    def _begin(self, ticket: Ticket, request: requests.Message, task: replies.Work) -> None:
        if not task.sequences:
            self._finish(ticket, task)
            return
        ticket.task = task
        ticket.stream = isinstance(request, requests.Generate) and request.stream
        if isinstance(request, _ForModel) and request.timeout:
            ticket.deadline = ticket.arrived + request.timeout
        self._ledger.by_task[task] = ticket
        self._engine.add(task)

    def _answer(self, ticket: Ticket, request: requests.Message) -> wire.Body:
        match request:
            case requests.Hello():
                return self._host.hello | {"others": len(self._ledger) - len(self._ledger.of(ticket.peer))}
            case requests.Stats():
                state = {"draining": self._drain_deadline is not None, "uptime": time.monotonic() - self._started}
                counts = self._engine.stats() | self._tally.read()
                return counts | state | speed_report(self._host.info, self._host.meters(), counts["steps"])
            case requests.Shutdown():
                check_admin(self._host.keys, request.token)
                self._drain()
                return {}
        return self._host.info

    def _step(self) -> None:
        try:
            outcomes = self._engine.step()
        except Exception:
            running = (self._ledger.by_task[task].name for task in self._engine.running)
            log.error("a step failed while these requests were running: %s", ", ".join(running))
            raise
        now = time.monotonic()
        for task, error in outcomes.items():
            ticket = self._ledger.by_task[task]
            assert ticket.task is not None
            self._tally.advanced(ticket, now)
            if error:
                self._fail(ticket, error)
            elif not task.sequences:
                self._finish(ticket, ticket.task)
            else:
                due = now - ticket.reported >= (STREAM_SECONDS if ticket.stream else _PROGRESS_SECONDS)
                if due or ticket.stream:
                    ticket.chunks += replies.progress(ticket.task)
                if due:
                    self._report(ticket, now)

    def _report(self, ticket: Ticket, now: float) -> None:
        if ticket.chunks:
            self._send(ticket, {"type": "progress", "chunks": ticket.chunks})
            ticket.chunks, ticket.reported = [], now

    def _housekeep(self, now: float) -> None:
        for ticket in self._ledger:
            self._report(ticket, now)  # a preempted stream has no next step to send with
            if now > ticket.deadline:
                self._fail(ticket, RequestTimeout(f"not done after {ticket.deadline - ticket.arrived:g} s", "timeout"))
        # ZeroMQ tells of a departed peer only when a send to it fails.
        for peer in self._ledger.by_peer:
            self._listener.probe(peer)

    def _send(self, ticket: Ticket, body: wire.Body) -> None:
        self._listener.send(ticket.peer, ticket.request_id, body)

    def _finish(self, ticket: Ticket, task: replies.Work) -> None:
        self._close(ticket, "done")
        self._send(ticket, replies.result(task, ticket.chunks))

    def _fail(self, ticket: Ticket, error: TprankError) -> None:
        self._report(ticket, time.monotonic())
        self._close(ticket, error)
        self._send(ticket, wire.error_body(error))

    def _close(self, ticket: Ticket, outcome: Outcome) -> None:
        self._tally.closed(ticket, outcome)
        self._ledger.close(ticket)
        if ticket.task:
            self._engine.remove(ticket.task)
        else:
            for preparer in self._preparers.values():
                preparer.discard(ticket)


def _is_cancel(body: bytes) -> bool:
    try:
        return len(body) <= _INLINE_BYTES and isinstance(requests.decode(body), requests.Cancel)
    except InvalidRequest:
        return False
