"""Bad input gets a typed error that names its field, and disturbs nothing."""

import json
import math

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tprank
from tests.protocol.strategies import bodies
from tests.support import ENDLESS, Wire, bits
from tprank.protocol import limits

HELLO = [{"role": "user", "content": "Hello"}]
DEEP = json.loads("[" * 200 + "]" * 200)

BAD_PARAMETERS = [
    *(
        {name: value}
        for name in (
            "temperature",
            "top_p",
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            "length_penalty",
            "timeout",
            "max_tokens",
            "seed",
        )
        for value in (math.nan, math.inf, "1", True)
    ),
    *({"stop_token_ids": [token]} for token in (-1, 301, 1.5)),
    *({"logit_bias": bias} for bias in ({-1: 1}, {301: 1}, {5: math.nan}, {"a": 1}, [1], {(1, 2): 1})),
    *({"n": n} for n in (0, 10**9, 2**70)),
    *({"stop": stop} for stop in ("", ["a"] * 65, "a" * 1025, [1], "\ud800")),
    {"max_tokens": 0},
    {"max_tokens": 8192},
    {"min_tokens": 9, "max_tokens": 8},
    {"max_new_tokens": 1, "max_tokens": 2},
    {"temperature": -1},
    {"top_p": -0.1},
    {"top_k": -2},
    {"logprobs": 65},
    {"num_beams": 33},
    {"num_beams": 2, "temperature": 0.5},
    {"n": 3, "num_beams": 2},
    {"do_sample": False, "temperature": 0.5},
    {"early_stopping": 1},
    {"ignore_eos": "yes"},
    {"seed": object()},
    {"tools": [{}]},
    {"stream": True},
    {"max_token": 3},
]


def test_bad_parameters_name_their_field_beside_an_undisturbed_stream(client):
    params = {"max_tokens": 1000, "ignore_eos": True, "temperature": 1, "seed": 1}
    stream = client.stream("bystander", **params)
    for bad in BAD_PARAMETERS:
        with pytest.raises(tprank.InvalidRequest) as caught:
            client.generate("a", **bad)
        assert caught.value.field == next(iter(bad)), bad
        assert str(caught.value).startswith(f"{caught.value.field}: ")
    assert "".join(chunk.text for chunk in stream) == client.generate("bystander", **params).text


@pytest.mark.parametrize(
    "prompt", ["", "a\ud800", [-1], [301], [1, None], [1.5], None, 7, ("a", "b"), b"a", {"a": 1}], ids=ascii
)
def test_a_bad_prompt_is_refused_at_every_entry_point(client, prompt):
    for call in (client.generate, client.score, lambda given: list(client.stream(given))):
        with pytest.raises(tprank.InvalidRequest) as caught:
            call(prompt)
        assert caught.value.field == "prompt"
    if prompt is not None:
        with pytest.raises(tprank.InvalidRequest, match=r"^continuation"):
            client.score("a", prompt)


@pytest.mark.parametrize(
    ("messages", "params", "field"),
    [
        ([], {}, "messages"),
        ("Hello", {}, "messages"),
        ([{"content": "a"}], {}, "messages"),
        ([{"role": "user"}], {}, "messages"),
        ([{"role": "user", "content": "\udfff"}], {}, "messages"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "messages"),
        ([{"role": "user", "content": "a", "extra": DEEP}], {}, "messages"),
        (HELLO, {"tools": [{"name": "f"}]}, "tools"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ],
)
def test_bad_conversations(client, messages, params, field):
    with pytest.raises(tprank.InvalidRequest) as caught:
        client.chat(messages, **params)
    assert caught.value.field == field


def test_bad_text_and_ids(client):
    for call, value, field in [
        (client.tokenize, "\ud800", "text"),
        (client.detokenize, [301], "ids"),
        (client.detokenize, [-1], "ids"),
    ]:
        with pytest.raises(tprank.InvalidRequest, match=f"^{field}"):
            call(value)
    with pytest.raises(tprank.InvalidRequest, match=r"^num_beams"):
        list(client.stream("a", num_beams=2))


def test_extreme_but_valid_numbers_give_the_greedy_tokens(client):
    greedy = bits(client.generate("a", max_tokens=5))
    assert bits(client.generate("a", max_tokens=5, temperature=1e-45)) == greedy
    assert bits(client.generate("a", max_tokens=5, top_p=1e-9)) == greedy
    assert bits(client.generate("a", max_tokens=5, top_p=0, temperature=2)) == greedy


@pytest.mark.parametrize(("size", "words"), [(5 * 2**20, "characters"), (40 * 2**20, "bytes")])
def test_megabytes_of_prompt_are_refused_before_tokenising(client, size, words):
    with pytest.raises(tprank.InvalidRequest, match=f"^prompt: .*{words}"):
        client.generate("a" * size)


def test_slow_preparation_holds_up_nobody(tiny_server):
    with Wire(tiny_server.endpoint_file) as wire:
        wire.send({"op": "tokenize", "text": "ab cd " * 100_000}, b"huge")
        wire.send({"op": "tokenize", "text": "ab cd " * 2000}, b"large")
        wire.send({"op": "generate", "prompt": "a", "max_tokens": 2}, b"small")
        replies = [wire.receive() for _ in range(3)]
    assert [reply["type"] for _, reply in replies] == ["result"] * 3
    assert replies[-1][0] == b"huge"


@pytest.fixture(scope="module")
def wire(tiny_server):
    with Wire(tiny_server.endpoint_file) as wire:
        yield wire


@settings(max_examples=500)
@given(st.binary(max_size=40) | bodies.filter(lambda body: body["op"] not in ("cancel", "shutdown")).map(msgpack.packb))
def test_any_body_is_answered_and_the_next_request_succeeds(wire, data):
    reply = wire.ask(data)
    assert reply["type"] == "result" or reply["error"] in ("InvalidRequest", "RequestTimeout"), reply
    assert wire.ask({"op": "generate", "prompt": "a", "max_tokens": 1})["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("frames", "request_id", "words"),
    [
        ([b"hello"], b"", "three frames"),
        ([b"tprank/1", b"7", b"\x80", b"more"], b"7", "three frames"),
        ([b"tprank/1", b"x" * 65, b"\x80"], b"", "three frames"),
        ([b"tprank/9", b"7", b"\x80"], b"7", "tprank/1"),
        ([b"tprank/1", b"7", b"\xc1"], b"7", "msgpack"),
        ([b"tprank/1", b"7", b"\x00" * (limits.MESSAGE_BYTES + 1)], b"7", "the limit is"),
        ([b"tprank/1", b"7", msgpack.packb({"op": "generate", "messages": [{"a": DEEP}]})], b"7", "nested"),
    ],
    ids=range(7),
)
def test_bad_framing_is_answered(wire, frames, request_id, words):
    wire.socket.send_multipart(frames)
    answered, reply = wire.receive()
    assert (answered, reply["error"]) == (request_id, "InvalidRequest")
    assert words in reply["message"]


def test_an_id_used_twice_ends_its_request_once(wire):
    wire.send({"op": "generate", "prompt": "a"} | ENDLESS)
    assert "used again" in wire.ask({"op": "info"})["message"]
    assert wire.ask({"op": "stats"})["running"] == 0


def test_the_server_keeps_a_timeout_too(wire):
    assert wire.ask({"op": "generate", "prompt": "a", "n": 64, "timeout": 0.05} | ENDLESS)["error"] == "RequestTimeout"
