"""What the commands make of a served model's `info`: whether it generates, and how plain text reaches it."""

from tprank.errors import InvalidRequest, UsageError
from tprank.protocol.requests import abilities
from tprank.protocol.wire import Body
from tprank.terminal import say


def require_generation(info: Body) -> None:
    if "generate" not in info["serves"]:
        cause = "is an encoder, which" if info["kind"] == "encoder" else "has no LM head, and"
        if "transcribe" in info["serves"]:
            cause = "is a speech model, which"
        raise InvalidRequest(f"{info['model']} {cause} generates no text; it can {abilities(info['serves'])}")


def uses_template(info: Body, raw: bool, system: str | None) -> bool:
    """Whether plain text goes through the chat template. Tells the user if so."""
    templated = not raw and bool(info["chat_template"])
    if system is not None and not templated:
        raise UsageError("a system message needs a chat template, and can't go with --raw", "system")
    if templated:
        say("tprank: using the model's chat template (--raw turns it off)")
    return templated
