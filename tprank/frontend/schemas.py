"""A JSON schema, reworded where llguidance alone would allow an answer that doesn't fit it, or refuse for nothing."""

import re
from typing import Any

from tprank.errors import InvalidRequest
from tprank.frontend.schema_rewrites import Schema, rewrite

EXACT = 2**53
"""llguidance holds numbers as doubles, which have every integer up to this."""

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-(0[13-9]-..|1.-..|02-([01].|2[0-8]))|{_LEAP_YEAR}-02-29)"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}
"""Its own formats have a year 0, a leap day in every year and a leap second in every minute."""

_VERSIONED_UUID = re.compile(r"uuid[1-8]")  # pydantic's
_STANDARD_FORMATS = re.compile(
    r"date(-time)?|time|duration|(idn-)?(email|hostname)|ipv[46]|[ui]ri(-reference)?|uri-template|uuid[1-8]?"
    r"|(relative-)?json-pointer|regex"
)
_IDLE_FORMATS = ("", "binary", "double", "float", "int32", "int64", "password", "path")
"""OpenAPI's and pydantic's formats that any string fits."""

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_MOST_COUNT = 2**31 - 1  # llguidance takes no more, and no answer has as many
_REMARKS = ("default", "examples", "x-guidance")


def tightened(schema: Any, root: Schema | None = None) -> Any:
    """`root` is the document that the schema's references lead into, if that is not the schema itself."""
    if isinstance(schema, list):
        return [tightened(item, root) for item in schema]
    if not isinstance(schema, dict) or not isinstance(schema.get("allOf", []), list):
        return schema
    if root is None or str(schema.get("$id", "#"))[:1] != "#":
        root = schema
    result: Schema = {}
    also: list[Any] = []
    for name, value in schema.items():
        if name in _BY_NAME and isinstance(value, dict):
            result[name] = {key: tightened(inner, root) for key, inner in value.items()}
        elif name in _VALUES:
            result[name] = _exact(name, value)
        elif name in ("minimum", "exclusiveMinimum") and type(value) in (int, float):
            result[name] = _exact(name, max(value, 1 - EXACT))
        elif name in ("maximum", "exclusiveMaximum") and type(value) in (int, float):
            result[name] = _exact(name, min(value, EXACT - 1))
        elif name in _COUNTS and type(value) in (int, float) and value == int(value):
            result[name] = min(int(value), _MOST_COUNT)
        elif name == "format" and isinstance(value, str):
            result |= _known_format(value, "pattern" in schema)
            also += _format_patterns(value)
        elif (others := rewrite(name, schema, root)) is not None:
            also += tightened(others, root)
        elif name not in _REMARKS:
            result[name] = tightened(value, root)
    return result | {"allOf": [*result.get("allOf", []), *also]} if also else result


def _exact(keyword: str, value: Any) -> Any:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _exact(keyword, item)
    elif type(value) in (int, float) and abs(value) >= EXACT:
        raise InvalidRequest(
            f"its {keyword} has {value}, and numbers are exact only below 2**53; use a string", "json_schema"
        )
    return value


def _known_format(form: str, has_pattern: bool) -> Schema:
    """A library's own format, such as zod's `ulid`, only names the pattern beside it."""
    if form in _IDLE_FORMATS or (has_pattern and not _STANDARD_FORMATS.fullmatch(form)):
        return {}
    return {"format": "uuid" if _VERSIONED_UUID.fullmatch(form) else form}


def _format_patterns(form: str) -> list[Schema]:
    if _VERSIONED_UUID.fullmatch(form):
        return [{"pattern": f"^.{{14}}{form[-1]}.{{4}}[89ab]"}]
    return [{"pattern": _PATTERNS[form]}] if form in _PATTERNS else []
