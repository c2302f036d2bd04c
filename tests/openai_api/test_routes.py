"""What each route passes on to a live server, over HTTP and as a batch line: cache scopes, and a chat's logprobs."""

import json
import secrets

import pytest

import tprank
from tests.batch_job.files import records, write_rows
from tests.gateway.test_http import fetch
from tests.models.test_pooling_decoders import write_pooling
from tests.support import ANY_PORT, cli
from tests.tiny import make_checkpoint

BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/embeddings": lambda text: {"input": text},
}
SCOPES = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"prompt_cache_key": "a"}, {"prompt_cache_key": "b"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Of a decoder that embeds too, and so has a prefix cache behind every route."""
    write_pooling(folder := make_checkpoint(tmp_path_factory.mktemp("pooling"), "llama"), "lasttoken")
    with tprank.serve(folder, ranks=1, http=ANY_PORT, quiet=True) as server:
        yield server


def from_cache(server):
    with server.client() as client:
        return client.stats()["tokens_from_cache"]


def post(server, url, body):
    status, text = fetch(server.base_url, server.api_key, url, body)
    assert status == 200, text
    return text


@pytest.mark.parametrize("url", BODIES)
def test_each_scope_has_a_cache_of_its_own_over_http(server, url):
    body, hits = BODIES[url](secrets.token_hex(32)), []
    for scope in SCOPES * 2:
        before = from_cache(server)
        post(server, url, body | scope)
        hits.append(from_cache(server) > before)
    assert hits == [False] * len(SCOPES) + [True] * len(SCOPES)


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key"])
def test_each_scope_has_a_cache_of_its_own_in_batch_lines(server, field, tmp_path):
    bodies, found = {url: body(secrets.token_hex(32)) for url, body in BODIES.items()}, []
    for number, scope in enumerate("aba"):
        rows = [{"custom_id": url, "url": url, "body": body | {field: scope}} for url, body in bodies.items()]
        write_rows(tmp_path / "in.jsonl", rows)
        before = from_cache(server)
        run = cli("batch", tmp_path / "in.jsonl", tmp_path / str(number), "--connect", server.endpoint_file)
        assert [record["error"] for record in records(tmp_path / str(number))] == [None] * len(rows), run.stderr
        found.append(from_cache(server) - before)
    assert found[:2] == [0, 0]
    assert found[2] >= 48 * len(rows)


def test_a_chats_logprobs_spell_its_content_without_the_stop_string(smollm_server):
    ask = {"messages": [{"role": "user", "content": "Say hello."}], "logprobs": True, "temperature": 0}

    def spelled(choices):
        return b"".join(bytes(token["bytes"]) for choice in choices for token in choice["logprobs"]["content"]).decode()

    (whole,) = json.loads(post(smollm_server, "/v1/chat/completions", ask | {"max_tokens": 100}))["choices"]
    assert (spelled([whole]), whole["finish_reason"]) == (whole["message"]["content"], "stop")
    first, *stop = (token["token"] for token in whole["logprobs"]["content"][:3])
    events = post(smollm_server, "/v1/chat/completions", ask | {"stop": "".join(stop), "stream": True}).split("data: ")
    choices = [json.loads(event)["choices"][0] for event in events[2:-1]]
    assert spelled(choices) == "".join(choice["delta"].get("content", "") for choice in choices) == first
