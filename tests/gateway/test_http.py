"""The gateway below OpenAI's package: keys, sizes, dropped connections, metrics, and its life as a process."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.launcher.harness import kill, rank_pid, serving, wait_gone
from tests.support import ANY_PORT, ENDLESS, TPRANK, background, cli, is_idle, wait_until
from tprank.gateway.guard import BODY_BYTES


def send(url, key, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    headers |= {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    connection.request(
        "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body, headers
    )
    return connection


def fetch(*request, **headers):
    connection = send(*request, **headers)
    response = connection.getresponse()
    result = response.status, response.read().decode()
    connection.close()
    return result


def metrics(url, key):
    """Each series' value, by its name and the values of its labels."""
    families = text_string_to_metric_families(fetch(url, key, "/metrics")[1])
    return {
        (one.name.removeprefix("tprank_"), *one.labels.values()): one.value for each in families for one in each.samples
    }


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/openapi.json", "/v1/completions", "/health/", "/absent"])
def test_everything_but_health_needs_the_key(site, path):
    url, key = site
    assert [fetch(url, wrong, path)[0] for wrong in (None, key[:-1], key + "é")] == [401] * 3
    assert fetch(url, key, path)[0] != 401
    assert fetch(url, None, "/health") == (200, '{"status":"ready"}')


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": NaN}'],
    ids=lambda body: str(body[:20]),
)
def test_a_malformed_body_gets_400(site, body):
    status, text = fetch(*site, "/v1/completions", body)
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


def test_an_unknown_route_lists_the_known_ones(site):
    status, text = fetch(*site, "/v1/moderations", {})
    assert status == 404
    assert re.search(
        "'/v1/moderations'.*POST /v1/chat/completions, .*GET /health", json.loads(text)["error"]["message"]
    )


def test_a_wrong_method_gets_405_and_the_right_one(site):
    connection = send(*site, "/v1/completions")
    response = connection.getresponse()
    assert (response.status, response.headers["Allow"]) == (405, "POST")
    assert json.load(response)["error"]["type"] == "invalid_request_error"
    connection.close()


def test_a_large_body_gets_413_whether_or_not_it_states_its_length(site):
    assert fetch(*site, "/v1/completions", b"", **{"Content-Length": str(BODY_BYTES + 1)})[0] == 413
    assert fetch(*site, "/v1/completions", iter([b" " * BODY_BYTES, b" "]))[0] == 413


def test_a_timeout_gets_408_or_ends_its_stream_with_an_error(site):
    body = {"prompt": "a", "timeout": 0.3, "n": 8, **ENDLESS}
    assert fetch(*site, "/v1/completions", body)[0] == 408
    status, text = fetch(*site, "/v1/completions", body | {"stream": True})
    assert (status, json.loads(text.rpartition("data: ")[2])["error"]["type"]) == (200, "timeout_error")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [["a"], ["a", "b"]], ids=len)
def test_a_dropped_connection_cancels_its_request(site, client, stream, prompt):
    before = client.stats()["requests_cancelled"]
    connection = send(*site, "/v1/completions", {"prompt": prompt, "stream": stream, "n": 3, **ENDLESS})
    wait_until(lambda: client.stats()["running"] == len(prompt))
    connection.close()
    wait_until(lambda: is_idle(client))
    assert client.stats()["requests_cancelled"] == before + len(prompt)


def test_metrics_count_what_was_served(site, client):
    before = metrics(*site)
    answers = [client.generate("metrics " * 9, max_tokens=10, ignore_eos=True) for _ in range(2)]
    fetch(*site, "/v1/completions", {"prompt": [999]})
    gained = {name: value - before[name] for name, value in metrics(*site).items()}
    assert gained["generated_tokens_total", "0"] == 20
    assert gained["prompt_tokens_total", "0"] == 2 * answers[0].prompt_tokens
    assert gained["cached_prompt_tokens_total", "0"] == answers[1].cached_tokens > 0
    assert gained["time_to_first_token_seconds_count", "0"] == gained["requests_total", "done", "0"] == 2
    assert gained["time_per_token_seconds_count", "0"] == 18
    assert gained["request_errors_total", "InvalidRequest", "0"] == 1
    assert [value > 0 for name, value in gained.items() if name[0].startswith("rank_")] == [True] * 4
    assert before["kv_cache_size_tokens", "0"] == 65536


HOOKS = """
import schemathesis

@schemathesis.hook
def map_body(context, body):
    is_generation = isinstance(body, dict) and context.operation.path.endswith(("completions", "responses", "messages"))
    return body | {"timeout": 1} if is_generation and body.get("timeout") is None else body
"""
"""A valid body may ask for minutes of text."""


def test_schemathesis_finds_no_server_error(site, tmp_path):
    url, key = site
    command = [Path(sys.executable).with_name("schemathesis"), "run", url.removesuffix("/v1") + "/openapi.json"]
    command += ["--header", f"Authorization: Bearer {key}", "--checks", "not_a_server_error", "--seed", "0"]
    command += ["--phases", "fuzzing", "--max-examples", "25"]
    (hooks := tmp_path / "hooks.py").write_text(HOOKS)
    environment = os.environ | {"SCHEMATHESIS_HOOKS": str(hooks)}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "Tested: 16" in run.stdout


def test_a_gateway_of_its_own_takes_the_deployments_key_or_none(tiny_server, tmp_path):
    connect = ["--connect", tiny_server.endpoint_file]
    assert cli("endpoint", "--api-key", *connect).stdout.strip() == tiny_server.api_key
    for flags, keyless in [([], 401), (["--http-no-auth"], 200)]:
        command = [*TPRANK, "gateway", "--http", ANY_PORT, "--served-model-name", "tiny", *connect, *flags]
        with background(command, log := tmp_path / "log") as process:
            url = wait_until(lambda log=log: re.search(r"http://\S+/v1", log.read_text()))[0]
            assert fetch(url, None, "/v1/models")[0] == keyless
            assert json.loads(fetch(url, tiny_server.api_key, "/v1/models")[1])["data"][0]["id"] == "tiny"
            process.terminate()
            assert process.wait(20) == 0


def test_one_gateway_routes_by_model_and_outlives_a_deployment(tiny_server, encoder_server, tmp_path):
    targets = [tiny_server.endpoint_file, tmp_path / "absent.json", encoder_server.endpoint_file]
    command = [*TPRANK, "gateway", "--http", ANY_PORT, "--cors-origin", "https://app.example/"]
    with background([*command, *(word for one in targets for word in ("--connect", one))], log := tmp_path / "log"):
        site = wait_until(lambda: re.search(r"http://\S+/v1", log.read_text()))[0], tiny_server.api_key
        writer, encoder = (card["id"] for card in wait_until(lambda: _both_cards(site)))
        assert fetch(*site, "/v1/completions", {"model": writer, "prompt": "a", "max_tokens": 1})[0] == 200
        assert fetch(*site, "/v1/embeddings", {"model": encoder, "input": "a"})[0] == 200
        bodies = [{"model": writer, "input": "a"}, {"input": "a"}, {"model": "absent", "input": "a"}]
        assert [fetch(*site, "/v1/embeddings", body)[0] for body in bodies] == [400, 400, 503]
        assert fetch(*site, "/health")[0] == 200
        labels = [str(targets[0]), "absent", str(targets[2])]  # both servers' files are called endpoint.json
        assert [metrics(*site)["replicas_ready", label] for label in labels] == [1, 0, 1]

        def allowed(origin):
            connection = http.client.HTTPConnection(urlsplit(site[0]).netloc, timeout=60)
            asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
            connection.request("OPTIONS", "/v1/responses", headers={"Origin": origin, **asked})
            with contextlib.closing(connection):
                return connection.getresponse().headers["Access-Control-Allow-Origin"]

        assert [allowed("https://app.example"), allowed("https://other.example")] == ["https://app.example", None]


def _both_cards(site):
    cards = json.loads(fetch(*site, "/v1/models")[1])["data"]
    return len(cards) == 2 and cards


def test_no_origin_is_allowed_by_default(site):
    with contextlib.closing(send(*site, "/v1/models", Origin="https://app.example")) as connection:
        assert "Access-Control-Allow-Origin" not in connection.getresponse().headers


def test_the_tokenizers_routes(site, client):
    reply = json.loads(fetch(*site, "/tokenize", {"prompt": "añ</s>"})[1])
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (client.tokenize("añ</s>"), 4, 8192)
    assert json.loads(fetch(*site, "/detokenize", {"tokens": reply["tokens"]})[1]) == {"prompt": "añ</s>"}
    assert fetch(*site, "/detokenize", {"tokens": [10**6]})[0] == 400


def test_a_served_gateway_keeps_secrets_and_outlives_a_rank_and_its_own_death(tmp_path, tiny_model):
    options = ["-n", 2, "--http", ANY_PORT, "--log-requests"]
    with serving(tmp_path, tiny_model, *options, env=os.environ | {"TPRANK_API_KEY": "hunter2"}) as server:
        site = server.wait_ready().endpoint()["http"], "hunter2"
        family = [psutil.Process(pid) for pid in server.family()]
        assert not any("hunter2" in " ".join(process.cmdline()) for process in family)

        body = {"prompt": "my secret prompt", "max_tokens": 600, "ignore_eos": True, "temperature": 1, "seed": 1}
        connection = send(*site, "/v1/completions", body | {"stream": True})
        response = connection.getresponse()
        kill(rank_pid(server.client, 1))
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        assert "".join(event["choices"][0]["text"] for event in events) == server.client.generate(**body).text
        assert metrics(*site)["restarts_total",] == 1
        connection.close()

        (gateway,) = [
            process for process in family if process.is_running() and "tprank.gateway" in str(process.cmdline())
        ]
        gateway.kill()
        assert fetch(*site, "/v1/models")[0] == 200

        family = server.family()
        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_gone(family)
        assert re.search(r"rank 0.* request \w+-\w+ done after", server.log)
        assert not re.search("secret|hunter2|Traceback", server.log.replace(str(tmp_path), ""))
