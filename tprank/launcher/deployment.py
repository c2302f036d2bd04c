"""A deployment's keys, addresses, endpoint file and run record. The supervisor owns them, or a bare rank 0."""

import contextlib
import fcntl
import os
import secrets
import shlex
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tprank import logs
from tprank.client.discovery import are_alive, is_served
from tprank.errors import StartupError, TprankError
from tprank.launcher import slurm
from tprank.launcher.environment import in_slurm_job
from tprank.launcher.gateway import Gateway, base_url, given_key, listen
from tprank.protocol.address import ANY_INTERFACE, Address
from tprank.protocol.endpoint import Endpoint, Replica, RunRecord, ServerKeys, is_name, path_of
from tprank.settings import Settings
from tprank.terminal import say

_RESTORE_SECONDS = 0.5


def _name(given: str | None) -> str:
    return given or (f"job-{os.environ['SLURM_JOB_ID']}" if in_slurm_job() else "default")


def endpoint_path(settings: Settings) -> Path:
    return settings.endpoint_file or path_of(_name(settings.name))


class Deployment:
    """The owner's side of an endpoint file: it claims the file, keeps it up to date, and releases it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        name = _name(settings.name)
        self.path = endpoint_path(settings)
        self.target = str(self.path) if settings.endpoint_file else name
        self.identity: dict[str, Any] = {}
        self.keys = None
        if settings.auth:
            self.keys = ServerKeys.from_file(settings.key_file) if settings.key_file else ServerKeys.generate()
        self.endpoint = Endpoint(
            name=settings.name if settings.endpoint_file else name,
            model=settings.model,
            deployment=secrets.token_hex(8),
            replicas=[Replica() for _ in range(settings.replicas)],
            keys=self.keys.for_clients() if self.keys else None,
            admin_token=self.keys.admin_token if self.keys else None,
        )
        self._api_key = given_key(settings.api_key) if settings.http else None
        if not self._api_key:  # also without --http, for a `tprank gateway` that comes later
            self._api_key = self.endpoint.api_key = f"tprank-{secrets.token_urlsafe(24)}"
        self.gateway: Gateway | None = None
        self._writing, self._released = threading.Lock(), threading.Event()

    def bind_address(self, replica: int) -> Address:
        settings = self._settings
        if settings.bind is None:
            return Address("*" if settings.hostfile or settings.advertise or in_slurm_job() else "127.0.0.1")
        address = Address.parse(settings.bind)
        if address.path:
            return replace(address, path=f"{address.path}.{replica}") if replica else address
        return replace(address, port=address.port + replica) if address.port else address

    def public(self, bound: Address, host: str | None = None) -> str:
        """The address that clients dial, for a socket bound on `host` (by default, this one)."""
        if bound.path:
            return str(bound)
        own = (host or slurm.own_address() or socket.gethostname()) if bound.host in ANY_INTERFACE else bound.host
        return str(replace(bound, host=self._settings.advertise or own))

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Take the endpoint file, unless a live server has it. The body binds a socket, so that we count as live."""
        try:
            with self._folder_locked():
                self._check_vacant()
                yield
                self._open_http()
                self.endpoint.write(self.path)
        except OSError as error:
            cure = "" if self._settings.endpoint_file else "; set TPRANK_STATE_DIR to a folder that you can write to"
            raise StartupError(f"can't write the endpoint file {self.path}: {error.strerror}{cure}") from None
        threading.Thread(target=self._restore_file, name="tprank-endpoint", daemon=True).start()

    @contextlib.contextmanager
    def _folder_locked(self) -> Iterator[None]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def _restore_file(self) -> None:
        """Write the endpoint file again whenever it is gone: without it, nobody new can reach or stop the server."""
        while not self._released.wait(_RESTORE_SECONDS):
            with contextlib.suppress(OSError):  # it may work the next time
                if self.path.exists():
                    continue
                with self._folder_locked(), self._writing:
                    if not (self.path.exists() or self._released.is_set()):
                        self.endpoint.write(self.path)
                        say(f"tprank: {self.path} was deleted, and has been written again")

    def _file_owner(self) -> str | None:
        try:
            return Endpoint.read(self.path).deployment
        except TprankError:
            return None

    def _open_http(self) -> None:
        settings = self._settings
        if settings.http:
            listener = listen(settings.http)
            self.endpoint.http = base_url(settings.http, listener, settings.advertise or slurm.own_address())
            key = None if settings.http_no_auth else self._api_key
            self.gateway = Gateway(listener, self.path, key, settings.cors_origin)

    @property
    def http_note(self) -> str | None:
        """The start-up's line about HTTP. It never shows the key, which would end up in a job's log."""
        if not self.endpoint.http:
            return None
        if self._settings.http_no_auth:
            return f"{self.endpoint.http}, open to anyone who reaches it"
        made = f"`tprank endpoint --connect {shlex.quote(self.target)} --api-key` prints its key"
        return f"{self.endpoint.http}; {made if self.endpoint.api_key else 'it takes the key that you gave'}"

    def _check_vacant(self) -> None:
        if not self.path.exists() or (self.path.is_file() and not self.path.stat().st_size):
            return
        try:
            other = Endpoint.read(self.path)
        except TprankError as error:
            raise StartupError(f"{error}, and it won't be overwritten; choose another --endpoint-file") from None
        if are_alive([other])[0]:
            raise StartupError(
                f"{self.target} is already serving {other.model}; stop it with `tprank stop`, or choose another --name"
            )

    def update(self, replica: int, state: str, address: str | None = None) -> None:
        entry = self.endpoint.replicas[replica]
        entry.state, entry.address = state, address or entry.address
        try:
            with self._writing:
                if self._file_owner() in (None, self.endpoint.deployment):  # another may have found the name vacant
                    self.endpoint.write(self.path)
        except OSError as error:
            say(f"tprank: can't update {self.path}: {error.strerror}")

    def release(self) -> None:
        if self.gateway:
            self.gateway.stop()
        with self._writing, contextlib.suppress(OSError):
            self._released.set()
            if self._file_owner() == self.endpoint.deployment:
                self.path.unlink()


@contextlib.contextmanager
def recorded(settings: Settings) -> Iterator[None]:
    """Keep the run record, from before there is an endpoint file until the run has ended."""
    path, record = endpoint_path(settings), RunRecord.of_this_process()
    if is_served(path):  # this start will be refused, and the record is the live deployment's
        yield
        return
    record.write(path)
    try:
        yield
    except Exception as error:
        RunRecord.of_this_process(str(error) if isinstance(error, TprankError) else logs.cause(error)).write(path)
        raise
    finally:
        record.remove(path)  # which leaves a failure's record


def record_refusal(name: object, endpoint_file: object, cause: str) -> None:
    """Leave the run record of a start whose options were refused. These two options may be among the bad ones."""
    if isinstance(endpoint_file, str | Path):
        path = Path(endpoint_file).expanduser().absolute()
    else:
        path = path_of(_name(name if isinstance(name, str) and is_name(name) else None))
    if not is_served(path):
        RunRecord.of_this_process(cause).write(path)
