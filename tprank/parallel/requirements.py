"""The least that a deployment needs of its account or container.

Below it MPI, ZeroMQ and the dynamic loader abort or crash, and name no cause. Imports neither MPI nor torch.
"""

import os
import resource
import sys
from pathlib import Path

from tprank.errors import StartupError
from tprank.parallel import limits

_WANTED_FILES = 2**16  # a socket for each client; far more would slow programs that close every descriptor in turn
_LEAST_FILES = 64
_LEAST_FILE_BYTES = 5 << 20  # UCX keeps its buffers in one file
_LEAST_SHARED_BYTES = 2 << 20
_LEAST_ADDRESS_SPACE = 512 << 20
_SUPERVISOR_TASKS = 14  # its own threads, the launcher and a client
_RANK_TASKS = 7
_OWNERS_RIGHTS = 0o700


def require_supervisor_room(local_ranks: int) -> None:
    """Refuses to launch unless this host's limits leave room for the supervisor and so many ranks."""
    _require_files()
    needed, left = _SUPERVISOR_TASKS + _RANK_TASKS * local_ranks, limits.tasks_left()
    if left < needed:
        raise StartupError(
            f"serving needs {needed} more processes and threads, and the limits leave {max(0, left):.0f}: raise "
            "`ulimit -u` or the container's limit (docker run --pids-limit), or use fewer ranks"
        )
    umask = os.umask(0o077)
    os.umask(umask)
    if umask & _OWNERS_RIGHTS:
        raise StartupError(f"the umask {umask:04o} would lock you out of your own new files: use `umask 077`")
    try:
        Path.cwd()
    except OSError:
        raise StartupError("the working folder has been deleted, and MPI needs one: change to another") from None


def require_rank_room(mpi_library: str) -> None:
    """Refuses to start MPI unless this process's limits leave room for a rank."""
    _require_files()
    limit, left = limits.address_space() or ("", _LEAST_ADDRESS_SPACE)
    if left < _LEAST_ADDRESS_SPACE:
        raise StartupError(f"{limit} leaves a rank no room to load its libraries: raise it to 2 GB beyond the weights")
    if "MPICH" not in mpi_library or sys.platform != "linux":  # the figures below are MPICH's
        return
    if limits.soft_limit(resource.RLIMIT_FSIZE) < _LEAST_FILE_BYTES:
        raise StartupError(f"MPI needs files of {_LEAST_FILE_BYTES >> 20} MB for its shared memory: raise `ulimit -f`")
    if limits.shared_memory_left() < _LEAST_SHARED_BYTES:
        raise StartupError(
            f"MPI needs {limits.SHARED_MOUNT}, which is missing, read-only or full: give it 64 MB or more "
            "(docker run --shm-size)"
        )


def _require_files() -> None:
    """Raises the soft limit on open files as far as is of use, and refuses a hard one that is too low."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if limits.soft_limit(resource.RLIMIT_NOFILE) < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    if most < _LEAST_FILES:
        raise StartupError(f"serving needs {_LEAST_FILES} open files, and `ulimit -n` allows {most}: raise it")
