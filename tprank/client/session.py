"""What Client and AsyncClient share: every operation as a future, and a connection for each process."""

import contextlib
import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from operator import itemgetter
from typing import Any, Self

from tprank.client import call_groups, discovery, encoding, texts
from tprank.client.callers import Caller, digest_of
from tprank.client.calls import Cohort
from tprank.client.connection import Connection
from tprank.client.encoding import Request
from tprank.client.results import Completion, Score
from tprank.client.run_monitor import RunMonitor
from tprank.errors import InvalidRequest, ServerUnavailable, TprankError
from tprank.protocol.wire import Body

_connecting = threading.Lock()


def _renew_lock() -> None:
    global _connecting  # a thread that didn't survive the fork may hold it
    _connecting = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


class Session:
    caller = Caller()
    deployment: object = None  # if set, the only one that a request may reach
    cohort: Cohort | None = None  # if set, that of all its calls
    lora: str | None = None  # if set, the adapter of all its requests
    _lender: "Session | None" = None  # of a caller's connection

    def __init__(self, target: discovery.Target, timeout: float | None) -> None:
        self.location = discovery.locate(target)
        self.timeout = encoding.check_timeout(timeout)
        self._connection: Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def for_caller(self, name: str, identity: str | None = None) -> Self:
        """This session for a caller with turns of its own. Its cache scope goes by `identity`, else by its name."""
        if not isinstance(name, str):
            raise InvalidRequest(f"a caller's name should be a string, not {type(name).__name__}", "name")
        session = copy.copy(self)
        session._lender = self._lender or self
        session.caller = Caller(digest_of(name), digest_of(name if identity is None else identity))
        return session

    def connection(self) -> Connection:
        if self._lender:
            return self._lender.connection()
        with _connecting:
            if self._connection is None or not self._connection.usable:
                self._connection = Connection(self.location)
                weakref.finalize(self, self._connection.close)
            return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def next_cohort(self) -> Cohort:
        return self.cohort or Cohort(self.deployment, is_pinned=self.deployment is not None)

    def as_one_answer(self) -> Self:
        """This session for several calls that must not mix two models."""
        session = copy.copy(self)
        session._lender, session.cohort = self._lender or self, self.next_cohort()
        return session

    def _adapted(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**params, "lora": self.lora} if self.lora else params

    def _run(self, begin: call_groups.Begin) -> Future[Any]:
        return call_groups.CallGroup(self.connection(), begin, self.caller, self.next_cohort()).future

    def _one(self, request: Request, convert: Callable[[Body], Any]) -> Future[Any]:
        return self._run(partial(call_groups.single, request=request, convert=convert))

    def _many(
        self, encode: Callable[[Any], Request], inputs: list[Any], convert: Callable[[Body], Any], keep_errors: bool
    ) -> Future[Any]:
        pacer = call_groups.Pacer(len(inputs), lambda reply: [convert(reply)], keep_errors)
        for index, given in enumerate(inputs):
            try:
                pacer.add(range(index, index + 1), encode(given))
            except InvalidRequest as error:
                pacer.refuse(index, error)
        return self._run(pacer.fill)

    def generate(self, field: str, given: Any, keep_errors: bool, params: Mapping[str, Any]) -> Future[Any]:
        def encode(item: Any) -> Request:
            return encoding.generation({field: item}, self._adapted(params), self.timeout)

        several = encoding.several_prompts(given) if field == "prompt" else encoding.several_conversations(given)
        if several is None:
            return self._one(encode(given), Completion.from_reply)
        return self._many(encode, several, Completion.from_reply, keep_errors)

    def stream_request(self, field: str, given: Any, params: Mapping[str, Any]) -> Request:
        return encoding.generation({field: given, "stream": True}, self._adapted(params), self.timeout)

    def score(self, prompt: Any, continuation: Any, keep_errors: bool, params: Mapping[str, Any]) -> Future[Any]:
        def encode(pair: tuple[Any, Any]) -> Request:
            fields = {**self._adapted(params), "prompt": pair[0], "continuation": pair[1]}
            return encoding.encode("score", fields, self.timeout)

        if "op" in params:
            raise InvalidRequest("this is not a parameter of score", "op")
        prompts, endings = encoding.several_prompts(prompt), encoding.several_prompts(continuation, "continuation")
        if endings == [] and prompts is None:
            raise InvalidRequest("the continuation is empty", "continuation")
        if prompts is None:
            if endings is None:
                return self._one(encode((prompt, continuation)), Score.from_reply)
            prompts = [prompt] * len(endings)
        elif endings is None:
            endings = [continuation] * len(prompts)
        if len(prompts) != len(endings):
            raise InvalidRequest(f"there are {len(endings)} continuations for {len(prompts)} prompts", "continuation")
        return self._many(encode, list(zip(prompts, endings, strict=True)), Score.from_reply, keep_errors)

    def choose(self, given: Any, labels: Any, keep_errors: bool, params: Mapping[str, Any]) -> Future[Any]:
        encode = partial(encoding.choice, labels=labels, params=self._adapted(params), timeout=self.timeout)
        several = None if encoding.is_conversation(given) else encoding.several_prompts(given)
        if several is None:
            return self._one(encode(given), itemgetter("scores"))
        return self._many(encode, several, itemgetter("scores"), keep_errors)

    def pool(self, op: str, given: Any, keep_errors: bool, with_usage: bool, params: Mapping[str, Any]) -> Future[Any]:
        return self._run(texts.pooling(op, given, self._adapted(params), self.timeout, keep_errors, with_usage))

    def rerank(
        self, query: Any, documents: Any, top_n: Any, with_usage: bool, params: Mapping[str, Any]
    ) -> Future[Any]:
        return self._run(texts.reranking(query, documents, top_n, with_usage, self._adapted(params), self.timeout))

    def transcribe_window(self, features: bytes, params: Mapping[str, Any]) -> Future[Body]:
        return self.send(encoding.encode("transcribe", self._adapted(params), self.timeout, features=features))

    def tokenize(self, text: str) -> Future[list[int]]:
        return self._one(encoding.encode("tokenize", {"text": text}, self.timeout), itemgetter("ids"))

    def render(self, given: Any, params: Mapping[str, Any]) -> Future[list[int]]:
        if "op" in params:
            raise InvalidRequest("this is not a parameter of render", "op")
        field = "messages" if encoding.is_conversation(given) else "prompt"
        return self._one(encoding.with_images("render", {**params, field: given}, self.timeout), itemgetter("ids"))

    def detokenize(self, ids: Any, skip_special_tokens: bool) -> Future[str]:
        fields = {"ids": ids, "skip_special_tokens": bool(skip_special_tokens)}
        return self._one(encoding.encode("detokenize", fields, self.timeout), itemgetter("text"))

    def pieces(self, ids: Any) -> Future[list[bytes | str]]:
        request = encoding.encode("detokenize", {"ids": ids, "pieces": True}, self.timeout)
        return self._one(request, itemgetter("pieces"))

    def send(self, request: Request) -> Future[Body]:
        return self._one(request, dict)

    def ask(self, op: str) -> Future[Body]:
        """One replica's answer to an operation without fields."""
        return self.send(encoding.encode(op, {}, self.timeout))

    def info(self) -> Future[Body]:
        return self._run(lambda group: call_groups.ask_replicas(group, "info", self.timeout, call_groups.merge_info))

    def stats(self) -> Future[Body]:
        return self._run(lambda group: call_groups.ask_replicas(group, "stats", self.timeout, call_groups.merge_stats))

    def wait_ready(
        self, timeout: float | None, slurm_job: str | None = None, tell: Callable[[str], None] = lambda _: None
    ) -> Future[None]:
        """Done when a replica answers; ServerUnavailable after `timeout`, or once the run or its Slurm job has died."""
        monitor = RunMonitor(self.location, slurm_job)
        timeout = timeout if timeout == 0 else encoding.check_timeout(timeout)
        greeting = call_groups.CallGroup(
            self.connection(), partial(call_groups.wait_ready, timeout=timeout), self.caller, Cohort()
        )

        def follow() -> None:  # not on the connection's thread, as Slurm may take seconds to answer
            if ending := monitor.follow(greeting.future, tell):
                greeting.connection.post(lambda: greeting.settle(ServerUnavailable(ending)))

        threading.Thread(target=follow, name="tprank-wait", daemon=True).start()
        return greeting.future

    def shutdown(self) -> Future[None]:
        def begin(group: call_groups.CallGroup) -> None:
            try:
                self.location = self.location or discovery.only_deployment()
                token = discovery.read(self.location).admin_token
            except TprankError as error:
                group.settle(error)
                return
            request = encoding.encode("shutdown", {"token": token}, self.timeout)
            call_groups.single(group, request, lambda _: None, is_shutdown=True)

        return self._run(begin)

    def wait_stopped(self) -> None:
        """Block until the deployment has removed its endpoint file, or none of its processes answers."""
        assert self.location is not None
        with contextlib.suppress(TprankError):
            stopping = discovery.read(self.location).deployment
            while discovery.is_served(self.location, stopping):
                time.sleep(0.05)
