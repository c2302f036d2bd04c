"""`tprank status --wait` and `wait_ready` end when the deployment or its Slurm job has died, and only then."""

import asyncio
import json
import os
import socket
import subprocess
import threading
import time

import pytest
from typer.testing import CliRunner

import tprank
from tests.launcher.harness import kill, serving, wait_gone
from tests.support import MPIRUN, TPRANK, background, cli, wait_until
from tprank.cli import app
from tprank.client import run_monitor
from tprank.client.run_monitor import RunMonitor
from tprank.protocol.endpoint import RunRecord

FAILURE = RunRecord(host="elsewhere", pid=1, cause="no weights")
FAILED = "the deployment failed: no weights"


@pytest.fixture
def path(state_dir):
    return state_dir / "mine.json"


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(run_monitor, "GRACE_SECONDS", 0)


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """Slurm's programs as scripts, and the way to set the state of job 7 and the ids of the user's queued jobs."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(run_monitor, "SLURM_POLL_SECONDS", 0)
    (tmp_path / "a log").write_text("starting\nError: \x1b[31mNo such option\n\n")

    def queue(state, queued=""):
        job = f"JobId=7\n   JobState={state} Reason=None\n   Requeue=1 ExitCode=2:0\n   StdErr={tmp_path}/a log"
        scontrol = f"echo '{job}'" if state else "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
        for name, script in {"scontrol": scontrol, "squeue": f"echo '{queued}'"}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho >>{tmp_path}/questions\n{script}\n")
            (tmp_path / name).chmod(0o700)

    return queue


@pytest.mark.parametrize(
    ("launcher", "flags"), [([], ["served", "--json"]), ([MPIRUN, "-n", 2], ["--watch"])], ids=["supervised", "bare"]
)
def test_the_wait_ends_with_the_cause_of_a_failed_start(tmp_path, launcher, flags):
    waiting = [*TPRANK, "status", "--wait", *flags]
    with (
        background(waiting, tmp_path / "out", env=os.environ | {"TPRANK_STATE_DIR": str(tmp_path)}) as waiter,
        serving(tmp_path, "./no-such-folder", launcher=launcher),
    ):
        assert waiter.wait(60) == 1
    last = (tmp_path / "out").read_text().splitlines()[-1]
    assert "not a folder" in (json.loads(last)["error"] if "--json" in flags else last)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-such-flag", "--name", "mine"], "No such option: --no-such-flag"),
        (["--name", "mine", "--max-model-len=9"], "--max-model-len. That is vLLM's; use --max-context"),
        (["--name=mine", "--weights", "int3"], "int3"),
        (["--name", "mine", "--threads"], "requires an argument"),
        (["--name", "mine", "-n", "1", "--stages", "2"], "each stage needs a rank"),
        (["--endpoint-file", "state/mine.json", "--name", "a/b"], "should be letters"),
    ],
)
def test_a_usage_error_of_serve_ends_the_wait(path, monkeypatch, tmp_path, flags, cause):
    monkeypatch.chdir(tmp_path)
    monitors = RunMonitor(path), RunMonitor(None)
    assert CliRunner().invoke(app, ["serve", *flags]).exit_code == 2
    assert [cause in monitor.ending() for monitor in monitors] == [True, True]


def test_a_bad_option_of_a_named_server_in_python_ends_the_wait(path):
    monitor, any_monitor = RunMonitor(path), RunMonitor(None)
    with pytest.raises(tprank.StartupError):
        tprank.serve("any", wieghts="int8")  # a private one is nobody else's business
    assert any_monitor.ending() is None
    with pytest.raises(tprank.StartupError):
        tprank.serve("any", name="mine", wieghts="int8")
    assert "wieghts: this is not an option" in monitor.ending()


def test_neither_help_nor_a_rivals_usage_error_leaves_a_record(path, tiny_server):
    assert CliRunner().invoke(app, ["serve", "--name", "mine", "--help"]).exit_code == 0
    assert RunRecord.read(path) is None
    record = RunRecord.read(tiny_server.endpoint_file)
    assert CliRunner().invoke(app, ["serve", "--endpoint-file", str(tiny_server.endpoint_file), "-x"]).exit_code == 2
    assert RunRecord.read(tiny_server.endpoint_file) == record


def test_a_supervisor_that_is_killed_while_it_loads_ends_the_wait(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model) as server:
        wait_until(server.endpoint_file.exists)
        monitor = RunMonitor(server.endpoint_file)
        assert monitor.ending() is None
        family = server.family()
        kill(server.process.pid)
        wait_gone(family)
        assert monitor.ending() == f"the deployment's process, {family[0]} on {socket.gethostname()}, was killed"


def test_a_wait_after_a_failure_says_so_while_it_waits_for_another_start(path):
    FAILURE.write(path)
    run = cli("status", "mine", "--wait", "--timeout", 1)
    assert run.returncode == 1
    assert f"waiting for a new start; at the last one, {FAILED}" in run.stderr
    assert "no server was ready after 1 s" in run.stderr


def test_a_failure_during_the_wait_ends_it_at_once(path):
    monitors = RunMonitor(path), RunMonitor(None)
    assert [monitor.ending() for monitor in monitors] == [None, None]
    FAILURE.write(path)
    assert [monitor.ending() for monitor in monitors] == [FAILED, FAILED]


@pytest.mark.parametrize(
    "wait",
    [lambda: tprank.Client("mine").wait_ready(60), lambda: asyncio.run(tprank.AsyncClient().wait_ready(60))],
    ids=["blocking", "asyncio"],
)
def test_a_failure_ends_a_programs_wait_with_its_cause(path, wait):
    threading.Timer(1, FAILURE.write, [path]).start()
    with pytest.raises(tprank.ServerUnavailable, match=FAILED):
        wait()


def test_a_dead_slurm_job_ends_a_programs_wait(path, queue, no_grace):
    queue("TIMEOUT")
    with pytest.raises(tprank.ServerUnavailable, match="Slurm job 7 has ended as TIMEOUT"):
        tprank.Client("job-7").wait_ready(60)


def test_a_wait_that_is_given_up_leaves_no_thread(path):
    async def give_up():
        async with tprank.AsyncClient("mine") as client:
            await asyncio.wait_for(client.wait_ready(), 0.5)

    with pytest.raises(TimeoutError):
        asyncio.run(give_up())
    wait_until(lambda: "tprank-wait" not in [thread.name for thread in threading.enumerate()])


def test_an_earlier_failure_counts_only_if_no_new_start_replaces_it(path, monkeypatch):
    FAILURE.write(path)
    monitor = RunMonitor(path)
    assert monitor.ending() is None
    monkeypatch.setattr(run_monitor, "GRACE_SECONDS", 0)
    assert monitor.ending() == FAILED
    RunRecord.of_this_process().write(path)
    assert monitor.ending() is None


def test_a_failure_of_long_ago_does_not_count(path, no_grace):
    FAILURE.write(path)
    os.utime(path.with_name(".mine.json.run"), (0, time.time() - 3600))
    assert RunMonitor(path).ending() is None


def test_a_stop_before_it_is_ready_ends_the_wait(path, no_grace):
    (record := RunRecord.of_this_process()).write(path)
    monitor = RunMonitor(path)
    assert monitor.ending() is None
    record.remove(path)
    assert monitor.ending() == "the deployment was stopped before it was ready"


def test_a_process_on_another_host_is_not_taken_for_dead(path, no_grace):
    with subprocess.Popen(["true"]) as gone:
        RunRecord(host="elsewhere", pid=gone.pid).write(path)
    assert RunMonitor(path).ending() is None


def test_a_rivals_failure_does_not_count_against_a_live_deployment(path, no_grace, tiny_server):
    FAILURE.write(path)
    path.write_text(tiny_server.endpoint_file.read_text())
    assert (RunMonitor(path).ending(), RunMonitor(None).ending()) == (None, None)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("PENDING", None),
        ("RUNNING", None),
        ("COMPLETING", None),
        ("FAILED", "Slurm job 7 has ended as FAILED with status 2: {log} ends with: Error: \\x1b[31mNo such option"),
        ("TIMEOUT", "Slurm job 7 has ended as TIMEOUT: {log} ends with: Error: \\x1b[31mNo such option"),
        (None, "Slurm knows no job 7, as happens minutes after one has ended"),
    ],
)
@pytest.mark.parametrize("known_by", ["name", "option", "record"])
def test_slurm_says_whether_a_job_has_died(path, tmp_path, queue, no_grace, known_by, state, expected):
    queue(state)
    if known_by == "record":
        RunRecord(host="elsewhere", pid=1, job="7").write(path)
    monitor = RunMonitor(path.with_stem("job-7") if known_by == "name" else path, "7" if known_by == "option" else None)
    assert monitor.ending() == (expected and expected.format(log=tmp_path / "a log"))


def test_a_failed_job_does_not_count_while_a_later_one_is_queued(path, queue, no_grace):
    FAILURE.model_copy(update={"job": "7"}).write(path)
    monitor = RunMonitor(path)
    queue("FAILED", queued="3\n12")
    assert monitor.ending() is None
    queue("FAILED", queued="3")
    assert monitor.ending() == "Slurm job 7 has ended as FAILED with status 2: no weights"


def test_a_job_that_is_cancelled_while_it_loads_is_named(path, queue, no_grace):
    (record := RunRecord(host="elsewhere", pid=1, job="7")).write(path)
    monitor = RunMonitor(path)
    queue("RUNNING")
    assert monitor.ending() is None
    record.remove(path)
    queue("CANCELLED")
    assert monitor.ending().startswith("Slurm job 7 has ended as CANCELLED")


def test_slurm_is_not_asked_at_every_look(path, tmp_path, queue, monkeypatch):
    monkeypatch.setattr(run_monitor, "SLURM_POLL_SECONDS", 600)
    queue("PENDING")
    monitor = RunMonitor(path, "7")
    assert [monitor.ending() for _ in range(5)] == [None] * 5
    assert (tmp_path / "questions").read_text() == "\n"
