"""What Slurm says of a job, to a client outside it."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tprank.terminal import one_line

RUNNING = "RUNNING"

_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")
_ANSWER_SECONDS = 5
_TAIL_BYTES = 1000


@dataclass(frozen=True)
class JobStatus:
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


def status_of(job: str) -> JobStatus | None:
    """None where Slurm can't be asked."""
    answer = _ask("scontrol", "show", "job", job)
    if "Invalid job id" in answer:
        return JobStatus("UNKNOWN", f"Slurm knows no job {job}, as happens minutes after one has ended")
    found = re.search(r"^ +JobState=(\w+) .*?\bExitCode=(\d+):", answer, re.MULTILINE | re.DOTALL)
    if found is None:
        return None
    state, code = found.groups()
    if state not in _ENDED:
        return JobStatus(state)
    log = re.search(r"^ +StdErr=(.+)", answer, re.MULTILINE)
    status = f" with status {code}" if state == "FAILED" and code != "0" else ""
    return JobStatus(state, f"Slurm job {job} has ended as {state}{status}", Path(log[1]) if log else None)


def has_later_job(job: str) -> bool:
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
