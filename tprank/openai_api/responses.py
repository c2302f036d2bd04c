"""OpenAI's responses: completions, their log-probabilities, and errors."""

import re
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

from tprank.client.results import Choice, Chunk, Completion
from tprank.errors import InvalidRequest, Overloaded, RequestTimeout, ServerUnavailable, TprankError, Unauthorized

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]
Piece = bytes | str
"""A token's bytes, or a special token's name."""

_STATUS = {InvalidRequest: 400, RequestTimeout: 408, Overloaded: 429, ServerUnavailable: 503, Unauthorized: 502}
_ERROR_TYPES = {401: "authentication_error", 408: "timeout_error", 429: "rate_limit_error"}
_TOO_LONG = re.compile("don't fit the (context|KV cache)")


class ApiError(Exception):
    """An error with OpenAI's body, status code and headers."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self.headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status, {})

    @classmethod
    def of(cls, error: TprankError) -> Self:
        item = "" if error.index is None else f"item {error.index}: "
        code = "context_length_exceeded" if _TOO_LONG.search(error.message) else None
        return cls(_STATUS.get(type(error), 500), f"{item}{error}", error.field, code)


def heading(kind: str, model: str) -> Json:
    """The fields that open a response whose `object` is `kind`."""
    name = f"{'cmpl' if kind == 'text_completion' else 'chatcmpl'}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def choice_entry(choice: Choice, content: Json, logprobs: Json | None = None) -> Json:
    """One of a response's `choices`. `content` has its `text`, `message` or `delta`."""
    return {"index": choice.index, **content, "logprobs": logprobs, "finish_reason": choice.finish_reason}


def usage(results: Iterable[Completion | Chunk]) -> Json:
    counts = [(each.prompt_tokens or 0, each.completion_tokens or 0, each.cached_tokens or 0) for each in results]
    prompt, completion, cached = map(sum, zip(*counts, strict=True))
    details = {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion} | details


class ScoredToken(NamedTuple):
    piece: Piece
    logprob: float | None  # a prompt's first token has none
    top: Sequence[tuple[Piece, float]] = ()
    in_text: bool | None = None  # of a special token; None if only a look at the text can tell


def chat_logprobs(tokens: list[ScoredToken]) -> Json:
    """The `logprobs` of a content's tokens. A special token that is only an alternative has no bytes."""

    def entry(piece: Piece, logprob: float | None, in_text: bool = False) -> Json:
        data = piece if isinstance(piece, bytes) else piece.encode() if in_text else None
        return {"token": _shown(piece), "logprob": logprob, "bytes": None if data is None else list(data)}

    content = [
        entry(piece, logprob, in_text=True) | {"top_logprobs": [entry(*other) for other in top]}
        for piece, logprob, top, _ in tokens
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(tokens: list[ScoredToken], text: str, start: int) -> tuple[Json, int]:
    """The `logprobs` of tokens that begin at `start` in a choice's text so far; and where they end."""

    def top(token: ScoredToken) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        found: dict[str, float] = {}
        for piece, logprob in (*token.top, (token.piece, token.logprob)):
            found.setdefault(_shown(piece), logprob)
        return found

    offsets = list(accumulate(tokens, lambda at, token: at + _characters(token, text, at), initial=start))
    return {
        "tokens": [_shown(token.piece) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [top(token) for token in tokens],
        "text_offset": offsets[:-1],
    }, offsets[-1]


def _shown(piece: Piece) -> str:
    if isinstance(piece, str):
        return piece
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _characters(token: ScoredToken, text: str, at: int) -> int:
    """How many of the text's characters begin in the token. Tokenizers drop some spaces."""
    if isinstance(piece := token.piece, str):
        return len(piece) * (text.startswith(piece, at) if token.in_text is None else token.in_text)
    is_dropped = piece.startswith(b" ") and text[at : at + 1] not in (" ", "")
    return sum(byte & 0xC0 != 0x80 for byte in piece) - is_dropped
