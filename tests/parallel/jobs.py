"""Real MPI jobs for tests. The test process itself never starts MPI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_job(ranks, module, *arguments, timeout=900):
    """Run `python -m module arguments` on each rank, and return the job's stderr. An exception aborts the job."""
    mpirun = Path(sys.executable).with_name("mpirun")
    command = [mpirun, "-n", ranks, sys.executable, "-m", "mpi4py", "-m", module, *arguments]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        list(map(str, command)), cwd=Path(__file__).parents[2], env=environment, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            _, stderr = job.communicate(timeout=timeout)
        finally:
            job.terminate()  # unlike a kill, this lets mpirun end its ranks
    if job.returncode:
        pytest.fail(f"{module} on {ranks} ranks ended with status {job.returncode}:\n{stderr}")
    return stderr
