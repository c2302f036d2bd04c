"""Structured output: a JSON schema or a regular expression, as the tokens that it allows at each step."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tprank.engine.sampler import Allowed
from tprank.errors import InvalidRequest
from tprank.frontend.json_schema import tightened
from tprank.protocol import limits
from tprank.protocol.requests import Generate

if TYPE_CHECKING:  # `tprank batch` checks grammars without loading transformers
    from tprank.frontend.tokenizer import ModelTokenizer

Grammar = dict[str, Any]

_WORK = LLParserLimits(verbose_errors=False)
"""llguidance's defaults. They bound a compilation at a few seconds, and a mask at about 15 ms but for forced text."""
_LITTLE_WORK = LLParserLimits(verbose_errors=False, initial_lexer_fuel=50_000, max_grammar_size=20_000)
"""Limits that the schemas of ordinary programs meet. A larger grammar fails them within tens of milliseconds."""

_SPELLED_BYTES = 1024
_KEPT_GUIDES = 32


def output_grammar(json_schema: Any, regex: str | None) -> tuple[str, Grammar]:
    """The name of the field that is given, and its grammar."""
    if regex is None:
        return "json_schema", schema_grammar(json_schema)
    if json_schema is not None:
        raise InvalidRequest("give either a regex or a JSON schema", "regex")
    return "regex", json.loads(LLMatcher.grammar_from_regex(regex))["grammars"][0]


def schema_grammar(schema: Any) -> Grammar:
    try:
        size = len(json.dumps(schema, allow_nan=False, ensure_ascii=False))
    except (TypeError, ValueError):
        raise InvalidRequest("the schema holds a value that JSON doesn't have", "json_schema") from None
    if size > limits.SCHEMA_CHARS:
        raise InvalidRequest(f"the schema has {size:,} characters; the limit is {limits.SCHEMA_CHARS:,}", "json_schema")
    # With free white space, a model that is stuck can write it for ever.
    spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    text = LLMatcher.grammar_from_json_schema(json.dumps(tightened(schema)), overrides=spacing)
    grammar: Grammar = json.loads(text)["grammars"][0]
    return grammar


def check_grammar(json_schema: Any, regex: str | None) -> None:
    """Raises most of the errors that compiling the grammar for a model would."""
    field, grammar = output_grammar(json_schema, regex)
    if fault := LLMatcher.validate_grammar(json.dumps({"grammars": [grammar]})):
        raise InvalidRequest(explained(fault), field)


def explained(error: str) -> str:
    """An error of llguidance's, as a message about the request's field."""
    if "NoExtensionBias" in error or "forced bytes" in error:
        return "the grammar calls for text that this model has no tokens for, or for none at all"
    if "coerce_one_of" in error:
        return "the schema has a oneOf whose forms may overlap, which can't be enforced token by token; use anyOf"
    cause = " ".join(error.replace("<non-verbose/>", "").split())[:300]
    return f"llguidance can't enforce the grammar: {cause!r}"


class Composed(NamedTuple):
    """A grammar in parts, of which the first is the whole."""

    parts: list[Grammar]
    markers: frozenset[int]  # the special tokens that it names


@dataclass(frozen=True)
class Guide:
    """One choice's place in a grammar."""

    matcher: LLMatcher
    vocab_size: int
    field: str
    stop_ids: tuple[int, ...] = ()
    choices: int = 1  # of its request, each of which has a guide

    def allowed(self) -> Allowed:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        # Every rank waits while each choice walks to the end of its forced text.
        if (forced := len(self.matcher.compute_ff_bytes())) * self.choices > limits.FORCED_BYTES:
            raise InvalidRequest(
                f"the grammar forces {forced:,} consecutive bytes; the limit is {limits.FORCED_BYTES:,}, divided "
                "among the choices or beams",
                self.field,
            )
        allowed = np.unpackbits(bits, count=self.vocab_size, bitorder="little").view(np.bool_)
        allowed[list(self.stop_ids)] = self.matcher.is_accepting()
        return allowed

    def push(self, token: int) -> bool:
        self.matcher.consume_token(token)
        self._check()
        return self.matcher.is_stopped()

    def fork(self) -> Self:
        return replace(self, matcher=self.matcher.deep_copy())

    def for_request(self, stop_ids: frozenset[int], choices: int) -> Self:
        guide = replace(self, stop_ids=tuple(stop_ids), choices=choices)
        if not guide.allowed().any():
            raise InvalidRequest("the grammar allows no text that this model can write", self.field)
        return guide

    def _check(self) -> None:
        if self.matcher.is_error():
            raise InvalidRequest(explained(self.matcher.get_error()), self.field)


class GrammarCompiler:
    """Makes a request's first guide. That takes milliseconds to seconds, so it is not for the service's thread."""

    def __init__(
        self,
        tokenizer: "ModelTokenizer",
        eos_ids: frozenset[int],
        compose: Callable[[Generate], Composed | None] = lambda _: None,
    ) -> None:
        """`compose` gives the grammar of a chat whose answer has more to it than its schema."""
        self._tokenizer, self._eos_ids, self._compose = tokenizer, eos_ids, compose
        self._ll_tokenizer = cache(self._make_tokenizer)
        self._kept: dict[bytes, Guide] = {}  # the most recently used comes last

    def compile(self, request: Generate) -> Guide | None:
        return self._compile(request, _WORK) if request.has_grammar else None

    def compile_if_quick(self, request: Generate, scope: bytes) -> Guide | None:
        """The guide of a grammar that `is_quick`. Only one thread may call this.

        Many requests bring the same grammar, so the last few are kept. The time that a hit saves tells of an earlier
        request, so each cache scope has its own.
        """
        composed, policy = self._compose(request), request.tool_policy
        parts = composed and (composed.parts, sorted(composed.markers))
        options = request.skip_special_tokens, policy.is_required, bool(policy.functions)
        key = hashlib.sha256(repr((scope, request.json_schema, request.regex, parts, options)).encode()).digest()
        if (guide := self._kept.pop(key, None)) is None:
            if not self.is_quick(request):
                return None
            guide = self._compile(request, _WORK)
        self._kept[key] = guide
        if len(self._kept) > _KEPT_GUIDES:
            del self._kept[next(iter(self._kept))]
        return guide.fork()

    def is_quick(self, request: Generate) -> bool:
        """Whether the request's grammar compiles with little work. A faulty one never does."""
        try:
            guide = self._compile(request, _LITTLE_WORK)
            guide.push(int(guide.allowed().argmax()))  # that forced text has used up the work shows only here
        except InvalidRequest:
            return False
        return True

    def _compile(self, request: Generate, work: LLParserLimits) -> Guide:
        composed, is_call = self._compose(request), request.tool_policy.is_required
        if request.has_schema and not is_call:
            field, form = output_grammar(request.json_schema, request.regex)
            guide = self._guide(request, field, Composed([form], frozenset()), work)  # so that its faults have its name
            if composed is None:
                return guide
        if composed is None:
            raise InvalidRequest("tools go with messages, not with a raw prompt", "tools")
        return self._guide(request, "tools" if request.tool_policy.functions else field, composed, work)

    def _guide(self, request: Generate, field: str, composed: Composed, work: LLParserLimits) -> Guide:
        if not self._tokenizer.piecewise:
            raise InvalidRequest(
                "this model's tokens decode differently by context, so it can't do structured output", field
            )
        named = composed.markers if request.skip_special_tokens else frozenset(self._tokenizer.special.values())
        grammar = json.dumps({"grammars": composed.parts})
        matcher = LLMatcher(self._ll_tokenizer(named), grammar, log_level=0, limits=work)
        for warning in matcher.get_grammar_warnings():  # each says that some answers might not fit
            raise InvalidRequest(explained(warning), field)
        guide = Guide(matcher, self._tokenizer.size, field)
        guide.allowed()  # much of the work waits for the first mask
        return guide

    def _make_tokenizer(self, named: frozenset[int]) -> LLTokenizer:
        """A grammar sees the names of these special tokens, as the user or the parser does. No other can be chosen."""
        tokenizer = self._tokenizer
        pieces = [piece if isinstance(piece, bytes) else b"" for piece in tokenizer.pieces(range(tokenizer.size))]
        for token in named - self._eos_ids:
            pieces[token] = tokenizer.decode_continuation([token]).encode()
        return LLTokenizer(TokenizerWrapper(_Speller(tokenizer, pieces)))


class _Speller(SimpleNamespace):
    """The model's tokenizer as llguidance takes it. It has an end token of its own: a request says which ones stop."""

    def __init__(self, tokenizer: "ModelTokenizer", pieces: list[bytes]) -> None:
        end = len(pieces)
        super().__init__(tokens=[*pieces, b"<end>"], eos_token_id=end, bos_token_id=None, special_token_ids=[end])
        self._tokenizer, self._pieces = tokenizer, pieces
        self._ids = {piece: token for token, piece in reversed(list(enumerate(pieces))) if piece}
        self._longest = max(map(len, pieces))

    def __call__(self, text: bytes) -> list[int]:
        """How the model would split text that a grammar forces. Each step asks anew, and takes only the first token."""
        if len(text) > _SPELLED_BYTES:
            text = text[:_SPELLED_BYTES].decode(errors="ignore").encode()
        ids = self._tokenizer.encode_after("", text.decode(errors="replace"))
        if b"".join(self._pieces[token] for token in ids if token < len(self._pieces)) == text:
            return ids
        ids = []  # the tokenizer has changed the text, so take the longest pieces
        while length := next((n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids), 0):
            ids.append(self._ids[text[:length]])
            text = text[length:]
        return ids
