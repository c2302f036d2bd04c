"""`tprank stop`."""

from tprank.cli.options import Connect, Name, target_of
from tprank.client.blocking import Client
from tprank.terminal import say


def stop(name: Name = None, connect: Connect = None) -> None:
    """Let a deployment finish its open requests, and stop it."""
    with Client(target_of(name, connect)) as client:
        client.shutdown()
    say("tprank: stopped")
