"""`tprank download`."""

from typing import Annotated

import typer

from tprank.cli import output


def download(
    model: Annotated[str, typer.Argument(help="A hub id.")],
    revision: Annotated[str, typer.Option(help="The model's branch, tag or commit.")] = "main",
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Fetch the model's Python code too. It is not run.")
    ] = False,
) -> None:
    """Fetch a model into the Hugging Face cache, for nodes that are offline, and print its folder."""
    from tprank.launcher.preflight import require_servable
    from tprank.weights.hub import fetch

    if not trust_remote_code:  # the check would run the model's code
        require_servable(model, revision, trust_remote_code=False)
    output.write(str(fetch(model, revision, code=trust_remote_code)))
