"""A JSON schema or a regular expression as one of llguidance's grammars. No tokenizer is needed for that."""

import json
from typing import Any

from llguidance import LLMatcher

from tprank.errors import InvalidRequest
from tprank.frontend.json_schema import tightened
from tprank.protocol import limits

Grammar = dict[str, Any]


def form_grammar(json_schema: Any, regex: str | None) -> tuple[str, Grammar]:
    """The name of the field that is given, and its grammar."""
    if regex is None:
        return "json_schema", schema_grammar(json_schema)
    if json_schema is not None:
        raise InvalidRequest("give either this or a JSON schema", "regex")
    return "regex", json.loads(LLMatcher.grammar_from_regex(regex))["grammars"][0]


def schema_grammar(schema: Any) -> Grammar:
    try:
        size = len(json.dumps(schema, allow_nan=False, ensure_ascii=False))
    except (TypeError, ValueError):
        raise InvalidRequest("holds a value that JSON doesn't have", "json_schema") from None
    if size > limits.SCHEMA_CHARS:
        raise InvalidRequest(f"has {size:,} characters; the limit is {limits.SCHEMA_CHARS:,}", "json_schema")
    # With free white space, a model that is stuck can write it for ever.
    spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    text = LLMatcher.grammar_from_json_schema(json.dumps(tightened(schema)), overrides=spacing)
    grammar: Grammar = json.loads(text)["grammars"][0]
    return grammar


def check_form(json_schema: Any, regex: str | None) -> None:
    """Raises most of the errors that compiling the grammar for a model would."""
    field, grammar = form_grammar(json_schema, regex)
    if fault := LLMatcher.validate_grammar(json.dumps({"grammars": [grammar]})):
        raise InvalidRequest(explained(fault), field)


def explained(error: str) -> str:
    """An error of llguidance's, as a message about the request's field."""
    if "NoExtensionBias" in error or "forced bytes" in error:
        return "calls for text that this model has no tokens for, or for none at all"
    if "coerce_one_of" in error:
        return "has a oneOf whose forms may overlap, which can't be told token by token; use anyOf"
    cause = " ".join(error.replace("<non-verbose/>", "").split())[:300]
    return f"can't be followed: {cause!r}"
