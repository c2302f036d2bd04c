"""Which of a replica's hosts can still be reached, and the replica that those make."""

import contextlib
import math
import os
import signal
import subprocess
import time

from tprank.launcher.plan import Launch
from tprank.settings import Settings


class RollCall:
    """Has the replica's own launcher run `true` on each host, since that is the way a rank would get there."""

    def __init__(self, launch: Launch, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._calls = {host: _call(launch.on([host])) for host in dict.fromkeys(launch.hosts)}

    def absent(self) -> list[str] | None:
        """The hosts that have failed or kept silent; None while some may yet answer."""
        statuses = {host: call.poll() if call else 1 for host, call in self._calls.items()}
        if None in statuses.values() and time.monotonic() < self._deadline:
            return None
        self.close()
        return [host for host, status in statuses.items() if status != 0]

    def close(self) -> None:
        for call in self._calls.values():
            if call and call.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(call.pid, signal.SIGKILL)
                call.wait()


def _call(launch: Launch) -> subprocess.Popen[bytes] | None:
    try:
        return subprocess.Popen(
            [*launch.command, "true"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=launch.environment,
            start_new_session=True,
        )
    except OSError:
        return None


def without(absent: list[str], launch: Launch, settings: Settings) -> tuple[Launch, Settings]:
    """The replica on its other hosts, each with the ranks that it had, and with its stages fewer in proportion."""
    kept = [rank for rank, host in enumerate(launch.hosts) if host not in absent]
    changes: dict[str, object] = {"stages": math.ceil(settings.stages * len(kept) / launch.ranks)}
    if shares := settings.shares:
        changes["balance"] = ",".join(f"{shares[rank]:g}" for rank in kept)
    return launch.on([launch.hosts[rank] for rank in kept]), settings.model_copy(update=changes)
