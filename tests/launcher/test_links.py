"""The client against a scripted server, which can die at the exact moment that a test needs."""

import threading
import time

import pytest
import zmq

import tprank
from tests.support import wait_until
from tprank.client.link import Link
from tprank.protocol import wire
from tprank.protocol.address import Address
from tprank.protocol.endpoint import Endpoint, Replica
from tprank.protocol.listener import Listener

HELLO = {"type": "result", "deployment": "scripted", "states": ["restarting"], "patience": 30.0}
USAGE = {"prompt_tokens": 1, "completion_tokens": 5, "cached_tokens": 0, "seed": 0}


class Crasher:
    """A replica, restarted for ever, that dies of each request until `tokens` of it have been given in all."""

    def __init__(self, path, tokens_a_life, tokens):
        self.resumed_from = []
        self._tokens_a_life, self._tokens = tokens_a_life, tokens
        self._supervisor, self._replica = Listener(Address("127.0.0.1"), None), Listener(Address("127.0.0.1"), None)
        replicas = [Replica(address=str(self._replica.address), state="ready")]
        Endpoint(deployment="scripted", supervisor=str(self._supervisor.address), replicas=replicas).write(path)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        while not self._done.wait(0.005):
            for peer, request_id, _ in self._supervisor.receive(0.01):
                self._supervisor.send(peer, request_id, HELLO)
            for peer, request_id, data in list(self._replica.receive(0.01)):
                if (request := wire.unpack_request(data))["op"] == "hello":
                    self._replica.send(peer, request_id, HELLO)
                elif request["op"] == "generate":
                    self._generate(peer, request_id, request.get("resume", [[]])[0])

    def _generate(self, peer, request_id, given):
        self.resumed_from.append(given)
        ids = list(range(len(given), len(given) + self._tokens_a_life))
        chunk = {"index": 0, "text": "".join(map(str, ids)), "token_ids": ids, "finish_reason": None}
        if len(given + ids) == self._tokens:
            chunks = [chunk | {"finish_reason": "length"}]
            self._replica.send(peer, request_id, {"type": "result", "chunks": chunks} | USAGE)
            return
        if ids:
            self._replica.send(peer, request_id, {"type": "progress", "chunks": [chunk]})
        self._replica.close()
        self._replica = Listener(self._replica.address, None)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self._supervisor.close()
        self._replica.close()


def test_a_request_that_meets_three_crashes_without_a_token_is_not_sent_again(tmp_path):
    path = tmp_path / "endpoint.json"
    with Crasher(path, tokens_a_life=0, tokens=5) as server, tprank.Client(path, timeout=60) as client:
        with pytest.raises(tprank.ServerUnavailable, match="3 times without a new token"):
            client.generate("poison")
        client.wait_ready(60)
        assert server.resumed_from == [[], [], []]


def test_a_request_that_gains_a_token_between_crashes_survives_any_number(tmp_path):
    path = tmp_path / "endpoint.json"
    with Crasher(path, tokens_a_life=1, tokens=5) as server, tprank.Client(path, timeout=60) as client:
        completion = client.generate("unlucky")
    assert (completion.text, completion.token_ids) == ("01234", [0, 1, 2, 3, 4])
    assert server.resumed_from == [list(range(count)) for count in range(5)]


def test_a_servers_last_replies_can_be_read_after_it_has_hung_up():
    listener = Listener(Address("127.0.0.1"), None)
    with zmq.Context() as context:
        link = Link(context, str(listener.address), None)
        try:
            wait_until(lambda: link.watch() or link.shaken)
            [(peer, _, _)] = wait_until(lambda: list(listener.receive(0.01)))
            listener.send(peer, b"1", {"type": "result"})
            listener.close()
            wait_until(lambda: link.watch() or link.failure)
            time.sleep(0.1)  # for ZeroMQ's own thread to finish with the connection
            link.socket.poll(0)
            assert list(link.receive()) == [(b"1", {"type": "result"})]
        finally:
            link.close()
