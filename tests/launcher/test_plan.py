"""Layouts of clusters that are larger than the tests' own, and the variables by which a process knows its role."""

import os

import pytest

from tprank.errors import StartupError
from tprank.launcher import environment, slurm
from tprank.launcher.messages import RankConfig
from tprank.launcher.plan import place_ranks, plan
from tprank.settings import Settings

JOB = {"JOB_ID": "7", "JOB_NODELIST": "n[1-3]", "JOB_CPUS_PER_NODE": "32(x2),16", "MPI_TYPE": "pmix"}
DETAILS = """JobId=7 JobName=tprank
   NumNodes=3 NumCPUs=80
     Nodes=n[1-2] CPU_IDs=0-31 Mem=4000 GRES={}
     Nodes=n3 CPU_IDs=0-7,16-23 Mem=4000 GRES={}
   {}
"""
UNEVEN_GPUS = (
    "gpu:a100:3(IDX:0,2-3),gpu:t4:1(IDX:4),gpumem:80(IDX:0)",
    "nic:1(IDX:0),gpu:2(IDX:0-1)",
    "TresPerJob=gres/gpu:10",
)


@pytest.fixture
def variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM", "PMI", "OMPI_")):
            monkeypatch.delenv(name)
    return lambda **values: [monkeypatch.setenv(name, value) for name, value in values.items()]


@pytest.fixture
def in_job(variables, monkeypatch):
    def in_job(settings, gres=("", "", ""), **job):
        def scontrol(*command):
            if "hostnames" in command:
                return {"n[1-3]": "n1\nn2\nn3\n", "n[1-2]": "n1\nn2\n", "n3": "n3\n"}[command[-1]]
            return DETAILS.format(*gres) if "job" in command else f"NodeName={command[-1]} NodeAddr={command[-1]}-ib"

        monkeypatch.setattr(slurm, "ask", scontrol)
        variables(**{f"SLURM_{name}": value for name, value in (JOB | job).items()})
        return plan(Settings.from_options("model", **settings))

    return in_job


def shapes(launches):
    flags = [dict(word.partition("=")[::2] for word in launch.command) for launch in launches]
    return [(one["--nodelist"], int(one["--cpus-per-task"])) for one in flags]


@pytest.mark.parametrize(
    ("ranks", "replicas", "spread", "expected"),
    [
        (None, 1, False, ["aabb"]),
        (None, 2, False, ["aa", "bb"]),
        (2, 1, False, ["aa"]),
        (2, 1, True, ["ab"]),
        (3, 2, False, ["aaa", "bbb"]),
        (None, 6, False, list("aaabbb")),
    ],
)
def test_ranks_are_dealt_to_slots(ranks, replicas, spread, expected):
    assert list(map("".join, place_ranks({"a": 2, "b": 2}, ranks, replicas, spread=spread))) == expected


def test_replicas_that_overlap_on_a_host_take_different_shares_of_it(tmp_path, variables):
    (tmp_path / "hosts").write_text("a:3\nb:3\nc:2\n")
    launches = plan(Settings.from_options("model", hostfile=tmp_path / "hosts", replicas=4))
    assert [launch.core_share for launch in launches] == [(0, 3), (1, 3), (2, 3), (0, 1)]
    assert [launch.host for launch in launches] == ["a", "a", "b", "c"]
    with pytest.raises(StartupError, match="--advertise"):
        plan(Settings.from_options("model", hostfile=tmp_path / "hosts", replicas=4, advertise="gateway"))


def test_a_job_without_tasks_gets_a_rank_a_node(in_job):
    [launch] = in_job({}, TASKS_PER_NODE="32(x2),16")
    assert shapes([launch]) == [("n1,n2,n3", 16)]
    assert {"--kill-on-bad-exit=1", "--input=0", "--exact", "--mem=0"} <= set(launch.command)
    assert launch.host == "n1-ib"


def test_a_jobs_tasks_are_divided_among_the_replicas(in_job):
    launches = in_job({"replicas": 3}, NTASKS="6", TASKS_PER_NODE="2(x3)", CPUS_PER_TASK="6")
    assert shapes(launches) == [("n1,n1", 6), ("n2,n2", 6), ("n3,n3", 6)]


def test_fewer_ranks_than_tasks_get_the_spare_cpus(in_job):
    launches = in_job({"replicas": 3, "ranks": 1}, NTASKS="6", TASKS_PER_NODE="2(x3)")
    assert shapes(launches) == [("n1", 32), ("n2", 32), ("n3", 16)]


@pytest.mark.parametrize(("settings", "job"), [({"ranks": 99}, {}), ({}, {"STEP_ID": "0", "PTY_PORT": "1"})])
def test_steps_overlap_where_they_would_wait_for_cpus_for_ever(in_job, settings, job):
    assert "--overlap" in in_job(settings, **job)[0].command


@pytest.mark.parametrize(
    ("settings", "expected", "overlap"),
    [
        ({}, [["--gpus=10"]], False),
        ({"ranks": 99}, [["--gpus-per-node=2"]], True),
        ({"replicas": 3}, [["--gpus=4"]] * 2 + [["--gpus=2"]], False),
        ({"replicas": 2}, [["--gpus-per-node=2"]] * 2, False),
        ({"replicas": 6}, [["--gpus=2"]] * 4 + [["--gpus=1"]] * 2, False),
        ({"replicas": 9, "ranks": 1}, [["--gpus=1"]] * 6 + [["--gpus=2"]] * 3, True),
        ({"replicas": 3, "launcher_args": "--gpus-per-task=1"}, [["--gpus-per-task=1"]] * 3, False),
    ],
    ids=["whole-job", "overlapping", "whole-nodes", "straddling", "shared-nodes", "too-few-gpus", "users-choice"],
)
def test_a_step_asks_for_its_share_of_the_gpus(in_job, settings, expected, overlap):
    launches = in_job(settings, UNEVEN_GPUS, NTASKS="6", TASKS_PER_NODE="2(x3)")
    assert [[word for word in launch.command if word.startswith("--gpus")] for launch in launches] == expected
    assert {"--overlap" in launch.command for launch in launches} == {overlap}


@pytest.mark.parametrize(
    ("request_line", "expected"),
    [
        ("", []),
        ("TresPerNode=gres/gpumem:80", []),
        ("NtasksPerTRES=1", ["--gpus-per-node=2"]),
        ("TresPerNode=gres/gpu:2,gres/nic:1", ["--gpus-per-node=2", "--gres=nic:1"]),
        ("TresPerNode=gres:nic:1,gres:gpu:a100:2", ["--gpus-per-node=2", "--gres=nic:1"]),
    ],
)
def test_a_step_asks_only_for_the_kinds_of_gres_that_the_job_did(in_job, request_line, expected):
    [launch] = in_job({}, ("gpu:2(IDX:0-1)", "gpu:2(IDX:0-1)", request_line))
    assert [word for word in launch.command if word.startswith("--g")] == expected


def test_the_daemons_of_mpirun_ask_for_their_share_of_the_gpus(in_job):
    launches = in_job({"replicas": 3, "launcher": "mpirun"}, UNEVEN_GPUS)
    assert [launch.variables for launch in launches] == [{"SLURM_GPUS": count} for count in "442"]
    assert in_job({"launcher": "mpirun"}, UNEVEN_GPUS)[0].variables == {"SLURM_GPUS_PER_NODE": "2"}


def test_a_step_inherits_the_jobs_bindings_but_not_its_size(variables):
    size = ["GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "GPUS_PER_SOCKET", "GRES", "CPUS_PER_GPU", "NTASKS_PER_GPU"]
    kept = {"SLURM_JOB_ID", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_HINT"}
    variables(**dict.fromkeys([*kept, *(f"SLURM_{name}" for name in size), "SRUN_OUTPUT"], "1"))
    assert {name for name in environment.launcher_environment() if name.startswith(("SLURM_", "SRUN_"))} == kept


def test_the_users_launcher_arguments_come_last_as_words(in_job):
    assert in_job({"launcher_args": "--comment 'a; b'"})[0].command[-2:] == ["--comment", "a; b"]


def test_srun_needs_a_job_and_takes_no_hostfile(in_job):
    with pytest.raises(StartupError, match="needs a Slurm job"):
        plan(Settings.from_options("model", launcher="srun"))
    with pytest.raises(StartupError, match="leave --hostfile out"):
        in_job({"launcher": "srun", "hostfile": "hosts"})


@pytest.mark.parametrize(("processors", "core_share", "threads"), [(16, (0, 1), None), (64, (1, 2), 8)])
def test_a_rank_keeps_to_its_cpus_whether_or_not_slurm_confines_it(processors, core_share, threads):
    config = RankConfig(settings=Settings(model="model"), deployment="", bind="", core_share=(1, 2), cpus=8)
    fitted = config.fitted(processors, neighbours=2)
    assert (fitted.core_share, fitted.settings.threads) == (core_share, threads)


@pytest.mark.parametrize(
    ("given", "is_rank"),
    [
        ({}, False),
        ({"PMI_RANK": "0"}, True),
        ({"OMPI_COMM_WORLD_RANK": "1"}, True),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}, False),
        ({"SLURM_PROCID": "0", "SLURM_STEP_ID": "0"}, True),
        ({"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"}, False),
        ({"PMI_RANK": "0", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "1"}, False),
    ],
    ids=["shell", "mpich", "open-mpi", "batch-shell", "srun", "salloc", "srun-pty"],
)
def test_a_process_knows_whether_it_is_a_rank(variables, given, is_rank):
    variables(**given)
    assert environment.is_rank() == is_rank
