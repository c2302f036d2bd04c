"""The commands that find, share and stop deployments: `list`, `endpoint` and `stop`."""

from pathlib import Path
from typing import Annotated

import typer

from tprank.cli import output
from tprank.cli.options import Connect, Name, target_of
from tprank.client import discovery
from tprank.client.blocking import Client
from tprank.errors import TprankError, UsageError
from tprank.launcher.display import table
from tprank.protocol.address import Address
from tprank.protocol.endpoint import READY, Endpoint, state_directory
from tprank.terminal import one_line, say


def list_deployments() -> None:
    """Show the deployments in the state directory."""
    rows = [
        [
            path.stem,
            ",".join(replica.state for replica in endpoint.replicas) if alive else "stale",
            endpoint.model,
            ",".join(replica.address or "-" for replica in endpoint.replicas),
        ]
        for path, endpoint, alive in discovery.deployments()
    ]
    if rows:
        output.write(table([["NAME", "STATE", "MODEL", "ADDRESS"], *(list(map(one_line, row)) for row in rows)]))
    else:
        say(f"tprank: there are no deployments in {state_directory()}")


def endpoint(
    connect: Connect = None,
    export: Annotated[
        Path | None, typer.Option(help="Write a credential that can use the server but not stop it.")
    ] = None,
    api_key: Annotated[bool, typer.Option("--api-key", help="Print the API key that was generated for HTTP.")] = False,
) -> None:
    """Print the path of a deployment's endpoint file, or export a copy for someone else."""
    location = discovery.find(connect)
    if api_key:
        if export:
            raise UsageError("give either --export or --api-key")
        if not (key := discovery.read(location).api_key):
            raise TprankError("this deployment generated no API key; it takes the one that it was started with")
        output.write(key)
        return
    with Client(location) as client:
        client.info()  # it has to be serving, or the copy would lack its address
    if export is None:
        output.write(str(location))
        return
    if not _may_replace(export, location):
        raise UsageError(f"{export} exists, and is not an earlier export", "export")
    copy = discovery.read(location)
    copy.admin_token = None
    for replica in copy.replicas:
        if replica.address is None:
            raise TprankError("a replica is still starting; export again when all are ready")
        replica.state = READY  # nobody will update the copy
    try:
        copy.write(export)
    except OSError as error:
        raise TprankError(f"can't write {export}: {error.strerror}") from None
    say(f"tprank: wrote {export}; whoever has it can use the server")
    if Address.parse(str(copy.replicas[0].address)).host in ("127.0.0.1", "localhost", "[::1]", ""):
        say("tprank: this server listens on its own host only; serve with --advertise HOST to reach it from others")


def _may_replace(path: Path, source: Path | Address) -> bool:
    try:
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return True
        return Endpoint.read(path).admin_token is None and not (isinstance(source, Path) and path.samefile(source))
    except (TprankError, OSError):
        return False


def stop(name: Name = None, connect: Connect = None) -> None:
    """Let a deployment finish its open requests, and stop it."""
    with Client(target_of(name, connect)) as client:
        client.shutdown()
    say("tprank: stopped")
