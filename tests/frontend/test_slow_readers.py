"""The service on a thread, over an ipc socket, whose small buffers fill at once."""

import threading

import numpy as np
import pytest

import tprank
from tests.support import ENDLESS, Wire, is_idle, local_executor, wait_until
from tprank.batch import Capacity
from tprank.engine.engine import Engine
from tprank.frontend.input_processor import InputProcessor
from tprank.frontend.service import RankHooks, Service
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.protocol import limits
from tprank.protocol.address import Address
from tprank.protocol.endpoint import Endpoint, Replica
from tprank.protocol.listener import Listener
from tprank.settings import Settings
from tprank.worker.meter import Meter

STREAM = {"op": "generate", "prompt": "a", "stream": True, "ignore_eos": True, "logprobs": 64}


def counting_model(batch):
    return np.eye(301, dtype=np.float32)[batch.positions[batch.logit_rows] % 301]


@pytest.fixture
def endpoint_file(tiny_model, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tprank.frontend.service.STREAM_SECONDS", 0)  # a reply a step fills the queues soonest
    folder = tmp_path_factory.mktemp("ipc")
    capacity, stop = Capacity(301, 8192, 1000, 256, 128), threading.Event()
    listener = Listener(Address(path=str(folder / "socket")), None)
    rank = {"rank": 0, "replica": 0, "host": "here", "threads": 1, "cores": [0], "stage": 0}
    info = {"ranks": [rank]}
    host = RankHooks({}, info, None, lambda: None, lambda: [Meter().read()], stop.is_set, on_drain=lambda: None)
    engine, settings = (
        Engine(local_executor(counting_model), capacity, True, speculation=False),
        Settings(model="counting", drain_timeout=0),
    )
    thread = threading.Thread(
        target=Service(
            listener, InputProcessor.load(tiny_model, capacity, load_tokenizer(tiny_model)), engine, settings, host
        ).run
    )
    thread.start()
    Endpoint(replicas=[Replica(address=str(listener.address), state="ready")]).write(folder / "endpoint.json")
    yield folder / "endpoint.json"
    stop.set()
    thread.join()
    listener.close()


def test_a_slow_reader_loses_nothing_and_blocks_nobody(endpoint_file):
    with Wire(endpoint_file, rcvhwm=1) as wire, tprank.Client(endpoint_file) as client:
        wire.send(STREAM | {"max_tokens": 2000})
        wait_until(lambda: client.stats()["requests_done"] == 1)
        replies = [wire.receive(kinds=("progress", "result"))[1] for _ in range(2000)]
    assert [reply["chunks"][0]["token_ids"] for reply in replies] == [[position % 301] for position in range(2000)]


def test_a_client_that_never_reads_has_its_requests_ended(endpoint_file, monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 100_000)
    with Wire(endpoint_file, rcvhwm=1) as wire, tprank.Client(endpoint_file) as client:
        wire.send(STREAM | ENDLESS)
        wait_until(lambda: client.stats()["requests_failed"] == 1)
        assert is_idle(client)
        assert wire.receive()[1]["error"] == "Overloaded"
