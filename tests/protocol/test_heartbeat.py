"""A frame may take any time to cross a slow link, but a peer that has gone silent is dropped."""

import contextlib
import socket
import threading
import time

import pytest
import zmq

from tests.support import wait_until
from tprank.client import link as link_module
from tprank.client.link import Link
from tprank.protocol import listener as listener_module
from tprank.protocol.address import Address
from tprank.protocol.endpoint import ServerKeys
from tprank.protocol.listener import Listener

SILENCE_SECONDS = 0.8
BYTES_A_SECOND = 8 * 2**20
FRAME = bytes(round(3 * SILENCE_SECONDS * BYTES_A_SECOND))


class SlowLink:
    """A proxy for one connection, which passes BYTES_A_SECOND each way, and only takes them in once it is `cut`."""

    def __init__(self, target):
        self.cut = False
        self._target = target
        self._door = socket.create_server(("127.0.0.1", 0))
        self._door.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        self.address = f"tcp://127.0.0.1:{self._door.getsockname()[1]}"
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        with self._door, self._door.accept()[0] as near, socket.socket() as far:
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
            far.connect((self._target.host, self._target.port))
            back = threading.Thread(target=self._carry, args=(far, near), daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                time.sleep(len(data) / BYTES_A_SECOND)
                if not self.cut:
                    sink.sendall(data)


class Ends:
    """A listener and a client's link, with a slow link between them."""

    def __init__(self, context):
        keys = ServerKeys.generate()
        self.listener = Listener(Address("127.0.0.1"), keys)
        self.proxy = SlowLink(self.listener.address)
        self.link = Link(context, self.proxy.address, keys.for_clients())
        self.gone = set()
        [(self.peer, _, _)] = wait_until(self.requests)

    def attend(self):
        self.link.watch()
        self.gone |= self.listener.flush()

    def requests(self):
        self.attend()
        return list(self.listener.receive(0.01))

    def replies(self):
        self.attend()
        return list(self.link.receive())


@pytest.fixture
def ends(request, monkeypatch):
    for module in (link_module, listener_module):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", SILENCE_SECONDS / 8)
        monkeypatch.setattr(module, "SILENCE_SECONDS", SILENCE_SECONDS)
    if not getattr(request, "param", True):
        monkeypatch.setattr(link_module, "HEARTBEAT_SECONDS", 0)
    with zmq.Context() as context:
        ends = Ends(context)
        yield ends
        ends.link.close()
        ends.listener.close()


def test_a_request_that_takes_longer_than_the_timeout_arrives(ends):
    ends.link.send(b"1", FRAME)
    [(_, request_id, body)] = wait_until(ends.requests, 20)
    assert (request_id, len(body), ends.link.failure) == (b"1", len(FRAME), None)


@pytest.mark.parametrize("ends", [True, False], ids=["a client that pings", "one that only answers"], indirect=True)
def test_a_reply_that_takes_longer_than_the_timeout_arrives(ends):
    ends.listener.send(ends.peer, b"1", {"data": FRAME})
    [(_, body)] = wait_until(ends.replies, 20)
    assert len(body["data"]) == len(FRAME)
    ends.link.send(b"2", b"still here")
    assert [request.body for request in wait_until(ends.requests, 5)] == [b"still here"]


@pytest.mark.parametrize("sending", [b"", FRAME[: len(FRAME) // 3]], ids=["idle", "within a frame"])
def test_both_ends_notice_a_link_that_has_gone_silent(ends, sending):
    def noticed():
        ends.listener.probe(ends.peer)
        ends.requests()
        return ends.link.failure and ends.gone

    ends.link.send(b"1", sending)
    time.sleep(0.1)
    ends.proxy.cut = True
    assert wait_until(noticed, 15) == {ends.peer}
    assert "lost the connection" in str(ends.link.failure)
