"""Validators that requests share, on the wire and over HTTP.

Validation reports a few faults however large a request is: each list stops at its first bad item, and each union
chooses its form before it looks inside.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from tprank.protocol import limits


class Message(BaseModel):
    """A request, or a map in one. It takes no unknown field, and converts no value."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


class Strict(Message):
    """A map of OpenAI's, in which a null is the same as no field. Only the first unknown field is reported."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_all_but_one_unknown(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        if cls.model_config["extra"] != "forbid":
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        known.add(next((name for name in given if name not in known), ""))
        return {name: value for name, value in given.items() if name in known}


class Lenient(Strict):
    """A map that may have unknown fields: programs send our replies back with whatever their library has added."""

    model_config = ConfigDict(extra="ignore")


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
        raise ValueError(f"the value is nested more than {limits.NESTING} deep")
    return value


def forms(choose: Callable[[Any], object], otherwise: str) -> Discriminator:
    return Discriminator(
        lambda value: f"[{choose(value)}]",
        custom_error_type="form",
        custom_error_message=f"the value should be {otherwise}",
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
            raise ValueError(f"this field would change the answer, and tprank doesn't support that; leave it out{cure}")
        return value

    return BeforeValidator(check)


Unsupported = Annotated[None, only()]
P = TypeVar("P")
TextOrList = Annotated[
    Annotated[str, Tag("[str]")] | Annotated[list[P], Field(fail_fast=True), Tag("[list]")],
    forms(type_name, "a string or a list of parts"),
]
