"""Whether a deployment that isn't ready can still become so, by its run record and by Slurm's account of its job."""

import math
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tprank.client import discovery
from tprank.protocol.address import Address
from tprank.protocol.endpoint import RunRecord, latest_run, run_written_at
from tprank.terminal import one_line

GRACE_SECONDS = 10
"""The time that a `serve` which starts together with the wait has, to replace the record of an earlier run."""

RECENT_SECONDS = 600
"""A run that was over when the wait began, with a record older than this, is not the one that is awaited."""

SLURM_POLL_SECONDS = 5

_LOOK_SECONDS = 0.25
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")
_ANSWER_SECONDS = 5
_TAIL_BYTES = 1000


class RunMonitor:
    """Follows a deployment's runs for one wait. With no `location`, it follows the state directory's latest run."""

    def __init__(self, location: Path | Address | None, job: str | None = None) -> None:
        self._last_ending: str | None = None  # of the latest run, even while another may follow
        self._location = location
        self._job = job
        self._began = time.monotonic()
        self._followed: Path | None = None  # the endpoint file of a run that we saw before it ended
        self._followed_job: str | None = None
        self._found = RunRecord.read(path) if (path := self._path()) else None
        self._status_of, self._has_later_job = cache(_status_of), cache(_has_later_job)
        self._asked = -math.inf

    def follow(self, ready: Future[Any], tell: Callable[[str], None]) -> str | None:
        """The `ending`, as soon as there is one; None once `ready` is done. `tell` gets the endings of earlier runs."""
        told = None
        while not wait([ready], _LOOK_SECONDS).done and not ready.cancelled():
            if ending := self.ending():
                return ending
            if self._last_ending and self._last_ending != told:
                tell(told := self._last_ending)
        return None

    def ending(self) -> str | None:
        """Why further waiting is of no use; None while the deployment may still come."""
        if time.monotonic() - self._asked > SLURM_POLL_SECONDS:  # every question loads the cluster's controller
            self._status_of.cache_clear()
            self._has_later_job.cache_clear()
            self._asked = time.monotonic()
        path = self._path()
        record = RunRecord.read(path) if path else None
        if record and self._job not in (None, record.job):
            record = None
        self._last_ending = self._explain(path, record)
        if self._last_ending is None:
            if record and not record.cause:
                self._followed, self._followed_job = path, record.job
            return None
        return self._last_ending if self._is_final(path, record) and not self._is_served(path) else None

    def _path(self) -> Path | None:
        if self._location is None:
            return self._followed or latest_run()
        return self._location if isinstance(self._location, Path) else None

    def _explain(self, path: Path | None, record: RunRecord | None) -> str | None:
        """How the latest run has ended, if it has."""
        named = re.fullmatch(r"job-([0-9]+)\.json", path.name) if path else None
        job = record.job if record else self._job or self._followed_job or (named[1] if named else None)
        status = self._status_of(job) if job else None
        if status and status.ending:
            return ": ".join(filter(None, [status.ending, (record and record.cause) or status.last_words()]))
        if status and status.state != "RUNNING":  # it is queued, or may be about to be requeued
            return None
        if record is None:
            return "the deployment was stopped before it was ready" if self._followed else None
        if record.cause:
            return f"the deployment failed: {record.cause}"
        if record.host == socket.gethostname() and not _is_running(record.pid):
            return f"the deployment's process, {record.pid} on {record.host}, was killed"
        return None

    def _is_final(self, path: Path | None, record: RunRecord | None) -> bool:
        """Whether the run that has ended is the awaited one, rather than one before it."""
        if self._job or (record and (self._followed or record != self._found)):
            return True
        waited = time.monotonic() - self._began
        if waited < GRACE_SECONDS:
            return False
        if path is None or record is None or path.stem == f"job-{record.job}":
            return True
        if time.time() - run_written_at(path) > waited + RECENT_SECONDS:
            return False
        return not (record.job and self._has_later_job(record.job))

    def _is_served(self, path: Path | None) -> bool:
        """A deployment that answers is alive, whatever a rival for its name has recorded."""
        if self._location is None:
            return any(alive for _, _, alive in discovery.deployments())
        return path is not None and discovery.is_served(path)


def _is_running(pid: int) -> bool:
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # a zombie's is empty
    except OSError:
        return False


@dataclass(frozen=True)
class _SlurmStatus:
    state: str
    ending: str | None = None  # a sentence, if the job is over
    log: Path | None = None

    def last_words(self) -> str:
        """Where the job's log is, with its last line if we can read that."""
        if self.log is None:
            return ""
        try:
            with self.log.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                line = file.read(_TAIL_BYTES).strip().rpartition(b"\n")[2]
        except OSError:
            return ""
        return f"{self.log} ends with: {one_line(line.decode(errors='replace'))}" if line else ""


def _status_of(job: str) -> _SlurmStatus | None:
    """Slurm's account of a job; None where Slurm can't be asked."""
    answer = _ask("scontrol", "show", "job", job)
    if "Invalid job id" in answer:
        return _SlurmStatus("UNKNOWN", f"Slurm knows no job {job}, as happens minutes after one has ended")
    found = re.search(r"^ +JobState=(\w+) .*?\bExitCode=(\d+):", answer, re.MULTILINE | re.DOTALL)
    if found is None:
        return None
    state, code = found.groups()
    if state not in _ENDED:
        return _SlurmStatus(state)
    log = re.search(r"^ +StdErr=(.+)", answer, re.MULTILINE)
    status = f" with status {code}" if state == "FAILED" and code != "0" else ""
    return _SlurmStatus(state, f"Slurm job {job} has ended as {state}{status}", Path(log[1]) if log else None)


def _has_later_job(job: str) -> bool:
    """Whether this user has a job in the queue that was submitted after `job`."""
    queued = re.findall(r"^\d+$", _ask("squeue", "--me", "--noheader", "--format=%A"), re.MULTILINE)
    return any(int(other) > int(job) for other in queued)


def _ask(*command: str) -> str:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(result.stderr if result.returncode else result.stdout)
