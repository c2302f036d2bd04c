"""The programs under docs/examples run, and get the client's own answers."""

import ast
import json
import os
import queue
import re
import runpy
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import ROOT, background, is_idle, wait_until

EXAMPLES = ROOT / "docs/examples"


@pytest.fixture
def environment(tiny_server):
    return os.environ | {"TPRANK_CONNECT": str(tiny_server.endpoint_file)}


def printed(name, *arguments, env):
    return (
        subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], env=env, timeout=60)
        .decode()
        .split("\n")[:-1]
    )


def test_flask_under_preloaded_gunicorn(environment, client, tmp_path):
    def post(route, **body):
        request = urllib.request.Request(url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.read().decode()

    command = [sys.executable, "-m", "gunicorn", "--chdir", EXAMPLES, "--preload", "--workers", 3, "--threads", 4]
    with background([*command, "--bind", "127.0.0.1:0", "flask_app:app"], log := tmp_path / "log", env=environment):
        url = wait_until(lambda: re.search(r"http://[\d.:]+", log.read_text()))[0]
        prompts = [f"story {number}" for number in range(48)]
        expected = [answer.text for answer in client.generate(prompts, max_tokens=30)]
        with ThreadPoolExecutor(12) as pool:
            assert (
                list(pool.map(lambda one: json.loads(post("/generate", prompt=one, max_tokens=30))["text"], prompts))
                == expected
            )
            assert list(pool.map(lambda one: post("/stream", prompt=one, max_tokens=30), prompts)) == expected
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post("/stream", prompt="a", temperature=-1)
        post("/generate", prompt=(secret := "a visitor's own words " * 4), max_tokens=1)
        callers = (client, client.for_caller("127.0.0.1"))
        assert [bool(one.generate(secret, max_tokens=1).cached_tokens) for one in callers] == [False, True]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_process_pool(environment, client, method):
    answers = dict(line.split(": ", 1) for line in printed("process_pool.py", method, env=environment)[1:])
    assert len(answers) == 8
    for country, text in answers.items():
        assert ast.literal_eval(text) == client.generate(f"The capital of {country} is", max_tokens=8).text


def test_the_asyncio_streams(environment, client):
    lines = [line.split(" ", 1) for line in printed("async_streams.py", env=environment)]
    for number, question in enumerate(runpy.run_path(EXAMPLES / "async_streams.py")["QUESTIONS"]):
        text = "".join(ast.literal_eval(piece) for own, piece in lines if own == str(number))
        assert text == client.chat([{"role": "user", "content": question}], max_tokens=24).text


class TritonRequest:
    """Stands in for a request of Triton's, and for its response sender."""

    def __init__(self, prompt, **params):
        self.input = SimpleNamespace(as_numpy=lambda: np.array([prompt], dtype=object))
        self.parameters, self.cancelled, self.sent = lambda: json.dumps(params), False, queue.Queue()

    def get_response_sender(self):
        return SimpleNamespace(
            is_cancelled=lambda: self.cancelled, send=lambda one, flags=0: self.sent.put((one, flags))
        )

    def outcome(self):
        """The text, and the code of the error if there was one."""
        text = b""
        while not (entry := self.sent.get(timeout=60))[1]:
            text += entry[0]["text_output"]
        return text.decode(), entry[0]


def test_the_triton_model_against_a_stand_in(tiny_server, client, monkeypatch):
    """tests/triton_server.py runs it on Triton itself."""
    codes = {name: name for name in ("INVALID_ARG", "CANCELLED")}
    utilities = SimpleNamespace(
        Tensor=lambda name, values: (name, values.item()),
        InferenceResponse=lambda tensors=(), error=None: error or dict(tensors),
        TritonError=type("TritonError", (), {"__new__": lambda _, message, code: code, **codes}),
        get_input_tensor_by_name=lambda request, name: request.input,
        TRITONSERVER_RESPONSE_COMPLETE_FINAL=1,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", utilities)
    model = runpy.run_path(EXAMPLES / "triton/tprank_llm/1/model.py")["TritonPythonModel"]()
    model.initialize(
        {"model_config": json.dumps({"parameters": {"target": {"string_value": str(tiny_server.endpoint_file)}}})}
    )
    good, endless = TritonRequest(b"a", max_tokens=40), TritonRequest(b"b", max_tokens=8000, min_tokens=8000)
    bad = [TritonRequest(b"\xff"), TritonRequest(b"a", images="a.png"), TritonRequest(b"a", top_p=2)]
    model.execute([good, endless, *bad])
    assert good.outcome() == (client.generate("a", max_tokens=40).text, None)
    assert [request.outcome() for request in bad] == [("", "INVALID_ARG")] * 3
    endless.cancelled = True
    assert endless.outcome()[1] == "CANCELLED"
    wait_until(lambda: is_idle(client))
    for params, is_shared in (({}, False), ({"cache_salt": "ours"}, True)):
        before = client.stats()["tokens_from_cache"]
        for _ in range(2):
            model.execute([request := TritonRequest(b"long enough to cache " * 4, max_tokens=1, **params)])
            assert request.outcome()[1] is None
        assert (client.stats()["tokens_from_cache"] > before) == is_shared
    model.finalize()
