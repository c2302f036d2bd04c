"""A schema's grammar takes the values that jsonschema takes, where keywords had to be dropped or rewritten."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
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
        record({"format": "path", "maxLength": 1}),
        record({"pattern": "^c"}, patternProperties={"^c": {"type": "integer"}}),
        record({"anyOf": [{"type": "integer", "const": "a"}, {"const": "b"}]}),
        {"type": "boolean", "$defs": {"unused": {"contains": FLAG}}},
        {"type": "array", "items": {"anyOf": [FLAG, {"const": "a"}]}, "uniqueItems": True},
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


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    lives: int


class Pack(pydantic.BaseModel):
    kind: Literal["pack"] = "pack"
    members: list["Dog | Pack"]


def keyed(*names):
    return [{name: 1} for name in names]


DOG = {"kind": "dog", "lives": 1}


@pytest.mark.parametrize(
    ("kind", "valid", "invalid"),
    [
        (dict[Path, int], keyed("a/b", ""), [{"a": "b"}]),
        (dict[bytes, int], keyed("a"), [{"a": "b"}]),
        (dict[pydantic.UUID4, int], keyed(UUID), keyed(UUID.replace("-42", "-12"), UUID.replace("-a4", "-c4"), "a")),
        (dict[datetime.date, int], keyed("2024-02-29"), keyed("2023-02-29", "2024-04-31", "2024-01-01x")),
        (dict[datetime.datetime, int], keyed("2024-12-31T23:59:59.5+01:00"), keyed("2024-12-31T23:59:60Z")),
        (dict[datetime.time, int], keyed("00:00:00Z"), keyed("24:00:00Z")),
        (dict[ipaddress.IPv4Address, int], keyed("10.0.0.255"), keyed("10.0.0.256", "10.0.0.01")),
        (set[Level], [[], [2], [2, 1]], [[1, 1], [3]]),
        (set[Literal["a", None]], [[None, "a"]], [[None, None]]),
        (pydantic.FilePath, [__file__], [7]),
        (pydantic.DirectoryPath, ["/"], [7]),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], [DOG], [{"lives": 1}, DOG | {"kind": "cow"}]),
        (Pack, [{"members": [DOG, {"kind": "pack", "members": [DOG]}]}], [{"members": [{"kind": "pack"}]}]),
    ],
    ids=range(13),
)
def test_a_pydantic_type_gets_answers_that_pydantic_takes(kind, valid, invalid):
    adapter = pydantic.TypeAdapter(kind)
    guide = compiled(adapter.json_schema())
    assert [value for value in valid + invalid if writes(guide, value)] == valid
    for value in valid:
        adapter.validate_json(json.dumps(value))
        jsonschema.validate(value, adapter.json_schema())


@pytest.mark.parametrize(
    ("digits", "bounds", "valid"),
    [
        (r"\d*\.?\d*$", {}, ["0", "-12.5", "1234.567", "0.25"]),
        (r"\d*\.?\d{0,2}0*$", {"decimal_places": 2}, ["0", "-12.5", "0.25"]),
        (r"(?:\d{0,2}|(?=[\d.]{1,3}0*$)\d*\.\d*0*$)", {"max_digits": 2}, ["0"]),
    ],
)
def test_a_decimal_as_pydantic_2_12_describes_it(digits, bounds, valid):
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + digits}
    guide = compiled({"anyOf": [{"type": "number"}, text]})
    values = [12.5, "0", "-12.5", "1234.567", "0.25", "", ".", "-", "1.2.3", "1x"]
    assert [value for value in values if writes(guide, value)] == [12.5, *valid]
    for value in valid:
        jsonschema.validate(value, text)
        pydantic.TypeAdapter(Annotated[decimal.Decimal, pydantic.Field(**bounds)]).validate_python(value)


def test_a_date_is_a_day_of_the_calendar():
    guide = compiled({"type": "string", "format": "date"})
    for year in (1900, 2000, 2023, 2024):
        days = (datetime.date(year, 1, 1) + datetime.timedelta(count) for count in range(366))
        texts = [f"{year}-{month:02}-{day:02}" for month in range(14) for day in range(33)]
        assert [text for text in texts if writes(guide, text)] == [str(day) for day in days if day.year == year]


@pytest.mark.parametrize(
    ("kind", "keyword", "cure"),
    [
        (dict[Level, int], "propertyNames", "an enum of strings"),
        (dict[pydantic.constr(pattern="^a+$", max_length=3), int], "propertyNames", "one pattern"),
        (dict[pydantic.AnyUrl, int], "propertyNames", "one pattern"),
        (set[int], "uniqueItems", "drop it"),
        (pydantic.Base64Str, "format 'base64'", "give a pattern"),
    ],
    ids=range(5),
)
def test_a_refusal_names_the_keyword_its_place_and_the_cure(kind, keyword, cure):
    outer = pydantic.create_model("Outer", inner=(list[pydantic.create_model("Inner", field=(kind, ...))], ...))
    with pytest.raises(InvalidRequest, match=re.escape(f"{keyword} at '#/$defs/Inner/properties/field'") + f".*{cure}"):
        compiled(outer.model_json_schema())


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


def test_a_grammar_is_compiled_once_in_a_scope_and_each_request_starts_afresh(monkeypatch):
    compiler, judged = GrammarCompiler(TOKENIZER, frozenset({1})), []
    monkeypatch.setattr(compiler, "is_quick", lambda request: judged.append(request.regex) is None)
    for regex, scope in [("ab", b"ann"), ("ab", b"ann"), ("ba", b"ann"), ("ab", b"bob"), ("ab", b"ann")]:
        guide = compiler.compile_if_quick(Generate(regex=regex), scope)
        (first,) = guide.allowed().nonzero()[0]
        assert TOKENIZER.pieces([first]) == [regex[0].encode()]
        guide.push(int(first))
    assert judged == ["ab", "ba", "ab"]
