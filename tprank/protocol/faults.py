"""The words for what is wrong with a request or an option. They never repeat much of what the user sent."""

import difflib
import re
from collections.abc import Iterable

from pydantic import ValidationError


def quote(name: object) -> str:
    """A user's word, short and safe to print."""
    return repr(name[:40]) if isinstance(name, str) else f"of type {type(name).__name__}"


_FOR_OTHER_NAME = {
    "guided_json": "json_schema",
    "response_format": "json_schema",
    "guided_regex": "regex",
    "top_logprobs": "logprobs",
}
"""What vLLM and OpenAI call some parameters. The nearest spelling would be another parameter."""


def suggestion(name: object, known: Iterable[str]) -> str:
    if not isinstance(name, str):
        return ""
    nearest = difflib.get_close_matches(_FOR_OTHER_NAME.get(name, name[:40]), known, n=1, cutoff=0.75)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def first_fault(error: ValidationError) -> tuple[list[str | int], str]:
    """The path to the first fault, and what is wrong there. It never quotes the input, which may be huge."""
    fault = error.errors(include_url=False, include_input=False)[0]
    path = [part for part in fault["loc"] if not str(part).startswith("[")]  # not a union's form
    match fault["type"]:
        case "missing":
            return path, "this field is required"
        case "extra_forbidden":
            return path, "this is not a parameter that tprank has"
        case "too_long":
            return path, f"the list has more than the limit of {fault['ctx']['max_length']:,} items"
    message = fault["msg"].removeprefix("Value error, ")
    return path, re.sub(r"^(Input|String|List|Value) ", "the value ", message)


def explain(error: ValidationError) -> tuple[str, str]:
    """The first fault's message and its field."""
    path, message = first_fault(error)
    places = [f"item {part}" if isinstance(part, int) else part[:40] for part in path[1:]]
    return ": ".join([*places, message]), str(path[0]) if path else ""
