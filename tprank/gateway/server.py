"""The gateway as a process."""

import contextlib
import gc
import resource
import signal
import socket
import threading
from pathlib import Path

import uvicorn

from tprank import logs
from tprank.gateway.app import create_app

_DRAIN_SECONDS, _FLUSH_SECONDS = 30, 3
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, or we could close one as they reuse it


def serve(
    listener: socket.socket, target: Path | str, key: str | None, name: str | None, stop: threading.Event | None = None
) -> None:
    """Until a signal, which lets open requests finish; or until `stop`, after which no answer can come."""
    logs.configure("gateway")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # a connection is a file, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    config = uvicorn.Config(
        create_app(target, key, name),
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        backlog=4096,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS if stop else _DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)

    def leave(*_: object) -> None:
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # uvicorn raises the first two again as it ends
        signal.signal(number, leave)
    if stop:
        threading.Thread(target=lambda: leave(stop.wait()), daemon=True).start()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    gc.freeze()
    server.run([listener])
