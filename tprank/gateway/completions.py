"""/v1/completions."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import Any

from tprank.client.results import Choice, Chunk
from tprank.client.streams import AsyncStream
from tprank.errors import InvalidRequest
from tprank.gateway import logprobs
from tprank.gateway.bodies import CompletionBody, several
from tprank.gateway.logprobs import Scored
from tprank.gateway.replies import Events, Json, heading, usage
from tprank.gateway.upstream import Upstream


@dataclass(frozen=True)
class Echo:
    """What goes before a prompt's answers."""

    text: str = ""
    rows: list[Scored] = field(default_factory=list)


async def complete(upstream: Upstream, body: CompletionBody) -> Json | Events:
    head = heading("cmpl", "text_completion", (await upstream.info(body.model))["model"])
    prompts, params = several(body.prompt), body.params()
    if body.max_tokens == 0 and (body.stream or not body.echo):
        raise InvalidRequest("can be 0 only with echo, and without stream", "max_tokens")
    echoes = await _echoes(upstream, body, prompts)
    if body.stream:
        return _stream(upstream, body, head, prompts, echoes)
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
    texts = [prompt if isinstance(prompt, str) else await client.detokenize(prompt) for prompt in prompts]
    if body.logprobs is None:
        return [Echo(text) for text in texts]
    scores = await client.score(prompts, logprobs=body.logprobs, timeout=body.timeout)
    found = zip(texts, await _ids(upstream, prompts), scores, strict=True)
    return [Echo(text, [Scored(ids[0], None), *logprobs.scored(score)]) for text, ids, score in found]


@dataclass
class Written:
    """One choice so far, for its tokens' offsets."""

    text: str = ""
    tokens_end: int = 0


async def _choice(upstream: Upstream, body: CompletionBody, choice: Choice, echo: Echo, written: Written) -> Json:
    details = None
    if body.logprobs is not None:
        written.text += echo.text + choice.text
        echoed, _ = await logprobs.for_completion(upstream, echo.rows, echo.text, 0)
        start = written.tokens_end + len(echo.text)
        new, written.tokens_end = await logprobs.for_completion(upstream, logprobs.scored(choice), written.text, start)
        details = {name: echoed[name] + values for name, values in new.items()}
    return {
        "index": choice.index,
        "text": echo.text + choice.text,
        "logprobs": details,
        "finish_reason": choice.finish_reason,
    }


async def _stream(
    upstream: Upstream, body: CompletionBody, head: Json, prompts: list[Any], echoes: list[Echo]
) -> Events:
    sent: defaultdict[int, Written] = defaultdict(Written)
    lasts = []
    with contextlib.ExitStack() as cleanup:
        params = body.params()
        streams = [cleanup.enter_context(contextlib.closing(upstream.client.stream(one, **params))) for one in prompts]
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
    reads = {asyncio.ensure_future(anext(stream, None)): place for place, stream in enumerate(streams)}
    try:
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for read in done:
                place = reads.pop(read)
                if found := read.result():
                    reads[asyncio.ensure_future(anext(streams[place], None))] = place
                    yield place, found
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
