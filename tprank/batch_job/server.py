"""The one deployment that a run talks to."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from tprank.client import jobs
from tprank.client.discovery import Target
from tprank.client.encoding import Request, encode
from tprank.client.session import Session
from tprank.protocol.wire import Body


class Server:
    """Another deployment that takes its name may serve other weights, so requests fail rather than reach that one."""

    def __init__(self, target: Target) -> None:
        self._session = Session(target, None)
        self._deployment: object = None

    def greet(self) -> Body:
        """Settle on the deployment that is there now, and return its `info`."""
        self._deployment = self.ask("hello").result()["deployment"]
        return self.ask("info").result()

    @property
    def replicas(self) -> int:
        return len(self._session.connection().routes.replicas)

    def ask(self, op: str) -> Future[Body]:
        return self.send(encode(op, {}), dict).future

    def send(self, request: Request, convert: Callable[[Body], Any]) -> jobs.Job:
        begin = partial(jobs.single, request=request, convert=convert, deployment=self._deployment)
        return jobs.Job(self._session.connection(), begin)

    def close(self) -> None:
        self._session.close()
