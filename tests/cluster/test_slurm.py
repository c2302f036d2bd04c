"""The service under a real Slurm: through the sbatch scripts, and under a bare srun."""

import json
import os
import re
import shlex
import subprocess
import sys

import psutil
import pytest

import tprank
from tests.cluster.beds import ADDRESSES, require, slurm_cluster
from tests.cluster.jobs import Job
from tests.cluster.link import VARIABLES
from tests.launcher.harness import STREAM_TOKENS, Streams, kill, rank_pid, serving, undisturbed, wait_gone
from tests.support import ROOT, TPRANK, background, wait_until


def connect(job, monkeypatch):
    """As on a login node, by name."""
    job.wait(lambda: "ready in" in job.log)
    monkeypatch.setenv("TPRANK_STATE_DIR", str(job.endpoint_file.parent))
    return tprank.Client(f"job-{job.id}", timeout=120)


def places(client):
    environments = [psutil.Process(rank["pid"]).environ() for rank in client.info()["ranks"]]
    return [(one["SLURMD_NODENAME"], one["SLURM_STEP_ID"], one.get("SLURM_CPUS_PER_TASK")) for one in environments]


def test_a_job_on_two_nodes_has_one_hosts_bits_restarts_and_drains(slurm, tmp_path, monkeypatch, tiny_model, one_host):
    job = Job(slurm, tmp_path, ["--gpus=6"], "serve.sbatch", tiny_model, "--threads", 1)
    with connect(job, monkeypatch) as client:
        assert [(node, cpus) for node, _, cpus in places(client)] == [("alpha", "2"), ("beta", "2")]
        endpoint = json.loads(job.endpoint_file.read_text())
        assert endpoint["supervisor"].startswith("tcp://127.0.0.1:")
        assert endpoint["replicas"][0]["address"].startswith("tcp://127.0.0.1:")

        victim = rank_pid(client, 1)
        streams = Streams(client)
        kill(victim)
        assert streams.finish() == one_host
        assert re.search(r"rank 1 on \S+: killed by signal 9", job.log)

        ranks = [rank["pid"] for rank in client.info()["ranks"]]
        streams = Streams(client)
        slurm("scancel", "--batch", "--signal=USR1", job.id)  # what the time limit's warning does
        assert streams.finish() == one_host
    assert wait_until(job.ended) == ("COMPLETED", "0:0"), job.log
    assert not job.endpoint_file.exists()
    wait_gone(ranks)


def test_a_job_shows_no_secret_on_the_link_between_its_nodes(hosts, tap, tmp_path, monkeypatch, tiny_model):
    """It is submitted on its first node, since sbatch itself sends the whole environment there in the clear."""
    require("slurmctld", "slurmd", "sbatch", "munged")
    options = ["--kernels", "torch", "--key-file", tap.key_file, "--bind", f"ipc://{tmp_path}/socket"]
    with slurm_cluster(hosts) as slurm:
        job = Job(slurm, tmp_path, [], "serve.sbatch", tiny_model, *options, env=VARIABLES)
        with connect(job, monkeypatch) as client:
            assert tuple(rank["host"] for rank in client.info()["ranks"]) == ADDRESSES
            assert tap.readable(client, tiny_model) == set()
            client.shutdown()
        wait_until(job.ended)


def test_a_job_in_stages_outlives_a_node(slurm, tmp_path, monkeypatch, tiny_model, one_host):
    job = Job(slurm, tmp_path, [], "serve.sbatch", tiny_model, "--threads", 1, "--stages", 2, "--stall-timeout", 3)
    with connect(job, monkeypatch) as client:
        assert [rank["stage"] for rank in client.info()["ranks"]] == [0, 1]
        streams = Streams(client, 2 * STREAM_TOKENS)
        slurm("scontrol", "update", "NodeName=beta", "State=DOWN", "Reason=test")
        try:
            results = streams.finish()
            assert "can't reach beta, and restarts on alpha alone" in job.log
            assert [node for node, _, _ in places(client)] == ["alpha"]
            assert [ids[:STREAM_TOKENS] for _, ids, _ in results] == [ids for _, ids, _ in one_host]
            assert results == undisturbed(client, 2 * STREAM_TOKENS)
            client.shutdown()
            assert wait_until(job.ended) == ("COMPLETED", "0:0"), job.log
        finally:
            print(job.log)
            slurm("scontrol", "update", "NodeName=beta", "State=RESUME")


def test_replicas_share_nodes_as_steps_and_scancel_leaves_nothing(slurm, tmp_path, monkeypatch, tiny_model, one_host):
    job = Job(slurm, tmp_path, ["--nodes=1", "--ntasks=2", "--gpus=2"], "serve.sbatch", tiny_model, "--replicas", 2)
    with connect(job, monkeypatch) as client:
        (node, step, cpus), (other_node, other_step, other_cpus) = places(client)
        assert (node, cpus) == (other_node, other_cpus) == ("alpha", "1")
        assert step != other_step
        assert undisturbed(client) == one_host
        assert [replica["requests_done"] > 0 for replica in client.stats()["replicas"]] == [True, True]
        ranks = [rank["pid"] for rank in client.info()["ranks"]]
    slurm("scancel", job.id)
    wait_until(job.ended)
    wait_gone(ranks)
    assert not job.endpoint_file.exists()


@pytest.mark.parametrize(
    ("shape", "replicas", "expected"),
    [
        ("--nodes=2 --gpus=6", 2, ["alpha 0,1,2,3", "beta 0,1"]),
        ("--nodes=1 --ntasks=2 --gres=gpu:4", 2, ["alpha 0,1", "alpha 2,3"]),
        ("--nodes=1 --ntasks=2 --gpus=1", 2, ["alpha 0", "alpha 0"]),
        ("--nodes=2 --ntasks=3 --gpus=6 --exclusive", 1, ["alpha 0,1,2,3", "alpha 0,1,2,3", "beta 0,1"]),
    ],
    ids=["a-node-each", "one-node", "too-few-gpus", "uneven-nodes"],
)
def test_steps_run_side_by_side_on_their_shares_of_the_gpus(slurm, tmp_path, shape, replicas, expected):
    script = shlex.join([sys.executable, "-m", "tests.cluster.steps", str(replicas), str(tmp_path)])
    job = slurm("sbatch", "--parsable", f"--output={tmp_path}/log", *shape.split(), "--wrap", script, cwd=ROOT)
    wait_until(lambda: slurm.job(job)["JobState"] in ("COMPLETED", "FAILED"), 60)
    assert slurm.job(job)["JobState"] == "COMPLETED", (tmp_path / "log").read_text()
    assert sorted((tmp_path / "tasks").read_text().splitlines()) == expected


def test_open_mpi_serves_whether_or_not_srun_can_start_it(slurm, tmp_path, monkeypatch, tiny_model, one_host, open_mpi):
    job = Job(slurm, tmp_path, [], "serve.sbatch", tiny_model, "--threads", 1, env=open_mpi)
    with connect(job, monkeypatch) as client:
        assert client.info()["mpi"].startswith("Open MPI")
        assert [node for node, _, _ in places(client)] == ["alpha", "beta"]
        assert undisturbed(client) == one_host
        client.shutdown()
    assert wait_until(job.ended) == ("COMPLETED", "0:0"), job.log


def test_a_bare_srun_serves(slurm, tmp_path, tiny_model, one_host):
    srun = ["srun", "--mpi=pmi2", "--nodes=2", "--ntasks=2"]
    with serving(tmp_path, tiny_model, launcher=srun, env=slurm.environment) as server:
        assert [node for node, _, _ in places(server.wait_ready().client)] == ["alpha", "beta"]
        server.stop_by(server.client.shutdown, one_host)


def test_srun_without_a_pmi_plugin_is_found_out_before_loading(slurm, tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, launcher=["srun", "--mpi=none", "--ntasks=2"], env=slurm.environment) as server:
        assert server.process.wait(60) != 0
        assert "--mpi=pmi2" in server.log
        assert "loading" not in server.log
        assert not server.endpoint_file.exists()


def test_a_task_can_start_a_server_of_its_own(slurm, tiny_model, client):
    task = ["srun", "--mpi=pmi2", "--ntasks=1", "--cpus-per-task=2", *TPRANK, "generate", "a", "--raw", "--seed", 1]
    text = slurm(*task, "--max-tokens", 20, "--model", tiny_model, "-n", 2, "--json")
    assert json.loads(text)["token_ids"] == client.generate("a", seed=1, max_tokens=20).token_ids


@pytest.mark.parametrize(
    ("arguments", "by_id", "cause"),
    [(["./no-such-folder"], False, "not a folder"), (["model", "--replcas", 2], True, "No such option")],
    ids=["tprank-fails", "tprank-never-starts"],
)
def test_status_waits_for_a_queued_job_and_ends_with_the_cause_of_its_death(slurm, tmp_path, arguments, by_id, cause):
    job = Job(
        slurm, tmp_path, ["--hold", "--nodes=1"], "serve.sbatch", *arguments, "--name", "mine", "--launcher=mpirun"
    )
    status = [*TPRANK, "status", "mine", "--wait", *(["--job", job.id] if by_id else [])]
    environment = slurm.environment | {"TPRANK_STATE_DIR": str(tmp_path)}
    with background(status, tmp_path / "status", env=environment) as waiter:
        with pytest.raises(subprocess.TimeoutExpired):
            waiter.wait(2)
        slurm("scontrol", "release", job.id)
        assert waiter.wait(60) == 1
    assert cause in (tmp_path / "status").read_text().splitlines()[-1]


@pytest.mark.parametrize("script", ["serve.sbatch", "batch.sbatch"])
def test_the_scripts_never_install(slurm, tmp_path, script):
    job = Job(slurm, tmp_path, ["--nodes=1"], script, "model", "in", "out", venv=False)
    assert wait_until(job.ended) == ("FAILED", "1:0")
    assert "run launch/setup.sh on a login node" in job.log


def test_the_scripts_say_that_they_are_for_sbatch():
    for script in (ROOT / "launch").glob("*.sbatch"):
        result = subprocess.run(["bash", script, "model", "in", "out"], env={"PATH": os.defpath}, capture_output=True)
        assert result.returncode != 0
        assert b"submit this script with sbatch" in result.stderr
