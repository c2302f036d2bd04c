"""Validators that requests share, on the wire and over HTTP.

Validation reports a few faults however large a request is: each list stops at its first bad item, and each union
chooses its form before it looks inside.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Discriminator

from tprank.protocol import limits


def shallow(value: Any) -> Any:
    """The value, if its lists and maps are nested within the limit. Raises ValueError."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise ValueError(f"is nested more than {limits.NESTING} deep")
    return value


def forms(choose: Callable[[Any], object], otherwise: str) -> Discriminator:
    return Discriminator(
        lambda value: f"[{choose(value)}]", custom_error_type="form", custom_error_message=f"should be {otherwise}"
    )


def type_name(value: Any) -> str:
    return "dict" if isinstance(value, BaseModel) else type(value).__name__


def part_form(value: Any) -> str | None:
    form = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
    return form if isinstance(form, str) else None


def choice_form(value: Any) -> str | None:
    return "str" if isinstance(value, str) else part_form(value)


def only(*neutral: object) -> BeforeValidator:
    """The validator of a field of OpenAI's that tprank lacks. It passes only the values that change no answer."""

    def check(value: Any) -> Any:
        if value not in neutral:
            cure = f", or send {' or '.join(map(json.dumps, neutral))}" if neutral else ""
            raise ValueError(f"would change the answer, and tprank doesn't support that; leave it out{cure}")
        return value

    return BeforeValidator(check)


Unsupported = Annotated[None, only()]
