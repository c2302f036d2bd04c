"""What this process may use, under its resource limits (ulimit) and its control groups."""

import contextlib
import math
import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")
SHARED_MOUNT = "/dev/shm"

_ADDRESS_LIMITS = {"ulimit -v": (resource.RLIMIT_AS, "vms"), "ulimit -d": (resource.RLIMIT_DATA, "data")}
"""The limits on what one process may map, touched or not, and psutil's name for what counts against each."""

_STRICT_OVERCOMMIT = 2


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be taken without swapping or meeting a control group's limit."""
    available: float = psutil.virtual_memory().available
    for folder in _control_groups(root, "memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),  # beyond it the kernel all but stops the group
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (allowed := _number(folder / limit)) is not None:
                words = _read(folder / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                # Cached files count as usage, a checkpoint just read among them, but the kernel gives them up.
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                available = min(available, allowed - (_number(folder / usage) or 0) + cached)
    if _number(root / "proc/sys/vm/overcommit_memory") == _STRICT_OVERCOMMIT:  # untouched pages count too
        kilobytes = dict(line.split()[:2] for line in _read(root / "proc/meminfo").splitlines())
        available = min(available, 1024 * (int(kilobytes["CommitLimit:"]) - int(kilobytes["Committed_AS:"])))
    return max(0, int(available))


def address_space() -> tuple[str, int] | None:
    """The tightest limit on what this process may map, if any: the command that sets it, and the bytes left."""
    found = []
    for name, (kind, usage) in _ADDRESS_LIMITS.items():
        allowed = soft_limit(kind)
        if allowed < math.inf:
            left = max(0, int(allowed) - getattr(psutil.Process().memory_info(), usage, 0))
            found.append((f"`{name} {int(allowed) >> 10}`", left))
    return min(found, key=lambda limit: limit[1], default=None)


def address_space_hint() -> str:
    """What to add to an error that such a limit may have caused."""
    limit = address_space()
    return f"; the process is held to {limit[0]}: raise that, or ask the scheduler for more memory" if limit else ""


def tasks_left(root: Path = ROOT) -> float:
    """How many more processes and threads may be started, under `ulimit -u` and the control groups."""
    left = math.inf
    for folder in _control_groups(root, "pids"):
        if (allowed := _number(folder / "pids.max")) is not None:
            left = min(left, allowed - (_number(folder / "pids.current") or 0))
    allowed_to_user = soft_limit(resource.RLIMIT_NPROC)
    if os.getuid() and allowed_to_user < math.inf:  # it doesn't bind root
        left = min(left, allowed_to_user - _own_tasks())
    return left


def shared_memory_left() -> int:
    """The size of the largest file that can still be made in shared memory."""
    if not os.access(SHARED_MOUNT, os.W_OK):
        return 0
    return int(min(shutil.disk_usage(SHARED_MOUNT).free, soft_limit(resource.RLIMIT_FSIZE)))


def soft_limit(kind: int) -> float:
    """One of `resource`'s limits; infinite if it is not set."""
    allowed, _ = resource.getrlimit(kind)
    return math.inf if allowed == resource.RLIM_INFINITY else allowed


def cpu_quota(root: Path = ROOT) -> float:
    """The cores' worth of time that the control groups allow; infinite if they set no limit."""
    cores = math.inf
    for folder in _control_groups(root, "cpu"):
        words = _read(folder / "cpu.max").split()
        quota, period = words or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            cores = min(cores, int(quota) / int(period))
    return cores


def _own_tasks() -> int:
    """This user's threads, in all of their processes."""
    count = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            count += process.num_threads() if process.uids().real == os.getuid() else 0
    return count


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in version 2 or 1. Slurm limits the job, some levels above a task."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _number(path: Path) -> int | None:
    text = _read(path)
    return int(text) if text.isdigit() else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
