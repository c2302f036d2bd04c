"""Which variables a launcher gets, and which are kept from it."""

import os
import socket

import pytest

from tests.support import wait_until
from tprank.errors import StartupError
from tprank.launcher import environment
from tprank.launcher.forwarding import Forwarding
from tprank.launcher.messages import RankConfig, handshake_folder
from tprank.launcher.plan import Launch
from tprank.launcher.replica import MpiJob
from tprank.parallel.sealing import Handshake, party
from tprank.settings import Settings

FOR_RANKS = {"HF_HOME": "/hub", "CUDA_HOME": "/cuda", "TRITON_INTERPRET": "1", "UCX_IB_PKEY": "1", "MY_FLAG": "on"}
FOR_LAUNCHER = {"SSH_AUTH_SOCK": "/agent", "HYDRA_IFACE": "ib0", "SLURM_CONF": "/slurm.conf"}
SECRETS = {
    "HF_TOKEN": "a",
    "HUGGING_FACE_HUB_TOKEN": "b",
    "https_proxy": "http://me:word@proxy:3128",
    "HTTP_PROXY": "me:word@proxy:3128",
    "MY_API_KEY": "c",
    "HF_MIRROR_AUTH": "h",
    "HF_MIRROR_PWD": "i",
    "HF_STORAGE_CONNECTION_STRING": "j",
}
OTHERS = {"AWS_SECRET_ACCESS_KEY": "d", "DATABASE": "e", "SLURM_JWT": "f", "SLURM_EXPORT_ENV": "ALL,HF_TOKEN=a"}


@pytest.fixture
def forwarding(monkeypatch):
    def forwarding(hosts, forward_env=("MY_FLAG", "MY_API_KEY"), node="", **options):
        variables = FOR_RANKS | FOR_LAUNCHER | SECRETS | OTHERS | {"TPRANK_API_KEY": "g"}
        monkeypatch.setattr(os, "environ", variables | ({"SLURMD_NODENAME": node} if node else {}))
        found = Forwarding.to(hosts, Settings(model="model", forward_env=list(forward_env), **options))
        found.environment.pop("PYTHONPATH", None)  # which leads to a checkout
        return found

    return forwarding


@pytest.mark.parametrize("hosts", [["localhost", "elsewhere"], ["elsewhere"]])
def test_a_launcher_that_leaves_the_host_gets_only_named_variables_and_no_secret(forwarding, hosts):
    found = forwarding(hosts)
    assert found.is_sealed
    assert found.environment == FOR_RANKS | FOR_LAUNCHER
    assert set(found.names) - {"PYTHONPATH"} == set(FOR_RANKS)
    assert found.secrets == SECRETS


@pytest.mark.parametrize(
    ("hosts", "trusted"), [(["localhost"], False), ([socket.gethostname(), "127.0.0.1"], False), (["elsewhere"], True)]
)
def test_this_host_and_a_trusted_network_get_the_whole_environment(forwarding, hosts, trusted):
    found = forwarding(hosts, trusted_network=trusted)
    assert not found.is_sealed
    assert found.environment == FOR_RANKS | FOR_LAUNCHER | SECRETS | OTHERS
    assert set(found.names) - {"PYTHONPATH"} == {*FOR_RANKS, *SECRETS}


def test_a_slurm_job_of_this_node_alone_gets_the_whole_environment(forwarding):
    assert [forwarding(nodes, node="alpha").is_sealed for nodes in (["alpha"], ["alpha", "beta"])] == [False, True]


def test_a_variable_to_forward_that_is_not_set_is_named(forwarding, capsys):
    forwarding(["elsewhere"], ["MY_FALG"])
    assert "--forward-env names MY_FALG, which is not set" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "1"}, True),
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2", "SLURM_GTIDS": "0"}, False),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, True),
        ({"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3", "SLURM_GTIDS": "0,1"}, True),
        ({"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_GTIDS": "0,1"}, False),
        ({}, False),
    ],
)
def test_a_bare_rank_knows_whether_its_job_has_other_hosts(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", given)
    assert environment.launched_on_several_hosts() == expected


def test_the_supervisor_seals_secrets_once_and_only_for_the_key_that_rank_0_posted(state_dir):
    forwarding = Forwarding(True, {"PATH": os.defpath}, [], SECRETS)
    launch = Launch(["sh", "-c", "cat"], ["elsewhere"], None, (0, 1), None, forwarding)
    config = RankConfig(settings=Settings(model="model"), deployment="", bind="", handshake="job")
    rank_0 = Handshake(party(0), handshake_folder("job"))
    job = MpiJob(launch, config, None)
    try:
        with pytest.raises(StartupError, match="is not the one in"):
            job.send_sealed_secrets(Handshake("stranger").public)
        with pytest.raises(StartupError, match="a second public key"):
            job.send_sealed_secrets(rank_0.public)
    finally:
        job.kill()
        wait_until(lambda: job.poll() is not None)
        job.read()
        job.close()
    assert list(job.output) == ["quit"]  # all that its stdin was sent
    assert not list(state_dir.iterdir())
