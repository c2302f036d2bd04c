"""Several deployments of one name behind a gateway. Each is a scripted replica that answers with its own label."""

import contextlib
import secrets
import threading

import pytest
from starlette.testclient import TestClient

from tests.support import wait_until
from tprank.errors import ServerUnavailable
from tprank.gateway import deployments
from tprank.gateway.server import create_app
from tprank.protocol import wire
from tprank.protocol.address import Address
from tprank.protocol.endpoint import Endpoint, Replica
from tprank.protocol.listener import Listener
from tprank.version import __version__


class Deployment:
    def __init__(self, path, **info):
        self.path, self.is_awake, self.fails, self.requests = path, True, False, 0
        self.info = {"served_model_name": "m", "fingerprint": "base", "weights": "float32", "draining": False}
        self.info |= {"version": __version__} | info
        self.info |= {"deployment": secrets.token_hex(8), "max_context": 64, "kv_cache_tokens": 64}
        self._listener, self._done = Listener(Address("127.0.0.1"), None), threading.Event()
        replica = Replica(address=str(self._listener.address), state="ready")
        Endpoint(deployment=self.info["deployment"], replicas=[replica]).write(path)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        while not self._done.wait(0.002):
            for peer, request_id, data in self._listener.receive(0.05) if self.is_awake else ():
                self._listener.send(peer, request_id, self._reply(wire.unpack_request(data)["op"]))
        self._listener.close()

    def _reply(self, operation):
        if operation != "generate":
            return {"type": "result", **self.info}
        self.requests += 1
        if self.fails or self.info["draining"]:
            return wire.error_body(ServerUnavailable("not now"))
        chunk = {"index": 0, "text": f"from {self.path.stem}", "token_ids": [1], "finish_reason": "stop"}
        usage = dict.fromkeys(["prompt_tokens", "completion_tokens", "cached_tokens", "seed"], 1)
        return {"type": "result", "chunks": [chunk], **usage}

    def stop(self):
        if not self._done.is_set():
            self._done.set()
            self._thread.join()
            self.path.unlink(missing_ok=True)


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(label, **info):
            deployment = Deployment(tmp_path / f"{label}.json", **info)
            cleanup.callback(deployment.stop)
            return deployment

        yield start


@pytest.fixture
def http(tmp_path):
    with TestClient(create_app([tmp_path / "first.json", tmp_path / "second.json"], None, None)) as http:
        yield http


def answer(http, model="m", **fields):
    """Who answered, or the error's code or status."""
    response = http.post("/v1/completions", json={"model": model, "prompt": "a"} | fields)
    if response.status_code != 200:
        return response.json()["error"]["code"] or response.status_code
    return response.text.partition("from ")[2].partition('"')[0]


def names(http):
    return [card["id"] for card in http.get("/v1/models").json()["data"]]


@pytest.mark.parametrize("difference", [{"fingerprint": "tuned"}, {"weights": "int4"}])
def test_one_name_for_two_sets_of_weights_is_refused_until_one_is_renamed(start, http, difference):
    start("first")
    second = start("second", **difference)
    assert (answer(http), names(http)) == ("model_name_conflict", ["m"])
    second.stop()
    start("second", served_model_name="tuned", **difference)
    assert (answer(http, "tuned"), answer(http), names(http)) == ("second", "first", ["m", "tuned"])


def test_a_server_of_an_earlier_release_is_named_and_passed_over(start, http):
    with TestClient(create_app([start("first", version="0.1.0").path], None, None)) as alone:
        refusal = alone.post("/v1/completions", json={"model": "m", "prompt": "a"})
    assert (refusal.status_code, "the server runs tprank 0.1.0" in refusal.text) == (503, True)
    start("second", version="0.10.0")
    assert wait_until(lambda: answer(http) == "second")


def test_a_name_does_not_pass_to_other_weights_when_its_deployment_stops(start, http):
    first = start("first")
    assert answer(http) == "first"
    first.stop()
    start("second", fingerprint="tuned")
    assert answer(http) == "model_name_conflict"


def test_a_rival_that_was_silent_at_first_does_not_take_the_name_over(start, http, monkeypatch):
    monkeypatch.setattr(deployments, "_OTHERS_SECONDS", 0.5)
    first = start("first", fingerprint="tuned")
    first.is_awake = False
    start("second")
    assert wait_until(lambda: answer(http) == "second")
    first.is_awake = True
    assert wait_until(lambda: (found := answer(http)) != "second" and found) == "model_name_conflict"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "leave", [Deployment.stop, lambda first: first.info.update(draining=True)], ids=["stop", "drain"]
)
def test_the_very_next_request_goes_to_the_twin(start, http, leave, stream):
    first, second = start("first"), start("second")
    assert (answer(http), names(http)) == ("first", ["m"])
    leave(first)
    assert [answer(http, stream=stream) for _ in range(2)] == ["second"] * 2
    leave(second)
    assert answer(http, stream=stream) == 503


def test_a_request_that_fails_on_a_live_deployment_is_not_passed_on(start, http):
    first, second = start("first"), start("second")
    first.fails = True
    assert (answer(http), first.requests, second.requests) == (503, 1, 0)


@pytest.mark.parametrize(("successor", "expected"), [("m", "first"), ("another", "model_not_found")])
def test_a_successor_answers_only_under_its_own_name(start, http, successor, expected):
    first = start("first")
    start("second", served_model_name="embedder")
    assert answer(http) == "first"
    first.stop()
    start("first", served_model_name=successor, fingerprint="new")
    assert answer(http) == expected


def test_endpoint_files_of_one_name_get_labels_that_differ(tmp_path):
    targets = [tmp_path / "a/endpoint.json", tmp_path / "b/endpoint.json", tmp_path / "chat.json"]
    labels = [connector.label for connector in deployments.Deployments(targets, None).connectors]
    assert labels == [str(targets[0]), str(targets[1]), "chat"]
