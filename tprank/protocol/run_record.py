"""The run record: which process and Slurm job are behind an endpoint file, and why they failed.

It is there before the endpoint file, and after a failure it stays, so that whoever waits for the deployment can learn
that it won't come. It is only a courtesy: a deployment runs without one.
"""

import contextlib
import math
import os
import socket
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from tprank.protocol.endpoint import state_directory
from tprank.protocol.keys import write_private
from tprank.terminal import one_line


class RunRecord(BaseModel, frozen=True):
    host: str
    pid: int
    job: str | None = Field(None, pattern=r"^[0-9]+$")  # Slurm's id
    cause: str | None = None  # of the failure; None while it runs, or if it was killed

    @classmethod
    def of_this_process(cls, cause: str | None = None) -> Self:
        job = os.environ.get("SLURM_JOB_ID", "")
        text = cause and one_line(cause)
        return cls(host=socket.gethostname(), pid=os.getpid(), job=job if job.isdecimal() else None, cause=text)

    @classmethod
    def read(cls, endpoint_file: Path) -> Self | None:
        try:
            return cls.model_validate_json(_path(endpoint_file).read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, endpoint_file: Path) -> None:
        with contextlib.suppress(OSError):  # the endpoint file meets the same fault, and reports it
            write_private(_path(endpoint_file), self.model_dump_json())

    def remove(self, endpoint_file: Path) -> None:
        """Unless a later run has replaced it."""
        if self.read(endpoint_file) == self:
            with contextlib.suppress(OSError):
                _path(endpoint_file).unlink()


def written_at(endpoint_file: Path) -> float:
    try:
        return _path(endpoint_file).stat().st_mtime
    except OSError:
        return -math.inf


def latest() -> Path | None:
    """The endpoint file, which may not exist, of the state directory's newest record."""
    records = state_directory().glob(".*.json.run")
    return max((path.with_name(path.stem[1:]) for path in records), key=written_at, default=None)


def _path(endpoint_file: Path) -> Path:
    return endpoint_file.parent / f".{endpoint_file.name}.run"
