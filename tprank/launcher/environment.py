"""What this process can tell from its environment, and what its children need in theirs."""

import ctypes
import os
import re
import signal
import sys
import sysconfig
from pathlib import Path

from tprank.settings import API_KEY_VARIABLE

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)

_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_OUTER_SHAPE = re.compile(
    r"PMI_(RANK|SIZE|FD|PORT|ID|JOBID)|OMPI_COMM_WORLD_\w+|"
    r"SLURM_(STEP_?ID|NTASKS_PER_\w+|CPUS_PER_(TASK|GPU)|TRES_PER_TASK|DISTRIBUTION|CPU_BIND\w*|PTY_\w+)|"
    r"SLURM_(GRES|GPUS|GPUS_PER_\w+)|"
    r"SLURM_STDOUTMODE|SRUN_OUTPUT"  # the ranks' events would go to a file
)
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here
_PR_SET_PDEATHSIG = 1


def in_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def in_slurm_step() -> bool:
    """Whether srun started this process as a task. A batch shell has SLURM_PROCID too, and so has `srun --pty`."""
    return step_holds_cpus() and "SLURM_PTY_PORT" not in os.environ


def step_holds_cpus() -> bool:
    """Whether this process is in a step that other steps would wait for."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdigit() and int(step) < _SPECIAL_STEPS


def is_rank() -> bool:
    """Whether an MPI launcher started this process."""
    return in_slurm_step() or ("SLURM_PTY_PORT" not in os.environ and any(name in os.environ for name in _RANK[:3]))


def launched_rank() -> int:
    return _number(_RANK, 0)


def launched_size() -> int:
    """How many tasks the launcher started, whatever MPI makes of it."""
    return _number(_SIZE, 1) if is_rank() else 1


def launched_on_several_hosts() -> bool:
    """What the launcher says, which can be asked before MPI starts."""
    size = launched_size()
    in_step = len(os.environ["SLURM_GTIDS"].split(",")) if "SLURM_GTIDS" in os.environ else size
    return _number(_LOCAL_SIZE, in_step) < size


def _number(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), default)


def die_with_parent(parent: int, number: signal.Signals) -> None:
    """Have the kernel send this process, just forked from `parent`, a signal when the thread that forked it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))
    if os.getppid() != parent:
        os._exit(1)


def python_command(module: str) -> list[str]:
    """The command for a module of this very package, even beside a folder named tprank. Needs `child_environment`."""
    return [sys.executable, "-P", "-m", module]


def child_environment() -> dict[str, str]:
    environment = dict(os.environ)
    home = Path(__file__).resolve().parents[2]
    if home != Path(sysconfig.get_path("platlib")).resolve():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), environment.get("PYTHONPATH")]))
    return environment


def launcher_environment() -> dict[str, str]:
    """The environment for mpirun or srun, without what would give their tasks the shape of the outer job or task."""
    environment = child_environment()
    environment.pop(API_KEY_VARIABLE, None)  # a launcher may repeat its environment in a command line
    return {name: value for name, value in environment.items() if not _OUTER_SHAPE.fullmatch(name)}
