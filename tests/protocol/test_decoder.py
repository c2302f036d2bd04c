"""The request decoder alone: whatever the bytes, a request or InvalidRequest."""

import contextlib
import tracemalloc

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.protocol.strategies import bodies
from tprank.errors import InvalidRequest
from tprank.protocol import limits, requests, wire


@settings(max_examples=1000)
@given(st.binary(max_size=60) | bodies.map(msgpack.packb))
def test_any_body_is_a_request_or_a_short_sendable_refusal(data):
    try:
        outcome = requests.decode(data)
    except InvalidRequest as error:
        acceptable = len(wire.pack(wire.error_body(error))) < 1000
    else:
        acceptable = isinstance(outcome, requests.Message)
    assert acceptable


BOMBS = {
    "empty maps": lambda: b"\xdc\x00\x0f" + (b"\xdd\x00\x10\x00\x00" + b"\x80" * 2**20) * 15,
    "lengths that are only claimed": lambda: b"\xdd\x00\x0f\x00\x00" * 1000 + b"\x00" * 2**20,
    "deep lists": lambda: b"\x91" * 2**20 + b"\x00",
    "a list of wrong items": lambda: msgpack.packb({"op": "generate", "prompt": [None] * 2**20}),
    "a map of wrong items": lambda: msgpack.packb(
        {"op": "generate", "logit_bias": dict.fromkeys(map(str, range(60_000)))}
    ),
    "unknown names": lambda: msgpack.packb({"op": "generate"} | dict.fromkeys(map(str, range(60_000)), 1)),
    "too large": lambda: msgpack.packb({"op": "generate", "prompt": "a" * limits.MESSAGE_BYTES}),
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs_are_refused_in_bounded_memory(name):
    data = BOMBS[name]()
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        with pytest.raises(InvalidRequest):
            requests.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20


def test_an_unknown_name_suggests_the_nearest_and_is_never_echoed_raw():
    with pytest.raises(InvalidRequest, match="did you mean 'temperature'"):
        requests.parse({"op": "generate", "temprature": 1})
    with pytest.raises(InvalidRequest, match="did you mean 'json_schema'"):
        requests.parse({"op": "generate", "guided_json": {}})
    with pytest.raises(InvalidRequest) as caught:
        requests.parse({"op": "generate", "\x1b[2J" * 1000: 1})
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 200
