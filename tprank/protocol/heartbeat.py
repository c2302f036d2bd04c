"""Heartbeats that tell a dead peer from a slow link.

libzmq's own timeout counts whole frames, so it drops a connection on which one frame takes longer than that. Over TCP
libzmq therefore only sends the pings, and the kernel tells whether bytes still move.
"""

import contextlib
import fcntl
import socket
import struct
import termios
import time
from dataclasses import dataclass

import zmq

_CHECKS_A_TIMEOUT = 8
_EVENT = struct.Struct("=Hi")  # a monitor's first frame; pyzmq's reader would import asyncio, 5% of a command's start
_TCP_INFO = struct.Struct("44x I 4x I I 84x I")  # last_data_sent, last_data_recv, last_ack_recv (ms ago), notsent_bytes


@dataclass
class _Peer:
    heard: float
    overdue: bool = False


class Heartbeat:
    """Ends those of a socket's connections that have been silent for `timeout` seconds. Make it before they open."""

    def __init__(self, owner: "zmq.Socket[bytes]", address: str, interval: float, timeout: float) -> None:
        self._owner, self._timeout, self._is_tcp = owner, timeout, address.startswith("tcp://")
        self._peers: dict[int, _Peer] = {}  # by file descriptor
        self._checked = time.monotonic()
        owner.heartbeat_ivl = round(1000 * interval)
        owner.heartbeat_timeout = 0 if self._is_tcp else round(1000 * timeout)
        owner.monitor(channel := f"inproc://monitor-{id(self)}-{self._checked}")
        self.monitor = owner.context.socket(zmq.PAIR)
        self.monitor.rcvhwm = 0  # a full monitor would block libzmq's I/O thread
        self.monitor.connect(channel)

    def attend(self) -> list[int]:
        """Hang up on silent peers, and return the socket's events since the last call."""
        events, now = [], time.monotonic()
        while int(self.monitor.get(zmq.EVENTS)) & int(zmq.POLLIN):
            event, descriptor = _EVENT.unpack(self.monitor.recv_multipart()[0])
            events.append(event)
            if event in (zmq.EVENT_ACCEPTED, zmq.EVENT_CONNECTED) and self._is_tcp:
                self._peers[descriptor] = _Peer(now)
            elif event == zmq.EVENT_DISCONNECTED:
                self._peers.pop(descriptor, None)
        if now - self._checked >= self._timeout / _CHECKS_A_TIMEOUT:
            self._checked = now
            for descriptor, peer in self._peers.items():
                with contextlib.suppress(OSError):  # libzmq has just closed it
                    self._check(descriptor, peer, now)
        return events

    def _check(self, descriptor: int, peer: _Peer, now: float) -> None:
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
            peer.heard = max(peer.heard, now - _silence(connection))
            # It takes two checks in a row: if both ends were suspended, neither has had the time to answer yet.
            was_overdue, peer.overdue = peer.overdue, now - peer.heard > self._timeout
            if was_overdue and peer.overdue:
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._owner.disable_monitor()
        self.monitor.close(0)


def _silence(connection: socket.socket) -> float:
    """The seconds since the peer sent a byte, or took one of a backlog behind which our pings wait."""
    if any(fcntl.ioctl(connection, termios.FIONREAD, bytes(4))):  # it is we who are behind
        return 0.0
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    sent, received, acknowledged, backlog = _TCP_INFO.unpack(info)
    return float(min(received, max(sent, acknowledged)) if backlog else received) / 1000
