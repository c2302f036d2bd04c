"""An OpenAI batch line gets what the same body gets over HTTP."""

import json

import pytest

from tests.batch_job.files import records, write_rows
from tests.gateway.test_http import fetch
from tests.support import cli

SCHEMA = {"type": "object", "properties": {"spam": {"type": "boolean"}}, "required": ["spam"]}
CHAT = {"messages": [{"role": "user", "content": "Is this spam?"}], "max_tokens": 40, "seed": 3}
TOOL = {"type": "function", "function": {"name": "verdict", "parameters": SCHEMA}}
SHAPE = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}
LINES = {
    "tiny_server": [
        ("/v1/chat/completions", CHAT | {"response_format": SHAPE}),
        ("/v1/chat/completions", CHAT | {"tools": [TOOL], "tool_choice": "required", "max_tokens": 200}),
        ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2, "n": 2, "temperature": 1}),
        ("/v1/completions", {"prompt": ["Once", "Twice"], "echo": True, "logprobs": 1, "max_tokens": 3, "seed": 1}),
        ("/v1/responses", {"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 5, "seed": 1}),
    ],
    "encoder_server": [
        ("/v1/embeddings", {"input": ["a cat", "two dogs"]}),
        ("/v1/embeddings", {"input": "a cat", "encoding_format": "base64", "dimensions": 8}),
    ],
}


def timeless(body):
    changing = ("id", "created", "created_at", "cached_tokens")
    return json.loads(json.dumps(body), object_hook=lambda found: found | dict.fromkeys(found.keys() & changing))


@pytest.mark.parametrize("name", LINES)
def test_a_line_gets_the_routes_reply_and_the_same_one_in_every_run(request, name, tmp_path):
    server = request.getfixturevalue(name)
    rows = [{"custom_id": str(number), "url": url, "body": body} for number, (url, body) in enumerate(LINES[name])]
    write_rows(tmp_path / "in.jsonl", rows)
    for output in ("out", "again"):
        run = cli("batch", tmp_path / "in.jsonl", tmp_path / output, "--connect", server.endpoint_file)
        assert run.returncode == 0, run.stderr
    assert records(tmp_path / "again") == records(tmp_path / "out")
    for row, record in zip(rows, records(tmp_path / "out"), strict=True):
        _, reply = fetch(server.base_url, server.api_key, row["url"], row["body"])
        assert timeless(record["response"]["body"]) == timeless(json.loads(reply))
