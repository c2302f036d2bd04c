"""The command line: its commands, with their summaries and examples."""

import gc
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from tprank.errors import TprankError
from tprank.terminal import one_line, say
from tprank.version import __version__


class _Command:
    """A command, whose `function` is named with its module, so that only the one that is run has to be imported.

    Its `summary`, and each example, which begins with its arguments, fit a line of 80 columns.
    """

    def __init__(self, name: str, function: str, summary: str, *examples: str) -> None:
        self.name, self._function, self._summary, self._examples = name, function, summary, examples

    def add_to(self, app: typer.Typer) -> None:
        from tprank.cli.command import GroupedCommand, ServeCommand

        module, function = self._function.split(".")
        epilog = "\n".join(f"tprank {self.name} {example}".rstrip() for example in self._examples)
        kind = ServeCommand if self.name == "serve" else GroupedCommand
        register = app.command(self.name.split()[-1], cls=kind, short_help=self._summary, epilog=epilog)
        register(getattr(import_module(f"tprank.cli.{module}"), function))


_COMMANDS = [
    _Command(
        "serve",
        "serve.serve",
        "Start a model's ranks and supervise them.",
        "openai-community/gpt2 -n 2",
        "Qwen/Qwen3-8B --name qwen --weights int8 --http 127.0.0.1:8000",
        "Qwen/Qwen3-8B --hostfile hosts --replicas 2",
    ),
    _Command(
        "generate",
        "generate.generate",
        "Stream one answer.",
        "'Why is the sky blue?' --temperature 0.7 --max-tokens 200",
        "'Once upon a time' --model openai-community/gpt2 -n 2",
    ),
    _Command(
        "chat", "generate.chat", "Hold a conversation.", "--connect qwen --system 'Be brief.'", "--model Qwen/Qwen3-8B"
    ),
    _Command(
        "batch",
        "batch.batch",
        "Answer a file of requests, or label or embed a table.",
        "in.jsonl out.jsonl --connect qwen --max-tokens 200",
        "in.csv out --template 'Spam? {x}' --labels yes,no --table t.csv",
        "in.csv out-0.jsonl --model Qwen/Qwen3-8B -n 4 --shard 0/2",
    ),
    _Command("list", "deployments.list_deployments", "Show the deployments.", ""),
    _Command(
        "status",
        "status.status",
        "Show a deployment's model, ranks and load.",
        "qwen --wait --timeout 600",
        "qwen --watch",
    ),
    _Command("stop", "deployments.stop", "Drain a deployment and stop it.", "qwen"),
    _Command(
        "endpoint",
        "deployments.endpoint",
        "Print or export a deployment's credential.",
        "--connect qwen --export guest.json",
        "--connect qwen --api-key",
    ),
    _Command(
        "gateway",
        "serve.gateway",
        "Serve the HTTP APIs in front of a deployment.",
        "--connect qwen --http 127.0.0.1:8000",
    ),
    _Command("user add", "users.add", "Print a new user's key.", "ann"),
    _Command("user list", "users.list_users", "Show the users, with their requests and tokens.", "", "--json"),
    _Command("user revoke", "users.revoke", "End a user's key and its open requests.", "ann"),
    _Command("download", "serve.download", "Fetch a model, for nodes that are offline.", "Qwen/Qwen3-8B"),
    _Command(
        "verify", "verify.verify", "Compare N ranks with one, and with transformers.", "openai-community/gpt2 -n 3"
    ),
    _Command(
        "bench",
        "bench.bench",
        "Measure a deployment's speed.",
        "--connect qwen --clients 32",
        "--model Qwen/Qwen3-8B -n 2",
    ),
    _Command(
        "plan", "plan.plan", "Measure the hosts, and recommend ranks and replicas.", "Qwen/Qwen3-8B --hostfile hosts"
    ),
    _Command("demo", "serve.demo", "Stream several answers at once from 2 ranks.", "", "openai-community/gpt2"),
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tprank {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Serve a Hugging Face model across MPI ranks, with deterministic output at any tensor-parallel size."""


def _create_app(commands: Iterable[_Command]) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        epilog="`tprank COMMAND --help` has its options and examples. To see it work: `tprank demo`.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    user_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(user_app, name="user", help="Add, list and revoke the keys that --users admits.")
    for command in commands:
        command.add_to(user_app if command.name.startswith("user ") else app)
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command."""
    if name != "app":
        raise AttributeError(f"module 'tprank.cli' has no attribute {name!r}")
    return _create_app(_COMMANDS)


def main() -> None:
    try:
        gc.disable()  # what the imports make lasts until the end, so no collection need ever look at it
        try:
            app = _create_app([each for each in _COMMANDS if [each.name] == sys.argv[1:2]] or _COMMANDS)
        finally:
            gc.freeze()
            gc.enable()
        app(prog_name="tprank")
    except TprankError as error:
        say(f"tprank: error: {one_line(str(error))}")
        sys.exit(1)
    except ModuleNotFoundError as error:  # an installation for clients has few of the dependencies
        say(f"tprank: error: this command needs {error.name}, which is not installed; run launch/setup.sh")
        sys.exit(1)
    except BrokenPipeError:  # the reader of our output has had enough
        os._exit(1)
