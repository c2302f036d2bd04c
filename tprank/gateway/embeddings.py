"""The handler of /v1/embeddings."""

import asyncio
import base64

from tprank.errors import InvalidRequest
from tprank.gateway.upstream import Upstream
from tprank.openai_api.requests import EmbeddingBody
from tprank.openai_api.responses import Json

_CURE = "send text instead (with LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False)"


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
