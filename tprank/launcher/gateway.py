"""The HTTP gateway as a child of whoever owns the deployment."""

import contextlib
import json
import os
import socket
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

from tprank.errors import StartupError
from tprank.launcher import environment
from tprank.protocol.address import ANY_INTERFACE, Address
from tprank.settings import API_KEY_VARIABLE, check_api_key
from tprank.terminal import say

_RESTART_SECONDS = 2.0
_STOP_SECONDS = 5.0


def given_key(key: str | None) -> str | None:
    """The user's own API key, if there is one."""
    try:
        return key or (check_api_key(found) if (found := os.environ.get(API_KEY_VARIABLE)) else None)
    except ValueError as error:
        raise StartupError(f"{API_KEY_VARIABLE}: {error}") from None


def listen(http: str) -> socket.socket:
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        if not find_spec(package):
            raise StartupError(f"HTTP needs {package}, which is not installed: run `pip install 'tprank[http]'`")
    address = Address.parse(f"tcp://{http}")
    host = "" if address.host == "*" else address.host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, address.port), family=family, backlog=4096)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(f"can't listen for HTTP on {http}: {cause}") from None


def base_url(http: str, listener: socket.socket, advertise: str | None = None) -> str:
    host = Address.parse(f"tcp://{http}").host
    return (
        f"http://{advertise or socket.gethostname() if host in ANY_INTERFACE else host}:{listener.getsockname()[1]}/v1"
    )


class Gateway:
    """The gateway's process, which gets its key through stdin, and leaves when that closes.

    The port is ours, so a taken one fails early, and connections wait in it while the gateway starts or restarts.
    """

    def __init__(self, listener: socket.socket, target: Path, key: str | None, origins: list[str]) -> None:
        self._listener = listener
        self._config = {"target": str(target), "key": key, "origins": origins}
        self._start()

    def _start(self) -> None:
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            [*environment.python_command("tprank.gateway"), str(self._listener.fileno())],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[self._listener.fileno()],
            env=environment.launcher_environment(),
            start_new_session=True,  # at Ctrl-C it must outlast the requests that drain
        )
        assert self._process.stdin is not None
        self._stdin = self._process.stdin
        with contextlib.suppress(OSError):
            self._stdin.write(json.dumps(self._config).encode() + b"\n")

    def attend(self) -> None:
        if self._process.poll() is not None and time.monotonic() - self._started > _RESTART_SECONDS:
            say(f"tprank: the HTTP gateway ended with status {self._process.returncode}; restarting it")
            self._stdin.close()
            self._start()

    def stop(self) -> None:
        self._stdin.close()
        self._listener.close()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
