"""What request bodies are made of.

Validation reports a few faults however large the body is: each list stops at its first bad item, and each union
chooses its form before it looks inside.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, model_validator

from tprank.protocol.requests import Message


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


class Strict(Message):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_all_but_one_unknown(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name for name, field in cls.model_fields.items()}
        known.add(next((name for name, value in fields.items() if value is not None and name not in known), ""))
        return {name: value for name, value in fields.items() if value is not None and name in known}


class Lenient(Strict):
    """A map that may have unknown fields: programs send our replies back with whatever their library has added."""

    model_config = ConfigDict(extra="ignore")
