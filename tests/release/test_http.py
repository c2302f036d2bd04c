"""The gateway's routes, fields, statuses and metrics, through the standard library alone."""

import base64
import json
import re
import struct
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from .checkpoints import (
    ANSWER,
    ANSWER_LOGPROBS,
    CHAT_ANSWER,
    EMBEDDING_START,
    GREEDY,
    IMAGE_ANSWER,
    IMAGE_PROMPT,
    MESSAGES,
    PROMPT,
    PROMPT_IDS,
    RED_URL,
    WIDTH,
)
from .harness import PATIENCE, Each, assert_matches, read_json, running
from .messages import PARAMETERS, PARAMETERS_ANSWER

HEADING = {"id": str, "created": int, "model": "served"}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "Does it.",
        "strict": True,
        "parameters": {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"]},
    },
}
METRICS = {
    ("gauge", ""): "replicas_ready",
    ("counter", ""): "restarts_total",
    ("gauge", "replica"): "requests_running requests_waiting draining uptime_seconds kv_cache_used_tokens "
    "kv_cache_findable_tokens kv_cache_size_tokens",
    ("counter", "replica"): "preemptions_total prompt_tokens_total cached_prompt_tokens_total generated_tokens_total "
    "computed_tokens_total drafted_tokens_total accepted_tokens_total steps_total sequence_steps_total",
    ("counter", "replica outcome"): "requests_total",
    ("counter", "replica error"): "request_errors_total",
    ("counter", "replica rank host"): "rank_compute_seconds_total rank_wait_seconds_total",
    ("histogram", "replica le"): "time_to_first_token_seconds time_per_token_seconds request_duration_seconds",
}
"""The names, by their type and labels."""


def fetch(base_url, key, path, body=None, *, method=None, status=200):
    """The reply's JSON, the JSON of each of its events, or its text."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with closing(HTTPConnection(urlsplit(base_url).netloc, timeout=PATIENCE)) as connection:
        connection.request(method or ("POST" if body else "GET"), path, body and json.dumps(body), headers)
        reply = connection.getresponse()
        text = reply.read().decode()
    assert reply.status == status, text
    match reply.headers.get_content_type():
        case "application/json" if text:
            return json.loads(text)
        case "text/event-stream":
            *events, last = re.findall(r"^data: (.*)\n\n", text, re.MULTILINE)
            assert last == "[DONE]"
            return list(map(json.loads, events))
    return text


def usage(prompt_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": 6, "total_tokens": prompt_tokens + 6}
    return counts | {"prompt_tokens_details": {"cached_tokens": int}}


@pytest.fixture
def api(decoder):
    endpoint = read_json(decoder)
    assert endpoint["http"].endswith("/v1")
    return lambda *arguments, key=endpoint["api_key"], **options: fetch(endpoint["http"], key, *arguments, **options)


def test_completions(api):
    body = {"model": "served", "prompt": PROMPT, "logprobs": 1, "user": "me", "best_of": 1, "suffix": "", **GREEDY}
    logprobs = {"tokens": list(ANSWER), "token_logprobs": ANSWER_LOGPROBS, "text_offset": list(range(6))}
    logprobs["top_logprobs"] = [{token: logprob} for token, logprob in zip(ANSWER, ANSWER_LOGPROBS, strict=True)]
    choice = {"index": 0, "text": ANSWER, "finish_reason": "length", "logprobs": logprobs}
    expected = HEADING | {"object": "text_completion", "choices": [choice], "usage": usage(5)}
    assert_matches(api("/v1/completions", body), expected)


def test_completions_take_lists_and_the_clients_parameters(api):
    reply = api("/v1/completions", {"prompt": [PROMPT_IDS] * 2, **PARAMETERS})
    assert_matches(reply["choices"], [{"index": index, "text": PARAMETERS_ANSWER} for index in (0, 1)])


def test_an_echo_scores_the_prompt(api):
    (choice,) = api("/v1/completions", {"prompt": PROMPT + ANSWER, "echo": True, "logprobs": 0, "max_tokens": 0})[
        "choices"
    ]
    assert choice["text"] == PROMPT + ANSWER
    assert_matches(choice["logprobs"]["token_logprobs"], [None, *[float] * 4, *ANSWER_LOGPROBS])


def test_chat(api):
    inert = {"user": "me", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "modalities": ["text"]}
    inert |= {"prompt_cache_key": "k", "safety_identifier": "s", "chat_template_kwargs": {"unused": 1}}
    inert |= {"tools": [TOOL], "tool_choice": "none", "parallel_tool_calls": False, "response_format": {"type": "text"}}
    body = {"messages": MESSAGES, "temperature": 0, "max_completion_tokens": 6, "logprobs": True, "top_logprobs": 2}
    token = {"token": str, "logprob": float, "bytes": Each(int)}
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": CHAT_ANSWER, "refusal": None},
        "finish_reason": "length",
        "logprobs": {"content": [token | {"token": letter, "top_logprobs": [token] * 2} for letter in CHAT_ANSWER]},
    }
    expected = HEADING | {"object": "chat.completion", "choices": [choice], "usage": usage(20)}
    assert_matches(api("/v1/chat/completions", body | inert), expected)


def test_streams(api):
    *events, last = api("/v1/completions", {"prompt": PROMPT, **GREEDY, **STREAM})
    assert_matches(events, Each(HEADING | {"object": "text_completion", "choices": [{"index": 0}]}))
    assert "".join(event["choices"][0]["text"] for event in events) == ANSWER
    assert_matches(last, {"choices": [], "usage": usage(5)})

    *events, last = api("/v1/chat/completions", {"messages": MESSAGES, **GREEDY, **STREAM})
    assert_matches(events, Each(HEADING | {"object": "chat.completion.chunk", "choices": [{"index": 0}]}))
    choices = [event["choices"][0] for event in events]
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == CHAT_ANSWER
    assert (choices[0]["delta"]["role"], choices[-1]["finish_reason"]) == ("assistant", "length")
    assert_matches(last, {"choices": [], "usage": usage(20)})


def test_response_formats(api):
    shape = {
        "type": "json_schema",
        "json_schema": {"name": "one", "description": "1", "strict": True, "schema": {"const": 1}},
    }
    reply = api("/v1/chat/completions", {"messages": MESSAGES, "response_format": shape})
    assert reply["choices"][0]["message"]["content"] == "1"
    reply = api("/v1/completions", {"prompt": PROMPT, "response_format": {"type": "json_object"}, "max_tokens": 1})
    assert reply["choices"][0]["text"] == "{"


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "f"}}], ids=["any", "f"])
def test_a_forced_call_can_be_sent_back_with_its_result(api, tool_choice):
    body = {"messages": [{"role": "developer", "content": "Call."}, *MESSAGES], "tools": [TOOL], "temperature": 0}
    (choice,) = api("/v1/chat/completions", body | {"tool_choice": tool_choice})["choices"]
    called = [{"id": str, "type": "function", "function": {"name": "f", "arguments": str}}]
    assert_matches(choice, {"finish_reason": "tool_calls", "message": {"content": None, "tool_calls": called}})
    (call,) = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"x": 1}
    body["messages"] += [choice["message"], {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": "2"}]
    reply = api("/v1/chat/completions", body | {"tool_choice": "auto", "max_tokens": 1})
    assert_matches(reply["choices"], [{"finish_reason": "length", "message": {"content": str}}])


def test_embeddings(encoder):
    def embed(**body):
        return fetch(encoder.base_url, encoder.api_key, "/v1/embeddings", body)

    reply = embed(input=[PROMPT, "a" * 99], truncate=True, dimensions=WIDTH, encoding_format="float", user="me")
    data = [{"object": "embedding", "index": index, "embedding": [float] * WIDTH} for index in (0, 1)]
    used = {"prompt_tokens": 5 + 64, "total_tokens": 5 + 64}
    assert_matches(reply, {"object": "list", "model": str, "data": data, "usage": used})
    assert_matches(reply["data"][0]["embedding"][:4], EMBEDDING_START)
    packed = base64.b64decode(embed(input=PROMPT_IDS, encoding_format="base64")["data"][0]["embedding"])
    assert list(struct.unpack(f"<{WIDTH}f", packed)) == reply["data"][0]["embedding"]
    assert embed(input=PROMPT, prompt_name="query")["data"] == embed(input=f"query: {PROMPT}")["data"]


def test_the_routes_that_describe_the_server(api):
    card = {"id": "served", "object": "model", "created": int, "owned_by": "tprank", "max_model_len": 512}
    assert_matches(api("/v1/models"), {"object": "list", "data": [card]})
    assert_matches(api("/v1/models/served"), card)
    assert_matches(api("/health", key=None), {"status": "ready"})
    assert api("/health", key=None, method="HEAD") == ""
    assert {"/v1/chat/completions", "/v1/completions", "/v1/embeddings"} <= api("/openapi.json")["paths"].keys()


def test_metrics(api):
    text = api("/metrics")
    for (kind, labels), names in METRICS.items():
        for name in names.split():
            assert f"# TYPE tprank_{name} {kind}\n" in text
            series = f"{name}_bucket" if kind == "histogram" else name
            sample = re.search(rf"^tprank_{series}\b.*", text, re.MULTILINE)[0]
            assert set(re.findall(r'(\w+)="', sample)) >= set(labels.split()), sample
    assert set(re.findall(r'outcome="(\w+)"', text)) >= {"done", "failed", "cancelled"}


@pytest.mark.parametrize(
    ("fields", "status", "error"),
    [
        ({"top_k": -2}, 400, {"type": "invalid_request_error", "param": "top_k"}),
        ({"prompt": "a" * 600}, 400, {"code": "context_length_exceeded"}),
        ({"model": "another"}, 404, {"code": "model_not_found"}),
        ({"n": 16, "max_tokens": 500, "ignore_eos": True, "timeout": 0.001}, 408, {"type": "timeout_error"}),
    ],
    ids=["field", "too long", "model", "timeout"],
)
def test_errors(api, fields, status, error):
    shape = {"message": str, "type": str, "param": str | None, "code": str | None}
    assert_matches(api("/v1/completions", {"prompt": PROMPT} | fields, status=status), {"error": shape | error})


def test_a_key_is_needed_and_an_unknown_route_is_not_found(api):
    refusal = {"error": {"type": "authentication_error", "code": "invalid_api_key"}}
    assert_matches(api("/metrics", key="wrong", status=401), refusal)
    assert_matches(api("/v1/nothing", status=404), {"error": {"message": str}})


def test_a_gateway_of_its_own_takes_its_key_from_the_environment_and_serves_images(vision_model):
    parts = [{"type": "image_url", "image_url": {"url": RED_URL}}, {"type": "text", "text": IMAGE_PROMPT}]
    body = {"model": "own", "messages": [{"role": "user", "content": parts}], **GREEDY}
    flags = ["--http", "127.0.0.1:0", "--connect", vision_model, "--served-model-name", "own"]
    with running("tprank", "gateway", *flags, stderr=subprocess.PIPE, TPRANK_API_KEY="mine") as process:
        base_url = next(found[0] for line in process.stderr if (found := re.search(r"http://[\d.:]+", line.decode())))
        assert fetch(base_url, "mine", "/v1/chat/completions", body)["choices"][0]["message"]["content"] == IMAGE_ANSWER
        fetch(base_url, None, "/v1/models", status=401)
