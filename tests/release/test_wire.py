"""A client written from the protocol's page, with ZeroMQ and msgpack alone."""

import struct
from contextlib import closing

import pytest

from .checkpoints import (
    ANSWER,
    ANSWER_LOGPROBS,
    BOS,
    CHAT_ANSWER,
    EMBEDDING_START,
    GREEDY,
    IMAGE_ANSWER,
    IMAGE_PROMPT,
    LABELS,
    MESSAGES,
    PROMPT,
    PROMPT_IDS,
    RED_PNG,
    SCORES,
    WIDTH,
)
from .harness import PATIENCE, Each, assert_matches, read_json
from .messages import HELLO, INFO, PARAMETERS, PARAMETERS_ANSWER, REPLICA_STATS, USAGE, Wire

IDS = list(ANSWER.encode())
TOP_LOGPROBS = [[[token, logprob]] for token, logprob in zip(IDS, ANSWER_LOGPROBS, strict=True)]
ENDLESS = {"op": "generate", "prompt": PROMPT, "n": 8, "max_tokens": 500, "ignore_eos": True}


@pytest.fixture
def wire(decoder):
    with closing(Wire(decoder)) as wire:
        yield wire


def joined(reply, field):
    return [item for chunk in reply["chunks"] for item in chunk[field]]


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ({"op": "hello"}, HELLO),
        ({"op": "info"}, INFO),
        ({"op": "stats"}, REPLICA_STATS),
        ({"op": "tokenize", "text": PROMPT}, {"ids": PROMPT_IDS}),
        ({"op": "detokenize", "ids": PROMPT_IDS, "pieces": None}, {"text": PROMPT}),
        ({"op": "detokenize", "ids": [BOS, 97], "pieces": True}, {"pieces": ["<s>", b"a"]}),
        (
            {
                "op": "score",
                "prompt": PROMPT,
                "continuation": IDS,
                "logprobs": 1,
                "truncate": True,
                "timeout": PATIENCE,
            },
            {"token_ids": IDS, "logprobs": ANSWER_LOGPROBS, "top_logprobs": TOP_LOGPROBS, "cached_tokens": int},
        ),
    ],
    ids=["hello", "info", "stats", "tokenize", "detokenize", "pieces", "score"],
)
def test_an_operation_gets_its_result(wire, body, result):
    assert_matches(wire.ask(**body), result | {"type": "result"})


def test_a_stream_is_chunks_in_progress_replies_and_a_result(wire):
    reply = wire.ask(op="generate", prompt=PROMPT, stream=True, logprobs=1, **GREEDY)
    assert_matches(reply, USAGE | {"type": "result", "prompt_tokens": 5, "chunks": Each({"index": 0, "text": str})})
    found = [joined(reply, field) for field in ("text", "token_ids", "logprobs", "top_logprobs")]
    assert_matches(found, [list(ANSWER), IDS, ANSWER_LOGPROBS, TOP_LOGPROBS])
    *earlier, last = (chunk["finish_reason"] for chunk in reply["chunks"])
    assert (set(earlier), last) == ({None}, "length")


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"prompt": PROMPT_IDS, **PARAMETERS}, PARAMETERS_ANSWER),
        ({"prompt": PROMPT, "temperature": 0, "max_new_tokens": 3, "min_new_tokens": 1}, ANSWER[:3]),
        ({"prompt": PROMPT, "json_schema": {"const": 1}}, "1"),
        ({"prompt": PROMPT, "resume": [IDS[:2]], **GREEDY}, ANSWER[2:]),
        ({"messages": MESSAGES, "tools": [], "chat_template_kwargs": {}, "images": [], **GREEDY}, CHAT_ANSWER),
    ],
    ids=["parameters", "aliases", "schema", "resume", "messages"],
)
def test_generate(wire, fields, text):
    assert "".join(joined(wire.ask(op="generate", **fields), "text")) == text


def test_images(vision_model):
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": IMAGE_PROMPT}]}]
    with closing(Wire(vision_model)) as wire:
        reply = wire.ask(op="generate", messages=messages, images=[RED_PNG], **GREEDY)
    assert "".join(joined(reply, "text")) == IMAGE_ANSWER


def test_texts(encoder):
    options = {"prompt_name": None, "truncate": False, "timeout": PATIENCE}
    with closing(Wire(encoder.endpoint_file)) as wire:
        embedded = wire.ask(op="embed", texts=[PROMPT, ""], **options)
        classified = wire.ask(op="classify", texts=[PROMPT_IDS], logits=False, **options)
    refusal = {"error": "InvalidRequest", "message": str, "field": str | None}
    assert_matches(embedded, {"results": [bytes, refusal], "dimensions": WIDTH, "prompt_tokens": 5})
    assert_matches(list(struct.unpack(f"<{WIDTH}f", embedded["results"][0])[:4]), EMBEDDING_START)
    assert_matches(classified, {"results": [list(SCORES.values())], "labels": LABELS, "prompt_tokens": 5})


@pytest.mark.parametrize(
    ("body", "error", "field"),
    [
        ({"op": "no such op"}, "InvalidRequest", "op"),
        ({"op": "generate", "prompt": PROMPT, "top_k": -2}, "InvalidRequest", "top_k"),
        (ENDLESS | {"timeout": 0.001}, "RequestTimeout", str | None),
        ({"op": "shutdown", "token": "not the admin's"}, "Unauthorized", str | None),
    ],
    ids=["op", "field", "timeout", "token"],
)
def test_errors(wire, body, error, field):
    assert_matches(wire.ask(**body), {"type": "error", "error": error, "message": str, "field": field})


def test_a_full_queue_is_overloaded_until_its_requests_are_cancelled(wire, decoder):
    before = wire.ask(op="stats")["requests_cancelled"]
    request_ids = [b"%d" % number for number in range(65)]
    for request_id in request_ids:
        wire.send(request_id, **ENDLESS)
    while (reply := wire.receive()[1])["type"] != "error":
        pass
    assert reply["error"] == "Overloaded"
    for request_id in request_ids:
        wire.send(request_id, op="cancel")
    with closing(Wire(decoder)) as observer:
        while (stats := observer.ask(op="stats"))["running"] + stats["waiting"]:
            pass
    assert stats["requests_cancelled"] > before


def test_the_supervisor_answers_hello(decoder):
    endpoint = read_json(decoder)
    with closing(Wire(decoder, endpoint["supervisor"])) as wire:
        reply = wire.ask(op="hello")
    assert_matches(reply, {"deployment": endpoint["deployment"], "states": ["ready"], "patience": int | float})
