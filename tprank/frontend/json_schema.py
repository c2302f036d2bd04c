"""A JSON schema, reworded where llguidance alone would allow an answer that doesn't fit it, or refuse for nothing."""

import math
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any

from tprank.errors import InvalidRequest
from tprank.protocol.faults import quote
from tprank.protocol.schemas import ANNOTATIONS, SCALARS, Schema, admits, referent, resolved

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

_MOST_ARRANGEMENTS = 200  # of one length

_DECIMAL_START = r"^(?!^[-+.]*$)[+-]?0*"
_DECIMAL_LENGTH = re.compile(r"\(\?=\[\\d\.\]\{1,(\d+)\}0\*\$\)")


def _rewrite(keyword: str, schema: Schema, root: Schema) -> list[Any] | None:
    """Schemas that together say what the keyword says in `schema`: [] if it says nothing, None to leave it be."""
    if _is_idle(keyword, schema):
        return []
    match keyword, schema[keyword]:
        case "not", inner if _allows_all(inner):
            return [False]
        case "pattern", str(pattern) if pattern.startswith(_DECIMAL_START):
            return _decimal(pattern)
        case "propertyNames", names:
            return _property_names(resolved(names, root), schema.get("patternProperties"))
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
    if any(keyword in keywords and not admits(schema, kind) for kind, keywords in _ONLY_FOR.items()):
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
    return schema is True or (isinstance(schema, dict) and schema.keys() <= ANNOTATIONS)


def _decimal(pattern: str) -> list[Any]:
    """The pattern that pydantic 2.12 and 2.13 give a Decimal, without its look-aheads, for plainly written numbers.

    The first asks for a digit. The second, which comes with `max_digits`, bounds the digits and the point together.
    """
    digits = pattern.removeprefix(_DECIMAL_START)
    lengths = [{"pattern": f"^-?[0-9.]{{1,{most}}}$"} for most in _DECIMAL_LENGTH.findall(digits)]
    digits = _DECIMAL_LENGTH.sub("", digits).replace("$", "").replace(r"\d", "[0-9]")
    return [{"pattern": f"^-?0?(?:{digits})$"}, {"pattern": r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?$"}, *lengths]


def _property_names(names: Any, patterns: Any) -> list[Any] | None:
    """`propertyNames` as the properties that are allowed. `patterns` is the `patternProperties` beside it."""

    def only(**group: Schema) -> Schema:
        return {**group, "additionalProperties": False}

    if isinstance(names, bool):
        return [] if names else [only()]
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    if (values := _values(names)) is not None:
        return [only(properties={name: True for name in values if isinstance(name, str)})]
    rules = {keyword: names[keyword] for keyword in names.keys() - ANNOTATIONS - {"type"}}
    if rules.get("format") in _IDLE_FORMATS:
        del rules["format"]
    match rules:
        case {"pattern": str(pattern), **others} if not others:
            pass
        case {"format": str(form), **others} if not others and form in _PATTERNS:
            pattern = _PATTERNS[form]
        case _ if rules.keys() <= {"minLength", "maxLength"} and all(type(bound) is int for bound in rules.values()):
            pattern = f"^(?s:.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}})$"
        case _:
            return None
    if rules and isinstance(patterns, dict) and patterns.keys() - {pattern}:  # llguidance can't intersect two
        return None
    return [only(patternProperties={pattern: True})] if rules else []


def _unique_items(schema: Schema, root: Schema) -> list[Any] | None:
    """Every arrangement of the items, if those are a few scalars."""
    values, longest = _values(resolved(schema.get("items"), root)), schema.get("maxItems")
    if values is None or not all(type(value) in SCALARS for value in values):
        return None
    if len(set(values)) != len(set(map(repr, values))):  # JSON and Python disagree on 1, 1.0 and true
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
    if not isinstance(schema, dict):
        return None
    match [(keyword, schema[keyword]) for keyword in schema.keys() - ANNOTATIONS - {"type"}]:
        case [("const", value)]:
            values = [value]
        case [("enum", list(values))]:
            pass
        case [("anyOf", list(forms))] if None not in (groups := [_values(form) for form in forms]):
            values = [value for group in groups for value in group or ()]
        case [] if schema.get("type") in ("boolean", "null"):
            values = [False, True, None]
        case _:
            return None
    # An integer may be written as 1.0, so only the other scalars can be told by their Python type.
    return [v for v in values if type(v) is float or admits(schema, *SCALARS.get(type(v), ("array", "object")))]


def _tagged(form: Any, tag: str, root: Schema) -> Any:
    """A form of a discriminated union, with its tag required. pydantic leaves out one with a default, yet needs it."""
    match resolved(form, root):
        case {"required": list(required)} if tag in required:
            return form
    if isinstance(form, dict) and isinstance(required := form.get("required", []), list):
        return form | {"required": [*required, tag]}
    return form


_EXACT = 2**53
"""llguidance holds numbers as doubles, which have every integer up to this."""

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_UUID = "^H{8}-H{4}-%sH{3}-%sH{3}-H{12}$".replace("H", _HEX)
_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "ipv4": rf"^({_BYTE}\.){{3}}{_BYTE}$",
    "uuid": _UUID % (_HEX, _HEX),
    **{f"uuid{version}": _UUID % (version, "[89ab]") for version in range(1, 9)},  # pydantic's
}
"""Formats as patterns, which a property's name can have too.

llguidance's own have a year 0, a leap day in every year and a leap second in every minute.
"""

_STANDARD_FORMATS = re.compile(
    r"duration|(idn-)?(email|hostname)|ipv6|[ui]ri(-reference)?|uri-template|(relative-)?json-pointer|regex"
)
_IDLE_FORMATS = ("", "binary", "double", "float", "int32", "int64", "password", "path", "file-path", "directory-path")
"""OpenAPI's and pydantic's formats that say nothing of a string's characters."""

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_MOST_COUNT = 2**31 - 1  # llguidance takes no more, and no answer has as many
_REMARKS = ("default", "examples", "x-guidance")

_GRAMMAR_FORMATS = ("duration", "email", "hostname", "ipv6", "uri", "unknown")
_CURES = {
    "propertyNames": "make it an enum of strings, or one pattern that has any length in it and no other beside it",
    "uniqueItems": "drop it and check the answer, or make the items an enum of at most 5",
    "if": "write the cases as an anyOf",
    "not": "say what is allowed instead",
    "contains": "put the item in prefixItems",
    "unevaluatedProperties": "list the properties in one place, with additionalProperties",
    "unevaluatedItems": "list the items in one place, with prefixItems and items",
}
"""The keywords that llguidance refuses, where no rewrite has replaced them."""


def tightened(schema: Any) -> Any:
    """The schema for llguidance. Raises InvalidRequest at a keyword that it can't enforce, with the place and cure."""
    root = _tightened(schema)
    pending, seen = [("#", root)], set()
    while pending:
        place, inner = pending.pop()
        # Behind an $id, references lead elsewhere. llguidance still refuses what is there, in its own words.
        if isinstance(inner, dict) and id(inner) not in seen and (inner is root or "$id" not in inner):
            seen.add(id(inner))
            _require_enforceable(inner, place)
            pending += _subschemas(inner, place, root)
    return root


def _require_enforceable(schema: Schema, place: str) -> None:
    faults = [(keyword, cure) for keyword, cure in _CURES.items() if keyword in schema]
    if schema.get("type") == "string" and schema.get("format", "unknown") not in _GRAMMAR_FORMATS:
        faults.append((f"format {quote(schema['format'])}", "give a pattern in its place"))
    for keyword, cure in faults:
        raise InvalidRequest(f"{keyword} at {place[-200:]!r} can't be enforced token by token; {cure}", "json_schema")


def _subschemas(schema: Schema, place: str, root: Schema) -> Iterator[tuple[str, Any]]:
    """The schemas that apply to a value or its parts, each with its JSON pointer. An unused definition is none."""
    for keyword, value in schema.items():
        match keyword, value:
            case "$ref", str():
                yield value, referent(value, root)
            case "properties" | "patternProperties", dict():
                yield from ((f"{place}/{keyword}/{name}", inner) for name, inner in value.items())
            case "allOf" | "anyOf" | "oneOf" | "prefixItems", list():
                yield from ((f"{place}/{keyword}/{index}", inner) for index, inner in enumerate(value))
            case "items" | "additionalProperties", _:
                yield f"{place}/{keyword}", value


def _tightened(schema: Any, root: Schema | None = None) -> Any:
    """The schema, reworded. `root` is the document that its references lead into, if that is not the schema itself."""
    if isinstance(schema, list):
        return [_tightened(item, root) for item in schema]
    if not isinstance(schema, dict) or not isinstance(schema.get("allOf", []), list):
        return schema
    if root is None or str(schema.get("$id", "#"))[:1] != "#":
        root = schema
    match schema:
        case {"oneOf": list(forms), "discriminator": {"propertyName": str(tag)}}:
            schema = schema | {"oneOf": [_tagged(form, tag, root) for form in forms]}
    result: Schema = {}
    also: list[Any] = []
    for name, value in schema.items():
        if name in _BY_NAME and isinstance(value, dict):
            result[name] = {key: _tightened(inner, root) for key, inner in value.items()}
        elif name in _VALUES:
            result[name] = _exact(name, value)
        elif name in ("minimum", "exclusiveMinimum") and type(value) in (int, float):
            result[name] = _exact(name, max(value, 1 - _EXACT))
        elif name in ("maximum", "exclusiveMaximum") and type(value) in (int, float):
            result[name] = _exact(name, min(value, _EXACT - 1))
        elif name in _COUNTS and type(value) in (int, float) and value == int(value):
            result[name] = min(int(value), _MOST_COUNT)
        elif name == "format" and isinstance(value, str):
            if value in _PATTERNS:
                also.append({"pattern": _PATTERNS[value]})
            # A library's own format, such as zod's `ulid`, only names the pattern beside it.
            elif value not in _IDLE_FORMATS and ("pattern" not in schema or _STANDARD_FORMATS.fullmatch(value)):
                result[name] = value
        elif (others := _rewrite(name, schema, root)) is not None:
            also += _tightened(others, root)
        elif name not in _REMARKS:
            result[name] = _tightened(value, root)
    return result | {"allOf": [*result.get("allOf", []), *also]} if also else result


def _exact(keyword: str, value: Any) -> Any:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _exact(keyword, item)
    elif type(value) in (int, float) and abs(value) >= _EXACT:
        raise InvalidRequest(
            f"the schema's {keyword} has {value}, and numbers are exact only below 2**53; use a string", "json_schema"
        )
    return value
