"""Whom a rank answers to: the supervisor, or nobody under a bare mpirun, where rank 0 does its chores."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from tprank.launcher import events
from tprank.launcher.deployment import Deployment
from tprank.launcher.display import Display
from tprank.launcher.identity import require_identity
from tprank.launcher.rank_config import DRAIN, RankConfig
from tprank.launcher.recording import record_failure, record_start, record_stop
from tprank.protocol.address import Address
from tprank.protocol.endpoint import READY
from tprank.protocol.keys import ServerKeys
from tprank.protocol.listener import Listener
from tprank.settings import Settings
from tprank.terminal import one_line, say


class ControlChannel(Protocol):
    """Any rank may call `failed`; the rest is for rank 0."""

    heeds_signals: bool
    replica: int
    slot: tuple[int, int]
    deployment: str
    keys: ServerKeys | None

    def listen(self, drain: Callable[[], None]) -> Listener: ...
    def progress(self, done: int, total: int) -> None: ...
    def ready(self, info: dict[str, Any]) -> None: ...
    def pulse(self) -> None: ...
    def stopping(self) -> None: ...
    def failed(self, cause: str) -> None: ...
    def release(self) -> None: ...


class Supervised:
    heeds_signals = False  # one host's shutdown must not stop the replicas on others

    def __init__(self, orders: RankConfig) -> None:
        self.replica, self.slot, self.deployment = orders.replica, orders.slot, orders.deployment
        self.keys: ServerKeys | None = None
        self._identity = orders.identity
        self._bind = Address.parse(orders.bind)

    def listen(self, drain: Callable[[], None]) -> Listener:
        commands = os.fdopen(0, "rb", buffering=0, closefd=False)
        if not (line := commands.readline()):
            os._exit(1)
        if keys := json.loads(line):
            self.keys = ServerKeys.model_validate(keys)

        def obey() -> None:
            while commands.readline() == DRAIN:
                drain()
            os._exit(1)  # the supervisor is gone, or has given this job up

        threading.Thread(target=obey, name="tprank-orders", daemon=True).start()
        listener = Listener(self._bind, self.keys)
        events.emit("bound", address=str(listener.address), host=socket.gethostname())
        return listener

    def progress(self, done: int, total: int) -> None:
        events.emit("progress", done=done, total=total)

    def ready(self, info: dict[str, Any]) -> None:
        require_identity(self._identity, info)
        events.emit("ready", info=info)

    def pulse(self) -> None:
        events.emit("alive")

    def stopping(self) -> None:
        events.emit("stopping")

    def failed(self, cause: str) -> None:
        events.emit("failed", cause=cause)

    def release(self) -> None:
        """The endpoint file is the supervisor's."""


class Bare:
    heeds_signals = True

    def __init__(self, settings: Settings) -> None:
        self.replica, self.slot, self.deployment = 0, (0, 1), ""
        self.keys: ServerKeys | None = None
        self._settings = settings
        self._display = Display(settings.quiet)
        self._own: Deployment | None = None
        self._started = time.monotonic()

    def listen(self, drain: Callable[[], None]) -> Listener:
        record_start(self._settings)
        own = self._own = Deployment(self._settings)
        self.deployment, self.keys = own.endpoint.deployment, own.keys
        with own.claim():
            listener = Listener(own.bind_address(0), own.keys)
            own.endpoint.replicas[0].address = own.public(listener.address)
        self._display.note(f"starting {self._settings.model}")
        return listener

    def progress(self, done: int, total: int) -> None:
        self._display.progress(done, total)

    def ready(self, info: dict[str, Any]) -> None:
        assert self._own is not None
        self._own.update(0, READY)
        address = str(self._own.endpoint.replicas[0].address)
        self._display.ready([info], self._own.target, [address], time.monotonic() - self._started, self._own.http_note)

    def pulse(self) -> None:
        """Nobody is listening."""

    def stopping(self) -> None:
        self._display.stopping()

    def failed(self, cause: str) -> None:
        self.release()
        record_failure(self._settings, cause)
        say(f"tprank: error: {one_line(cause)}")

    def release(self) -> None:
        self._display.close()
        if self._own:
            self._own.release()
            record_stop(self._settings)
