"""The client against scripted replicas: callers that share a connection, and a replica that stalls."""

import contextlib
import threading
import time

import pytest

import tprank
from tests.support import wait_until
from tprank.client import link
from tprank.client.connection import CALLER_WINDOW
from tprank.frontend.request_table import RequestState
from tprank.protocol import wire
from tprank.protocol.address import Address
from tprank.protocol.endpoint import Endpoint, Replica
from tprank.protocol.listener import Listener


class Scripted:
    """A replica that tokenises every text to its own index, and ends nothing else. It reads while `awake`."""

    def __init__(self, index):
        self.index, self.working, self.awake = index, [], True
        self.listener = Listener(Address("127.0.0.1"), None)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        while not self._done.wait(0.005):
            for peer, request_id, data in self.listener.receive(0.05) if self.awake else ():
                operation = wire.unpack_request(data)["op"]
                if operation in ("generate", "score", "embed"):
                    self.working.append(request_id)
                elif operation != "cancel":
                    reply = {"type": "result", "ids": [self.index], "ranks": [self.index], "lost_hosts": []}
                    self.listener.send(peer, request_id, reply)
            self.listener.flush()

    def close(self):
        self._done.set()
        self._thread.join()
        self.listener.close()


@contextlib.contextmanager
def deployment(folder, count):
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(contextlib.closing(Scripted(index))) for index in range(count)]
        entries = [Replica(address=str(replica.listener.address), state="ready") for replica in replicas]
        Endpoint(replicas=entries).write(folder / "endpoint.json")
        yield stack.enter_context(tprank.Client(folder / "endpoint.json", timeout=20)), *replicas


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(link, "STALE_SECONDS", 0.5)


@pytest.mark.parametrize(("callers", "sent"), [(1, CALLER_WINDOW), (7, 7 * CALLER_WINDOW)])
def test_a_caller_passes_others_whose_requests_would_fill_the_connection(tmp_path, callers, sent):
    with deployment(tmp_path, 1) as (client, replica):
        streams = [client.for_caller(str(number % callers)).stream("a") for number in range(2000)]
        wait_until(lambda: len(replica.working) >= sent)
        streams.append(client.for_caller("bob").stream("a"))
        assert client.tokenize("a") == [0]
        wait_until(lambda: len(set(map(wire.caller_of, replica.working))) == callers + 1)
        assert len(replica.working) == sent + 1


@pytest.mark.parametrize("method", ["generate", "score", "embed"])
def test_a_list_takes_its_callers_turns_at_the_server(tmp_path, method):
    with deployment(tmp_path, 1) as (client, replica):
        client.wait_ready()
        for caller in (client, client.for_caller("ann"), client.for_caller("bob"), client.for_caller("ann")):
            with pytest.raises(tprank.RequestTimeout):
                getattr(caller, method)(["a" * 2000] * 2, timeout=0.2)
        wait_until(lambda: len(replica.working) == 8)
    clients = [RequestState(b"peer", request_id, 0, 0).client for request_id in replica.working]
    assert [clients.index(each) for each in clients] == [0, 0, 2, 2, 4, 4, 2, 2]


@pytest.mark.parametrize("connected", [True, False])
def test_info_names_a_stalled_replica_rather_than_waiting_for_it(tmp_path, impatient, connected):
    with deployment(tmp_path, 2) as (client, first, _):
        if connected:
            wait_until(lambda: client.info()["ranks"] == [0, 1])
        first.awake = False
        info = wait_until(lambda: (found := client.info())["silent_replicas"] and found)
        assert (info["ranks"], info["silent_replicas"]) == ([1], [0])
        first.awake = True
        wait_until(lambda: client.info()["silent_replicas"] == [])


def test_requests_that_a_stalled_replica_never_read_move_and_those_that_it_has_stay(tmp_path, impatient):
    with deployment(tmp_path, 2) as (client, first, second):
        wait_until(lambda: client.info()["ranks"] == [0, 1])
        streams = [client.stream("a") for _ in range(2)]
        wait_until(lambda: len(first.working) == len(second.working) == 1)
        client.info()
        first.awake = False
        time.sleep(0.1)  # for its last round of reading
        streams += [client.stream("a") for _ in range(6)]
        assert [client.tokenize("a") for _ in range(4)] == [[1]] * 4
        wait_until(lambda: len(second.working) >= 7)
        assert (len(first.working), len(second.working)) == (1, 7)
