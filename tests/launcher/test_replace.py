"""--replace: a deployment takes over a name under load, and no request is lost or answered by two models."""

import asyncio
import contextlib
import json
import re
import shutil
import ssl
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import openai
import psutil
import pytest

import tprank
from tests.gateway.test_http import fetch
from tests.gateway.test_users import make_certificate
from tests.launcher.harness import wait_gone
from tests.rotation import WHOLE_PRODUCT
from tests.support import ANY_PORT, MPIRUN, TPRANK, background, is_gone, wait_until
from tests.tiny import make_checkpoint
from tprank.batch_job.feeder import JobSession
from tprank.client.calls import Cohort
from tprank.client.session import Session
from tprank.gateway.user_store import UserStore
from tprank.openai_api.routes import POSTS
from tprank.openai_api.upstream import ServedModel, Upstream

SWAPS = 20 if WHOLE_PRODUCT else 2
PLAIN = {"max_tokens": 40, "ignore_eos": True}
PROMPTS = [f"story {number}" for number in range(150)]  # more than a list sends at once


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_model):
    other = make_checkpoint(tmp_path_factory.mktemp("other"), "llama", seed=1, max_position_embeddings=8192)
    return tiny_model, other


@pytest.fixture
def start(state_dir):
    """Starts a deployment named lab. At the end all have stopped, and have left no process behind."""
    processes = set()
    with contextlib.ExitStack() as cleanup:

        def start(model, **options):
            options = {"ranks": 1, "threads": 1, "kv_cache_tokens": 16384, "quiet": True, "replace": True} | options
            server = cleanup.enter_context(tprank.serve(model, name="lab", **options))
            processes.update(child.pid for child in psutil.Process(server.pid).children(recursive=True))
            return server

        yield start
    wait_gone(processes, 30)


def ways_to_ask(client, apis):
    """Each gives a whole answer's text, and the model's name if the answer has one."""

    def http(api, stream, prompts, **extra):
        options = {"max_tokens": 40, "stream": stream, "extra_body": {"ignore_eos": True}, **extra}
        reply = api.completions.create(model=apis.first_name, prompt=prompts, **options)
        events = list(reply) if stream else [reply]
        choices = sorted((choice for event in events for choice in event.choices), key=lambda choice: choice.index)
        return "".join(choice.text for choice in choices), *{event.model for event in events}

    def fresh():
        with tprank.Client("lab") as own:
            return (own.generate("a", **PLAIN).text,)

    return {
        "whole": lambda: (client.generate("a", **PLAIN).text,),
        "stream": lambda: ("".join(chunk.text for chunk in client.stream("a", **PLAIN | {"max_tokens": 300})),),
        "list": lambda: ("".join(each.text for each in client.generate(PROMPTS, max_tokens=3)),),
        "info": lambda: (client.info()["fingerprint"],),
        "new client": fresh,
        "HTTP": partial(http, apis.own, False, "a"),
        "HTTP stream": partial(http, apis.own, True, PROMPTS[:3], logprobs=1),
        "another gateway": partial(http, apis.other, True, "a"),
    }


def test_swaps_under_load_lose_and_mix_nothing(start, models, state_dir, tmp_path):
    server, log = start(models[0], http=ANY_PORT, users=True), tmp_path / "gateway.log"
    key, stop, answers = UserStore(state_dir / "users").add("ann"), threading.Event(), {}
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(background([*TPRANK, "gateway", "--connect", "lab", "--http", ANY_PORT], log))
        other_url = wait_until(lambda: re.search(r"http://\S+/v1", log.read_text()))[0]
        own, other = (
            cleanup.enter_context(openai.OpenAI(base_url=url, api_key=own_key, max_retries=0))
            for url, own_key in [(server.base_url, key), (other_url, server.api_key)]
        )
        apis = SimpleNamespace(own=own, other=other, first_name=str(models[0]))
        ways = ways_to_ask(cleanup.enter_context(tprank.Client("lab", timeout=120)), apis)

        def keep_asking(name):
            seen = answers[name] = Counter()
            while not stop.wait(0.02):
                seen[ways[name]()] += 1

        expected = [{name: ask() for name, ask in ways.items()}]
        pool = cleanup.enter_context(ThreadPoolExecutor(len(ways)))
        cleanup.callback(stop.set)
        askers = [pool.submit(keep_asking, name) for name in ways]
        for swap in range(1, SWAPS + 1):
            options = {"http": ANY_PORT, "users": True} if swap % 2 else {"replicas": 2 if swap % 4 else 1}
            earlier, server = server, start(models[swap % 2], **options)
            assert (server.base_url, server.api_key) == (earlier.base_url, earlier.api_key)
            expected.append({name: ask() for name, ask in ways.items()})  # each is the successor's at once
            assert all(expected[-1][name][0] != expected[-2][name][0] for name in ways)
            assert expected[-1] == expected[swap % 2]
            wait_gone([earlier.pid], 60)
        stop.set()
        for asker in askers:
            asker.result()
    for name, seen in answers.items():
        assert seen.keys() == {expected[0][name], expected[1][name]}, name
    asked = 2 * len(expected) + answers["HTTP"].total() + answers["HTTP stream"].total()
    usage = UserStore(state_dir / "users").usage
    wait_until(lambda: sum(counts.requests for counts in usage()["ann"].values()) == asked)
    print(f"{SWAPS} swaps under {sum(seen.total() for seen in answers.values())} requests")


@pytest.mark.parametrize(
    ("path", "given"),
    [("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]})],
)
def test_a_stream_that_is_read_late_needs_its_deployment_no_more(tiny_server, monkeypatch, path, given):
    kind, handler = POSTS[path]
    body = kind.model_validate(given | PLAIN | {"max_tokens": 300, "n": 2, "logprobs": 2, "stream": True})

    async def finish_reasons():
        async with tprank.AsyncClient(tiny_server.endpoint_file) as client:
            events = await handler(Upstream(client, ServedModel(await client.info()), own_pieces={}), body)
            first = await anext(events)
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
            monkeypatch.delattr(tprank.AsyncClient, "pieces")
            return [event["choices"][0]["finish_reason"] for event in [first, *[each async for each in events]]]

    assert asyncio.run(finish_reasons()).count("length") == 2


def test_a_replaced_deployment_is_not_idle_while_an_answer_asks_its_tokenizer(start, models):
    server = start(models[0])
    with contextlib.closing(Session("lab", 60)) as session, ThreadPoolExecutor(1) as pool:
        session.cohort = Cohort()
        expected, successor = session.pieces([40]).result(), pool.submit(start, models[1])
        until = None
        while until is None or time.monotonic() < until:
            assert session.pieces([40]).result() == expected
            until = until or (time.monotonic() + 3 if successor.done() else None)  # beyond an idle one's lingering
            time.sleep(0.05)
        assert successor.result().pid != server.pid
        wait_gone([server.pid])


def test_a_start_that_fails_leaves_the_old_one_serving(start, models, tmp_path):
    certificate, key = make_certificate(tmp_path)
    server = start(models[0], http=ANY_PORT, users=True, api_key="chosen", tls_cert=certificate, tls_key=key)
    broken = shutil.copytree(models[1], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut")
    endpoint = server.endpoint_file.read_text()
    for cause, model, options in [("cut short", broken, {}), ("has --users", models[1], {"http": ANY_PORT})]:
        with pytest.raises(tprank.StartupError, match=cause):
            start(model, **options)
    shutil.copy(make_certificate(tmp_path / "renewed")[1], key)  # half of a renewal
    with pytest.raises(tprank.StartupError, match="mismatch"):
        start(models[1])
    http = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=certificate))
    with openai.OpenAI(base_url=server.base_url, api_key="chosen", http_client=http, max_retries=0) as api:
        assert (server.endpoint_file.read_text(), api.models.list().data[0].id) == (endpoint, str(models[0]))


@pytest.mark.skipif(not WHOLE_PRODUCT, reason="it takes long, and runs with --all")
def test_a_bare_rank_takes_over_and_an_open_answer_outlasts_the_drain_timeout(start, models, tmp_path):
    server, log = start(models[0], http=ANY_PORT, api_key="chosen", drain_timeout=0), tmp_path / "bare.log"
    bare = [MPIRUN, "-n", 1, *TPRANK, "serve", models[1], "--name", "lab", "--replace", "--threads", 1]
    with server.client() as client, background([*bare, "--kv-cache-tokens", 4096], log) as job:
        long = client.stream("a", n=32, temperature=1, max_tokens=8000, ignore_eos=True)
        next(long)
        wait_until(lambda: "ready in" in log.read_text(), 60)
        assert client.info()["model"] == str(models[1])
        status, text = fetch(server.base_url, "chosen", "/v1/completions", {"model": str(models[0]), "prompt": "a"})
        assert (status, json.loads(text)["model"]) == (200, str(models[1]))
        until = time.monotonic() + 3  # beyond the time for which an idle one lingers
        while time.monotonic() < until:
            next(long)
        assert not is_gone(server.pid)
        long.close()
        wait_gone([server.pid])
        start(models[0])
        assert job.wait(30) == 0, log.read_text()


def test_a_batch_job_follows_to_the_same_weights_and_never_to_others(start, models, tmp_path):
    rows, out, log = tmp_path / "in.txt", tmp_path / "out.jsonl", tmp_path / "batch.log"
    rows.write_text("".join(f"story {number}\n" for number in range(100_000)))

    def lines():
        return out.read_bytes().splitlines() if out.exists() else []  # a write under way may end inside a character

    first = start(models[0])
    with background([*TPRANK, "batch", rows, out, "--connect", "lab", "--raw", "--max-tokens", 30], log) as job:
        wait_until(lines)
        with start(models[0]).client() as client:
            wait_gone([first.pid], 30)
            done = len(lines())
            wait_until(lambda: len(lines()) > done)
            start(models[1])
            assert job.wait(60) == 75
            assert "which a job never moves to" in log.read_text()
            assert client.stats()["requests_done"] == 0
    assert not any("error" in json.loads(line) and json.loads(line)["error"] for line in lines())
    assert len({json.loads(line)["id"] for line in lines()}) == len(lines())


def test_a_batch_job_that_follows_gains_no_adapter(tmp_path):
    """Lines that name the new one have been answered by the base model so far."""
    session, served = JobSession(tmp_path / "lab.json", None), {"deployment": "a", "model": "m", "adapters": {"x": "1"}}

    def ask(_):
        (reply := Future()).set_result(dict(served))
        return reply

    session.ask = ask
    session.greet()
    served |= {"deployment": "b", "adapters": {"x": "1", "y": "2"}}
    session.follow()
    assert (session.deployment, session._model.adapters) == ("b", {"x": "1"})
