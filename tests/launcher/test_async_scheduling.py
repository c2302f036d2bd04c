"""A server with two steps in flight answers as one with a single step does, whatever befalls its requests."""

import pytest

from tests.launcher.harness import Streams, kill, rank_pid, serving, undisturbed
from tests.support import wait_until

SAMPLED = {"prompt": "a story", "temperature": 1.0, "seed": 5, "max_tokens": 60, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    """Its cache holds only a few of the eight streams."""
    options = "-n", 2, "--async-scheduling", "on", "--kv-cache-tokens", 1024
    with serving(tmp_path_factory.mktemp("async"), tiny_model, *options) as server:
        assert server.wait_ready().client.info()["async_scheduling"]
        yield server


def answers(client, **params):
    choices = client.generate(**SAMPLED | params).choices
    return [(choice.text, choice.token_ids, choice.logprobs, choice.finish_reason) for choice in choices]


@pytest.mark.parametrize(
    "params",
    [
        {"top_p": 0.8, "n": 3},
        {"repetition_penalty": 1.3},
        {"regex": "[a-f]{9}", "ignore_eos": False},
        {"num_beams": 3, "temperature": 0},
    ],
    ids=str,
)
def test_a_request_has_its_bits_beside_streams_in_flight(server, client, params):
    streams = Streams(server.client, 100)
    assert answers(server.client, **params) == answers(client, **params)
    assert streams.finish() == undisturbed(client, 100)


def test_a_stop_string_ends_the_answer_where_it_stands(server, client):
    ((text, *_),) = answers(client)
    stopped = answers(server.client, stop=[text[20:23]])
    assert stopped == answers(client, stop=[text[20:23]])
    assert (stopped[0][0], stopped[0][-1]) == (text[: text.index(text[20:23])], "stop")


def test_a_cancel_gives_the_cache_back(server):
    before = server.client.stats()["requests_cancelled"]
    with server.client.stream(**SAMPLED | {"max_tokens": 1000}) as stream:
        next(stream)
    assert wait_until(lambda: server.client.stats()["requests_cancelled"] == before + 1)
    assert server.client.stats()["kv_tokens_used"] == 0


def test_streams_keep_their_bits_through_preemptions_and_a_dead_rank(server, client):
    victim, streams = rank_pid(server.client, 1), Streams(server.client)
    kill(victim)
    assert streams.finish() == undisturbed(client)
    assert rank_pid(server.client, 1) != victim
    assert server.client.stats()["preemptions"] > 0
