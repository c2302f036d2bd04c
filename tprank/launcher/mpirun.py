"""The mpirun command line, for MPICH and its relatives or for Open MPI."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tprank.errors import StartupError
from tprank.launcher import environment

_FORWARDED = ("HF_", "TPRANK_", "MPI4PY_", "UCX_", "CUDA_", "NCCL_", "GLOO_", "PYTHONPATH", "LD_LIBRARY_PATH")


def find() -> str:
    """The mpirun of the library that mpi4py will load: the one beside Python, unless MPI4PY_LIBMPI picks another."""
    if chosen := os.environ.get("TPRANK_MPIRUN"):
        if found := shutil.which(chosen):
            return found
        raise StartupError(f"TPRANK_MPIRUN is {chosen!r}, which is not a program")
    beside = Path(sys.executable).parent
    elsewhere = [folder for folder in os.get_exec_path() if Path(folder) != beside]
    folders = [*elsewhere, str(beside)] if os.environ.get("MPI4PY_LIBMPI") else [str(beside), *elsewhere]
    if found := shutil.which("mpirun", path=os.pathsep.join(folders)):
        return found
    raise StartupError("there is no mpirun: load your site's MPI module, or run `pip install mpich`")


def command(hosts: list[str]) -> list[str]:
    """What goes before the program, to start one rank on each of `hosts`."""
    mpirun = find()
    try:
        version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError as error:
        raise StartupError(f"can't run {mpirun}: {error.strerror}") from None
    places = ",".join(f"{host}:{count}" for host, count in Counter(hosts).items())
    words = [mpirun, "-n", str(len(hosts))]
    if "Open MPI" in version or "OpenRTE" in version:
        # Ranks bind themselves, to their whole share of the cores rather than to one.
        words += ["--host", places, "--oversubscribe", "--bind-to", "none"]
        words += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        names = [name for name in environment.launcher_environment() if name.startswith(_FORWARDED)]
        return words + [word for name in names for word in ("-x", name)]
    return words + ["-hosts", places] + (["-launcher", "fork"] if set(hosts) == {"localhost"} else [])
