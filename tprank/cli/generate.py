"""`tprank generate`."""

import dataclasses
import sys
from typing import Annotated, Any

import typer

from tprank.cli import output
from tprank.cli.options import Connect, Options, PrivateModel, check_params, endpoint_of, request_flags, server_flags
from tprank.client import images
from tprank.client.blocking import Client
from tprank.errors import InvalidRequest
from tprank.terminal import say

Raw = Annotated[bool, typer.Option("--raw", help="Don't use the model's chat template.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Images = Annotated[
    list[str] | None,
    typer.Option("--image", metavar="FILE", help="An image for a vision-language model to look at. Repeatable."),
]


def read_images(names: list[str] | None) -> list[bytes]:
    try:
        return [images.read(name) for name in names or []]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--image") from None


def opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def require_writer(info: dict[str, Any]) -> None:
    if info.get("kind") == "encoder":
        raise InvalidRequest(
            f"{info['model']} is an encoder, which writes no text; it can {' and '.join(info['serves'])}"
        )


def uses_template(client: Client, raw: bool, system: str | None) -> bool:
    """Whether plain text goes through the chat template. Tells the user if so."""
    templated = not raw and bool(client.info()["chat_template"])
    if system is not None and not templated:
        raise typer.BadParameter("needs a chat template, and no --raw", param_hint="--system")
    if templated:
        say("tprank: using the model's chat template (--raw turns it off)")
    return templated


@server_flags(private=True)
@request_flags()
def generate(
    prompt: Annotated[str, typer.Argument(help="The prompt; - reads it from stdin.")],
    params: Options,
    options: Options,
    connect: Connect = None,
    model: PrivateModel = None,
    raw: Raw = False,
    system: System = None,
    image: Images = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole completion as JSON.")] = False,
) -> None:
    """Stream one answer."""
    check_params(params)
    params = params | {"images": read_images(image)}
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not prompt:
        raise InvalidRequest("is empty", "prompt")
    with endpoint_of(connect, model, options) as target, Client(target) as client:
        messages = [*opening(system), {"role": "user", "content": prompt}]
        templated = uses_template(client, raw, system)
        if raw and image and (shown := client.info().get("images")) and shown["placeholder"] not in prompt:
            raise InvalidRequest(f"with --raw it needs {shown['placeholder']} in each image's place", "prompt")
        as_json = as_json or "logprobs" in params
        beams = params.get("num_beams", client.info()["defaults"].get("num_beams", 1))
        if not as_json and params.get("n", 1) == beams == 1:
            output.write_stream(
                client.stream_chat(messages, **params) if templated else client.stream(prompt, **params)
            )
            return
        completion = client.chat(messages, **params) if templated else client.generate(prompt, **params)
        if as_json:
            output.write_json(dataclasses.asdict(completion))
        else:
            output.write("\n---\n".join(choice.text for choice in completion.choices))
