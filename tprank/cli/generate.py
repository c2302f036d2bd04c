"""`tprank generate` and `tprank chat`."""

import contextlib
import dataclasses
import sys
from typing import Annotated, Any

import typer

from tprank.cli import output
from tprank.cli.options import (
    Connect,
    Options,
    PrivateModel,
    Raw,
    System,
    check_params,
    choose_adapter,
    endpoint_of,
    request_flags,
    server_flags,
)
from tprank.client import images
from tprank.client.abilities import require_generation, uses_template
from tprank.client.blocking import Client
from tprank.errors import InvalidRequest, Overloaded, RequestTimeout, UsageError
from tprank.launcher.display import table
from tprank.terminal import say

Images = Annotated[
    list[str] | None,
    typer.Option("--image", metavar="FILE", help="Show a vision-language model this image. Repeatable."),
]


def read_images(names: list[str] | None) -> list[bytes]:
    try:
        return [images.read(name) for name in names or []]
    except ValueError as error:
        raise UsageError(str(error), "image") from None


def opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


@server_flags(private=True)
@request_flags()
def generate(
    prompt: Annotated[str, typer.Argument(help="Answer this prompt; - reads it from stdin.")],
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
    choose_adapter(model, options, params)
    check_params(params)
    params = params | {"images": read_images(image)}
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not prompt:
        raise InvalidRequest("the prompt is empty", "prompt")
    with endpoint_of(connect, model, options) as target, Client(target) as client:
        messages = [*opening(system), {"role": "user", "content": prompt}]
        templated = uses_template(client.info(), raw, system)
        if raw and image and (shown := client.info()["images"]) and shown["placeholder"] not in prompt:
            raise InvalidRequest(f"with --raw, the prompt needs {shown['placeholder']} in each image's place", "prompt")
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


@server_flags(private=True)
@request_flags("n", "num_beams", "length_penalty", "early_stopping", "logprobs")
def chat(
    params: Options,
    options: Options,
    connect: Connect = None,
    model: PrivateModel = None,
    system: System = None,
    image: Images = None,
) -> None:
    """Hold a conversation, in which each line is a turn. /help lists its commands."""
    choose_adapter(model, options, params)
    check_params(params)
    shown = read_images(image)  # these go with the next line
    with endpoint_of(connect, model, options) as target, Client(target) as client:
        info = client.info()
        require_generation(info)
        if not info["chat_template"]:
            raise InvalidRequest(f"{info['model']} has no chat template; serve it with --chat-template")
        if shown and not info["images"]:
            raise InvalidRequest(f"{info['model']} takes only text, not images")
        interactive = sys.stdin.isatty()
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives input() line editing and history)
            say(f"Talking to {info['model']}. /help lists the commands, and Ctrl-D leaves.")
        messages = opening(system)
        while (line := _read("> " if interactive else "")) != "/exit":
            if line == "/clear":
                messages, shown = opening(system), []
            elif line == "/help":
                say(_help(bool(info["images"])))
            elif info["images"] and line.partition(" ")[0] == "/image":
                shown += _image(line.removeprefix("/image").strip())
            elif line:
                messages, shown = _turn(client, messages, line, shown, params), []


def _help(takes_images: bool) -> str:
    rows = [
        *([["/image FILE", "Show the model an image with your next line."]] if takes_images else []),
        ["/clear", "Forget the conversation."],
        ["/help", "List these commands. Any other line goes to the model."],
        ["/exit, Ctrl-D", "Leave."],
        ["Ctrl-C", "Interrupt an answer, and forget that turn."],
    ]
    return table(rows, indent="  ")


def _image(name: str) -> list[bytes]:
    try:
        return [images.read(name.strip("'\""))]  # terminals put quotes round a file that is dropped on them
    except ValueError as error:
        say(f"tprank: {error}")
        return []


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        output.write("")
        return ""


def _turn(
    client: Client, messages: list[dict[str, Any]], line: str, shown: list[bytes], params: Options
) -> list[dict[str, Any]]:
    """The conversation after one more turn; as it was, if the turn fails."""
    parts = [*({"type": "image", "image": file} for file in shown), {"type": "text", "text": line}]
    asked = [*messages, {"role": "user", "content": parts if shown else line}]
    try:
        with client.stream_chat(asked, **params) as chunks:
            return [*asked, {"role": "assistant", "content": output.write_stream(chunks)}]
    except KeyboardInterrupt:
        output.write("")
    except (InvalidRequest, Overloaded, RequestTimeout) as error:
        say(f"tprank: {error} (/clear starts afresh)")
    return messages
