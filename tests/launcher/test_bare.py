"""`mpirun python -m tprank serve`: no supervisor, so rank 0 owns the endpoint file and nothing restarts."""

import re
import time

import pytest

import tprank
from tests.launcher.harness import Streams, kill, rank_pid, serving, wait_gone
from tests.support import MPIRUN, cli

TWO_RANKS = [MPIRUN, "-n", 2]


def test_it_serves_on_an_ipc_path_that_no_other_can_take_and_stop_drains_it(tmp_path_factory, tiny_model, state_dir):
    folder = tmp_path_factory.mktemp("ipc")
    bind = f"ipc://{folder}/socket"
    with serving(folder, tiny_model, "--bind", bind, launcher=TWO_RANKS) as server:
        assert [rank["rank"] for rank in server.wait_ready().client.info()["ranks"]] == [0, 1]

        second = cli("serve", tiny_model, "--bind", bind)
        assert second.returncode == 1
        assert "another server is listening there" in second.stderr
        assert "loading" not in second.stderr
        server.client.close()  # a new connection shows that the path still leads to the first

        server.stop_by(lambda: cli("stop", "--connect", server.endpoint_file, check=True))
    assert [path.name for path in folder.iterdir()] == ["served.log"]


def test_a_dead_rank_ends_the_job_and_fails_its_clients(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, launcher=TWO_RANKS) as server:
        family, victim = server.wait_ready().family(), rank_pid(server.client, 1)
        streams = Streams(server.client, tokens=2000)
        kill(victim)
        killed = time.monotonic()
        with pytest.raises(tprank.ServerUnavailable):
            streams.finish()
        assert time.monotonic() - killed < 10
        assert server.process.wait(10) != 0
        assert re.search(r"rank 1 on \S+: killed by signal 9", server.log)
        wait_gone(family)


def test_no_rank_outlives_a_killed_mpirun(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, launcher=TWO_RANKS) as server:
        family = server.wait_ready().family()
        server.process.kill()
        wait_gone(family)
