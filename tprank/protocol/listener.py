"""The server's end of the wire: a ROUTER socket that checks keys, never blocks, and notices who has left."""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from tprank.errors import InvalidRequest, StartupError
from tprank.protocol import limits, wire
from tprank.protocol.address import ANY_INTERFACE, Address
from tprank.protocol.endpoint import ServerKeys
from tprank.protocol.heartbeat import Heartbeat

HEARTBEAT_SECONDS, SILENCE_SECONDS = 2.0, 10.0
_LINGER_MS = 1000
# Plain ints: arithmetic on pyzmq's flag enums costs more than the send itself.
_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Envelope(NamedTuple):
    peer: bytes
    request_id: bytes
    body: bytes


@dataclass
class _Backlog:
    replies: deque[Envelope] = field(default_factory=deque)
    size: int = 0


class Listener:
    """A server's socket, for one thread. The handshake needs none of its time, so it works while a model loads."""

    def __init__(self, address: Address, keys: ServerKeys | None) -> None:
        self._context = zmq.Context()
        self._backlogs: dict[bytes, _Backlog] = {}
        self._gone: set[bytes] = set()
        with _starting_batch_threads():
            self.socket = self._context.socket(zmq.ROUTER)
        self.socket.router_mandatory = True  # a full or vanished peer is reported rather than dropped in silence
        self.socket.sndhwm = 256
        self.socket.backlog = 1024
        self.socket.maxmsgsize = limits.FRAME_BYTES
        # A dead client's forked child may hold its connection open.
        self._heartbeat = Heartbeat(self.socket, str(address), HEARTBEAT_SECONDS, SILENCE_SECONDS)
        self.socket.ipv6 = address.is_ipv6
        if keys:
            self._require(keys)
        try:
            self.address = self._bind(address)
        except BaseException:
            self._heartbeat.close()
            self.socket.close(0)
            self._context.term()
            raise
        self._waker, self._woken = socket.socketpair()
        self._waker.setblocking(False)
        self._poller = zmq.Poller()
        for source in (self.socket, self._woken.fileno()):
            self._poller.register(source, zmq.POLLIN)

    def _require(self, keys: ServerKeys) -> None:
        handler = self._context.socket(zmq.REP)
        handler.bind("inproc://zeromq.zap.01")
        key = z85.decode(keys.client_public.encode())
        threading.Thread(target=_check_keys, args=(handler, key), name="tprank-zap", daemon=True).start()
        self.socket.curve_secretkey = keys.server_secret.encode()
        self.socket.curve_server = True

    def _bind(self, address: Address) -> Address:
        try:
            if address.path:
                _check_unused(Path(address.path))
                self.socket.bind(str(address))
                Path(address.path).chmod(0o600)
                return address
            self.socket.bind(str(replace(address, host=_interface(address))))
        except (zmq.ZMQError, OSError) as error:
            reason = (error.strerror or str(error)).partition(" (addr=")[0]
            raise StartupError(f"can't listen on {address}: {reason}; choose another with --bind") from None
        return replace(address, port=Address.parse(self.socket.getsockopt_string(zmq.LAST_ENDPOINT)).port)

    def wait(self, seconds: float) -> None:
        """Sleep until a request arrives or `wake` is called, or briefly if replies are waiting to leave."""
        ready = self._poller.poll(min(round(seconds * 1000), 2) if self._backlogs else round(seconds * 1000))
        if self._woken.fileno() in dict(ready):
            self._woken.recv(4096)

    def wake(self) -> None:
        """End a `wait`. Any thread may call it, and so may a signal's handler."""
        with contextlib.suppress(OSError):  # it is full, or closed
            self._waker.send(b"!")

    def receive(self, seconds: float) -> Iterator[Envelope]:
        """The requests that have arrived, for at most `seconds`. Wrongly framed ones are answered here."""
        until = time.monotonic() + seconds
        while int(self.socket.get(_EVENTS)) & _POLLIN and time.monotonic() < until:
            try:
                peer, *frames = self.socket.recv_multipart(_NOW)
            except zmq.Again:
                return
            request_id = frames[1] if len(frames) > 1 and len(frames[1]) <= limits.REQUEST_ID_BYTES else b""
            if len(frames) != 3 or not request_id:
                fault = f"a request is three frames: version, an id of 1 to {limits.REQUEST_ID_BYTES} bytes, and body"
            elif frames[0] != wire.VERSION:
                fault = f"this server speaks protocol {wire.VERSION.decode()}"
            else:
                yield Envelope(peer, request_id, frames[2])
                continue
            self.send(peer, request_id, wire.error_body(InvalidRequest(fault)))

    def send(self, peer: bytes, request_id: bytes, body: wire.Body) -> None:
        reply = Envelope(peer, request_id, wire.pack(body))
        if peer in self._backlogs or not self._try_send(reply):
            backlog = self._backlogs.setdefault(peer, _Backlog())
            # A congested peer's requests are ended, so only one that goes on asking without reading gets this far.
            if backlog.size < 2 * limits.BACKLOG_BYTES:
                backlog.replies.append(reply)
                backlog.size += _cost(reply)

    def probe(self, peer: bytes) -> None:
        """Send a message that clients ignore, to learn from `flush` whether the peer is still there."""
        if peer not in self._backlogs:
            self._try_send(Envelope(peer, b"", wire.pack({"type": "heartbeat"})))

    def _try_send(self, reply: Envelope) -> bool:
        try:
            self.socket.send(reply.peer, _MORE)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._gone.add(reply.peer)
            return True
        self.socket.send(wire.VERSION, _MORE)
        self.socket.send(reply.request_id, _MORE)
        self.socket.send(reply.body, _NOW)
        return True

    def flush(self) -> set[bytes]:
        """Send what will go of the backlogs. Returns the peers found to have left since the last call."""
        self._heartbeat.attend()
        for peer, backlog in list(self._backlogs.items()):
            while backlog.replies and self._try_send(backlog.replies[0]):
                backlog.size -= _cost(backlog.replies.popleft())
            if not backlog.replies:
                del self._backlogs[peer]
        gone, self._gone = self._gone, set()
        return gone

    def congested(self) -> list[bytes]:
        return [peer for peer, backlog in self._backlogs.items() if backlog.size > limits.BACKLOG_BYTES]

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlogs)

    def close(self) -> None:
        self._waker.close()
        self._woken.close()
        self._heartbeat.close()
        self.socket.close(_LINGER_MS)
        self._context.term()
        if self.address.path:
            Path(self.address.path).unlink(missing_ok=True)


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads that start meanwhile won't preempt others when they wake. So ZeroMQ's sends a step's replies together.

    ZeroMQ's own option for this would abort the process where the system refuses the policy.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _cost(reply: Envelope) -> int:
    return len(reply.body) + 200  # Python's own bytes for a queued reply


def _interface(address: Address) -> str:
    """ZeroMQ binds to numbers and interface names, but not to host names."""
    if address.host in ANY_INTERFACE or address.is_ipv6 or address.host in dict(socket.if_nameindex()).values():
        return address.host
    return socket.gethostbyname(address.host)


def _check_unused(path: Path) -> None:
    """An ipc bind deletes whatever is at its path, a live server's socket included."""
    if not path.exists():
        return
    if not path.is_socket():
        raise OSError("a file that is no socket is there")
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
        probe.connect(str(path))
        raise OSError("another server is listening there")


def _check_keys(handler: "zmq.Socket[bytes]", allowed: bytes) -> None:
    """Answer ZeroMQ's authentication requests (RFC 27). Without this, CURVE accepts any client key."""
    with handler, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, sequence, _domain, _address, _identity, mechanism, *credentials = handler.recv_multipart()
            known = mechanism == b"CURVE" and secrets.compare_digest(credentials[0], allowed)
            handler.send_multipart([version, sequence, b"200" if known else b"400", b"", b"", b""])
