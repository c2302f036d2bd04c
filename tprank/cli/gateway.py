"""`tprank gateway`."""

from pathlib import Path
from typing import Annotated

import typer

from tprank.cli.options import Connect, checked_settings
from tprank.client import discovery
from tprank.launcher.gateway import base_url, given_key, listen
from tprank.terminal import say


def gateway(
    http: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to listen.")],
    connect: Connect = None,
    api_key: Annotated[str | None, typer.Option(help="Default: TPRANK_API_KEY, else the endpoint file's.")] = None,
    http_no_auth: Annotated[bool, typer.Option("--http-no-auth", help="Let anyone who reaches it use it.")] = False,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name over HTTP.")] = None,
) -> None:
    """Serve OpenAI's API in front of a running deployment."""
    options = {"http": http, "api_key": api_key, "http_no_auth": http_no_auth, "served_model_name": served_model_name}
    checked_settings("any", options)
    location = discovery.find(connect)
    key, note = given_key(api_key), "it takes the key that you gave"
    if http_no_auth:
        key, note = None, "it is open to anyone who reaches it"
    elif not key:
        key, note = discovery.read(location).api_key, "`tprank endpoint --api-key` prints its key"
        if not key:
            raise typer.BadParameter("the target has no API key: set TPRANK_API_KEY, or pass --http-no-auth")
    listener = listen(http)

    from tprank.gateway.server import serve

    say(f"tprank: OpenAI API at {base_url(http, listener)}; {note}")
    serve(listener, location if isinstance(location, Path) else str(location), key, served_model_name)
