"""OpenAI's responses: the client's results as choices, with their log-probabilities and usage."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from tprank.client.results import Choice, Chunk, Completion, Score, ToolCall
from tprank.openai_api.bodies import ChatBody, GenerationBody
from tprank.protocol.wire import Body

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]
Piece = bytes | str
"""A token's bytes, or a special token's name."""
Pieces = Mapping[int, Piece]


class PlainText(NamedTuple):
    """A response that isn't JSON."""

    text: str
    media_type: str = "text/plain"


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


def scored_ids(results: Sequence[Choice | Score]) -> list[int]:
    """The tokens whose pieces these results' log-probabilities need."""
    scored = [result for result in results if result.logprobs is not None]
    others = (token for result in scored for top in result.top_logprobs or () for token, _ in top)
    return [*(token for result in scored for token in result.token_ids), *others]


def scored_tokens(result: Choice | Score, pieces: Pieces) -> list[ScoredToken]:
    each = zip(result.token_ids, result.logprobs or (), result.top_logprobs or (), strict=False)
    return [
        ScoredToken(pieces[token], logprob, [(pieces[other], value) for other, value in top])
        for token, logprob, top in each
        if logprob is not None  # it is None outside a chat's content
    ]


def answer_tokens(body: GenerationBody, choice: Choice, pieces: Pieces, info: Body) -> list[ScoredToken]:
    """The tokens of a completion or of a chunk, each special one with whether the text has it."""
    tokens = scored_tokens(choice, pieces)
    for index, token in enumerate(tokens):
        if isinstance(name := token.piece, str):
            in_text = not body.skip_special_tokens
            if choice.finish_reason and index == len(tokens) - 1:
                in_text &= choice.text.endswith(name) and not _was_stopped(body, choice, info)
            tokens[index] = token._replace(in_text=in_text)
    return tokens


def _was_stopped(body: GenerationBody, choice: Choice, info: Body) -> bool:
    """Whether a stop token or a stop string ended the answer. The token that completes a regex stays in the text."""
    eos = () if body.ignore_eos else info["defaults"].get("eos_token_ids", ())
    is_stop_token = choice.token_ids[-1] in (*eos, *body.stop_token_ids)
    return is_stop_token or (choice.finish_reason == "stop" and body.regex is None)


def prompt_logprobs(score: Score, pieces: Pieces) -> list[Json | None]:
    """vLLM's: for each token but the first, itself and its alternatives by id. Only the alternatives have a rank."""

    def entry(token: int, logprob: float, rank: int | None) -> tuple[str, Json]:
        return str(token), {"logprob": logprob, "rank": rank, "decoded_token": _shown(pieces[token])}

    tops = score.top_logprobs or [[] for _ in score.token_ids]
    each = (
        dict([entry(token, logprob, None), *(entry(*other, rank) for rank, other in enumerate(top, 1))])
        for token, logprob, top in zip(score.token_ids, score.logprobs, tops, strict=True)
    )
    return [None, *each]


def token_ids(body: GenerationBody, choice: Choice) -> Json:
    return {"token_ids": choice.token_ids} if body.return_token_ids else {}


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def chat_choice(body: ChatBody, choice: Choice, pieces: Pieces) -> Json:
    """One of `choices`: with a `delta` if the body asks for a stream. Clients know reasoning by two names."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
        | ({"index": index} if body.stream else {})
        for index, call in enumerate(choice.tool_calls)
    ]
    parts = {"content": choice.content, "reasoning": choice.reasoning, "reasoning_content": choice.reasoning}
    given = {name: value for name, value in (parts | {"tool_calls": calls}).items() if value}
    whole = {"role": "assistant", "content": None if calls else "", "refusal": None} | given
    logprobs = None if choice.logprobs is None else chat_logprobs(scored_tokens(choice, pieces))
    if calls and choice.finish_reason == "stop":
        choice = replace(choice, finish_reason="tool_calls")
    return choice_entry(choice, {"delta": given} if body.stream else {"message": whole}, logprobs) | token_ids(
        body, choice
    )
