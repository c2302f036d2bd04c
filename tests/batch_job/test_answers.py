"""A row gets the answer that the Python client gets for the same request, or an error of its own."""

import hashlib
from pathlib import Path

import pytest

from tests.batch_job.files import lines, prompts, records, write_rows

SAMPLED = ("--max-tokens", 6, "--temperature", 1)


def seed_of(seed, row_id):
    """As docs/reference/batch-output.md defines it."""
    return int(hashlib.sha256(f"{seed}:{row_id}".encode()).hexdigest()[:16], 16) >> 11


def user(text):
    return {"role": "user", "content": text}


def test_rows_override_flags_and_seeds_come_from_the_id(batch, client):
    rows = [
        {"id": "a", "prompt": "Once", "metadata": {"topic": ["x"]}},
        {"messages": [user("Hi")], "max_new_tokens": 3, "n": 2, "logprobs": 1},
        {"id": 70, "prompt": [5, 6, 7], "seed": 11, "temperature": 0.5},
    ]
    write_rows("in.jsonl", rows)
    run = batch("in.jsonl", "out", *SAMPLED, "--seed", 9)
    assert run.status == 0
    assert "3 of 3 rows answered" in run.log
    expected = [
        client.generate("Once", max_tokens=6, temperature=1, seed=seed_of(9, "a")),
        client.chat([user("Hi")], max_tokens=3, n=2, logprobs=1, temperature=1, seed=seed_of(9, 2)),
        client.generate([5, 6, 7], max_tokens=6, temperature=0.5, seed=11),
    ]
    found = records("out")
    assert [(record["id"], record.get("metadata")) for record in found] == [
        ("a", {"topic": ["x"]}),
        (2, None),
        (70, None),
    ]
    for record, completion in zip(found, expected, strict=True):
        for name in ("text", "token_ids", "logprobs", "finish_reason", "seed", "prompt_tokens", "completion_tokens"):
            assert record[name] == getattr(completion, name)
        assert [choice["text"] for choice in record["choices"]] == [choice.text for choice in completion.choices]


@pytest.mark.parametrize(("name", "text"), [("in.txt", "Hello\n"), ("in.csv", "prompt\nHello\n")])
def test_plain_rows_use_the_chat_template_unless_raw(batch, client, name, text):
    Path(name).write_text(text)
    assert "using the model's chat template" in batch(name, "chat", "--max-tokens", 6).log
    batch(name, "system", "--max-tokens", 6, "--system", "Be brief.")
    assert "template" not in batch(name, "raw", "--max-tokens", 6, "--raw").log
    for output, expected in {
        "chat": client.chat([user("Hello")], max_tokens=6),
        "system": client.chat([{"role": "system", "content": "Be brief."}, user("Hello")], max_tokens=6),
        "raw": client.generate("Hello", max_tokens=6),
    }.items():
        (record,) = records(output)
        assert (record["token_ids"], record["prompt_tokens"]) == (expected.token_ids, expected.prompt_tokens)


def test_a_rows_own_system_message_wins(batch, client):
    own = [{"role": "system", "content": "Mine"}, user("Hi")]
    write_rows("in.jsonl", [{"messages": own}, {"messages": [user("Hi")]}])
    assert batch("in.jsonl", "out", "--max-tokens", 6, "--system", "The flag's").status == 0
    expected = client.chat([own, [{"role": "system", "content": "The flag's"}, user("Hi")]], max_tokens=6)
    assert [record["token_ids"] for record in records("out")] == [completion.token_ids for completion in expected]


def test_each_bad_row_gets_an_error_with_its_line_and_the_rest_go_on(batch):
    bad = [
        (b'{"prompt": "cut', None, "not valid JSON"),
        (b'{"prompt": "\xff\xfe"}', None, "not valid UTF-8"),
        (b'{"prompt": "a", "\\u001b[2J": 1}', "\\x1b[2J", "not a parameter"),
        (b'{"prompt": "\\ud800"}', "prompt", "lone surrogate"),
        (b'{"prompt": "a", "id": "\\ud800"}', "id", "lone surrogate"),
        (b'{"prompt": "a", "metadata": ["\\ud800"]}', "metadata", "lone surrogate"),
        (b'{"prompt": "a", "id": [1]}', "id", "string or a whole number"),
        (b'{"prompt": "a", "prompt": "b"}', None, "'prompt' twice"),
        (b'{"prompt": "a", "temperature": NaN}', None, "NaN"),
        (b'{"prompt": "a", "temprature": 1}', "temprature", "did you mean 'temperature'"),
        (b'{"prompt": "a", "stream": true}', "stream", "not a parameter"),
        (b'{"prompt": "a", "top_p": 7}', "top_p", "less than or equal to 1"),
        (b'{"prompt": ""}', "prompt", "is empty"),
        (b'{"id": "nothing"}', "prompt", "either a prompt or messages"),
        (b'"just text"', None, "JSON object"),
        (b'{"prompt": "' + b"~" * 9000 + b'"}', "prompt", "don't fit the context"),
    ]
    write_rows("in.jsonl", ['{"prompt": "café"}'.encode(), b"", *(line for line, _, _ in bad), {"prompt": "last"}])
    run = batch("in.jsonl", "out", *SAMPLED, "--encoding", "UTF-8")
    first, *failed, last = records("out")
    assert (run.status, first["completion_tokens"] > 0, last["completion_tokens"] > 0) == (3, True, True)
    for line, (record, (_, field, message)) in enumerate(zip(failed, bad, strict=True), 3):
        assert message in record["error"].pop("message")
        assert record["error"] == {"type": "InvalidRequest", "field": field, "line": line}
    assert f"2 of 18 rows answered in out; {len(bad)} failed" in run.log
    assert "line 3: the row is not valid JSON" in run.log
    assert "\x1b" not in run.log


def test_a_row_is_one_line_to_every_reader_and_harmless_in_a_terminal(batch):
    nasty = "é\u2028\x85\x9b\x1b[2J\r"
    write_rows("in.jsonl", [{"id": nasty, "prompt": "a"}])
    batch("in.jsonl", "out", *SAMPLED)
    assert records("out")[0]["id"] == nasty
    assert r'"é\u2028\u0085\u009b\u001b[2J\r"' in Path("out").read_text(encoding="utf-8")


def test_openai_lines_get_openai_lines(batch, client):
    def line(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}

    chat, text = "/v1/chat/completions", "/v1/completions"
    rows = [
        line("c", chat, messages=[{"role": "developer", "content": "Hi"}], max_completion_tokens=4, stream=False),
        line("t", text, prompt="Once", n=2, user="me"),
        line("e", "/v1/embeddings", input="a"),
        line("u", "/v1/moderations", input="a"),
        line("s", chat, messages=[user("Hi")], stream=True),
        line("m", chat, prompt="Once"),
        b"{broken",
    ]
    write_rows("in.jsonl", rows)
    assert batch("in.jsonl", "out", *SAMPLED).status == 3
    first, second, *failed = records("out")
    said = client.chat([{"role": "system", "content": "Hi"}], max_tokens=4, temperature=1, seed=seed_of(0, "c"))
    assert (first["custom_id"], first["error"], first["response"]["status_code"]) == ("c", None, 200)
    body = first["response"]["body"]
    assert (body["object"], body["model"]) == ("chat.completion", client.info()["model"])
    message = {"role": "assistant", "content": said.text, "refusal": None}
    assert body["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": said.finish_reason}]
    assert body["usage"]["total_tokens"] == said.prompt_tokens + said.completion_tokens
    written = client.generate("Once", max_tokens=6, n=2, temperature=1, seed=seed_of(0, "t"))
    body = second["response"]["body"]
    assert body["object"] == "text_completion"
    assert [choice["text"] for choice in body["choices"]] == [choice.text for choice in written.choices]
    assert [(record["custom_id"], record["response"], record["error"]["param"]) for record in failed] == [
        ("e", None, "model"),
        ("u", None, "url"),
        ("s", None, "stream"),
        ("m", None, "messages"),
        ("7", None, None),
    ]
    batch("in.jsonl", "again", *SAMPLED)
    assert lines("again") == lines("out")


def test_openai_lines_take_the_neutral_fields_and_refusals_that_the_gateway_takes(batch):
    def line(content, **body):
        messages = [user("Hi"), {"role": "assistant", "content": content}, user("Why?")]
        return {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": messages, **body}}

    neutral = {"prompt_cache_options": {"ttl": "30m"}, "prompt_cache_retention": "24h", "modalities": ["text"]}
    neutral |= {"verbosity": "medium", "reasoning_effort": "medium", "functions": [], "function_call": "none"}
    neutral |= {"prediction": {"type": "content"}, "parallel_tool_calls": False, "stream_options": {}, "user": 5}
    refusal = [{"type": "refusal", "refusal": "No."}]
    write_rows("in.jsonl", [line("No."), line("No.", **neutral), line(refusal), line("No.", verbosity="low")])
    assert batch("in.jsonl", "out", *SAMPLED).status == 3
    *answered, failed = records("out")
    plain, *others = ([one["response"]["body"][name] for name in ("choices", "usage")] for one in answered)
    assert others == [plain, plain]
    assert (failed["error"]["param"], "would change the answer" in failed["error"]["message"]) == ("verbosity", True)


def test_an_openai_line_may_have_the_clients_own_parameters_and_messages(batch, client):
    messages = [user("Hi"), {"role": "ipython", "content": "4"}]
    body = {"messages": messages, "max_new_tokens": 3, "seed": 1}
    write_rows("in.jsonl", [{"custom_id": "a", "url": "/v1/chat/completions", "body": body}])
    assert batch("in.jsonl", "out", *SAMPLED, "--system", "Be brief.").status == 0
    said = client.chat([{"role": "system", "content": "Be brief."}, *messages], max_tokens=3, temperature=1, seed=1)
    assert records("out")[0]["response"]["body"]["choices"][0]["message"]["content"] == said.text


def test_shards_joined_are_the_whole_job(batch):
    write_rows("in.jsonl", prompts(7))
    batch("in.jsonl", "whole", *SAMPLED)
    for index in range(3):
        assert batch("in.jsonl", f"part{index}", *SAMPLED, "--shard", f"{index}/3").status == 0
    assert [record["row"] for record in records("part1")] == [2, 5]
    Path("joined").write_bytes(b"".join(Path(f"part{index}").read_bytes() for index in range(3)))
    assert lines("joined") == lines("whole")
    assert "7 of 7 rows" in batch("in.jsonl", "joined", *SAMPLED).log
    assert "give each shard its own output" in batch("in.jsonl", "part0", *SAMPLED, "--shard", "1/3").log
    assert batch("in.jsonl", "none", *SAMPLED, "--shard", "8/9").status == 0
    assert lines("none") == []


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["in.jsonl", "out", "--shard", "4/4"], 2, "from 0 to N-1"),
        (["in.jsonl", "out", "--top-p", "7"], 2, "--top-p"),
        (["in.jsonl", "out", "--encoding", "klingon"], 2, "not a known encoding"),
        (["in.jsonl", "out", "--system", "Be brief."], 2, "raw `prompt` of line 1"),
        (["in.jsonl", "out", "--format", "text", "--raw", "--system", "x"], 2, "needs a chat template"),
        (["in.jsonl", "out", "--ranks", "2"], 2, "needs --model"),
        (["in.jsonl", "./in.jsonl"], 2, "same file as IN"),
        (["missing.jsonl", "out"], 1, "can't read missing.jsonl"),
        (["in.jsonl", "missing/out"], 1, "can't write missing/out"),
        (["in.jsonl", "."], 1, "not a regular file"),
    ],
)
def test_mistakes_in_the_command_are_named(batch, arguments, status, message):
    write_rows("in.jsonl", prompts(1))
    run = batch(*arguments)
    assert (run.status, message in run.log) == (status, True), run.log


def test_flags_fill_only_what_an_openai_body_leaves_out(batch):
    bodies = [
        ("/v1/completions", {"prompt": ["a", "b"]}),
        ("/v1/chat/completions", {"messages": [user("Hi")], "response_format": {"type": "text"}}),
        ("/v1/responses", {"input": "Hi", "metadata": {"k": "v"}}),
    ]
    write_rows("in.jsonl", [{"custom_id": url, "url": url, "body": body} for url, body in bodies])
    assert batch("in.jsonl", "out", *SAMPLED, "--choices", 2, "--logprobs", 1, "--regex", "[0-9]").status == 0
    listed, free, response = (record["response"]["body"] for record in records("out"))
    found = [(one["index"], one["text"].isdigit(), bool(one["logprobs"])) for one in listed["choices"]]
    assert found == [(index, True, True) for index in range(4)]
    assert not any(one["message"]["content"].isdigit() for one in free["choices"])
    assert (response["metadata"], response["temperature"], response["max_output_tokens"]) == ({"k": "v"}, 1, 6)
