"""/v1/completions."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import Any

from tprank.client.results import Choice, Chunk
from tprank.client.streams import AsyncStream
from tprank.errors import InvalidRequest, TprankError
from tprank.gateway import logprobs
from tprank.gateway.bodies import CompletionBody
from tprank.gateway.logprobs import Scored
from tprank.gateway.replies import Events, Json, heading, usage
from tprank.gateway.upstream import Upstream


@dataclass(frozen=True)
class Echo:
    """What goes before a prompt's answers."""

    text: str = ""
    details: Json = field(default_factory=dict)  # its log-probabilities


async def complete(upstream: Upstream, body: CompletionBody) -> Json | Events:
    head = heading("cmpl", "text_completion", upstream.model.info["model"])
    prompts, params = body.prompts, body.params()
    if body.max_tokens == 0 and (body.stream or not body.echo):
        raise InvalidRequest("can be 0 only with echo, and without stream", "max_tokens")
    echoes = await _echoes(upstream, body, prompts)
    if body.stream:
        return _events(upstream, body, head, [upstream.client.stream(one, **params) for one in prompts], echoes)
    if body.max_tokens == 0:
        answers = [[Choice(index, "", [], "length") for index in range(body.n)]] * len(prompts)
        read = [len(ids) for ids in await _ids(upstream, prompts)]
        used = usage(Chunk(0, "", [], None, prompt_tokens=count) for count in read)
    else:
        client = upstream.client
        results = (
            await client.generate(prompts, **params) if prompts[1:] else [await client.generate(prompts[0], **params)]
        )
        answers, used = [result.choices for result in results], usage(results)
    choices = [
        await _choice(upstream, body, replace(choice, index=place * body.n + choice.index), echo, Written())
        for place, (echo, group) in enumerate(zip(echoes, answers, strict=True))
        for choice in group
    ]
    return head | {"choices": choices, "usage": used}


async def _ids(upstream: Upstream, prompts: list[Any]) -> list[list[int]]:
    return [await upstream.client.tokenize(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]


async def _echoes(upstream: Upstream, body: CompletionBody, prompts: list[Any]) -> list[Echo]:
    if not body.echo:
        return [Echo()] * len(prompts)
    if body.truncate:
        raise InvalidRequest("can't go with truncate", "echo")
    client = upstream.client
    skip = body.skip_special_tokens
    texts = [one if isinstance(one, str) else await client.detokenize(one, skip_special_tokens=skip) for one in prompts]
    if body.logprobs is None:
        return [Echo(text) for text in texts]
    scores = await client.score(prompts, logprobs=body.logprobs, timeout=body.timeout)
    echoes = []
    for text, ids, score in zip(texts, await _ids(upstream, prompts), scores, strict=True):
        details, _ = await logprobs.for_completion(upstream, [Scored(ids[0], None), *logprobs.scored(score)], text, 0)
        echoes.append(Echo(text, details))
    return echoes


@dataclass
class Written:
    """One choice so far, for its tokens' offsets."""

    text: str = ""
    tokens_end: int = 0


async def _choice(upstream: Upstream, body: CompletionBody, choice: Choice, echo: Echo, written: Written) -> Json:
    details = None
    if body.logprobs is not None:
        written.text += echo.text + choice.text
        start = written.tokens_end + len(echo.text)
        rows = await logprobs.of_answer(upstream, choice, () if body.skip_special_tokens else "all")
        new, written.tokens_end = await logprobs.for_completion(upstream, rows, written.text, start)
        details = {name: echo.details.get(name, []) + values for name, values in new.items()}
    return {
        "index": choice.index,
        "text": echo.text + choice.text,
        "logprobs": details,
        "finish_reason": choice.finish_reason,
    }


async def _events(
    upstream: Upstream, body: CompletionBody, head: Json, streams: list[AsyncStream], echoes: list[Echo]
) -> Events:
    sent: defaultdict[int, Written] = defaultdict(Written)
    lasts = []
    with contextlib.ExitStack() as cleanup:
        for stream in streams:
            cleanup.callback(stream.close)
        async with contextlib.aclosing(_merged(streams)) as chunks:
            async for place, chunk in chunks:
                index = place * body.n + chunk.index
                echo = Echo() if index in sent else echoes[place]
                choice = await _choice(upstream, body, replace(chunk, index=index), echo, sent[index])
                lasts += [chunk] if chunk.prompt_tokens is not None else []
                yield head | {"choices": [choice]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage(lasts)}


async def _merged(streams: list[AsyncStream]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Each chunk as it comes, with its stream's place."""
    if len(streams) == 1:
        async for chunk in streams[0]:
            yield 0, chunk
        return
    arrived = asyncio.Queue[tuple[int, Chunk | TprankError | None]]()

    async def read(place: int) -> None:
        try:
            async for chunk in streams[place]:
                arrived.put_nowait((place, chunk))
            arrived.put_nowait((place, None))
        except TprankError as error:
            error.index = place
            arrived.put_nowait((place, error))

    readers = {place: asyncio.create_task(read(place)) for place in range(len(streams))}
    try:
        while readers:
            place, item = await arrived.get()
            if isinstance(item, TprankError):
                raise item
            if item is None:
                del readers[place]
            else:
                yield place, item
    finally:
        for reader in readers.values():
            reader.cancel()
