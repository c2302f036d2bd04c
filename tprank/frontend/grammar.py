"""Structured output: a JSON schema or a regular expression, as the tokens that it allows at each step."""

import json
from functools import cached_property
from types import SimpleNamespace
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tprank.engine.sampling import Allowed
from tprank.errors import InvalidRequest
from tprank.frontend.schemas import tightened
from tprank.frontend.vocabulary import Vocabulary
from tprank.protocol import limits
from tprank.protocol.requests import Generate

_WORK = LLParserLimits(verbose_errors=False)
"""Its defaults bound one mask's work, for which every rank waits, at about 15 ms."""


class Guide:
    """One choice's place in a grammar."""

    def __init__(self, matcher: LLMatcher, size: int, stop_ids: list[int], field: str) -> None:
        self._matcher, self._size, self._stop_ids, self._field = matcher, size, stop_ids, field

    def allowed(self) -> Allowed:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        allowed[self._stop_ids] = self._matcher.is_accepting()
        return allowed

    def push(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def fork(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._size, self._stop_ids, self._field)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequest(_explained(self._matcher.get_error()), self._field)


def _explained(error: str) -> str:
    if "NoExtensionBias" in error or "forced bytes" in error:
        return "calls for text that this model has no tokens for, or for none at all"
    if "coerce_one_of" in error:
        return "has a oneOf whose forms may overlap, which can't be told token by token; use anyOf"
    cause = " ".join(error.replace("<non-verbose/>", "").split())[:300]
    return f"can't be followed: {cause!r}"


class Grammars:
    """Compiling takes milliseconds to a second, so it is for a thread other than the service's."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def guide(self, request: Generate, stop_ids: frozenset[int]) -> Guide | None:
        if request.json_schema is None and request.regex is None:
            return None
        field, grammar = _grammar(request)
        if not self._vocabulary.piecewise:
            raise InvalidRequest(
                "this model's tokens change with their neighbours, so no grammar can steer them", field
            )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_WORK)
        for warning in matcher.get_grammar_warnings():  # each says that some answers might not fit
            raise InvalidRequest(_explained(warning), field)
        guide = Guide(matcher, self._vocabulary.size, sorted(stop_ids), field)
        if not guide.allowed().any():
            raise InvalidRequest("allows no text that this model can write", field)
        return guide

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """With an end token of its own, past the model's: which tokens stop is each request's affair."""
        size = self._vocabulary.size
        pieces = [piece if isinstance(piece, bytes) else b"" for piece in self._vocabulary.pieces(range(size))]
        return LLTokenizer(TokenizerWrapper(_Speller(self._vocabulary, pieces)))


class _Speller(SimpleNamespace):
    """Where a grammar leaves no choice of text, llguidance asks how the model would split it."""

    def __init__(self, vocabulary: Vocabulary, pieces: list[bytes]) -> None:
        end = len(pieces)
        super().__init__(tokens=[*pieces, b"<end>"], eos_token_id=end, bos_token_id=None, special_token_ids=[end])
        self._vocabulary, self._pieces = vocabulary, pieces
        self._ids = {piece: token for token, piece in reversed(list(enumerate(pieces))) if piece}
        self._longest = max(map(len, pieces))

    def __call__(self, text: bytes) -> list[int]:
        ids = self._vocabulary.encode_after("", text.decode(errors="replace"))
        if b"".join(self._pieces[token] for token in ids if token < len(self._pieces)) == text:
            return ids
        ids = []  # the tokenizer has changed the text, so take the longest pieces
        while length := next((n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids), 0):
            ids.append(self._ids[text[:length]])
            text = text[length:]
        return ids


def _grammar(request: Generate) -> tuple[str, str]:
    if request.regex is not None:
        if request.json_schema is not None:
            raise InvalidRequest("give either this or json_schema", "regex")
        return "regex", LLMatcher.grammar_from_regex(request.regex)
    try:
        schema = json.dumps(request.json_schema, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError):
        raise InvalidRequest("holds a value that JSON doesn't have", "json_schema") from None
    if len(schema) > limits.SCHEMA_CHARS:
        raise InvalidRequest(f"has {len(schema):,} characters; the limit is {limits.SCHEMA_CHARS:,}", "json_schema")
    # With free white space, a model that is stuck can write it for ever.
    return "json_schema", LLMatcher.grammar_from_json_schema(
        json.dumps(tightened(request.json_schema)),
        overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    )
