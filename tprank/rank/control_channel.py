"""Whom a rank answers to: the supervisor, or nobody under a bare mpirun, where rank 0 does its chores."""

import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tprank.launcher import environment, messages
from tprank.launcher.deployment import Deployment, endpoint_path
from tprank.launcher.display import Display
from tprank.launcher.messages import DRAIN, QUIT, RankConfig, Secrets, require_identity
from tprank.protocol.address import Address
from tprank.protocol.endpoint import READY, RunRecord, ServerKeys
from tprank.protocol.listener import Listener
from tprank.settings import Settings
from tprank.terminal import one_line, say

if TYPE_CHECKING:
    from tprank.parallel.sealing import Handshake


class Supervised:
    """The channel to a supervisor: events on stdout, and commands on stdin."""

    heeds_signals = False  # one host's shutdown must not stop the replicas on others

    def __init__(self, config: RankConfig) -> None:
        self.replica, self.core_share, self.deployment = config.replica, config.core_share, config.deployment
        self.keys: ServerKeys | None = None
        self.is_first_start = config.replica == 0 and not config.identity
        self.lost_hosts, self.earlier_cache_tokens = config.lost_hosts, config.earlier_cache_tokens
        self.handshake_name = config.handshake
        self._identity = config.identity
        self._bind = Address.parse(config.bind)

    def receive_secrets(self, handshake: "Handshake | None") -> dict[str, str]:
        """Take the deployment's keys, and return the variables that were kept from the launcher."""
        if handshake:
            messages.emit("public key", key=handshake.public.hex())
        line = _read_line()
        if line in (b"", QUIT):
            os._exit(1)
        if handshake:
            from tprank.parallel.sealing import SUPERVISOR

            public, sealed = map(bytes.fromhex, line.decode().split())
            line = handshake.open_from(SUPERVISOR, public, sealed)
        secrets = Secrets.model_validate_json(line)
        self.keys = secrets.keys
        return secrets.variables

    def listen(self, drain: Callable[[], None]) -> Listener:
        def obey() -> None:
            while _read_line() == DRAIN:
                drain()
            os._exit(1)  # the supervisor is gone, or has given this job up

        threading.Thread(target=obey, name="tprank-control", daemon=True).start()
        listener = Listener(self._bind, self.keys)
        messages.emit("bound", address=str(listener.address), host=socket.gethostname())
        return listener

    def progress(self, done: int, total: int) -> None:
        messages.emit("progress", done=done, total=total)

    def ready(self, info: dict[str, Any]) -> None:
        require_identity(self._identity, info)
        messages.emit("ready", info=info)

    def pulse(self) -> None:
        messages.emit("alive")

    def stopping(self) -> None:
        messages.emit("stopping")

    def failed(self, cause: str) -> None:
        messages.emit("failed", cause=cause)

    def release(self) -> None:
        """The endpoint file is the supervisor's."""


def _read_line() -> bytes:
    return os.fdopen(0, "rb", buffering=0, closefd=False).readline()


class Bare:
    """The channel under a bare mpirun or srun, where rank 0 keeps the endpoint file itself."""

    heeds_signals = True
    is_first_start, lost_hosts, earlier_cache_tokens = True, (), 0

    def __init__(self, settings: Settings) -> None:
        self.replica, self.core_share, self.deployment = 0, (0, 1), ""
        self.keys: ServerKeys | None = None
        is_sealed = environment.launched_on_several_hosts() and not settings.trusted_network
        self.handshake_name = endpoint_path(settings).name if is_sealed else None
        self._settings = settings
        self._display = Display(settings.quiet)
        self._own: Deployment | None = None
        self._started = time.monotonic()

    def receive_secrets(self, handshake: "Handshake | None") -> dict[str, str]:
        """The user's own launcher has given the ranks their variables, and rank 0 makes the keys itself."""
        return {}

    def listen(self, drain: Callable[[], None]) -> Listener:
        RunRecord.of_this_process().write(endpoint_path(self._settings))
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
        RunRecord.of_this_process(cause).write(endpoint_path(self._settings))
        say(f"tprank: error: {one_line(cause)}")

    def release(self) -> None:
        self._display.close()
        if self._own:
            self._own.release()
            RunRecord.of_this_process().remove(self._own.path)


ControlChannel = Supervised | Bare
"""Where a rank reports, and whence rank 0 gets its socket and keys. Other ranks call only `failed`."""
