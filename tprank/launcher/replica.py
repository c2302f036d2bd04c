"""One replica under supervision: its job, and the decision to start another."""

import math
import time
from typing import Any

from tprank.errors import StartupError
from tprank.launcher.deployment import Deployment
from tprank.launcher.display import Display
from tprank.launcher.events import Event
from tprank.launcher.identity import identity_of, require_identity
from tprank.launcher.job import MpiJob
from tprank.launcher.plan import Launch
from tprank.launcher.rank_config import DRAIN, RankConfig
from tprank.protocol.address import Address
from tprank.protocol.endpoint import READY, RESTARTING, STOPPED
from tprank.settings import Settings
from tprank.terminal import one_line, say

HEALTHY_SECONDS = 60
_FIRST_LAUNCH_SECONDS = 300
_RELOAD_SECONDS = 300  # beyond ten times the first load; ranks can't tell a slow load from a dead link
_PAUSE_SECONDS = 2
_SLACK_SECONDS = 4  # beyond a rank's own limit, so that a rank which can still speak names the cause


class Replica:
    def __init__(self, index: int, launch: Launch, settings: Settings, deployment: Deployment, display: Display):
        self.job: MpiJob | None = None
        self.info: dict[str, Any] | None = None  # from the first time that it was ready
        self.wants_stop = False
        self._index = index
        self._launch = launch
        self._settings = settings
        self._deployment = deployment
        self._display = display
        self._bind = deployment.bind_address(index)
        self._start_at = 0.0
        self._stop_by: float | None = None
        self._ready_at: float | None = None
        self._cause: str | None = None
        self._failures = 0
        self._launch_seconds: float | None = None
        self._reload_limit = math.inf
        self._attended = time.monotonic()

    @property
    def state(self) -> str:
        return self._deployment.endpoint.replicas[self._index].state

    @property
    def finished(self) -> bool:
        return self.job is None and self._start_at == math.inf

    def stop(self, *, drain: bool) -> None:
        self._start_at = math.inf
        if self.job and drain and self.state == READY:
            self._stop_by = self._stop_by or time.monotonic() + self._settings.drain_timeout + _SLACK_SECONDS
            self.job.tell(DRAIN)
        elif self.job:
            self._stop_by = 0.0
            self.job.kill()

    def attend(self) -> None:
        """Start, listen to or bury the job. Raises StartupError if the first one never got ready, or none will."""
        now = time.monotonic()
        away, self._attended = now - self._attended, now
        if self.job is None:
            if now >= self._start_at:
                self._start()
            return
        if away > _PAUSE_SECONDS:  # we were suspended, and the job may have been too
            self.job.heard += away
            self.job.started += away
        status = self.job.poll()
        for event in self.job.read():
            self._handle(self.job, event)
        if status is not None:
            self._bury(self.job, status)
        elif self._stop_by is not None and now > self._stop_by:
            self.job.kill()
        elif now - self.job.heard > (limit := self._silence_limit()):
            self._fail(self.job, f"rank 0 has been silent for {limit:.0f} s: a host or its link may be down")
        elif self._ready_at is None and now - self.job.started > self._reload_limit:
            self._fail(self.job, f"it is still not ready after {self._reload_limit:.0f} s")

    def _start(self) -> None:
        orders = RankConfig(
            settings=self._settings.model_copy(update={"ranks": self._launch.ranks}),
            deployment=self._deployment.endpoint.deployment,
            bind=str(self._bind),
            identity=self._deployment.identity,
            replica=self._index,
            slot=self._launch.slot,
            cpus=self._launch.cpus,
        )
        self._cause = self._ready_at = None
        self.job = MpiJob(self._launch, orders, self._deployment.keys)

    def _silence_limit(self) -> float:
        if self.info is None or self._launch_seconds is None:
            return _FIRST_LAUNCH_SECONDS
        return self._settings.stall_timeout + _SLACK_SECONDS + (0 if self._ready_at else 3 * self._launch_seconds)

    def _handle(self, job: MpiJob, event: Event) -> None:
        if job.killed_at is not None:
            return
        match event["event"]:
            case "bound":
                self._launch_seconds = self._launch_seconds or time.monotonic() - job.started
                self._bind = Address.parse(event["address"])  # a restart keeps the port
                address = self._deployment.public(self._bind, self._launch.host or event["host"])
                self._deployment.update(self._index, self.state, address)
            case "progress" if self._index == 0 and self.info is None:
                self._display.progress(event["done"], event["total"])
            case "ready":
                self._on_ready(job, event["info"])
            case "stopping":
                self.wants_stop = True
            case "failed":
                self._fail(job, event["cause"])

    def _on_ready(self, job: MpiJob, info: dict[str, Any]) -> None:
        try:  # replicas that start together can't be told beforehand
            require_identity(self._deployment.identity, info)
        except StartupError as error:
            self._fail(job, str(error))
            return
        self._deployment.identity = identity_of(info)
        self._ready_at = time.monotonic()
        if self.info:
            self._display.note(f"replica {self._index} is ready again after {self._ready_at - job.started:.1f} s")
        else:
            self.info, self._reload_limit = info, _RELOAD_SECONDS + 10 * (self._ready_at - job.started)
        self._deployment.update(self._index, READY)

    def _fail(self, job: MpiJob, cause: str) -> None:
        if self._cause is None:
            self._cause = one_line(cause)
            job.kill()
            if self.info:
                say(f"tprank: replica {self._index} failed: {self._cause}")
                self._deployment.update(self._index, RESTARTING)

    def _bury(self, job: MpiJob, status: int) -> None:
        if self._stop_by is None and not self.wants_stop:
            ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            self._fail(job, " ".join([f"{job.name} {ending}.", *job.output]))
        job.close()
        self.job = None
        self._start_at = math.inf
        if self._stop_by is not None or self.wants_stop:
            self._deployment.update(self._index, STOPPED)
            return
        if self.info is None:
            raise StartupError(str(self._cause))
        now = time.monotonic()
        if self._ready_at and now - self._ready_at > HEALTHY_SECONDS:
            self._failures = 0
        self._failures += 1
        if self._failures > self._settings.restarts:
            say(f"tprank: replica {self._index} has no restarts left (--restarts is {self._settings.restarts})")
            self._deployment.update(self._index, STOPPED)
            if all(replica.state == STOPPED for replica in self._deployment.endpoint.replicas):
                raise StartupError(f"no replica is left; the last failure was: {self._cause}")
            return
        # A job that had served comes back soon; one that can't even start is probably waiting for a repair.
        delay = min(0.125 * 2 ** min(self._failures, 3), 1) if self._ready_at else 2 ** min(self._failures, 5)
        say(f"tprank: restarting replica {self._index} in {delay:g} s ({self._failures} of {self._settings.restarts})")
        self._start_at = now + delay
        self._deployment.endpoint.replicas[self._index].restarts += 1
        self._deployment.update(self._index, RESTARTING)
