"""A server's troubles are not the rows' errors, unless a row is their cause."""

import json
from pathlib import Path

import pytest

from tests.batch_job.files import records, write_rows
from tests.batch_job.mock_server import MockServer
from tprank.batch_job.feeder import Pacing
from tprank.client.call_groups import LIST_WINDOW


def write_prompts(*prompts):
    Path("in.txt").write_text("".join(f"{prompt}\n" for prompt in prompts))


def test_the_window_is_bounded_and_narrows_to_what_the_server_takes(command):
    prompts = [f"p{number}" for number in range(400)]
    write_prompts(*prompts)
    with MockServer() as roomy, MockServer(room=20) as tight:
        assert command("in.txt", "roomy", "--connect", roomy.address).status == 0
        assert command("in.txt", "tight", "--connect", tight.address).status == 0
    assert 1 < roomy.fullest <= LIST_WINDOW
    assert tight.refusals < LIST_WINDOW + 400 / 20
    assert sorted(prompt for _, prompt in tight.seen) == sorted(prompts)
    assert [record["text"] for record in records("tight")] == [prompt.upper() for prompt in prompts]


def test_the_window_covers_every_replica_and_recovers_from_an_overload():
    pacing = Pacing({})

    def width():
        return next(count for count in range(10_000) if not pacing.admits(0, range(1, count + 1), replicas=3))

    assert width() == 3 * LIST_WINDOW
    pacing.overloaded(still_open=0, now=100.0)
    assert (width(), pacing.paused_until > 100) == (1, True)
    for number in range(200):
        pacing.answered(number)
    assert width() == 20


def test_a_row_that_crashes_the_server_fails_alone(command):
    prompts = [f"p{number}" for number in range(40)]
    write_prompts(*prompts[:20], "crash", *prompts[20:])
    with MockServer() as server:
        statuses = [command("in.txt", "out", "--connect", server.address).status for _ in range(4)]
    assert set(statuses) <= {75, 3}
    assert statuses[-1] == 3
    found = records("out")
    assert "keeps crashing the server" in found.pop(20)["error"]["message"]
    assert [record["text"] for record in found] == [prompt.upper() for prompt in prompts]
    assert json.loads(Path("out.tprank").read_text())["losses"] == {}


def test_texts_to_embed_travel_in_lists_which_an_overload_or_a_crash_takes_apart(command):
    texts = ["x" * number for number in range(1, 71)]
    write_prompts(*texts[:20], "crash", *texts[20:])
    with MockServer(room=2) as server:
        server.info["serves"] = ["embed"]
        statuses = [command("in.txt", "out", "--connect", server.address).status for _ in range(4)]
        write_prompts(*texts)
        server.seen.clear()
        assert command("in.txt", "calm", "--connect", server.address).status == 0
    assert (set(statuses) <= {75, 3}, statuses[-1]) == (True, 3)
    assert (server.refusals > 0, len(server.seen) < len(texts) / 8) == (True, True)
    found = records("out")
    assert "keeps crashing the server" in found.pop(20)["error"]["message"]
    for answered in (found, records("calm")):
        assert [record["embedding"] for record in answered] == [[len(text)] for text in texts]


def test_a_stopping_server_never_fails_a_row(command):
    write_prompts("one", "drain", "three")
    with MockServer() as server:
        for _ in range(6):
            run = command("in.txt", "out", "--connect", server.address)
            assert (run.status, "the server was lost: the server is stopping" in run.log) == (75, True)
    assert [record["text"] for record in records("out")] == ["ONE"]


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_another_deployment_at_the_same_address_gets_no_row(command, task):
    write_prompts("swap", *range(200))
    with MockServer() as server:
        server.info["serves"] = [task]
        run = command("in.txt", "out", "--connect", server.address)
    assert (run.status, server.seen, records("out")) == (75, [], [])


def test_a_timeout_is_a_row_error(command):
    write_prompts("hang")
    with MockServer() as server:
        assert command("in.txt", "out", "--connect", server.address, "--timeout", 0.1).status == 3
    assert records("out")[0]["error"]["type"] == "RequestTimeout"


def test_a_timeout_holds_for_openais_completion_embedding_and_rerank_lines(command):
    bodies = {
        "completions": {"prompt": "hang"},
        "embeddings": {"input": "hang"},
        "rerank": {"query": "hang", "documents": ["a"]},
    }
    write_rows(Path("in.jsonl"), [{"url": f"/v1/{route}", "body": body} for route, body in bodies.items()])
    with MockServer() as server:
        server.info["kv_cache_tokens"] = 64
        assert command("in.jsonl", "out", "--connect", server.address, "--timeout", 0.1).status == 3
    assert [record["error"]["code"] for record in records("out")] == ["RequestTimeout"] * 3


def test_only_a_finished_job_does_without_a_server(command):
    write_prompts("one")
    assert command("in.txt", "out", "--connect", "./gone.json").status == 1
    with MockServer() as server:
        command("in.txt", "out", "--connect", server.address)
    run = command("in.txt", "out", "--connect", "./gone.json")
    assert (run.status, "the weights were not compared" in run.log) == (0, True)
