"""The maps that request bodies are made of."""

from typing import Any

from pydantic import ConfigDict, model_validator

from tprank.protocol.requests import Message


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
