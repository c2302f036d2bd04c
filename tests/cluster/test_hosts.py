"""Ranks on two hosts, under MPICH and under Open MPI."""

import os
import subprocess
import sys

import pytest

from tests.cluster import private_hub
from tests.cluster.beds import ADDRESSES, output
from tests.cluster.link import EVERYTHING, VARIABLES
from tests.launcher.harness import STREAMS, Streams, kill, rank_pid, serving, undisturbed
from tests.support import TPRANK, background, wait_until

FIRST, SECOND = ADDRESSES

GUEST = "import sys, tprank; print(tprank.Client(sys.argv[1]).generate('a', max_tokens=9, seed=1).token_ids)"


@pytest.fixture
def serve_on(hosts, tmp_path_factory, tiny_model):
    def serve_on(lines, *options, env=None, ipc=True, model=tiny_model):
        folder = tmp_path_factory.mktemp("hosts")
        (folder / "hostfile").write_text(lines)
        options += ("--hostfile", folder / "hostfile", *(["--bind", f"ipc://{folder}/socket"] if ipc else []))
        environment = os.environ | hosts.environment | VARIABLES | (env or {})
        return serving(folder, model, *options, launcher=hosts.shell(0), env=environment)

    return serve_on


def places(server):
    return [rank["host"] for rank in server.client.info()["ranks"]]


def test_streams_on_two_hosts_have_one_hosts_bits_and_survive_a_cut_link(hosts, serve_on, one_host):
    with serve_on(f"{FIRST}:1\n{SECOND}:1\n", "--stall-timeout", 3) as server:
        assert places(server.wait_ready()) == [FIRST, SECOND]
        assert server.client.info()["collectives"] == "mpi"

        streams = Streams(server.client)
        hosts.set_link("down")
        wait_until(lambda: "(2 of 3)" in server.log, 60)  # the first restart has met the cut link too
        assert "the link to it is down" in server.log
        hosts.set_link("up")
        assert streams.finish() == one_host

        server.stop_by(server.process.terminate, one_host)
        wait_until(lambda: not hosts.pids(), 10)


def test_stages_survive_a_killed_rank_of_each_and_the_loss_of_a_host(hosts, serve_on, one_host):
    with serve_on(f"{FIRST}:1\n{SECOND}:1\n", "--stages", 2, "--stall-timeout", 3, "--restarts", 9) as server:
        ranks = server.wait_ready().client.info()["ranks"]
        assert [(rank["host"], rank["stage"], rank["layers"]) for rank in ranks] == [
            (FIRST, 0, [0, 1]),
            (SECOND, 1, [1, 2]),
        ]
        for rank in (0, 1):
            victim, streams = rank_pid(server.client, rank), Streams(server.client)
            kill(victim)
            assert streams.finish() == one_host
            assert server.client.stats()["requests_done"] == STREAMS  # all were in flight
        assert 0 < server.client.stats()["bytes_between_hosts"] < hosts.bytes_carried()

        streams = Streams(server.client)
        hosts.set_link("down")
        assert streams.finish() == one_host
        assert f"can't reach {SECOND}, and restarts on {FIRST} alone" in server.log
        assert (places(server), server.client.info()["stages"]) == ([FIRST], 1)
        assert f"running without {SECOND}" in output(*TPRANK, "status", "--connect", server.endpoint_file)
        server.stop_by(server.process.terminate, one_host)


def test_four_ranks_on_two_hosts_have_one_hosts_bits_and_show_no_secret(serve_on, one_host, tap, tiny_model):
    with serve_on(f"{SECOND} slots=2\n{FIRST} slots=2\n", "--key-file", tap.key_file) as server:
        assert places(server.wait_ready()) == [SECOND, SECOND, FIRST, FIRST]
        assert server.client.info()["collectives"] == "shared memory and mpi"
        assert tap.readable(server.client, tiny_model) == set()
        wait_until(lambda: "traffic between hosts is encrypted" in server.log)
        assert undisturbed(server.client) == one_host
        assert not list(server.endpoint_file.parent.glob("*.handshake"))


def test_on_a_trusted_network_torch_gathers_through_gloo_and_every_secret_shows(serve_on, client, tap, tiny_model):
    options = ("--kernels", "torch", "--trusted-network", "--key-file", tap.key_file)
    with serve_on(f"{SECOND}:2\n{FIRST}:1\n", *options) as server:
        assert server.wait_ready().client.info()["collectives"] == "gloo"
        assert tap.readable(server.client, tiny_model) == EVERYTHING
        wait_until(lambda: "traffic between hosts is not encrypted" in server.log)
        text = "Uneven shards, on two hosts."
        assert server.client.score(text).logprobs == pytest.approx(client.score(text).logprobs, abs=1e-3)


def test_open_mpi_5_serves_a_private_model_on_torch_and_shows_no_secret(
    hosts, serve_on, open_mpi_5, client, tap, tiny_model, tmp_path
):
    """Each host has a hub cache of its own, so the second must download with the token."""
    hub = [sys.executable, private_hub.__file__, tiny_model, VARIABLES["HF_TOKEN"]]
    logs = [tmp_path / address for address in ADDRESSES]
    env = open_mpi_5 | {
        "HF_ENDPOINT": f"http://127.0.0.1:{private_hub.PORT}",
        "HF_HOME": str(hosts.local),
        "HF_HUB_OFFLINE": "0",
    }
    options = ("--kernels", "torch", "--key-file", tap.key_file)
    with background([*hosts.shell(0), *hub], logs[0]), background([*hosts.shell(1), *hub], logs[1]):
        wait_until(lambda: all("listening" in log.read_text() for log in logs))
        with serve_on(f"{FIRST}\n{SECOND}\n", *options, env=env, model=private_hub.MODEL) as server:
            info = server.wait_ready().client.info()
            assert (info["mpi"][:11], info["collectives"]) == ("Open MPI v5", "mpi")
            assert "model.safetensors" in logs[1].read_text()
            assert server.log.count("--trusted-network allows gloo") == 1
            assert tap.readable(server.client, tiny_model) == set()
            text = "Gathers through MPI, on two hosts."
            assert server.client.score(text).logprobs == pytest.approx(client.score(text).logprobs, abs=1e-3)


def test_gloo_between_hosts_needs_a_trusted_network(serve_on):
    with serve_on(f"{FIRST}\n{SECOND}\n", "--kernels", "torch", "--collectives", "torch") as server:
        assert server.process.wait(60) == 1
        assert "leave it out, or add --trusted-network" in server.log


def test_open_mpi_has_the_same_bits_shows_no_secret_and_restarts(hosts, serve_on, open_mpi, one_host, tap, tiny_model):
    with serve_on(f"{FIRST}:1\n{SECOND}:2\n", "--stages", 2, "--key-file", tap.key_file, env=open_mpi) as server:
        assert places(server.wait_ready()) == [FIRST, SECOND, SECOND]
        assert server.client.info()["mpi"].startswith("Open MPI")
        assert tap.readable(server.client, tiny_model) == set()

        victim = rank_pid(server.client, 1)
        streams = Streams(server.client)
        kill(victim)
        assert streams.finish() == one_host
        assert f"rank 1 on {SECOND}: killed by signal 9" in server.log

        server.stop_by(server.process.terminate, one_host)
        wait_until(lambda: not hosts.pids(), 10)


def test_a_client_on_another_host_needs_only_an_exported_file(hosts, serve_on, tmp_path, client):
    with serve_on(f"{SECOND}\n", ipc=False) as server:
        endpoint = server.wait_ready().endpoint()
        assert endpoint["supervisor"].startswith(f"tcp://{FIRST}:")
        assert endpoint["replicas"][0]["address"].startswith(f"tcp://{SECOND}:")
        exported = tmp_path / "guest.json"
        output(*hosts.shell(1), *TPRANK, "endpoint", "--connect", server.endpoint_file, "--export", exported)
        tokens = output(*hosts.shell(0), TPRANK[0], "-c", GUEST, exported)
        assert tokens == str(client.generate("a", max_tokens=9, seed=1).token_ids)


def test_a_host_that_is_out_of_reach_fails_the_start(hosts, serve_on):
    hosts.set_link("down")
    with serve_on(f"{FIRST}\n{SECOND}\n") as server:
        assert server.process.wait(60) == 1
        assert f"no route to {SECOND}" in server.log
        assert "Traceback" not in server.log
        assert not server.endpoint_file.exists()
        wait_until(lambda: not hosts.pids(), 10)


def test_an_offline_host_is_told_how_to_get_a_model(hosts, tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [*hosts.shell(0), *TPRANK, "serve", "nobody/nothing", "--name", "offline"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "tprank download nobody/nothing" in result.stderr


def test_the_mpirun_of_another_mpi_is_found_out_before_loading(tmp_path, tiny_model, open_mpi):
    foreign = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    with serving(tmp_path, tiny_model, launcher=foreign) as server:
        assert server.process.wait(60) != 0
        assert "use that library's own mpirun" in server.log
        assert "loading" not in server.log
        assert not server.endpoint_file.exists()
