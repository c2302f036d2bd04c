"""Whether a deployment that isn't ready can still become so, by its run record and by Slurm's account of its job."""

import math
import re
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from tprank.client import discovery, slurm_jobs
from tprank.errors import TprankError
from tprank.protocol import run_record
from tprank.protocol.address import Address
from tprank.protocol.run_record import RunRecord

GRACE_SECONDS = 10
"""The time that a `serve` which starts together with the wait has, to replace the record of an earlier run."""

RECENT_SECONDS = 600
"""A run that was over when the wait began, with a record older than this, is not the one that is awaited."""

SLURM_POLL_SECONDS = 5

Answer = TypeVar("Answer")


class RunMonitor:
    """The state of one wait. With no `location`, it follows the state directory's latest run."""

    def __init__(self, location: Path | Address | None, job: str | None = None) -> None:
        self.last_ending: str | None = None  # of the latest run, even while another may follow
        self._location = location
        self._job = job
        self._began = time.monotonic()
        self._followed: Path | None = None  # the endpoint file of a run that we saw before it ended
        self._followed_job: str | None = None
        self._found = RunRecord.read(path) if (path := self._path()) else None
        self._status_of = _Throttled(slurm_jobs.status_of)
        self._has_later_job = _Throttled(slurm_jobs.has_later_job)

    def ending(self) -> str | None:
        """Why further waiting is of no use; None while the deployment may still come."""
        path = self._path()
        record = RunRecord.read(path) if path else None
        if record and self._job not in (None, record.job):
            record = None
        self.last_ending = self._explain(path, record)
        if self.last_ending is None:
            if record and not record.cause:
                self._followed, self._followed_job = path, record.job
            return None
        return self.last_ending if self._is_final(path, record) and not self._is_served(path) else None

    def _path(self) -> Path | None:
        if self._location is None:
            return self._followed or run_record.latest()
        return self._location if isinstance(self._location, Path) else None

    def _explain(self, path: Path | None, record: RunRecord | None) -> str | None:
        """How the latest run has ended, if it has."""
        named = re.fullmatch(r"job-([0-9]+)\.json", path.name) if path else None
        job = record.job if record else self._job or self._followed_job or (named[1] if named else None)
        status = self._status_of(job) if job else None
        if status and status.ending:
            return ": ".join(filter(None, [status.ending, (record and record.cause) or status.last_words()]))
        if status and status.state != slurm_jobs.RUNNING:  # it is queued, or may be about to be requeued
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
        if time.time() - run_record.written_at(path) > waited + RECENT_SECONDS:
            return False
        return not (record.job and self._has_later_job(record.job))

    def _is_served(self, path: Path | None) -> bool:
        """A deployment that answers is alive, whatever a rival for its name has recorded."""
        if self._location is None:
            return any(alive for _, _, alive in discovery.deployments())
        return path is not None and is_served(path)


def is_served(endpoint_file: Path) -> bool:
    try:
        return discovery.are_alive([discovery.read(endpoint_file)])[0]
    except TprankError:
        return False


class _Throttled(Generic[Answer]):
    """A question about a job, whose answer is reused for a while: every question loads the cluster's controller."""

    def __init__(self, ask: Callable[[str], Answer]) -> None:
        self._ask = ask
        self._answers: dict[str, Answer] = {}
        self._expiry = -math.inf

    def __call__(self, job: str) -> Answer:
        if job not in self._answers or time.monotonic() > self._expiry:
            self._answers = {job: self._ask(job)}
            self._expiry = time.monotonic() + SLURM_POLL_SECONDS
        return self._answers[job]


def _is_running(pid: int) -> bool:
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # a zombie's is empty
    except OSError:
        return False
