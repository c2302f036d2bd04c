"""However a request ends badly, its client gets an error in OpenAI's shape."""

import asyncio
import json

import pytest

from tprank.errors import RequestTimeout
from tprank.gateway.dispatch import STREAM_HEADERS, body_message
from tprank.gateway.guard import Guard


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize(("status", "message"), [(500, "failed on this request (KeyError)"), (503, "server stopped")])
def test_a_fault_or_a_stop_is_the_status_or_the_last_event(is_streaming, status, message):
    deadlines, sent = set(), asyncio.Queue()

    async def app(scope, receive, send):
        if is_streaming:
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        if status == 500:
            raise KeyError("a prompt")
        (deadline,) = deadlines
        deadline.reschedule(0)
        await asyncio.sleep(30)

    asyncio.run(Guard(app, None, deadlines)({"type": "http", "path": "/", "headers": []}, None, sent.put))
    start, body = sent.get_nowait(), sent.get_nowait()["body"]
    assert (start["status"], body.startswith(b"data: ")) == (200 if is_streaming else status, is_streaming)
    assert message in json.loads(body.removeprefix(b"data: "))["error"]["message"]
    assert (deadlines, sent.empty()) == (set(), True)


def test_the_error_that_ends_a_response_has_the_next_sequence_number():
    sent = asyncio.Queue()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        for number in range(3):
            await send(body_message(b'data: {"sequence_number": %d}\n\n' % number, more=True))
        raise RequestTimeout("too late")

    asyncio.run(Guard(app, None, set())({"type": "http", "path": "/v1/responses", "headers": []}, None, sent.put))
    _, *bodies = (sent.get_nowait().get("body") for _ in range(sent.qsize()))
    events = [json.loads(body.partition(b"data: ")[2]) for body in bodies]
    assert ([event["sequence_number"] for event in events], events[-1]["type"]) == ([0, 1, 2, 3], "error")
