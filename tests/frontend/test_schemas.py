"""A schema's grammar takes the values that jsonschema takes, where keywords had to be dropped or rewritten."""

import itertools
import json

import jsonschema
import pytest

from tests.tiny import make_tokenizer
from tprank.errors import InvalidRequest
from tprank.frontend.structured_output import GrammarCompiler
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.protocol.requests import Generate

TOKENIZER = ModelTokenizer.of(make_tokenizer(258), 258)
COMPILER = GrammarCompiler(TOKENIZER, frozenset({1}))

FLAG, UUID = {"type": "boolean"}, "123e4567-e89b-42d3-a456-426614174000"
KEYS = ["a", "b", "ccc", "", UUID]
VALUES = [
    *(None, True, 7, "a", "ab", "abcd"),
    *(list(items) for length in range(4) for items in itertools.product(["a", "b", True], repeat=length)),
    *({key: value} for key in KEYS for value in (True, 7)),
    *(dict.fromkeys(keys, True) for length in (0, 2, 3) for keys in itertools.combinations(KEYS, length)),
]


def record(names, **others):
    return {"type": "object", "propertyNames": names, "additionalProperties": FLAG, **others}


def compiled(schema):
    return COMPILER.compile(Generate(json_schema=schema))


def writes(guide, value):
    """In any order of an object's properties."""
    orders = map(dict, itertools.permutations(value.items())) if isinstance(value, dict) else [value]
    for order in orders:
        matcher, ids = guide.fork().matcher, TOKENIZER.encode(json.dumps(order), special=False)
        if matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting():
            return True
    return False


@pytest.mark.parametrize(
    "schema",
    [
        record({"type": "string"}),
        record(True),
        record(False),
        record({"type": "string", "enum": ["a", "ccc"]}),
        record({"enum": ["a", "b"]}, required=["a", "b"]),
        record({"enum": ["a", "b"]}, properties={"a": {"type": "integer"}, "ccc": FLAG}),
        record({"anyOf": [{"const": "a"}, {"type": "string", "const": "b"}]}),
        record({"$ref": "#/$defs/a~1key"}, **{"$defs": {"a/key": {"title": "Key", "enum": ["b"], "type": "string"}}}),
        record({"pattern": "^[ab]$"}),
        record({"pattern": "c"}, properties={"a": FLAG, "ccc": {"type": "integer"}}),
        record({"minLength": 1, "maxLength": 3}),
        record({"format": "uuid"}),
        {"propertyNames": {"const": "a"}},
        {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        {"type": "array", "items": {"enum": ["a", "b", "a"]}, "uniqueItems": True, "minItems": 1},
        {"type": "array", "uniqueItems": True, "maxItems": 1},
        {"type": "array", "uniqueItems": False, "minContains": 2},
        {"type": "array", "contains": FLAG, "minContains": 0},
        {"type": "array", "prefixItems": [FLAG], "unevaluatedItems": {"const": "a"}},
        {"type": "array", "items": FLAG, "unevaluatedItems": False},
        {"type": ["string", "null"], "uniqueItems": True, "propertyNames": {"format": "email"}},
        {"properties": {"a": FLAG}, "patternProperties": {"^c": FLAG}, "unevaluatedProperties": False},
        {"additionalProperties": FLAG, "unevaluatedProperties": False},
        {"properties": {"a": FLAG, "b": FLAG}, "dependentRequired": {"a": ["b"]}},
        {"properties": {"a": FLAG}, "dependentSchemas": {"a": {"maxProperties": 1}}, "additionalProperties": False},
        {"anyOf": [{"not": {}}, FLAG]},
        {"type": "boolean", "not": False, "if": {"const": True}, "$dynamicAnchor": "flag"},
        {"type": "boolean", "then": False, "else": False},
        {"type": "string", "format": "password", "minLength": 2.0, "maxLength": 2**53 - 1},
        {"type": "string", "format": "starts_with", "pattern": "^ab"},
        {"properties": {"not": FLAG, "format": FLAG, "a": {"type": "integer"}}},
    ],
    ids=json.dumps,
)
def test_a_grammar_takes_what_the_schema_takes(schema):
    guide, oracle = compiled(schema), jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert [value for value in VALUES if writes(guide, value)] == [value for value in VALUES if oracle.is_valid(value)]


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (record({"format": "email"}), "propertyNames"),
        (record({"enum": ["a", "ccc"], "minLength": 2}), "propertyNames"),
        (record({"$ref": "#/nowhere"}), "propertyNames"),
        ({"type": "array", "items": {"enum": list("abcdefgh")}, "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "items": {"enum": [1, 1.0]}, "uniqueItems": True}, "uniqueItems"),
        ({"allOf": [{"properties": {"a": FLAG}}], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"if": {"type": "string"}, "then": {"minLength": 2}}, "if"),
        ({"type": "array", "contains": FLAG}, "contains"),
        ({"type": "string", "format": "json-pointer", "pattern": "a"}, "json-pointer"),
    ],
    ids=str,
)
def test_a_keyword_that_restricts_and_has_no_rewrite_is_refused_by_name(schema, keyword):
    with pytest.raises(InvalidRequest, match=keyword):
        compiled(schema)


@pytest.mark.parametrize(
    ("grammar", "is_quick"),
    [
        ({"regex": r"\w{1,200}|(yes|no)"}, True),
        ({"json_schema": {"properties": {f"field {n}": {"format": "email"} for n in range(50)}}}, True),
        ({"regex": "((a{1000}){1000}){1000}"}, False),
        ({"json_schema": {"type": "integer", "multipleOf": 999983, "minimum": 1}}, False),
    ],
    ids=range(4),
)
def test_a_slow_grammar_is_told_from_a_quick_one(grammar, is_quick):
    assert COMPILER.is_quick(Generate(**grammar)) == is_quick
