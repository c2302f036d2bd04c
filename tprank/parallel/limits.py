"""The memory and processor time that this process may use, control groups included."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be taken without swapping or meeting a control group's limit."""
    available: float = psutil.virtual_memory().available
    for folder in _control_groups(root, "memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (allowed := _number(folder / limit)) is not None:
                words = _read(folder / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                # Cached files count as usage, a checkpoint just read among them, but the kernel gives them up.
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                available = min(available, allowed - (_number(folder / usage) or 0) + cached)
    return max(0, int(available))


def cpu_quota(root: Path = ROOT) -> float:
    """The cores' worth of time that the control groups allow; infinite if they set no limit."""
    cores = math.inf
    for folder in _control_groups(root, "cpu"):
        words = _read(folder / "cpu.max").split()
        quota, period = words or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            cores = min(cores, int(quota) / int(period))
    return cores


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
