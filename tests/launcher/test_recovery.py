"""Streams outlive whatever happens to the ranks, and end with the bits of an undisturbed run."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tprank
from tests.launcher.harness import STREAMS, Streams, kill, rank_pid, serving, undisturbed, wait_gone
from tests.models import vision
from tests.pictures import make_vision_model, noise
from tests.support import Wire, wait_until

STALL_SECONDS = 3


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    options = ["-n", 2, "--restarts", 20, "--stall-timeout", STALL_SECONDS]
    with serving(tmp_path_factory.mktemp("recovery"), tiny_model, *options) as server:
        server.expected = undisturbed(server.wait_ready().client)
        yield server


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        (1, signal.SIGKILL, r"rank 1 on \S+: killed by signal 9"),
        (0, signal.SIGKILL, r"rank 0 on \S+: killed by signal 9"),
        (1, signal.SIGSTOP, r"rank 1 on \S+: stopped by a signal"),
        (0, signal.SIGSTOP, r"rank 0 on \S+: stopped by a signal"),
        ("mpirun", signal.SIGKILL, "mpirun was killed by signal 9"),
        ("host", signal.SIGSTOP, "rank 0 has been silent"),
    ],
    ids=["kill-1", "kill-0", "stop-1", "stop-0", "kill-mpirun", "freeze-host"],
)
def test_streams_survive(server, victim, number, cause):
    endpoint, logged, (_, *job) = server.endpoint(), len(server.log), server.family()
    [mpirun] = psutil.Process(server.process.pid).children()
    pids = {"mpirun": [mpirun.pid], "host": job}.get(victim) or [rank_pid(server.client, victim)]
    streams = Streams(server.client)
    for pid in pids:
        os.kill(pid, number)
    wait_until(lambda: server.states() == ["restarting"])
    assert streams.finish() == server.expected
    assert server.client.stats()["requests_done"] == STREAMS  # all were in flight, and the new ranks finished them
    assert re.findall("failed: (.*)", server.log[logged:]) == re.findall(f"({cause}.*)", server.log[logged:]) != []
    endpoint["replicas"][0]["restarts"] += 1
    assert server.endpoint() == endpoint
    wait_gone(job)


def test_calls_of_every_kind_survive_and_a_new_client_waits_for_the_restart(server):
    calls = [
        lambda client: client.generate("a", n=3, seed=1, temperature=1, max_tokens=900, ignore_eos=True).choices,
        lambda client: client.generate("b", num_beams=2, min_tokens=600, max_tokens=600).choices,
        lambda client: client.generate("c", seed=2, temperature=1, presence_penalty=1, min_tokens=900, max_tokens=900),
    ]
    victim = rank_pid(server.client, 1)
    with ThreadPoolExecutor(len(calls)) as pool, tprank.Client(server.endpoint_file) as newcomer:
        expected = list(pool.map(lambda call: call(server.client), calls))
        generated = server.client.stats()["tokens_generated"]
        futures = [pool.submit(call, server.client) for call in calls]
        wait_until(lambda: server.client.stats()["tokens_generated"] > generated + 1000)
        kill(victim)
        wait_until(lambda: server.states() == ["restarting"])
        assert newcomer.tokenize("ab") == server.client.tokenize("ab")
        assert [future.result() for future in futures] == expected


def test_a_call_hears_of_its_first_token_at_once_so_that_quick_crashes_are_not_held_against_it(server):
    with Wire(server.endpoint_file) as wire:
        wire.send({"op": "generate", "prompt": "a", "max_tokens": 2, "ignore_eos": True})
        _, first = wire.receive(kinds=("progress", "result"))
    assert (first["type"], len(first["chunks"][0]["token_ids"])) == ("progress", 1)


def test_a_deployment_that_is_suspended_as_a_whole_is_not_restarted(server):
    ranks, family = server.client.info()["ranks"], list(map(psutil.Process, server.family()))
    for process in family:
        process.suspend()
    time.sleep(STALL_SECONDS + 5)  # past every limit
    for process in family:
        process.resume()
    assert undisturbed(server.client) == server.expected
    assert server.client.info()["ranks"] == ranks


def test_ctrl_c_drains(server):
    server.stop_by(lambda: server.process.send_signal(signal.SIGINT), server.expected)


def test_a_hybrids_stream_about_an_image_survives(tmp_path):
    make_vision_model(tmp_path / "model", **vision.MODELS["qwen3_5"])
    question = {"prompt": ("What is this?", noise(0)), "temperature": 1, "seed": 3, "logprobs": 0}
    question |= {"max_tokens": 400, "ignore_eos": True}
    with serving(tmp_path, tmp_path / "model", "-n", 2) as server:
        client = server.wait_ready().client
        expected, victim = client.generate(**question), rank_pid(client, 1)
        first = next(stream := client.stream(**question))
        kill(victim)
        assert [value for chunk in (first, *stream) for value in chunk.logprobs] == expected.logprobs
        assert client.stats()["requests_done"] == 1  # of the new ranks
