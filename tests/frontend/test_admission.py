"""Requests are admitted by the memory that they will take, and the estimates of that hold."""

import tracemalloc

import numpy as np
import pytest

import tprank
from tests.frontend.test_slow_readers import endpoint_file  # noqa: F401  (a fixture)
from tests.support import Wire, is_idle, local_executor, wait_until
from tprank.batch import Capacity
from tprank.engine.engine import Engine
from tprank.frontend.input_processor import InputProcessor
from tprank.frontend.request_table import memory_of
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.protocol import limits, requests, wire

CAPACITY = Capacity(301, 8192, 4000, 256, 128)
LONG = [299] * 3000  # Python shares the objects of smaller numbers
GENERATE = {"op": "generate", "prompt": LONG, "max_tokens": 3, "ignore_eos": True}
ONE_AT_A_TIME = {"n": 128, "max_tokens": 2}  # with `LONG`, under a limit of 8 MiB


@pytest.fixture(scope="module")
def processor(tiny_model):
    return InputProcessor.load(tiny_model, CAPACITY, load_tokenizer(tiny_model))


def flat_model(batch):
    return np.zeros((len(batch.logit_rows), 301), np.float32)


@pytest.mark.parametrize(
    "body",
    [
        GENERATE | {"n": 128},
        GENERATE | {"n": 128, "max_tokens": 1},
        GENERATE | {"n": 128, "prompt": [5]},
        GENERATE | {"n": 64, "prompt": [5], "max_tokens": 302, "resume": [LONG[:300]] * 64},
        GENERATE | {"num_beams": 32},
        GENERATE | {"num_beams": 2, "prompt": [5], "max_tokens": 100, "logprobs": 64},
        {"op": "choose", "prompt": LONG, "labels": [f"label {number}" for number in range(128)]},
        {"op": "score", "prompt": LONG[:600], "logprobs": 64},
    ],
    ids=["choices", "one token", "short choices", "resumed", "beams", "beams' logprobs", "labels", "scores"],
)
def test_an_estimate_covers_what_a_request_holds_between_steps(processor, body):
    engine, data = Engine(local_executor(flat_model), CAPACITY, prefix_cache=False, speculation=False), wire.pack(body)
    tracemalloc.start()
    try:
        request = requests.decode(data)
        reply, most = processor.process("a", request), 0
        engine.add(reply.task)
        while engine.busy:
            for update in engine.step().values():
                reply.update(update)
            most = max(most, tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert most <= memory_of(request, reply.task) <= 10 * most


def test_costly_requests_overload_the_server_and_leave_room_for_others(endpoint_file, monkeypatch):  # noqa: F811
    monkeypatch.setattr(limits, "OPEN_REQUEST_BYTES", 8 * 2**20)
    with Wire(endpoint_file) as greedy, tprank.Client(endpoint_file) as client:
        for request_id in (b"1", b"2"):
            greedy.send(GENERATE | ONE_AT_A_TIME | {"max_tokens": 5000}, request_id)
        request_id, refusal = greedy.receive()
        assert (request_id, refusal["error"]) == (b"2", "Overloaded")
        assert client.generate("a", max_tokens=1).completion_tokens == 1
        greedy.send({"op": "cancel"}, b"1")
        wait_until(lambda: is_idle(client))
        answers = client.generate([LONG] * 3, ignore_eos=True, **ONE_AT_A_TIME)  # a list waits for room by itself
        assert [answer.completion_tokens for answer in answers] == [256] * 3


def test_a_request_that_can_never_have_room_is_refused_with_its_cure(client):
    with pytest.raises(tprank.InvalidRequest, match=r"would take about [\d,]+ MiB .* fewer choices, beams"):
        client.generate("a", num_beams=32, max_tokens=1000, logprobs=64)


def test_each_choice_pays_for_its_copy_of_a_grammar(processor):
    plain, guided = (requests.parse(GENERATE | {"n": 100} | form) for form in ({}, {"regex": "a+"}))
    task = processor.process("a", plain).task
    assert memory_of(guided, task) - memory_of(plain, task) > 100 * 10_000
