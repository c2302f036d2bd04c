"""What a JSON schema says of its values. Grammars, tool calls and a batch job's table all read schemas through this."""

from collections.abc import Iterator
from functools import reduce
from types import NoneType
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "readOnly", "writeOnly"}
SCALARS = {str: ["string"], int: ["integer", "number"], float: ["number"], bool: ["boolean"], NoneType: ["null"]}


def referent(pointer: str, root: Schema) -> Any:
    """What a `$ref` leads to in the document `root`; None if that is nothing, or lies outside it."""
    if not pointer.startswith("#/"):
        return None
    steps = (step.replace("~1", "/").replace("~0", "~") for step in unquote(pointer).split("/")[1:])
    try:
        return reduce(lambda at, step: at[int(step) if isinstance(at, list) else step], steps, root)
    except (LookupError, TypeError, ValueError):
        return None


def resolved(schema: Any, root: Schema) -> Any:
    """What a lone reference into the document leads to; any other schema as it is."""
    match schema:
        case {"$ref": str(pointer), **others} if others.keys() <= ANNOTATIONS:
            target = referent(pointer, root)
            return schema if target is None else target
    return schema


def admits(schema: Schema, *kinds: str) -> bool:
    """Whether the schema's `type` allows a value of any of these kinds."""
    types = schema.get("type")
    return not types or any(kind in (types if isinstance(types, list) else [types]) for kind in kinds)


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema names, itself or in its forms; none if it says nothing of them."""
    types, waiting, seen = set[str](), [schema], set[int]()
    while waiting:
        if not isinstance(form := resolved(waiting.pop(), root), dict) or id(form) in seen:
            continue
        seen.add(id(form))
        if isinstance(named := form.get("type"), str | list):
            types |= {named} if isinstance(named, str) else {kind for kind in named if isinstance(kind, str)}
        elif isinstance(values := [form["const"]] if "const" in form else form.get("enum"), list):
            types |= {SCALARS.get(type(one), ["array" if isinstance(one, list) else "object"])[0] for one in values}
        else:
            waiting += (
                one for key in ("anyOf", "oneOf", "allOf") if isinstance(form.get(key), list) for one in form[key]
            )
    return types


def may_have(schema: Any, name: str) -> bool:
    """False if the schema plainly allows no object with this property."""
    if not isinstance(form := resolved(schema, schema), dict):
        return True
    is_closed = form.get("additionalProperties") is False and "patternProperties" not in form
    return admits(form, "object") and not (is_closed and name not in (form.get("properties") or ()))


def is_any_string(schema: Any, root: Schema) -> bool:
    """Whether a schema is one of the plain ways to allow every string."""
    if not isinstance(schema := resolved(schema, root), dict):
        return schema is True
    keywords = schema.keys() - ANNOTATIONS
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        return {"type": "string"} in schema["anyOf"]
    return not keywords or (keywords == {"type"} and "string" in types_of(schema, root))


def properties_of(schema: Any, root: Schema, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The properties that an object of this schema may have, in any of its forms, each with its own schema."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield from schema.get("properties", {}).items()
    forms = [form for keyword in ("allOf", "anyOf", "oneOf") for form in schema.get(keyword, ())]
    for form in [*forms, referent(str(schema.get("$ref")), root)]:
        yield from properties_of(form, root, seen)
