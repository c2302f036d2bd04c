"""The handlers of /v1/chat/completions, /v1/completions and /v1/embeddings."""

import asyncio
import base64
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import Any

from tprank.client.results import Choice, Chunk, Score
from tprank.client.streams import AsyncStream
from tprank.errors import InvalidRequest, TprankError
from tprank.gateway.dispatch import Events
from tprank.gateway.tools import ToolCallParser, forced_schema, spelled_out
from tprank.gateway.upstream import Upstream
from tprank.openai_api.requests import ChatBody, CompletionBody, EmbeddingBody, GenerationBody, for_template
from tprank.openai_api.responses import (
    Json,
    ScoredToken,
    chat_logprobs,
    choice_entry,
    completion_logprobs,
    heading,
    usage,
)
from tprank.protocol.requests import TOOL_CALL_TAGS

_CURE = "send text instead (with LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False)"


async def chat(upstream: Upstream, body: ChatBody) -> Json | Events:
    info, params = upstream.model.info, body.params()
    messages = [for_template(message.model_dump(exclude_none=True)) for message in body.messages]
    if body.forces_call:
        params["json_schema"] = forced_schema(body)
    tools = [tool.model_dump(exclude_none=True) for tool in body.offered_tools]
    if not info.get("tools"):
        messages = spelled_out(messages, tools)
    elif tools:
        params["tools"] = tools
    if body.stream:
        return _chat_events(upstream, body, upstream.client.stream_chat(messages, **params))
    result, choices = await upstream.client.chat(messages, **params), []
    for choice in result.choices:
        parsed, calls = ToolCallParser(body).push(choice)
        message: Json = {"role": "assistant", "content": parsed.text or (None if calls else ""), "refusal": None}
        message |= {"tool_calls": calls} if calls else {}
        choices.append(choice_entry(parsed, {"message": message}, await _chat_logprobs(upstream, body, choice)))
    return heading("chat.completion", info["model"]) | {"choices": choices, "usage": usage([result])}


async def _chat_events(upstream: Upstream, body: ChatBody, stream: AsyncStream) -> Events:
    head = heading("chat.completion.chunk", upstream.model.info["model"])
    parsers: dict[int, ToolCallParser] = {}
    async with stream:
        async for chunk in stream:
            if chunk.index not in parsers:
                parsers[chunk.index] = ToolCallParser(body)
                opening = {"delta": {"role": "assistant", "content": ""}}
                yield head | {"choices": [choice_entry(replace(chunk, finish_reason=None), opening)]}
            parsed, calls = parsers[chunk.index].push(chunk)
            fields = {"content": parsed.text, "tool_calls": [call | {"index": n} for n, call in enumerate(calls)]}
            delta = {"delta": {name: value for name, value in fields.items() if value}}
            yield head | {"choices": [choice_entry(parsed, delta, await _chat_logprobs(upstream, body, chunk))]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage([chunk])}


async def _chat_logprobs(upstream: Upstream, body: ChatBody, choice: Choice) -> Json | None:
    kept = TOOL_CALL_TAGS if body.offered_tools and upstream.model.info.get("tools") else ()
    return None if choice.logprobs is None else chat_logprobs(await _answer_tokens(upstream, body, choice, kept))


async def _scored_tokens(upstream: Upstream, result: Choice | Score) -> list[ScoredToken]:
    tops = result.top_logprobs or ()
    pieces = await upstream.pieces([*result.token_ids, *(other for top in tops for other, _ in top)])
    return [
        ScoredToken(pieces[token], logprob, [(pieces[other], value) for other, value in top])
        for token, logprob, top in zip(result.token_ids, result.logprobs or (), tops, strict=False)
    ]


async def _answer_tokens(
    upstream: Upstream, body: GenerationBody, choice: Choice, kept: tuple[str, ...] = ()
) -> list[ScoredToken]:
    """The tokens of an answer or of a chunk. Its text has the special tokens in `kept`, or all if none is skipped."""
    tokens = await _scored_tokens(upstream, choice)
    for index, token in enumerate(tokens):
        if isinstance(name := token.piece, str):
            in_text = not body.skip_special_tokens or name in kept
            if choice.finish_reason and index == len(tokens) - 1:
                in_text &= choice.text.endswith(name) and not _was_stopped(upstream, body, choice)
            tokens[index] = token._replace(in_text=in_text)
    return tokens


def _was_stopped(upstream: Upstream, body: GenerationBody, choice: Choice) -> bool:
    """Whether a stop token or a stop string ended the answer. The token that completes a regex stays in the text."""
    eos = () if body.ignore_eos else upstream.model.info["defaults"].get("eos_token_ids", ())
    is_stop_token = choice.token_ids[-1] in (*eos, *body.stop_token_ids)
    return is_stop_token or (choice.finish_reason == "stop" and body.regex is None)


@dataclass(frozen=True)
class _Echo:
    """The prompt, as it goes before its answers."""

    text: str = ""
    logprobs: Json = field(default_factory=dict)


@dataclass
class _TextSoFar:
    """One choice's text so far, for its tokens' offsets."""

    text: str = ""
    tokens_end: int = 0


async def complete(upstream: Upstream, body: CompletionBody) -> Json | Events:
    client, head = upstream.client, heading("text_completion", upstream.model.info["model"])
    prompts, params = body.prompts, body.params()
    if body.max_tokens == 0 and (body.stream or not body.echo):
        raise InvalidRequest("can be 0 only with echo, and without stream", "max_tokens")
    echoes = await _echoes(upstream, body) if body.echo else [_Echo()] * len(prompts)
    if body.stream:
        return _completion_events(upstream, body, head, [client.stream(one, **params) for one in prompts], echoes)
    if body.max_tokens == 0:
        answers = [[Choice(index, "", [], "length") for index in range(body.n)]] * len(prompts)
        used = usage(Chunk(0, "", [], None, prompt_tokens=len(ids)) for ids in await _ids(upstream, prompts))
    else:
        results = (
            await client.generate(prompts, **params) if prompts[1:] else [await client.generate(prompts[0], **params)]
        )
        answers, used = [result.choices for result in results], usage(results)
    choices = [
        await _text_choice(upstream, body, replace(choice, index=number * body.n + choice.index), echo, _TextSoFar())
        for number, (echo, group) in enumerate(zip(echoes, answers, strict=True))
        for choice in group
    ]
    return head | {"choices": choices, "usage": used}


async def _ids(upstream: Upstream, prompts: list[Any]) -> list[list[int]]:
    return [await upstream.client.tokenize(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]


async def _echoes(upstream: Upstream, body: CompletionBody) -> list[_Echo]:
    if body.truncate:
        raise InvalidRequest("can't go with truncate", "echo")
    client, prompts, skip = upstream.client, body.prompts, body.skip_special_tokens
    texts = [one if isinstance(one, str) else await client.detokenize(one, skip_special_tokens=skip) for one in prompts]
    if body.logprobs is None:
        return [_Echo(text) for text in texts]
    scores = await client.score(prompts, logprobs=body.logprobs, timeout=body.timeout)
    echoes = []
    for text, ids, score in zip(texts, await _ids(upstream, prompts), scores, strict=True):
        first = ScoredToken((await upstream.pieces(ids[:1]))[ids[0]], None)
        echoes.append(_Echo(text, completion_logprobs([first, *await _scored_tokens(upstream, score)], text, 0)[0]))
    return echoes


async def _text_choice(upstream: Upstream, body: CompletionBody, choice: Choice, echo: _Echo, sent: _TextSoFar) -> Json:
    logprobs = None
    if body.logprobs is not None:
        sent.text += echo.text + choice.text
        tokens = await _answer_tokens(upstream, body, choice)
        new, sent.tokens_end = completion_logprobs(tokens, sent.text, sent.tokens_end + len(echo.text))
        logprobs = {name: echo.logprobs.get(name, []) + values for name, values in new.items()}
    return choice_entry(choice, {"text": echo.text + choice.text}, logprobs)


async def _completion_events(
    upstream: Upstream, body: CompletionBody, head: Json, streams: list[AsyncStream], echoes: list[_Echo]
) -> Events:
    sent: defaultdict[int, _TextSoFar] = defaultdict(_TextSoFar)
    lasts = []
    with contextlib.ExitStack() as cleanup:
        for stream in streams:
            cleanup.callback(stream.close)
        async with contextlib.aclosing(_merged(streams)) as chunks:
            async for number, chunk in chunks:
                index = number * body.n + chunk.index
                echo = _Echo() if index in sent else echoes[number]
                choice = await _text_choice(upstream, body, replace(chunk, index=index), echo, sent[index])
                lasts += [chunk] if chunk.prompt_tokens is not None else []
                yield head | {"choices": [choice]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage(lasts)}


async def _merged(streams: list[AsyncStream]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Each chunk as it comes, with its stream's number."""
    if len(streams) == 1:
        async for chunk in streams[0]:
            yield 0, chunk
        return
    arrived = asyncio.Queue[tuple[int, Chunk | TprankError | None]]()

    async def read(number: int) -> None:
        try:
            async for chunk in streams[number]:
                arrived.put_nowait((number, chunk))
            arrived.put_nowait((number, None))
        except TprankError as error:
            error.index = number
            arrived.put_nowait((number, error))

    readers = {number: asyncio.create_task(read(number)) for number in range(len(streams))}
    try:
        while readers:
            number, item = await arrived.get()
            if isinstance(item, TprankError):
                raise item
            if item is None:
                del readers[number]
            else:
                yield number, item
    finally:
        for reader in readers.values():
            reader.cancel()


async def embed(upstream: Upstream, body: EmbeddingBody) -> Json:
    info = upstream.model.info
    if body.dimensions not in (None, width := info.get("embedding_dimensions", body.dimensions)):
        raise InvalidRequest(f"this model's embeddings have {width}", "dimensions")
    if "embedding_dimensions" in info and not isinstance(body.prompts[0], str):
        await _refuse_foreign_ids(upstream, body.prompts)
    options = body.model_dump(include={"truncate", "prompt_name"})
    vectors, tokens = await upstream.client.embed(body.prompts, return_usage=True, **options)
    values = list(vectors)
    if body.encoding_format == "base64":
        values = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    return {
        "object": "list",
        "model": info["model"],
        "data": [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def _refuse_foreign_ids(upstream: Upstream, texts: list[list[int]]) -> None:
    """Refuse another tokenizer's ids. Libraries written for OpenAI send its own, which here are some other text."""
    (before, after), size = await upstream.framing(), upstream.model.info["vocab_size"]
    for index, ids in enumerate(texts):
        if not 0 <= min(ids) <= max(ids) < size:
            raise _foreign(index, f"the vocabulary has the ids 0 to {size - 1:,}")
        if len(ids) < len(before + after) or ids[: len(before)] + ids[len(ids) - len(after) :] != before + after:
            raise _foreign(index, f"that one frames a text as [{', '.join(map(str, [*before, '...', *after]))}]")
    if before or after:
        return

    # Without a frame, what tells is that another tokenizer's ids seldom split their text as this one does.
    async def respelled(ids: list[int]) -> list[int]:
        return await upstream.client.tokenize(await upstream.client.detokenize(ids))

    for index, (ids, own) in enumerate(zip(texts, await asyncio.gather(*map(respelled, texts)), strict=True)):
        if ids != own:
            raise _foreign(index, "that one splits their text in another way")


def _foreign(index: int, reason: str) -> InvalidRequest:
    error = InvalidRequest(f"these token ids are not from this model's tokenizer: {reason}; {_CURE}", "input")
    error.index = index
    return error
