"""Finds the endpoint of a target (a name, an endpoint file or an address), and tells whether it is alive."""

import contextlib
import os
from pathlib import Path

import zmq

from tprank.client.link import Link
from tprank.errors import InvalidRequest, ServerUnavailable, TprankError
from tprank.protocol.address import Address
from tprank.protocol.endpoint import READY, Endpoint, Replica, is_name, path_of, state_directory
from tprank.version import __version__

Target = str | os.PathLike[str] | Address | None


def locate(target: Target) -> Path | Address | None:
    """The endpoint file or address that a target means; None for "the only live deployment"."""
    if target is None:
        target = os.environ.get("TPRANK_CONNECT") or None
    if target is None or isinstance(target, Address):
        return target
    if isinstance(target, str) and "://" in target:
        try:
            return Address.parse(target)
        except ValueError as error:
            raise InvalidRequest(str(error), "target") from None
    if isinstance(target, os.PathLike) or (isinstance(target, str) and ("/" in target or target.endswith(".json"))):
        return Path(target).expanduser().absolute()
    if isinstance(target, str) and is_name(target):
        return path_of(target)
    raise InvalidRequest(f"{target!r} is not a deployment's name, an endpoint file or an address", "target")


def find(target: Target) -> Path | Address:
    """The endpoint file or address that a target means now."""
    return locate(target) or only_deployment()


def read(location: Path | Address) -> Endpoint:
    if isinstance(location, Address):
        return Endpoint(replicas=[Replica(address=str(location), state=READY)])
    return Endpoint.read(location)


def are_alive(endpoints: list[Endpoint]) -> list[bool]:
    """Whether each endpoint is alive: any of its processes completes a handshake. All are tried at once."""
    with zmq.Context() as context, contextlib.ExitStack() as cleanup:
        attempts = [
            [
                cleanup.enter_context(contextlib.closing(Link(context, address, endpoint.keys)))
                for address in (endpoint.supervisor, *(replica.address for replica in endpoint.replicas))
                if address
            ]
            for endpoint in endpoints
        ]
        while True:
            alive = [any(link.shaken for link in links) for links in attempts]
            undecided = (links for links, is_alive in zip(attempts, alive, strict=True) if not is_alive)
            if not (pending := [link for links in undecided for link in links if not link.failure]):
                return alive
            pending[0].monitor.poll(20)
            for link in pending:
                link.watch()


def is_served(location: Path | Address, deployment: str | None = None) -> bool:
    """Whether a live deployment is there: any, or the one with that id."""
    try:
        endpoint = read(location)
    except TprankError:
        return False
    return deployment in (None, endpoint.deployment) and are_alive([endpoint])[0]


def deployments() -> list[tuple[Path, Endpoint, bool]]:
    """Every endpoint file in the state directory, and whether its deployment is alive."""
    found = {}
    for path in sorted(state_directory().glob("*.json")):
        try:
            found[path] = Endpoint.read(path)
        except TprankError:
            continue
    return list(zip(found, found.values(), are_alive(list(found.values())), strict=True))


def only_deployment() -> Path:
    live = [path for path, _, alive in deployments() if alive]
    if not live:
        raise ServerUnavailable(f"no server is running (none in {state_directory()}); start one with `tprank serve`")
    if len(live) > 1:
        raise ServerUnavailable(f"several servers are running; name one of: {', '.join(path.stem for path in live)}")
    return live[0]


def require_release(server_version: str) -> None:
    """Refuse a server of an earlier release, whose `info` lacks what `status` and the gateway read."""
    theirs, ours = ([int(part) for part in version.split(".")[:2]] for version in (server_version, __version__))
    if theirs < ours:
        raise ServerUnavailable(f"the server runs tprank {server_version}, and this is {__version__}; restart it")
