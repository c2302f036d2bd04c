"""Two replicas of one rank: the client spreads its load, fails over, and gives up when the restarts have run out."""

import os
import shutil
import signal
import time

import psutil
import pytest

import tprank
from tests.launcher.harness import STREAMS, Streams, kill, rank_pid, serving, undisturbed, wait_gone
from tests.support import ENDLESS, is_idle, wait_until
from tests.tiny import make_checkpoint


def counts(client, name):
    return [replica[name] for replica in client.stats()["replicas"]]


def load(client):
    return [replica["running"] + replica["waiting"] for replica in client.stats()["replicas"]]


@pytest.fixture
def server(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, "--replicas", 2, "-n", 1, "--restarts", 1) as server:
        yield server.wait_ready()


def test_replicas_share_the_cores_and_the_load_and_one_stop_drains_both(server):
    client = server.client
    first, second = client.info()["ranks"]
    assert len(os.sched_getaffinity(0)) == 1 or not set(first["cores"]) & set(second["cores"])

    expected = undisturbed(client)
    assert counts(client, "requests_done") == [STREAMS // 2] * 2

    with client.stream("a", **ENDLESS) as busy:
        next(busy)
        free = load(client).index(0)
        for _ in range(4):
            with tprank.Client(server.endpoint_file) as other:  # it has to learn the load from the replicas
                other.generate("b", max_tokens=1)
        assert counts(client, "requests_done")[free] == STREAMS // 2 + 4
    wait_until(lambda: is_idle(client))

    stalled = psutil.Process(first["pid"])
    with client.stream("a", **ENDLESS), client.stream("b", **ENDLESS):
        stalled.suspend()
        time.sleep(3)  # long enough to be avoided, too short to be given up
        assert len(client.generate(["c"] * 4, max_tokens=1, timeout=10)) == 4
        stalled.resume()
    wait_until(lambda: is_idle(client))
    assert "failed" not in server.log

    server.stop_by(lambda: server.process.send_signal(signal.SIGUSR1), expected)


def test_streams_move_to_the_other_replica_until_no_restart_is_left(server):
    client = server.client
    expected = undisturbed(client)
    victim = rank_pid(client, 0, replica=0)
    streams = Streams(client)
    kill(victim)
    assert streams.finish() == expected
    assert counts(client, "requests_done")[-1] == STREAMS // 2 + STREAMS

    wait_until(lambda: len(client.info()["ranks"]) == 2, 120)
    assert undisturbed(client) == expected
    assert counts(client, "requests_done")[0] == STREAMS // 2  # the new replica takes its share

    kill(rank_pid(client, 0, replica=0))
    wait_until(lambda: server.states() == ["stopped", "ready"])
    assert "replica 0 has no restarts left" in server.log

    family, victim = server.family(), rank_pid(client, 0, replica=1)
    streams = Streams(client, tokens=2000)
    kill(victim)
    wait_until(lambda: server.states() == ["stopped", "restarting"])
    wait_until(lambda: "restarting replica 1" in server.log and len(server.family()) > 3)
    kill(server.family()[1])  # its new mpirun
    with pytest.raises(tprank.ServerUnavailable):
        streams.finish()
    assert server.process.wait(10) == 1
    assert not server.endpoint_file.exists()
    wait_gone(family)


def test_a_replica_ignores_sigterm_and_never_comes_back_as_another_model(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with serving(tmp_path, model, "--replicas", 2, "-n", 1, "--restarts", 1) as server:
        client = server.wait_ready().client
        victim = rank_pid(client, 0, replica=1)
        os.kill(victim, signal.SIGTERM)
        expected = undisturbed(client, 50)
        make_checkpoint(model, "llama", seed=1, max_position_embeddings=8192)
        assert server.states() == ["ready", "ready"]
        kill(victim)
        wait_until(lambda: server.states() == ["ready", "stopped"], 120)
        assert "the model's files have changed" in server.log
        assert undisturbed(client, 50) == expected
