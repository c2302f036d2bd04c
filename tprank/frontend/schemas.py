"""A JSON schema, reworded where llguidance alone would allow an answer that doesn't fit it, or refuse for nothing."""

import re
from typing import Any

from tprank.errors import InvalidRequest

EXACT = 2**53
"""llguidance holds numbers as doubles, which have every integer up to this."""

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-(0[13-9]-..|1.-..|02-([01].|2[0-8]))|{_LEAP_YEAR}-02-29)"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}
"""Its own formats have a year 0, a leap day in every year and a leap second in every minute."""

_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUES = ("const", "enum", "multipleOf")
_REMARKS = ("default", "examples")


def tightened(schema: Any) -> Any:
    if isinstance(schema, list):
        return [tightened(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for name, value in schema.items():
        if name in _BY_NAME and isinstance(value, dict):
            result[name] = {key: tightened(inner) for key, inner in value.items()}
        elif name in _VALUES:
            result[name] = _exact(name, value)
        elif name in ("minimum", "exclusiveMinimum") and type(value) in (int, float):
            result[name] = _exact(name, max(value, 1 - EXACT))
        elif name in ("maximum", "exclusiveMaximum") and type(value) in (int, float):
            result[name] = _exact(name, min(value, EXACT - 1))
        elif name not in (*_REMARKS, "x-guidance") and (name, value) != ("uniqueItems", False):
            result[name] = tightened(value)
    return _with_exact_format(result)


def _exact(keyword: str, value: Any) -> Any:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _exact(keyword, item)
    elif type(value) in (int, float) and abs(value) >= EXACT:
        raise InvalidRequest(
            f"its {keyword} has {value}, and numbers are exact only below 2**53; use a string", "json_schema"
        )
    return value


def _with_exact_format(schema: dict[str, Any]) -> dict[str, Any]:
    form, others = schema.get("format"), schema.get("allOf", [])
    if not isinstance(form, str) or not isinstance(others, list):
        return schema
    if re.fullmatch(r"uuid[1-8]", form):  # pydantic's
        return schema | {"format": "uuid", "allOf": [*others, {"pattern": f"^.{{14}}{form[-1]}.{{4}}[89ab]"}]}
    return schema | {"allOf": [*others, {"pattern": _PATTERNS[form]}]} if form in _PATTERNS else schema
