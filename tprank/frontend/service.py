"""Rank 0's loop: it serves the socket, has the engine submit a step, and sends the replies of the last."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from tprank.engine.encoder_cache import pixel_bytes
from tprank.engine.engine import Engine
from tprank.errors import InvalidRequest, Overloaded, RequestTimeout, ServerUnavailable, TprankError
from tprank.frontend.input_processor import InputProcessor
from tprank.frontend.pooling_input import PoolingInputProcessor
from tprank.frontend.preparer import Preparer
from tprank.frontend.replies import GenerateReply, Reply
from tprank.frontend.request_table import RequestState, RequestTable, memory_of
from tprank.frontend.speech import SpeechProcessor
from tprank.frontend.stats import Outcome, RequestStats, speed_report
from tprank.frontend.structured_output import GrammarCompiler, Guide
from tprank.frontend.tokenizer import answer_tokenizer_request
from tprank.protocol import limits, requests, wire
from tprank.protocol.endpoint import ServerKeys, check_admin
from tprank.protocol.fields import Message
from tprank.protocol.listener import Envelope, Listener
from tprank.settings import Settings

log = logging.getLogger(__name__)

_INLINE_BYTES = 8192
_HUGE_BYTES = 2**18
_SOCKET_SECONDS = 0.005  # between two steps, or a quarter of the last step if that is more
_HOUSEKEEPING_SECONDS = 0.25
_PROGRESS_SECONDS = 1.0  # how often a request that doesn't stream hears of its tokens, so that it can be resumed
_TICK_SECONDS = 1.0
_LINGER_SECONDS = 2.0  # of a replica that was replaced, for the next request of an answer that takes several

STREAM_SECONDS = 0.03
"""The least time between a stream's replies. Each wakes several threads, which take a core from a rank."""

_ForModel = requests.Generate | requests.Score | requests.Choose | requests.Texts | requests.Transcribe


class Lane(Enum):
    """A thread that prepares requests of one kind, so that slow ones hold up only their like."""

    LARGE = auto()
    HUGE = auto()
    GRAMMAR = auto()
    SLOW_GRAMMAR = auto()
    IMAGES = auto()

    @property
    def ahead(self) -> int:
        """How many it prepares during a step. Short prompts must fill the next step, but large ones would pile up."""
        return 16 if self in (Lane.LARGE, Lane.GRAMMAR) else 1


class Handover(NamedTuple):
    """The rest of a request's preparation, for another thread. It holds the body, which is smaller than its values."""

    lane: Lane
    prepare: "Callable[[], Prepared]"


Prepared = tuple[Message, Reply | wire.Body | None] | Handover


@dataclass(frozen=True)
class RankHooks:
    """What the service needs of the rank that runs it."""

    hello: wire.Body
    info: wire.Body
    keys: ServerKeys | None
    tick: Callable[[], None]  # shows the other ranks that an idle rank 0 is alive
    meters: Callable[[], list[dict[str, float]]]
    should_stop: Callable[[], bool]
    on_drain: Callable[[], None]
    on_replace: Callable[[], None] = lambda: None


class Service:
    def __init__(
        self,
        listener: Listener,
        processor: InputProcessor | PoolingInputProcessor | SpeechProcessor,
        engine: Engine,
        settings: Settings,
        rank: RankHooks,
    ) -> None:
        self._listener = listener
        self._processor = processor
        self._engine = engine
        self._rank = rank
        self._adapters = list(settings.adapters)
        self._drain_timeout = settings.drain_timeout
        self._requests = RequestTable(settings.max_requests)
        self._preparers = {lane: Preparer[Prepared](lane.ahead) for lane in Lane}
        self._drain_deadline: float | None = None
        self._staying: set[bytes] | None = None  # once it is replaced, the peers that it still takes requests from
        self._last_used = 0.0
        self._stats = RequestStats(settings.log_requests)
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
                self._rank.tick()
                ticked = now
        for state in self._requests:
            self._fail(state, ServerUnavailable("the server was stopped before this request was done"))
        self._listener.flush()
        for preparer in self._preparers.values():
            preparer.close()

    def _drained(self) -> bool:
        if self._rank.should_stop():
            self._drain()
        now, is_idle = time.monotonic(), not (self._requests or self._listener.has_backlog)
        if self._drain_deadline is not None:
            return is_idle or now > self._drain_deadline
        if not is_idle:
            self._last_used = now
        return self._staying is not None and now - self._last_used > _LINGER_SECONDS

    def _drain(self) -> None:
        if self._drain_deadline is None:
            self._drain_deadline = time.monotonic() + self._drain_timeout
            self._rank.on_drain()

    def _serve_socket(self, seconds: float) -> None:
        for envelope in self._listener.receive(seconds):
            self._accept(envelope)
        for lane, preparer in self._preparers.items():
            pause = lane is Lane.IMAGES and preparer.busy and self._holds_too_many_pixels()
            for state, future in preparer.collect(pause):
                if state in self._requests:
                    self._dispatch(state, future.result)
        for peer in self._listener.flush():
            for state in list(self._requests.of(peer).values()):
                self._close(state, "cancelled")
        for peer in self._listener.congested():
            for state in list(self._requests.of(peer).values()):
                self._fail(state, Overloaded("this client doesn't read its replies"))

    def _holds_too_many_pixels(self) -> bool:
        return pixel_bytes(self._requests.by_task) > limits.OPEN_PIXEL_BYTES

    def _accept(self, envelope: Envelope) -> None:
        peer, request_id, body = envelope
        state = RequestState(peer, request_id, len(body), arrived=time.monotonic())
        if earlier := self._requests.of(peer).get(request_id):
            if isinstance(_peek(body), requests.Cancel):
                self._close(earlier, "cancelled")
            else:
                self._fail(earlier, InvalidRequest("this request id was used again while it was open"))
        elif self._sends_on(peer) and not isinstance(_peek(body), requests.Hello | requests.Cancel):
            refusal = wire.error_body(ServerUnavailable("the server was replaced; read its endpoint file again"))
            self._send(state, refusal | {"replaced": True})
        else:
            if self._staying and not isinstance(_peek(body), requests.Hello):
                self._last_used = state.arrived  # the tokenizer's requests are answered without ever being open
            self._dispatch(state, lambda: self._prepare(state, body, None))

    def _sends_on(self, peer: bytes) -> bool:
        """Whether this peer's new requests are for the deployment that has replaced this one."""
        return self._staying is not None and peer not in self._staying

    def _admit(self, state: RequestState) -> None:
        if self._drain_deadline is not None:
            raise ServerUnavailable("the server is stopping, and takes no new requests")
        self._requests.open(state)

    def _prepare(self, state: RequestState, body: bytes, lane: Lane | None, guide: Guide | None = None) -> Prepared:
        """The slow part of a request, as far as it is for this lane. In a lane, it changes nothing.

        No lane is the service's own thread. `guide` is the request's grammar, once that has been compiled.
        """
        if lane is None and len(body) > _INLINE_BYTES:
            return self._hand_over(state, body, self._lane_by_size(body))
        request, processor = requests.decode(body), self._processor
        if isinstance(request, requests.Render) and isinstance(processor, InputProcessor):
            if request.images and lane is not Lane.IMAGES:
                return self._hand_over(state, body, Lane.IMAGES)
            return request, {"ids": processor.rendered(request)}
        if isinstance(request, requests.Generate) and isinstance(processor, InputProcessor):
            if request.has_grammar and guide is None:
                return Handover(Lane.GRAMMAR, partial(self._compile, state, body, processor.grammars, Lane.GRAMMAR))
            if request.images and lane is not Lane.IMAGES:
                return self._hand_over(state, body, Lane.IMAGES, guide)
            if request.resume and lane is None:
                return self._hand_over(state, body, Lane.LARGE)
            if guide:
                return request, processor.generation(state.client, request, guide)
        if isinstance(request, requests.Choose) and request.images and lane is not Lane.IMAGES:
            return self._hand_over(state, body, Lane.IMAGES)
        if isinstance(request, _ForModel):
            if lane is None:
                self._admit(state)
            return request, self._process(state, request)
        if isinstance(request, requests.Tokenize | requests.Detokenize):
            return request, answer_tokenizer_request(self._processor.tokenizer, request)
        return request, None

    def _process(self, state: RequestState, request: _ForModel) -> Reply:
        if isinstance(self._processor, SpeechProcessor):
            return self._processor.process(state.client, request)
        if isinstance(request, requests.Transcribe):
            raise InvalidRequest("this model takes no audio; to transcribe, serve a Whisper model", "op")
        return self._processor.process(state.client, request)

    def _compile(self, state: RequestState, body: bytes, grammars: GrammarCompiler, lane: Lane) -> Prepared:
        request = requests.decode(body)
        assert isinstance(request, requests.Generate)
        if lane is Lane.SLOW_GRAMMAR:
            guide = grammars.compile(request)
        elif (guide := grammars.compile_if_quick(request, state.cache_scope(request.cache_salt))) is None:
            return Handover(Lane.SLOW_GRAMMAR, partial(self._compile, state, body, grammars, Lane.SLOW_GRAMMAR))
        if len(body) > _INLINE_BYTES:
            return self._hand_over(state, body, self._lane_by_size(body), guide)
        return self._prepare(state, body, lane, guide)

    def _hand_over(self, state: RequestState, body: bytes, lane: Lane, guide: Guide | None = None) -> Handover:
        return Handover(lane, partial(self._prepare, state, body, lane, guide))

    def _lane_by_size(self, body: bytes) -> Lane:
        if self._processor.images and wire.may_hold_images(body):
            return Lane.IMAGES
        return Lane.HUGE if len(body) > _HUGE_BYTES else Lane.LARGE

    def _dispatch(self, state: RequestState, prepare: Callable[[], Prepared]) -> None:
        try:
            outcome = prepare()
            if isinstance(outcome, Handover):
                if state not in self._requests:
                    self._admit(state)
                self._preparers[outcome.lane].add(state, outcome.prepare)
                return
            request, prepared = outcome
            if isinstance(prepared, Reply):
                self._begin(state, request, prepared)
            elif isinstance(request, requests.Cancel):
                self._requests.close(state)
            else:
                self._requests.close(state)
                self._send(state, {"type": "result"} | (prepared or self._answer(state, request)))
        except TprankError as error:
            self._fail(state, error)
        except BaseException as error:  # nothing was broadcast yet; a panic in a Rust library is no Exception
            log.exception("request %s could not be prepared", state.name)
            fault = f"the server failed on this request ({type(error).__name__}); see {state.name} in its log"
            self._fail(state, TprankError(fault))

    def _begin(self, state: RequestState, request: Message, reply: Reply) -> None:
        assert isinstance(request, _ForModel)
        adapter = requests.adapter_number(request.lora, self._adapters)
        if reply.done:
            self._finish(state, reply)
            return
        self._requests.charge(state, memory_of(request, reply.task))
        state.reply = reply
        state.stream = reply.task.is_streamed = isinstance(request, requests.Generate) and request.stream
        if request.timeout:
            state.deadline = state.arrived + request.timeout
        reply.task.set_scope(state.cache_scope(request.cache_salt), adapter)
        self._requests.by_task[reply.task] = state
        self._engine.add(reply.task)

    def _answer(self, state: RequestState, request: Message) -> wire.Body:
        match request:
            case requests.Hello():
                if request.stay and self._staying is not None:
                    self._staying.add(state.peer)
                others = {"others": len(self._requests) - len(self._requests.of(state.peer))}
                return self._rank.hello | others | ({"replaced": True} if self._sends_on(state.peer) else {})
            case requests.Stats():
                status = {"draining": self._drain_deadline is not None, "uptime": time.monotonic() - self._started}
                counts = self._engine.stats() | self._stats.read()
                return counts | status | speed_report(self._rank.info, self._rank.meters(), counts["steps"])
            case requests.Shutdown():
                check_admin(self._rank.keys, request.token)
                if request.replaced:
                    self._staying, self._last_used = set(), time.monotonic()
                    self._rank.on_replace()
                else:
                    self._drain()
                return {}
        return self._rank.info | {"draining": self._drain_deadline is not None}

    def _step(self) -> None:
        try:
            updates = self._engine.step()
        except Exception:
            running = (self._requests.by_task[task].name for task in self._engine.running)
            log.error("a step failed while these requests were running: %s", ", ".join(running))
            raise
        now = time.monotonic()
        for task, update in updates.items():
            state = self._requests.by_task[task]
            assert state.reply is not None
            for choice in state.reply.update(update):
                self._engine.finish_choice(task, choice)
            self._stats.advanced(state, now)
            if update.error:
                self._fail(state, update.error)
            elif state.reply.done:
                self._finish(state, state.reply)
            else:
                due = now - state.reported >= (STREAM_SECONDS if state.stream else _PROGRESS_SECONDS)
                if due or state.stream:
                    state.chunks += state.reply.progress()
                if due:
                    self._report(state, now)

    def _report(self, state: RequestState, now: float) -> None:
        """Send the chunks that wait, and once the prompt's counts, which a cancelled request gets in no result."""
        counts = {}
        is_due = state.chunks or now - state.arrived >= _PROGRESS_SECONDS
        if is_due and isinstance(state.reply, GenerateReply) and not state.is_announced:
            task = state.reply.task
            if task.cached_tokens is not None:
                counts = {"prompt_tokens": task.prompt_tokens, "cached_tokens": task.cached_tokens}
                state.is_announced = True
        if state.chunks or counts:
            self._send(state, {"type": "progress", "chunks": state.chunks} | counts)
        if state.chunks:
            state.chunks, state.reported = [], now

    def _housekeep(self, now: float) -> None:
        for state in self._requests:
            self._report(state, now)  # a preempted stream has no next step to send with
            if now > state.deadline:
                self._fail(state, RequestTimeout(f"not done after {state.deadline - state.arrived:g} s", "timeout"))
        # ZeroMQ tells of a departed peer only when a send to it fails.
        for peer in self._requests.by_peer:
            self._listener.probe(peer)

    def _send(self, state: RequestState, body: wire.Body) -> None:
        self._listener.send(state.peer, state.request_id, body)

    def _finish(self, state: RequestState, reply: Reply) -> None:
        self._close(state, "done")
        self._send(state, reply.result(state.chunks))

    def _fail(self, state: RequestState, error: TprankError) -> None:
        self._report(state, time.monotonic())
        self._close(state, error)
        self._send(state, wire.error_body(error))

    def _close(self, state: RequestState, outcome: Outcome) -> None:
        self._stats.closed(state, outcome)
        self._requests.close(state)
        if state.reply:
            self._engine.remove(state.reply.task)
        else:
            for preparer in self._preparers.values():
                preparer.discard(state)


def _peek(body: bytes) -> Message | None:
    """The request in a body, if that is small and valid."""
    try:
        return requests.decode(body) if len(body) <= _INLINE_BYTES else None
    except InvalidRequest:
        return None
