"""The client's results as OpenAI's whole replies."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tprank.client.results import Choice, Completion, Score, ToolCall
from tprank.openai_api.requests import ChatBody, EmbeddingBody, GenerationBody
from tprank.openai_api.responses import Json, Piece, ScoredToken, chat_logprobs, choice_entry, heading, usage
from tprank.protocol.wire import Body

Pieces = Mapping[int, Piece]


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
    return choice_entry(choice, {"delta": given} if body.stream else {"message": whole}, logprobs)


def chat_reply(body: ChatBody, result: Completion, pieces: Pieces, model: str) -> Json:
    choices = [chat_choice(body, choice, pieces) for choice in result.choices]
    return heading("chat.completion", model) | {"choices": choices, "usage": usage([result])}


def embeddings_reply(body: EmbeddingBody, vectors: Any, tokens: int, model: str) -> Json:
    values = list(vectors)
    if body.encoding_format == "base64":
        values = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    return {
        "object": "list",
        "model": model,
        "data": [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
