"""The clients' methods, on the tiny model."""

import asyncio
import gc
import inspect
import multiprocessing
import pickle
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import tprank
from tests.support import ENDLESS, bits, is_idle, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = {"max_tokens": 40, "temperature": 1.0, "seed": 5, "logprobs": 2}
HEAVY = ENDLESS | {"n": 32}


def test_importing_loads_neither_torch_nor_mpi():
    program = "import sys, tprank, tprank.cli; print({'torch', 'mpi4py', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_stream_joins_to_the_completion(client):
    whole = client.generate("abc", n=3, **SAMPLED)
    chunks = list(client.stream("abc", n=3, **SAMPLED))
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        for name in ("token_ids", "logprobs", "top_logprobs"):
            assert [value for chunk in own for value in getattr(chunk, name)] == getattr(choice, name)
        assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert len({choice.text for choice in whole.choices}) == 3
    assert [chunk.completion_tokens for chunk in chunks[-2:]] == [None, whole.completion_tokens]
    assert "".join(chunk.text for chunk in client.stream_chat(HELLO, **SAMPLED)) == client.chat(HELLO, **SAMPLED).text


def test_the_reported_seed_repeats_an_answer(client):
    first, second = (client.generate("abc", max_tokens=20, temperature=1) for _ in range(2))
    assert first.seed != second.seed
    assert bits(client.generate("abc", max_tokens=20, temperature=1, seed=first.seed)) == bits(first)


def test_stops(client):
    free = client.generate("abc", max_tokens=60, temperature=1, seed=2, logit_bias=dict.fromkeys(range(258, 301), 6))
    stop = free.text[30:33]
    stopped = client.generate(
        "abc", max_tokens=60, temperature=1, seed=2, logit_bias=dict.fromkeys(range(258, 301), 6), stop=stop
    )
    assert (stopped.text, stopped.finish_reason) == (free.text[: free.text.index(stop)], "stop")

    eager = {"logit_bias": {1: 100}, "max_tokens": 9}
    assert bits(client.generate("abc", **eager)) == [tprank.Choice(0, "", [1], "stop")]
    assert client.generate("abc", min_tokens=4, **eager).token_ids[4:] == [1]
    assert bits(client.generate("abc", ignore_eos=True, **eager)) == [tprank.Choice(0, "", [1] * 9, "length")]


def test_a_stop_string_ends_a_beam(client):
    letters = {"logit_bias": dict.fromkeys(range(258, 301), 20), "max_tokens": 8, "num_beams": 3, "n": 3}
    stop = client.generate("abc", **letters).text[3:5]
    choices = client.generate("abc", stop=stop, length_penalty=0, **letters).choices
    assert choices[0].finish_reason == "stop"
    assert client.detokenize(choices[0].token_ids).startswith(choices[0].text + stop)
    assert not any(stop in choice.text for choice in choices)


def test_the_prefix_cache_is_reported_and_changes_nothing(client):
    prompt = [9, 8, 7, 6] * 16
    cold, warm = (client.generate(prompt, **SAMPLED) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 48)
    assert bits(cold) == bits(warm)
    assert client.score(prompt).logprobs[-4:] == client.score(prompt[:-4], prompt[-4:]).logprobs


def test_prompts_in_every_form(client):
    ids = client.tokenize("hello 🌤")
    assert client.detokenize(ids) == "hello 🌤"
    expected = bits(client.generate("hello 🌤", max_tokens=4))
    for prompt in (ids, tuple(ids), np.array(ids), torch.tensor(ids), list(np.array(ids))):
        assert bits(client.generate(prompt, max_tokens=np.int64(4))) == expected
    assert list(map(bits, client.generate(np.array([ids, ids]), max_tokens=4))) == [expected] * 2
    assert client.generate([]) == []
    assert len(client.chat([HELLO, HELLO], max_tokens=1)) == 2


def test_score(client):
    both = client.score("abc", [" de", " fg"])
    assert both == client.score(["abc", "abc"], [" de", " fg"]) == [client.score("abc", end) for end in (" de", " fg")]
    assert client.detokenize(both[0].token_ids) == " de"
    assert both[0].total == pytest.approx(sum(both[0].logprobs))
    assert client.score([5]).logprobs == []


@pytest.mark.parametrize("bad", ["", "\ud800"], ids=["found by the server", "found by the client"])
def test_a_list_raises_its_error_with_the_index_or_keeps_it_in_place(client, bad):
    with pytest.raises(tprank.InvalidRequest) as caught:
        client.generate(["a", bad, "b"], **ENDLESS)
    assert caught.value.index == 1
    wait_until(lambda: is_idle(client))
    results = client.generate(["a", bad, "b"], max_tokens=2, return_exceptions=True)
    assert [type(result) for result in results] == [tprank.Completion, tprank.InvalidRequest, tprank.Completion]
    copy = pickle.loads(pickle.dumps(results[1]))
    assert (type(copy), str(copy), copy.field, copy.index) == (tprank.InvalidRequest, str(results[1]), "prompt", 1)


@pytest.mark.parametrize("way", ["break", "close", "with", "timeout", "close the client"])
def test_leaving_cancels_the_request(tiny_server, client, way):
    before = client.stats()["requests_cancelled"]
    other = tiny_server.client()
    if way == "break":
        for _ in other.stream("a", **HEAVY):
            break
    elif way == "timeout":
        with pytest.raises(tprank.RequestTimeout):
            other.generate("a", timeout=0.5, **HEAVY)
    else:
        stream = other.stream("a", **HEAVY)
        next(stream)
        if way == "close":
            stream.close()
        elif way == "with":
            with stream:
                next(stream)
        else:
            other.close()
            with pytest.raises(tprank.ServerUnavailable, match="closed"):
                list(stream)
    wait_until(lambda: is_idle(client))
    assert client.stats()["requests_cancelled"] == before + 1
    assert other.generate("a", max_tokens=1).completion_tokens == 1


def test_fork_in_the_middle_of_a_stream(client):
    params = SAMPLED | {"max_tokens": 600, "ignore_eos": True}
    expected = client.generate("abc", **params).text
    stream = client.stream("abc", **params)
    text = next(stream).text

    def child():
        with pytest.raises(tprank.TprankError, match="fork"):
            next(stream)
        stream.close()
        assert client.generate("abc", **params).text == expected
        client.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    text += "".join(chunk.text for chunk in stream)
    process.join(100)
    assert (process.exitcode, text) == (0, expected)


def test_a_dropped_client_leaves_no_thread_but_its_stream_lives_on(tiny_server):
    gc.collect()
    before = set(threading.enumerate())
    stream = tiny_server.client().stream("a", max_tokens=50, ignore_eos=True)
    gc.collect()
    assert list(stream)[-1].completion_tokens == 50
    del stream
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_an_address_that_never_answers_gives_a_typed_error():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(tprank.ServerUnavailable, match="no answer"):
        tprank.Client(f"tcp://127.0.0.1:{silent.getsockname()[1]}", timeout=15).generate("a")


def test_wait_ready_gives_up_with_the_cause(state_dir):
    with pytest.raises(tprank.ServerUnavailable, match=r"after 0.5 s: .*does not exist"):
        tprank.Client("absent").wait_ready(0.5)


def test_the_async_client_has_the_same_methods_and_answers(tiny_server, client):
    def methods(kind):
        return {name: list(inspect.signature(f).parameters) for name, f in vars(kind).items() if name[0] != "_"}

    assert methods(tprank.AsyncClient) == methods(tprank.Client)

    async def main():
        async with tprank.AsyncClient(tiny_server.endpoint_file) as other:
            await other.wait_ready(30)
            expected = client.chat(HELLO, **SAMPLED)  # the blocking client works inside a running loop
            assert bits(await other.chat(HELLO, **SAMPLED)) == bits(expected)
            assert "".join([chunk.text async for chunk in other.stream_chat(HELLO, **SAMPLED)]) == expected.text
            assert await other.detokenize(await other.tokenize("ab")) == "ab"
            assert await other.info() == client.info()
            with pytest.raises(tprank.InvalidRequest):
                await other.generate("")

            before = (await other.stats())["requests_cancelled"]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(other.generate(["a", "b"], **HEAVY), 0.5)
            async for _ in other.stream("a", **HEAVY):
                break
            await asyncio.to_thread(wait_until, lambda: is_idle(client))
            assert client.stats()["requests_cancelled"] == before + 3

    asyncio.run(main())


def test_an_async_stream_outlives_a_cancelled_read_but_not_a_cancelled_reader(tiny_server, client):
    async def main():
        other = tprank.AsyncClient(tiny_server.endpoint_file)
        stream = other.stream("a", max_tokens=20, ignore_eos=True)
        read = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        read.cancel()
        assert len([token async for chunk in stream for token in chunk.token_ids]) == 20

        async def reader():
            async for _ in other.stream("a", **HEAVY):
                started.set()

        started, before = asyncio.Event(), client.stats()["requests_cancelled"]
        task = asyncio.create_task(reader())
        await started.wait()
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: client.stats()["requests_cancelled"] == before + 1)

    asyncio.run(main())
