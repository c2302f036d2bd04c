"""The gateway as a process."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import sys
import threading
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from tprank import logs
from tprank.gateway.app import create_app

_DRAIN_SECONDS, _FLUSH_SECONDS, _FAREWELL_SECONDS = 30, 3, 1
_SWITCH_SECONDS = 0.0002  # while a lane computes, the main loop waits this long for the GIL after each system call
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, or we could close one as they reuse it


class _Server(uvicorn.Server):
    """A server that, when it stops, gives open requests `patience` seconds to finish."""

    def __init__(self, app: FastAPI, patience: int) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=patience + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._deadlines, self._patience = app.state.deadlines, patience

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._patience, self._give_up)
        await super().shutdown(sockets)

    def _give_up(self) -> None:
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time())


def serve(
    listener: socket.socket, target: Path | str, key: str | None, name: str | None, stop: threading.Event | None = None
) -> None:
    """Serve until a signal, which lets open requests finish; or until `stop`, after which no answer can come."""
    logs.configure("gateway")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # a connection is a file, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = _Server(create_app(target, key, name), _FLUSH_SECONDS if stop else _DRAIN_SECONDS)

    def leave(*_: object) -> None:
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # uvicorn raises the first two again as it ends
        signal.signal(number, leave)
    if stop:
        threading.Thread(target=lambda: leave(stop.wait()), daemon=True).start()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    server.run([listener])
