"""Layouts of clusters that are larger than the tests' own, and the variables by which a process knows its role."""

import os

import pytest

from tprank.errors import StartupError
from tprank.launcher import environment, slurm
from tprank.launcher.orders import Orders
from tprank.launcher.plan import deal, plan
from tprank.settings import Settings

JOB = {"JOB_ID": "7", "JOB_NODELIST": "n[1-3]", "JOB_CPUS_PER_NODE": "32(x2),16", "MPI_TYPE": "pmix"}


@pytest.fixture
def variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM", "PMI", "OMPI_")):
            monkeypatch.delenv(name)
    return lambda **values: [monkeypatch.setenv(name, value) for name, value in values.items()]


@pytest.fixture
def in_job(variables, monkeypatch):
    def scontrol(*command):
        return "n1\nn2\nn3\n" if "hostnames" in command else f"NodeName={command[-1]} NodeAddr={command[-1]}-ib"

    def in_job(settings, **job):
        variables(**{f"SLURM_{name}": value for name, value in (JOB | job).items()})
        return plan(Settings.from_options("model", **settings))

    monkeypatch.setattr(slurm, "ask", scontrol)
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
    assert list(map("".join, deal({"a": 2, "b": 2}, ranks, replicas, spread=spread))) == expected


def test_replicas_that_overlap_on_a_host_take_different_shares_of_it(tmp_path, variables):
    (tmp_path / "hosts").write_text("a:3\nb:3\nc:2\n")
    launches = plan(Settings.from_options("model", hostfile=tmp_path / "hosts", replicas=4))
    assert [launch.slot for launch in launches] == [(0, 3), (1, 3), (2, 3), (0, 1)]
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


def test_the_users_launcher_arguments_come_last_as_words(in_job):
    assert in_job({"launcher_args": "--comment 'a; b'"})[0].command[-2:] == ["--comment", "a; b"]


def test_srun_needs_a_job_and_takes_no_hostfile(in_job):
    with pytest.raises(StartupError, match="needs a Slurm job"):
        plan(Settings.from_options("model", launcher="srun"))
    with pytest.raises(StartupError, match="leave --hostfile out"):
        in_job({"launcher": "srun", "hostfile": "hosts"})


@pytest.mark.parametrize(("processors", "slot", "threads"), [(16, (0, 1), None), (64, (1, 2), 8)])
def test_a_rank_keeps_to_its_cpus_whether_or_not_slurm_confines_it(processors, slot, threads):
    orders = Orders(settings=Settings(model="model"), deployment="", bind="", slot=(1, 2), cpus=8)
    fitted = orders.fitted(processors, neighbours=2)
    assert (fitted.slot, fitted.settings.threads) == (slot, threads)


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
