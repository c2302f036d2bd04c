"""`tprank stop`."""

from tprank.cli.options import Connect
from tprank.client.blocking import Client
from tprank.terminal import say


def stop(connect: Connect = None) -> None:
    """Let a deployment finish its open requests, and stop it."""
    with Client(connect) as client:
        client.shutdown()
    say("tprank: stopped")
