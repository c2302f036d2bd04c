"""The launch scripts, their arguments and their variables. `conftest.py` starts a real server with serve.sh."""

import shutil
from importlib.metadata import metadata

import pytest

from .checkpoints import DECODER
from .harness import LAUNCH, run

TOOLS = ["bash", "cat", "cksum", "cp", "dirname", "head", "mkdir", "stat"]


@pytest.fixture
def site(tmp_path):
    """Runs a script on a host that has no tprank on PATH, and returns the calls of its Python, Slurm and tprank.

    These only note their arguments. Making an environment makes its Python and its tprank, which exits with $STATUS.
    """
    commands, log = tmp_path / "bin", tmp_path / "calls"
    commands.mkdir()
    for name in TOOLS:
        (commands / name).symlink_to(shutil.which(name))
    venv = '[[ "$1 $2" != "-m venv" ]] || { mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$TPRANK" "$3/bin/tprank"; }'
    for name, rest in {"my-python": venv, "squeue": "", "scontrol": "", "my-tprank": 'exit "$STATUS"'}.items():
        (commands / name).write_text(f'#!/usr/bin/env bash\necho "${{0##*/}} $*" >>"$CALLS"\n{rest}\n')
        (commands / name).chmod(0o755)

    def run_script(name, *arguments, status=0, **variables):
        variables |= {"PATH": commands, "PYTHON": "my-python", "TPRANK_VENV": tmp_path / "venv"}
        variables |= {"CALLS": log, "STATUS": status, "TPRANK": commands / "my-tprank"}
        log.write_text("")
        interpreter = ["bash"] if name.endswith(".sbatch") else []  # sbatch doesn't need them to be executable
        run(*interpreter, LAUNCH / name, *arguments, status=status, **variables)
        return log.read_text().splitlines()

    return run_script


@pytest.mark.parametrize(("mpi", "has_wheel"), [("wheel", True), ("system", False)])
def test_setup(site, tmp_path, mpi, has_wheel):
    calls = site("setup.sh", "--mpi", mpi, "--extra", "dev")
    assert f"my-python -m venv {tmp_path / 'venv'}" in calls
    (install,) = (call.replace(str(tmp_path), "") for call in calls if " pip install " in call)
    assert ["http" in install, "dev" in install, "mpich" in install] == [True, True, has_wheel]


def test_the_extras():
    assert {"dev", "http", "mpich"} <= set(metadata("tprank").get_all("Provides-Extra"))


@pytest.mark.parametrize("command", ["serve", "demo"])
def test_a_script_sets_up_and_runs_its_command(site, command):
    assert site(f"{command}.sh", "MODEL")[-1] == f"tprank {command} MODEL"


def test_the_demo_gets_as_far_as_the_chosen_mpirun():
    assert "absent-mpirun" in run(LAUNCH / "demo.sh", DECODER, status=1, TPRANK_MPIRUN="absent-mpirun").stderr


def test_serve_sbatch(site):
    site("setup.sh")
    assert "tprank serve MODEL --replicas 2" in site("serve.sbatch", "MODEL", "--replicas", 2, SLURM_JOB_ID=7)


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (75, True)])
def test_batch_sbatch(site, status, requeued):
    site("setup.sh")
    slurm = {"SLURM_JOB_ID": 9, "SLURM_ARRAY_JOB_ID": 7, "SLURM_ARRAY_TASK_ID": 2}
    calls = site("batch.sbatch", "MODEL", "in", "out-%a", "--shard", "%a/4", status=status, **slurm)
    (batch,) = (call.split() for call in calls if call.startswith("tprank batch "))
    assert {"--model", "MODEL", "in", "out-2", "--shard", "2/4"} <= set(batch)
    assert ("scontrol requeue 7_2" in calls) == requeued
