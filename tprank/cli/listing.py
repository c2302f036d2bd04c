"""`tprank list`."""

from tprank.cli import output
from tprank.client.discovery import deployments
from tprank.launcher.display import table
from tprank.protocol.endpoint import state_directory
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
        for path, endpoint, alive in deployments()
    ]
    if rows:
        output.write(table([["NAME", "STATE", "MODEL", "ADDRESS"], *(list(map(one_line, row)) for row in rows)]))
    else:
        say(f"tprank: no deployments in {state_directory()}")
