"""`tprank chat`."""

import contextlib
import sys

from tprank.cli import output
from tprank.cli.generate import System, opening
from tprank.cli.options import Connect, Options, PrivateModel, check_params, endpoint_of, request_flags, server_flags
from tprank.client.blocking import Client
from tprank.errors import InvalidRequest, Overloaded, RequestTimeout
from tprank.terminal import say


@server_flags()
@request_flags("n", "num_beams", "length_penalty", "early_stopping", "logprobs")
def chat(
    params: Options, options: Options, connect: Connect = None, model: PrivateModel = None, system: System = None
) -> None:
    """Hold a conversation, a line a turn."""
    check_params(params)
    with endpoint_of(connect, model, options) as target, Client(target) as client:
        info = client.info()
        if not info["chat_template"]:
            raise InvalidRequest(f"{info['model']} has no chat template; serve it with --chat-template")
        interactive = sys.stdin.isatty()
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives input() line editing and history)
            say(f"Talking to {info['model']}. /clear forgets, Ctrl-C interrupts, and /exit or Ctrl-D leaves.")
        messages = opening(system)
        while (line := _read("> " if interactive else "")) != "/exit":
            if line == "/clear":
                messages = opening(system)
            elif line:
                messages = _turn(client, messages, line, params)


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        output.write("")
        return ""


def _turn(client: Client, messages: list[dict[str, str]], line: str, params: Options) -> list[dict[str, str]]:
    """The conversation after one more turn; as it was, if the turn fails."""
    asked = [*messages, {"role": "user", "content": line}]
    try:
        with client.stream_chat(asked, **params) as chunks:
            return [*asked, {"role": "assistant", "content": output.write_stream(chunks)}]
    except KeyboardInterrupt:
        output.write("")
    except (InvalidRequest, Overloaded, RequestTimeout) as error:
        say(f"tprank: {error} (/clear starts afresh)")
    return messages
