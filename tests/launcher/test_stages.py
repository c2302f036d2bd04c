"""A pipeline as users run it: under mixed load, through a long step, and resuming on a smaller cache."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tprank
from tests.launcher.harness import Streams, rank_pid, serving, undisturbed
from tests.service.workload import mixed_calls, run_call
from tests.support import Wire, is_idle, wait_until
from tests.tiny import make_checkpoint
from tprank.client.encoding import generation
from tprank.client.routes import Call
from tprank.launcher.plan import plan
from tprank.launcher.roll_call import RollCall, without
from tprank.protocol import wire
from tprank.settings import Settings

CHAT = {"messages": [{"role": "user", "content": "Go on."}], "seed": 3, "temperature": 1, "logit_bias": {"1": -100}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    options = ["--stages", 2, "-n", 3, "--kv-cache-tokens", 512, "--stall-timeout", 3]
    with serving(tmp_path_factory.mktemp("stages"), tiny_model, *options) as server:
        yield server.wait_ready()


def test_mixed_calls_with_cancels_have_their_solo_bits(server, client):
    calls = mixed_calls(36)

    def call(each):
        with server.client.stream("a", max_tokens=400, ignore_eos=True) as abandoned:
            next(abandoned)
        return run_call(server.client, each)

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(call, calls)) == [run_call(client, each) for each in calls]
    wait_until(lambda: is_idle(server.client))
    stats = server.client.stats()
    assert (
        min(stats["preemptions"], stats["requests_cancelled"], *(rank["compute_seconds"] for rank in stats["ranks"]))
        > 0
    )
    assert stats["bytes_between_hosts"] == 0


def test_a_request_keeps_the_limits_of_the_replica_that_first_had_it(server):
    with Wire(server.endpoint_file) as replica:
        assert replica.ask({"op": "hello"})["kv_cache_tokens"] == 512
        smaller = replica.ask({"op": "generate", **CHAT, "first_cache_tokens": 256})
        assert smaller["prompt_tokens"] + smaller["completion_tokens"] == 256

        long = {"op": "generate", "prompt": "a", "max_tokens": 2000, "stop": ["e"], "seed": 1, "temperature": 1}
        assert "don't fit the KV cache" in replica.ask(long)["message"]
        assert replica.ask(long | {"first_cache_tokens": 4096})["chunks"][-1]["finish_reason"] == "stop"
        for resume in ([], [[5] * 600]):
            outgrown = replica.ask({"op": "generate", **CHAT, "first_cache_tokens": 4096, "resume": resume})
            assert "up to 4,096 tokens, and has outgrown the KV cache of 512" in outgrown["message"]


def test_the_client_names_the_first_cache_only_to_a_replica_with_another():
    call = Call(generation({"prompt": "a"}, {}, None), print)
    sent = [wire.unpack_reply(call.data(size)).get("first_cache_tokens") for size in (4096, 4096, 512, 4096)]
    assert sent == [None, None, 4096, None]


def test_a_stopped_stage_is_noticed(server):
    expected, victim = undisturbed(server.client, 200), rank_pid(server.client, 2)
    streams = Streams(server.client, 200)
    os.kill(victim, signal.SIGSTOP)
    assert streams.finish() == expected
    assert "rank 2 on" in server.log


def test_a_slow_stage_is_not_taken_for_a_stuck_one(tmp_path):
    """The last stage runs only now and then, so that its one step takes longer than the others may stand still."""
    sizes = {"hidden_size": 288, "intermediate_size": 1024, "num_hidden_layers": 32, "max_position_embeddings": 4096}
    options = {
        "stages": 2,
        "balance": "1,15",
        "threads": 1,
        "max_batch_tokens": 8192,
        "stall_timeout": 3,
        "restarts": 0,
        "no_prefix_cache": True,
    }
    with tprank.serve(make_checkpoint(tmp_path, "llama", **sizes), quiet=True, **options) as server:
        client = server.client()
        # A first write to the KV cache commits all layers' pages in one call, which these slices would make a stall.
        expected = client.generate([5] * 1536, max_tokens=1, temperature=0).token_ids
        with ThreadPoolExecutor(1) as pool:
            slow = rank_pid(client, 1)
            answer = pool.submit(client.generate, [5] * 1536, max_tokens=1, temperature=0)
            for _ in range(8):
                os.kill(slow, signal.SIGSTOP)
                time.sleep(1)
                os.kill(slow, signal.SIGCONT)
                time.sleep(0.04)
            assert not answer.done()
            assert answer.result().token_ids == expected


def test_a_roll_call_names_the_hosts_that_fail_or_keep_silent(tmp_path, monkeypatch):
    mpirun = tmp_path / "mpirun"
    mpirun.write_text('#!/bin/sh\ncase "$*" in *refusing*) exit 255 ;; *silent*) sleep 60 ;; esac\n')
    mpirun.chmod(0o700)
    monkeypatch.setenv("TPRANK_MPIRUN", str(mpirun))
    (tmp_path / "hosts").write_text("refusing:1\ngood:2\nsilent:1\n")
    settings = Settings.from_options("model", hostfile=tmp_path / "hosts", stages=3, balance=[1, 2, 3, 4])
    [launch] = plan(settings)
    absent = wait_until(RollCall(launch, 2).absent)
    assert absent == ["refusing", "silent"]
    smaller, fewer = without(absent, launch, settings)
    assert (smaller.hosts, smaller.host, fewer.stages, fewer.balance) == (["good", "good"], "good", 2, "2,3")
