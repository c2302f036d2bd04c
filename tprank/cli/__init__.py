"""The command line: one module a command."""

import os
import sys
from typing import Annotated

import typer

from tprank.cli import (
    batch,
    bench,
    chat,
    demo,
    download,
    endpoint,
    gateway,
    generate,
    listing,
    plan,
    serve,
    status,
    stop,
    verify,
)
from tprank.errors import TprankError
from tprank.terminal import one_line, say
from tprank.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(serve.serve)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(batch.batch)
app.command("list")(listing.list_deployments)
app.command()(status.status)
app.command()(stop.stop)
app.command()(endpoint.endpoint)
app.command()(gateway.gateway)
app.command()(download.download)
app.command()(verify.verify)
app.command()(bench.bench)
app.command()(plan.plan)
app.command()(demo.demo)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tprank {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Serve a Hugging Face model across MPI ranks, with the same bits on any number of them."""


def main() -> None:
    try:
        app(prog_name="tprank")
    except TprankError as error:
        say(f"tprank: error: {one_line(str(error))}")
        sys.exit(1)
    except ModuleNotFoundError as error:  # an installation for clients has few of the dependencies
        say(f"tprank: error: this command needs {error.name}, which is not installed; run launch/setup.sh")
        sys.exit(1)
    except BrokenPipeError:  # the reader of our output has had enough
        os._exit(1)
