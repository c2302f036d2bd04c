"""A JSON schema, reworded where llguidance alone would allow an answer that doesn't fit it, or refuse for nothing."""

import math
import re
from collections.abc import Iterator
from functools import reduce
from itertools import permutations
from typing import Any
from urllib.parse import unquote

from tprank.errors import InvalidRequest

Schema = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "readOnly", "writeOnly"}
_ONLY_FOR = {
    "object": {"propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"},
    "array": {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"},
}
_NEEDS = {
    "if": {"then", "else"},
    "then": {"if"},
    "else": {"if"},
    "minContains": {"contains"},
    "maxContains": {"contains"},
}
_EVALUATING = {"$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains"}
"""Keywords by which other schemas may evaluate a value's properties or items."""

_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
_MOST_ARRANGEMENTS = 200  # of one length


def rewrite(keyword: str, schema: Schema, root: Schema) -> list[Any] | None:
    """Schemas that together say what the keyword says in `schema`: [] if it says nothing, None to leave it be."""
    if _is_idle(keyword, schema):
        return []
    match keyword, schema[keyword]:
        case "not", inner if _allows_all(inner):
            return [False]
        case "propertyNames", names:
            return _property_names(_resolved(names, root))
        case "uniqueItems", True:
            return _unique_items(schema, root)
        case "dependentRequired" | "dependentSchemas" | "dependencies", dict(dependants):
            return [
                {"anyOf": [{"properties": {name: False}}, {"required": need} if isinstance(need, list) else need]}
                for name, need in dependants.items()
            ]
        case "unevaluatedProperties", rest if not schema.keys() & _EVALUATING:
            named = {name: schema[name] for name in ("properties", "patternProperties") if name in schema}
            if all(isinstance(group, dict) for group in named.values()):
                return [{name: dict.fromkeys(named[name], True) for name in named} | {"additionalProperties": rest}]
        case "unevaluatedItems", rest if not schema.keys() & (_EVALUATING | {"items"}):
            if isinstance(first := schema.get("prefixItems", []), list):
                return [{"prefixItems": [True] * len(first), "items": rest}]
    return None


def _is_idle(keyword: str, schema: Schema) -> bool:
    """Whether the keyword restricts nothing where it stands."""
    types = schema.get("type")
    for kind, keywords in _ONLY_FOR.items():
        if keyword in keywords and types and kind not in (types if isinstance(types, list) else [types]):
            return True
    if keyword in _NEEDS and not schema.keys() & _NEEDS[keyword]:
        return True
    value = schema[keyword]
    match keyword:
        case "not":
            return value is False
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "contains" | "minContains":
            return schema.get("minContains") == 0 and not schema.keys() & {"maxContains", "unevaluatedItems"}
        case "unevaluatedProperties":
            return _allows_all(value) or "additionalProperties" in schema
        case "unevaluatedItems":
            return _allows_all(value) or isinstance(schema.get("items"), dict | bool)
    return keyword == "$dynamicAnchor"


def _allows_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS)


def _property_names(names: Any) -> list[Any] | None:
    def only(**group: Schema) -> Schema:
        return {**group, "additionalProperties": False}

    if isinstance(names, bool):
        return [] if names else [only()]
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    if (values := _values(names)) is not None:
        return [only(properties={name: True for name in values if isinstance(name, str)})]
    rules = {keyword: names[keyword] for keyword in names.keys() - _ANNOTATIONS - {"type"}}
    match rules:
        case {"pattern": str(pattern), **others} if not others:
            pass
        case {"format": "uuid", **others} if not others:
            pattern = _UUID
        case _ if rules.keys() <= {"minLength", "maxLength"} and all(type(bound) is int for bound in rules.values()):
            pattern = f"^(?s:.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}})$"
        case _:
            return None
    return [only(patternProperties={pattern: True})] if rules else []


def _unique_items(schema: Schema, root: Schema) -> list[Any] | None:
    """Every arrangement of the items, if those are a few strings."""
    values, longest = _values(_resolved(schema.get("items"), root)), schema.get("maxItems")
    if values is None or not all(isinstance(value, str) for value in values):
        return None
    if schema.get("type") != "array" or "prefixItems" in schema:
        return None
    values = list(dict.fromkeys(values))
    lengths = range(1 + min(len(values), longest if type(longest) is int else len(values)))
    if any(math.perm(len(values), length) > _MOST_ARRANGEMENTS for length in lengths):
        return None
    return [{"enum": [list(items) for length in lengths for items in permutations(values, length)]}]


def _values(schema: Any) -> list[Any] | None:
    """The values of a schema that only lists them, as an enum, a const or a union of those."""
    if not isinstance(schema, dict) or schema.get("type", "string") != "string":
        return None
    match [(keyword, schema[keyword]) for keyword in schema.keys() - _ANNOTATIONS - {"type"}]:
        case [("const", value)]:
            return [value]
        case [("enum", list(values))]:
            return values
        case [("anyOf", list(forms))]:
            groups = [_values(form) for form in forms]
            return None if None in groups else [value for group in groups for value in group or ()]
    return None


def _resolved(schema: Any, root: Schema) -> Any:
    """What a lone reference into the document leads to; any other schema as it is."""
    match schema:
        case {"$ref": str(target), **others} if target.startswith("#/") and others.keys() <= _ANNOTATIONS:
            try:
                return reduce(lambda at, step: at[int(step) if isinstance(at, list) else step], _steps(target), root)
            except (LookupError, TypeError, ValueError):
                return schema
    return schema


def _steps(pointer: str) -> Iterator[str]:
    return (step.replace("~1", "/").replace("~0", "~") for step in unquote(pointer).split("/")[1:])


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
