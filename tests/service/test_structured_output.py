"""Answers held to a schema or a regular expression, in the shared batch."""

import datetime
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from tests.support import ENDLESS, Wire, bits
from tprank import InvalidRequest


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 12}
TREE = {"anyOf": [{"type": "null"}, record(left={"$ref": "#/$defs/tree"}, value={"type": "boolean"})]}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(colour={"enum": ["red", "grün", "青", 'a "b"', None]}, sure={"type": "boolean"}),
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": -1, "maximum": 1}, "minItems": 1, "maxItems": 2},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 999},
    {"type": "array", "prefixItems": [{"const": "é\n"}, WORD], "items": False, "minItems": 2},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"oneOf": [record(cat=WORD), {"type": "boolean"}]},
    {"type": "object", "properties": {"a": {"type": "null"}, "b": WORD}, "additionalProperties": False},
]


def test_a_hundred_samples_fit_their_schemas(smollm):
    def sample(schema):
        return smollm.generate("Some JSON:", json_schema=schema, temperature=1.2, seed=1, n=10, max_tokens=32).choices

    finished = 0
    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        for schema, choices in zip(SCHEMAS, pool.map(sample, SCHEMAS), strict=True):
            for choice in choices:
                if choice.finish_reason == "stop":
                    jsonschema.validate(json.loads(choice.text), schema, format_checker=jsonschema.FormatChecker())
                    finished += 1
                else:
                    assert len(choice.token_ids) == 32
    assert finished > 80


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_even_a_random_model_is_held_to_the_schema(client, schema):
    choices = client.generate("a", json_schema=schema, temperature=1, seed=0, n=20, max_tokens=300).choices
    finished = [choice.text for choice in choices if choice.finish_reason == "stop"]
    assert len(finished) > 10
    for text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_pydantic_reads_every_answer_to_its_own_schema(client):
    class Event(pydantic.BaseModel, extra="forbid"):
        day: datetime.date
        time: datetime.datetime
        format: pydantic.UUID4
        const: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)

    zeros = dict.fromkeys(client.tokenize("0 2 6 9"), 2)
    params = {"json_schema": Event.model_json_schema(), "logit_bias": zeros, "temperature": 1, "seed": 0, "n": 60}
    for choice in client.generate("a", max_tokens=1000, **params).choices:
        Event.model_validate_json(choice.text)
    assert client.generate("a", json_schema={"type": "string", "format": "date", "pattern": "^2000-02-29"}).text


@pytest.mark.parametrize("params", [{}, {"temperature": 1, "n": 3}, {"num_beams": 3, "n": 3}], ids=str)
def test_a_regex_matches_the_whole_answer_however_it_is_searched(client, params):
    pattern = r" (yes|no|雲🌤), \d{2,4}"
    for choice in client.generate("a", regex=pattern.replace(r"\d", "[0-9]"), seed=2, **params).choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def test_guesses_and_neighbours_change_no_bit(client):
    params = {"regex": "(owl and cat, ){30}[a-z]{5}", "temperature": 1, "seed": 1, "logprobs": 1, "max_tokens": 500}
    before = client.stats()["tokens_accepted"]
    alone = client.generate("a", **params)
    assert client.stats()["tokens_accepted"] > before
    with client.stream("b", **ENDLESS) as free:
        next(free)
        assert [bits(answer) for answer in client.generate(["a"] * 12, **params)] == [bits(alone)] * 12


def test_a_resumed_answer_goes_on_from_its_place_in_the_grammar(tiny_server, client):
    params = {"json_schema": SCHEMAS[0], "temperature": 1.0, "seed": 5}
    whole = client.generate("a", **params)
    with Wire(tiny_server.endpoint_file) as wire:
        request = {"op": "generate", "prompt": "a", "stream": False, **params}
        wire.send(request | {"resume": [whole.token_ids[:12]]})
        chunks = []
        while not chunks or not chunks[-1]["finish_reason"]:
            chunks += wire.receive(("progress", "result"))[1]["chunks"]
        assert [token for chunk in chunks for token in chunk["token_ids"]] == whole.token_ids[12:]
        assert wire.ask(request | {"resume": [client.tokenize("no JSON")]})["error"] == "InvalidRequest"


def test_short_requests_with_a_grammar_share_their_steps(smollm):
    before, prompts = smollm.stats()["steps"], [f"Is {number} even?" for number in range(64)]
    assert {answer.text for answer in smollm.generate(prompts, regex="[YN]")} <= {"Y", "N"}
    assert smollm.stats()["steps"] - before < len(prompts) / 2


def test_slow_grammars_hold_up_neither_quick_ones_nor_other_requests(tiny_server):
    request = {"op": "generate", "prompt": "What is a regex?", "max_tokens": 1}
    with Wire(tiny_server.endpoint_file) as wire:
        for name in (b"slow 1", b"slow 2"):
            wire.send(request | {"regex": "((a{1000}){1000}){1000}"}, name)
        wire.send(request | {"regex": "(yes|no)"}, b"regex")
        wire.send(request | {"json_schema": SCHEMAS[0], "prompt": "a " * 5000, "truncate": True}, b"schema")
        wire.send(request, b"plain")
        replies = [(name, reply["type"]) for name, reply in (wire.receive() for _ in range(5))]
    assert set(replies[:3]) == {(b"regex", "result"), (b"schema", "result"), (b"plain", "result")}
    assert replies[3:] == [(b"slow 1", "error"), (b"slow 2", "error")]


def test_long_forced_text_is_written_whole(client):
    text = "ab é雲🌤 " * 100
    assert json.loads(client.generate("a", json_schema={"const": text}, max_tokens=2000).text) == text


@pytest.mark.parametrize(
    "params",
    [
        {"json_schema": {"type": "nonsense"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {"$ref": "https://example.invalid/schema.json"}},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json_schema": {"enum": [f"value {number}" for number in range(20_000)]}},
        {"json_schema": {"type": "string", "format": "unheard-of"}},
        {"json_schema": {"not": {"type": "string"}}},
        {"json_schema": record(id={"enum": [1, 1234567890123456789]})},
        {"json_schema": {"type": "integer", "minimum": 2**53 + 1}},
        {"json_schema": {"type": "string", "format": "date", "pattern": "^(2023-02-29|1900-02-29|0000-01-01)$"}},
        {"json_schema": "{}"},
        {"regex": "(unclosed"},
        {"regex": r"(a)\1"},
        {"regex": "a" * 20_000},
        {"regex": "a", "json_schema": {}},
        {"regex": "[ab](a{100}){20}", "n": 100},
    ],
    ids=lambda params: str(params)[:50],
)
def test_a_bad_grammar_is_refused_beside_a_stream_that_goes_on(client, params):
    with client.stream("b", **ENDLESS) as stream:
        next(stream)
        with pytest.raises(InvalidRequest) as caught:
            client.generate("a", max_tokens=5, **params)
        assert caught.value.field == next(iter(params))
        assert next(stream).token_ids
