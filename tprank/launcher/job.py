"""One run of mpirun or srun."""

import contextlib
import os
import signal
import subprocess
import time
from collections import deque
from functools import partial

import psutil

from tprank.errors import StartupError
from tprank.launcher import environment, events
from tprank.launcher.plan import Launch
from tprank.launcher.rank_config import QUIT, RankConfig
from tprank.protocol.keys import ServerKeys

_GRACE_SECONDS = 0.5


class MpiJob:
    """A launcher and its ranks, none of which outlives the supervisor.

    Rank 0 reads our end of its stdin, and leaves when told to or when it closes. Open MPI 5 doesn't pass the closing
    on, and a launcher that still waits for its nodes has no rank 0, so the launcher is also signalled when we die.
    """

    def __init__(self, launch: Launch, orders: RankConfig, keys: ServerKeys | None) -> None:
        self.name = launch.command[0].rpartition("/")[2]
        self.started = self.heard = time.monotonic()
        self.output: deque[str] = deque(maxlen=8)  # the launcher's own last words
        self.killed_at: float | None = None
        self._partial_line = b""
        self._terminated = False
        self._descendants: list[psutil.Process] = []
        try:
            self._process = subprocess.Popen(
                [*launch.command, *environment.python_command("tprank.rank"), orders.model_dump_json()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=environment.launcher_environment() | launch.variables,
                start_new_session=True,  # Ctrl-C is for the supervisor, which drains
                preexec_fn=partial(environment.die_with_parent, os.getpid(), signal.SIGTERM),
            )
        except OSError as error:
            raise StartupError(f"can't run {launch.command[0]}: {error.strerror}") from None
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        os.set_blocking(self.fileno(), False)
        self.at_end = False
        self.tell((keys.model_dump_json() if keys else "null").encode() + b"\n")

    def fileno(self) -> int:
        return self._stdout.fileno()

    def tell(self, line: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stdin.write(line)

    def read(self) -> list[events.Event]:
        while data := self._stdout.read(1 << 16):
            self._partial_line += data
        self.at_end = data is not None
        *lines, self._partial_line = self._partial_line.split(b"\n")
        found = []
        for line in lines:
            if event := events.parse(line):
                found.append(event)
                self.heard = time.monotonic()
            elif text := line.decode(errors="replace").strip("=- \r"):
                self.output.append(text)
        return found

    def kill(self) -> None:
        """Begin to end the job; `poll` sees it through."""
        if self.killed_at is None:
            self.killed_at = time.monotonic()
            with contextlib.suppress(psutil.Error):
                if self._process.returncode is None:
                    self._descendants = psutil.Process(self._process.pid).children(recursive=True)
            self.tell(QUIT)
            self._stdin.close()

    def poll(self) -> int | None:
        status = self._process.poll()
        if status is None and self.killed_at is not None:
            waited = time.monotonic() - self.killed_at
            if waited > 3 * _GRACE_SECONDS:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            elif waited > _GRACE_SECONDS and not self._terminated:
                self._terminated = True
                self._process.terminate()
        return status

    def close(self) -> None:
        for process in self._descendants:  # what is frozen, or hangs on a dead link, doesn't follow its launcher
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._stdin.close()
        self._stdout.close()
