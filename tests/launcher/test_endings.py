"""The ways in which a supervised server ends. After each, nothing of it is left running."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tprank
from tests.launcher.harness import Streams, kill, rank_pid, serving, wait_gone
from tests.support import ENDLESS, cli, wait_until
from tprank.protocol.endpoint import RunRecord

MAKER = """
import json, os, sys, time
import tprank

server = tprank.serve(sys.argv[1], quiet=True)
if (child := os.fork()) == 0:
    server.stop()
    sys.exit()
os.waitpid(child, 0)
tokens = server.client().generate("a", max_tokens=4, ignore_eos=True).completion_tokens
if (heir := os.fork()) == 0:
    time.sleep(100)
print(json.dumps([tokens, server.pid, heir, str(server.endpoint_file)]), flush=True)
time.sleep(100)
"""


def test_without_restarts_a_dead_rank_ends_the_server_and_fails_its_clients(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, "-n", 2, "--restarts", 0) as server:
        family, victim = server.wait_ready().family(), rank_pid(server.client, 0)
        streams = Streams(server.client, tokens=2000)
        kill(victim)
        killed = time.monotonic()
        with pytest.raises(tprank.ServerUnavailable):
            streams.finish()
        assert time.monotonic() - killed < 10
        assert server.process.wait(10) == 1
        assert re.search(r"rank 0 on \S+: killed by signal 9", server.log)
        assert not server.endpoint_file.exists()
        assert re.search(r"no replica is left.*killed by signal 9", RunRecord.read(server.endpoint_file).cause)
        wait_gone(family)


def test_a_rank_that_fails_to_load_gives_its_cause(tmp_path, tiny_model, state_dir):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 100_000)
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(tprank.StartupError, match=r"rank \d on .*model\.safetensors"):
        tprank.serve(broken, ranks=2, name="broken", quiet=True)
    assert set(psutil.Process().children(recursive=True)) <= before
    assert [path.name for path in state_dir.iterdir()] == [".broken.json.run"]
    assert re.match(r"rank \d on .*model\.safetensors", RunRecord.read(state_dir / "broken.json").cause)


def test_a_rank_that_is_killed_while_it_loads_is_named(tmp_path, tiny_model):
    def rank_1():
        ranks = [one for one in map(psutil.Process, server.family()) if one.environ().get("PMI_RANK") == "1"]
        return next((one.pid for one in ranks if one.parent() in ranks), None)

    with serving(tmp_path, tiny_model, "-n", 2) as server:
        wait_until(lambda: server.endpoint_file.exists() and server.endpoint()["replicas"][0]["address"])
        family = server.family()
        kill(rank_1())
        assert server.process.wait(10) == 1
        assert re.search(r"error: rank 1 on \S+: killed by signal 9", server.log)
        wait_gone(family)


@pytest.mark.parametrize("how", ["signal", "stop"])
def test_a_server_can_be_stopped_while_it_loads(tmp_path, tiny_model, how):
    with serving(tmp_path, tiny_model, "-n", 2) as server:
        wait_until(lambda: server.endpoint_file.exists() and server.endpoint()["replicas"][0]["address"])
        family = server.family()
        if how == "signal":
            server.process.send_signal(signal.SIGINT)
        else:
            cli("stop", server.endpoint_file, check=True)
        assert server.process.wait(30) == 0
        assert RunRecord.read(server.endpoint_file) is None
        assert not server.endpoint_file.exists()
        wait_gone(family)


def test_a_drain_refuses_new_requests_and_ends_those_that_outlast_it(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, "--drain-timeout", 1) as server:
        family, client = server.wait_ready().family(), server.client
        with client.stream("a", n=16, **ENDLESS) as stream:
            next(stream)
            server.process.terminate()
            wait_until(lambda: client.stats()["draining"])
            with pytest.raises(tprank.ServerUnavailable, match="takes no new requests"):
                client.generate("b")
            with pytest.raises(tprank.ServerUnavailable, match="stopped before this request was done"):
                list(stream)
        assert server.process.wait(10) == 0
        wait_gone(family)


def test_no_rank_outlives_a_killed_supervisor(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, "-n", 2) as server:
        family = server.wait_ready().family()
        server.process.kill()
        wait_gone(family)


def test_a_server_outlives_its_makers_children_but_not_its_maker(tiny_model):
    with subprocess.Popen([sys.executable, "-c", MAKER, tiny_model], stdout=subprocess.PIPE) as maker:
        try:
            tokens, supervisor, heir, endpoint_file = json.loads(maker.stdout.readline())
            family = [supervisor, *(child.pid for child in psutil.Process(supervisor).children(recursive=True))]
        finally:
            maker.kill()
    try:
        assert tokens == 4
        wait_gone(family, 30)
        assert not Path(endpoint_file).parent.exists()
    finally:
        kill(heir)
