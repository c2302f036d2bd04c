"""One HTTP request, or one caller, must not hold up the others."""

import asyncio
import contextlib
import json
import threading

import pytest

from tests.gateway.test_http import fetch, send
from tests.support import ENDLESS, is_idle, wait_until
from tprank.gateway.dispatch import SHARES, Callers
from tprank.gateway.server import create_app
from tprank.openai_api import json_text

ONE_TOKEN = {"prompt": "a", "max_tokens": 1}


def open_requests(client):
    stats = client.stats()
    return stats["running"] + stats["waiting"]


@pytest.mark.parametrize(
    ("bodies", "least_open"),
    [
        ([{"prompt": ["a"] * 2048, "n": 8}], 128),
        ([{"prompt": ["a"] * 2048, "stream": True, "n": 8}], 128),
        ([{"prompt": ["a"] * 100, "stream": True}] * 20, 800),
        ([{"prompt": "a", "n": 32, "user": "greedy"}] * 100, 100),
    ],
    ids=["a list", "a streamed list", "many lists", "many connections"],
)
def test_a_single_prompt_passes_another_callers_queue(site, client, bodies, least_open):
    done = client.stats()["requests_done"]
    with contextlib.ExitStack() as cleanup:
        for body in bodies:
            cleanup.callback(send(*site, "/v1/completions", body | ENDLESS).close)
        wait_until(lambda: open_requests(client) >= least_open)
        assert fetch(*site, "/v1/completions", ONE_TOKEN | {"logprobs": 1})[0] == 200
        stats = client.stats()
        assert (stats["requests_done"], stats["waiting"] > 0) == (done + 1, True)
    wait_until(lambda: is_idle(client))


def test_a_streamed_list_does_not_wait_for_itself(site, client):
    done = client.stats()["requests_done"]
    body = {"prompt": ["a"] * 300, "stream": True, "logprobs": 64, "temperature": 1, **ENDLESS}
    with contextlib.closing(send(*site, "/v1/completions", body)) as connection, connection.getresponse() as events:
        assert events.readline().startswith(b'data: {"id"')
        assert client.stats()["requests_done"] == done
    wait_until(lambda: is_idle(client))


def test_more_connections_win_a_caller_no_more_shares():
    callers = Callers()
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(callers.share("host", "", 1)) for _ in range(10 * SHARES)]
        others = [("host", "", 2), ("host", "ann", 1), ("elsewhere", "", 1)]
        apart = {stack.enter_context(callers.share(*other)) for other in others}
    assert [crowd.count(name) for name in set(crowd)] == [10] * SHARES
    assert len(apart - set(crowd)) == 3


def test_others_are_answered_while_a_large_body_is_being_read(tiny_server, monkeypatch):
    reading, answered, load = threading.Event(), threading.Event(), json_text.load

    def held_load(data):
        if b"large" in data:
            reading.set()
            assert answered.wait(30)
        return load(data)

    async def post(app, body):
        inbox, outbox = asyncio.Queue(), asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        await app(scope | {"headers": [(b"content-type", b"application/json")]}, inbox.get, outbox.put)
        return (await outbox.get())["status"]

    async def main():
        app = create_app([tiny_server.endpoint_file], None, None)
        async with app.router.lifespan_context(app):
            large = asyncio.create_task(post(app, ONE_TOKEN | {"metadata": {"large": "a" * 2**20}}))
            await asyncio.to_thread(reading.wait, 30)
            small = await post(app, ONE_TOKEN)
            answered.set()
            return small, await large

    monkeypatch.setattr(json_text, "load", held_load)
    assert asyncio.run(main()) == (200, 200)
